"""One summary for a queue with several subscriptions: that of the one which most needs a look, with a list of all."""

from collections.abc import Sequence

from batchfeed.engine.monitoring.diagnosis import NOTABLE_SHARE
from batchfeed.schema.activity import TROUBLED, QueueSummary, SubscriptionSummary
from batchfeed.schema.status import SubscriptionInfo

# Any other cause is a wait of trainers, and goes before these.
_URGENCY = {"finished": 0, "none": 1, "step": 1, "ending": 2}


def row_of(info: SubscriptionInfo, summary: QueueSummary) -> SubscriptionSummary:
    shared = {field: value for field, value in summary if field in SubscriptionSummary.model_fields}
    return SubscriptionSummary(
        **shared, id=info.id, epoch=info.epoch, epochs=info.spec.epochs, consumer_count=info.consumer_count
    )


def headline(rows: Sequence[SubscriptionSummary], slowest: str, keep: bool) -> tuple[str, str]:
    """The subscription that speaks for the queue, and the queue's verdict."""
    # A queue with `keep` has its default subscription even if it is only ever read through others.
    rows = [row for row in rows if row.id or not keep or _is_read(row) or _holds_up(row, slowest)]

    def urgency(row: SubscriptionSummary) -> tuple[int, ...]:
        by_cause = _URGENCY.get(row.cause, len(_URGENCY))
        return row.tone in TROUBLED, _holds_up(row, slowest), by_cause, _is_read(row), row.size + row.held

    row = max(rows, key=urgency)
    if row.cause in ("failed", "producer_error"):
        return row.id, row.verdict
    if row.cause == "finished" and len(rows) > 1:
        return row.id, f"Closed, and all {len(rows)} subscriptions have finished."
    who = f"subscription {row.id!r}" if row.id else "the default subscription"
    if who in row.verdict:
        return row.id, row.verdict
    return row.id, f"For {who}: {row.verdict[0].lower()}{row.verdict[1:]}"


def _is_read(row: SubscriptionSummary) -> bool:
    return bool(row.consumer_count or row.counters.acknowledged or row.this_server.waiting_trainers)


def _holds_up(row: SubscriptionSummary, slowest: str) -> bool:
    measured = row.this_server
    return row.id == slowest and bool(measured.waiting_producers or measured.blocked_share >= NOTABLE_SHARE)
