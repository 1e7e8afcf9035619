"""The pacing of a queue of rollouts, its tickets, and the documents that report on them."""

from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from batchfeed.errors import InvalidArgument
from batchfeed.schema.base import ABSENT, Count, Document, Name, Positive, Spec, plain_number
from batchfeed.schema.batch import MAX_LEASE, MAX_UPDATE_GROUPS

MAX_LAG = 1000
MAX_OPEN_TICKETS = 2**17
TICKET_LEASE_SECONDS = 30.0

Seconds = Annotated[float, Field(strict=True, gt=0, le=MAX_LEASE), BeforeValidator(plain_number)]
TooStale = Literal["wait", "drop"]


class Pacing(Spec):
    """Bounds how far the policy that made a group may be behind the one that is trained on it."""

    groups_per_version: Annotated[Positive, Field(le=MAX_UPDATE_GROUPS)] = Field(description="Groups in one update.")
    max_lag: Annotated[Count, Field(le=MAX_LAG)] = Field(description="In versions. 0 is synchronous training.")
    too_stale: TooStale = Field(
        "wait", description="Whether an update waits for a group that would be too stale later, or lets it be dropped."
    )

    def __init__(
        self, /, groups_per_version: int = ABSENT, max_lag: int = ABSENT, too_stale: TooStale = "wait", **unknown: None
    ) -> None:
        super().__init__(groups_per_version=groups_per_version, max_lag=max_lag, too_stale=too_stale, **unknown)

    @model_validator(mode="after")
    def _check_whole(self) -> Self:
        if (tickets := self.groups_per_version * (self.max_lag + 1)) > MAX_OPEN_TICKETS:
            raise InvalidArgument(
                f"groups_per_version x (max_lag + 1) would open {tickets} tickets, over the limit of {MAX_OPEN_TICKETS}"
            )
        return self


class TicketRequest(Spec):
    key: Name
    lease: Seconds = TICKET_LEASE_SECONDS
    deadline: Seconds | None = None
    worker: Name | None = None


class VersionRequest(Spec):
    version: Count = Field(description="How many updates the weights that workers can now get were trained on.")


class TicketInfo(Document):
    """An open ticket: a place for one group."""

    key: str
    version: int = Field(description="Its group must be made with weights of this version, or a later one.")
    worker: str | None
    seconds: float = Field(description="Since it was given or, if that is later, since the queue was loaded.")
    lease: float | None = Field(description="null once it has been passed on.")
    deadline: float | None
    via: str | None = Field(description="The queue through which its group goes first.")
    has_place: bool = Field(description="false for a straggler's, once another worker may have its place.")


class TicketList(Document):
    tickets: list[TicketInfo]


class Discarded(Document):
    refunded: bool = Field(description="false if the ticket had ended already.")


class PacingInfo(Document):
    """How a paced queue stands. Its counts are of groups and tickets, over the life of the queue."""

    spec: Pacing
    published: int
    next_update: int = Field(description="The first that is not yet dealt.")
    ready: int = Field(description="Groups that are stored, and not yet dealt.")
    open_tickets: int
    passed_tickets: int = Field(description="The open ones that a second stage is to settle.")
    waiting_workers: int
    stored: int
    dropped: int = Field(description="Groups that were too stale.")
    discarded: int = Field(description="Tickets that were given back.")
    expired: int = Field(description="Tickets whose lease or deadline ran out.")
    lags: list[int] = Field(description="Groups dealt at each lag from 0. One that is dealt again counts again.")
    oldest_tickets: list[TicketInfo] = Field(description="A few of the open ones.")
