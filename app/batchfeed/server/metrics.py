"""Prometheus metrics. Those of queues are only read at a scrape, so they cost a request nothing."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple, get_args

from prometheus_client import Histogram, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from batchfeed.engine.monitoring.meters import Meters
from batchfeed.protocol import AUTOMATIC_PREFIX
from batchfeed.schema.activity import TROUBLED, Cause, QueueSummary, SubscriptionSummary

MEDIA_TYPE = "text/plain; version=0.0.4; charset=utf-8"
MAX_QUEUES = MAX_NAMED_SUBSCRIPTIONS = 500
_LABELS = ("container", "queue")
_SUBSCRIPTION_LABELS = (*_LABELS, "subscription")
_BUCKETS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1, 2.5, 10, 30)


class Scraped(NamedTuple):
    summary: QueueSummary
    meters: Mapping[str, Meters | None]  # By subscription. Only the queue's owner has any.


class _Metric(NamedTuple):
    name: str
    help: str
    read: Callable[[Any, Any], float | None]  # From a summary and its meters.


def _paced(field: str) -> Callable[[QueueSummary, object], float | None]:
    return lambda queue, _: getattr(queue.pacing, field) if queue.pacing else None


# Every server gives those named `queue_`. Only the queue's owner gives the others, so that they can be summed.
_PER_QUEUE = [
    _Metric("queue_bytes", "The data of ready and held records.", lambda q, _: q.bytes),
    _Metric("queue_capacity_records", "The most ready records, if bounded.", lambda q, _: q.capacity),
    _Metric("queue_max_bytes", "The most bytes, if bounded.", lambda q, _: q.max_bytes),
    _Metric("queue_troubled", "1 while the status page warns of it.", lambda q, _: q.tone in TROUBLED),
    _Metric("queue_closed", "1 once the queue is closed.", lambda q, _: q.closed),
    _Metric("queue_enqueued_records_total", "Records added.", lambda q, _: q.counters.enqueued),
    _Metric("waiting_producers", "Calls that wait for room.", lambda q, _: q.this_server.waiting_producers),
    _Metric("blocked_seconds_total", "Producers' waits, summed.", lambda q, _: q.this_server.blocked_seconds),
    _Metric(
        "queue_subscriptions", "Those other than the default.", lambda q, _: sum(bool(s.id) for s in q.subscriptions)
    ),
    _Metric("queue_published_version", "That of a paced queue.", _paced("published")),
    _Metric("queue_next_update", "The first update that is not yet dealt.", _paced("next_update")),
    _Metric("queue_open_tickets", "Tickets with no group yet.", _paced("open_tickets")),
    _Metric("queue_waiting_workers", "Calls that wait for a ticket.", _paced("waiting_workers")),
    _Metric("queue_stored_groups_total", "Groups added to a paced queue.", _paced("stored")),
    _Metric("queue_dropped_groups_total", "Groups that were too stale.", _paced("dropped")),
    _Metric("queue_discarded_tickets_total", "Tickets that were given back.", _paced("discarded")),
    _Metric("queue_expired_tickets_total", "Tickets whose lease or deadline ran out.", _paced("expired")),
    _Metric(
        "queue_oldest_ticket_seconds",
        "How long the oldest ticket has been open.",
        lambda q, _: q.pacing and max((ticket.seconds for ticket in q.pacing.oldest_tickets), default=0),
    ),
]
_PER_SUBSCRIPTION = [
    _Metric("queue_ready_records", "Records that can be drawn.", lambda q, _: q.size),
    _Metric("queue_held_records", "Records handed out and not yet acknowledged.", lambda q, _: q.held),
    _Metric("queue_floor_records", "min_after_dequeue.", lambda q, _: q.min_after_dequeue),
    _Metric("queue_default_floor_records", "A shuffle's floor, if it states none.", lambda q, _: q.default_floor),
    _Metric("queue_kept_records", "Acknowledged records that are kept for going back.", lambda q, _: q.kept),
    # Going back takes kept records out of the acknowledged ones, and a counter must never fall.
    _Metric("queue_acknowledged_records_total", "Gone for good.", lambda q, _: q.counters.acknowledged - q.kept),
    _Metric("queue_returned_records_total", "Records put back after being held.", lambda q, _: q.counters.returned),
    _Metric("queue_skipped_records_total", "Records left out as too long.", lambda q, _: q.counters.skipped),
    _Metric("queue_truncated_records_total", "Records cut short as too long.", lambda q, _: q.counters.truncated),
    _Metric("delivered_records_total", "Records sent to trainers.", lambda _, meters: meters.outgoing.total),
    _Metric("resent_records_total", "Records in steps that a rank was sent again.", lambda _, meters: meters.resent),
    _Metric("waiting_trainers", "Calls that wait for records.", lambda q, _: q.this_server.waiting_trainers),
    _Metric("starved_seconds_total", "Trainers' waits, summed.", lambda q, _: q.this_server.starved_seconds),
    _Metric("starved_ratio", "The part of the time that a trainer waits.", lambda q, _: q.this_server.starved_share),
    _Metric("peer_wait_ratio", "The part that a rank waits for others.", lambda q, _: q.this_server.peer_share),
    _Metric("rank_lag_seconds", "How far the slowest rank is behind.", lambda q, _: q.this_server.rank_lag_seconds),
    _Metric("sampled_real_elements_total", "Real elements in sampled batches.", lambda _, m: m.real_elements.total),
    _Metric("sampled_batch_elements_total", "The same, with padding.", lambda _, m: m.batch_elements.total),
]

_latency = Histogram(
    "batchfeed_request_seconds",
    "From a request's arrival to the end of its answer, waits included.",
    ("method", "route", "status"),
    buckets=_BUCKETS,
    registry=None,
)
_latency_of = cache(_latency.labels)
_process = ProcessCollector(registry=None)


def note_request(method: str, path: str, status: int, seconds: float) -> None:
    _latency_of(method, path, status).observe(seconds)


class _Series(NamedTuple):
    labels: tuple[str, ...]  # A default subscription has no label of its own.
    summary: QueueSummary | SubscriptionSummary
    meters: Meters | None


def _subscriptions(queues: Sequence[Scraped]) -> list[_Series]:
    """Each evaluation pass may generate a name, and would leave series behind, so such names have none."""
    default, named = [], []
    for queue, meters in queues:
        place = queue.container, queue.name
        if not queue.subscriptions:
            default.append(_Series(place, queue, meters[""]))
        for each in queue.subscriptions:
            if not each.id:
                default.append(_Series(place, each, meters[""]))
            elif not each.id.startswith(AUTOMATIC_PREFIX):
                named.append(_Series((*place, each.id), each, meters[each.id]))
    return default + named[:MAX_NAMED_SUBSCRIPTIONS]


def _family(metric: _Metric, series: Sequence[_Series]) -> Metric:
    kind = CounterMetricFamily if metric.name.endswith("_total") else GaugeMetricFamily
    family = kind(f"batchfeed_{metric.name}", metric.help, labels=_SUBSCRIPTION_LABELS)
    for labels, summary, meters in series:
        if (meters or metric.name.startswith("queue_")) and (value := metric.read(summary, meters)) is not None:
            family.add_metric(labels, value)
    return family


class _Scrape(Collector):
    def __init__(self, queues: Sequence[Scraped], queue_count: int) -> None:
        self._queues, self._queue_count = queues, queue_count

    def collect(self) -> Iterable[Metric]:
        yield GaugeMetricFamily("batchfeed_queues", f"Queues, of which {MAX_QUEUES} have metrics.", self._queue_count)
        queues = [_Series((queue.container, queue.name), queue, meters[""]) for queue, meters in self._queues]
        subscriptions = _subscriptions(self._queues)
        yield from (_family(metric, queues) for metric in _PER_QUEUE)
        yield from (_family(metric, subscriptions) for metric in _PER_SUBSCRIPTION)
        meaning = f"1 for one of: {', '.join(get_args(Cause))}."
        causes = GaugeMetricFamily("batchfeed_cause", meaning, labels=(*_LABELS, "cause"))
        for labels, summary, _ in queues:
            causes.add_metric((*labels, summary.cause), 1)
        own_causes = GaugeMetricFamily("batchfeed_subscription_cause", meaning, labels=("cause", *_SUBSCRIPTION_LABELS))
        epochs = GaugeMetricFamily("batchfeed_subscription_epoch", "From 0.", labels=_SUBSCRIPTION_LABELS)
        for labels, summary, _ in subscriptions:
            if isinstance(summary, SubscriptionSummary):
                own_causes.add_metric((summary.cause, *labels), 1)
                epochs.add_metric(labels, summary.epoch)
        lags = CounterMetricFamily("batchfeed_queue_dealt_groups_total", "By their lag.", labels=(*_LABELS, "lag"))
        for queue, _ in self._queues:
            for lag, count in enumerate(queue.pacing.lags if queue.pacing else ()):
                if count:
                    lags.add_metric((queue.container, queue.name, str(lag)), count)
        yield from (causes, own_causes, epochs, lags)
        for latencies in _latency.collect():
            latencies.samples = [sample for sample in latencies.samples if not sample.name.endswith("_created")]
            yield latencies
        yield from _process.collect()


def render(queues: Sequence[Scraped], queue_count: int) -> bytes:
    return generate_latest(_Scrape(queues, queue_count))
