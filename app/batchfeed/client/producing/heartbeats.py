"""Keeps a process's open tickets alive."""

import math
import os
import time
import weakref
from contextlib import suppress
from typing import Protocol

from batchfeed.client.context import QueueContext
from batchfeed.client.runtime import Job
from batchfeed.errors import BatchfeedError


class Leased(Protocol):
    key: str
    lease: float


class Heartbeats:
    """Renews the leases of one queue's tickets, with one job for all. A ticket that is dropped is left to expire."""

    def __init__(self, context: QueueContext) -> None:
        self._backend, self._runtime = context.for_heartbeats()
        self._reset()

    def _reset(self) -> None:
        self._pid = os.getpid()
        self._lock = self._runtime.lock()
        self._changed = self._runtime.condition(self._lock)
        self._due: weakref.WeakKeyDictionary[Leased, float] = weakref.WeakKeyDictionary()
        self._wakes_at = math.inf
        self._job: Job | None = None

    def add(self, ticket: Leased) -> None:
        if self._pid != os.getpid():
            self._reset()  # A forked child has neither its parent's thread nor its tickets.
        with self._lock:
            due = self._due[ticket] = time.monotonic() + ticket.lease / 4
            if due < self._wakes_at:
                self._changed.notify()
            self._job = self._job or self._runtime.job(self._run)
            self._job.start()

    def remove(self, ticket: Leased) -> None:
        if self._pid == os.getpid():
            with self._lock:
                self._due.pop(ticket, None)
                if not self._due:
                    self._changed.notify()

    async def _run(self) -> None:
        try:
            while keys := await self._next_keys():
                for key in keys:
                    with suppress(BatchfeedError):  # The worker hears of it when it puts its group.
                        await self._backend.renew_ticket(key, None)
        except BaseException:
            self._job = None  # Its event loop has ended, and the next needs a job of its own.
            raise

    async def _next_keys(self) -> list[str]:
        """Wait until some tickets are due. With none left, the job ends."""
        with self._lock:
            while (soonest := min(self._due.values(), default=None)) is not None:
                if soonest <= (now := time.monotonic()):
                    tickets = [ticket for ticket, due in self._due.items() if due <= now]
                    self._due.update({ticket: now + ticket.lease / 4 for ticket in tickets})
                    return [ticket.key for ticket in tickets]
                self._wakes_at = soonest
                await self._changed.wait(soonest - now)
            self._job, self._wakes_at = None, math.inf
            return []
