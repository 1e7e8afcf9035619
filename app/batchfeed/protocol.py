"""The backend: the calls that the engine offers and HTTP carries. The client is written against this alone."""

import os
import re
import secrets
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import accumulate, count
from typing import Any, NamedTuple, Protocol, Self

import numpy as np
import orjson

from batchfeed.batching.batch_format import BatchFormat
from batchfeed.records.batch import Batch, Record
from batchfeed.records.groups import Group, UpdateStep
from batchfeed.records.records import Records
from batchfeed.records.rows import Bytes
from batchfeed.schema.batch import ConsumerSpec, SavedState
from batchfeed.schema.component import Components
from batchfeed.schema.loop import LoopReport
from batchfeed.schema.queue import QueueSpec
from batchfeed.schema.rollouts import TicketInfo, TicketList, TicketRequest
from batchfeed.schema.status import ConsumerInfo, Enqueued, ProducerInfo, QueueInfo
from batchfeed.schema.subscription import SubscriptionSpec
from batchfeed.transforms.run import Statistics
from batchfeed.wire import binary_records, safetensors

DEFAULT_PORT = 8750
MAX_TIMEOUT = 300.0
# Producers and consumers that no user named. The queue may forget such a producer once it has long been idle.
AUTOMATIC_PREFIX = "auto."
# Producers that `batchfeed load` names itself. They are never finished, so that a later load can reuse the name.
LOAD_PREFIX = "load."
# The producer of a mix. What it reports is not an error, but the name of the input that it waits for.
MIX_PRODUCER = re.compile(r"mix\..+\.[0-9a-f]{16}$")

_COUNTS = ":counts"
_UPDATES = ":updates"
_key_numbers = count()
_KEY_STEM = re.compile(r"[0-9a-f]{16}(?=\.\d+$)")


def fresh_id(prefix: str = "") -> str:
    return prefix + secrets.token_hex(8)


def waiter_key() -> str:
    """A number after a stem that is the same throughout a process. It is unique, but no secret.

    Asking the system for random bytes each time would release the GIL to the trainer in the middle of a request.
    """
    return f"{_key_stem(os.getpid())}.{next(_key_numbers)}"


def process_of(waiter: str | None) -> str | None:
    """Which process a call comes from, if its key is one from `waiter_key`."""
    return stem[0] if waiter and (stem := _KEY_STEM.match(waiter)) else None


@cache
def _key_stem(process: int) -> str:
    return fresh_id()


@dataclass(frozen=True, slots=True)
class Identity:
    """Which queue this is."""

    container: str
    name: str
    incarnation: str
    spec: QueueSpec

    @property
    def draw_key(self) -> str:
        """The seed of augmentation's random choices. A generated name is left out, so that a seeded run repeats."""
        return f"{self.spec.seed}:{self.spec.seed2}:{'' if self.name.startswith(AUTOMATIC_PREFIX) else self.name}"


@dataclass(frozen=True, slots=True)
class Wait:
    """How a call may wait.

    A long wait is made of several calls that share a `waiter` key. One that times out with `keep_place` set leaves
    its place in line to the next, as does an enqueue that succeeds with `more` set.
    `abandoned` returns when the caller has gone away.
    """

    timeout: float | None = None
    waiter: str | None = None
    keep_place: bool = False
    more: bool = False
    abandoned: Callable[[], Awaitable[None]] | None = None


class ProducerOffset(NamedTuple):
    """Whose records these are, and how many of that producer's come before them."""

    producer: str
    offset: int
    writer: str | None = None  # The key with which the sender claimed the producer, if it did.


class GroupLabel(NamedTuple):
    """Says that the next `size` records are a group."""

    key: str
    size: int
    version: int | None = None  # By default its ticket's, or 0.


class Passing(NamedTuple):
    """A ticket's group goes through queue `via`, whose reader is to settle the ticket."""

    via: str
    keep_lease: bool  # The group is not there yet.
    version: int | None  # That which made the group, if it is not the ticket's.


class ConsumerRank(NamedTuple):
    """One process of one generation of a consumer.

    The owner first replaces `rank` by the process's number, and from there on treats each replica as a rank.
    """

    consumer: str
    generation: int
    rank: int = 0
    replica: int = 0


class Fetch(NamedTuple):
    """A request for `step` and any later steps that are ready. `prefetch` says that the trainer is not yet waiting."""

    step: int
    max_steps: int = 1
    ack_before: int | None = None
    prefetch: bool = False
    report: LoopReport | None = None


