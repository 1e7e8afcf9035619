"""What the ranks' own reports show: how their loops spend the time, and which one the others wait for."""

from collections import Counter
from dataclasses import dataclass, field
from statistics import median
from typing import NamedTuple

from batchfeed.engine.monitoring.rolling_sums import RollingSum
from batchfeed.engine.monitoring.words import duration
from batchfeed.schema.loop import LoopReport
from batchfeed.schema.status import ConsumerInfo

# A report may be this late, since its sender looks at the time only once a second.
_GRACE_SECONDS = 3.0
# A rank is named if the others lose this share of the time to it, and this many seconds. Less may be sampling noise.
_LEAST_SHARE, _LEAST_SECONDS = 0.25, 1.2
_MOSTLY = 0.5


@dataclass(slots=True)
class RankMeter:
    """What the owner has heard from one rank."""

    heard_at: float
    sent_before: int = 0  # It has been sent the steps before this.
    report: LoopReport | None = None
    reported_at: float = 0.0
    waited: RollingSum = field(default_factory=RollingSum)  # For data, by its reports.

    def add(self, report: LoopReport, now: float) -> None:
        self.waited.add(now, report.data_share * min(report.seconds, now - self.reported_at))
        self.report, self.reported_at = report, now

    def current_report(self, now: float) -> LoopReport | None:
        return self.report if self.report and now - self.reported_at <= self.report.next_in + _GRACE_SECONDS else None


class SlowRank(NamedTuple):
    consumer: str
    rank: int
    sentence: str


class Job:
    """One consumer's ranks, of those that have called."""

    def __init__(self, consumer: ConsumerInfo, ranks: dict[int, RankMeter], now: float) -> None:
        self.consumer, self.ranks = consumer, ranks
        self.loops = {rank: report for rank, meter in ranks.items() if (report := meter.current_report(now))}
        # For each rank that has no current report, how long ago it last called.
        self.silent = {rank: now - meter.heard_at for rank, meter in ranks.items() if rank not in self.loops}

    @property
    def stuck_seconds(self) -> float:
        """For how long every loop has been in one step, without asking for a batch."""
        return min((loop.stuck_seconds * (loop.data_share < _MOSTLY) for loop in self.loops.values()), default=0.0)

    def slow_rank(self) -> SlowRank | None:
        if found := self._silent_rank() or self._awaited_rank() or self._rank_elsewhere():
            rank, what = found
            return SlowRank(
                self.consumer.id, rank, f"Rank {self.consumer.spec.rank_of(rank)} of {self.consumer.id!r} {what}."
            )
        return None

    def _silent_rank(self) -> tuple[int, str] | None:
        """A process that is dead or frozen cannot report, but the others then stop too, and do."""
        if not (self.silent and self.stuck_seconds):
            return None
        rank = max(self.silent, key=self.silent.__getitem__)
        may_have_finished = self.consumer.ended and max(loop.peer_share for loop in self.loops.values()) < _MOSTLY
        if may_have_finished or self.silent[rank] < max(self.stuck_seconds - _GRACE_SECONDS, _GRACE_SECONDS + 1):
            return None
        return rank, f"has sent nothing for {duration(self.silent[rank])}, and the others have stopped in their step"

    def _awaited_rank(self) -> tuple[int, str] | None:
        """The others were found in a barrier or a collective call, and this one in its own work."""
        if len(self.loops) < 2:
            return None
        rank = max(self.loops, key=lambda rank: _own_share(self.loops[rank]))
        others = [loop for other, loop in self.loops.items() if other != rank]
        waiting = median(loop.peer_share for loop in others)
        lost = min(waiting, _own_share(self.loops[rank]) - median(map(_own_share, others)))
        if not self._is_notable(lost, rank):
            return None
        return rank, f"{self._doing(rank)}; the others wait for it {waiting:.0%} of the time"

    def _rank_elsewhere(self) -> tuple[int, str] | None:
        """On a GPU, ranks wait at whichever line needs a result. All but the slow one are then at the same line."""
        if len(self.loops) < 3:
            return None
        [(place, count)] = Counter(loop.place for loop in self.loops.values()).most_common(1)
        if count != len(self.loops) - 1:
            return None
        [(rank, odd)] = [(rank, loop) for rank, loop in self.loops.items() if loop.place != place]
        least_there = min(loop.place_share for loop in self.loops.values() if loop is not odd)
        most_there = min(odd.place_share, 1 - odd.place_share)
        if least_there < _MOSTLY or _own_share(odd) < _MOSTLY or not self._is_notable(least_there - most_there, rank):
            return None
        return rank, f"{self._doing(rank)}, while all the others are at {place!r}"

    def _is_notable(self, lost: float, rank: int) -> bool:
        seconds = min(loop.seconds for loop in self.loops.values())
        return lost >= max(_LEAST_SHARE, self.loops[rank].data_share) and lost * seconds >= _LEAST_SECONDS

    def _doing(self, rank: int) -> str:
        loop = self.loops[rank]
        where = f", mostly at {loop.place!r}" if loop.place_share >= _MOSTLY else ""
        if loop.stuck_seconds:
            return f"has been in one step for {duration(loop.stuck_seconds)}{where}"
        return f"is slow, at {_a_step(loop, _own_share(loop))}{where}"

    def describe(self) -> str:
        """Where the time goes, if no rank can be named."""
        name, loops = repr(self.consumer.id), self.loops.values()
        if self.stuck_seconds:
            return f"{name} has not asked for a batch for {duration(self.stuck_seconds)}"
        loop = max(loops, key=lambda loop: loop.data_share)
        return (
            f"{name} takes {_a_step(loop, 1 - loop.data_share)}, and waits for data {loop.data_share:.0%} of the time"
        )


def _own_share(loop: LoopReport) -> float:
    return max(0.0, 1 - loop.data_share - loop.peer_share)


def _a_step(loop: LoopReport, share: float) -> str:
    seconds = share * loop.seconds / max(loop.steps, 1)
    return f"{seconds:,.1f} s a step" if seconds >= 0.9995 else f"{1000 * seconds:.3g} ms a step"
