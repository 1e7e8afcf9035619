"""For how long a rank has been behind. Steps alone do not tell, since ranks read ahead by different amounts."""

import heapq
from collections import deque
from collections.abc import Mapping

from batchfeed.schema.activity import RankStatus
from batchfeed.schema.status import ConsumerInfo

_RESOLUTION_SECONDS = 0.25


class _LeaderHistory:
    """When the leading rank got to which step."""

    def __init__(self) -> None:
        self.moved_at = 0.0
        self._marks: deque[tuple[int, float]] = deque(maxlen=512)

    def reach(self, step: int, now: float) -> None:
        if self._marks and step <= self._marks[-1][0]:
            return
        self.moved_at = now
        recent = self._marks and now - self._marks[-1][1] < _RESOLUTION_SECONDS
        self._marks.append((step, self._marks.pop()[1] if recent else now))

    def passed(self, step: int) -> float | None:
        return next((at for reached, at in self._marks if reached > step), None)


class RankLag:
    """The leading rank's fetches and acknowledgements, in one generation of a consumer with several ranks."""

    def __init__(self) -> None:
        self.asked = _LeaderHistory()
        self.acked = _LeaderHistory()

    @property
    def moved_at(self) -> float:
        return max(self.asked.moved_at, self.acked.moved_at)


def ranks_of(
    consumer: ConsumerInfo, asked: Mapping[int, int], lag: RankLag | None, now: float, count: int, slow: int | None
) -> list[RankStatus]:
    """The `count` ranks that are furthest behind, the `slow` one among them, in the order of their numbers.

    Acknowledgements are exact. Where they are level, as between two checkpoints, fetches are all there is to go by.
    """
    by_acks = max(consumer.acked) > consumer.step
    steps = consumer.acked if by_acks else [asked.get(rank, -1) for rank in range(len(consumer.acked))]
    leader = max(steps)
    return [
        RankStatus(
            rank=rank,
            acked=consumer.acked[rank],
            asked=asked.get(rank),
            is_slow=rank == slow,
            lag=leader - steps[rank],
            lag_seconds=_seconds_behind(lag, steps[rank], by_acks, now) if lag and steps[rank] < leader else 0.0,
        )
        for rank in sorted(heapq.nsmallest(count, range(len(steps)), key=lambda rank: (rank != slow, steps[rank])))
    ]


def _seconds_behind(lag: RankLag, step: int, by_acks: bool, now: float) -> float:
    passed = (lag.acked if by_acks else lag.asked).passed(step)
    # If all ranks pause, one that happened to read less far ahead is not falling behind.
    until = now if by_acks or step < 0 else lag.asked.moved_at
    return 0.0 if passed is None else round(until - passed, 1)
