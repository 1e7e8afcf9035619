"""Data folders in this process, where a kill is a copy of the folder taken while it is in use."""

import errno
import os
import shutil
import stat
import threading
from contextlib import asynccontextmanager, contextmanager

import numpy as np
import orjson
import pytest

from batchfeed.engine.registry import Service
from batchfeed.storage.budget import Budget
from batchfeed.storage.folder.storage import FolderStorage

_CHANGES = ("mkdir", "rmdir", "rename", "replace", "unlink", "pwrite", "pwritev", "fsync", "fdatasync")


async def started(folder):
    storage = FolderStorage(folder, Budget())
    service = Service(storage)
    service.storage = storage
    try:
        await service.start()
    except BaseException:
        await service.aclose()
        raise
    return service


@asynccontextmanager
async def serving(folder):
    service = await started(folder)
    try:
        yield service
    finally:
        await service.aclose()


def copy_of(folder, copy):
    """Without the reserve, which is large. It is taken again if a file went while it was being taken."""
    while True:
        try:
            return shutil.copytree(folder, copy, ignore=lambda *_: ["reserve"])
        except shutil.Error:
            shutil.rmtree(copy)


async def killed(service, copy):
    disk = service.storage.disk
    return await disk.run(lambda: copy_of(disk.folder, copy))


async def all_that_is_kept(service):
    """The catalog, and each queue's identity, statistics, state and records."""
    kept = {key: entry.value for key, entry in (await service.catalog.list()).items()}
    for place in await service.places():
        loader = (await service.queue(*place)).loader
        stored, core = loader.stored, (await loader.owner()).store.core
        state, runs = core.snapshot()
        entries, records = core.index.get(np.concatenate(runs)), []
        if len(entries):
            columns = (await stored.payloads.get(entries)).columns
            records = [part.copies() for column in columns for part in column.parts]
        kept[place] = (
            stored.identity,
            await stored.note("statistics"),
            orjson.dumps(state),
            entries["id"].tolist(),
            records,
        )
    return kept


async def kept_in(folder):
    async with serving(folder) as service:
        return await all_that_is_kept(service)


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def fingerprints(folder, pattern="**/*"):
    return {
        str(path.relative_to(folder)): (path.is_file() and (path.read_bytes(), path.stat().st_mtime_ns), mode(path))
        for path in folder.glob(pattern)
        if path.name != "lock" or path.stat().st_size
    }


@contextmanager
def before_each_change(step):
    """Calls `step` before every system call that changes or flushes a file, from whichever thread."""
    lock, is_inside = threading.RLock(), False

    def watched(call):
        def change(*arguments, **options):
            nonlocal is_inside
            with lock:
                if not is_inside:
                    is_inside = True
                    try:
                        step()
                    finally:
                        is_inside = False
                return call(*arguments, **options)

        return change

    with pytest.MonkeyPatch.context() as patch:
        for name in _CHANGES:
            if hasattr(os, name):
                patch.setattr(os, name, watched(getattr(os, name)))
        yield


@contextmanager
def kills(folder, scratch):
    """Gives a list that gets each state in which a kill could leave the folder."""
    copies, seen = [], []

    def step():
        if (present := fingerprints(folder, "**/[!r]*")) not in seen[-1:]:
            seen.append(present)
            copies.append(copy_of(folder, scratch / str(len(copies))))

    with before_each_change(step):
        yield copies


@contextmanager
def failing(number, code=errno.EIO):
    """The change with this number fails. Gives a list that has the error once it has."""
    count, errors = 0, []

    def step():
        nonlocal count
        if (count := count + 1) == number:
            errors.append(OSError(code, os.strerror(code)))
            raise errors[0]

    with before_each_change(step):
        yield errors
