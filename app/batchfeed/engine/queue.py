"""The awaitable queue. A call that never waits goes straight to the store, and one that may wait has a part for it."""

from collections.abc import Callable
from functools import partial

from batchfeed.batching.batch_format import BatchFormat, BatchFormats, single_batch_format
from batchfeed.batching.collate import collate, collate_one
from batchfeed.engine import offload
from batchfeed.engine.calls import Calls
from batchfeed.engine.dequeues import Answer, AnswerFormat, Dequeues, check_shapes_declared
from batchfeed.engine.enqueues import Enqueue, expect_enqueue
from batchfeed.engine.fetches import Fetches
from batchfeed.engine.fitter import Fitter
from batchfeed.engine.leases import LeaseTimer
from batchfeed.engine.monitoring.meters import Meters
from batchfeed.engine.monitoring.status import StatusReporter
from batchfeed.engine.stall_watch import StallWatch, StallWatches
from batchfeed.engine.statistics import StatisticsCalls
from batchfeed.engine.steps import transform_steps
from batchfeed.engine.wait_reasons import WaitReasons
from batchfeed.errors import BatchfeedError, NotFound, QueueClosed
from batchfeed.protocol import ConsumerRank, Fetch, ProducerOffset, Steps, Wait
from batchfeed.records.batch import Batch, Record
from batchfeed.records.records import Records
from batchfeed.schema.batch import ConsumerSpec, SavedState
from batchfeed.schema.queue import resolve_components
from batchfeed.schema.status import ConsumerInfo, Enqueued, ProducerInfo
from batchfeed.stores.base import Listeners, Store, Undone
from batchfeed.transforms.checks import check_runnable
from batchfeed.transforms.run import Constants

_MAX_ERROR_LENGTH = 2000


