"""The memory store with a journal behind it.

A command takes effect in memory at once and joins the next group commit. The service answers nobody before `sync`
returns, so if a commit fails no caller has seen its effect, and the store can go back to the state on disk.
"""

import asyncio
import logging
import sqlite3
import time
from contextlib import suppress

import numpy as np

from batchfeed.core import commands
from batchfeed.core.queue import QueueCore
from batchfeed.errors import DataLoss, ResourceExhausted
from batchfeed.records.records import Records, check_each_within
from batchfeed.stores.base import Undone
from batchfeed.stores.budget import MemoryBudget
from batchfeed.stores.clock import DiskClock
from batchfeed.stores.committer import Committer
from batchfeed.stores.disk import Disk
from batchfeed.stores.journal import RECORD_OVERHEAD, Entry, Journal, Snapshot
from batchfeed.stores.memory import ServedStore
from batchfeed.stores.state import QueueState

_log = logging.getLogger("batchfeed")

CHUNK_BYTES = 8 * 2**20
MAX_RECORD_BYTES = 900_000_000  # SQLite holds at most 10^9 bytes in a value.
# After a failed write, records are refused for a while, since each further failure costs a reload.
REFUSE_SECONDS = 2.0


class DurableStore(ServedStore):
    def __init__(self, disk: Disk, journal: Journal, state: QueueState, budget: MemoryBudget) -> None:
        assert journal.identity is not None
        clock = DiskClock()
        super().__init__(journal.identity, budget, clock)
        self._adopt(state)
        self._disk = disk
        self._journal = journal
        self._committer = Committer(disk, journal, clock, self._live_bytes, self._snapshot, self._go_back)
        self._refuse_until, self._last_failure = 0.0, ""
        self._outage: str | None = None
        self._return_holds()

    def _return_holds(self) -> None:
        """Nobody will settle a hold that was read from the disk, and its records were never sent."""
        for hold in list(self._core.holds):
            self._apply(commands.Settle(hold, delivered=False))

    @property
    def _core(self) -> QueueCore:
        if self._outage is not None:
            raise Undone(self._outage)
        return self._state.core

    @property
    def _live_bytes(self) -> int:
        return self._state.slab.nbytes + RECORD_OVERHEAD * len(self._state.slab)

    def _apply(self, command: commands.Command, records: Records | None = None) -> None:
        first_id = self._core.enqueued
        entries = [Entry(command, None)]
        if records is not None and isinstance(command, commands.Append):
            self._check_disk_takes(records)
            chunks = Records(records.columns, np.arange(first_id, first_id + len(records))).split(CHUNK_BYTES)
            entries = [Entry(commands.Append(len(chunk), command.producer), chunk) for chunk in chunks]
        super()._apply(command, records)
        for entry in entries:
            self._committer.add(entry, self._live_bytes)

    def _check_disk_takes(self, records: Records) -> None:
        nbytes = records.nbytes + RECORD_OVERHEAD * len(records)
        try:
            self._disk.check_takes(nbytes, self._journal.path, self._journal.log_path)
            if time.monotonic() < self._refuse_until:
                raise ResourceExhausted(f"a moment ago {self._last_failure}; send again shortly")
        except ResourceExhausted:
            self._committer.hurry_upkeep()
            raise

    async def check_sizes(self, records: Records) -> None:
        await super().check_sizes(records)
        check_each_within(records, MAX_RECORD_BYTES, f"a durable queue's limit of {MAX_RECORD_BYTES}")

    async def sync(self) -> None:
        await self._committer.sync()

    async def note(self, key: str) -> bytes | None:
        if key not in self._notes and (value := await self._disk.run(lambda: self._journal.note(key))) is not None:
            self._notes[key] = value
        return self._notes.get(key)

    async def set_note(self, key: str, value: bytes) -> bytes:
        try:
            await self._disk.run(lambda: self._journal.add_note(key, value))
        except (sqlite3.Error, OSError) as error:
            raise ResourceExhausted(self._disk.explain(error)) from None
        return await super().set_note(key, await self.note(key) or value)

    async def destroy(self) -> None:
        self._committer.stop()
        await super().destroy()
        await self._disk.run(self._journal.delete)
        with suppress(FileNotFoundError):  # The whole folder was removed.
            await self._disk.run(self._disk.sync_folder)

    async def aclose(self) -> None:
        with suppress(Undone):
            await self.sync()
        self._committer.stop()
        await self._disk.run(self._journal.close)

    def _snapshot(self) -> Snapshot:
        snapshot, slots = self._state.core.snapshot()
        return Snapshot(snapshot, self._state.slab.ids[slots], self._state.slab.sizes(slots))

    async def _go_back(self, cause: str) -> None:
        self._outage = self._last_failure = cause
        self.listeners.undone(cause)
        self._adopt(QueueState(self.identity.spec))
        while self._outage is not None:
            try:
                self._adopt(await self._disk.run(self._journal.load))
                self._outage, self._refuse_until = None, time.monotonic() + REFUSE_SECONDS
            except DataLoss as error:
                _log.error("%s", error)
                await asyncio.sleep(REFUSE_SECONDS)
        self._return_holds()
        self.listeners.changed()
