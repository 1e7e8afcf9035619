"""The store that keeps a queue in this process. No operation suspends, so none can be cancelled halfway."""

import asyncio
import time
from bisect import bisect
from collections.abc import Callable, Collection
from itertools import accumulate
from itertools import count as counting

import numpy as np

from batchfeed.batching.batch_format import BatchFormats
from batchfeed.batching.plan import needs_planning
from batchfeed.core import commands, rules
from batchfeed.core.consumers import Consumer
from batchfeed.core.leases import Leases
from batchfeed.core.queue import QueueCore
from batchfeed.errors import InvalidArgument
from batchfeed.protocol import ConsumerRank, Fetch, Identity, ProducerOffset, Steps
from batchfeed.records.records import Records
from batchfeed.schema.batch import ConsumerSpec, SavedState, check_rank
from batchfeed.schema.status import ConsumerInfo, Counters, ProducerInfo
from batchfeed.stores import dealing
from batchfeed.stores.base import Appended, DealConditions, Hold, LastEnqueue, Listeners, Status, Store
from batchfeed.stores.budget import MemoryBudget, Share
from batchfeed.stores.catalog import MemoryCatalog
from batchfeed.stores.clock import Clock, listening_time
from batchfeed.stores.limits import ByteLimits
from batchfeed.stores.memory_dealer import MemoryDealer
from batchfeed.stores.state import QueueState


