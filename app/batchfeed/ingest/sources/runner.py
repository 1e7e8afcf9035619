"""Runs one source on this server, for as long as it holds the source's lease."""

import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any, TypeVar

import anyio

from batchfeed.engine.queue import QueueService
from batchfeed.engine.registry import Service
from batchfeed.errors import BatchfeedError, OffsetGap, QueueClosed, ResourceExhausted, Stalled, Unavailable
from batchfeed.formats.streams import Opener
from batchfeed.ingest.file_sets import FileSet
from batchfeed.ingest.numbering import numbered_after
from batchfeed.ingest.reading import RecordStream
from batchfeed.ingest.sources.state import SourceRepository, StoredSource
from batchfeed.protocol import ProducerOffset, Wait
from batchfeed.records.records import Records
from batchfeed.schema.base import printable
from batchfeed.schema.source import SourceFailure, SourceSpec, SourceState

_log = logging.getLogger("batchfeed")

LEASE_SECONDS = 5.0
SAVE_SECONDS = 1.0
# The store is out of reach, or has no room for now.
TRANSIENT_ERRORS = (Unavailable, ResourceExhausted, Stalled)
_FIRST_PAUSE, _LONGEST_PAUSE = 0.02, 1.0
# A store or a disk that hangs may hold up a runner's end for this long.
_CLEANUP_SECONDS = 0.5

Result = TypeVar("Result")


class _LeaseLost(Exception):
    """The source was stopped or deleted, or another server has taken it over."""


async def with_retries(call: Callable[[], Awaitable[Result]]) -> Result:
    pause = _FIRST_PAUSE
    while True:
        try:
            return await call()
        except TRANSIENT_ERRORS as error:
            if pause < _LONGEST_PAUSE <= 2 * pause:
                _log.warning("a source is waiting for its store: %s", error)
        await anyio.sleep(pause)
        pause = min(2 * pause, _LONGEST_PAUSE)


async def _in_thread(call: Callable[[], Result]) -> Result:
    # Outside the default limiter, so that sources on a slow disk cannot use up the threads that requests need.
    return await anyio.to_thread.run_sync(call, abandon_on_cancel=True, limiter=anyio.CapacityLimiter(1))


class SourceRunner:
    """`owner` names this runner in the lease, and is the key with which it claims the source's producer."""

    def __init__(self, service: Service, opener: Opener, source: StoredSource, owner: str) -> None:
        self._service, self._opener, self._source, self._owner = service, opener, source, owner
        self._repository = SourceRepository(service.catalog)
        self._spec = SourceSpec.parse(source.spec)
        self._checkpoint = source.checkpoint  # It covers only records that the queue has confirmed.
        self.progress = source.progress

    async def run(self) -> None:
        """Returns once the source has ended, or is no longer this runner's."""
        try:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(self._renew_lease)
                state, error = await self._feed()
                tasks.cancel_scope.cancel()
            await with_retries(lambda: self._save(state=state, error=error, owner=None))
        except* _LeaseLost:
            pass

    async def release(self) -> None:
        """Give up the lease, so that another server can go on at once. It works in a cancelled task too."""
        with anyio.move_on_after(_CLEANUP_SECONDS, shield=True), suppress(_LeaseLost, *TRANSIENT_ERRORS):
            await self._save(owner=None)

    async def _save(self, **changes: Any) -> None:
        if self._repository.catalog.shared:
            changes["lease_until"] = await self._repository.catalog.now() + LEASE_SECONDS
        changes |= {"checkpoint": self._checkpoint, "progress": self.progress}
        ours = "running", self._owner
        if not await self._repository.change(self._source, lambda now: (now.state, now.owner) == ours, **changes):
            raise _LeaseLost

    async def _renew_lease(self) -> None:
        while True:
            await anyio.sleep(SAVE_SECONDS)
            await with_retries(self._save)

    async def _feed(self) -> tuple[SourceState, SourceFailure | None]:
        while True:
            try:
                await self._attempt()
                return "finished", None
            except OffsetGap:
                continue  # A runner without the lease claimed the producer after this one, or the store lost records.
            except QueueClosed:
                return "stopped", None
            except BatchfeedError as error:
                where = {key: error.details.get(key) for key in ("file", "offset")}
                return "failed", SourceFailure(code=error.code, detail=printable(error), **where)
            except _LeaseLost:
                raise
            except Exception:
                _log.exception("source %r failed", self._source.name)
                return "failed", SourceFailure(code="internal", detail="batchfeed has a bug; see the server's log")

    async def _attempt(self) -> None:
        source = self._source
        await with_retries(self._save)
        queue = await with_retries(lambda: self._service.queue(source.container, self._spec.queue, source.incarnation))
        offset = (await with_retries(lambda: queue.claim_producer(source.producer, self._owner))).next_offset
        # A stop fences the runner by claiming the producer. If it did so just before this claim, this save notices.
        await with_retries(self._save)
        files = FileSet(self._opener, await with_retries(lambda: self._repository.stats(source)))
        if self._checkpoint and self._checkpoint["records"] > offset:
            self._checkpoint = None
        stream = RecordStream(files, self._spec, queue.identity.spec, self._checkpoint, offset)
        for note in self.progress.notes:
            stream.note(note)
        try:
            while (records := await self._next(stream)) is not None:
                await self._send(queue, records, offset)
                offset += len(records)
                self._checkpoint = stream.state()
        finally:
            with anyio.move_on_after(_CLEANUP_SECONDS, shield=True):
                await _in_thread(stream.close)

    async def _next(self, stream: RecordStream) -> Records | None:
        try:
            records = await _in_thread(lambda: next(stream, None))
        except BatchfeedError:
            self.progress = stream.progress()
            raise
        self.progress = stream.progress()
        return records

    async def _send(self, queue: QueueService, records: Records, offset: int) -> None:
        """The queue skips the records that it already has, so the call may be repeated."""
        position = ProducerOffset(self._source.producer, offset, self._owner)
        with numbered_after(offset):
            await with_retries(lambda: queue.enqueue(records, position, Wait()))
