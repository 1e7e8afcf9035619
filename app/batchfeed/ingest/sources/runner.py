"""Runs one source on this server, for as long as it holds the source's lease."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, TypeVar

from batchfeed.engine.queue import QueueService
from batchfeed.engine.registry import Service
from batchfeed.errors import BatchfeedError, OffsetGap, QueueClosed, ResourceExhausted, Stalled, Unavailable
from batchfeed.formats.streams import Opener
from batchfeed.ingest.file_sets import FileSet
from batchfeed.ingest.numbering import numbered_after
from batchfeed.ingest.reading import Reading
from batchfeed.ingest.sources.state import Ledger, Saved
from batchfeed.protocol import ProducerOffset, Wait
from batchfeed.records.records import Records
from batchfeed.schema.base import printable
from batchfeed.schema.source import SourceFailure, SourceSpec, SourceState

_log = logging.getLogger("batchfeed")

LEASE_SECONDS = 5.0
SAVE_SECONDS = 1.0
# The store is out of reach, or has no room for now.
PASSING = (Unavailable, ResourceExhausted, Stalled)
_FIRST_PAUSE, _LONGEST_PAUSE = 0.02, 1.0

Result = TypeVar("Result")


class _Lost(Exception):
    """The source was stopped or deleted, or another server has taken it up."""


async def patiently(call: Callable[[], Awaitable[Result]]) -> Result:
    pause = _FIRST_PAUSE
    while True:
        try:
            return await call()
        except PASSING as error:
            if pause < _LONGEST_PAUSE <= 2 * pause:
                _log.warning("a source is waiting for its store: %s", error)
        await asyncio.sleep(pause)
        pause = min(2 * pause, _LONGEST_PAUSE)


class Runner:
    """`owner` holds the lease, and is the key with which the producer is claimed."""

    def __init__(self, service: Service, ledger: Ledger, opener: Opener, saved: Saved, owner: str, leased: bool):
        self._service, self._ledger, self._opener = service, ledger, opener
        self._saved, self._owner, self._leased = saved, owner, leased
        self._spec = SourceSpec.parse(saved.spec)
        # Only what the queue has confirmed.
        self._checkpoint, self.progress = saved.checkpoint, saved.progress

    async def run(self) -> None:
        """Returns once the source has ended, or is no longer this runner's."""
        feeding, keeping = asyncio.create_task(self._feed()), asyncio.create_task(self._keep_lease())
        try:
            await asyncio.wait([feeding, keeping], return_when=asyncio.FIRST_COMPLETED)
            state, error = (feeding if feeding.done() else keeping).result()
            await patiently(lambda: self._save(state=state, error=error, owner=None))
        except _Lost:
            pass
        finally:
            feeding.cancel()
            keeping.cancel()
            await asyncio.gather(feeding, keeping, return_exceptions=True)

    async def release(self) -> None:
        """Let another server go on at once."""
        with suppress(_Lost, *PASSING):
            await self._save(owner=None)

    async def _save(self, **changes: Any) -> None:
        if self._leased:
            changes["lease_until"] = await self._ledger.catalog.now() + LEASE_SECONDS
        changes |= {"checkpoint": self._checkpoint, "progress": self.progress}
        saved = await self._ledger.change(
            self._saved, lambda now: (now.state, now.owner) == ("running", self._owner), **changes
        )
        if saved is None:
            raise _Lost

    async def _keep_lease(self) -> Any:
        while True:
            await asyncio.sleep(SAVE_SECONDS)
            await patiently(self._save)

    async def _feed(self) -> tuple[SourceState, SourceFailure | None]:
        while True:
            try:
                await self._attempt()
                return "finished", None
            except OffsetGap:
                continue  # A runner that had lost its lease claimed after this one, or the store has lost records.
            except QueueClosed:
                return "stopped", None
            except BatchfeedError as error:
                where = {key: error.details.get(key) for key in ("file", "offset")}
                return "failed", SourceFailure(code=error.code, detail=printable(error), **where)
            except _Lost:
                raise
            except Exception:
                _log.exception("source %r failed", self._saved.name)
                return "failed", SourceFailure(code="internal", detail="batchfeed has a bug; see the server's log")

    async def _attempt(self) -> None:
        saved = self._saved
        await patiently(self._save)
        queue = await patiently(lambda: self._service.queue(saved.container, self._spec.queue, saved.incarnation))
        offset = (await patiently(lambda: queue.claim_producer(saved.producer, self._owner))).next_offset
        # A stop claims too. Had that come just before this claim, it would have fenced nothing.
        await patiently(self._save)
        files = FileSet(self._opener, await patiently(lambda: self._ledger.stamps(saved)))
        if self._checkpoint and self._checkpoint["records"] > offset:
            self._checkpoint = None
        reading = Reading(files, self._spec, queue.identity.spec, self._checkpoint, offset)
        for note in self.progress.notes:
            reading.note(note)
        thread, loop = ThreadPoolExecutor(1, thread_name_prefix="batchfeed-source"), asyncio.get_running_loop()
        try:
            while (records := await self._next(loop.run_in_executor(thread, next, reading, None), reading)) is not None:
                await self._send(queue, records, offset)
                offset += len(records)
                self._checkpoint = reading.state()
        finally:
            reading.interrupt()
            thread.submit(reading.close)
            thread.shutdown(wait=False)

    async def _next(self, parsing: Awaitable[Any], reading: Reading) -> Records | None:
        try:
            records: Records | None = await parsing
        except BatchfeedError:
            self.progress = reading.progress()
            raise
        self.progress = reading.progress()
        return records

    async def _send(self, queue: QueueService, records: Records, offset: int) -> None:
        """What the queue has already is skipped, so this may be repeated."""
        with numbered_after(offset):
            await patiently(
                lambda: queue.enqueue(records, ProducerOffset(self._saved.producer, offset, self._owner), Wait())
            )