class MemoryStore:
    def __init__(
        self, identity: Identity, budget: MemoryBudget, clock: Clock, wall_clock: Clock = time.monotonic
    ) -> None:
        self.identity = identity
        self.clock = clock
        self.listeners = Listeners()
        self.on_destroy: Callable[[], object] = lambda: None
        self._notes: dict[str, bytes] = {}
        self._last_enqueue: tuple[float, str | None] | None = None
        self._wall_clock = wall_clock
        self._limits = ByteLimits(identity.spec, budget, clock, lambda: self.listeners.changed())
        self.share: Share | None = self._limits.share
        self._hold_ids = counting()
        self._batch_formats = BatchFormats()
        self._adopt(QueueState(identity.spec))

    def _adopt(self, state: QueueState) -> None:
        self._state = state
        state.slab.sweep()
        self._account()
        self._leases = Leases()
        self._asked: dict[str, dict[int, int]] = {}
        for consumer in state.core.consumers.values():
            self._renew(consumer)

    @property
    def _core(self) -> QueueCore:
        return self._state.core

    def _apply(self, command: commands.Command, records: Records | None = None) -> None:
        self._state.apply(command, records)
        if self._state.slab.needs_sweeping:
            self._sweep()
        self._account()
        self.listeners.changed()

    def _account(self) -> None:
        slab, core = self._state.slab, self._state.core
        self._limits.account_for(len(slab), slab.nbytes, core.held, core.closed)

    def _sweep(self) -> None:
        """At once, since an in-process caller may never give its event loop a turn."""
        self._state.slab.sweep()

    async def status(self, enqueues_waiting: bool) -> Status:
        core, last = self._core, self._last_enqueue
        return Status(
            ready=len(core.order),
            held=core.held,
            nbytes=self._state.slab.nbytes,
            closed=core.closed,
            sealed=rules.is_sealed(core, enqueues_waiting),
            error=core.error,
            counters=Counters(
                enqueued=core.enqueued, acknowledged=core.acknowledged, returned=core.returned, skipped=core.skipped
            ),
            consumers=[self._describe(consumer) for consumer in core.consumers.values()],
            finished_producers=len(core.producers.finished),
            asked=self._asked,
            reports=dict(core.producers.reports),
            full=self._limits.reached(enqueues_waiting),
            last_enqueue=LastEnqueue(self._wall_clock() - last[0], last[1]) if last else None,
        )

    async def is_closed(self) -> bool:
        return self._core.closed

    async def status_if_stuck(self, enqueues_waiting: bool) -> Status | None:
        return await self.status(enqueues_waiting) if self._limits.reached(enqueues_waiting) else None

    async def sync(self) -> None:
        pass

    async def check_sizes(self, records: Records) -> None:
        self._limits.check_each_fits(records)

    async def arrive(self, waiter: str, has_place: bool) -> bool:
        return has_place or not self._core.closed

    async def depart(self, waiter: str, keep_seconds: float) -> None:
        pass

    async def append(self, records: Records, position: ProducerOffset | None, waiter: str | None) -> Appended:
        core, producer = self._core, position.producer if position else None
        skipped = core.producers.already_stored(position, len(records)) if position else 0
        if skipped == len(records):
            return Appended(0, skipped, core.producers.offset(producer) if producer else None)
        rules.check_takes_records(core, core.producers, producer, came_before_close=waiter is not None)
        fresh = records.slice(skipped, min(len(records), skipped + rules.room(core)))
        fresh = fresh.slice(0, self._limits.admit(fresh))
        if len(fresh):
            self._apply(commands.Append(len(fresh), producer), fresh)
            self._last_enqueue = self._wall_clock(), producer
        return Appended(len(fresh), skipped, core.producers.offset(producer) if producer else None)

    async def check_can_fill(self, count: int, enqueues_waiting: bool) -> None:
        rules.check_can_fill(self._core, count, enqueues_waiting)

    async def draw(self, count: int, or_fewer: bool, enqueues_waiting: bool) -> Hold | None:
        self._reclaim_pools(enqueues_waiting, None)
        count = min(count, rules.drawable(self._core, count, or_fewer=or_fewer, enqueues_waiting=enqueues_waiting))
        if not count:
            return None
        hold = next(self._hold_ids)
        self._apply(commands.Draw(hold, count))
        return Hold(hold, self._state.slab.get(self._core.holds[hold]))

    async def settle(self, hold: Hold, delivered: bool) -> None:
        self._apply(commands.Settle(hold.id, delivered))

    async def peek(self, count: int) -> Records:
        return self._state.slab.get(self._core.order.peek(count))

    async def earliest(self, count: int) -> Records:
        slots = self._core.order.slots()
        return self._state.slab.get(slots[np.argsort(self._state.slab.ids[slots], kind="stable")[:count]])

    async def note(self, key: str) -> bytes | None:
        return self._notes.get(key)

    async def set_note(self, key: str, value: bytes) -> bytes:
        return self._notes.setdefault(key, value)

    async def close(self, error: str | None, cancel_pending_enqueues: bool) -> None:
        if not self._core.closed or (error is not None and self._core.error is None):
            self._apply(commands.Close(error))

    async def destroy(self) -> None:
        self.on_destroy()
        self._state.slab.clear()
        self._adopt(QueueState(self.identity.spec))

    async def producer(self, producer: str) -> ProducerInfo:
        return self._core.producers.info(producer)

    async def named_producers(self) -> list[ProducerInfo]:
        return [self._core.producers.info(producer) for producer in sorted(self._core.producers.named)]

    async def claim(self, producer: str, writer: str) -> None:
        self._core.producers.check_named(producer)
        self._apply(commands.Claim(producer, writer))

    async def finish(self, producer: str) -> None:
        self._core.producers.check_named(producer)
        if producer not in self._core.producers.finished:
            self._apply(commands.Finish(producer))

    async def report(self, producer: str, error: str) -> None:
        self._apply(commands.Report(producer, error))

    async def consumer_count(self) -> int:
        return len(self._core.consumers)

    async def consumer(self, consumer: str) -> ConsumerInfo:
        return self._describe(self._find(consumer))

    async def open(self, consumer: str, spec: ConsumerSpec, rank: int | None) -> bool:
        check_rank(spec, rank)
        existing = self._core.consumers.get(consumer)
        if existing is None:
            self._apply(commands.Open(consumer, spec.model_dump()))
        else:
            existing.check_attachable(spec)
            if rank is not None:
                self._apply(commands.Ack(consumer, rank, existing.first_step))
        self._renew(self._core.consumers[consumer])
        return existing is None

    async def ack(self, rank: ConsumerRank, before: int | None) -> None:
        consumer = self._seated(rank)
        self._renew(consumer)
        if before is not None and before > consumer.acked[rank.rank]:
            consumer.check_dealt_before(before)
            self._apply(commands.Ack(rank.consumer, rank.rank, before))

    async def begin_fetch(self, rank: ConsumerRank, fetch: Fetch) -> ConsumerSpec:
        consumer = self._seated(rank)
        consumer.check_fetchable(fetch.step)
        rules.check_acknowledges_only_seen(fetch)
        await self.ack(rank, fetch.ack_before)
        self._asked.setdefault(rank.consumer, {})[rank.rank] = fetch.step
        return consumer.spec

    async def deal(self, rank: ConsumerRank, fetch: Fetch, now: DealConditions) -> bool:
        consumer = self._seated(rank)
        if not consumer.ended and fetch.step == consumer.next_step:
            self._reclaim_pools(now.enqueues_waiting, rank.consumer)
            slab, dealer = self._state.slab, MemoryDealer(self._state, self._apply, rank.consumer, now)
            steps = dealing.steps_to_deal(consumer.spec, fetch, len(slab), slab.nbytes)
            if needs_planning(batch_format := self._batch_formats.of(consumer.spec, slab.components), consumer.spec):
                now = now._replace(out_of_bytes=self._limits.reached(now.enqueues_waiting) is not None)
                await dealing.deal_planned(dealer, batch_format, steps, now)
            else:
                dealer.deal_as_drawn(steps)
            consumer = self._seated(rank)
        return consumer.ended or fetch.step < consumer.next_step

    def _reclaim_pools(self, enqueues_waiting: bool, asker: str | None) -> None:
        if rules.is_sealed(self._core, enqueues_waiting) or self._limits.reached(enqueues_waiting):
            for consumer in rules.idle_pools(self._core, asker):
                self._apply(commands.Unpool(consumer))

    async def read(self, rank: ConsumerRank, fetch: Fetch) -> Steps | None:
        consumer = self._seated(rank)
        consumer.check_fetchable(fetch.step)
        self._renew(consumer)
        if fetch.step == consumer.next_step:
            if consumer.ended:
                raise rules.the_end(self._core, skipped=consumer.skipped)
            return None
        shares = [step.share_of(rank.rank) for step in consumer.dealt(fetch.step, fetch.max_steps)]
        counts, slab = list(map(len, shares)), self._state.slab
        count = max(1, bisect(list(accumulate(counts)), dealing.records_to_send(len(slab), slab.nbytes)))
        records = slab.get(np.concatenate(shares[:count]))
        pressure = self._limits.pressure(consumer.held, consumer.held_bytes)
        return Steps(fetch.step, counts[:count], records, pressure, consumer.skipped)

    async def resume(self, consumer: str, state: SavedState, spec: ConsumerSpec, rank: int | None) -> None:
        check_rank(spec, rank)
        rules.check_same_queue(state, self.identity)
        existing = self._find(consumer)
        existing.check_resumable(state)
        self._asked.pop(consumer, None)
        self._apply(commands.AckAll(consumer, state.step))
        if existing.spec.differences(spec):
            self._apply(commands.Regroup(consumer, spec.model_dump()))
        elif rank is not None:
            self._apply(commands.Ack(consumer, rank, state.step))
        self._renew(self._core.consumers[consumer])

    async def leave(self, consumer: str) -> None:
        if consumer in self._core.consumers:
            self._apply(commands.Leave(consumer))
        self._leases.drop(consumer)
        self._asked.pop(consumer, None)

    async def expire_leases(self, waiting: Collection[str]) -> float | None:
        for consumer in self._leases.overdue(self.clock()):
            if consumer in waiting:
                self._renew(self._core.consumers[consumer])
            else:
                await self.leave(consumer)
        return self._leases.next_due_in(self.clock())

    def _renew(self, consumer: Consumer) -> None:
        self._leases.renew(consumer.name, consumer.spec.lease, self.clock())

    def _seated(self, rank: ConsumerRank) -> Consumer:
        return rules.check_current(self._core.consumers.get(rank.consumer), rank)

    def _find(self, consumer: str) -> Consumer:
        return rules.found(self._core.consumers.get(consumer), consumer, self.identity)

    def _describe(self, consumer: Consumer) -> ConsumerInfo:
        slab = self._state.slab
        return consumer.describe(self.identity.incarnation, slab.weigh(consumer.pool), self._core.closed and not slab)


