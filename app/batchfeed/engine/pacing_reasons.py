"""Why a worker or an update of a paced queue is waiting, in words."""

from collections.abc import Callable
from typing import Literal, NamedTuple

from batchfeed.core.gate import Gate
from batchfeed.engine.monitoring.words import counted
from batchfeed.schema.rollouts import TicketInfo

_IF_IT_HANGS = "; if its worker hangs, discard it"


class UpdateWait(NamedTuple):
    cause: Literal["straggler", "unpublished", "second_stage", "producers"]
    reason: str
    stage: str | None = None  # The queue that the second stage reads.


def worker_reason(gate: Gate, ahead: int) -> str:
    return (
        f"wanted a ticket, which needs version {gate.version_needed(ahead)}; version {gate.published} is published, "
        f"and max_lag is {gate.pacing.max_lag}; {counted(gate.update, 'update')} dealt, "
        f"{counted(gate.ready.total(), 'group')} ready and {counted(len(gate.tickets), 'ticket')} open"
        + (f"; {counted(ahead, 'earlier call')} waiting" if ahead else "")
    )


def update_wait(gate: Gate, describe: Callable[[str], TicketInfo], is_closed: bool) -> UpdateWait:
    """What keeps the next update from being dealt."""
    size, ready, update = gate.pacing.groups_per_version, gate.ready.total(), f"update {gate.update}"
    if not gate.lacks_groups and (stragglers := gate.stragglers()):
        oldest, more = describe(stragglers[0]), f" and {len(stragglers) - 1} more" if len(stragglers) > 1 else ""
        reason = f"{update} waits for a group that would be too stale for a later one: {_in_words(oldest)}{more}"
        if oldest.lease is None:
            return UpdateWait("second_stage", reason, oldest.via)
        return UpdateWait("straggler", reason + _IF_IT_HANGS)
    has = f"{update} has {min(ready, size)} of its {counted(size, 'group')}"
    if ready + gate.expected < size and not gate.is_open and not is_closed:
        needed = (
            f"no ticket is given until version {gate.version_needed()} is published; the latest is {gate.published}"
        )
        return UpdateWait("unpublished", f"{has}, and {needed}")
    # A closed queue's end waits for every ticket, even one that has lost its place.
    if not (awaited := [key for key, ticket in gate.tickets.items() if is_closed or gate.has_place(ticket)]):
        return UpdateWait("producers", f"{has}, and no worker has a ticket for it")
    passed = [key for key in awaited if gate.tickets[key].lease is None]
    if len(passed) >= min(len(awaited), max(1, size - ready)):  # The workers have done their part.
        oldest = describe(passed[0])
        reason = f"{has}; the second stage has {counted(len(passed), 'group')}, and the oldest is {_in_words(oldest)}"
        return UpdateWait("second_stage", reason, oldest.via)
    oldest, tickets = describe(awaited[0]), counted(len(awaited), "ticket")
    advice = "" if gate.drops or oldest.lease is None else _IF_IT_HANGS
    return UpdateWait("producers", f"{has}; it waits for {tickets}, and the oldest is {_in_words(oldest)}{advice}")


def _in_words(ticket: TicketInfo) -> str:
    worker = f", worker {ticket.worker!r}" if ticket.worker else ""
    passed = f", passed on to queue {ticket.via!r}" if ticket.lease is None else ""
    return f"ticket {ticket.key!r} (version {ticket.version}{worker}, open for {ticket.seconds:.0f} s{passed})"
