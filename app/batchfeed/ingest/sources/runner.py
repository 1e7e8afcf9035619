"""Reads one source's files into its queue."""

from collections.abc import Callable
from typing import Any

import anyio

from batchfeed.engine.queue import QueueService
from batchfeed.engine.registry import Service
from batchfeed.errors import BatchfeedError, InvalidArgument
from batchfeed.formats.streams import Opener
from batchfeed.ingest.file_sets import FileSet
from batchfeed.ingest.jobs.runner import CLEANUP_SECONDS, JobRunner, Result, with_retries
from batchfeed.ingest.numbering import numbered_after
from batchfeed.ingest.reading import RecordStream
from batchfeed.ingest.sources.state import READING_RULES, SourceRepository, StoredSource
from batchfeed.protocol import ProducerOffset, Wait
from batchfeed.records.records import Records
from batchfeed.schema.source import SourceSpec


async def _in_thread(call: Callable[[], Result]) -> Result:
    # Outside the default limiter, so that sources on a slow disk cannot use up the threads that requests need.
    return await anyio.to_thread.run_sync(call, abandon_on_cancel=True, limiter=anyio.CapacityLimiter(1))


class SourceRunner(JobRunner[StoredSource]):
    _repository: SourceRepository

    def __init__(self, service: Service, opener: Opener, source: StoredSource, owner: str) -> None:
        super().__init__(service, SourceRepository(service.catalog), source, owner)
        self._opener, self._spec = opener, SourceSpec.parse(source.spec)
        self._checkpoint = source.checkpoint  # It covers only records that the queue has confirmed.
        self.progress = source.progress

    def unsaved(self) -> dict[str, Any]:
        return {"checkpoint": self._checkpoint, "progress": self.progress}

    async def _attempt(self) -> None:
        """While a file's URL cannot be reached, the source waits, and goes on from its checkpoint."""
        await with_retries(self._read)

    async def _read(self) -> None:
        queue, offset, source = await self._claim(self._owner)
        files = FileSet(self._opener, await with_retries(lambda: self._repository.stats(source)))
        if self._checkpoint and self._checkpoint["records"] > offset:
            self._checkpoint = None
        stream = RecordStream(
            files, self._spec, queue.identity.spec, self._checkpoint, offset, inferred=source.inferred
        )
        for note in self.progress.notes:
            stream.note(note)
        try:
            while (records := await self._next(stream)) is not None:
                await self._send(queue, records, offset)
                offset += len(records)
                self._checkpoint = stream.state()
        finally:
            with anyio.move_on_after(CLEANUP_SECONDS, shield=True):
                await _in_thread(stream.close)

    async def _next(self, stream: RecordStream) -> Records | None:
        try:
            records = await _in_thread(lambda: next(stream, None))
        except BatchfeedError:
            self.progress = stream.progress()
            raise
        self.progress = stream.progress()
        if self._job.reading_rules < READING_RULES and stream.departures:
            raise InvalidArgument(
                f"{min(stream.departures)}. That release began this source, so going on could skip or repeat "
                "records; delete the source and its queue, and create them again"
            )
        return records

    async def _send(self, queue: QueueService, records: Records, offset: int) -> None:
        """The queue skips the records that it already has, so the call may be repeated."""
        position = ProducerOffset(self._job.producer, offset, self._owner)
        with numbered_after(offset):
            await with_retries(lambda: queue.enqueue(records, position, Wait()))