class ServedStore(MemoryStore):
    def _sweep(self) -> None:
        """Freeing costs as much as gathering, so a server does it after the answer, while the trainer reads that."""
        asyncio.get_running_loop().call_soon(self._state.slab.sweep)


class MemoryStores:
    """Stores with no disk behind them."""

    _store_type = MemoryStore

    def __init__(
        self, budget: MemoryBudget | None = None, clock: Clock = listening_time, wall_clock: Clock = time.monotonic
    ) -> None:
        self.catalog = MemoryCatalog()
        self._budget = budget or MemoryBudget()
        self._clocks = clock, wall_clock
        self._stores: dict[tuple[str, str], MemoryStore] = {}

    async def start(self) -> None:
        pass

    async def check_ready(self) -> None:
        pass

    async def places(self) -> list[tuple[str, str]]:
        return sorted(self._stores)

    async def find(self, container: str, name: str) -> Store | None:
        return self._stores.get((container, name))

    async def create(self, identity: Identity) -> Store:
        if identity.spec.durable:
            raise InvalidArgument("a durable queue needs a server: run `batchfeed serve`")
        return self._keep(self._store_type(identity, self._budget, *self._clocks))

    def _keep(self, store: MemoryStore) -> Store:
        place = store.identity.container, store.identity.name
        self._stores[place], store.on_destroy = store, lambda: self._stores.pop(place)
        return store

    async def aclose(self) -> None:
        pass
