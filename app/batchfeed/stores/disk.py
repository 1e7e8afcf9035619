"""The data folder: its lock, the thread that does its I/O, and the space kept back for a full disk."""

import asyncio
import os
import shutil
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import filelock

from batchfeed.errors import InvalidArgument

_RESERVE_BYTES = 16 * 2**20

Result = TypeVar("Result")


class Disk:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._lock = filelock.FileLock(folder / "lock", blocking=False, thread_local=False)
        self._reserve = folder / "reserve"
        # One thread keeps the order of events: a queue's file is gone before its successor's is made.
        self._thread = ThreadPoolExecutor(1, "batchfeed-disk")
        self.unwritten_bytes = 0

    def run(self, work: Callable[[], Result]) -> asyncio.Future[Result]:
        return asyncio.get_running_loop().run_in_executor(self._thread, work)

    def queue_files(self) -> list[Path]:
        return sorted(self.folder.glob("*.sqlite"))

    @property
    def catalog_path(self) -> Path:
        return self.folder / "catalog.db"

    @property
    def has_data(self) -> bool:
        return bool(self.queue_files()) or self.catalog_path.exists()

    def path_for(self, incarnation: str) -> Path:
        return self.folder / f"{incarnation}.sqlite"

    @property
    def is_claimed(self) -> bool:
        return self._lock.is_locked

    def claim(self) -> None:
        try:
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._lock.acquire()
        except filelock.Timeout:
            raise InvalidArgument(
                f"the data folder {self.folder} is in use by another server; give each its own --data-dir"
            ) from None
        except OSError as error:
            raise InvalidArgument(f"the data folder {self.folder} cannot be used: {error.strerror}") from None

    def close(self) -> None:
        self._thread.shutdown()
        self._lock.release()

    def sync_folder(self) -> None:
        """Make a file's creation or removal outlast a power cut."""
        if os.name == "posix":
            descriptor = os.open(self.folder, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)

    def has_room_for(self, nbytes: int, log: Path) -> bool:
        """Records are written twice, to the log and then to the file, and are only taken while the reserve stands."""
        try:
            usage = shutil.disk_usage(self.folder)
            reserve = min(_RESERVE_BYTES, usage.total // 8)
            needed = 2 * (self.unwritten_bytes + nbytes) + (log.stat().st_size if log.exists() else 0) + reserve // 4
            if self._reserve.exists():
                return usage.free >= needed
            if usage.free < needed + reserve:
                return False
            with self._reserve.open("wb") as file:
                if hasattr(os, "posix_fallocate"):
                    os.posix_fallocate(file.fileno(), 0, reserve)
                else:
                    file.write(bytes(reserve))
        except OSError:
            self.release_reserve()
            return False
        return True

    def release_reserve(self) -> None:
        """Free the room that lets trainers' acknowledgements be written on a full disk."""
        with suppress(OSError):
            self._reserve.unlink()
