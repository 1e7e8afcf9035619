"""Gathers what a diagnosis goes by, from the store's counts, the owner's meters and the ranks' reports."""

import math
from collections import defaultdict
from collections.abc import Sequence
from itertools import islice

from batchfeed.core import rules
from batchfeed.engine.calls import ReadCalls
from batchfeed.engine.monitoring.diagnosis import QueueMetrics
from batchfeed.engine.monitoring.loops import Absence, Job, RankMeter
from batchfeed.engine.monitoring.meters import Meters
from batchfeed.engine.monitoring.rank_lag import ranks_of
from batchfeed.engine.monitoring.rhythm import FIRST_PAUSE_SECONDS
from batchfeed.engine.monitoring.rolling_sums import HISTORY_SECONDS, WINDOW_SECONDS
from batchfeed.engine.state.status import Status
from batchfeed.engine.tickets import TicketDesk
from batchfeed.protocol import AUTOMATIC_PREFIX, LOAD_PREFIX, MIX_PRODUCER
from batchfeed.schema.activity import Measured, RankStatus

# A producer with a generated name may never come back under it. Its error is dropped as the cause once others have
# gone on sending for this long.
REPLACED_SECONDS = 600.0
_PRODUCERS_LOOKED_AT = 1024  # Those that sent last.


def gather(calls: ReadCalls, status: Status, meters: Meters, desk: TicketDesk | None) -> QueueMetrics:
    store, now = calls.store, meters.clock()
    (jobs, absent), behind = _jobs(calls, status, meters, now), _furthest_behind(status, meters, now)
    is_just_loaded = meters.is_reloaded and now - meters.began < FIRST_PAUSE_SECONDS
    loops = [loop for job in jobs for loop in job.loops.values()]
    supply_window, demand_window = meters.supply.window(now), meters.demand.window(now)
    starved = meters.share(meters.starved, now, supply_window)
    if _all_report(calls, jobs, meters, now):  # A fetch that reads ahead may wait while its loop does not.
        waited = [loop.data_share for loop in loops]
        if supply_window > WINDOW_SECONDS:  # The latest report may have fallen between two waits.
            waited = [meters.per_second(rank.waited, now, supply_window) for job in jobs for rank in job.ranks.values()]
        starved = min(starved, max(waited))
    measured = Measured(
        waiting_trainers=len(calls.draws.places),
        waiting_producers=len(calls.enqueues.places),
        starved_share=round(starved, 3),
        blocked_share=round(meters.share(meters.blocked, now, demand_window), 3),
        starved_seconds=meters.starved.caller_seconds(now),
        blocked_seconds=meters.blocked.caller_seconds(now),
        padding_efficiency=meters.padding_efficiency(now),
        rank_lag_seconds=behind[1].lag_seconds if behind else 0.0,
        peer_share=max((loop.peer_share for loop in loops), default=0.0),
        resent=meters.resent,
    )
    return QueueMetrics(
        spec=store.core.spec,
        status=status,
        measured=measured,
        enqueue_rate=meters.enqueue_rate(now),
        delivery_rate=meters.delivery_rate(now),
        supply_patience=meters.supply.patience(now),
        silent_producers=_silent_producers(calls, meters, now) if starved or calls.draws.places else {},
        is_delivering=meters.demand.is_active(now),
        seconds_since_delivery=now - meters.demand.last_at,
        may_be_in_step=is_just_loaded or meters.demand.is_in_first_pause(now),
        seconds_since_reload=now - meters.began if is_just_loaded else None,
        transit_share=_transit_share(jobs, meters, now) if loops else 0.0,
        head=calls.draws.places[0].call if calls.draws.places else calls.draws.timed_out,
        waiting_consumers=calls.waiting_consumers,
        jobs=jobs,
        absent=absent,
        furthest_behind=behind,
        errors={each: error for each, error in status.reports.items() if not _is_replaced(each, meters)},
        default_floor=store.default_floor(None, calls.enqueues_waiting),
        more_epochs=rules.has_next_epoch(store.core),
        is_slowest=store.queue.slowest() in (store.name, None),
        has_subscription=store.exists,
        desk=desk,
    )


