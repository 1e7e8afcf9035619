"""What an owner measures of its queue.

Each hook runs once for a request, never for a record. Work on arrays is done only for a sample of the requests.
"""

import math
import time
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import TypeVar

from batchfeed.batching.batch_format import BatchFormats
from batchfeed.core.entries import Entries, EntryFormat
from batchfeed.engine.monitoring.efficiency import count_elements
from batchfeed.engine.monitoring.loops import RankMeter
from batchfeed.engine.monitoring.rank_lag import RankLag
from batchfeed.engine.monitoring.rhythm import Rhythm
from batchfeed.engine.monitoring.rolling_sums import HISTORY_SECONDS, WINDOW_SECONDS, RollingSum, WaitClock
from batchfeed.engine.state.subscription import DealtSteps
from batchfeed.protocol import ConsumerRank, Fetch
from batchfeed.schema.batch import BatchSpec
from batchfeed.schema.loop import LoopReport

SAMPLES_PER_SECOND = 20
_CALLERS_KEPT = 2048

Key = TypeVar("Key")
Value = TypeVar("Value")


def _remember(latest: OrderedDict[Key, Value], key: Key, value: Value) -> None:
    latest[key] = value
    latest.move_to_end(key)
    if len(latest) > _CALLERS_KEPT:
        latest.popitem(last=False)


class Sampler:
    """Picks the first few requests of each second."""

    def __init__(self) -> None:
        self._second = self._taken = 0

    def takes(self, now: float) -> bool:
        if int(now) != self._second:
            self._second, self._taken = int(now), 0
        self._taken += 1
        return self._taken <= SAMPLES_PER_SECOND


class Meters:
    def __init__(
        self,
        entry_format: EntryFormat,
        starved: WaitClock,
        blocked: WaitClock,
        clock: Callable[[], float] = time.monotonic,
        is_reloaded: bool = False,
    ) -> None:
        self.clock = clock
        self.is_reloaded = is_reloaded  # Trainers were reading before this owner loaded the queue.
        self.starved, self.blocked = starved, blocked
        self.incoming, self.outgoing = RollingSum(), RollingSum()
        self.real_elements, self.batch_elements = RollingSum(), RollingSum()
        self.resent = 0
        self.supply, self.demand = Rhythm(), Rhythm()  # Of enqueues, and of deliveries.
        self.dequeued_at = -math.inf
        # For each producer, its records and when the last came.
        self.producers: OrderedDict[str, tuple[int, float]] = OrderedDict()
        self.rank_lags: OrderedDict[tuple[str, int], RankLag] = OrderedDict()
        self.ranks: OrderedDict[ConsumerRank, RankMeter] = OrderedDict()
        self.failed_at: OrderedDict[str, float] = OrderedDict()  # When each producer reported its error.
        self._entry_format, components = entry_format, entry_format.components
        self._batch_formats = BatchFormats()
        self._pads = any(component.shape and component.variable_axes for component in components)
        self.began = clock()
        self._deliveries = Sampler()

    # Hooks

    def enqueued(self, count: int, producer: str | None) -> None:
        now = self.clock()
        self.incoming.add(now, count)
        self.supply.note(now, count)
        if producer is not None:
            _remember(self.producers, producer, (self.producers.get(producer, (0, now))[0] + count, now))

    def failed(self, producer: str) -> None:
        _remember(self.failed_at, producer, self.clock())

    def dequeued(self, entries: Entries, spec: BatchSpec | None) -> None:
        self.dequeued_at = self.clock()
        self._delivered(entries, [len(entries)], spec, self.dequeued_at)

    def fetched(self, consumer_rank: ConsumerRank, fetch: Fetch, steps: DealtSteps) -> None:
        now, spec = self.clock(), steps.spec
        self._delivered(steps.entries, steps.counts, spec, now, steps)
        if rank := self.ranks.get(consumer_rank):
            self.resent += sum(steps.counts[: max(0, rank.sent_before - fetch.step)])
            rank.served(fetch.step + len(steps.counts), now)
        if spec.processes > 1:
            key = consumer_rank.consumer, consumer_rank.generation
            _remember(self.rank_lags, key, lag := self.rank_lags.get(key) or RankLag())
            lag.asked.reach(fetch.step, now)
            lag.acked.reach(fetch.ack_before or 0, now)

    def acked(self, consumer_rank: ConsumerRank, before: int | None) -> None:
        if before is not None and (lag := self.rank_lags.get((consumer_rank.consumer, consumer_rank.generation))):
            lag.acked.reach(before, self.clock())

    def heard(self, consumer_rank: ConsumerRank, report: LoopReport | None, loop_waits: bool = False) -> None:
        now = self.clock()
        _remember(self.ranks, consumer_rank, rank := self.ranks.get(consumer_rank) or RankMeter(now))
        rank.heard(report, loop_waits, now)

    def _delivered(
        self,
        entries: Entries,
        counts: Sequence[int],
        spec: BatchSpec | None,
        now: float,
        dealt: DealtSteps | None = None,
    ) -> None:
        self.outgoing.add(now, len(entries))
        self.demand.note(now, len(entries))
        if self._pads and spec is not None and self._deliveries.takes(now):
            components, lengths = self._entry_format.components, self._entry_format.lengths(entries)
            real, whole = count_elements(components, lengths, counts, self._batch_formats.of(spec, components), dealt)
            self.real_elements.add(now, real)
            self.batch_elements.add(now, whole)

    # Readings

    def per_second(self, sums: RollingSum, now: float, window: int = WINDOW_SECONDS) -> float:
        span = min(window - 1 + now % 1, now - self.began)
        return sum(sums.seconds(now, window)) / max(span, 1.0)

    def enqueue_rate(self, now: float) -> float:
        return self.supply.rate(now) or self.per_second(self.incoming, now)

    def delivery_rate(self, now: float) -> float:
        """Trainers that keep running out of records follow the producers' period."""
        return self.demand.rate(now) or self.per_second(self.outgoing, now, self.supply.window(now))

    def share(self, waits: WaitClock, now: float, window: int = WINDOW_SECONDS) -> float:
        return min(1.0, self.per_second(waits.occupied(now), now, window))

    def padding_efficiency(self, now: float) -> float | None:
        """The real share of the batches of the last two minutes or, if there were none, of all batches."""
        if whole := sum(self.batch_elements.seconds(now, HISTORY_SECONDS)):
            return sum(self.real_elements.seconds(now, HISTORY_SECONDS)) / whole
        return self.real_elements.total / self.batch_elements.total if self.batch_elements.total else None
