"""The files in a tar archive, in their order. Nothing is ever written under a member's name."""

import tarfile
from collections.abc import Iterator
from typing import Any, NamedTuple

from batchfeed.errors import BatchfeedError
from batchfeed.formats.data_file import DataFile, Place
from batchfeed.formats.streams import BLOCK_BYTES
from batchfeed.schema.base import brief

_MAX_HEADER_BYTES = 2**16  # For all the headers of one member, which hold long names and attributes.
_ERRORS = (tarfile.TarError, ValueError, IndexError, RecursionError)


class Member(NamedTuple):
    path: str
    offset: int
    size: int
    fault: str | None  # Why it is no ordinary file below the archive's top.


def is_tar(start: bytes) -> bool:
    return start[257:263] in (b"ustar\0", b"ustar ")


class _Forward:
    """The stream as `tarfile` wants it. `tarfile` trusts the size that a header claims, so reads have a budget."""

    def __init__(self, file: DataFile) -> None:
        self._stream = file.stream
        self.budget, self.last = _MAX_HEADER_BYTES, b""

    def tell(self) -> int:
        return self._stream.tell()

    def seek(self, offset: int) -> None:
        if offset < self.tell():
            raise tarfile.ReadError("a header has a negative size")
        self._stream.skip_to(offset)

    def read(self, size: int) -> bytes:
        if not 0 <= size <= self.budget:
            raise tarfile.ReadError(f"a header claims {size} bytes")
        self.budget -= size
        self.last = self._stream.read_exactly(size)
        return self.last


class Archive:
    def __init__(self, file: DataFile) -> None:
        self._file = file

    def members(self) -> Iterator[Member]:
        """All but folders. Call `content` before going on to the next."""
        file, offset = self._file, 0
        forward: Any = _Forward(file)
        try:
            archive: Any = tarfile.TarFile(fileobj=forward, encoding="utf-8", errors="backslashreplace")
            while info := archive.next():
                archive.members.clear()  # It would keep every header.
                offset, forward.budget = archive.offset, _MAX_HEADER_BYTES
                if info.size < 0:
                    raise tarfile.ReadError("a header has a negative size")
                if not info.isdir():
                    yield Member(info.name.removeprefix("./"), info.offset, info.size, _fault_of(info))
        except BatchfeedError:
            raise
        except _ERRORS as error:
            raise file.damage(Place(offset), f"the archive is damaged or cut short: {brief(str(error))}") from None
        # `tarfile` takes any header that it cannot read for the end.
        if forward.last != bytes(tarfile.BLOCKSIZE):
            raise file.damage(Place(offset), "the archive is damaged or cut short at a member's header")
        while rest := file.stream.read(BLOCK_BYTES):
            file.check_inflation(file.stream.tell() - offset)
            if rest.strip(b"\0"):
                raise file.damage(Place(offset), "more follows the archive's end; give joined archives one by one")

    def content(self, member: Member) -> bytes:
        if len(data := self._file.stream.read_exactly(member.size)) < member.size:
            raise self._file.damage(Place(member.offset), f"it is cut short inside {brief(member.path)}")
        return data


def _fault_of(info: tarfile.TarInfo) -> str | None:
    if info.name.startswith(("/", "\\")) or ".." in info.name.replace("\\", "/").split("/"):
        return "has a path that leads out of the archive"
    return None if info.isreg() and not info.issparse() else "is a link, a device or a sparse file"
