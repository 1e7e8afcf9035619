"""The store: one queue's state, behind atomic operations that never wait for another caller.

Waiting, explaining and finishing sit above it, in the service, and are the same for every store.
"""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol

from batchfeed.errors import Unavailable
from batchfeed.protocol import ConsumerRank, Fetch, Identity, ProducerOffset, Steps
from batchfeed.records.records import Records
from batchfeed.schema.batch import ConsumerSpec, SavedState
from batchfeed.schema.status import ConsumerInfo, Counters, ProducerInfo
from batchfeed.stores.budget import Share
from batchfeed.stores.catalog import Catalog
from batchfeed.stores.clock import Clock


class Undone(Unavailable):
    """The latest changes could not be made safe, and the store has gone back to before them."""


class Appended(NamedTuple):
    accepted: int
    skipped: int
    next_offset: int | None  # The producer's, afterwards.


class DealConditions(NamedTuple):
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
    scope: Literal["queue", "server", "store"]  # Whose bytes it counts.
    elsewhere: str = ""  # What other queues take of it, in words. The service adds this.


class LastEnqueue(NamedTuple):
    seconds_ago: float
    producer: str | None


@dataclass(frozen=True, slots=True)
class Status:
    ready: int
    held: int
    nbytes: int
    closed: bool
    sealed: bool  # Closed, with no enqueue still waiting.
    error: str | None
    counters: Counters
    consumers: list[ConsumerInfo]
    finished_producers: int
    reports: Mapping[str, str]
    # For each consumer, the step that each rank last asked for, if it has asked since the server started.
    asked: Mapping[str, Mapping[int, int]]
    full: Full | None
    last_enqueue: LastEnqueue | None


@dataclass(slots=True)
class Listeners:
    """What a store tells its service."""

    # A waiter might now get on. A hint: it promises nothing.
    changed: Callable[[], None] = lambda: None
    # Another server has dealt to this consumer, regrouped it or removed it.
    consumer_moved: Callable[[str], None] = lambda consumer: None
    # Changes were undone, and a waiter may have made one before it parked.
    undone: Callable[[str], None] = lambda cause: None
    # Another server has deleted the queue.
    deleted: Callable[[], None] = lambda: None


class Store(Protocol):
    """`enqueues_waiting` tells a closed queue that enqueues from before the close have yet to go in.

    A store that several servers share knows that better itself, from `arrive` and `depart`.
    """

    identity: Identity
    listeners: Listeners
    clock: Clock  # For the deadlines of this queue's callers.
    share: Share | None  # Of the server's memory, if the records are kept there.

    async def status(self, enqueues_waiting: bool) -> Status: ...

    async def is_closed(self) -> bool: ...

    async def status_if_stuck(self, enqueues_waiting: bool) -> Status | None:
        """The status, if a byte limit is reached and nothing has changed since the draw or deal just before."""

    async def sync(self) -> None:
        """Return once all that was done so far is as safe as this store can make it."""

    async def check_sizes(self, records: Records) -> None:
        """Refuse records among which is one that could never fit."""

    async def arrive(self, waiter: str, has_place: bool) -> bool:
        """Count an enqueue as waiting until it departs. False if it comes too late, after a close."""

    async def depart(self, waiter: str, keep_seconds: float) -> None: ...

    async def append(self, records: Records, position: ProducerOffset | None, waiter: str | None) -> Appended:
        """Skip the records that `origin` has sent before, and add as many of the rest as there is room for.

        `waiter` is given if it arrived in time.
        """

    async def check_can_fill(self, count: int, enqueues_waiting: bool) -> None: ...

    async def draw(self, count: int, or_fewer: bool, enqueues_waiting: bool) -> Hold | None: ...

    async def settle(self, hold: Hold, delivered: bool) -> None: ...

    async def peek(self, count: int) -> Records: ...

    async def earliest(self, count: int) -> Records:
        """Up to `count` ready records, those with the lowest ids, in that order."""

    async def note(self, key: str) -> bytes | None: ...

    async def set_note(self, key: str, value: bytes) -> bytes:
        """Keep bytes with the queue, as safely as its records. The first value stays, and is the one returned."""

    async def close(self, error: str | None, cancel_pending_enqueues: bool) -> None: ...

    async def destroy(self) -> None: ...

    async def producer(self, producer: str) -> ProducerInfo: ...

    async def named_producers(self) -> list[ProducerInfo]: ...

    async def claim(self, producer: str, writer: str) -> None: ...

    async def finish(self, producer: str) -> None: ...

    async def report(self, producer: str, error: str) -> None: ...

    async def consumer_count(self) -> int: ...

    async def consumer(self, consumer: str) -> ConsumerInfo: ...

    async def open(self, consumer: str, spec: ConsumerSpec, rank: int | None) -> bool:
        """Create a consumer (True) or attach to it. A rank that attaches starts at the first unacknowledged step."""

    async def ack(self, rank: ConsumerRank, before: int | None) -> None: ...

    async def begin_fetch(self, rank: ConsumerRank, fetch: Fetch) -> ConsumerSpec:
        """Check a fetch, and only then apply the acknowledgement that rides on it."""

    async def deal(self, rank: ConsumerRank, fetch: Fetch, now: DealConditions) -> bool:
        """Deal the fetch's step or the end, if it can be, and later steps up to a fair share."""

    async def read(self, rank: ConsumerRank, fetch: Fetch) -> Steps | None:
        """The steps of a fetch that have been dealt. Raises the end if that is what was dealt."""

    async def resume(self, consumer: str, state: SavedState, spec: ConsumerSpec, rank: int | None) -> None: ...

    async def leave(self, consumer: str) -> None: ...

    async def expire_leases(self, waiting: Collection[str]) -> float | None:
        """Remove overdue consumers, except those `waiting` in a fetch. Gives the seconds until the next is due."""


class Stores(Protocol):
    """Makes and finds the stores of a service."""

    @property
    def catalog(self) -> Catalog: ...

    async def start(self) -> None:
        """Take up what an earlier run left behind."""

    async def check_ready(self) -> None:
        """Raise `Unavailable` unless queues can be served."""

    async def places(self) -> list[tuple[str, str]]:
        """The container and name of every queue, in order."""

    async def find(self, container: str, name: str) -> Store | None: ...

    async def create(self, identity: Identity) -> Store:
        """The new store, or the one that another server has just made under that name."""

    async def aclose(self) -> None: ...
