"""A queue's status documents, made from the store's counts and the owner's meters."""

import heapq
from collections.abc import Callable
from itertools import islice

from batchfeed.core.entries import Entries
from batchfeed.engine.calls import ReadCalls
from batchfeed.engine.monitoring.diagnosis import QueueMetrics, diagnose, slow_rank
from batchfeed.engine.monitoring.evidence import gather
from batchfeed.engine.monitoring.loops import SlowRank
from batchfeed.engine.monitoring.meters import Meters
from batchfeed.engine.monitoring.rank_lag import ranks_of
from batchfeed.engine.monitoring.rolling_sums import HISTORY_SECONDS
from batchfeed.engine.stall_watch import StallWatch
from batchfeed.engine.state.status import Status
from batchfeed.engine.tickets import TicketDesk
from batchfeed.engine.wait_reasons import WaitReasons
from batchfeed.protocol import AUTOMATIC_PREFIX, LOAD_PREFIX, ConsumerRank
from batchfeed.schema import activity
from batchfeed.schema.queue import UNBOUNDED
from batchfeed.schema.status import ConsumerInfo, ProducerInfo, QueueInfo, SubscriptionInfo, WaiterInfo

WAITERS_SHOWN = 5  # Of each line.
CALLERS_SHOWN = 20
RANKS_SHOWN = 32
_SAMPLE_BYTES = 32 * 2**20


