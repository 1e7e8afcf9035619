"""One queue's state at its owner: the core, with a log and payloads behind it.

An operation asks the rules, and applies their outcome as commands. None suspends, so none can be cancelled halfway.
`enqueues_waiting` tells a closed queue that enqueues from before the close have yet to go in.
"""

import asyncio
import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import numpy as np

from batchfeed.clock import Clock, StorageClock
from batchfeed.core import commands, rules
from batchfeed.core.encoding import Change
from batchfeed.core.entries import Entries, EntryFormat
from batchfeed.core.index import SLOT_BYTES
from batchfeed.core.queue import QueueCore
from batchfeed.engine.state.arrivals import RecentArrivals
from batchfeed.engine.state.committer import Committer, Failure
from batchfeed.engine.state.limits import ByteLimits
from batchfeed.engine.state.status import Full, LastEnqueue
from batchfeed.errors import BatchfeedError, DataLoss, ResourceExhausted, SpecMismatch
from batchfeed.protocol import MIX_PRODUCER, ProducerOffset
from batchfeed.schema.base import brief
from batchfeed.schema.queue import record_limit
from batchfeed.schema.status import ProducerInfo
from batchfeed.schema.subscription import DEFAULT_SUBSCRIPTION, SubscriptionSpec
from batchfeed.storage.allocator import release_gradually, trim_heap
from batchfeed.storage.base import StoredQueue
from batchfeed.storage.budget import Budget
from batchfeed.storage.payloads.base import Cost

_log = logging.getLogger("batchfeed")

_STORE_FULL = Full("the store's maxmemory", "store")
# The default floor also sinks when other queues use up a budget, and nothing here is told of that.
_FLOOR_RECHECK_SECONDS = 0.25


