"""What holds a queue up, as a word for programs, and a headline and a sentence for people."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from batchfeed.engine.calls import PendingDraw
from batchfeed.engine.monitoring.loops import Absence, Job, SlowRank
from batchfeed.engine.monitoring.rhythm import FIRST_PAUSE_SECONDS
from batchfeed.engine.monitoring.rolling_sums import WINDOW_SECONDS
from batchfeed.engine.monitoring.words import counted, duration, is_or_are, quoted
from batchfeed.engine.state.status import Status
from batchfeed.engine.tickets import TicketDesk
from batchfeed.engine.wait_reasons import default_floor_lasts
from batchfeed.protocol import MIX_PRODUCER
from batchfeed.schema.activity import Cause, Measured, RankStatus, Tone
from batchfeed.schema.queue import QueueSpec

SLOW_RANK_SECONDS = 2.0
# A healthy queue has some waits too, so those that take a smaller share of the time are not reported.
NOTABLE_SHARE = 0.1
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
    "second_stage": ("Waiting for a stage", "warn"),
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
    delivery_rate: float
    supply_patience: float  # The silence after which the producers have stopped.
    silent_producers: Mapping[str, float]  # With the seconds of each, the latest first. Only while trainers wait.
    is_delivering: bool
    seconds_since_delivery: float
    may_be_in_step: bool  # Too little has been seen of the trainers to take their silence for absence.
    seconds_since_reload: float | None  # While the figures are still marked by it.
    transit_share: float  # Of a loop's time, in which it waited though its batch was not awaited here.
    head: PendingDraw | None  # What the first waiting trainer wants, or one that polls.
    waiting_consumers: Collection[str]
    jobs: Sequence[Job]  # Those that are running.
    absent: Sequence[Absence]  # The one that was heard last comes first.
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
    found = _unfinished(queue)
    if queue.seconds_since_reload is None:
        return found
    reload = f"The queue was loaded {duration(queue.seconds_since_reload)} ago, after a restart or a change of owner."
    return found._replace(verdict=f"{found.verdict} {reload}")


def _unfinished(queue: QueueMetrics) -> Diagnosis:
    if slow := slow_rank(queue):
        return _because("slow_rank", slow.sentence)
    found = (
        _longest_wait(queue)
        or _waiting_workers(queue)
        or _lost_trainer(queue)
        or _uncommitted(queue)
        or _training(queue)
        or _unread(queue)
    )
    if queue.errors and not queue.status.closed and found.cause != "memory":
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
        what = f"has not fetched in the last {lag}, while the others have"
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
    starved = 0.0 if _has_recovered(queue) else measured.starved_share
    if queue.transit_share >= max(starved, NOTABLE_SHARE):
        return _because(
            "delivery",
            f"Batches are ready, but a loop waits {queue.transit_share:.0%} of its time for them to be sent, "
            "transformed and padded.",
        )
    if max(starved, queue.measured.blocked_share) >= NOTABLE_SHARE:
        return _starved(queue) if starved >= queue.measured.blocked_share else _blocked(queue)
    return None


def _has_recovered(queue: QueueMetrics) -> bool:
    """The trainers' waits are over if the ready records outlast the producers' next pause, at the trainers' pace."""
    if queue.status.closed and not queue.measured.waiting_trainers:
        return True
    pace = queue.delivery_rate / max(1 - queue.measured.starved_share, NOTABLE_SHARE)
    spare = queue.status.ready - max(queue.spec.stated_floor, queue.default_floor)
    return queue.head is None and 0 < pace * queue.supply_patience < spare


def _starved(queue: QueueMetrics) -> Diagnosis:
    status = queue.status
    if queue.head and (fitter := queue.head.fitter) and not fitter.is_fitted:
        if fitter.is_fitting:
            return _because("statistics", "Trainers wait while the statistics are fitted.")
        wanted = f"{counted(fitter.wanted, 'record')} to fit statistics on"
        return _because("statistics", f"Trainers wait for {wanted}; {status.ready:,} {is_or_are(status.ready)} ready.")
    if status.sealed:
        held = counted(status.uncommitted, "held record")
        return _because("ending", f"Closed; trainers wait because {held} may come back.")
    if status.holding_up and queue.measured.waiting_producers:
        return _blocked(queue)
    if status.full:
        holder = max(status.consumers, key=lambda consumer: consumer.held_bytes, default=None)
        held = f", and {holder.id!r} holds {counted(holder.held, 'record')}" if holder and holder.held else ""
        others = f"; {status.full.elsewhere}" if status.full.elsewhere else ""
        return _because("memory", f"Trainers wait because {status.full.setting} is reached{held}{others}.")
    if queue.desk and queue.head:
        cause, reason, stage = queue.desk.update_wait()
        return _because(cause, f"Trainers wait because {reason}.", stage and f"Waiting for stage {stage!r}")
    if floor := _holding_floor(queue):
        return _because("floor", f"{floor}; {_supply(queue)}.")
    if not (queue.enqueue_rate and queue.is_delivering):
        return _because("producers", f"Trainers wait for the producers: {_supply(queue)}{_below_floor(queue)}.")
    share = f"{queue.measured.starved_share:.0%} of the time"
    return _because("producers", f"The producers are too slow: no batch is ready {share}; {_supply(queue)}.")


