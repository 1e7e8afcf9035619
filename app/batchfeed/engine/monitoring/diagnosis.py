"""What holds a queue up, as a word for programs, and a headline and a sentence for people."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from batchfeed.engine.calls import PendingDraw
from batchfeed.engine.monitoring.loops import Job, SlowRank
from batchfeed.engine.monitoring.rolling_sums import WINDOW_SECONDS
from batchfeed.engine.monitoring.words import counted, duration, quoted
from batchfeed.engine.state.status import Status
from batchfeed.engine.tickets import TicketDesk
from batchfeed.engine.wait_reasons import default_floor_lasts
from batchfeed.protocol import MIX_PRODUCER
from batchfeed.schema.activity import Cause, Measured, RankStatus, Tone
from batchfeed.schema.queue import QueueSpec

SLOW_RANK_SECONDS = 2.0
# A healthy queue has some waits too, so those that take a smaller share of the time are not reported.
NOTABLE_SHARE = 0.1
# After this silence the producers may be done, and have left the queue open.
_DONE_SECONDS = 30.0
_LONG_STEP_SECONDS = 60.0

_HEADLINES: dict[Cause, tuple[str, Tone]] = {
    "failed": ("Failed", "bad"),
    "producer_error": ("Producer failed", "bad"),
    "producers": ("Waiting for producers", "warn"),
    "floor": ("Held by the floor", "warn"),
    "statistics": ("Fitting statistics", "warn"),
    "memory": ("Out of room", "warn"),
    "delivery": ("Slow delivery", "warn"),
    "slow_rank": ("Slow rank", "warn"),
    "no_trainer": ("No trainer", "warn"),
    "uncommitted": ("Not committed", "warn"),
    "straggler": ("Waiting for a straggler", "warn"),
    "unpublished": ("Version not published", "warn"),
    "step": ("Training step", "plain"),
    "trainers": ("Producers ahead", "good"),
    "ending": ("Ending", "plain"),
    "finished": ("Finished", "plain"),
    "none": ("Idle", "plain"),
}


class Diagnosis(NamedTuple):
    cause: Cause
    verdict: str
    headline: str
    tone: Tone


def _because(cause: Cause, verdict: str, headline: str | None = None, tone: Tone | None = None) -> Diagnosis:
    return Diagnosis(cause, verdict, headline or _HEADLINES[cause][0], tone or _HEADLINES[cause][1])


@dataclass(frozen=True, slots=True)
class QueueMetrics:
    """Shares and rates reach back over the pauses of callers who come in bursts."""

    spec: QueueSpec
    status: Status
    measured: Measured
    enqueue_rate: float
    supply_window: float  # How far back the enqueue rate reaches.
    is_delivering: bool
    transit_share: float  # Of a loop's time, in which it waited though its batch was not awaited here.
    head: PendingDraw | None  # What the first waiting trainer wants, or one that polls.
    waiting_consumers: Collection[str]
    jobs: Sequence[Job]  # Those that are running.
    furthest_behind: tuple[str, RankStatus] | None  # The rank that has been behind for longest, and its consumer.
    errors: Mapping[str, str]  # Of producers that are still missed.
    default_floor: int
    more_epochs: bool
    is_slowest: bool  # Of the queue's subscriptions, or it has none.
    has_subscription: bool
    desk: TicketDesk | None


def diagnose(queue: QueueMetrics) -> Diagnosis:
    status = queue.status
    if status.error is not None:
        return _because("failed", f"The queue was closed with the error {quoted(status.error)}.")
    if status.sealed and not status.ready and not status.uncommitted and not queue.more_epochs:
        kept = f"; {status.kept:,} committed ones are kept for going back" if status.kept else ""
        return _because("finished", f"Closed and drained, after {counted(status.counters.enqueued, 'record')}{kept}.")
    if slow := slow_rank(queue):
        return _because("slow_rank", slow.sentence)
    found = _longest_wait(queue) or _uncommitted(queue) or _waiting_workers(queue) or _training(queue) or _unread(queue)
    if queue.errors and not status.closed and found.cause != "memory":
        producer, error = list(queue.errors.items())[-1]
        return _because("producer_error", f"Producer {producer!r} failed with {quoted(error)}. {found.verdict}")
    return found


def slow_rank(queue: QueueMetrics) -> SlowRank | None:
    """By the ranks' own reports if they keep in step, and otherwise by how far one is behind."""
    if reported := next(filter(None, (job.slow_rank() for job in queue.jobs)), None):
        return reported
    if queue.furthest_behind is None:
        return None
    consumer, rank = queue.furthest_behind
    others_starve = queue.waiting_consumers and consumer not in queue.waiting_consumers and not queue.status.full
    if rank.lag_seconds < SLOW_RANK_SECONDS or others_starve:
        return None
    lag = duration(rank.lag_seconds)
    what = f"is {counted(rank.lag, 'step')} and {lag} behind"
    if rank.asked is None:
        what = f"has not fetched, and the others began {lag} ago"
    [spec] = (each.spec for each in queue.status.consumers if each.id == consumer)
    return SlowRank(consumer, rank.rank, f"Rank {spec.rank_of(rank.rank)} of {consumer!r} {what}.")


