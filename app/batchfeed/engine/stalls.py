"""Whether a wait for records can ever end, once a byte limit lets no more records in.

Only an acknowledgement frees bytes, so the question is who could still give one. For `--max-memory` and
`--max-disk` it is asked of every queue that the server owns.
"""

from collections.abc import Callable, Iterator, Sequence, Set
from dataclasses import dataclass

from batchfeed.clock import Clock
from batchfeed.engine.calls import PendingDraw
from batchfeed.engine.monitoring.words import counted
from batchfeed.engine.state.status import Status
from batchfeed.errors import Stalled
from batchfeed.protocol import ConsumerRank, Identity
from batchfeed.schema.status import ConsumerInfo
from batchfeed.storage.budget import Share

# A queue or a trainer that has done nothing for this long is not expected to go on by itself.
IDLE_SECONDS = 60.0
_RANKS_KEPT = 4096
NAMES_SHOWN = 3
# With more of a budget free than this, it is one record that is too large, and not the server that is full.
_NEARLY_FULL = 0.1

# Gives the processes in which a trainer is waiting, on any queue.
Processes = Callable[[], Set[str | None]]


@dataclass(slots=True)
class _Rank:
    step: int  # The step that the rank last asked for.
    process: str | None
    since: float
    was_stalled: bool = False


