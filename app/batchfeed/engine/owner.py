"""The calls that a queue's owner answers. They deal in entries, never in payloads, so any server can pass them on.

Those of dequeues and consumers are in a `Reading` for each subscription.
"""

from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager
from functools import partial

from batchfeed.core.entries import Entries
from batchfeed.core.subscription import Subscription
from batchfeed.engine.calls import Calls, PendingEnqueue, ReadCalls
from batchfeed.engine.enqueues import Enqueue, Put, expect_enqueue
from batchfeed.engine.group_enqueues import GroupEnqueue
from batchfeed.engine.monitoring.headline import headline, row_of
from batchfeed.engine.monitoring.lengths import LengthMeter
from batchfeed.engine.reading import Reading
from batchfeed.engine.stall_watch import StallWatches
from batchfeed.engine.state.committer import Failure
from batchfeed.engine.state.store import Store
from batchfeed.engine.state.subscription import SubscriptionStore
from batchfeed.engine.statistics import StoredStatistics
from batchfeed.engine.tickets import TicketDesk
from batchfeed.engine.waiting import Place
from batchfeed.errors import InvalidArgument, NotFound, QueueClosed
from batchfeed.protocol import GroupLabel, Passing, ProducerOffset, Wait
from batchfeed.schema.activity import QueueStatus, QueueSummary
from batchfeed.schema.base import brief
from batchfeed.schema.rollouts import TicketInfo, TicketList, TicketRequest
from batchfeed.schema.status import Enqueued, ProducerInfo, SubscriptionInfo
from batchfeed.schema.subscription import DEFAULT_SUBSCRIPTION, SubscriptionSpec

_MAX_ERROR_LENGTH = 2000


