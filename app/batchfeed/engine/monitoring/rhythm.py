"""How far back "lately" must reach for calls that come in bursts, so that a verdict does not change between two."""

import math

from batchfeed.engine.monitoring.rolling_sums import HISTORY_SECONDS, WINDOW_SECONDS

# A shorter pause leaves a call in every window, even if the calls come a little unevenly.
_PAUSE_SECONDS = WINDOW_SECONDS / 2


class Rhythm:
    def __init__(self) -> None:
        self.last_at = -math.inf
        self._burst_began = -math.inf
        self._period = math.inf  # From the start of the burst before the latest to the start of the latest.

    def note(self, now: float) -> None:
        if now - self.last_at >= _PAUSE_SECONDS:
            self._period, self._burst_began = now - self._burst_began, now
        self.last_at = now

    def window(self, now: float) -> int:
        """A period and a half, while the bursts go on. Steady calls, and those that have stopped, have the usual."""
        is_steady = self.last_at - self._burst_began >= WINDOW_SECONDS
        if is_steady or self._period > HISTORY_SECONDS or now - self.last_at > 1.5 * self._period:
            return WINDOW_SECONDS
        return min(max(WINDOW_SECONDS, math.ceil(1.5 * self._period)), HISTORY_SECONDS)

    def is_active(self, now: float) -> bool:
        return now - self.last_at < self.window(now)
