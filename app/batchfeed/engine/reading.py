"""The calls that the owner answers for one subscription. One that may wait has a part for it."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import TypeVar

from batchfeed.batching.batch_format import BatchFormat
from batchfeed.core import rules
from batchfeed.core.entries import Entries
from batchfeed.engine.answers import check_shapes_declared
from batchfeed.engine.calls import PendingDraw, ReadCalls
from batchfeed.engine.dequeues import Build, Dequeues
from batchfeed.engine.fetches import Fetches
from batchfeed.engine.fitter import Fitter
from batchfeed.engine.leases import LeaseTimer
from batchfeed.engine.monitoring.meters import Meters
from batchfeed.engine.monitoring.status import StatusReporter
from batchfeed.engine.stall_watch import StallWatch, StallWatches
from batchfeed.engine.state.committer import Failure
from batchfeed.engine.state.subscription import DealtSteps
from batchfeed.engine.statistics import StoredStatistics
from batchfeed.engine.tickets import TicketDesk
from batchfeed.engine.wait_reasons import WaitReasons
from batchfeed.protocol import ConsumerRank, Fetch, Wait
from batchfeed.schema.batch import BatchSpec, ConsumerSpec, SavedState
from batchfeed.schema.status import ConsumerInfo, SubscriptionInfo

Result = TypeVar("Result")


class Reading:
    def __init__(
        self,
        calls: ReadCalls,
        statistics: StoredStatistics,
        watches: StallWatches,
        subscriptions: Callable[[], list[SubscriptionInfo]],
        on_expired: Callable[[], None],
        desk: TicketDesk | None,
    ) -> None:
        self.store, self._calls, self._statistics = calls.store, calls, statistics
        entry_format = calls.store.queue.core.entry_format
        self._components = entry_format.components
        was_read = bool(calls.store.core.consumers or calls.store.core.acknowledged)
        self.meters = meters = Meters(entry_format, calls.draws.waits, calls.enqueues.waits, is_reloaded=was_read)
        self.leases = LeaseTimer(calls, on_expired)
        self._fitter = fitter = Fitter(calls.store, statistics, calls.retry_draws)
        self._stalls = stalls = StallWatch(calls, fitter, watches)
        self._reasons = reasons = WaitReasons(calls, stalls, desk)
        self._dequeues = Dequeues(calls, fitter, stalls, reasons, meters)
        self._fetches = Fetches(calls, fitter, stalls, reasons, meters)
        status = StatusReporter(calls, stalls, reasons, meters, subscriptions, desk)
        self.leases.check()
        self.reason_of, self.queue_changed = reasons.of, stalls.queue_changed

        # These calls are answered by one part alone.
        self.ack = self._fetches.ack
        self.info, self.summary, self.details, self.sample = status.info, status.summary, status.details, status.sample

    # Plain dequeues and peeks

    async def dequeue(self, spec: BatchSpec, build: Build, wait: Wait) -> None:
        try:
            await self._fitter.with_grace(partial(self._dequeues.dequeue, spec, build), wait)
        finally:
            self.store.note_call()

    async def peek(self, count: int) -> Entries:
        async with self._calls.call():
            return self.store.peek(count)

    # Consumers

    async def put_consumer(self, consumer: str, spec: ConsumerSpec, rank: int | None) -> tuple[ConsumerInfo, bool]:
        async with self._calls.call():
            self._check_consumer_can_work(spec)
            created = self.store.open(consumer, spec, rank)
            self.leases.check()
            return self.store.consumer(consumer, self._calls.enqueues_waiting), created

    async def resume(self, consumer: str, state: SavedState, spec: ConsumerSpec, rank: int | None) -> ConsumerInfo:
        async with self._calls.call():
            self._check_consumer_can_work(spec)
            self.store.resume(consumer, state, spec, rank)
            self._calls.wake_fetches(consumer)
            self.leases.check()
            return self.store.consumer(consumer, self._calls.enqueues_waiting)

    def _check_consumer_can_work(self, spec: ConsumerSpec) -> None:
        if (spec.layout, spec.batch_size) != ("raw", 1):
            check_shapes_declared(self._components)
        BatchFormat(spec, self._components)  # This raises if the spec does not suit the components.
        rules.check_can_fill(self.store.core, spec.least_draw, self._calls.enqueues_waiting)

    async def consumer(self, consumer: str) -> ConsumerInfo:
        async with self._calls.call():
            return self.store.consumer(consumer, self._calls.enqueues_waiting)

    async def consumer_count(self) -> int:
        async with self._calls.call():
            return len(self.store.core.consumers)

    async def delete_consumer(self, consumer: str) -> None:
        async with self._calls.call():
            self.store.leave(consumer)
            self._calls.wake_fetches(consumer)

    async def fetch(self, rank: ConsumerRank, fetch: Fetch, to_collate: bool, wait: Wait) -> DealtSteps:
        return await self._fitter.with_grace(partial(self._fetches.fetch, rank, fetch, to_collate), wait)

    # Statistics

    async def fit(self, wait: Wait) -> None:
        """Return once there are statistics, fitting them if need be."""

        async def attempt() -> bool | None:
            return await self._fitter.advance(self._calls.enqueues_waiting) or None

        await self._fitter.with_grace(partial(self._attempt_in_turn, attempt), wait)

    async def fit_sample(self, wait: Wait) -> Entries:
        """The records to fit on, for a caller who has the custom functions. No records if there are statistics."""

        async def attempt() -> Entries | None:
            if await self._statistics.load():
                return self.store.peek(0)
            return self._fitter.sample(self._calls.enqueues_waiting)

        return await self._attempt_in_turn(attempt, wait)

    async def _attempt_in_turn(self, attempt: Callable[[], Awaitable[Result | None]], wait: Wait) -> Result:
        calls, fitter = self._calls, self._fitter
        async with calls.call(settle=False):
            if await self._statistics.load() and (result := await attempt()) is not None:
                return result
            with calls.room.join(calls.draws, PendingDraw(fitter.wanted, fitter=fitter), wait) as place:
                while await place.turn():
                    if (result := await attempt()) is not None:
                        return result
                    self._stalls.check(place.call)
                raise self._reasons.timeout(place)

    def refuse_all(self, error: Failure) -> None:
        """Wake every waiter with an error, and give the same to every later call."""
        self._fitter.stop()
        self.leases.stop()
        self._stalls.stop()
        self._calls.refuse_all(error)