class Owner:
    def __init__(
        self, store: Store, statistics: StoredStatistics, watches: StallWatches, delete: Callable[[], Awaitable[None]]
    ) -> None:
        self.store, self._statistics, self._watches, self._delete = store, statistics, watches, delete
        self._calls, self._lengths = Calls(store), LengthMeter(store.core.entry_format, store.index)
        self.desk = TicketDesk(self._calls, gate) if (gate := store.core.source.gate) else None
        self.readings = {name: self._new_reading(name, each) for name, each in store.core.subscriptions.items()}
        self._stand_in: Reading | None = None  # It reports on the queue while that has no subscription.
        store.on_change, store.on_failure = self._changed, self.refuse_all
        statistics.on_fitted = self._calls.retry_draws

    # Producers

    @asynccontextmanager
    async def expect_enqueue(self, waiter: str, keep_place: bool) -> AsyncIterator[None]:
        with expect_enqueue(self._calls, waiter, keep_place):
            yield

    async def enqueue(self, entries: Entries, put: Put, position: ProducerOffset | None, wait: Wait) -> Enqueued:
        return await Enqueue(self._calls, self._reason_of, self._appended, entries, put, position, wait).run()

    async def enqueue_groups(
        self, entries: Entries, put: Put, labels: Sequence[GroupLabel], checksums: Sequence[int | None], wait: Wait
    ) -> Enqueued:
        enqueued = await GroupEnqueue(self._calls, entries, put, labels, checksums).run(self._reason_of, wait)
        if enqueued.accepted:
            self._appended(entries, None)
            if self.desk is not None:
                self.desk.timers.note_stored(label.key for label in labels)
        return enqueued

    def _reason_of(self, place: Place[PendingEnqueue]) -> str:
        return self.slowest.reason_of(place)

    def _appended(self, entries: Entries, producer: str | None) -> None:
        self._lengths.enqueued(entries)
        for reading in self.readings.values() or [self.slowest]:
            reading.meters.enqueued(len(entries), producer)

    async def producer(self, producer: str) -> ProducerInfo:
        async with self._calls.call():
            return self.store.producer(producer)

    async def claim_producer(self, producer: str, writer: str) -> ProducerInfo:
        async with self._calls.call():
            self.store.claim(producer, writer)
            return self.store.producer(producer)

    async def finish_producer(self, producer: str) -> ProducerInfo:
        async with self._calls.call():
            self.store.finish(producer)
            for place in self._calls.enqueues.places:
                if place.call.producer == producer:
                    place.dismiss(QueueClosed(f"producer {producer!r} finished while this enqueue was waiting"))
            return self.store.producer(producer)

    async def report_error(self, producer: str, error: str) -> None:
        async with self._calls.call():
            self.store.report(producer, error[:_MAX_ERROR_LENGTH])
            for reading in self.readings.values() or [self.slowest]:
                reading.meters.failed(producer)

    # Tickets and versions

    def _paced(self) -> TicketDesk:
        if self.desk is None:
            raise InvalidArgument(
                f"queue {self.store.identity.name!r} was created without pacing, so it has no tickets or versions"
            )
        return self.desk

    async def reserve(self, request: TicketRequest, wait: Wait) -> TicketInfo:
        return await self._paced().reserve(request, wait)

    async def reserve_many(self, requests: Sequence[TicketRequest]) -> TicketList:
        return await self._paced().reserve_many(requests)

    async def renew_ticket(self, key: str, passing: Passing | None) -> None:
        await self._paced().renew(key, passing)

    async def discard_ticket(self, key: str) -> bool:
        return await self._paced().discard(key)

    async def tickets(self) -> TicketList:
        return await self._paced().tickets()

    async def publish(self, version: int) -> None:
        await self._paced().publish(version)

    # Payloads and statistics

    async def locate(self, entries: Entries) -> Entries:
        async with self._calls.call(settle=False):
            return self.store.locate(entries)

    async def drop_lost(self, missing: Entries, cause: str, subscription: str) -> None:
        async with self._calls.call(settle=False):
            self.store.drop_lost(missing, cause, subscription)

    async def load_statistics(self) -> None:
        """Some may have been given at another server, and waiters here need to know."""
        async with self._calls.call():
            await self._statistics.load()

    # Subscriptions

    async def reading(self, subscription: str) -> Reading:
        """The calls of a subscription. With no name and no default, those of the slowest, for a look at the queue."""
        if (reading := self.readings.get(subscription)) is not None:
            reading.store.note_call()
            return reading
        if subscription == DEFAULT_SUBSCRIPTION:
            return self.slowest
        async with self._calls.call(settle=False):
            raise self._no_such(subscription)

    def _no_such(self, subscription: str) -> NotFound:
        return NotFound(
            f"queue {self.store.identity.name!r} has no subscription {subscription!r}: it was never made, was "
            f"deleted, or its lease ran out. It has {brief(list(filter(None, self.readings)))}"
        )

    @property
    def slowest(self) -> Reading:
        if (name := self.store.slowest()) is not None:
            return self.readings[name]
        if self._stand_in is None:
            self._stand_in = self._new_reading("", Subscription(self.store.core.source, SubscriptionSpec()))
        return self._stand_in

    async def subscribe(self, subscription: str, spec: SubscriptionSpec) -> bool:
        """Whether this call created it."""
        async with self._calls.call():
            if created := self.store.subscribe(subscription, spec):
                self.readings[subscription] = self._new_reading(
                    subscription, self.store.core.subscriptions[subscription]
                )
            return created

    async def unsubscribe(self, subscription: str) -> None:
        async with self._calls.call():
            if subscription in self.readings:
                self._remove(subscription, "was deleted")

    def _new_reading(self, name: str, core: Subscription) -> Reading:
        calls = ReadCalls(self._calls, SubscriptionStore(self.store, name, core))
        on_expired = partial(self._remove, name, "has ended: its lease ran out")
        return Reading(calls, self._statistics, self._watches, self._describe_subscriptions, on_expired, self.desk)

    def _remove(self, name: str, why: str) -> None:
        error = partial(NotFound, f"subscription {name!r} of queue {self.store.identity.name!r} {why}")
        self.readings.pop(name).refuse_all(error)
        self.store.unsubscribe(name)

    def _describe_subscriptions(self) -> list[SubscriptionInfo]:
        return [each.store.describe() for each in self.readings.values()] if any(self.readings) else []

    # Status. Looking at a subscription does not renew its lease.

    async def summary(self, subscription: str) -> QueueSummary:
        """With no name it is of the whole queue."""
        async with self._calls.call():
            if subscription and subscription not in self.readings:
                raise self._no_such(subscription)
            if not any(self.readings):
                return self.slowest.summary()
            summaries = {name: reading.summary() for name, reading in sorted(self.readings.items())}
            rows = [row_of(self.readings[name].store.describe(), summary) for name, summary in summaries.items()]
            if subscription:
                verdict = summaries[subscription].verdict
            else:
                subscription, verdict = headline(rows, self.slowest.store.name, self.store.identity.spec.keep)
            return summaries[subscription].model_copy(update={"verdict": verdict, "subscriptions": rows})

    async def details(self, subscription: str) -> QueueStatus:
        summary = await self.summary(subscription)
        details = await (self.readings.get(summary.subscription) or self.slowest).details()
        return details.model_copy(update=dict(summary, lengths=self._lengths.histograms()))

    # The end of the queue

    async def close(self, cancel_pending_enqueues: bool, error: str | None) -> None:
        calls = self._calls
        async with calls.call():
            self.store.close(error[:_MAX_ERROR_LENGTH] if error else None)
            if cancel_pending_enqueues:
                calls.room.dismiss_all(calls.enqueues, lambda: QueueClosed("a close cancelled this waiting enqueue"))
                if self.desk is not None:
                    self.desk.discard_all()
        await calls.room.settled()

    async def delete(self) -> None:
        await self._calls.room.settled()
        self._calls.raise_if_refused()
        await self._delete()

    @property
    def is_refusing(self) -> bool:
        return self._calls.refusal is not None

    def refuse_all(self, error: Failure) -> None:
        """Wake every waiter with an error, and give the same to every later call."""
        self._calls.refusal = error
        for reading in filter(None, [*self.readings.values(), self._stand_in]):
            reading.refuse_all(error)
        self._calls.room.dismiss_all(self._calls.enqueues, error)
        if self.desk is not None:
            self.desk.refuse_all(error)

    def _changed(self) -> None:
        for reading in self.readings.values():
            reading.queue_changed()
        if self.desk is not None:
            self.desk.queue_changed()
        self._calls.room.changed()
