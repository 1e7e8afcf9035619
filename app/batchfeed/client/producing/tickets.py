"""The public tickets of a paced queue. `AsyncTicket` has the logic, and `Ticket` runs it blocking."""

import logging
import math
import os
from collections.abc import Callable, Coroutine, Generator
from contextlib import suppress
from types import TracebackType
from typing import Any, Protocol, Self

from batchfeed.client.consuming.session import LEAVE_SECONDS
from batchfeed.client.producing.groups import AnyRecords, GroupOptions, GroupSender
from batchfeed.client.retry import Deadline
from batchfeed.client.runtime import run_blocking
from batchfeed.errors import BatchfeedError, InvalidArgument, QueueClosed, TicketExpired
from batchfeed.protocol import Passing
from batchfeed.schema.rollouts import TicketInfo

_log = logging.getLogger("batchfeed")


class AnyQueue(Protocol):
    @property
    def _groups(self) -> GroupSender: ...


def _second_stage(via: AnyQueue) -> GroupSender:
    if not isinstance(sender := getattr(via, "_groups", None), GroupSender):
        raise InvalidArgument(f"via takes a queue, such as client.queue(name), and not {via!r}")
    if sender.context.backend.identity.spec.pacing is not None:
        raise InvalidArgument(f"via needs a queue without pacing, and {sender.context.name!r} has it")
    return sender


class AsyncTicket:
    """The twin of `Ticket`, whose methods are awaited."""

    def __init__(self, sender: GroupSender, info: TicketInfo) -> None:
        self.key, self.version, self.lease = info.key, info.version, info.lease or math.inf
        self._sender, self._context, self._pid = sender, sender.context, os.getpid()
        self._ended = ""  # How, once it has.
        sender.heartbeats.add(self)

    async def put(
        self,
        records: AnyRecords,
        *,
        version: int | None = None,
        via: AnyQueue | None = None,
        timeout: float | None = None,
    ) -> None:
        if self._ended:
            raise InvalidArgument(f"ticket {self.key!r} has been {self._ended}; reserve one for each group")
        deadline, version = Deadline(timeout), GroupOptions(key=self.key, version=version).version
        version = self.version if version is None else version
        try:
            if via is None:
                await self._sender.send(records, self.key, version, deadline)
            else:
                await self._pass_on(records, version, _second_stage(via), deadline)
        except TicketExpired:
            self._sender.heartbeats.remove(self)
            raise
        self._end("used")

    async def _pass_on(self, records: AnyRecords, version: int, via: GroupSender, deadline: Deadline) -> None:
        """The lease ends only once the group is in the other queue, so a worker that dies leaves no ticket behind."""
        context, renew, name = self._context, self._context.backend.renew_ticket, via.context.name
        await context.retry(renew, self.key, Passing(name, True, version), deadline=deadline)
        try:
            await via.send(records, self.key, version, deadline)
        except BatchfeedError as error:
            # Workers take `QueueClosed` for the end of the run.
            if isinstance(error, QueueClosed) and not (await context.retry(context.backend.info)).closed:
                raise InvalidArgument(f"the via queue {name!r} is closed, while {context.label} is open") from None
            error.args = (f"the via queue {name!r} did not take the group: {error}",)
            raise
        await context.retry(renew, self.key, Passing(name, False, version))

    async def discard(self) -> None:
        if self._ended == "used":
            raise InvalidArgument(f"ticket {self.key!r} has been used, and cannot be discarded")
        await self._context.retry(self._context.backend.discard_ticket, self.key)
        self._end("discarded")

    def _end(self, how: str) -> None:
        self._ended = how
        self._sender.heartbeats.remove(self)

    async def _exit(self) -> None:
        context = self._context
        if self._ended or self._pid != os.getpid():
            return
        self._end("discarded")
        try:
            with context.runtime.shield(), suppress(InvalidArgument):  # An interrupted `put` may have stored its group.
                await context.retry(context.backend.discard_ticket, self.key, deadline=Deadline(LEAVE_SECONDS))
        except BatchfeedError as error:
            _log.warning("ticket %r could not be discarded, and ends with its lease: %s", self.key, error)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        await self._exit()

    def __reduce__(self) -> Any:
        raise TypeError("a ticket cannot be pickled; pass its key, for enqueue_group(records, key=...)")

    def __repr__(self) -> str:
        return f"<ticket {self.key} of queue {self._context.name!r}, version {self.version}>"


class Reservation:
    """What `AsyncQueue.reserve` gives. Await it, or use it in `async with`, for the ticket."""

    def __init__(self, reserve: Callable[[], Coroutine[Any, Any, AsyncTicket]]) -> None:
        self._reserve = reserve

    def __await__(self) -> Generator[Any, None, AsyncTicket]:
        return self._reserve().__await__()

    async def __aenter__(self) -> AsyncTicket:
        self._ticket = await self
        return self._ticket

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        await self._ticket._exit()


class Ticket:
    """A place for one group, to be made with weights of `version` or later. A `with` block discards it if unused."""

    def __init__(self, calls: AsyncTicket) -> None:
        self.key, self.version, self._calls = calls.key, calls.version, calls

    def put(
        self,
        records: AnyRecords,
        *,
        version: int | None = None,
        via: AnyQueue | None = None,
        timeout: float | None = None,
    ) -> None:
        """Store the group, whole or not at all. Raises `TicketExpired` if the ticket has been refunded.

        `version` says that later weights made it than the ticket's. With `via`, the group goes into that queue, and the
        ticket stays open until `enqueue_group(records, key=...)` or `discard(key)` on its own queue settles it.
        """
        run_blocking(self._calls.put(records, version=version, via=via, timeout=timeout))

    def discard(self) -> None:
        """Give the place back, so that another group is made for it."""
        run_blocking(self._calls.discard())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        run_blocking(self._calls._exit())

    def __repr__(self) -> str:
        return repr(self._calls)
