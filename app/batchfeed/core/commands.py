"""The only ways in which a queue changes.

A command records a decision that has already been made. It needs no clock and cannot fail, so replaying a journal
gives the same queue. Class and field names are part of the stored format.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal


@dataclass(frozen=True, slots=True)
class Append:
    """Add `count` records, which get the next ids."""

    count: int
    producer: str | None


@dataclass(frozen=True, slots=True)
class AppendGroup(Append):
    """Add the records as one group, and close its ticket if the queue is paced."""

    key: str
    version: int
    checksum: int | None


@dataclass(frozen=True, slots=True)
class Draw:
    """Hold `count` records for a plain dequeue."""

    hold: int
    count: int


@dataclass(frozen=True, slots=True)
class Settle:
    """End a plain dequeue's hold: its records are gone if they were delivered, and otherwise return."""

    hold: int
    delivered: bool
    truncated: int = 0


@dataclass(frozen=True, slots=True)
class Close:
    error: str | None


@dataclass(frozen=True, slots=True)
class Claim:
    """Make `writer` the only one who may send as this producer."""

    producer: str
    writer: str


@dataclass(frozen=True, slots=True)
class Finish:
    producer: str


@dataclass(frozen=True, slots=True)
class Report:
    producer: str
    error: str


@dataclass(frozen=True, slots=True)
class Open:
    consumer: str
    spec: dict[str, Any]


@dataclass(frozen=True, slots=True)
class Deal:
    """Deal `steps` steps of `size` records each."""

    consumer: str
    steps: int
    size: int


@dataclass(frozen=True, slots=True)
class Gather:
    """Draw `count` records into the consumer's pool, to be planned."""

    consumer: str
    count: int


@dataclass(frozen=True, slots=True)
class Plan:
    """Deal records from the pool, named by their place in it.

    The first `too_long` are skipped, or dealt last as a step of their own, as the consumer's spec says. The rest make
    steps, whose `shares` are the number of records for each rank. Where records are split, each step also has the
    rows of its `StepTable`, if it needs one.
    """

    consumer: str
    records: list[int]
    too_long: int
    shares: list[list[int]]
    tables: Sequence[list[list[int]]] = ()


@dataclass(frozen=True, slots=True)
class Unpool:
    """Put the consumer's pool back into the queue."""

    consumer: str


@dataclass(frozen=True, slots=True)
class End:
    """Mark the consumer's stream as ended after its last step, and put its pool back into the queue."""

    consumer: str


@dataclass(frozen=True, slots=True)
class Ack:
    """Set one rank's first unacknowledged step."""

    consumer: str
    rank: int
    before: int


@dataclass(frozen=True, slots=True)
class AckAll:
    """Acknowledge, for every rank, the steps before `before`."""

    consumer: str
    before: int


@dataclass(frozen=True, slots=True)
class Regroup:
    """Return the held steps, to be dealt again under a new spec and generation."""

    consumer: str
    spec: dict[str, Any]


@dataclass(frozen=True, slots=True)
class Leave:
    """Remove the consumer, and return the records that it holds."""

    consumer: str


@dataclass(frozen=True, slots=True)
class Drop:
    """Remove records whose payloads are lost, wherever they are. They count as acknowledged.

    Its subscription is the one that found this out. Others that had any of the records have yet to be told.
    """

    ids: list[int]


@dataclass(frozen=True, slots=True)
class Tell:
    """A reader of the subscription has been told of the records that were dropped."""


@dataclass(frozen=True, slots=True)
class Failover:
    """The log has a new `history`, so it may have forgotten commands. It is known to have forgotten `lost` records."""

    history: str
    lost: int


@dataclass(frozen=True, slots=True)
class See:
    """After a failover: a rank knows of any lost records, and has read the steps before `before`."""

    consumer: str | None  # None for a plain dequeue.
    rank: int
    before: int


@dataclass(frozen=True, slots=True)
class Subscribe:
    spec: dict[str, Any]


@dataclass(frozen=True, slots=True)
class Unsubscribe:
    """Remove the subscription with its consumers, and free the records that only it still needed."""


@dataclass(frozen=True, slots=True)
class NextEpoch:
    """Leave out what is left of the current epoch, and go on to the next, which begins if it has not yet."""


@dataclass(frozen=True, slots=True)
class GoBack:
    """Return the records of the kept steps from `step` on. A `Regroup` follows, and returns those of later steps."""

    consumer: str
    step: int


@dataclass(frozen=True, slots=True)
class DealUpdate:
    """Deal whole groups as one update. Their records are named by their places in the order, step after step.

    `shares` has each step's number of records for each rank, and `lengths` each component's total.
    """

    consumer: str
    places: list[int]
    shares: list[list[int]]
    lengths: list[int]


@dataclass(frozen=True, slots=True)
class DropStale:
    """Give up whole groups. Their records are named by their places in the order."""

    places: list[int]


@dataclass(frozen=True, slots=True)
class Reserve:
    """Open a ticket for the published version."""

    key: str
    lease: float
    deadline: float | None
    worker: str | None


@dataclass(frozen=True, slots=True)
class PassOn:
    """A ticket's group goes through another queue. It is there already, unless the ticket is to `keep_lease`."""

    key: str
    via: str
    keep_lease: bool
    version: int  # That which made the group.


@dataclass(frozen=True, slots=True)
class GiveUp:
    """Let another worker have a straggler's place. Its ticket stays open, since its group may still come in time."""

    key: str


@dataclass(frozen=True, slots=True)
class Refund:
    """Close a ticket without a group."""

    key: str
    how: Literal["discarded", "expired", "overdue", "late"]


@dataclass(frozen=True, slots=True)
class Publish:
    """Set the published version. A resume may set an earlier one."""

    version: int


Command = (
    Append
    | Draw
    | Settle
    | Close
    | Claim
    | Finish
    | Report
    | Open
    | Deal
    | Gather
    | Plan
    | Unpool
    | End
    | Ack
    | AckAll
    | Regroup
    | Leave
    | Drop
    | Tell
    | Failover
    | See
    | Subscribe
    | Unsubscribe
    | NextEpoch
    | GoBack
    | AppendGroup
    | DealUpdate
    | DropStale
    | Reserve
    | PassOn
    | GiveUp
    | Refund
    | Publish
)