class StatusReporter:
    def __init__(
        self,
        calls: ReadCalls,
        stalls: StallWatch,
        reasons: WaitReasons,
        meters: Meters,
        subscriptions: Callable[[], list[SubscriptionInfo]],
        desk: TicketDesk | None,
    ) -> None:
        self._store, self._identity, self._calls = calls.store, calls.store.queue.identity, calls
        self._subscriptions, self._desk = subscriptions, desk
        self._stalls, self._reasons, self._meters = stalls, reasons, meters

    async def info(self) -> QueueInfo:
        async with self._calls.call():
            status, identity = self._stalls.status(), self._identity
            return QueueInfo(
                name=identity.name,
                container=identity.container,
                incarnation=identity.incarnation,
                spec=identity.spec,
                size=status.ready,
                held=status.held,
                bytes=status.nbytes,
                closed=status.closed,
                error=status.error,
                counters=status.counters,
                waiters=[
                    self._reasons.describe(status, line.places[ahead], ahead)
                    for line in (self._calls.enqueues, self._calls.draws)
                    for ahead in range(len(line.places))
                ]
                + self._waiting_workers(None),
                producers=self._store.queue.named_producers(),
                consumers=status.consumers,
                subscription=self._store.name,
                subscriptions=self._subscriptions(),
                groups=self._store.core.source.groups.stored,
                pacing=self._desk.info() if self._desk else None,
            )

    def summary(self) -> activity.QueueSummary:
        return self._summary(self._gather())

    async def details(self) -> activity.QueueStatus:
        """Its size is bounded: of many waiters, producers or consumers, only those that matter most are listed."""
        async with self._calls.call():
            named = self._store.queue.named_producers()
            queue = self._gather()
        meters, now, status, slow = self._meters, self._meters.clock(), queue.status, slow_rank(queue)
        producers, producer_count = self._producers(named, status, now)
        consumers = heapq.nsmallest(
            CALLERS_SHOWN,
            status.consumers,
            key=lambda each: (
                not slow or each.id != slow.consumer,
                each.id.startswith(AUTOMATIC_PREFIX),
                -each.spec.processes,
            ),
        )
        enqueued = list(map(int, meters.incoming.seconds(now - 1, HISTORY_SECONDS)))
        delivered = list(map(int, meters.outgoing.seconds(now - 1, HISTORY_SECONDS)))
        return activity.QueueStatus(
            **dict(self._summary(queue)),
            spec=self._identity.spec,
            error=status.error,
            waiters=[
                self._reasons.describe(status, line.places[ahead], ahead)
                for line in (self._calls.draws, self._calls.enqueues)
                for ahead in range(min(len(line.places), WAITERS_SHOWN))
            ]
            + self._waiting_workers(WAITERS_SHOWN),
            producers=producers,
            producer_count=producer_count,
            consumers=[self._consumer(consumer, queue, slow) for consumer in consumers],
            consumer_count=len(status.consumers),
            history=activity.History(enqueued=enqueued, delivered=delivered),
        )

    async def sample(self, count: int) -> Entries:
        """Up to `count` ready records as stored, and fewer if they are large."""
        async with self._calls.call():
            index = self._store.queue.index
            fitting = _SAMPLE_BYTES * len(index) // (index.nbytes + 1)
            return self._store.peek(min(count, max(1, fitting)))

    def _waiting_workers(self, most: int | None) -> list[WaiterInfo]:
        return list(islice(self._desk.waiters(), most)) if self._desk else []

    def _gather(self) -> QueueMetrics:
        """The diagnosis also covers waits that have just ended, so the status must explain those too."""
        meters = self._meters
        status = self._stalls.status(waited_lately=meters.share(meters.starved, meters.clock()) > 0)
        return gather(self._calls, status, meters, self._desk)

    def _summary(self, queue: QueueMetrics) -> activity.QueueSummary:
        spec, status = queue.spec, queue.status
        return activity.QueueSummary(
            name=self._identity.name,
            container=self._identity.container,
            incarnation=self._identity.incarnation,
            **diagnose(queue)._asdict(),
            kind=spec.kind,
            size=status.ready,
            held=status.uncommitted,
            kept=status.kept,
            bytes=status.nbytes,
            capacity=None if spec.capacity == UNBOUNDED else spec.capacity,
            min_after_dequeue=spec.stated_floor,
            default_floor=queue.default_floor if spec.min_after_dequeue is None else None,
            max_bytes=spec.max_bytes,
            closed=status.closed,
            counters=status.counters.model_copy(update={"acknowledged": status.counters.acknowledged + status.kept}),
            enqueue_rate=round(queue.enqueue_rate, 2),
            delivery_rate=round(queue.delivery_rate, 2),
            this_server=queue.measured,
            pacing=self._desk.info() if self._desk else None,
            subscription=self._store.name,
        )

    def _consumer(self, consumer: ConsumerInfo, queue: QueueMetrics, slow: SlowRank | None) -> activity.ConsumerStatus:
        lag, asked = self._meters.rank_lags.get((consumer.id, consumer.generation)), queue.status.asked
        named = slow.rank if slow and slow.consumer == consumer.id else None
        ranks = ranks_of(consumer, asked.get(consumer.id, {}), lag, self._meters.clock(), RANKS_SHOWN, named)
        ranks = [self._with_reports(rank, consumer) for rank in ranks]
        if (replicas := consumer.spec.replicas) > 1:  # So far, each `rank` is the number of a process.
            ranks = [
                rank.model_copy(update={"rank": rank.rank // replicas, "replica": rank.rank % replicas})
                for rank in ranks
            ]
        return activity.ConsumerStatus(
            **consumer.model_dump(include={"id", "step", "next_step", "held", "held_bytes", "ended"}),
            world_size=consumer.spec.world_size,
            ranks=ranks,
        )

    def _with_reports(self, rank: activity.RankStatus, consumer: ConsumerInfo) -> activity.RankStatus:
        now = self._meters.clock()
        if (meter := self._meters.ranks.get(ConsumerRank(consumer.id, consumer.generation, rank.rank))) is None:
            return rank
        heard = {"idle_seconds": round(now - meter.heard_at, 1), "has_left": meter.left_at is not None}
        return rank.model_copy(update=heard | {"loop": meter.current_report(now)})

    def _producers(
        self, named: list[ProducerInfo], status: Status, now: float
    ) -> tuple[list[activity.ProducerStatus], int]:
        seen, known = self._meters.producers, {producer.id: producer for producer in named}
        lately = {producer for producer, (_, at) in seen.items() if now - at < HISTORY_SECONDS}
        ids = known.keys() | lately | status.reports.keys()

        def relevance(producer: str) -> tuple[bool, bool, bool, bool, str]:
            """Lower comes first. Every load leaves an unfinished producer behind, so the idle ones come last."""
            info, is_load = known.get(producer), producer.startswith(LOAD_PREFIX)
            is_idle_load, has_finished = is_load and producer not in lately, info is not None and info.finished
            return producer not in status.reports, is_idle_load, has_finished, is_load or info is None, producer

        rows = []
        for producer in heapq.nsmallest(CALLERS_SHOWN, ids, key=relevance):
            info, (records, at) = known.get(producer), seen.get(producer, (0, None))
            rows.append(
                activity.ProducerStatus(
                    id=producer,
                    records=info.next_offset if info else records,
                    finished=info is not None and info.finished,
                    idle_seconds=None if at is None else round(now - at, 1),
                    error=status.reports.get(producer),
                )
            )
        return rows, len(ids)
