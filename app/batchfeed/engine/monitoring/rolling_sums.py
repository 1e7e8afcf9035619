"""Sums that remember the last two minutes. Callers pass in the time, so no timer runs between calls."""

HISTORY_SECONDS = 120
WINDOW_SECONDS = 10  # What "recent" means for rates and shares.


class RollingSum:
    def __init__(self) -> None:
        self.total = 0.0
        self._by_second: dict[int, float] = {}

    def add(self, now: float, amount: float) -> None:
        self.total += amount
        second = int(now)
        if second not in self._by_second and len(self._by_second) > HISTORY_SECONDS:
            del self._by_second[next(iter(self._by_second))]
        self._by_second[second] = self._by_second.get(second, 0.0) + amount

    def seconds(self, now: float, count: int) -> list[float]:
        """The amount of each of the last `count` seconds. The last of them is still running."""
        return [self._by_second.get(second, 0.0) for second in range(int(now) - count + 1, int(now) + 1)]


class WaitClock:
    """Times the waits in one line, including those that are still going on.

    A caller who polls with a short timeout waits between its calls too, so the time up to the next call counts.
    """

    def __init__(self) -> None:
        self._waiting = 0
        self._since = 0.0
        self._caller_seconds = 0.0
        self._occupied = RollingSum()
        self._timed_out_at: float | None = None

    def called(self, now: float) -> None:
        if self._timed_out_at is not None and now - self._timed_out_at <= WINDOW_SECONDS:
            self._count(self._timed_out_at, now, 1)
        self._timed_out_at = None

    def start(self, now: float) -> None:
        self._catch_up(now)
        self._waiting += 1

    def stop(self, now: float, timed_out: bool = False) -> None:
        self._catch_up(now)
        self._waiting -= 1
        self._timed_out_at = now if timed_out and not self._waiting else None

    def caller_seconds(self, now: float) -> float:
        """Two callers who wait for a second count for two."""
        self._catch_up(now)
        return self._caller_seconds

    def occupied(self, now: float) -> RollingSum:
        """The time in which anyone waited."""
        self._catch_up(now)
        return self._occupied

    def _catch_up(self, now: float) -> None:
        if self._waiting:
            self._count(self._since, now, self._waiting)
        self._since = max(self._since, now)

    def _count(self, since: float, now: float, callers: int) -> None:
        self._caller_seconds += callers * (now - since)
        for second in range(int(max(since, now - HISTORY_SECONDS)), int(now) + 1):
            self._occupied.add(second, min(now, second + 1) - max(since, second))
