"""Refuses to start a new model on a queue of which it would miss a part."""

from batchfeed.errors import InvalidArgument
from batchfeed.schema.status import QueueInfo


def check_nothing_is_missed(info: QueueInfo, consumer: str | None, how_to_resume: str, how_to_reread: str) -> None:
    """`how_to_reread` is the advice for a queue with `keep`. What `consumer` has not committed comes to it again."""
    committed = info.counters.acknowledged - info.counters.skipped + sum(each.kept for each in info.consumers)
    holders = {each.id: each.held for each in info.consumers if each.held and each.id != consumer}
    has_committed = any(each.step for each in info.consumers if each.id == consumer)  # Perhaps part of one record.
    if not (committed or holders or has_committed):
        return
    missed = f"{committed + sum(holders.values()):,} records of queue {info.name!r}"
    if holders:
        held = ", ".join(f"{count:,} held by consumer {name!r}" for name, count in holders.items())
        missed += f" ({committed:,} committed, {held})"
    afresh = how_to_reread if info.spec.keep else "fill a new queue: another consumer name does not bring them back"
    raise InvalidArgument(
        f"a new model would miss {missed}, which an earlier job has taken. Only resuming that job gets them into its "
        f"model. {how_to_resume}. To start afresh on all records, {afresh}. To train on the rest alone, give "
        "allow_missed_records=True"
    )
