"""The public writers."""

import weakref
from types import TracebackType
from typing import Any, Self

from batchfeed.client.producing.write_buffer import Outbox
from batchfeed.client.runtime import clean_up, run_blocking


class _Writer:
    def __init__(self, outbox: Outbox) -> None:
        self._outbox = outbox

    @property
    def offset(self) -> int:
        """The number of the next record. A named producer starts where the queue says that it stopped."""
        return self._outbox.offset

    @property
    def pending(self) -> int:
        """How many records have been put and are not yet confirmed."""
        return self._outbox.pending


class Writer(_Writer):
    """Buffers records and sends them in the background. Threads may share one.

    Leaving a `with` block flushes. If the queue counts its producers, a named writer that leaves it without an
    exception also finishes. An exception is shown to waiting trainers, and leaves the queue open.
    """

    def __init__(self, outbox: Outbox) -> None:
        super().__init__(outbox)
        run_blocking(outbox.open())
        weakref.finalize(self, clean_up, outbox.drop).atexit = False

    def put(self, record: Any, *, timeout: float | None = None) -> None:
        """Check and copy a record. Waits while the buffer is full. If this raises, the record was not taken."""
        run_blocking(self._outbox.put(record, timeout))

    def flush(self, *, timeout: float | None = None) -> None:
        """Wait until the queue has every record put so far."""
        run_blocking(self._outbox.flush(timeout))

    def close(self, *, timeout: float | None = None) -> None:
        """Flush and stop. The queue stays open, and a named producer may come back."""
        run_blocking(self._outbox.close(timeout))

    def finish(self, *, timeout: float | None = None) -> None:
        """Close, and tell the queue that this named producer is done for good."""
        run_blocking(self._outbox.finish(timeout))

    def fail(self, message: str) -> None:
        """Close the queue with an error. Trainers get the stored records, and then `ProducerFailed`."""
        run_blocking(self._outbox.fail(message))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        run_blocking(self._outbox.leave(error))


class AsyncWriter(_Writer):
    """The twin of `Writer`."""

    def __init__(self, outbox: Outbox) -> None:
        super().__init__(outbox)
        weakref.finalize(self, lambda: outbox.link.cleanups.start(outbox.drop())).atexit = False

    async def put(self, record: Any, *, timeout: float | None = None) -> None:
        await self._outbox.put(record, timeout)

    async def flush(self, *, timeout: float | None = None) -> None:
        await self._outbox.flush(timeout)

    async def close(self, *, timeout: float | None = None) -> None:
        await self._outbox.close(timeout)

    async def finish(self, *, timeout: float | None = None) -> None:
        await self._outbox.finish(timeout)

    async def fail(self, message: str) -> None:
        await self._outbox.fail(message)

    async def __aenter__(self) -> Self:
        await self._outbox.open()
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        await self._outbox.leave(error)