def _holding_floor(queue: QueueMetrics) -> str | None:
    status, floor, head, last = queue.status, queue.spec.stated_floor, queue.head, queue.status.last_enqueue
    has_batch, ready = status.ready >= (head.count if head else 1), f"the {counted(status.ready, 'ready record')}"
    # A queue that is drawn down to its floor is short of records, not held up by the floor, unless no more are coming.
    silence = last.seconds_ago if last else (queue.seconds_since_reload or math.inf)
    are_done = silence >= max(FIRST_PAUSE_SECONDS, queue.supply_patience)
    if are_done and queue.silent_producers:  # They have not finished, so it is they that are missing.
        return None
    if floor and (0 < status.ready < floor or (has_batch and are_done)):
        return f"The floor of {floor:,} holds back {ready}"
    # The default floor follows the supply, so it is the cause only until the first batch, or while it rises for good.
    rises = status.ready < queue.default_floor and queue.supply_patience == WINDOW_SECONDS
    applies = head and (head.consumer_rank or queue.spec.shuffle_records) and queue.default_floor
    if applies and has_batch and (rises or not queue.is_delivering):
        lasts = default_floor_lasts(queue.spec)
        return f"The default floor of {queue.default_floor:,} holds back {ready} {lasts}, to shuffle them"
    return None


def _below_floor(queue: QueueMetrics) -> str:
    floor = queue.spec.stated_floor
    return f"; the floor of {floor:,} is not reached" if queue.status.ready < floor else ""


def _supply(queue: QueueMetrics) -> str:
    last, rate = queue.status.last_enqueue, round(queue.enqueue_rate)
    supply = f"{counted(rate, 'record')} a second come{'s' * (rate == 1)} in" if rate else "little comes in"
    if not queue.enqueue_rate:
        since = "since the queue was loaded" if queue.status.counters.enqueued else "yet"
        supply = "nothing has come in " + (f"for {duration(last.seconds_ago)}" if last else since)
    if silent := queue.silent_producers:
        producer, seconds = next(iter(silent.items()))
        others = f", as {'has' if len(silent) == 2 else 'have'} {len(silent) - 1:,} more" if len(silent) > 1 else ""
        supply += f", and producer {producer!r} has been silent for {duration(seconds)}{others}"
    return f"{supply}, and {queue.status.mix_waits}" if queue.status.mix_waits else supply


def _is_read(queue: QueueMetrics) -> bool:
    is_known_absent = any(each.is_overdue or each.steps_owed is not None for each in queue.absent[:1])
    return queue.is_delivering or bool(queue.jobs) or (queue.may_be_in_step and not is_known_absent)


def _who_is_absent(queue: QueueMetrics) -> str:
    """A clause on the trainer that was there last, if any was."""
    since = queue.seconds_since_delivery
    if queue.absent and queue.absent[0].seconds <= since + WINDOW_SECONDS:
        return f"; {queue.absent[0].describe()}"
    return f"; the last batch was taken {duration(since)} ago" if since < math.inf else ""


def _blocked(queue: QueueMetrics) -> Diagnosis:
    status = queue.status
    limit = f"{status.full.setting} is reached" if status.full else "the queue is full"
    is_read = _is_read(queue)
    if status.holding_up:
        verdict = f"Producers wait because {limit}: {status.holding_up}."
        if status.full and queue.spec.keep:
            return _because("memory", verdict)
        if not queue.is_slowest:
            return _because("trainers", verdict, "Another is slower", "warn" if queue.head else "plain")
        if not is_read:
            return _because("no_trainer", f"{verdict[:-1]}{_who_is_absent(queue)}.")
    elif not is_read:
        others = f"; {status.full.elsewhere}" if status.full and status.full.elsewhere else ""
        unread = f"no trainer is taking records{_who_is_absent(queue)}"
        return _because("no_trainer", f"Producers wait because {limit}, and {unread}{others}.")
    elif queue.measured.blocked_share < NOTABLE_SHARE:
        verdict = f"Producers have begun to wait, because {limit}."
    else:
        verdict = f"The trainers set the pace: producers wait for room {queue.measured.blocked_share:.0%} of the time."
    return _unless_step(queue, verdict)


def _waiting_workers(queue: QueueMetrics) -> Diagnosis | None:
    if not queue.desk or not (count := len(queue.desk.workers.places)):
        return None
    wait = f"version {queue.desk.gate.version_needed()} is awaited by {counted(count, 'worker')}"
    if not _is_read(queue):
        return _because("no_trainer", f"No trainer is taking updates, and {wait}{_who_is_absent(queue)}.")
    return _unless_step(queue, f"The trainers set the pace: {wait}.")