def _longest_wait(queue: QueueMetrics) -> Diagnosis | None:
    status, measured = queue.status, queue.measured
    is_busy = any(job.stuck_seconds for job in queue.jobs) and queue.measured.starved_share < NOTABLE_SHARE
    # With both lines waiting, as below a byte limit, it is the trainers' wait that needs explaining.
    if measured.waiting_trainers and not is_busy and (status.full or not queue.is_delivering):
        return _starved(queue)
    if measured.waiting_producers and not queue.is_delivering:
        return _blocked(queue)
    starved = 0.0 if status.closed and not measured.waiting_trainers else queue.measured.starved_share
    if queue.transit_share >= max(starved, NOTABLE_SHARE):
        return _because(
            "delivery",
            f"Batches are ready, but a loop waits {queue.transit_share:.0%} of its time for them to be sent, "
            "transformed and padded.",
        )
    if max(starved, queue.measured.blocked_share) >= NOTABLE_SHARE:
        return _starved(queue) if starved >= queue.measured.blocked_share else _blocked(queue)
    return None


def _starved(queue: QueueMetrics) -> Diagnosis:
    status = queue.status
    if queue.head and (fitter := queue.head.fitter) and not fitter.is_fitted:
        if fitter.is_fitting:
            return _because("statistics", "Trainers wait while the statistics are fitted.")
        wanted = f"{fitter.wanted:,} records to fit statistics on"
        return _because("statistics", f"Trainers wait for {wanted}; {status.ready:,} are ready.")
    if status.sealed:
        held = f"{status.uncommitted:,} held records"
        return _because("ending", f"Closed; trainers wait in case some of the {held} come back.")
    if status.holding_up and queue.measured.waiting_producers:
        return _blocked(queue)
    if status.full:
        holder = max(status.consumers, key=lambda consumer: consumer.held_bytes, default=None)
        held = f", and {holder.id!r} holds {counted(holder.held, 'record')}" if holder and holder.held else ""
        others = f"; {status.full.elsewhere}" if status.full.elsewhere else ""
        return _because("memory", f"Trainers wait because {status.full.setting} is reached{held}{others}.")
    if queue.desk and queue.head:
        cause, reason = queue.desk.update_wait()
        return _because(cause, f"Trainers wait because {reason}.")
    if floor := _holding_floor(queue):
        return _because("floor", f"{floor}; {_supply(queue)}.")
    if not (queue.enqueue_rate and queue.is_delivering):
        return _because("producers", f"Trainers wait for the producers: {_supply(queue)}{_below_floor(queue)}.")
    share = f"{queue.measured.starved_share:.0%} of the time"
    return _because("producers", f"The producers are too slow: no batch is ready {share}; {_supply(queue)}.")


def _holding_floor(queue: QueueMetrics) -> str | None:
    status, floor, head, last = queue.status, queue.spec.stated_floor, queue.head, queue.status.last_enqueue
    has_batch, ready = status.ready >= (head.count if head else 1), f"the {status.ready:,} ready records"
    # A queue that is drawn down to its floor is short of records, not held up by the floor, unless no more are coming.
    are_done = last is None or last.seconds_ago >= max(_DONE_SECONDS, queue.supply_window)
    if floor and (0 < status.ready < floor or (has_batch and are_done)):
        return f"The floor of {floor:,} holds back {ready}"
    # The default floor follows the supply, so it is the cause only until the first batch, or while it rises for good.
    rises = status.ready < queue.default_floor and queue.supply_window == WINDOW_SECONDS
    applies = head and (head.consumer_rank or queue.spec.shuffle_records) and queue.default_floor
    if applies and has_batch and (rises or not queue.is_delivering):
        lasts = default_floor_lasts(queue.spec)
        return f"The default floor of {queue.default_floor:,} holds back {ready} {lasts}, to shuffle them"
    return None


def _below_floor(queue: QueueMetrics) -> str:
    floor = queue.spec.stated_floor
    return f"; the floor of {floor:,} is not reached" if queue.status.ready < floor else ""


