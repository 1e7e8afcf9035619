"""The files of one job, as they were when it began."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import IO, NamedTuple, Self

from batchfeed.errors import DataLoss
from batchfeed.formats.streams import Opener
from batchfeed.schema.base import printable


class Stamp(NamedTuple):
    """A pipe has neither a size nor a time."""

    name: str
    size: int | None = None
    modified_ns: int | None = None


class FileChanged(DataLoss):
    """Skipping does not get past this: the records that were counted may no longer be the file's."""


def _stamp(name: str, file: IO[bytes]) -> Stamp:
    if not file.seekable():
        return Stamp(name)
    status = os.fstat(file.fileno())
    return Stamp(name, status.st_size, status.st_mtime_ns)


@dataclass(frozen=True)
class FileSet:
    opener: Opener
    stamps: Sequence[Stamp]

    @classmethod
    def of(cls, opener: Opener, names: Iterable[str]) -> Self:
        """Every file is opened once, so that one which cannot be read stops the job before it starts."""
        stamps = []
        for name in names:
            with opener(name) as file:
                stamps.append(_stamp(name, file))
        return cls(opener, stamps)

    @property
    def nbytes(self) -> int | None:
        sizes = [stamp.size for stamp in self.stamps if stamp.size is not None]
        return sum(sizes) if len(sizes) == len(self.stamps) else None


def check_unchanged(stamp: Stamp, file: IO[bytes]) -> None:
    if (now := _stamp(stamp.name, file)) != stamp:
        how = "it has been written to" if now.size == stamp.size else f"it had {stamp.size} bytes, and has {now.size}"
        raise FileChanged(
            f"{stamp.name!r} has changed since reading began ({how}), so going on could skip or repeat records",
            file=printable(stamp.name),
        )
