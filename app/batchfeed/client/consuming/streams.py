"""The public batch streams."""

import sys
import weakref
from collections.abc import AsyncIterator, Iterator, Mapping
from types import CodeType, TracebackType
from typing import Any, Self

from batchfeed.batching.shapes import possible_shapes
from batchfeed.client.consuming.session import Session
from batchfeed.client.runtime import clean_up, run_blocking
from batchfeed.records.batch import Batch


class _Stream:
    def __init__(self, session: Session) -> None:
        self._session = session

    @property
    def skipped(self) -> int:
        """How many records the consumer has left out as too long, with `too_long="skip"`."""
        return self._session.skipped

    @property
    def shapes(self) -> list[dict[str, tuple[int, ...]]] | None:
        """Each form that a batch can have, as its components' shapes, or None unless the options settle them."""
        return possible_shapes(self._session.format)


class BatchStream(_Stream):
    """Batches from a queue. Each is acknowledged when the next is asked for, unless `ack="manual"`.

    A stream ends with its `with` block; outside one, it pauses when a loop over it is left. Either way, an anonymous
    consumer's unacknowledged batches, the one in hand included, return to the queue. One loop reads it at a time.
    """

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self._last_caller: CodeType | None = None
        weakref.finalize(self, clean_up, session.close)

    def __iter__(self) -> Iterator[Batch]:
        run_blocking(self._session.begin_loop())
        try:
            while (batch := run_blocking(self._session.next())) is not None:
                yield batch
        except GeneratorExit:
            self._session.guard.leave_loop()
            raise
        finally:
            if not self._session.is_entered:
                run_blocking(self._session.pause())

    def __next__(self) -> Batch:
        # Calls of `next` have no loop that begins, so a call from other code is the only sign of a new one.
        if (caller := sys._getframe(1).f_code) is not self._last_caller:
            self._last_caller = caller
            self._session.guard.check_again()
        batch = run_blocking(self._session.next())
        if batch is None:
            raise StopIteration
        return batch

    def state_dict(self, step: int | None = None) -> dict[str, Any]:
        """Plain data to save with a model that has trained on every batch so far, or on those up to `batch.step`."""
        return run_blocking(self._session.fetch_state(step))

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on after a saved state. Every rank calls this, in any order; the world size may have changed.

        With `keep_checkpoints`, or on a queue with `keep`, an earlier state goes back, even in the middle of a loop.
        """
        run_blocking(self._session.load_state_dict(state))

    def commit(self, state: Mapping[str, Any] | None = None) -> None:
        """Say that a state, by default the present one, is safely saved: the queue may drop the steps before it."""
        run_blocking(self._session.commit(state))

    def steps_left(self) -> int | None:
        """How many batches are still to come, if no other consumer takes any. It joins the consumer.

        None if the queue is open, the epochs never end, or the records' lengths decide the steps.
        """
        return run_blocking(self._session.steps_left())

    def close(self) -> None:
        run_blocking(self._session.close())

    def __enter__(self) -> Self:
        run_blocking(self._session.enter())
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        self.close()


class AsyncBatchStream(_Stream):
    """The twin of `BatchStream`. `state_dict` is not awaited, so it gives step 0 until the stream has joined."""

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        weakref.finalize(self, _close_soon, session)

    def __aiter__(self) -> AsyncIterator[Batch]:
        self._session.guard.check_again()
        loop = _AsyncLoop(self)
        if not self._session.is_entered:
            weakref.finalize(loop, _close_soon, self._session)
        return loop

    async def __anext__(self) -> Batch:
        await self._session.context.cleanups.finish()
        batch = await self._session.next()
        if batch is None:
            raise StopAsyncIteration
        return batch

    def state_dict(self, step: int | None = None) -> dict[str, Any]:
        return self._session.state_dict(step)

    async def load_state_dict(self, state: Mapping[str, Any]) -> None:
        await self._session.context.cleanups.finish()
        await self._session.load_state_dict(state)

    async def commit(self, state: Mapping[str, Any] | None = None) -> None:
        await self._session.commit(state)

    async def steps_left(self) -> int | None:
        await self._session.context.cleanups.finish()
        return await self._session.steps_left()

    async def close(self) -> None:
        await self._session.close()

    aclose = close

    async def __aenter__(self) -> Self:
        await self._session.context.cleanups.finish()
        await self._session.enter()
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        await self.close()


class _AsyncLoop:
    """One `async for`. Unlike an async generator's, its end is noticed the moment the loop is left."""

    def __init__(self, stream: AsyncBatchStream) -> None:
        self._stream = stream

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Batch:
        return await anext(self._stream)


def _close_soon(session: Session) -> None:
    if session.is_running:
        session.context.cleanups.start(session.pause())
