"""The awaitable queue, as any server has it. It moves payloads and builds batches, and asks the owner for the rest."""

from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager
from copy import copy
from functools import partial
from typing import Any

import numpy as np

from batchfeed.batching.batch_format import BatchFormat, BatchFormats, single_batch_format
from batchfeed.batching.collate import collate, collate_one
from batchfeed.batching.splitting import pieces_of
from batchfeed.core.entries import Entries, EntryFormat
from batchfeed.engine.answers import Answer, AnswerFormat, build_answer, check_shapes_declared
from batchfeed.engine.loader import Loader
from batchfeed.engine.monitoring.meters import Meters
from batchfeed.engine.offload import off_loop
from batchfeed.engine.owner import Owner
from batchfeed.engine.reading import Reading
from batchfeed.engine.state.subscription import DealtSteps
from batchfeed.engine.steps import transform_steps
from batchfeed.errors import BatchfeedError, DataLoss, InvalidArgument, SpecMismatch
from batchfeed.protocol import ConsumerRank, Fetch, GroupLabel, Passing, ProducerOffset, Steps, Wait
from batchfeed.records.batch import Batch, Record
from batchfeed.records.groups import checksums_of
from batchfeed.records.records import Records, check_each_within
from batchfeed.records.rows import Ints
from batchfeed.schema.activity import QueueStatus, QueueSummary
from batchfeed.schema.base import check_name
from batchfeed.schema.batch import ConsumerSpec, SavedState
from batchfeed.schema.loop import LoopReport
from batchfeed.schema.rollouts import TicketInfo, TicketList, TicketRequest
from batchfeed.schema.status import ConsumerInfo, Enqueued, ProducerInfo, QueueInfo
from batchfeed.schema.subscription import DEFAULT_SUBSCRIPTION, SubscriptionSpec
from batchfeed.storage.payloads.base import Locations, PayloadsMissing
from batchfeed.transforms.checks import check_records, check_runnable
from batchfeed.transforms.run import Constants, Statistics
from batchfeed.transforms.statistics import are_equal, checked

FindOwner = Callable[[], Awaitable[Owner]]


