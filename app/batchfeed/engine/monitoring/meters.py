"""What an owner measures of its queue.

Each hook runs once for a request, never for a record. Work on arrays is done only for a sample of the requests.
"""

import time
from array import array
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import TypeVar

from batchfeed.batching.batch_format import BatchFormats
from batchfeed.core.entries import Entries, EntryFormat
from batchfeed.engine.monitoring.efficiency import count_elements
from batchfeed.engine.monitoring.rank_lag import RankLag
from batchfeed.engine.monitoring.rolling_sums import HISTORY_SECONDS, RollingSum, WaitClock
from batchfeed.engine.state.subscription import DealtSteps
from batchfeed.protocol import ConsumerRank, Fetch
from batchfeed.schema.batch import BatchSpec
from batchfeed.schema.loop import LoopReport

# What "recent" means for rates and shares.
WINDOW_SECONDS = 10
SAMPLES_PER_SECOND = 20
MEASURED_COMPONENTS = 4
LENGTHS_KEPT = 4096
_LENGTHS_PER_REQUEST = 256
_CALLERS_KEPT = 2048

Key = TypeVar("Key")
Value = TypeVar("Value")


def _remember(latest: OrderedDict[Key, Value], key: Key, value: Value) -> None:
    latest[key] = value
    latest.move_to_end(key)
    if len(latest) > _CALLERS_KEPT:
        latest.popitem(last=False)


class _Sampler:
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
    ) -> None:
        self.clock = clock
        self.starved, self.blocked = starved, blocked
        self.incoming, self.outgoing = RollingSum(), RollingSum()
        self.real_elements, self.batch_elements = RollingSum(), RollingSum()
        self.resent = 0
        self.delivered_at = 0.0
        # For each producer, its records and when the last came.
        self.producers: OrderedDict[str, tuple[int, float]] = OrderedDict()
        self.rank_lags: OrderedDict[tuple[str, int], RankLag] = OrderedDict()
        # For each rank, its latest report and when that came.
        self.reports: OrderedDict[ConsumerRank, tuple[LoopReport, float]] = OrderedDict()
        self._entry_format, components = entry_format, entry_format.components
        varying = [each for each in components if each.variable_axes or each.is_string]
        self.lengths = [(component, array("q")) for component in varying[:MEASURED_COMPONENTS]]
        self._batch_formats = BatchFormats()
        self._pads = any(component.shape and component.variable_axes for component in components)
        self._began = clock()
        self._sent_before: OrderedDict[ConsumerRank, int] = OrderedDict()
        self._enqueues, self._deliveries = _Sampler(), _Sampler()

    # Hooks

    def enqueued(self, entries: Entries, producer: str | None) -> None:
        now, count = self.clock(), len(entries)
        self.incoming.add(now, count)
        if producer is not None:
            _remember(self.producers, producer, (self.producers.get(producer, (0, now))[0] + count, now))
        if self.lengths and self._enqueues.takes(now):
            picked = self._entry_format.lengths(entries[:: -(-count // _LENGTHS_PER_REQUEST)])
            for component, kept in self.lengths:
                kept.frombytes(picked[component.name][:, 0].tobytes())
                del kept[:-LENGTHS_KEPT]

    def dequeued(self, entries: Entries, spec: BatchSpec | None) -> None:
        self._delivered(entries, [len(entries)], spec, self.clock())

    def fetched(self, consumer_rank: ConsumerRank, fetch: Fetch, steps: DealtSteps) -> None:
        now, spec = self.clock(), steps.spec
        self._delivered(steps.entries, steps.counts, spec, now, steps)
        sent_before = self._sent_before.get(consumer_rank, 0)
        self.resent += sum(steps.counts[: max(0, sent_before - fetch.step)])
        _remember(self._sent_before, consumer_rank, max(sent_before, fetch.step + len(steps.counts)))
        if spec.world_size > 1:
            key = consumer_rank.consumer, consumer_rank.generation
            _remember(self.rank_lags, key, lag := self.rank_lags.get(key) or RankLag())
            lag.asked.reach(fetch.step, now)
            lag.acked.reach(fetch.ack_before or 0, now)

    def acked(self, consumer_rank: ConsumerRank, before: int | None) -> None:
        if before is not None and (lag := self.rank_lags.get((consumer_rank.consumer, consumer_rank.generation))):
            lag.acked.reach(before, self.clock())

    def heard(self, consumer_rank: ConsumerRank, report: LoopReport | None) -> None:
        if report is not None:
            _remember(self.reports, consumer_rank, (report, self.clock()))

    def _delivered(
        self,
        entries: Entries,
        counts: Sequence[int],
        spec: BatchSpec | None,
        now: float,
        dealt: DealtSteps | None = None,
    ) -> None:
        self.outgoing.add(now, len(entries))
        self.delivered_at = now
        if self._pads and spec is not None and self._deliveries.takes(now):
            components, lengths = self._entry_format.components, self._entry_format.lengths(entries)
            real, whole = count_elements(components, lengths, counts, self._batch_formats.of(spec, components), dealt)
            self.real_elements.add(now, real)
            self.batch_elements.add(now, whole)

    # Readings

    def per_second(self, sums: RollingSum, now: float) -> float:
        span = min(WINDOW_SECONDS - 1 + now % 1, now - self._began)
        return sum(sums.seconds(now, WINDOW_SECONDS)) / max(span, 1.0)

    def share(self, waits: WaitClock, now: float) -> float:
        return min(1.0, self.per_second(waits.occupied(now), now))

    def padding_efficiency(self, now: float) -> float | None:
        """The real share of the batches of the last two minutes or, if there were none, of all batches."""
        if whole := sum(self.batch_elements.seconds(now, HISTORY_SECONDS)):
            return sum(self.real_elements.seconds(now, HISTORY_SECONDS)) / whole
        return self.real_elements.total / self.batch_elements.total if self.batch_elements.total else None
