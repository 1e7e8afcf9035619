"""What holds a queue up, as a word for programs and a sentence for people."""

from collections.abc import Collection
from dataclasses import dataclass

from batchfeed.engine.monitoring.meters import WINDOW_SECONDS
from batchfeed.engine.wait_reasons import Demand
from batchfeed.schema.activity import Cause, Measured, RankStatus
from batchfeed.schema.base import brief
from batchfeed.schema.queue import QueueSpec
from batchfeed.stores.base import Status

SLOW_RANK_SECONDS = 2.0
# Waits that take less of the time than this are the ordinary give and take of a queue.
NOTABLE_SHARE = 0.1

Verdict = tuple[Cause, str]


@dataclass(frozen=True, slots=True)
class Facts:
    spec: QueueSpec
    status: Status
    measured: Measured
    enqueue_rate: float
    delivery_rate: float
    head: Demand | None  # What the first waiting trainer wants.
    waiting_consumers: Collection[str]
    slowest: tuple[str, RankStatus] | None  # The rank that has been behind for longest, and its consumer.


def judge(facts: Facts) -> Verdict:
    status, measured = facts.status, facts.measured
    if status.error is not None:
        return "failed", f"The queue was closed with the error {brief(status.error)}."
    if status.sealed and not status.ready and not status.held:
        return "finished", f"Closed and drained, after {_some(status.counters.enqueued, 'record')}."
    if slow := _slow_rank(facts):
        return "slow_rank", slow
    # With both lines waiting, as below a byte limit, it is the trainers' wait that needs explaining.
    if measured.waiting_trainers and (status.full or not facts.delivery_rate):
        return _starved(facts)
    if measured.waiting_producers and not facts.delivery_rate:
        return _blocked(facts)
    starved = 0.0 if status.closed and not measured.waiting_trainers else measured.starved_share
    if max(starved, measured.blocked_share) >= NOTABLE_SHARE:
        return _starved(facts) if starved >= measured.blocked_share else _blocked(facts)
    if status.closed:
        return "none", f"Closed, with {_some(status.ready + status.held, 'record')} left."
    if facts.delivery_rate:
        return "none", "Trainers get their batches when they ask."
    return "none", f"{'Filling' if facts.enqueue_rate else 'Idle'}: no trainer is asking for records."


def _slow_rank(facts: Facts) -> str | None:
    if facts.slowest is None:
        return None
    consumer, rank = facts.slowest
    others_starve = facts.waiting_consumers and consumer not in facts.waiting_consumers and not facts.status.full
    if rank.lag_seconds < SLOW_RANK_SECONDS or others_starve:
        return None
    if rank.asked is None:
        return f"Rank {rank.rank} of {consumer!r} has not fetched, and the others began {_span(rank.lag_seconds)} ago."
    return f"Rank {rank.rank} of {consumer!r} is {_some(rank.lag, 'step')} and {_span(rank.lag_seconds)} behind."


def _starved(facts: Facts) -> Verdict:
    status, floor = facts.status, facts.spec.min_after_dequeue
    if facts.head and (fit := facts.head.fit) and not fit.is_fitted:
        if fit.is_fitting:
            return "statistics", "Trainers wait while the statistics are fitted."
        return (
            "statistics",
            f"Trainers wait for {fit.wanted:,} records to fit statistics on; {status.ready:,} are ready.",
        )
    if status.sealed:
        return "ending", f"Closed; trainers wait in case some of the {status.held:,} held records come back."
    if status.full:
        holder = max(status.consumers, key=lambda consumer: consumer.held_bytes, default=None)
        held = f", and {holder.id!r} holds {_some(holder.held, 'record')}" if holder and holder.held else ""
        others = f"; {status.full.elsewhere}" if status.full.elsewhere else ""
        return "memory", f"Trainers wait because {status.full.setting} is reached{held}{others}."
    last = status.last_enqueue
    silent = last is None or last.seconds_ago >= WINDOW_SECONDS
    supply = f"{facts.enqueue_rate:,.0f} records a second come in" if facts.enqueue_rate >= 1 else "little comes in"
    if silent:
        supply = "nothing has come in " + (f"for {_span(last.seconds_ago)}" if last else "yet")
    if status.reports:
        producer, error = list(status.reports.items())[-1]
        supply += f", and {producer!r} reported {brief(error)}"
    # A queue that is drawn down to its floor is short of records, not held up by the floor, unless no more are coming.
    if floor and status.ready >= (facts.head.count if facts.head else 1) and (status.ready < floor or silent):
        return "floor", f"The floor of {floor:,} holds back the {status.ready:,} ready records; {supply}."
    if silent or not facts.delivery_rate:
        return "producers", f"Trainers wait for the producers: {supply}."
    share = facts.measured.starved_share
    return "producers", f"The producers are too slow: no batch is ready {share:.0%} of the time; {supply}."


def _blocked(facts: Facts) -> Verdict:
    limit = f"{full.setting} is reached" if (full := facts.status.full) else "the queue is full"
    if not facts.delivery_rate:
        others = f"; {full.elsewhere}" if full and full.elsewhere else ""
        return "trainers", f"Producers wait because {limit}, and no trainer is taking records{others}."
    share = facts.measured.blocked_share
    return "trainers", f"The trainers set the pace: producers wait for room {share:.0%} of the time."


def _some(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def _span(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.0f} h"