class QueueService:
    """A `QueueBackend`, with the further calls that a server needs."""

    def __init__(self, loader: Loader, find_owner: FindOwner) -> None:
        self.identity, self.loader = loader.stored.identity, loader
        self._payloads, self._statistics, self._owner = loader.stored.payloads, loader.statistics, find_owner
        self._entry_format = EntryFormat(self.identity.spec, self._payloads.location)
        self.components = self._entry_format.components
        self.batch_formats = BatchFormats()
        self.subscription = DEFAULT_SUBSCRIPTION  # The one that reading calls go to.

    def at(self, subscription: str) -> "QueueService":
        """The same queue, read through that subscription."""
        if subscription == self.subscription:
            return self
        other = copy(self)
        other.subscription = subscription
        return other

    async def _reading(self) -> Reading:
        return await (await self._owner()).reading(self.subscription)

    async def _named_reading(self) -> Reading:
        self._check_named()
        return await self._reading()

    def _check_named(self) -> None:
        if not self.subscription and (declared := self.identity.spec.subscriptions) is not None:
            raise InvalidArgument(
                f"queue {self.identity.name!r} is read through a subscription, and this call names none; it was "
                f"created with {list(declared)}",
                subscriptions=list(declared),
            )

    @property
    def constants(self) -> Constants:
        return self._statistics.constants

    @property
    def meters(self) -> Meters | None:
        """Only the owner has them."""
        if (owner := self.loader.loaded) is None:
            return None
        return (owner.readings.get(self.subscription) or owner.slowest).meters

    # Producers

    @asynccontextmanager
    async def expect_enqueue(self, waiter: str, keep_place: bool) -> AsyncIterator[None]:
        """Count an enqueue as waiting while its body is being read, so that a close meanwhile does not refuse it."""
        with _nothing_accepted():
            owner = await self._owner()
        async with owner.expect_enqueue(waiter, keep_place):
            yield

    async def enqueue(
        self, records: Records, position: ProducerOffset | None, wait: Wait, epochs: Ints | None = None
    ) -> Enqueued:
        """A producer's enqueues are applied in the order in which they are started, so several may be under way.

        `epochs` gives each record its own, in place of the one that the records share.
        """

        with _nothing_accepted():
            owner = await self._owner()
            entries = self._entries_of(records)
            if epochs is not None:
                entries["epoch"] = epochs
            return await owner.enqueue(entries, partial(self._put, records), position, wait)

    async def enqueue_groups(self, records: Records, labels: Sequence[GroupLabel], wait: Wait) -> Enqueued:
        owner, entries, sizes = await self._owner(), self._entries_of(records), [label.size for label in labels]
        if sum(sizes) != len(records):
            raise InvalidArgument(f"the groups' sizes add up to {sum(sizes)}, and there are {len(records)} records")
        if len({label.key for label in labels}) < len(labels):
            raise InvalidArgument("two of the groups have the same key")
        checksums: Sequence[int | None] = (
            checksums_of(records, sizes) if self.identity.spec.pacing else [None] * len(labels)
        )
        return await owner.enqueue_groups(entries, partial(self._put, records), labels, checksums, wait)

    def _entries_of(self, records: Records) -> Entries:
        check_records(records)
        if limit := self._payloads.largest_record:
            check_each_within(records, *limit)
        return self._entry_format.of(records)

    async def _put(self, records: Records, start: int, stop: int) -> Locations:
        return await self._payloads.put(records.slice(start, stop))

    async def producer(self, producer: str) -> ProducerInfo:
        return await (await self._owner()).producer(producer)

    async def claim_producer(self, producer: str, writer: str) -> ProducerInfo:
        return await (await self._owner()).claim_producer(producer, writer)

    async def finish_producer(self, producer: str) -> ProducerInfo:
        return await (await self._owner()).finish_producer(producer)

    async def report_error(self, producer: str, error: str) -> None:
        await (await self._owner()).report_error(producer, error)

    # Tickets and versions

    async def reserve(self, request: TicketRequest, wait: Wait) -> TicketInfo:
        return await (await self._owner()).reserve(request, wait)

    async def reserve_many(self, requests: Sequence[TicketRequest]) -> TicketList:
        return await (await self._owner()).reserve_many(requests)

    async def renew_ticket(self, key: str, passing: Passing | None) -> None:
        await (await self._owner()).renew_ticket(key, passing)

    async def discard_ticket(self, key: str) -> bool:
        return await (await self._owner()).discard_ticket(key)

    async def tickets(self) -> TicketList:
        return await (await self._owner()).tickets()

    async def publish(self, version: int) -> None:
        await (await self._owner()).publish(version)

    # Plain dequeues and peeks

    async def dequeue_one(self, wait: Wait, batch_format: BatchFormat | None = None) -> Record:
        single = batch_format or single_batch_format(self.components, "raw", None)
        answer_format = AnswerFormat(single, lambda records: collate_one(records, single, self.constants))
        return await self.deliver(answer_format, wait)

    async def dequeue(self, batch_format: BatchFormat, wait: Wait) -> Batch:
        answer_format = AnswerFormat(batch_format, lambda records: collate(records, batch_format, None, self.constants))
        return await self.deliver(answer_format, wait)

    async def deliver(self, answer_format: AnswerFormat[Answer], wait: Wait) -> Answer:
        """Draw a batch, or one record if the format has no batch size. It is acknowledged once its answer is built."""
        batch_format, answers = answer_format.batch_format, []
        if batch_format.transforms:
            check_runnable(self.components, batch_format.training)
            await self._statistics.load()
        if batch_format.spec.batch_size is not None:
            check_shapes_declared(self.components)

        async def build(entries: Entries) -> None:
            records = await self._read(entries)
            while records is None:
                records = await self._read(await (await self._owner()).locate(entries))
            if batch_format.transforms:
                await self._statistics.load()
            records.epoch = entries["epoch"].item(0) if len(entries) else 0
            answers.append(await build_answer(answer_format, records, wait))

        await (await self._named_reading()).dequeue(batch_format.spec, build, wait)
        return answers[0]

    async def peek(self, batch_format: BatchFormat) -> Batch:
        return await self.peek_as(AnswerFormat(batch_format, lambda records: collate(records, batch_format)))

    async def peek_as(self, answer_format: AnswerFormat[Answer]) -> Answer:
        """Like `deliver`, but it never waits and the records stay in the queue."""
        self._check_named()
        spec = answer_format.batch_format.spec
        if spec.layout in ("padded", "sparse"):
            check_shapes_declared(self.components)
        records = await self._look(lambda reading: reading.peek(spec.batch_size or 0))
        return await build_answer(answer_format, records, Wait())

    async def _look(self, ask: Callable[[Reading], Awaitable[Entries]]) -> Records:
        """The records that the owner names. Others may take them meanwhile, and then it is asked again."""
        while (records := await self._read(await ask(await self._reading()))) is None:
            pass
        return records

    async def _read(self, entries: Entries) -> Records | None:
        """None if some have left or moved since the owner named them. If they are lost, it raises `DataLoss`."""
        try:
            return await self._payloads.get(entries)
        except PayloadsMissing as missing:
            await (await self._owner()).drop_lost(missing.entries, str(missing), self.subscription)
            return None

    # Consumers

    async def open_consumer(
        self, consumer: str, spec: ConsumerSpec, rank: int | None, replica: int = 0
    ) -> ConsumerInfo:
        return (await self.put_consumer(consumer, spec, rank, replica))[0]

    async def put_consumer(
        self, consumer: str, spec: ConsumerSpec, rank: int | None, replica: int = 0
    ) -> tuple[ConsumerInfo, bool]:
        """The consumer, and whether this call created it."""
        return await (await self._named_reading()).put_consumer(consumer, spec, _process(spec, rank, replica))

    async def resume(
        self, consumer: str, state: SavedState, spec: ConsumerSpec, rank: int | None, replica: int = 0
    ) -> ConsumerInfo:
        return await (await self._named_reading()).resume(consumer, state, spec, _process(spec, rank, replica))

    async def consumer(self, consumer: str) -> ConsumerInfo:
        return await (await self._named_reading()).consumer(consumer)

    async def consumer_count(self) -> int:
        return await (await self._named_reading()).consumer_count()

    async def delete_consumer(self, consumer: str) -> None:
        await (await self._named_reading()).delete_consumer(consumer)

    async def ack(self, rank: ConsumerRank, before: int | None, report: LoopReport | None = None) -> None:
        await (await self._named_reading()).ack(rank, before, report)

    async def fetch(self, rank: ConsumerRank, fetch: Fetch, wait: Wait) -> Steps:
        return (await self.fetch_with_spec(rank, fetch, wait, to_collate=False))[0]

    async def fetch_transformed(self, rank: ConsumerRank, fetch: Fetch, wait: Wait, batch_format: BatchFormat) -> Steps:
        steps, _ = await self.fetch_with_spec(rank, fetch, wait, to_collate=True)
        return await off_loop(partial(transform_steps, steps, batch_format, self.constants, None))

    async def fetch_with_spec(
        self, rank: ConsumerRank, fetch: Fetch, wait: Wait, to_collate: bool
    ) -> tuple[Steps, ConsumerSpec]:
        """If this process is `to_collate` the records, nothing is dealt unless their pipelines can run in a server."""
        while True:
            dealt = await (await self._named_reading()).fetch(rank, fetch, to_collate, wait)
            records = await (
                self._read(dealt.entries) if dealt.spans is None else self._read_pieces(dealt, dealt.spans)
            )
            if records is not None:
                if dealt.spec.layout != "raw":
                    await self._statistics.load()
                steps = Steps(
                    fetch.step,
                    dealt.counts,
                    records,
                    dealt.pressure,
                    dealt.skipped,
                    dealt.epochs,
                    dealt.updates,
                    dealt.buckets,
                )
                return steps, dealt.spec

    async def _read_pieces(self, dealt: DealtSteps, spans: Ints) -> Records | None:
        """A record is read once, however many of its pieces the steps have."""
        _, firsts, rows = np.unique(dealt.entries["id"], return_index=True, return_inverse=True)
        if (records := await self._read(dealt.entries[firsts])) is None:
            return None
        return pieces_of(records, rows, spans, self.batch_formats.of(dealt.spec, self.components))

    # Statistics

    async def statistics(self) -> Statistics | None:
        await (await self._owner()).load_statistics()
        return self.constants.statistics if await self._statistics.load() else None

    async def set_statistics(self, given: Any) -> None:
        statistics = await off_loop(lambda: checked(self.components, given))
        self.loader.raise_if_refused()
        await self._statistics.give(statistics)
        await (await self._owner()).load_statistics()
        if not await off_loop(lambda: are_equal(statistics, self.constants.statistics)):
            raise SpecMismatch(
                f"queue {self.identity.name!r} already has other statistics, and they never change",
                fields=["statistics"],
            )

    async def fit(self, wait: Wait) -> Statistics:
        """The statistics, fitted first if need be."""
        await (await self._reading()).fit(wait)
        await self._statistics.load()
        return self.constants.statistics

    async def fit_sample(self, wait: Wait) -> Records:
        return await self._look(lambda reading: reading.fit_sample(wait))

    # Subscriptions

    async def subscribe(self, spec: SubscriptionSpec) -> QueueInfo:
        return (await self.put_subscription(spec))[0]

    async def put_subscription(self, spec: SubscriptionSpec) -> tuple[QueueInfo, bool]:
        """Create the one that this is `at`, or attach to it. Gives the queue as it has it, and whether it is new."""
        created = await (await self._owner()).subscribe(check_name(self.subscription, "subscription"), spec)
        return await self.info(), created

    async def unsubscribe(self) -> None:
        await (await self._owner()).unsubscribe(check_name(self.subscription, "subscription"))

    # The whole queue

    async def info(self) -> QueueInfo:
        return await (await self._reading()).info()

    async def summary(self) -> QueueSummary:
        return await (await self._owner()).summary(self.subscription)

    async def details(self) -> QueueStatus:
        return await (await self._owner()).details(self.subscription)

    async def sample(self, count: int) -> Records:
        """Up to `count` ready records as stored, and fewer if they are large."""
        return await self._look(lambda reading: reading.sample(count))

    async def close(self, cancel_pending_enqueues: bool, error: str | None) -> None:
        await (await self._owner()).close(cancel_pending_enqueues, error)

    async def delete(self) -> None:
        try:
            await (await self._owner()).delete()
        except DataLoss:
            await self.loader.delete()  # A queue that cannot be loaded can still be deleted.
        self.loader.mark_deleted()


def _process(spec: ConsumerSpec, rank: int | None, replica: int) -> int | None:
    """The caller's number, if it says which process it is."""
    return None if rank is None and not replica else spec.process_number(rank or 0, replica)


@contextmanager
def _nothing_accepted() -> Iterator[None]:
    """An error from before the owner had the enqueue."""
    try:
        yield
    except BatchfeedError as error:
        error.details.setdefault("accepted", 0)
        raise
