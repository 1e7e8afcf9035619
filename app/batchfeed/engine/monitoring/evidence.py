"""Gathers what a diagnosis goes by, from the store's counts, the owner's meters and the ranks' reports."""

import math
from collections import defaultdict
from collections.abc import Sequence

from batchfeed.core import rules
from batchfeed.engine.calls import ReadCalls
from batchfeed.engine.monitoring.diagnosis import QueueMetrics
from batchfeed.engine.monitoring.loops import Job, RankMeter
from batchfeed.engine.monitoring.meters import Meters
from batchfeed.engine.monitoring.rank_lag import ranks_of
from batchfeed.engine.monitoring.rolling_sums import HISTORY_SECONDS, WINDOW_SECONDS
from batchfeed.engine.state.status import Status
from batchfeed.engine.tickets import TicketDesk
from batchfeed.protocol import AUTOMATIC_PREFIX, LOAD_PREFIX
from batchfeed.schema.activity import Measured, RankStatus

# A producer with a generated name may never come back under it. Its error is dropped as the cause once others have
# gone on sending for this long.
REPLACED_SECONDS = 600.0
_SETTLED_SECONDS = 3.0  # A shorter report is mostly of the loop's start.


def gather(calls: ReadCalls, status: Status, meters: Meters, desk: TicketDesk | None) -> QueueMetrics:
    store, now = calls.store, meters.clock()
    jobs, behind = _running_jobs(calls, status, meters, now), _furthest_behind(status, meters, now)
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
        enqueue_rate=meters.per_second(meters.incoming, now, supply_window),
        supply_window=supply_window,
        is_delivering=meters.demand.is_active(now),
        transit_share=_transit_share(jobs, meters, now) if loops else 0.0,
        head=calls.draws.places[0].call if calls.draws.places else calls.draws.timed_out,
        waiting_consumers=calls.waiting_consumers,
        jobs=jobs,
        furthest_behind=behind,
        errors={each: error for each, error in status.reports.items() if not _is_replaced(each, meters)},
        default_floor=store.default_floor(None, calls.enqueues_waiting),
        more_epochs=rules.has_next_epoch(store.core),
        is_slowest=store.queue.slowest() in (store.name, None),
        has_subscription=store.exists,
        desk=desk,
    )


def _running_jobs(calls: ReadCalls, status: Status, meters: Meters, now: float) -> list[Job]:
    ranks = defaultdict[tuple[str, int], dict[int, RankMeter]](dict)
    # A loop reports that it waits until it has a batch, even if it has stopped asking after a timeout.
    last = None if calls.draws.places else calls.draws.timed_out
    for each, meter in meters.ranks.items():
        if last is None or last.prefetch or last.consumer_rank != each:
            ranks[each.consumer, each.generation][each.rank] = meter
    jobs = (Job(each, ranks[each.id, each.generation], now) for each in status.consumers)
    window = meters.demand.window(now)
    return [job for job in jobs if job.loops or min(job.silent.values(), default=math.inf) < window]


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
            if (loop := rank.current_report(now)) and loop.seconds >= _SETTLED_SECONDS
        ),
        default=0.0,
    )


def _is_replaced(producer: str, meters: Meters) -> bool:
    is_generated = producer.startswith((AUTOMATIC_PREFIX, LOAD_PREFIX))
    return is_generated and meters.supply.last_at - meters.failed_at.get(producer, meters.began) >= REPLACED_SECONDS