def _jobs(calls: ReadCalls, status: Status, meters: Meters, now: float) -> tuple[list[Job], list[Absence]]:
    """The consumers that are running, and those that are absent, with the one that was heard last first."""
    ranks = defaultdict[tuple[str, int], dict[int, RankMeter]](dict)
    # A loop reports that it waits until it has a batch, even if it has stopped asking after a timeout.
    last = None if calls.draws.places else calls.draws.timed_out
    present = set(calls.waiting_consumers)
    for each, meter in meters.ranks.items():
        if last and not last.prefetch and last.consumer_rank == each and meter.current_report(now):
            present.add(each.consumer)
        else:
            ranks[each.consumer, each.generation][each.rank] = meter
    running, absent, patience = [], [], meters.demand.patience(now)
    since_reload = now - meters.began if meters.is_reloaded else 0.0
    for consumer in status.consumers:
        is_away = not (consumer.id in present or MIX_PRODUCER.match(consumer.id))
        if (job := Job(consumer, ranks[consumer.id, consumer.generation], now, since_reload)).is_running(patience):
            running.append(job)
        elif is_away and (job.ranks or consumer.next_step):
            absent.append(job.absence())
    return running, sorted(absent, key=lambda each: each.seconds)


def _silent_producers(calls: ReadCalls, meters: Meters, now: float) -> dict[str, float]:
    """For how long each has been silent. Only a producer that a user has named is expected to say when it is done."""
    producers, patience = calls.store.queue.core.producers, meters.supply.patience(now)
    waiting = {place.call.producer for place in calls.enqueues.places}
    silences = {
        each: now - meters.producers.get(each, (0, meters.began))[1]
        for each in islice(reversed(producers.named), _PRODUCERS_LOOKED_AT)
        if not (each in producers.finished or each in producers.reports or each in waiting)
        and not (each.startswith(LOAD_PREFIX) or MIX_PRODUCER.match(each))
    }
    return {each: seconds for each, seconds in silences.items() if seconds >= patience}


def _furthest_behind(status: Status, meters: Meters, now: float) -> tuple[str, RankStatus] | None:
    # A job that stopped while others went on is no longer what anyone waits for.
    since = meters.demand.last_at - WINDOW_SECONDS
    running = [
        (consumer.id, ranks_of(consumer, status.asked.get(consumer.id, {}), lag, now, 1, None)[0])
        for consumer in status.consumers
        if (lag := meters.rank_lags.get((consumer.id, consumer.generation))) and lag.moved_at >= since
    ]
    return max(running, key=lambda each: each[1].lag_seconds, default=None)


def _all_report(calls: ReadCalls, jobs: Sequence[Job], meters: Meters, now: float) -> bool:
    """Whether every trainer that takes records, or waits for some, says how long its loop has waited."""
    if not jobs or any(job.silent for job in jobs) or now - meters.dequeued_at < WINDOW_SECONDS:
        return False
    reporting = {job.consumer.id for job in jobs}
    waiting = [place.call for place in calls.draws.places] or filter(None, [calls.draws.timed_out])
    return all(draw.consumer_rank and draw.consumer_rank.consumer in reporting for draw in waiting)


def _transit_share(jobs: Sequence[Job], meters: Meters, now: float) -> float:
    """The greatest share of a loop's time in which it waited, beyond what its fetches have waited here."""
    starved = meters.starved.occupied(now).seconds(now, HISTORY_SECONDS)
    return max(
        (
            loop.data_share - sum(starved[-math.ceil(now - rank.reported_at + loop.seconds) - 1 :]) / loop.seconds
            for job in jobs
            for rank in job.ranks.values()
            if (loop := rank.settled_report(now))
        ),
        default=0.0,
    )


def _is_replaced(producer: str, meters: Meters) -> bool:
    is_generated = producer.startswith((AUTOMATIC_PREFIX, LOAD_PREFIX))
    return is_generated and meters.supply.last_at - meters.failed_at.get(producer, meters.began) >= REPLACED_SECONDS