class Store:
    def __init__(self, stored: StoredQueue, memory: Budget, clock: Clock, wall_clock: Clock = time.monotonic) -> None:
        self.identity, self.payloads = stored.identity, stored.payloads
        self.core = QueueCore(self.identity.spec, EntryFormat(self.identity.spec, self.payloads.location))
        self.index = self.core.index
        if memory.limit:
            self.core.source.groups.fit_past_keys_to(memory.limit)
        self.clock = StorageClock(clock)  # For the deadlines of this queue's callers.
        self.on_change: Callable[[], None] = lambda: None  # A waiter might now get on.
        self.on_failure: Callable[[Failure], None] = lambda failure: None
        self.failure: Failure | None = None  # Set once this state is given up.
        self.is_storage_full = False
        self._stored, self._memory, self._wall_clock = stored, memory, wall_clock
        costs = [Cost(memory, self.index.bytes_per_record, counts_data=False), *self.payloads.costs]
        self.limits = ByteLimits(self.identity.spec, costs, self.clock, lambda: self.on_change())
        self._committer: Committer | None = None
        self._last_enqueue: tuple[float, str | None] | None = None
        self._arrivals = RecentArrivals()
        self._puts: set[asyncio.Event] = set()

    # Loading and keeping

    async def load(self, confirmed: int = 0) -> None:
        """`confirmed` is how many records an earlier owner is known to have confirmed."""
        if (log := await self._stored.open_log()) is not None:
            self._committer = Committer(self.identity.name, self.core, log, self.payloads, self.clock, self._failed)
            await self._committer.load()
        await self.payloads.attach(self)
        if log is not None and log.history != self.core.history:
            self._fail_over(log.history, max(0, confirmed - self.core.enqueued))
        self._account()

    def _fail_over(self, history: str, lost: int) -> None:
        if lost:
            _log.error("the store has lost the last %d records of queue %r", lost, self.identity.name)
        self.apply(commands.Failover(history, lost))

    @property
    def has_log(self) -> bool:
        return self._committer is not None

    @property
    def confirmed(self) -> int:
        return self._committer.confirmed if self._committer else 0

    async def sync(self) -> None:
        """Return once all that was done so far is as safe as the storage can make it."""
        if self._committer is not None:
            await self._committer.sync()

    async def checkpoint(self) -> None:
        if self._committer is not None:
            await self._committer.checkpoint()

    @contextmanager
    def putting(self) -> Iterator[None]:
        """Meanwhile there may be payloads that are not yet in the index, and still no garbage."""
        self._puts.add(ended := asyncio.Event())
        try:
            yield
        finally:
            self._puts.remove(ended)
            ended.set()

    async def catch_up(self) -> None:
        for ended in list(self._puts):
            await ended.wait()
        await self.sync()

    async def aclose(self, failure: Failure) -> None:
        """Write what can still be written, and give the state up. Later changes raise `failure`."""
        if self.failure is None:
            self.failure = failure
            with suppress(BatchfeedError):
                await self.sync()
        if self._committer is not None:
            await self._committer.aclose(failure)
        await self.payloads.attach(None)
        self.limits.account_for(0, 0, 0, True, {})
        release_gradually(self.core.release())
        trim_heap(self._memory.used + self._memory.lent)

    def _failed(self, failure: Failure) -> None:
        self.failure = failure
        self.on_failure(failure)

    def apply(
        self, command: commands.Command, entries: Entries | None = None, subscription: str = DEFAULT_SUBSCRIPTION
    ) -> None:
        if self.failure is not None:
            raise self.failure()
        freed = self.core.apply(command, entries, subscription)
        if self._committer is not None:
            self._committer.add(Change(command, entries, subscription), freed)
        elif freed is not None:
            self.payloads.free(freed)
        self._account()
        self.on_change()

    def _account(self) -> None:
        count, subscriptions = len(self.index), self.core.subscriptions.values()
        held = max((each.held for each in subscriptions), default=0)
        further_slots = max(0, sum(each.unacknowledged for each in subscriptions) - count)
        besides = further_slots * SLOT_BYTES + self.core.source.groups.nbytes
        self.limits.account_for(count, self.index.nbytes, held, self.core.closed, {self._memory: besides})
        trim_heap(self._memory.used + self._memory.lent)

    # The whole queue

    def full(self, enqueues_waiting: bool) -> Full | None:
        reached = self.limits.reached(enqueues_waiting)
        return reached or (_STORE_FULL if self.is_storage_full and enqueues_waiting else None)

    @property
    def recent_arrivals(self) -> int:
        return self._arrivals.count(self._wall_clock())

    @property
    def default_floor_may_sink_in(self) -> float:
        return min(self._arrivals.seconds_until_fewer(self._wall_clock()), _FLOOR_RECHECK_SECONDS)

    @property
    def last_enqueue(self) -> LastEnqueue | None:
        return LastEnqueue(self._wall_clock() - last[0], last[1]) if (last := self._last_enqueue) else None

    def close(self, error: str | None) -> None:
        if not self.core.closed or (error is not None and self.core.error is None):
            self.apply(commands.Close(error))

    def locate(self, entries: Entries) -> Entries:
        """The entries as they are now, in the same order, of those of the records that are still live."""
        live = self.index.get(self.index.find(entries["id"]))
        live = live[np.argsort(live["id"])]
        return live[np.searchsorted(live["id"], entries["id"][np.isin(entries["id"], live["id"])])]

    def drop_lost(self, missing: Entries, cause: str, subscription: str) -> None:
        """Raise `DataLoss`, once, for those of the records that should still be where they were not found."""
        live = self.locate(missing)
        if ids := sorted(live["id"][np.isin(live["location"], missing["location"])].tolist()):
            if self.core.source.holds_groups:  # What is left of a group is of no use.
                groups = self.core.source.groups.of(np.array(ids))
                ids = [each for group in groups for each in range(group.first_id, group.first_id + group.size)]
            self.apply(commands.Drop(ids), subscription=subscription)
            _log.error("%s", error := self.loss_of(ids, cause))
            raise error

    def loss_of(self, ids: list[int], cause: str) -> DataLoss:
        return DataLoss(
            f"the data of records {brief(ids)} of queue {self.identity.name!r} is lost: {cause}; they are dropped, "
            "and the next call goes on without them",
            ids=ids,
        )

    # Producers

    def admit(self, entries: Entries, position: ProducerOffset | None, came_before_close: bool) -> tuple[int, int]:
        """How many of the records the producer has sent before, and for how many of the rest there is room."""
        skipped = self.core.producers.already_stored(position, len(entries)) if position else 0
        if skipped == len(entries):
            return skipped, 0
        rules.check_takes_records(self.core, position.producer if position else None, came_before_close)
        self.limits.is_mix = bool(position and MIX_PRODUCER.match(position.producer))
        return skipped, self.limits.admit(entries["size"][skipped : skipped + rules.room(self.core)])

    def append(self, entries: Entries, producer: str | None) -> None:
        """Add records that were just admitted, and whose payloads have been put."""
        self._append(commands.Append(len(entries), producer), entries)

    def admit_group(self, entries: Entries) -> bool:
        """Whether there is room for all of it."""
        return len(entries) <= rules.room(self.core) and self.limits.admit_all(entries["size"])

    def append_group(self, entries: Entries, key: str, version: int, checksum: int | None) -> None:
        self._append(commands.AppendGroup(len(entries), None, key, version, checksum), entries)

    def _append(self, command: commands.Append, entries: Entries) -> None:
        self.apply(command, entries)
        self._last_enqueue = (now := self._wall_clock()), command.producer
        self._arrivals.add(len(entries), now)

    def producer(self, producer: str) -> ProducerInfo:
        return self.core.producers.info(producer)

    def named_producers(self) -> list[ProducerInfo]:
        return [self.producer(producer) for producer in sorted(self.core.producers.named)]

    def claim(self, producer: str, writer: str) -> None:
        self.core.producers.check_named(producer)
        self.apply(commands.Claim(producer, writer))

    def finish(self, producer: str) -> None:
        self.core.producers.check_named(producer)
        if producer not in self.core.producers.finished:
            self.apply(commands.Finish(producer))

    def report(self, producer: str, error: str) -> None:
        self.apply(commands.Report(producer, error))

    # Subscriptions

    def subscribe(self, name: str, spec: SubscriptionSpec) -> bool:
        """Create a subscription (True), or attach to it."""
        if (existing := self.core.subscriptions.get(name)) is not None:
            if differences := existing.own_spec.differences_in(self.identity.spec, spec):
                raise SpecMismatch(
                    f"subscription {name!r} exists with another spec: {'; '.join(differences.values())}",
                    fields=list(differences),
                )
            return False
        rules.check_can_subscribe(self.core, spec)
        if self._memory.limit and spec.start != "new" and len(self.index) * SLOT_BYTES > self._memory.room:
            raise ResourceExhausted(
                f"a subscription to {len(self.index)} records needs {len(self.index) * SLOT_BYTES} bytes, and "
                f"{self._memory.setting} leaves {self._memory.room}"
            )
        self.apply(commands.Subscribe(spec.model_dump()), subscription=name)
        return True

    def unsubscribe(self, name: str) -> None:
        self.apply(commands.Unsubscribe(), subscription=name)

    def slowest(self) -> str | None:
        """The subscription that producers would wait for."""
        subscriptions, limit = self.core.subscriptions, record_limit(self.identity.spec)

        def lag(name: str) -> tuple[bool, int]:
            return subscriptions[name].ready >= limit, subscriptions[name].unacknowledged

        return max(subscriptions, key=lag, default=None)

    def holding_up(self) -> str:
        """Why room is not being made, in words, unless that is the plain matter of a queue's only subscription."""
        core, name = self.core, self.slowest()
        if self.identity.spec.keep and rules.room(core):
            return "the queue has keep, so no record is ever freed"
        if name is None:
            return "the queue has no subscription"
        if not name and len(core.subscriptions) == 1:
            return ""
        slowest, who = core.subscriptions[name], f"subscription {name!r}" if name else "the default subscription"
        is_unread = not slowest.consumers and not slowest.acknowledged
        return f"{who} has {slowest.unacknowledged} records to go" + (
            ", and nobody has read it yet" if is_unread else ""
        )
