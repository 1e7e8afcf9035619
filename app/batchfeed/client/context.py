"""All that the parts of the client need in order to reach one queue."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar, TypeVarTuple

from batchfeed.client.retry import Deadline, Retries
from batchfeed.client.runtime import Runtime, Threads
from batchfeed.client.transport.http import HttpQueue
from batchfeed.protocol import QueueBackend
from batchfeed.schema.component import ResolvedComponent
from batchfeed.schema.dtypes import Array

Result = TypeVar("Result")
Arguments = TypeVarTuple("Arguments")


class Cleanups:
    """Closes async streams and writers that were dropped. A `break` cannot await that, so the next call does."""

    def __init__(self) -> None:
        self._tasks: set[asyncio.Task[None]] = set()

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), ()

    def start(self, cleanup: Coroutine[Any, Any, None]) -> None:
        try:
            task = asyncio.get_running_loop().create_task(cleanup)
        except RuntimeError:
            cleanup.close()
            return
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def finish(self) -> None:
        if self._tasks and (ours := [task for task in self._tasks if task.get_loop() is asyncio.get_running_loop()]):
            await asyncio.wait(ours)


@dataclass(frozen=True)
class QueueContext:
    backend: QueueBackend
    runtime: Runtime
    retries: Retries
    cleanups: Cleanups
    # The same queue on a blocking transport, so that heartbeats go on while a training step blocks the event loop.
    # None in-process, where a trainer cannot die without its queue.
    heartbeat_backend: QueueBackend | None = None
    # The queue's fitted statistics, kept once they have been read, since they never change.
    statistics: dict[str, Mapping[str, Array]] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return self.backend.identity.name

    @property
    def components(self) -> Sequence[ResolvedComponent]:
        return self.backend.components

    @property
    def remote(self) -> HttpQueue | None:
        """The backend, if it is one whose calls can be pipelined."""
        return self.backend if isinstance(self.backend, HttpQueue) else None

    @property
    def label(self) -> str:
        """What is being read, for messages."""
        subscription = self.backend.subscription
        return (f"subscription {subscription!r} of " if subscription else "") + f"queue {self.name!r}"

    def for_heartbeats(self) -> tuple[QueueBackend, Runtime]:
        """They run on a thread where they can, since the caller's own work may block its event loop."""
        return (self.heartbeat_backend, Threads()) if self.heartbeat_backend else (self.backend, self.runtime)

    def at(self, subscription: str) -> "QueueContext":
        heartbeats = self.heartbeat_backend and self.heartbeat_backend.at(subscription)
        return replace(self, backend=self.backend.at(subscription), heartbeat_backend=heartbeats)

    async def retry(
        self, call: Callable[[*Arguments], Awaitable[Result]], *arguments: *Arguments, deadline: Deadline | None = None
    ) -> Result:
        """Make a call that is safe to repeat, until it is answered."""
        return await self.retries.run(lambda: call(*arguments), deadline)

    def blocking(self) -> "QueueContext":
        """The same remote queue, for use where no event loop runs."""
        if isinstance(self.runtime, Threads):
            return self
        assert self.heartbeat_backend is not None
        return replace(self, backend=self.heartbeat_backend, runtime=Threads(), retries=self.retries.on(Threads()))