def _unless_step(queue: QueueMetrics, verdict: str) -> Diagnosis:
    """Producers wait for the trainers. A long training step is the better explanation, if there is one."""
    if (training := _training(queue)) and training.cause == "step":
        return training._replace(verdict=f"{training.verdict} {verdict}")
    return _because("trainers", verdict)


def _lost_trainer(queue: QueueMetrics) -> Diagnosis | None:
    """The trainer that was there last has stopped reporting, without saying that it left."""
    if queue.jobs or queue.is_delivering or not (queue.absent and (last := queue.absent[0]).is_overdue):
        return None
    if last.seconds > queue.seconds_since_delivery + WINDOW_SECONDS and not queue.status.sealed:
        return None  # Plain dequeues have gone on since.
    left = f"{counted(queue.status.ready + queue.status.uncommitted, 'record')} left"
    return _because("no_trainer", f"Trainer {last.describe()}, with {left}. It has died, frozen or been cut off.")


def _uncommitted(queue: QueueMetrics) -> Diagnosis | None:
    """A named consumer has no lease, so what it holds keeps a closed queue from finishing for good."""
    status, is_running = queue.status, queue.is_delivering or bool(queue.jobs)
    absent = {each.consumer.id: each for each in queue.absent}
    looping = {job.consumer.id for job in queue.jobs if job.loops}
    for holder in sorted(status.consumers if status.sealed else [], key=lambda each: -each.held):
        if not holder.held or holder.spec.lease or MIX_PRODUCER.match(holder.id) or holder.id in looping:
            continue
        absence = absent.get(holder.id)
        if absence and absence.steps_owed is not None:
            is_owed = absence.steps_owed > 0
            what = f"{absence.describe()}, and has not committed {counted(absence.steps_owed, 'step')} that it took"
        else:  # What it holds may only have been read ahead, which matters once nothing else is left.
            is_owed = holder.ended or not (status.ready or queue.more_epochs)
            who = f"{absence.describe()}, and" if absence else repr(holder.id)
            what = f"{who} holds {holder.held:,} that it has not committed"
        if is_owed:
            left = f"Closed, with {counted(status.ready + status.uncommitted, 'record')} left"
            verdict = f"{left}: {what}. What it holds stays until it commits, or is deleted."
            return _because("uncommitted", verdict, tone="plain" if is_running else None)
    return None


def _training(queue: QueueMetrics) -> Diagnosis | None:
    """The data keeps up. That is not to say that all is well, since a slow rank may hide among the others."""
    job = max(
        queue.jobs, key=lambda job: (job.stuck_seconds, job.consumer.spec.processes, len(job.loops)), default=None
    )
    has_left = any(
        each.steps_owed is not None and each.seconds <= queue.seconds_since_delivery for each in queue.absent
    )
    is_flowing = queue.is_delivering and not (queue.status.closed or has_left)
    waited = [loop.data_share for loop in job.loops.values()] if job else []
    # A wait that is not the cause is over, though the figures still have it.
    has_waited = max([queue.measured.starved_share, *waited]) >= NOTABLE_SHARE
    if has_waited and (not job.stuck_seconds if job else is_flowing):
        return _because("none", "Trainers get their batches now, after an earlier wait.", "Flowing", "good")
    if job is None or not (job.stuck_seconds or job.consumer.spec.processes > 1):
        how = f": {job.describe()}" if job and job.loops else ""
        flowing = _because("none", f"Trainers get their batches when they ask{how}.", "Flowing", "good")
        return flowing if how or is_flowing else None
    how = job.describe() if job.loops else f"{job.consumer.id!r} gets its batches when it asks"
    ranks = " Whether one rank holds up the others cannot be told." if job.consumer.spec.processes > 1 else ""
    verdict = f"The time goes to the training step: {how}.{ranks}"
    return _because("step", verdict, tone="warn" if job.stuck_seconds >= _LONG_STEP_SECONDS else None)


def _unread(queue: QueueMetrics) -> Diagnosis:
    status = queue.status
    if status.closed:
        later = ", and more epochs to come" if queue.more_epochs else ""
        left = f"Closed, with {counted(status.ready + status.uncommitted, 'record')} left{later}"
        why = "" if queue.jobs or queue.is_delivering else _who_is_absent(queue)
        return _because("none", f"{left}{why if queue.has_subscription else ', and no subscription'}.", "Closed")
    headline = "Filling" if queue.enqueue_rate else "Idle"
    why = "no trainer is asking for records" if queue.has_subscription else "the queue has no subscription"
    return _because("none", f"{headline}: {why}{_below_floor(queue)}{_who_is_absent(queue)}.", headline)