@dataclass(frozen=True, slots=True)
class Steps:
    """One rank's records of consecutive steps.

    `pressure` is the part of the byte limit that the consumer holds, and `skipped` how many records it has left out.
    """

    first: int
    counts: Sequence[int]
    records: Records
    pressure: float
    skipped: int
    epochs: Sequence[int] = ()  # Of each step. None are given if all are 0.
    updates: Sequence[UpdateStep] = ()  # Of each step, if the consumer takes groups.
    buckets: Sequence[int] = ()  # Of each step, if the consumer has buckets.

    def __iter__(self) -> Iterator[tuple[int, Records]]:
        return ((step, self.records_of(step, start)) for step, start in self.starts())

    def starts(self) -> Iterator[tuple[int, int]]:
        """Each step, and where its records start."""
        return enumerate(accumulate(self.counts[:-1], initial=0), self.first)

    def records_of(self, step: int, start: int) -> Records:
        records = self.records.slice(start, start + self.counts[step - self.first])
        return replace(records, epoch=self.epoch_of(step)) if self.epochs else records

    def epoch_of(self, step: int) -> int:
        return self.epochs[step - self.first] if self.epochs else 0

    def format_of(self, step: int, batch_format: BatchFormat) -> BatchFormat:
        return batch_format.in_bucket(self.buckets[step - self.first]) if batch_format.buckets else batch_format

    def label(self, batch: Batch, step: int) -> None:
        """Add what there is to say of the step's update and groups."""
        if self.updates:
            self.updates[step - self.first].label(batch)

    @property
    def nbytes(self) -> int:
        return self.records.nbytes

    def write(self, layout: str = "raw") -> list[memoryview]:
        tensors = binary_records.to_tensors(self.records) | {_COUNTS: np.array(self.counts, np.int64)}
        metadata = {"layout": layout, "step": self.first, "pressure": self.pressure, "skipped": self.skipped}
        if self.epochs:
            metadata["epochs"] = ",".join(map(str, self.epochs))
        if self.buckets:
            metadata["buckets"] = ",".join(map(str, self.buckets))
        if self.updates:
            tensors[_UPDATES] = np.frombuffer(orjson.dumps(self.updates, default=tuple), np.uint8)
        return safetensors.write(tensors, {key: str(value) for key, value in metadata.items()})

    @classmethod
    def read(cls, components: Components, file: Bytes, batch_format: BatchFormat | None = None) -> Self:
        tensors, metadata = safetensors.read(file)
        counts = tensors.pop(_COUNTS).tolist()
        listed = orjson.loads(tensors.pop(_UPDATES).data) if _UPDATES in tensors else ()
        updates = [UpdateStep._make([*fields, list(map(Group._make, groups))]) for *fields, groups in listed]
        if batch_format is not None and metadata["layout"] == "transformed":
            components = list(batch_format.components.values())
        records = binary_records.from_tensors(components, tensors)
        epochs = list(map(int, metadata["epochs"].split(","))) if "epochs" in metadata else ()
        buckets = list(map(int, metadata["buckets"].split(","))) if "buckets" in metadata else ()
        pressure, skipped = float(metadata["pressure"]), int(metadata["skipped"])
        return cls(int(metadata["step"]), counts, records, pressure, skipped, epochs, updates, buckets)


class QueueBackend(Protocol):
    """One incarnation of one queue. Every call but the two dequeues is safe to repeat."""

    @property
    def identity(self) -> Identity: ...

    @property
    def components(self) -> Components: ...

    @property
    def subscription(self) -> str:
        """The one that reading calls go to."""

    def at(self, subscription: str) -> "QueueBackend":
        """The same queue, read through that subscription."""

    async def subscribe(self, spec: SubscriptionSpec) -> QueueInfo:
        """Create the subscription that this is `at`, or attach to it."""

    async def unsubscribe(self) -> None: ...

    async def info(self) -> QueueInfo: ...

    async def enqueue(self, records: Records, position: ProducerOffset | None, wait: Wait) -> Enqueued: ...

    async def enqueue_groups(self, records: Records, labels: Sequence[GroupLabel], wait: Wait) -> Enqueued:
        """All go in, or none. They are skipped only if the queue has had every key."""

    async def reserve(self, request: TicketRequest, wait: Wait) -> TicketInfo: ...

    async def renew_ticket(self, key: str, passing: Passing | None) -> None: ...

    async def discard_ticket(self, key: str) -> bool:
        """False if it had ended already."""

    async def tickets(self) -> TicketList: ...

    async def publish(self, version: int) -> None: ...

    async def dequeue_one(self, wait: Wait, batch_format: BatchFormat | None = None) -> Record:
        """Without a batch format, the record is returned as stored."""

    async def dequeue(self, batch_format: BatchFormat, wait: Wait) -> Batch: ...

    async def peek(self, batch_format: BatchFormat) -> Batch: ...

    async def statistics(self) -> Statistics | None: ...

    async def set_statistics(self, given: Any) -> None: ...

    async def fit(self, wait: Wait) -> Statistics: ...

    async def fit_sample(self, wait: Wait) -> Records:
        """The records to fit on; no records if the queue has statistics already."""

    async def close(self, cancel_pending_enqueues: bool, error: str | None) -> None: ...

    async def delete(self) -> None: ...

    async def claim_producer(self, producer: str, writer: str) -> ProducerInfo:
        """Make `writer` the producer's writer. Requests of earlier writers are refused, even those on their way."""

    async def finish_producer(self, producer: str) -> ProducerInfo: ...

    async def report_error(self, producer: str, error: str) -> None:
        """Show a producer's error in the trainers' waits, and leave the queue open."""

    async def open_consumer(
        self, consumer: str, spec: ConsumerSpec, rank: int | None, replica: int = 0
    ) -> ConsumerInfo: ...

    async def consumer(self, consumer: str) -> ConsumerInfo: ...

    async def fetch(self, rank: ConsumerRank, fetch: Fetch, wait: Wait) -> Steps: ...

    async def fetch_transformed(self, rank: ConsumerRank, fetch: Fetch, wait: Wait, batch_format: BatchFormat) -> Steps:
        """Like `fetch`, with the pipelines run on the records, unless the first step is too large for that."""

    async def ack(self, rank: ConsumerRank, before: int | None, report: LoopReport | None = None) -> None:
        """Acknowledge the steps before `before`, and in any case renew the lease."""

    async def resume(
        self, consumer: str, state: SavedState, spec: ConsumerSpec, rank: int | None, replica: int = 0
    ) -> ConsumerInfo: ...

    async def delete_consumer(self, consumer: str) -> None: ...