def _supply(queue: QueueMetrics) -> str:
    last = queue.status.last_enqueue
    supply = f"{queue.enqueue_rate:,.0f} records a second come in" if queue.enqueue_rate >= 1 else "little comes in"
    if not queue.enqueue_rate:
        supply = "nothing has come in " + (f"for {duration(last.seconds_ago)}" if last else "yet")
    return f"{supply}, and {queue.status.mix_waits}" if queue.status.mix_waits else supply


def _blocked(queue: QueueMetrics) -> Diagnosis:
    status = queue.status
    limit = f"{status.full.setting} is reached" if status.full else "the queue is full"
    is_read = queue.is_delivering or bool(queue.jobs)
    if status.holding_up:
        verdict = f"Producers wait because {limit}: {status.holding_up}."
        if status.full and queue.spec.keep:
            return _because("memory", verdict)
        if not queue.is_slowest:
            return _because("trainers", verdict, "Another is slower", "warn" if queue.head else "plain")
        if not is_read:
            return _because("no_trainer", verdict)
    elif not is_read:
        others = f"; {status.full.elsewhere}" if status.full and status.full.elsewhere else ""
        return _because("no_trainer", f"Producers wait because {limit}, and no trainer is taking records{others}.")
    else:
        verdict = f"The trainers set the pace: producers wait for room {queue.measured.blocked_share:.0%} of the time."
    return _unless_step(queue, verdict)


def _waiting_workers(queue: QueueMetrics) -> Diagnosis | None:
    if not queue.desk or not (count := len(queue.desk.workers.places)):
        return None
    wait = f"version {queue.desk.gate.version_needed()} is awaited by {counted(count, 'worker')}"
    if not (queue.is_delivering or queue.jobs):
        return _because("no_trainer", f"No trainer is taking updates, and {wait}.")
    return _unless_step(queue, f"The trainers set the pace: {wait}.")


def _unless_step(queue: QueueMetrics, verdict: str) -> Diagnosis:
    """Producers wait for the trainers. A long training step is the better explanation, if there is one."""
    if (training := _training(queue)) and training.cause == "step":
        return training._replace(verdict=f"{training.verdict} {verdict}")
    return _because("trainers", verdict)


def _uncommitted(queue: QueueMetrics) -> Diagnosis | None:
    """A named consumer has no lease, so what it holds keeps a closed queue from finishing for good."""
    status, is_running = queue.status, queue.is_delivering or bool(queue.jobs)
    named = [each for each in status.consumers if each.spec.lease is None and not MIX_PRODUCER.match(each.id)]
    holder = max((each for each in named if each.held), key=lambda each: each.held, default=None)
    if not status.sealed or holder is None or (is_running and not holder.ended and (status.ready or queue.more_epochs)):
        return None
    return _because(
        "uncommitted",
        f"Closed, with {counted(status.ready + status.uncommitted, 'record')} left: {holder.id!r} holds "
        f"{holder.held:,} that it has not committed. They stay until it commits, or is deleted.",
        tone="plain" if is_running else None,
    )


def _training(queue: QueueMetrics) -> Diagnosis | None:
    """The data keeps up. That is not to say that all is well, since a slow rank may hide among the others."""
    job = max(
        queue.jobs, key=lambda job: (job.stuck_seconds, job.consumer.spec.processes, len(job.loops)), default=None
    )
    if job is None or not (job.stuck_seconds or job.consumer.spec.processes > 1):
        how = f": {job.describe()}" if job and job.loops else ""
        flowing = _because("none", f"Trainers get their batches when they ask{how}.", "Flowing", "good")
        return flowing if how or (queue.is_delivering and not queue.status.closed) else None
    how = job.describe() if job.loops else f"{job.consumer.id!r} gets its batches when it asks"
    ranks = " Whether one rank holds up the others cannot be told." if job.consumer.spec.processes > 1 else ""
    verdict = f"The time goes to the training step: {how}.{ranks}"
    return _because("step", verdict, tone="warn" if job.stuck_seconds >= _LONG_STEP_SECONDS else None)


def _unread(queue: QueueMetrics) -> Diagnosis:
    status = queue.status
    if status.closed:
        later = ", and more epochs to come" if queue.more_epochs else ""
        left = f"Closed, with {counted(status.ready + status.uncommitted, 'record')} left{later}"
        return _because("none", f"{left}{'' if queue.has_subscription else ', and no subscription'}.", "Closed")
    headline = "Filling" if queue.enqueue_rate else "Idle"
    why = "no trainer is asking for records" if queue.has_subscription else "the queue has no subscription"
    return _because("none", f"{headline}: {why}{_below_floor(queue)}.", headline)
