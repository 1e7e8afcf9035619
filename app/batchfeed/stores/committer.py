"""Writes a durable queue's commands in groups, off the event loop, and keeps its file tidy."""

import asyncio
import logging
import sqlite3
from collections.abc import Awaitable, Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

from batchfeed.stores.base import Undone
from batchfeed.stores.clock import DiskClock
from batchfeed.stores.disk import Disk
from batchfeed.stores.journal import Entry, Journal, Snapshot

_log = logging.getLogger("batchfeed")

# Upkeep starts when the garbage exceeds both half the live data and one of these. The first is well below the size
# of the log, so that a queue which is read as fast as it is written reuses its pages before they are copied out.
GARBAGE_WHEN_BUSY = 2 * 2**20
GARBAGE_WHEN_IDLE = 64 * 1024
IDLE_SECONDS = 1.0
# A command that nobody waits for, such as the acknowledgement on a parked fetch, waits this long for company.
UNAWAITED_SECONDS = 0.02
_COMMAND_BYTES = 64


@dataclass
class _Group:
    entries: list[Entry] = field(default_factory=list)
    waiters: list[asyncio.Future[None]] = field(default_factory=list)
    record_bytes: int = 0


class Committer:
    """`snapshot` gives the queue's present state. `go_back` is awaited after a group could not be written."""

    def __init__(
        self,
        disk: Disk,
        journal: Journal,
        clock: DiskClock,
        live_bytes: int,
        snapshot: Callable[[], Snapshot],
        go_back: Callable[[str], Awaitable[None]],
    ) -> None:
        self._disk = disk
        self._journal = journal
        self._clock = clock
        self._snapshot = snapshot
        self._go_back = go_back
        self._open = _Group()
        self._writing = _Group()
        self._work, self._awaited = asyncio.Event(), asyncio.Event()
        self._upkeep: Iterator[None] | None = None
        self._live_bytes = live_bytes
        self._garbage = max(0, journal.path.stat().st_size - live_bytes)
        self._upkeep_failed = False
        self._may_shrink = False
        self._short_of_room = False
        self._task = asyncio.create_task(self._run())

    def add(self, entry: Entry, live_bytes: int) -> None:
        record_bytes = 0 if entry.records is None else entry.records.nbytes
        self._open.entries.append(entry)
        self._open.record_bytes += record_bytes
        self._disk.unwritten_bytes += record_bytes
        self._garbage += _COMMAND_BYTES + max(0, self._live_bytes - live_bytes)
        self._live_bytes = live_bytes
        self._work.set()

    def hurry_upkeep(self) -> None:
        if not self._upkeep_failed and not self._short_of_room:
            self._short_of_room = True
            self._work.set()

    async def sync(self) -> None:
        group = self._open if self._open.entries else self._writing
        if group.entries:
            group.waiters.append(asyncio.get_running_loop().create_future())
            self._awaited.set()
            await group.waiters[-1]

    def stop(self) -> None:
        self._task.cancel()
        self._undo("the queue is gone")

    async def _run(self) -> None:
        while True:
            if self._open.entries:
                with self._clock.writing():
                    await self._commit()
            elif self._upkeep is None:
                await self._rest()
            # A new snapshot must reach the disk before any later command does.
            if self._upkeep is not None:
                with self._clock.writing():
                    await self._advance(self._upkeep)

    async def _commit(self) -> None:
        if not self._open.waiters:
            self._awaited.clear()
            with suppress(TimeoutError):
                async with asyncio.timeout(UNAWAITED_SECONDS):
                    await self._awaited.wait()
        self._writing, self._open = self._open, _Group()
        if self._upkeep is None and self._is_untidy(GARBAGE_WHEN_IDLE if self._short_of_room else GARBAGE_WHEN_BUSY):
            self._start_upkeep(shrink=self._short_of_room)
        try:
            await self._disk.run(partial(self._write, self._writing.entries))
        except Exception as error:  # Whatever it is, this task must live on, or every caller would wait for good.
            cause = f"{self._disk.explain(error)}, so it was undone"
            _log.error("%s: %s", self._journal.path, cause)
            self._undo(cause)
            await self._go_back(cause)
        else:
            for waiter in self._end(self._writing):
                waiter.set_result(None)

    def _write(self, entries: list[Entry]) -> None:
        try:
            self._journal.commit(entries)
        except (sqlite3.OperationalError, OSError):
            self._make_room()
            if any(records is not None for _, records in entries):
                raise  # The reserve is for draining, and new records would use it up.
            self._journal.commit(entries)

    def _make_room(self) -> None:
        self._disk.release_reserve()
        self._journal.empty_log()

    def _undo(self, cause: str) -> None:
        self._upkeep, self._may_shrink = None, True
        for waiter in self._end(self._writing) + self._end(self._open):
            waiter.set_exception(Undone(cause))

    def _end(self, group: _Group) -> list[asyncio.Future[None]]:
        """Empty a group, and give those who still wait for it."""
        waiters = [waiter for waiter in group.waiters if not waiter.done()]
        self._disk.unwritten_bytes -= group.record_bytes
        group.entries, group.waiters, group.record_bytes = [], [], 0
        return waiters

    async def _rest(self) -> None:
        """Wait for commands, and tidy up if none come."""
        self._work.clear()
        untidy = self._may_shrink or self._is_untidy(GARBAGE_WHEN_IDLE)
        try:
            async with asyncio.timeout((0 if self._short_of_room else IDLE_SECONDS) if untidy else None):
                await self._work.wait()
        except TimeoutError:
            if not self._open.entries:
                self._start_upkeep(shrink=True)

    def _is_untidy(self, least_garbage: int) -> bool:
        return self._garbage > max(least_garbage, self._live_bytes // 2)

    def _start_upkeep(self, shrink: bool) -> None:
        self._upkeep = self._journal.upkeep(self._snapshot(), shrink)
        self._garbage, self._may_shrink, self._short_of_room = 0, not shrink, False

    async def _advance(self, upkeep: Iterator[None]) -> None:
        try:
            if await self._disk.run(lambda: next(upkeep, True)) is None:
                return
            self._upkeep_failed = False
        except Exception as error:
            if not self._upkeep_failed:
                _log.warning("%s: upkeep stopped, and will be tried again later: %s", self._journal.path, error)
            self._upkeep_failed = self._may_shrink = True
            await self._disk.run(self._make_room)
        self._upkeep = None
