"""What queues and subscriptions share: the calls that read. `Readable` runs those of `AsyncReadable`, blocking."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any, Generic, Literal, TypeVar, Unpack

from batchfeed.batching.batch_format import dequeue_batch_format, peek_batch_format, single_batch_format
from batchfeed.client.consuming.batch_builder import BatchBuilder, fitted
from batchfeed.client.consuming.leased_dequeue import leased_dequeue
from batchfeed.client.consuming.session import Session, StreamOptions
from batchfeed.client.consuming.streams import AsyncBatchStream, BatchStream
from batchfeed.client.context import QueueContext
from batchfeed.client.retry import Deadline, LongWait
from batchfeed.client.runtime import run_blocking
from batchfeed.protocol import Wait
from batchfeed.records.batch import Batch, Record
from batchfeed.records.records import Records
from batchfeed.schema.base import check_name
from batchfeed.schema.batch import DEFAULT_WINDOW, Last, Layout, ShapeOptions, TransformOn
from batchfeed.schema.component import Component
from batchfeed.schema.status import QueueInfo
from batchfeed.transforms.inputs import Inputs
from batchfeed.transforms.run import Statistics
from batchfeed.transforms.statistics import Fitted

Result = TypeVar("Result")
Stream = TypeVar("Stream", BatchStream, AsyncBatchStream)


def _copied(statistics: Statistics) -> Fitted:
    return {component: {name: value.copy() for name, value in own.items()} for component, own in statistics.items()}


class BaseReadable(Generic[Stream]):
    """What is the same for both, because it does no I/O."""

    _stream_type: type[Stream]

    def __init__(self, context: QueueContext) -> None:
        self._context = context

    @property
    def container(self) -> str:
        return self._context.backend.identity.container

    @property
    def components(self) -> tuple[Component, ...]:
        return self._context.backend.identity.spec.components

    @property
    def inputs(self) -> Inputs:
        """The components, in order and by name, each with its `data_preprocessing` and `data_augmentation`."""
        return Inputs(self.components)

    def batches(
        self,
        batch_size: int | None = None,
        *,
        groups: int | None = None,
        group_by: str | None = None,
        max_tokens: int | dict[str, int] | None = None,
        pack_to: int | dict[str, int] | None = None,
        buckets: Sequence[int] | None = None,
        max_records: int | None = None,
        window: int = DEFAULT_WINDOW,
        last: Last | None = None,
        prefetch: int | None = None,
        timeout: float | None = None,
        lease: float | None = None,
        consumer: str | None = None,
        rank: int = 0,
        world_size: int = 1,
        replica: int = 0,
        replicas: int = 1,
        ack: Literal["auto", "manual"] = "auto",
        keep_checkpoints: int | None = None,
        transform_on: TransformOn | None = None,
        **shape: Unpack[ShapeOptions],
    ) -> Stream:
        """Batches until the queue is closed and drained. No record is lost if this process dies.

        `group_by` batches records of like length, `max_tokens` bounds rows x padded length, and `pack_to` fills rows
        with several records; each plans up to `window` records together. For a compiler, `buckets` pads to a few
        lengths with fixed rows, and `max_records` fixes the number of records in a packed batch.

        A queue of groups is read in updates of `groups` whole groups, shared among the ranks by length. Each rank gets
        its share as one batch or, with a `batch_size` or `max_tokens`, in equally many.

        `prefetch` is the most batches to fetch ahead, by default what the loop uses in 0.1 s. `timeout` bounds the
        wait for each batch. Without a `consumer` name, records return to the queue `lease` seconds (30) after this
        process dies. With one, they are kept for the job's next start; ranks and `ack="manual"` need a name.
        With `replicas`, that many processes take each rank's batches, and each says which `replica` it is.
        `keep_checkpoints` is how many commits back a state may be loaded: by default 1, or all on a queue with `keep`.

        Where the queue has augmentation, say `training=True` or `False`. Steps run here unless `transform_on="server"`.
        """
        consumer = self._consumer_for(consumer, is_alone=world_size == replicas == 1)
        options = StreamOptions(
            consumer=consumer,
            rank=rank,
            replica=replica,
            ack=ack,
            prefetch=prefetch,
            transform_on=transform_on,
            keep_checkpoints=keep_checkpoints,
        )
        spec = {"batch_size": batch_size, "group_by": group_by, "max_tokens": max_tokens, "pack_to": pack_to, **shape}
        spec |= {"buckets": buckets, "max_records": max_records, "replicas": replicas}
        spec |= {"groups": groups, "window": window, "last": last, "world_size": world_size, "lease": lease}
        return self._stream_type(Session(self._context, options, spec, timeout))

    def _consumer_for(self, consumer: str | None, is_alone: bool) -> str | None:
        return consumer


class AsyncReadable(BaseReadable[AsyncBatchStream]):
    _stream_type = AsyncBatchStream

    async def dequeue(
        self,
        *,
        timeout: float | None = None,
        training: bool | None = None,
        layout: Literal["raw"] | None = None,
        transform_on: TransformOn | None = None,
    ) -> Record:
        batch_format = single_batch_format(self._context.components, layout, training)
        if (builder := BatchBuilder(self._context, batch_format, transform_on, "server")).transforms_here:
            return await self._transform_here(builder, builder.record, timeout)
        return await self._wait_for(lambda wait: self._context.backend.dequeue_one(wait, batch_format), timeout)

    async def dequeue_many(
        self,
        n: int,
        *,
        timeout: float | None = None,
        transform_on: TransformOn | None = None,
        **shape: Unpack[ShapeOptions],
    ) -> Batch:
        return await self._dequeue(n, False, shape, transform_on, timeout)

    async def dequeue_up_to(
        self,
        n: int,
        *,
        timeout: float | None = None,
        transform_on: TransformOn | None = None,
        **shape: Unpack[ShapeOptions],
    ) -> Batch:
        return await self._dequeue(n, True, shape, transform_on, timeout)

    async def _dequeue(
        self, n: int, up_to: bool, shape: ShapeOptions, side: TransformOn | None, timeout: float | None
    ) -> Batch:
        batch_format = dequeue_batch_format(self._context.components, n, up_to, shape)
        if (builder := BatchBuilder(self._context, batch_format, side, "server")).transforms_here:
            return await self._transform_here(builder, builder.batch, timeout)
        return await self._wait_for(lambda wait: self._context.backend.dequeue(batch_format, wait), timeout)

    async def _transform_here(
        self, builder: BatchBuilder, build: Callable[[Records], Result], timeout: float | None
    ) -> Result:
        deadline = Deadline(timeout)
        if builder.format.spec.batch_size != 0:
            await self._wait_for(lambda wait: self._retry(lambda: builder.prepare(wait)), deadline.timeout)
        return await leased_dequeue(self._context, builder.format.spec, build, deadline)

    async def statistics(self) -> Fitted | None:
        statistics = await self._retry(self._context.backend.statistics)
        return None if statistics is None else _copied(statistics)

    async def set_statistics(self, statistics: Mapping[str, Mapping[str, Any]]) -> None:
        await self._retry(lambda: self._context.backend.set_statistics(statistics))

    async def fit(self, *, timeout: float | None = None) -> Fitted:
        return _copied(await self._wait_for(lambda wait: self._retry(lambda: fitted(self._context, wait)), timeout))

    async def peek(self, n: int = 10, *, layout: Layout | None = None) -> Batch:
        batch_format = peek_batch_format(self._context.components, n, layout)
        return await self._retry(lambda: self._context.backend.peek(batch_format))

    async def info(self) -> QueueInfo:
        return await self._retry(self._context.backend.info)

    async def size(self) -> int:
        return (await self.info()).size

    async def is_closed(self) -> bool:
        return (await self.info()).closed

    async def delete_consumer(self, consumer: str) -> None:
        check_name(consumer, "consumer")
        await self._retry(lambda: self._context.backend.delete_consumer(consumer))

    async def _retry(self, call: Callable[[], Awaitable[Result]]) -> Result:
        await self._context.cleanups.finish()
        return await self._context.retries.run(call)

    async def _wait_for(self, call: Callable[[Wait], Awaitable[Result]], timeout: float | None) -> Result:
        """A plain dequeue is never resent after a failure: its records may already have left."""
        deadline = Deadline(timeout)
        await self._context.cleanups.finish()
        return await LongWait(self._context.name).run(call, deadline)


class Readable(BaseReadable[BatchStream]):
    _stream_type = BatchStream

    def __init__(self, context: QueueContext) -> None:
        super().__init__(context)
        self._calls = AsyncReadable(context)

    def dequeue(
        self,
        *,
        timeout: float | None = None,
        training: bool | None = None,
        layout: Literal["raw"] | None = None,
        transform_on: TransformOn | None = None,
    ) -> Record:
        """Remove one record, unpadded. Like the other dequeues it is at most once; `batches` loses nothing."""
        return run_blocking(
            self._calls.dequeue(timeout=timeout, training=training, layout=layout, transform_on=transform_on)
        )

    def dequeue_many(
        self,
        n: int,
        *,
        timeout: float | None = None,
        transform_on: TransformOn | None = None,
        **shape: Unpack[ShapeOptions],
    ) -> Batch:
        """Remove exactly `n` records. Raises `OutOfRange` if the queue is closed and has fewer."""
        return run_blocking(self._calls.dequeue_many(n, timeout=timeout, transform_on=transform_on, **shape))

    def dequeue_up_to(
        self,
        n: int,
        *,
        timeout: float | None = None,
        transform_on: TransformOn | None = None,
        **shape: Unpack[ShapeOptions],
    ) -> Batch:
        """Like `dequeue_many`, but takes what is left of a closed queue."""
        return run_blocking(self._calls.dequeue_up_to(n, timeout=timeout, transform_on=transform_on, **shape))

    def peek(self, n: int = 10, *, layout: Layout | None = None) -> Batch:
        """Show up to `n` ready records as they are stored, and change nothing."""
        return run_blocking(self._calls.peek(n, layout=layout))

    def statistics(self) -> Fitted | None:
        """The fitted statistics, by component and name, or None while there are none. Nothing is fitted."""
        return run_blocking(self._calls.statistics())

    def set_statistics(self, statistics: Mapping[str, Mapping[str, Any]]) -> None:
        """Give the queue statistics, such as another queue's, in place of fitting. They never change afterwards."""
        run_blocking(self._calls.set_statistics(statistics))

    def fit(self, *, timeout: float | None = None) -> Fitted:
        """The statistics. If there are none yet, wait for `fit_records` records and fit them; no record is taken."""
        return run_blocking(self._calls.fit(timeout=timeout))

    def info(self) -> QueueInfo:
        """Sizes, counters, producers, consumers, and who waits and why."""
        return run_blocking(self._calls.info())

    def size(self) -> int:
        """The number of ready records."""
        return run_blocking(self._calls.size())

    def is_closed(self) -> bool:
        return run_blocking(self._calls.is_closed())

    def delete_consumer(self, consumer: str) -> None:
        """Drop a named consumer, and return the records that it holds to the queue."""
        run_blocking(self._calls.delete_consumer(consumer))
