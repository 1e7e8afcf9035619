"""Status documents, laid out for a terminal."""

from collections.abc import Iterator, Sequence

from rich.console import Group, RenderableType
from rich.text import Text

from batchfeed.cli.terminal import safe, size, table
from batchfeed.schema.activity import (
    Lengths,
    Preview,
    QueueStatus,
    QueueSummary,
    RankStatus,
    ServerStatus,
    SubscriptionSummary,
)
from batchfeed.schema.base import DEFAULT_CONTAINER
from batchfeed.schema.rollouts import PacingInfo, TicketInfo

_STYLES = {"good": "green", "plain": "", "warn": "bold yellow", "bad": "bold red"}
_BARS = " ▁▂▃▄▅▆▇█"


def overview(status: ServerStatus, *, why: bool) -> RenderableType:
    """With `why`, a sentence on what holds each queue up follows the table."""
    if not status.queue_count:
        return Text("no queues")
    numbers = ("READY", "HELD", "BYTES", "IN/S", "OUT/S")
    rows: list[Sequence[str | Text]] = []
    for queue in status.queues:
        rows.append((_title(queue), *_numbers(queue), "closed" if queue.closed else "open", _cause(queue)))
        for each in queue.subscriptions:
            numbers_of_own = f"{each.size:,}", f"{each.held:,}", "", "", _rate(each.delivery_rate)
            rows.append((f"  {_name(each.id)}", *numbers_of_own, f"epoch {_epoch(each)}", _cause(each)))
    parts: list[RenderableType] = [table(("QUEUE", *numbers, "STATE", "CAUSE"), rows, right=numbers)]
    if hidden := status.queue_count - len(status.queues):
        parts.append(Text(f"and {hidden:,} more; narrow them down with --match", "dim"))
    if status.troubled_count:
        parts.append(Text(f"{status.troubled_count:,} of {status.queue_count:,} troubled", _STYLES["warn"]))
    if why and (notable := [queue for queue in status.queues if queue.cause not in ("none", "finished")]):
        parts += ["", *(Text.assemble((_title(queue), _style(queue)), ": ", safe(queue.verdict)) for queue in notable)]
    return Group(*parts)


def details(queue: QueueStatus) -> RenderableType:
    facts = table(("", ""), _facts(queue))
    facts.show_header = False
    heading = Text.assemble((_title(queue), "bold"), ": ", (safe(queue.verdict), _style(queue)))
    parts: list[RenderableType] = [heading, "", facts]
    for section in _sections(queue):
        parts += ["", section]
    return Group(*parts)


def records(preview: Preview) -> RenderableType:
    if not preview.records:
        return Text("no record is ready")
    rows = [
        ("" if index else record.id, value.component, value.shape, value.text)
        for record in preview.records
        for index, value in enumerate(record.values)
    ]
    shown = table(("ID", "COMPONENT", "SHAPE", "VALUE"), rows, right=["ID"])
    more = Text(f"and {preview.components_left_out:,} more components; --json gives whole records", "dim")
    return Group(shown, more) if preview.components_left_out else shown


def tickets(shown: Sequence[TicketInfo], count: int) -> Iterator[RenderableType]:
    rows = [
        (each.key, str(each.version), f"{each.seconds:.0f} s", each.worker or "-", each.via or "-") for each in shown
    ]
    return _section(("TICKET", "VERSION", "OPEN", "WORKER", "VIA"), rows, count - len(rows), ["VERSION", "OPEN"])


def _title(queue: QueueSummary) -> str:
    return safe(queue.name if queue.container == DEFAULT_CONTAINER else f"{queue.container}/{queue.name}")


def _name(subscription: str) -> str:
    return subscription or "(default)"


def _epoch(subscription: SubscriptionSummary) -> str:
    return f"{subscription.epoch + 1:,} of {subscription.epochs or '∞'}"