class RankActivity:
    """What the owner last saw of each rank of a queue's consumers."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._seen: dict[tuple[str, int], _Rank] = {}

    def asked(self, consumer_rank: ConsumerRank, step: int, process: str | None) -> None:
        """Note a fetch. Asking for the same step again, as a prefetch does, does not count as progress."""
        seen = self._seen.pop((consumer_rank.consumer, consumer_rank.rank), None)
        if seen is None or (seen.step, seen.process) != (step, process):
            seen = _Rank(step, process, self._clock())
        self._seen[consumer_rank.consumer, consumer_rank.rank] = seen
        if len(self._seen) > _RANKS_KEPT:
            del self._seen[next(iter(self._seen))]

    def moved(self, consumer_rank: ConsumerRank, *, was_stalled: bool = False) -> None:
        if seen := self._seen.get((consumer_rank.consumer, consumer_rank.rank)):
            seen.since, seen.was_stalled = self._clock(), was_stalled

    def has_stopped(self, status: Status, consumer: str, rank: int, waiting_processes: Processes) -> bool:
        """Whether a rank is not going to commit. Silence does not prove that: a trainer may evaluate for hours.

        But a trainer that reads several streams cannot commit this one while it waits on another, and a trainer that
        got `Stalled` has most likely exited.
        """
        seen = self._seen.get((consumer, rank))
        if seen is None or self._clock() - seen.since < IDLE_SECONDS:
            return False
        if seen.step != status.asked.get(consumer, {}).get(rank):
            return False  # It has resumed.
        return seen.was_stalled or (seen.process is not None and seen.process in waiting_processes())


@dataclass(frozen=True, slots=True)
class QueueView:
    """One queue at one moment."""

    identity: Identity
    status: Status
    share: Share | None
    ranks: RankActivity
    head: PendingDraw | None  # What the first in line wants.
    waiting_ranks: Set[tuple[str, int]]  # The ranks whose trainer is waiting, as opposed to prefetching.
    is_busy: bool  # The first in line has yet to try, or statistics are being fitted.

    @property
    def holders(self) -> list[ConsumerInfo]:
        return [consumer for consumer in self.status.consumers if consumer.step < consumer.next_step]

    @property
    def dequeued(self) -> int:
        """The records that plain dequeues hold, which are freed as soon as their answers are built."""
        return self.status.held - sum(consumer.held + consumer.kept for consumer in self.status.consumers)

    def can_commit(self, consumer: ConsumerInfo, waiting_processes: Processes) -> bool:
        return not any(
            (consumer.id, rank) in self.waiting_ranks
            or self.ranks.has_stopped(self.status, consumer.id, rank, waiting_processes)
            for rank, acked in enumerate(consumer.acked)
            if acked == consumer.step
        )


def can_go_on(own: QueueView, waiting_processes: Processes) -> bool:
    """Whether the queue needs no help from others: its limit is not what holds it up, or its own readers make room."""
    can_free = own.dequeued or any(own.can_commit(consumer, waiting_processes) for consumer in own.holders)
    if can_free and not own.identity.spec.keep:
        return True
    if own.status.full or (share := own.share) is None:
        return False
    # Only another queue's enqueue was refused, and this one's producer may yet send what fits, or close.
    has_room = share.budget.room >= max(_missing_bytes(own), _NEARLY_FULL * (share.budget.limit or 0))
    return has_room or share.idle_seconds < IDLE_SECONDS


def others_may_make_room(own: QueueView, others: Sequence[QueueView], waiting_processes: Processes) -> bool:
    """Whether other queues could free enough. One that gets the room it waits for may then free all that it has."""
    freeable = {other.identity.incarnation: _freeable(other, own, waiting_processes) for other in others}
    room = sum(freeable.values())
    for other in sorted((other for other in others if other.head), key=_needed):
        if _needed(other) <= room:
            room += _nbytes(other) - freeable[other.identity.incarnation]
    return _needed(own) <= room


def _nbytes(queue: QueueView) -> int:
    return queue.share.nbytes if queue.share else 0


def _missing_bytes(queue: QueueView) -> int:
    """About how many bytes must come in before the head of its line can be served."""
    assert queue.head is not None
    assert queue.share is not None
    rank = queue.head.consumer_rank
    gathered = sum(each.gathered for each in queue.status.consumers if rank and each.id == rank.consumer)
    missing = queue.head.count + queue.identity.spec.stated_floor - queue.status.ready - gathered
    return max(1, missing) * queue.share.record_bytes


def _needed(queue: QueueView) -> int:
    """About how many bytes must be freed before the head of its line can be served."""
    assert queue.share is not None
    return max(1, _missing_bytes(queue) - queue.share.budget.room)


def _freeable(queue: QueueView, asker: QueueView, waiting_processes: Processes) -> int:
    """How many bytes `queue` could free with no further record coming in."""
    status, share = queue.status, queue.share
    assert share is not None
    if queue.identity.spec.keep:
        return 0
    is_starved = queue.head is not None and status.full is not None
    if queue.is_busy or (share.idle_seconds < IDLE_SECONDS and not is_starved):
        return share.nbytes
    able = [consumer for consumer in status.consumers if queue.can_commit(consumer, waiting_processes)]
    records = queue.dequeued + sum(consumer.held for consumer in able)
    # A queue with no consumer counts as read if it is the larger one, since its trainer may be about to start.
    has_reader = any(not each.ended for each in able) if status.consumers else share.nbytes > _nbytes(asker)
    if has_reader and queue.head is None:
        records += max(0, status.ready - (0 if status.closed else queue.identity.spec.stated_floor))
    return -(-share.nbytes * records // max(1, status.ready + status.held))


def stalled(own: QueueView, setting: str, elsewhere: str) -> Stalled:
    """The error for a stall. `elsewhere` is the text from `describe_others`."""
    rest = f"; {elsewhere}" if elsewhere else ""
    if own.identity.spec.keep:
        return Stalled(f"{setting} is reached, and a queue with keep frees no record{rest}; raise that limit")
    if kept := sum(consumer.kept for consumer in own.status.consumers):
        return Stalled(
            f"{setting} is reached, with {counted(kept, 'record')} kept for earlier checkpoints{rest}; commit more "
            "often, lower keep_checkpoints, or raise that limit"
        )
    if own.holders:
        filled = "reached, with" if elsewhere else "filled by"
        return Stalled(f"{setting} is {filled} {_uncommitted(own)}{rest}; commit more often, or raise that limit")
    advice = "commit or drain those queues, " if elsewhere else ""
    asker = own.head and own.head.consumer_rank
    if groups := next((each.spec.groups for each in own.status.consumers if asker and each.id == asker.consumer), None):
        spec = own.identity.spec
        floor = f" above min_after_dequeue={spec.stated_floor}" if spec.stated_floor else ""
        remedy = f"ask for fewer groups{' or a lower floor' if floor else ''}"
        if spec.pacing is not None:
            remedy = f"lower groups_per_version or max_lag: they let {groups * (spec.pacing.max_lag + 1)} groups in"
        return Stalled(
            f"{setting} is reached with {own.status.ready} records ready, so the next update cannot get its "
            f"groups={groups} whole groups{floor}{rest}; {advice}raise that limit, or {remedy}"
        )
    records = counted(own.status.ready + own.status.held, "record")
    return Stalled(
        f"{setting} is reached with {records} ready, too few for a batch above "
        f"min_after_dequeue={own.identity.spec.stated_floor}{rest}; {advice}raise that limit, or lower the floor "
        "or the batch size"
    )


def describe_others(largest: Sequence[QueueView], nbytes: int) -> str:
    """Other queues take `nbytes` in all. Only those that the caller may know of are among the `largest`."""
    parts = [f"queue {q.identity.name!r} takes {_nbytes(q)} bytes ({', '.join(_contents(q))})" for q in largest]
    if rest := nbytes - sum(map(_nbytes, largest)):
        parts.append(f"other queues take {rest} bytes")
    return "; ".join(parts)


def _contents(queue: QueueView) -> Iterator[str]:
    status, floor = queue.status, queue.identity.spec.stated_floor
    if queue.holders:
        yield _uncommitted(queue)
    if gathered := sum(consumer.gathered for consumer in status.consumers):
        yield f"{counted(gathered, 'record')} in windows"
    ready = counted(status.ready, "record")
    yield f"{ready} ready" + (f" with a floor of {floor}" if floor and not status.closed else "")


def _uncommitted(queue: QueueView) -> str:
    holders = queue.holders
    steps = sum(consumer.next_step - consumer.step for consumer in holders)
    names = ", ".join(repr(consumer.id) for consumer in holders[:NAMES_SHOWN])
    more = f" and {len(holders) - NAMES_SHOWN} more" if len(holders) > NAMES_SHOWN else ""
    return f"{counted(steps, 'step')} that {names}{more} {'has' if len(holders) == 1 else 'have'} not committed"
