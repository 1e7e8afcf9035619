"""The public writers."""

import weakref
from collections.abc import Iterable, Mapping
from types import TracebackType
from typing import Any, Self

from batchfeed.client.producing.writer_session import WriterSession
from batchfeed.client.runtime import clean_up, run_blocking


class _Writer:
    def __init__(self, session: WriterSession) -> None:
        self._session = session

    @property
    def offset(self) -> int:
        """The number of the next record. A named producer starts where the queue says that it stopped."""
        return self._session.offset

    @property
    def pending(self) -> int:
        """How many records have been put and are not yet confirmed."""
        return self._session.pending


class Writer(_Writer):
    """Buffers records and sends them in the background. Threads may share one.

    Leaving a `with` block flushes. If the queue counts its producers, a named writer that leaves it without an
    exception also finishes. An exception is shown to waiting trainers, and leaves the queue open.
    """

    def __init__(self, session: WriterSession) -> None:
        super().__init__(session)
        run_blocking(session.open())
        weakref.finalize(self, clean_up, session.drop).atexit = False

    def put(self, record: Any, *, timeout: float | None = None) -> None:
        """Check and copy a record. Waits while the buffer is full. If this raises, the record was not taken."""
        run_blocking(self._session.put(record, timeout))

    def put_many(self, records: Mapping[str, Any] | Iterable[Any], *, timeout: float | None = None) -> int:
        """Like `put`, for columns or records as `enqueue_many` takes them, and far quicker. Gives their number."""
        return run_blocking(self._session.put_many(records, timeout))

    def flush(self, *, timeout: float | None = None) -> None:
        """Wait until the queue has every record put so far."""
        run_blocking(self._session.flush(timeout))

    def close(self, *, timeout: float | None = None) -> None:
        """Flush and stop. The queue stays open, and a named producer may come back."""
        run_blocking(self._session.close(timeout))

    def finish(self, *, timeout: float | None = None) -> None:
        """Close, and tell the queue that this named producer is done for good."""
        run_blocking(self._session.finish(timeout))

    def fail(self, message: str) -> None:
        """Close the queue with an error. Trainers get the stored records, and then `ProducerFailed`."""
        run_blocking(self._session.fail(message))

    def __enter__(self) -> Self:
        self._session.is_entered = True
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        run_blocking(self._session.leave(error))


class AsyncWriter(_Writer):
    """The twin of `Writer`."""

    def __init__(self, session: WriterSession) -> None:
        super().__init__(session)
        weakref.finalize(self, lambda: session.context.cleanups.start(session.drop())).atexit = False

    async def put(self, record: Any, *, timeout: float | None = None) -> None:
        await self._session.put(record, timeout)

    async def put_many(self, records: Mapping[str, Any] | Iterable[Any], *, timeout: float | None = None) -> int:
        return await self._session.put_many(records, timeout)

    async def flush(self, *, timeout: float | None = None) -> None:
        await self._session.flush(timeout)

    async def close(self, *, timeout: float | None = None) -> None:
        await self._session.close(timeout)

    async def finish(self, *, timeout: float | None = None) -> None:
        await self._session.finish(timeout)

    async def fail(self, message: str) -> None:
        await self._session.fail(message)

    async def __aenter__(self) -> Self:
        self._session.is_entered = True
        await self._session.open()
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        await self._session.leave(error)
