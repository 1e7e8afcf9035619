"""The files of one load or source, as they were when it began."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import IO, NamedTuple, Self

from batchfeed.errors import DataLoss
from batchfeed.formats.streams import Opener, StoredFile
from batchfeed.schema.base import printable


class FileStat(NamedTuple):
    """A pipe has neither a size nor a time. A file at a URL has a digest of its version for a time."""

    name: str
    size: int | None = None
    modified_ns: int | None = None


class FileChanged(DataLoss):
    """Raised even when errors are skipped, since the position no longer says which records have been read."""


def _stat(name: str, file: IO[bytes]) -> FileStat:
    if isinstance(file, StoredFile):
        return FileStat(name, file.size, file.version)
    if not file.seekable():
        return FileStat(name)
    status = os.fstat(file.fileno())
    return FileStat(name, status.st_size, status.st_mtime_ns)


@dataclass(frozen=True)
class FileSet:
    opener: Opener
    stats: Sequence[FileStat]

    @classmethod
    def of(cls, opener: Opener, names: Iterable[str]) -> Self:
        """Every file is opened once, so that one which cannot be read stops the work before it starts."""
        stats = []
        for name in names:
            with opener(name) as file:
                stats.append(_stat(name, file))
        return cls(opener, stats)

    @property
    def nbytes(self) -> int | None:
        sizes = [stat.size for stat in self.stats if stat.size is not None]
        return sum(sizes) if len(sizes) == len(self.stats) else None


def check_unchanged(stat: FileStat, file: IO[bytes]) -> None:
    if (now := _stat(stat.name, file)) != stat:
        how = "it has been written to" if now.size == stat.size else f"it had {stat.size} bytes, and has {now.size}"
        raise changed(stat.name, how)


def changed(name: str, how: str) -> FileChanged:
    message = f"{name!r} has changed since reading began ({how}), so going on could skip or repeat records"
    return FileChanged(message, file=printable(name))
