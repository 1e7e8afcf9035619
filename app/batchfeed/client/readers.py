"""The public readers. `AsyncReader` has the logic, and `Reader` runs it on blocking I/O."""

from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple, Protocol, TypeVar

from batchfeed.client.queues import AsyncQueue, Queue
from batchfeed.client.retry import Deadline, LongWait, Retries
from batchfeed.client.runtime import run_blocking
from batchfeed.errors import InvalidArgument, NotFound
from batchfeed.protocol import QueueBackend, Wait
from batchfeed.schema.base import MAX_RECORDS, brief, plain_number
from batchfeed.schema.reader import ReaderInfo, ReaderState, SharedReaderSpec
from batchfeed.wire.readings import Reading

Result = TypeVar("Result")


class ReaderBackend(Protocol):
    """One incarnation of one reader, in this process or over HTTP."""

    async def info(self) -> ReaderInfo: ...

    async def read(self, queue: QueueBackend, count: int, wait: Wait) -> Reading: ...

    async def reset(self) -> None: ...

    async def save_state(self) -> ReaderState: ...

    async def restore_state(self, state: ReaderState) -> None: ...

    async def delete(self) -> None: ...


class ReaderContext(NamedTuple):
    backend: ReaderBackend
    retries: Retries
    created: ReaderInfo


class _Reader:
    def __init__(self, context: ReaderContext) -> None:
        self._context = context

    @property
    def name(self) -> str:
        return self._context.created.name

    @property
    def container(self) -> str:
        return self._context.created.container

    @property
    def spec(self) -> SharedReaderSpec:
        return self._context.created.spec

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.container}/{self.name}>"


def _backend_of(queue: object, kind: type[Queue] | type[AsyncQueue]) -> QueueBackend:
    if not isinstance(queue, kind):
        raise InvalidArgument(f"this reader takes its work from a batchfeed {kind.__name__}; got {brief(queue)}")
    return queue._context.backend


class AsyncReader(_Reader):
    """The twin of `Reader`, whose methods are awaited."""

    async def read(self, queue: AsyncQueue, *, timeout: float | None = None) -> tuple[bytes, bytes]:
        [key], [value] = await self.read_up_to(queue, 1, timeout=timeout)
        return key, value

    async def read_up_to(self, queue: AsyncQueue, n: int, *, timeout: float | None = None) -> Reading:
        return await self._read(_backend_of(queue, AsyncQueue), n, timeout)

    async def info(self) -> ReaderInfo:
        return await self._retry(self._context.backend.info)

    async def num_records_produced(self) -> int:
        return (await self.info()).num_records_produced

    async def num_work_units_completed(self) -> int:
        return (await self.info()).num_work_units_completed

    async def reset(self) -> None:
        await self._context.backend.reset()

    async def save_state(self) -> dict[str, Any]:
        return (await self._retry(self._context.backend.save_state)).model_dump()

    async def restore_state(self, state: Mapping[str, Any]) -> None:
        await self._context.backend.restore_state(ReaderState.parse(state))

    async def delete(self) -> None:
        with suppress(NotFound):
            await self._retry(self._context.backend.delete)

    async def _retry(self, call: Callable[[], Awaitable[Result]]) -> Result:
        """Not for calls that move the reader: other workers may have read on since the first try."""
        return await self._context.retries.run(call)

    async def _read(self, queue: QueueBackend, n: object, timeout: float | None) -> Reading:
        count = plain_number(n)
        if type(count) is not int or not 0 <= count <= MAX_RECORDS:
            raise InvalidArgument(f"n must be an integer from 0 to {MAX_RECORDS}; got {brief(n)}")
        return await LongWait(queue.identity.name).run(
            lambda wait: self._context.backend.read(queue, count, wait), Deadline(timeout)
        )


class Reader(_Reader):
    """A reader on a server. Each record goes to one of its callers, at most once.

    It pickles, survives a fork, and may be shared by threads.
    """

    def __init__(self, context: ReaderContext) -> None:
        super().__init__(context)
        self._calls = AsyncReader(context)

    def read(self, queue: Queue, *, timeout: float | None = None) -> tuple[bytes, bytes]:
        """The next record's key and value. Raises `OutOfRange` once `queue` is closed and its work is done."""
        [key], [value] = self.read_up_to(queue, 1, timeout=timeout)
        return key, value

    def read_up_to(self, queue: Queue, n: int, *, timeout: float | None = None) -> Reading:
        """The keys and the values of up to `n` records, all of one work item."""
        return run_blocking(self._calls._read(_backend_of(queue, Queue), n, timeout))

    def info(self) -> ReaderInfo:
        """The counters, the current work item and the offset in it."""
        return run_blocking(self._calls.info())

    def num_records_produced(self) -> int:
        return run_blocking(self._calls.num_records_produced())

    def num_work_units_completed(self) -> int:
        """The work items whose end a read has found."""
        return run_blocking(self._calls.num_work_units_completed())

    def reset(self) -> None:
        """Zero the counters, and abandon the current work item. The queue is left as it is."""
        run_blocking(self._calls.reset())

    def save_state(self) -> dict[str, Any]:
        """The counters and the place in the current work item, as plain data."""
        return run_blocking(self._calls.save_state())

    def restore_state(self, state: Mapping[str, Any]) -> None:
        """Go on from a state that this reader, or one of its kind, saved. The queue is left as it is."""
        run_blocking(self._calls.restore_state(state))

    def delete(self) -> None:
        """Drop the reader. It is no error if it is already gone."""
        run_blocking(self._calls.delete())
