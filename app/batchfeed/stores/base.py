"""The store: one queue's state, behind atomic operations that never wait for another caller.

Waiting, explaining and finishing sit above it, in the service, and are the same for every store.
"""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from batchfeed.errors import Unavailable
from batchfeed.protocol import Fetch, Identity, Origin, Seat, Steps
from batchfeed.records.records import Records
from batchfeed.schema.batch import ConsumerSpec, SavedState
from batchfeed.schema.status import ConsumerInfo, Counters, ProducerInfo


class Undone(Unavailable):
    """The latest changes could not be made safe, and the store has gone back to before them."""


class Appended(NamedTuple):
    accepted: int
    skipped: int


class Circumstances(NamedTuple):
    """What the service knows when it asks for a deal."""

    enqueues_waiting: bool
    rivals: int  # Other consumers that are waiting.
    hurry: bool  # A window has had its time to fill.
    out_of_bytes: bool = False


class Hold(NamedTuple):
    id: int
    records: Records


class Full(NamedTuple):
    """A byte limit that lets no further record in."""

    setting: str
    room_elsewhere: int  # About how many records would fit if other queues gave up what they may.


@dataclass(frozen=True, slots=True)
class Status:
    ready: int
    held: int
    nbytes: int
    closed: bool
    error: str | None
    counters: Counters
    consumers: list[ConsumerInfo]
    finished_producers: int
    reports: Mapping[str, str]
    # For each consumer, the step that each rank last asked for, if it has asked since the server started.
    asked: Mapping[str, Mapping[int, int]]
    full: Full | None


class Store(Protocol):
    """`enqueues_waiting` tells a closed queue that enqueues from before the close have yet to go in."""

    identity: Identity
    # Called when a waiter might now get on. A hint: it promises nothing.
    on_change: Callable[[], None]
    # Called when changes were undone, since a waiter may have made one before it parked.
    on_undo: Callable[[str], None]

    async def status(self, enqueues_waiting: bool) -> Status: ...

    async def is_closed(self) -> bool: ...

    async def is_full(self, enqueues_waiting: bool) -> bool: ...

    async def sync(self) -> None:
        """Return once all that was done so far is as safe as this store can make it."""

    async def check_sizes(self, records: Records) -> None:
        """Refuse records among which is one that could never fit."""

    async def append(self, records: Records, origin: Origin | None, came_before_close: bool) -> Appended:
        """Skip the records that `origin` has sent before, and add as many of the rest as there is room for."""

    async def check_can_fill(self, count: int, enqueues_waiting: bool) -> None: ...

    async def draw(self, count: int, or_fewer: bool, enqueues_waiting: bool) -> Hold | None: ...

    async def settle(self, hold: Hold, delivered: bool) -> None: ...

    async def peek(self, count: int) -> Records: ...

    async def close(self, error: str | None) -> None: ...

    async def destroy(self) -> None: ...

    async def producer(self, producer: str) -> ProducerInfo: ...

    async def named_producers(self) -> list[ProducerInfo]: ...

    async def claim(self, producer: str, writer: str) -> None: ...

    async def finish(self, producer: str) -> None: ...

    async def report(self, producer: str, error: str) -> None: ...

    async def consumer(self, consumer: str) -> ConsumerInfo: ...

    async def open(self, consumer: str, spec: ConsumerSpec, rank: int | None) -> bool:
        """Create a consumer (True) or attach to it. A rank that attaches starts at the first unacknowledged step."""

    async def ack(self, seat: Seat, before: int | None) -> None: ...

    async def begin_fetch(self, seat: Seat, fetch: Fetch) -> ConsumerSpec:
        """Check a fetch, and only then apply the acknowledgement that rides on it."""

    async def deal(self, seat: Seat, fetch: Fetch, now: Circumstances) -> bool:
        """Deal the fetch's step or the end, if it can be, and later steps up to a fair share."""

    async def read(self, seat: Seat, fetch: Fetch) -> Steps | None:
        """The steps of a fetch that have been dealt. Raises the end if that is what was dealt."""

    async def resume(self, consumer: str, state: SavedState, spec: ConsumerSpec, rank: int | None) -> None: ...

    async def leave(self, consumer: str) -> None: ...

    async def expire_leases(self, waiting: Collection[str]) -> float | None:
        """Remove overdue consumers, except those `waiting` in a fetch. Gives the seconds until the next is due."""


class Stores(Protocol):
    """Makes and finds the stores of a service."""

    async def load(self) -> list[Store]:
        """The stores that an earlier run left behind."""

    async def create(self, identity: Identity) -> Store: ...

    async def aclose(self) -> None: ...
