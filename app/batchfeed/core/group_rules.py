"""The decisions about groups, updates and tickets. Like those of `rules`, they change nothing."""

from batchfeed.core.consumers import Consumer
from batchfeed.core.gate import Gate
from batchfeed.core.groups import Ending
from batchfeed.core.queue import QueueCore
from batchfeed.core.subscription import Subscription
from batchfeed.errors import BatchfeedError, InvalidArgument, QueueClosed, ResourceExhausted, TicketExpired, TooLarge
from batchfeed.protocol import AUTOMATIC_PREFIX, GroupLabel
from batchfeed.schema.batch import ConsumerSpec
from batchfeed.schema.queue import record_limit
from batchfeed.schema.rollouts import MAX_OPEN_TICKETS

MAX_GROUP_RECORDS = 2**16
MAX_LIVE_GROUPS = 10**6

_ENDINGS: dict[Ending, str] = {
    "discarded": "was discarded",
    "expired": "has expired: its lease was not renewed in time",
    "overdue": "has expired: its deadline has passed",
    "late": "was given up: the queue is closed, and with too_stale='drop' its end waits for no straggler",
}


# Storing a group


def check_group_size(core: QueueCore, count: int) -> None:
    if not count:
        raise InvalidArgument("a group needs at least one record")
    if count > (most := min(MAX_GROUP_RECORDS, record_limit(core.spec))):
        limit = "the limit for a group" if most == MAX_GROUP_RECORDS else "the queue's capacity"
        raise TooLarge(f"a group of {count} records can never fit: {limit} is {most}")


def version_of_new(core: QueueCore, label: GroupLabel, checksum: int | None, came_before_close: bool) -> int | None:
    """The version with which a group is to be stored, or None if it is to be skipped."""
    groups, gate = core.source.groups, core.source.gate
    if (outcome := groups.outcome(label.key)) is not None:
        if outcome[1] is None or outcome == ("stored", checksum):
            return None
        raise _ended(label.key, outcome[0])
    if len(groups) >= MAX_LIVE_GROUPS:
        raise ResourceExhausted(f"the queue already holds {MAX_LIVE_GROUPS} groups")
    if gate is not None:
        if label.key not in gate.tickets:
            raise _unknown(core, label.key)
        return checked_version(gate, label.key, label.version)
    if core.enqueued and not groups.stored:
        raise InvalidArgument("the queue has had records that are in no group, so it takes no groups; use another")
    if core.closed and not came_before_close:
        raise QueueClosed("the queue is closed")
    return label.version or 0


def checked_version(gate: Gate, key: str, version: int | None) -> int:
    """The version of an open ticket's group. `version` is what its sender says, if anything."""
    ticket = gate.tickets[key]
    if version is None:
        return ticket.version if ticket.made_with is None else ticket.made_with
    if version > gate.highest:
        raise InvalidArgument(f"version {version} was never published; the highest is {gate.highest}")
    if version < ticket.version:
        raise InvalidArgument(f"ticket {key!r} is for version {ticket.version} or later, and not for {version}")
    return version


# Tickets and versions


def check_can_reserve(core: QueueCore, gate: Gate, key: str) -> None:
    if (outcome := core.source.groups.outcome(key)) is not None:
        raise _ended(key, outcome[0])
    if core.closed:
        raise QueueClosed("the queue is closed, and gives no more tickets")
    if gate.is_open and len(gate.tickets) >= MAX_OPEN_TICKETS:
        raise ResourceExhausted(f"{MAX_OPEN_TICKETS} tickets are open; discard some, or give each a deadline")


def can_renew(core: QueueCore, gate: Gate, key: str, has_passed: bool) -> bool:
    """False if the second stage has settled the ticket before its worker could say that it was passed on."""
    if key in gate.tickets:
        return True
    if (outcome := core.source.groups.outcome(key)) is None:
        raise _unknown(core, key)
    if has_passed and outcome in (("stored", None), ("discarded", None)):
        return False
    raise _ended(key, outcome[0])


def can_discard(core: QueueCore, gate: Gate, key: str) -> bool:
    """False if it has ended already. A second stage may be repeated, so its tickets are never used twice."""
    if key in gate.tickets:
        return True
    if (outcome := core.source.groups.outcome(key)) is None:
        raise _unknown(core, key)
    if outcome[0] == "stored" and outcome[1] is not None:
        raise _ended(key, "stored")
    return False


def _ended(key: str, how: Ending) -> BatchfeedError:
    if how == "stored":
        return InvalidArgument(f"ticket {key!r} has been used: its group is stored. Reserve one for each group")
    return TicketExpired(f"ticket {key!r} {_ENDINGS[how]}, and its place was refunded; reserve another", key=key)


def _unknown(core: QueueCore, key: str) -> InvalidArgument:
    if key.startswith(AUTOMATIC_PREFIX):
        return InvalidArgument("the queue is paced, so a group needs the key of a ticket; reserve one first")
    remembered = core.source.groups.most_past_keys
    return InvalidArgument(
        f"the queue has no ticket {key!r}: it was never reserved, or ended over {remembered} keys ago"
    )


def check_can_publish(gate: Gate, version: int) -> None:
    if version > gate.update:
        raise InvalidArgument(
            f"version {version} comes of training on update {version - 1}, and the next update to be dealt is "
            f"{gate.update}; publish batch.update + 1"
        )


# Reading


def check_reads_groups(subscription: Subscription, groups: int | None) -> None:
    """`groups` is how many a reader takes at once, or None if it takes records."""
    source = subscription.source
    if groups is None and source.holds_groups:
        raise InvalidArgument("the queue holds groups, which this call could split; read it with batches(groups=...)")
    if groups is not None and subscription.records and not source.holds_groups:
        raise InvalidArgument("groups needs a queue of groups, and this one has had records that are in none")


def check_consumer(subscription: Subscription, name: str, spec: ConsumerSpec) -> None:
    check_reads_groups(subscription, spec.groups)
    if (gate := subscription.source.gate) is None:
        return
    if spec.groups != (size := gate.pacing.groups_per_version):
        raise InvalidArgument(f"each update makes a version, so groups must be the queue's groups_per_version, {size}")
    if other := next((each for each in subscription.consumers.values() if each.name != name), None):
        how = "delete it" if other.spec.lease is None else "close its stream, or wait until its lease runs out"
        raise InvalidArgument(f"a paced queue trains one model, and has the consumer {other.name!r}; {how}")


def check_between_updates(consumer: Consumer, step: int) -> None:
    if (update := consumer.updates.at(step)) and update.first_step != step:
        raise InvalidArgument(
            f"the state's step, {step}, is inside update {update.number}; go on from step {update.first_step} or "
            f"{update.end_step}"
        )