def _cause(queue: QueueSummary | SubscriptionSummary) -> Text:
    return Text(queue.cause, _style(queue))


def _style(queue: QueueSummary | SubscriptionSummary) -> str:
    return _STYLES[queue.tone]


def _numbers(queue: QueueSummary) -> tuple[str, ...]:
    rates = _rate(queue.enqueue_rate), _rate(queue.delivery_rate)
    return f"{queue.size:,}", f"{queue.held:,}", size(queue.bytes), *rates


def _rate(rate: float) -> str:
    return f"{rate:,.{1 if 0 < rate < 10 else 0}f}"


def _facts(queue: QueueStatus) -> Iterator[tuple[str, str]]:
    here, counters = queue.this_server, queue.counters
    durable = {True: ["durable"], False: ["not durable"], None: []}[queue.spec.durable]
    yield "kind", ", ".join([queue.kind, *durable, *["keep"] * queue.spec.keep, "closed" if queue.closed else "open"])
    if queue.error is not None:
        yield "error", queue.error
    if queue.subscriptions:
        yield "subscription", _name(queue.subscription)
    for index, each in enumerate(queue.spec.components):
        shape = "any shape" if each.shape is None else list(each.shape)
        yield (
            "" if index else "components",
            f"{each.name}: {each.dtype} {shape}" + (f", like {each.like}" if each.like else ""),
        )
    capacity = f" of {queue.capacity:,}" if queue.capacity else ""
    floor = f", floor {queue.min_after_dequeue:,}" if queue.min_after_dequeue else ""
    if queue.default_floor is not None:
        floor = f", default floor {queue.default_floor:,}"
    yield "records", f"{queue.size:,} ready{capacity}{floor}; {queue.held:,} held"
    yield "bytes", size(queue.bytes) + (f" of {size(queue.max_bytes)}" if queue.max_bytes else "")
    yield "per second", f"{_rate(queue.enqueue_rate)} in, {_rate(queue.delivery_rate)} out"
    kept = f" ({queue.kept:,} kept for going back)" if queue.kept else ""
    redelivered = f"{counters.returned:,} returned, {here.resent:,} resent"
    yield "so far", f"{counters.enqueued:,} enqueued, {counters.acknowledged:,} acknowledged{kept}, {redelivered}"
    if counters.truncated or counters.skipped:
        yield "not in full", f"{counters.truncated:,} truncated, {counters.skipped:,} skipped"
    yield "starved", f"{here.starved_share:.0%} of the time; {here.waiting_trainers:,} waiting now"
    yield "blocked", f"{here.blocked_share:.0%} of the time; {here.waiting_producers:,} waiting now"
    if queue.pacing is not None:
        yield from _pacing(queue.pacing)
    if here.padding_efficiency is not None:
        yield "padding", f"{here.padding_efficiency:.0%} of the elements are real"
    for index, lengths in enumerate(queue.lengths):
        yield "" if index else "lengths", _lengths(lengths)


def _pacing(pacing: PacingInfo) -> Iterator[tuple[str, str]]:
    spec = pacing.spec
    yield "pacing", f"{spec.groups_per_version:,} groups a version, max_lag {spec.max_lag}, too_stale {spec.too_stale}"
    yield "version", f"{pacing.published:,} published; update {pacing.next_update:,} is dealt next"
    yield "groups", f"{pacing.ready:,} ready; {pacing.stored:,} stored and {pacing.dropped:,} dropped so far"
    ended = f"{pacing.discarded:,} discarded and {pacing.expired:,} expired so far"
    yield "tickets", f"{pacing.open_tickets:,} open, {pacing.passed_tickets:,} of them passed on; {ended}"
    yield "lags", ", ".join(f"{count:,} at {lag}" for lag, count in enumerate(pacing.lags) if count) or "none dealt yet"


