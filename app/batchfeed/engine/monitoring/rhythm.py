"""The period of calls that come in bursts, so that neither a verdict nor a rate changes between two of them."""

import math
from collections import deque
from dataclasses import dataclass
from itertools import pairwise

from batchfeed.engine.monitoring.rolling_sums import HISTORY_SECONDS, WINDOW_SECONDS

# A caller whose period is not known yet is taken to have stopped after this silence.
FIRST_PAUSE_SECONDS = 30.0
# The pause that ends a burst. Calls that have gone on for a whole window need a longer one, as they may only stumble.
_PAUSE_SECONDS, _PAUSE_IF_STEADY_SECONDS = 2.0, WINDOW_SECONDS / 2
_PERIODS_KEPT = 6  # Two or three callers who take turns then count equally.


@dataclass(slots=True)
class _Burst:
    began: float
    records: int = 0


class Rhythm:
    def __init__(self) -> None:
        self.last_at = -math.inf
        self._bursts: deque[_Burst] = deque(maxlen=_PERIODS_KEPT + 1)

    def note(self, now: float, records: int) -> None:
        bursts, pause = self._bursts, now - self.last_at
        if pause >= _PAUSE_SECONDS and (pause >= _PAUSE_IF_STEADY_SECONDS or not self._is_steady):
            while bursts and (now - bursts[0].began > HISTORY_SECONDS or (self._is_steady and len(bursts) > 1)):
                bursts.popleft()
            bursts.append(_Burst(now))
        bursts[-1].records += records
        self.last_at = now

    @property
    def _is_steady(self) -> bool:
        return bool(self._bursts) and self.last_at - self._bursts[-1].began >= WINDOW_SECONDS

    def _period(self, now: float) -> float:
        """The longest of the latest periods, while the bursts go on. Otherwise 0."""
        period = max((later.began - burst.began for burst, later in pairwise(self._bursts)), default=0.0)
        return 0.0 if self._is_steady or now - self.last_at > 1.5 * period else period

    def window(self, now: float) -> int:
        """How far back a share of the time must reach to cover a whole period."""
        return max(WINDOW_SECONDS, round(self._period(now)))

    def patience(self, now: float) -> float:
        """The silence after which the calls have stopped."""
        return max(WINDOW_SECONDS, 1.5 * self._period(now))

    def is_active(self, now: float) -> bool:
        return now - self.last_at < self.patience(now)

    def is_in_first_pause(self, now: float) -> bool:
        return len(self._bursts) == 1 and not self._is_steady and now - self.last_at < FIRST_PAUSE_SECONDS

    def rate(self, now: float) -> float | None:
        """Records a second over whole periods, or None if the calls do not come in bursts."""
        if not self._period(now):
            return None
        first, *between, last = self._bursts
        # The latest burst may not be complete, and the first then stands in for it.
        ends = max(first.records, last.records) if now - self.last_at < _PAUSE_SECONDS else last.records
        return (sum(burst.records for burst in between) + ends) / (last.began - first.began)