class QueueService:
    """A `QueueBackend` over one store, with the further calls that a server needs."""

    def __init__(self, store: Store, on_delete: Callable[[], object], watches: StallWatches) -> None:
        self.identity = store.identity
        self.components = resolve_components(store.identity.spec)
        self.batch_formats = BatchFormats()
        self._store, self._on_delete = store, on_delete
        self._has_pipelines = any(component.pipeline for component in self.components)

        self._calls = calls = Calls(store)
        self.meters = meters = Meters(self.components, calls.draws.waits, calls.enqueues.waits)
        self.leases = LeaseTimer(store, calls.waiting_consumers)
        self._fitter = fitter = Fitter(store, self.components, calls.retry_draws)
        self._stalls = stalls = StallWatch(calls, fitter, watches)
        self._reasons = reasons = WaitReasons(calls, stalls)
        self._dequeues = Dequeues(calls, fitter, stalls, reasons, meters)
        self._fetches = Fetches(calls, fitter, stalls, reasons, meters)
        statistics = StatisticsCalls(calls, fitter, stalls, reasons)
        status = StatusReporter(calls, stalls, reasons, meters)
        store.listeners = Listeners(self._changed, calls.wake_fetches, self._undone, self.mark_deleted)

        # These calls are answered by one part alone.
        self.expect_enqueue = partial(expect_enqueue, calls)
        self.ack = self._fetches.ack
        self.statistics, self.set_statistics = statistics.get, statistics.set
        self.fit, self.fit_sample = statistics.fit, statistics.fit_sample
        self.info, self.summary, self.details, self.sample = status.info, status.summary, status.details, status.sample

    @property
    def constants(self) -> Constants:
        return self._fitter.constants

    # Producers

    async def enqueue(self, records: Records, position: ProducerOffset | None, wait: Wait) -> Enqueued:
        return await Enqueue(self._calls, self._reasons, self.meters, position, wait).run(records)

    async def producer(self, producer: str) -> ProducerInfo:
        async with self._calls.call():
            return await self._store.producer(producer)

    async def claim_producer(self, producer: str, writer: str) -> ProducerInfo:
        async with self._calls.call():
            await self._store.claim(producer, writer)
            return await self._store.producer(producer)

    async def finish_producer(self, producer: str) -> ProducerInfo:
        async with self._calls.call():
            await self._store.finish(producer)
            for place in self._calls.enqueues.places:
                if place.call.producer == producer:
                    place.dismiss(QueueClosed(f"producer {producer!r} finished while this enqueue was waiting"))
            return await self._store.producer(producer)

    async def report_error(self, producer: str, error: str) -> None:
        async with self._calls.call():
            await self._store.report(producer, error[:_MAX_ERROR_LENGTH])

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
        if not answer_format.batch_format.transforms:
            return await self._dequeues.deliver(answer_format, wait)
        check_runnable(self.components, answer_format.batch_format.training)
        await self._fitter.load()
        return await self._fitter.with_grace(partial(self._dequeues.deliver, answer_format), wait)

    async def peek(self, batch_format: BatchFormat) -> Batch:
        return await self.peek_as(AnswerFormat(batch_format, lambda records: collate(records, batch_format)))

    async def peek_as(self, answer_format: AnswerFormat[Answer]) -> Answer:
        """Like `deliver`, but it never waits and the records stay in the queue."""
        batch_format = answer_format.batch_format
        if batch_format.spec.layout in ("padded", "sparse"):
            check_shapes_declared(self.components)
        async with self._calls.call():
            records = await self._store.peek(batch_format.spec.batch_size or 0)
        heavy = offload.is_heavy(records, batch_format, answer_format.as_json)
        return await offload.run(partial(answer_format.build, records), heavy)

    # Consumers

    async def open_consumer(self, consumer: str, spec: ConsumerSpec, rank: int | None) -> ConsumerInfo:
        return (await self.put_consumer(consumer, spec, rank))[0]

    async def put_consumer(self, consumer: str, spec: ConsumerSpec, rank: int | None) -> tuple[ConsumerInfo, bool]:
        """The consumer, and whether this call created it."""
        async with self._calls.call():
            await self._check_consumer_can_work(spec)
            created = await self._store.open(consumer, spec, rank)
            info = await self._store.consumer(consumer)
        await self.leases.check()
        return info, created

    async def resume(self, consumer: str, state: SavedState, spec: ConsumerSpec, rank: int | None) -> ConsumerInfo:
        async with self._calls.call():
            await self._check_consumer_can_work(spec)
            await self._store.resume(consumer, state, spec, rank)
            self._calls.wake_fetches(consumer)
            info = await self._store.consumer(consumer)
        await self.leases.check()
        return info

    async def _check_consumer_can_work(self, spec: ConsumerSpec) -> None:
        if (spec.layout, spec.batch_size) != ("raw", 1):
            check_shapes_declared(self.components)
        BatchFormat(spec, self.components)  # This raises if the spec does not suit the components.
        await self._store.check_can_fill(spec.least_draw, self._calls.enqueues_waiting)

    async def consumer(self, consumer: str) -> ConsumerInfo:
        async with self._calls.call():
            return await self._store.consumer(consumer)

    async def consumer_count(self) -> int:
        async with self._calls.call():
            return await self._store.consumer_count()

    async def delete_consumer(self, consumer: str) -> None:
        async with self._calls.call():
            await self._store.leave(consumer)
            self._calls.wake_fetches(consumer)

    async def fetch(self, rank: ConsumerRank, fetch: Fetch, wait: Wait) -> Steps:
        return (await self.fetch_with_spec(rank, fetch, wait, to_collate=False))[0]

    async def fetch_transformed(self, rank: ConsumerRank, fetch: Fetch, wait: Wait, batch_format: BatchFormat) -> Steps:
        steps, _ = await self.fetch_with_spec(rank, fetch, wait, to_collate=True)
        return await offload.off_loop(partial(transform_steps, steps, batch_format, self.constants, None))

    async def fetch_with_spec(
        self, rank: ConsumerRank, fetch: Fetch, wait: Wait, to_collate: bool
    ) -> tuple[Steps, ConsumerSpec]:
        """If this process is `to_collate` the records, nothing is dealt unless it can run their pipelines."""
        if not self._has_pipelines:
            return await self._fetches.fetch(rank, fetch, False, wait)
        return await self._fitter.with_grace(partial(self._fetches.fetch, rank, fetch, to_collate), wait)

    # The end of the queue

    async def close(self, cancel_pending_enqueues: bool, error: str | None) -> None:
        calls = self._calls
        async with calls.call():
            await self._store.close(error[:_MAX_ERROR_LENGTH] if error else None, cancel_pending_enqueues)
            if cancel_pending_enqueues:
                calls.room.dismiss_all(calls.enqueues, lambda: QueueClosed("a close cancelled this waiting enqueue"))
        await calls.room.settled()

    async def delete(self) -> None:
        async with self._calls.call():
            self.mark_deleted()
            await self._store.destroy()

    def mark_deleted(self) -> None:
        error = partial(NotFound, f"queue {self.identity.name!r} was deleted")
        self._dequeues.lose_holds(error)
        self.refuse_all(error)
        self._on_delete()

    def refuse_all(self, error: Callable[[], BatchfeedError]) -> None:
        """Wake every waiter with an error, and give the same to every later call."""
        self._calls.refusal = error
        self._fitter.stop()
        self.leases.stop()
        self._stalls.stop()
        self._calls.dismiss_all(error)

    # What the store reports

    def _changed(self) -> None:
        self._stalls.queue_changed()
        self._calls.room.changed()

    def _undone(self, cause: str) -> None:
        error = partial(Undone, cause)
        self._dequeues.lose_holds(error)
        self._calls.dismiss_all(error)