def _lengths(lengths: Lengths) -> str:
    bars = "".join(_BARS[-(-count * 8 // max(lengths.counts))] for count in lengths.counts)
    below, above = "≤" * (lengths.min < lengths.start), "≥" * (lengths.max > lengths.p99)
    span = f"{below}{lengths.start:,} {bars} {above}{lengths.p99:,}"
    about = "about " * (sum(lengths.counts) < lengths.records)
    return f"{lengths.component}: {span}; min {lengths.min:,}, median {about}{lengths.median:,}, max {lengths.max:,}"


def _sections(queue: QueueStatus) -> Iterator[RenderableType]:
    subscriptions = [
        (_name(each.id), f"{each.size:,}", f"{each.held:,}", _rate(each.delivery_rate), _epoch(each), each.cause)
        for each in queue.subscriptions
    ]
    yield from _section(
        ("SUBSCRIPTION", "READY", "HELD", "OUT/S", "EPOCH", "CAUSE"), subscriptions, 0, ["READY", "HELD", "OUT/S"]
    )
    waiting = queue.this_server.waiting_trainers + queue.this_server.waiting_producers
    if pacing := queue.pacing:
        waiting += pacing.waiting_workers
        yield from tickets(pacing.oldest_tickets, pacing.open_tickets)
    waiters = [(each.operation, each.id or "-", f"{each.seconds:.1f} s", each.reason) for each in queue.waiters]
    yield from _section(("WAITING", "WHO", "FOR", "WHY"), waiters, waiting - len(queue.waiters), ["FOR"])
    producers = [
        (
            each.id,
            f"{each.records:,}",
            "-" if each.idle_seconds is None else f"{each.idle_seconds:.0f} s",
            each.error or ("finished" if each.finished else ""),
        )
        for each in queue.producers
    ]
    hidden = queue.producer_count - len(producers)
    yield from _section(("PRODUCER", "RECORDS", "IDLE", "NOTE"), producers, hidden, ["RECORDS", "IDLE"])
    ranks = [
        (
            "" if index else each.id,
            "" if index else f"{each.held:,}",
            f"{rank.rank} of {each.world_size}{_replica(rank)}",
            f"{rank.acked:,}",
            "-" if rank.asked is None else f"{rank.asked:,}",
            "-" if rank.idle_seconds is None else f"{rank.idle_seconds:.0f} s" + ", left" * rank.has_left,
            _lag(rank),
        )
        for each in queue.consumers
        for index, rank in enumerate(each.ranks)
    ]
    headings: Sequence[str] = ("CONSUMER", "HELD", "RANK", "ACKED", "ASKED", "IDLE", "LAG")
    yield from _section(headings, ranks, queue.consumer_count - len(queue.consumers), headings[1:6])
    loops = [
        (
            each.id,
            f"{rank.rank}{_replica(rank)}",
            f"{loop.data_share:.0%}",
            f"{loop.peer_share:.0%}",
            f"{loop.cpu_share:.0%}",
            loop.place,
        )
        for each in queue.consumers
        for rank in each.ranks
        if (loop := rank.loop)
    ]
    headings = ("LOOP", "RANK", "DATA WAIT", "RANK WAIT", "CPU", "MOST OFTEN AT")
    yield from _section(headings, loops, 0, headings[1:5])


def _replica(rank: RankStatus) -> str:
    return "" if rank.replica is None else f", replica {rank.replica}"


def _lag(rank: RankStatus) -> str:
    behind = f"{rank.lag:,} step{'s' * (rank.lag > 1)}, {rank.lag_seconds:.0f} s" if rank.lag else ""
    return ", ".join(filter(None, [behind, "slow" * rank.is_slow]))


def _section(
    headings: Sequence[str], rows: Sequence[Sequence[str]], hidden: int, right: Sequence[str]
) -> Iterator[RenderableType]:
    if rows:
        yield Group(table(headings, rows, right), *[Text(f"and {hidden:,} more", "dim")] * (hidden > 0))
