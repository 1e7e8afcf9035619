"""The sources of a store. Any of its servers shows or stops one, and takes up one whose server has died."""

import asyncio
import logging
from contextlib import suppress

from batchfeed.engine.queue import QueueService
from batchfeed.engine.registry import Service
from batchfeed.errors import BatchfeedError, NotFound, SpecMismatch, TooLarge
from batchfeed.ingest.data_root import DataRoot
from batchfeed.ingest.file_sets import FileSet
from batchfeed.ingest.planning import check_given_fields, infer_queue, rehearse
from batchfeed.ingest.sources.runner import LEASE_SECONDS, PASSING, Runner, patiently
from batchfeed.ingest.sources.state import Ledger, Saved
from batchfeed.protocol import fresh_id
from batchfeed.schema.source import Progress, SourceInfo, SourceSpec

_log = logging.getLogger("batchfeed")

MAX_FILES = 200_000
SCAN_SECONDS = 2.0
_RELEASE_SECONDS = 0.5


class Sources:
    def __init__(self, service: Service, data_root: DataRoot) -> None:
        self._service, self._root = service, data_root
        self._ledger = Ledger(service.catalog)
        # Where no other server can use the store, an owner that is not running here is dead.
        self._leased = service.catalog.shared
        self._running: dict[str, tuple[Runner, asyncio.Task[None]]] = {}
        self._scanning: asyncio.Task[None] | None = None
        self._closed = False

    def start(self) -> None:
        self._scanning = asyncio.create_task(self._keep_scanning())

    async def aclose(self) -> None:
        self._closed = True
        runners = [runner for runner, _ in self._running.values()]
        await _cancel(self._scanning, *(task for _, task in self._running.values()))
        with suppress(TimeoutError):
            async with asyncio.timeout(_RELEASE_SECONDS):
                await asyncio.gather(*(runner.release() for runner in runners))

    async def put(self, container: str, name: str, spec: SourceSpec) -> tuple[SourceInfo, bool]:
        """The source, and whether this call created it. One whose queue is gone gives way to the new one."""
        while True:
            if saved := await self._ledger.get(container, name):
                if await self._queue_of(saved):
                    break
                await self._delete(saved)
            self._service.limits.check_room("sources", len(await self._ledger.all(container)))
            if saved := await self._create(container, name, spec):
                await self._take_up(saved)
                return await self._info(saved), True
        if differences := SourceSpec.parse(saved.spec).differences(spec):
            raise SpecMismatch(
                f"source {name!r} exists with another spec: {'; '.join(differences.values())}", fields=list(differences)
            )
        if self._root.folder is not None:
            await self._take_up(saved)  # The call that created it may have failed just before this.
        return await self._info(saved), False

    async def _create(self, container: str, name: str, spec: SourceSpec) -> Saved | None:
        self._service.limits.check_size("record_bytes", _largest_record_asked_for(spec), "max_record_bytes")
        files, notes = await asyncio.to_thread(self._find_files, spec), dict[str, None]()
        try:
            queue = await self._service.queue(container, spec.queue)
        except NotFound:
            wanted = await asyncio.to_thread(infer_queue, files, spec, spec.queue_spec or {}, notes.setdefault)
            await asyncio.to_thread(rehearse, files, spec, wanted)
            queue = await self._service.create_queue(container, spec.queue, wanted)
        else:
            check_given_fields(spec.queue, queue.identity.spec, spec.queue_spec or {})
            await asyncio.to_thread(rehearse, files, spec, queue.identity.spec)
        saved = Saved(
            container=container,
            name=name,
            id=fresh_id(),
            spec=spec.model_dump(mode="json"),
            incarnation=queue.identity.incarnation,
            durable=queue.identity.spec.durable,
            files=len(files.stamps),
            nbytes=files.nbytes or 0,
            progress=Progress(notes=list(notes)),
        )
        return saved if await self._ledger.create(saved, list(files.stamps)) else None

    def _find_files(self, spec: SourceSpec) -> FileSet:
        names = self._root.expand(spec.files)
        if len(names) > MAX_FILES:
            raise TooLarge(f"the patterns match {len(names)} files, and a source reads at most {MAX_FILES}")
        return FileSet.of(self._root.open, names)

    async def info(self, container: str, name: str) -> SourceInfo:
        return await self._info(await self._get(container, name))

    async def infos(self, container: str) -> list[SourceInfo]:
        return [await self._info(saved) for saved in await self._ledger.all(container)]

    async def stop(self, container: str, name: str) -> SourceInfo:
        """Once this returns, the source adds no more records."""
        await self._stop(await self._get(container, name))
        return await self.info(container, name)

    async def delete(self, container: str, name: str) -> None:
        await self._delete(await self._get(container, name))

    async def _get(self, container: str, name: str) -> Saved:
        if saved := await self._ledger.get(container, name):
            return saved
        raise NotFound(f"there is no source {name!r} in container {container!r}")

    async def _stop(self, saved: Saved) -> None:
        runner, task = self._running.get(saved.id, (None, None))
        progress = runner.progress if runner else saved.progress
        await self._ledger.change(saved, lambda now: now.state == "running", state="stopped", progress=progress)
        await _cancel(task)
        if ended := await self._ledger.change(saved, lambda now: not now.announced):
            await self._announce(ended)

    async def _delete(self, saved: Saved) -> None:
        await self._stop(saved)
        await self._ledger.remove(saved)

    async def _queue_of(self, saved: Saved) -> QueueService | None:
        with suppress(NotFound):
            queue = await self._service.queue(saved.container, saved.spec["queue"])
            if queue.identity.incarnation == saved.incarnation:
                return queue
        return None

    async def _progress(self, saved: Saved) -> Progress:
        """The count of records is the queue's, which a checkpoint may be behind and a waiting run ahead of."""
        running = self._running.get(saved.id) if saved.state == "running" else None
        progress = running[0].progress if running else saved.progress
        with suppress(NotFound):
            if not saved.announced and (queue := await self._queue_of(saved)):
                return progress.model_copy(update={"records": (await queue.producer(saved.producer)).next_offset})
        return progress

    async def _info(self, saved: Saved) -> SourceInfo:
        if saved.state != "running" and not saved.announced:
            saved = await self._announce(saved)
        spec, progress = SourceSpec.parse(saved.spec), await self._progress(saved)
        return SourceInfo(
            **progress.model_dump(),
            name=saved.name,
            container=saved.container,
            spec=spec,
            state=saved.state,
            producer=saved.producer,
            files=saved.files,
            bytes_total=spec.num_epochs and saved.nbytes * spec.num_epochs,
            error=saved.error,
        )

    async def _announce(self, saved: Saved) -> Saved:
        """Tell the queue of a source's end. Whoever first finds that undone does it, so a crash cannot skip it."""
        close = saved.spec["close"]
        with suppress(NotFound):
            if queue := await self._queue_of(saved):
                if saved.state == "stopped":
                    await queue.claim_producer(saved.producer, fresh_id())
                elif saved.error is None:
                    await queue.finish_producer(saved.producer)
                    if close or (close is None and queue.identity.spec.producers is None):
                        await queue.close(False, None)
                elif close is False:
                    await queue.report_error(saved.producer, saved.error.detail)
                else:
                    await queue.close(
                        False, f"source {saved.name!r} failed with {saved.error.code}: {saved.error.detail}"
                    )
        progress = (await self._progress(saved)).model_copy(update={"current_files": []})
        changes = {"announced": True, "progress": progress, "checkpoint": None}
        return await self._ledger.change(saved, lambda _: True, **changes) or saved

    async def _keep_scanning(self) -> None:
        await patiently(self.scan)
        while self._leased:
            await asyncio.sleep(SCAN_SECONDS)
            with suppress(*PASSING):
                await self.scan()

    async def scan(self) -> None:
        """Take up the sources that nobody runs."""
        for saved in await self._ledger.all():
            try:
                await self._attend_to(saved)
            except PASSING:
                raise
            except BatchfeedError as error:  # One source's trouble must not keep the others from running.
                _log.error("source %r cannot go on: %s", saved.name, error)

    async def _attend_to(self, saved: Saved) -> None:
        if saved.state != "running":
            if not saved.announced:
                await self._announce(saved)
        elif self._root.folder is not None:
            await self._take_up(saved)
        elif not self._leased:
            _log.warning("source %r cannot go on until the server is started with --data-root", saved.name)

    async def _take_up(self, saved: Saved) -> None:
        if self._closed or saved.id in self._running:
            return
        now, owner = await self._ledger.catalog.now() if self._leased else 0.0, fresh_id()

        def is_free(found: Saved) -> bool:
            unowned = found.owner is None or not self._leased or found.lease_until <= now
            return found.state == "running" and unowned and found.id not in self._running

        if not is_free(saved):
            return
        taken = await self._ledger.change(saved, is_free, owner=owner, lease_until=now and now + LEASE_SECONDS)
        if taken and not self._closed:
            runner = Runner(self._service, self._ledger, self._root.open, taken, owner, self._leased)
            self._running[saved.id] = runner, asyncio.create_task(self._run(saved, runner))

    async def _run(self, saved: Saved, runner: Runner) -> None:
        try:
            await runner.run()
            # Read back, since the answer to the runner's last save may have been lost.
            ended = await patiently(lambda: self._ledger.change(saved, lambda now: now.state != "running"))
            if ended and ended.error:
                _log.warning("source %r failed: %s", ended.name, ended.error.detail)
            if ended and not ended.announced:
                await patiently(lambda: self._announce(ended))
        finally:
            if self._running.get(saved.id, (None,))[0] is runner:
                del self._running[saved.id]


def _largest_record_asked_for(spec: SourceSpec) -> int:
    """The defaults are not the caller's doing, and a record that is too large is still refused by its queue."""
    asked = [each for each in (spec, spec.reader) if each and "max_record_bytes" in each.model_fields_set]
    return max((each.max_record_bytes for each in asked), default=0)


async def _cancel(*tasks: asyncio.Task[None] | None) -> None:
    running = [task for task in tasks if task is not None]
    for task in running:
        task.cancel()
    await asyncio.gather(*running, return_exceptions=True)
