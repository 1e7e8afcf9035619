"""The sources of a store."""

import logging
from contextlib import suppress

from anyio import to_thread

from batchfeed.core.producers import ONLY_ITS_MIX
from batchfeed.engine.registry import Service
from batchfeed.errors import InvalidArgument, NotFound, SpecMismatch, TooLarge
from batchfeed.ingest.data_root import DataRoot
from batchfeed.ingest.file_sets import FileSet
from batchfeed.ingest.jobs.registry import Jobs
from batchfeed.ingest.patterns import MAX_FILES
from batchfeed.ingest.planning import check_given_fields, dry_run, infer_queue, needs_inference
from batchfeed.ingest.sources.runner import SourceRunner
from batchfeed.ingest.sources.state import READING_RULES, SourceRepository, StoredSource
from batchfeed.protocol import MIX_PRODUCER, fresh_id
from batchfeed.schema.queue import QueueSpec
from batchfeed.schema.source import Progress, SourceInfo, SourceSpec
from batchfeed.schema.status import QueueInfo

_log = logging.getLogger("batchfeed")


class Sources(Jobs[StoredSource]):
    plural = "sources"
    _repository: SourceRepository

    def __init__(self, service: Service, data_root: DataRoot) -> None:
        super().__init__(service, SourceRepository(service.catalog))
        self._root = data_root

    async def put(self, container: str, name: str, spec: SourceSpec) -> tuple[SourceInfo, bool]:
        """The source, and whether this call created it. An earlier source whose queue is gone is replaced."""
        while not (source := await self._find_live(container, name)):
            self._service.limits.check_room("sources", len(await self._repository.all(container)))
            if source := await self._create(container, name, spec):
                await self._acquire(source)
                return await self._info(source), True
        if source.reading_rules < READING_RULES and spec.quotes is None:
            spec = spec.model_copy(update={"quotes": True})  # That was the default when its spec was stored.
        if differences := SourceSpec.parse(source.spec).differences(spec):
            raise SpecMismatch(
                f"source {name!r} exists with another spec: {'; '.join(differences.values())}", fields=list(differences)
            )
        await self._acquire(source)  # The call that created the source may have failed before starting it.
        return await self._info(source), False

    async def _create(self, container: str, name: str, spec: SourceSpec) -> StoredSource | None:
        self._service.limits.check_size("record_bytes", _largest_record_asked_for(spec), "max_record_bytes")
        files, notes = await to_thread.run_sync(self._find_files, spec), dict[str, None]()
        try:
            queue = await self._service.queue(container, spec.queue)
        except NotFound:
            inferred = needs_inference(spec.queue_spec or {})
            wanted = await to_thread.run_sync(infer_queue, files, spec, spec.queue_spec or {}, notes.setdefault)
            _check_takes_records(wanted)
            await to_thread.run_sync(dry_run, files, spec, wanted, notes.setdefault, inferred)
            queue = await self._service.create_queue(container, spec.queue, wanted)
        else:
            inferred = False
            _check_takes_records(queue.identity.spec, await queue.info())
            check_given_fields(spec.queue, queue.identity.spec, spec.queue_spec or {})
            await to_thread.run_sync(dry_run, files, spec, queue.identity.spec, notes.setdefault)
        source = StoredSource(
            container=container,
            name=name,
            id=fresh_id(),
            spec=spec.model_dump(mode="json"),
            incarnation=queue.identity.incarnation,
            durable=queue.identity.spec.durable,
            files=len(files.stats),
            nbytes=files.nbytes or 0,
            reading_rules=READING_RULES,
            inferred=inferred,
            progress=Progress(notes=list(notes)),
        )
        return source if await self._repository.create(source, list(files.stats)) else None

    def _find_files(self, spec: SourceSpec) -> FileSet:
        names = self._root.expand(spec.files)
        if len(names) > MAX_FILES:
            raise TooLarge(f"the patterns match {len(names)} files, and a source reads at most {MAX_FILES}")
        return FileSet.of(self._root.open, names)

    async def info(self, container: str, name: str) -> SourceInfo:
        return await self._info(await self._get(container, name))

    async def infos(self, container: str) -> list[SourceInfo]:
        return [await self._info(source) for source in await self._repository.all(container)]

    async def stop(self, container: str, name: str) -> SourceInfo:
        """Once this returns, the source adds no more records."""
        await self._stop(await self._get(container, name))
        return await self.info(container, name)

    async def delete(self, container: str, name: str) -> None:
        await self._delete(await self._get(container, name))

    async def _progress(self, source: StoredSource) -> Progress:
        """The count of records comes from the queue: a checkpoint may lag, and a runner also counts unsent ones."""
        running = self._running.get(source.id) if source.state == "running" else None
        progress: Progress = running[0].unsaved()["progress"] if running else source.progress
        with suppress(NotFound):
            if not source.announced and (queue := await self._queue_of(source)):
                return progress.model_copy(update={"records": (await queue.producer(source.producer)).next_offset})
        return progress

    async def _info(self, source: StoredSource) -> SourceInfo:
        if source.state != "running" and not source.announced:
            source = await self._announce(source)
        spec, progress = SourceSpec.parse(source.spec), await self._progress(source)
        return SourceInfo(
            **progress.model_dump(),
            name=source.name,
            container=source.container,
            spec=spec,
            state=source.state,
            producer=source.producer,
            files=source.files,
            bytes_total=spec.num_epochs and source.nbytes * spec.num_epochs,
            error=source.error,
        )

    async def _announce(self, source: StoredSource) -> StoredSource:
        close, error = source.spec["close"], source.error
        with suppress(NotFound):
            if queue := await self._queue_of(source):
                if source.state == "stopped":
                    await queue.claim_producer(source.producer, fresh_id())
                elif error is None:
                    await queue.finish_producer(source.producer)
                    if close or (close is None and queue.identity.spec.producers is None):
                        await queue.close(False, None)
                elif close is False:
                    await queue.report_error(source.producer, error.detail)
                else:
                    await queue.close(False, f"source {source.name!r} failed with {error.code}: {error.detail}")
        progress = (await self._progress(source)).model_copy(update={"current_files": []})
        changes = {"announced": True, "progress": progress, "checkpoint": None}
        return await self._repository.change(source, lambda _: True, **changes) or source

    def _runner(self, source: StoredSource, owner: str) -> SourceRunner:
        return SourceRunner(self._service, self._root.open, source, owner)

    async def _acquire(self, source: StoredSource) -> None:
        if self._root.allows_files:
            await super()._acquire(source)
        elif source.state == "running" and not self._leased:
            _log.warning("source %r cannot go on until the server is started with --data-root", source.name)


def _largest_record_asked_for(spec: SourceSpec) -> int:
    """Defaults are left out, since the caller did not choose them. The queue still refuses oversized records."""
    asked = [each for each in (spec, spec.reader) if each and "max_record_bytes" in each.model_fields_set]
    return max((each.max_record_bytes for each in asked), default=0)


def _check_takes_records(queue: QueueSpec, info: QueueInfo | None = None) -> None:
    """Its first enqueue would be refused too, but a source that fails closes its queue."""
    if info and not info.closed and any(MIX_PRODUCER.match(each.id) and not each.finished for each in info.producers):
        raise InvalidArgument(ONLY_ITS_MIX)
    if queue.pacing or (info and info.groups):
        raise InvalidArgument("a source gives single records, and its queue takes only groups")
