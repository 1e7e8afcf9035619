"""What the ranks' own reports show: how their loops spend the time, and which one the others wait for."""

import math
from collections import Counter
from dataclasses import dataclass, field
from statistics import median
from typing import NamedTuple

from batchfeed.engine.monitoring.rolling_sums import WINDOW_SECONDS, RollingSum
from batchfeed.engine.monitoring.words import duration
from batchfeed.schema.loop import LoopReport
from batchfeed.schema.status import ConsumerInfo

# A report may be this late, since its sender looks at the time only once a second.
_GRACE_SECONDS = 3.0
# A rank is named if the others lose this share of the time to it, and this many seconds. Less may be sampling noise.
_LEAST_SHARE, _LEAST_SECONDS = 0.25, 1.2
_MOSTLY = 0.5
_SETTLED_SECONDS = 3.0  # A shorter report says too little.


@dataclass(slots=True)
class RankMeter:
    """What the owner has heard from one rank."""

    heard_at: float
    sent_before: int = 0  # It has been sent the steps before this.
    report: LoopReport | None = None
    reported_at: float = 0.0
    waited: RollingSum = field(default_factory=RollingSum)  # For data, by its reports.
    first_served_at: float = math.inf  # Of its present loop.
    left_at: int | None = None  # As in its last report, until another loop begins.

    def heard(self, report: LoopReport | None, loop_waits: bool, now: float) -> None:
        self.heard_at = now
        if report is not None and report.left_at is not None:
            self.report, self.left_at = None, report.left_at
            return
        # Only a new loop waits for a batch. Any other call may be a late one of the loop that has left.
        if loop_waits and (self.left_at is not None or self.is_overdue(now)):
            self.left_at, self.first_served_at = None, math.inf
        if report is not None and self.left_at is None:
            self.waited.add(now, report.data_share * min(report.seconds, now - self.reported_at))
            self.report, self.reported_at = report, now

    def served(self, before: int, now: float) -> None:
        self.sent_before, self.heard_at = max(self.sent_before, before), now
        self.first_served_at = min(self.first_served_at, now)

    def current_report(self, now: float) -> LoopReport | None:
        return None if self.is_overdue(now) else self.report

    def is_overdue(self, now: float) -> bool:
        return self.report is not None and now - self.reported_at > self.report.next_in + _GRACE_SECONDS

    def settled_report(self, now: float) -> LoopReport | None:
        """One that began before this owner served the loop also has the waits of its start, or of an outage."""
        report = self.current_report(now)
        is_settled = report and _SETTLED_SECONDS <= report.seconds <= self.reported_at - self.first_served_at
        return report if is_settled else None


class Absence(NamedTuple):
    """A consumer none of whose ranks is calling."""

    consumer: ConsumerInfo
    seconds: float
    is_overdue: bool  # A rank has failed to report, and so its process is dead, frozen or cut off.
    steps_owed: int | None  # If its loops have said that they left: the steps that they used and have not committed.
    was_heard: bool  # By this owner. Otherwise it may have been silent for longer.

    def describe(self) -> str:
        what = "has sent nothing for {}" if self.steps_owed is None else "left its loop {} ago"
        return f"{self.consumer.id!r} {what.format('at least ' * (not self.was_heard) + duration(self.seconds))}"


class SlowRank(NamedTuple):
    consumer: str
    rank: int
    sentence: str


class Job:
    """One consumer's ranks, of those that have called."""

    def __init__(self, consumer: ConsumerInfo, ranks: dict[int, RankMeter], now: float, since_reload: float) -> None:
        self.consumer, self.ranks = consumer, ranks
        self._since_reload = since_reload  # The least silence of a rank that this owner has never heard.
        self.loops = {rank: report for rank, meter in ranks.items() if (report := meter.current_report(now))}
        self.idle = {rank: now - meter.heard_at for rank, meter in ranks.items()}
        self.silent = {rank: seconds for rank, seconds in self.idle.items() if rank not in self.loops}
        self._is_overdue = any(meter.is_overdue(now) for meter in ranks.values())

    def is_running(self, patience: float) -> bool:
        """`patience` is for ranks that send no reports, and so are known only by their calls."""
        staying = (seconds for rank, seconds in self.silent.items() if self.ranks[rank].left_at is None)
        return bool(self.loops) or min(staying, default=math.inf) < (WINDOW_SECONDS if self._is_overdue else patience)

    def absence(self) -> Absence:
        acked = self.consumer.acked
        owed = [meter.left_at - acked[rank] for rank, meter in self.ranks.items() if meter.left_at is not None]
        steps_owed = max(0, *owed) if owed and len(owed) == len(self.ranks) else None
        return Absence(
            self.consumer,
            min(self.idle.values(), default=self._since_reload),
            self._is_overdue,
            steps_owed,
            bool(self.ranks),
        )

    @property
    def stuck_seconds(self) -> float:
        """For how long every loop has been in one step, without asking for a batch."""
        return min((loop.stuck_seconds * (loop.data_share < _MOSTLY) for loop in self.loops.values()), default=0.0)

    def slow_rank(self) -> SlowRank | None:
        if found := self._silent_rank() or self._unheard_rank() or self._awaited_rank() or self._rank_elsewhere():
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

    def _unheard_rank(self) -> tuple[int, str] | None:
        """After a reload, the ranks that are stuck report again, and one that had died does not."""
        unheard = next((rank for rank in range(self.consumer.spec.processes) if rank not in self.ranks), None)
        if unheard is None or self.consumer.ended or not self.stuck_seconds:
            return None
        if self._since_reload <= max(loop.next_in for loop in self.loops.values()) + _GRACE_SECONDS:
            return None
        silence = duration(self._since_reload)
        return unheard, f"has sent nothing for at least {silence}, and the others have stopped in their step"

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
        # Its report is from before the others stopped, and so does not say why they did.
        if self.idle[rank] >= _LEAST_SECONDS and any(other.stuck_seconds for other in self.loops.values()):
            return f"has sent nothing for {duration(self.idle[rank])}"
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
