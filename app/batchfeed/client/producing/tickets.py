"""Sending a group, and the tickets of a paced queue. `AsyncTicket` has the logic, and `Ticket` runs it blocking."""

import logging
import math
import os
import time
import weakref
from collections.abc import Callable, Coroutine, Generator, Iterable, Mapping
from contextlib import suppress
from types import TracebackType
from typing import Any, Protocol, Self

from batchfeed.client.consuming.session import LEAVE_SECONDS
from batchfeed.client.context import QueueContext
from batchfeed.client.retry import Deadline, LongWait
from batchfeed.client.runtime import Job, Threads, run_blocking
from batchfeed.errors import BatchfeedError, InvalidArgument, TicketExpired
from batchfeed.protocol import GroupLabel
from batchfeed.records.convert import from_any
from batchfeed.schema.base import Count, Name, Spec
from batchfeed.schema.rollouts import TicketInfo, TicketRequest
from batchfeed.transforms.checks import check_records

_log = logging.getLogger("batchfeed")

AnyRecords = Mapping[str, Any] | Iterable[Any]


class AnyQueue(Protocol):
    @property
    def _context(self) -> QueueContext: ...


class _GroupOptions(Spec):
    key: Name
    version: Count | None


async def send_group(
    context: QueueContext, records: AnyRecords, key: str, version: int | None, deadline: Deadline
) -> bool:
    """False if the queue had had the key."""
    options, checked = _GroupOptions(key=key, version=version), from_any(context.components, records)
    check_records(checked)
    send, label = context.backend.enqueue_group, GroupLabel(options.key, options.version)
    enqueued = await LongWait(context.name).run(
        lambda wait: context.retry(send, checked, label, wait, deadline=deadline), deadline
    )
    return enqueued.accepted > 0


class Heartbeats:
    """Renews the leases of one queue's tickets, with one job for all. A ticket that is dropped is left to expire."""

    def __init__(self, context: QueueContext) -> None:
        self._context = context
        # On a thread where it can be, since making a rollout may block the event loop.
        self._backend = context.heartbeat_backend or context.backend
        self._runtime = Threads() if context.heartbeat_backend else context.runtime
        self._reset()

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self._context,)

    def _reset(self) -> None:
        self._pid = os.getpid()
        self._lock = self._runtime.lock()
        self._changed = self._runtime.condition(self._lock)
        self._due: weakref.WeakKeyDictionary[AsyncTicket, float] = weakref.WeakKeyDictionary()
        self._wakes_at = math.inf
        self._job: Job | None = None

    def add(self, ticket: "AsyncTicket") -> None:
        if self._pid != os.getpid():
            self._reset()  # A forked child has neither its parent's thread nor its tickets.
        with self._lock:
            due = self._due[ticket] = time.monotonic() + ticket._lease / 4
            if due < self._wakes_at:
                self._changed.notify()
            self._job = self._job or self._runtime.job(self._run)
            self._job.start()

    def remove(self, ticket: "AsyncTicket") -> None:
        if self._pid == os.getpid():
            with self._lock:
                self._due.pop(ticket, None)

    async def _run(self) -> None:
        try:
            while keys := await self._next_keys():
                for key in keys:
                    with suppress(BatchfeedError):  # The worker hears of it when it puts its group.
                        await self._backend.renew_ticket(key, None, False)
        except BaseException:
            self._job = None  # Its event loop has ended, and the next needs a job of its own.
            raise

    async def _next_keys(self) -> list[str]:
        """Wait until some tickets are due. With none left, the job ends."""
        with self._lock:
            while (soonest := min(self._due.values(), default=None)) is not None:
                if soonest <= (now := time.monotonic()):
                    tickets = [ticket for ticket, due in self._due.items() if due <= now]
                    self._due.update({ticket: now + ticket._lease / 4 for ticket in tickets})
                    return [ticket.key for ticket in tickets]
                self._wakes_at = soonest
                await self._changed.wait(soonest - now)
            self._job, self._wakes_at = None, math.inf
            return []


async def reserve(
    context: QueueContext, heartbeats: Heartbeats, request: TicketRequest, deadline: Deadline
) -> "AsyncTicket":
    call = context.backend.reserve
    try:
        info = await LongWait(context.name).run(
            lambda wait: context.retry(call, request, wait, deadline=deadline), deadline
        )
    except BaseException as error:
        # A ticket may have been given just as the caller was interrupted, and an update would wait out its lease.
        if not isinstance(error, Exception | GeneratorExit):
            with suppress(BatchfeedError), context.runtime.shield():
                await context.backend.discard_ticket(request.key)
        raise
    return AsyncTicket(context, heartbeats, info)


class AsyncTicket:
    """The twin of `Ticket`, whose methods are awaited."""

    def __init__(self, context: QueueContext, heartbeats: Heartbeats, info: TicketInfo) -> None:
        self.key, self.version, self._lease = info.key, info.version, info.lease or math.inf
        self._context, self._heartbeats, self._pid = context, heartbeats, os.getpid()
        self._ended = ""  # How, once it has.
        heartbeats.add(self)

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
        deadline = Deadline(timeout)
        try:
            if via is None:
                await send_group(self._context, records, self.key, version, deadline)
            else:
                await self._pass_on(records, version, via._context, deadline)
        except TicketExpired:
            self._heartbeats.remove(self)
            raise
        self._end("used")

    async def _pass_on(self, records: AnyRecords, version: int | None, via: QueueContext, deadline: Deadline) -> None:
        """The lease ends only once the group is in the other queue, so a worker that dies leaves no ticket behind."""
        context, renew = self._context, self._context.backend.renew_ticket
        if via.backend.identity.spec.pacing is not None:
            raise InvalidArgument(f"via needs a queue without pacing, and {via.name!r} has it")
        await context.retry(renew, self.key, via.name, True, deadline=deadline)
        await send_group(via, records, self.key, self.version if version is None else version, deadline)
        await context.retry(renew, self.key, via.name, False)

    async def discard(self) -> None:
        if self._ended == "used":
            raise InvalidArgument(f"ticket {self.key!r} has been used, and cannot be discarded")
        await self._context.retry(self._context.backend.discard_ticket, self.key)
        self._end("discarded")

    def _end(self, how: str) -> None:
        self._ended = how
        self._heartbeats.remove(self)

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
