"""Measures how a trainer's loop spends its time, for the status page. Nothing here runs for each batch."""

import threading
import time
from collections import defaultdict, deque
from dataclasses import dataclass, field
from typing import NamedTuple

from batchfeed.client.consuming.cursor import Cursor
from batchfeed.client.consuming.stack_samples import Sample
from batchfeed.schema.loop import LoopReport

WINDOW_SECONDS = 10.0
REPORT_SECONDS = 1.0  # The least time between two reports.
# A loop is stuck once it has had no batch for a few of its usual steps, within these bounds.
_USUAL_STEPS, _LEAST_PATIENCE, _MOST_PATIENCE = 3, 2.0, 30.0


class _Totals(NamedTuple):
    at: float
    step: int
    working: float
    cpu: float


@dataclass
class _Span:
    """From one report to the next: the totals at its start, and the seconds that each sample stands for."""

    start: _Totals
    samples: dict[Sample, float] = field(default_factory=dict)


class LoopMeter:
    """The thread that fetches and the heartbeat's both call it."""

    def __init__(self, cursor: Cursor) -> None:
        self.thread: int | None = None  # The loop's, once it has begun.
        self._cursor = cursor
        self._lock = threading.Lock()
        self._spans: deque[_Span] = deque()
        self._step, self._moved_at, self._sampled_at = cursor.step, 0.0, 0.0

    def begin(self, now: float) -> None:
        with self._lock:
            self._spans = deque([_Span(self._totals(now))])
            self._moved_at = self._sampled_at = now
            self.thread = threading.get_ident()

    def add(self, sample: Sample, now: float) -> None:
        with self._lock:
            samples = self._spans[-1].samples
            samples[sample] = samples.get(sample, 0.0) + now - self._sampled_at
            self._sampled_at = now

    def report(self, now: float) -> LoopReport | None:
        """One to go with a request that is sent anyway, if it is time for one."""
        with self._lock:
            return self._report(now) if self._spans and now - self._spans[-1].start.at >= REPORT_SECONDS else None

    def report_if_stuck(self, now: float) -> LoopReport | None:
        """One that is worth a request of its own. They come ever more rarely."""
        with self._lock:
            stuck = self._stuck_seconds(now) if self._spans else 0.0
            return self._report(now) if stuck and now - self._spans[-1].start.at >= self._patience(stuck) else None

    def _totals(self, now: float) -> _Totals:
        return _Totals(now, self._cursor.steps_done, self._cursor.working_seconds(now), time.process_time())

    def _patience(self, stuck: float = 0.0) -> float:
        return min(max(_USUAL_STEPS * self._cursor.pace, stuck / 4, _LEAST_PATIENCE), _MOST_PATIENCE)

    def _stuck_seconds(self, now: float) -> float:
        if self._step != self._cursor.step:
            self._step, self._moved_at = self._cursor.step, now
        return now - self._moved_at if now - self._moved_at >= self._patience() else 0.0

    def _report(self, now: float) -> LoopReport:
        spans, stuck, end = self._spans, self._stuck_seconds(now), self._totals(now)
        # Of a stuck loop, only the step that it is in says why.
        while len(spans) > 1 and (
            now - spans[1].start.at >= WINDOW_SECONDS or (stuck and spans[0].start.step != end.step)
        ):
            spans.popleft()
        start, places, kinds = spans[0].start, defaultdict[str, float](float), defaultdict[str, float](float)
        for span in spans:
            for (place, kind), spent in span.samples.items():
                places[place] += spent
                kinds[kind] += spent
        spans.append(_Span(end))
        seconds, cpu = now - start.at, end.cpu - start.cpu
        place = max(places, key=places.__getitem__, default="")

        def share(part: float) -> float:
            return round(min(max(part / seconds, 0.0), 1.0), 3)

        return LoopReport(
            seconds=round(seconds, 3),
            steps=max(0, end.step - start.step),
            stuck_seconds=round(stuck, 1),
            # The steps that are read ahead need no request.
            next_in=round(self._patience(stuck * 4 / 3) + self._cursor.pace * self._cursor.depth * (not stuck), 1),
            data_share=share(seconds - (end.working - start.working)),
            peer_share=share(kinds["collective"] + max(0.0, kinds["backward"] - cpu)),
            cpu_share=round(cpu / seconds, 3),
            place=place,
            place_share=share(places[place]),
        )
