"""The sizes that Arrow's messages claim. They are checked first, since Arrow allocates whatever they say."""

import io
import struct
from collections.abc import Callable, Iterator
from typing import IO, Any, NamedTuple

from batchfeed.formats.data_file import DataFile, Place

FILE_MAGIC = b"ARROW1"
CONTINUATION = b"\xff\xff\xff\xff"

_MAX_BATCH_RECORDS = 16  # A batch is held whole. It may take this many times the largest record.
_DICTIONARY_BATCH, _RECORD_BATCH = 2, 3


class Block(NamedTuple):
    """Where a message lies in an Arrow file."""

    offset: int
    header_bytes: int
    body_bytes: int


class CheckedStream(io.RawIOBase):
    """An Arrow stream, of which each message is checked before any of it is given."""

    def __init__(self, file: DataFile) -> None:
        self.place = Place(0)  # Of the latest message.
        self._file, self._stream = file, file.stream
        self._piece = memoryview(b"")
        self._later: list[bytes] = []

    def readable(self) -> bool:
        return True

    def read(self, size: int = -1, /) -> memoryview:
        if size and not self._piece:
            self._later = self._later or list(filter(None, self._message()))
            self._piece = memoryview(self._later.pop(0) if self._later else b"")
        data, self._piece = self._piece[:size], self._piece[size:]
        return data

    def _message(self) -> list[bytes]:
        """The next message's parts. A stream may end after any message, or with an empty one."""
        self.place = Place(self._stream.tell())
        if not self._stream.peek(1):
            return []
        prefix = self._read(4)
        prefix += self._read(4) if prefix == CONTINUATION else b""
        if not (size := int.from_bytes(prefix[-4:], "little")):
            if self._stream.read_exactly(2**12).strip(b"\0"):
                raise self._file.damage(self.place, "more follows the stream's end; give joined ones one by one")
            return []
        header = self._read(size)
        body = self._read(_Table.root(header).number(3, "<q"))
        _check_batch(self._file, self.place, header, len(body), lambda offset: body[offset : offset + 8])
        return [prefix, header, body]

    def _read(self, size: int) -> bytes:
        if size >= 0 and self._stream.could_reach(self._stream.tell() + size):
            _check_size(self._file, self.place, size, self._stream.stored_size or size)
            if len(data := self._stream.read_exactly(size)) == size:
                return data
        raise self._file.damage(self.place, "it is damaged or cut short inside a message")


def blocks_of(stored: IO[bytes]) -> tuple[list[Block], list[Block]]:
    """The dictionaries and the record batches of an Arrow file whose footer Arrow has accepted."""
    end = stored.seek(-4 - len(FILE_MAGIC), io.SEEK_END)
    size = _number("<I", stored.read(4), 0)
    footer = _Table.root(_read_at(stored, end - size, size))
    dictionaries, batches = (list(map(Block._make, footer.structs(field, "<qi4xq"))) for field in (2, 3))
    return dictionaries, batches


def check_block(file: DataFile, stored: IO[bytes], block: Block) -> None:
    place, body = Place(block.offset), block.offset + block.header_bytes
    if min(block) < 0 or body + block.body_bytes > stored.seek(0, io.SEEK_END):
        raise file.damage(place, "its footer points outside the file")
    _check_size(file, place, block.header_bytes + block.body_bytes, block.header_bytes + block.body_bytes)
    header = _read_at(stored, block.offset, block.header_bytes).removeprefix(CONTINUATION)[4:]
    _check_batch(file, place, header, block.body_bytes, lambda offset: _read_at(stored, body + offset, 8))


def _read_at(stored: IO[bytes], offset: int, size: int) -> bytes:
    stored.seek(offset)
    return stored.read(size)


def _check_batch(file: DataFile, place: Place, header: bytes, body_bytes: int, body_at: Callable[[int], bytes]) -> None:
    message = _Table.root(header)
    if (kind := message.number(1, "<B")) not in (_DICTIONARY_BATCH, _RECORD_BATCH):
        return
    batch = message.table(2) if kind == _RECORD_BATCH else message.table(2).table(1)
    # Nulls take no bytes, so the number of values counts too. A compressed buffer starts with its full size.
    values = max((length for length, _ in batch.structs(1, "<qq")), default=0)
    compressed = [offset for offset, size in batch.structs(2, "<qq") if size] if batch.has(3) else []
    inflated = sum(max(_number("<q", body_at(offset), 0), 0) for offset in compressed)
    _check_size(file, place, max(values, inflated), body_bytes)


def _check_size(file: DataFile, place: Place, size: int, stored: int) -> None:
    file.check_growth(place, "a batch", size, stored)
    if size > _MAX_BATCH_RECORDS * file.options.max_record_bytes:
        raise file.oversized(place, f"a batch is read whole, and 1/{_MAX_BATCH_RECORDS} of this one")


def _number(format: str, data: bytes, offset: int) -> int:
    if not 0 <= offset <= len(data) - struct.calcsize(format):
        raise ValueError("a message points outside itself")
    return int(struct.unpack_from(format, data, offset)[0])


class _Table:
    """A FlatBuffers table, since pyarrow shows none of these sizes. Fields are numbered as in Arrow's .fbs files."""

    def __init__(self, data: bytes, at: int) -> None:
        self._data, self._at, self._index = data, at, at - _number("<i", data, at)

    @classmethod
    def root(cls, data: bytes) -> "_Table":
        return cls(data, _number("<I", data, 0))

    def has(self, field: int) -> bool:
        return self._offset(field) != 0

    def number(self, field: int, format: str) -> int:
        return _number(format, self._data, self._at + self._offset(field)) if self.has(field) else 0

    def table(self, field: int) -> "_Table":
        return _Table(self._data, self._target(field))

    def structs(self, field: int, format: str) -> Iterator[Any]:
        start, size = self._target(field) + 4, struct.calcsize(format)
        count = _number("<I", self._data, start - 4) if self.has(field) else 0
        return struct.iter_unpack(format, self._data[start:][: size * min(count, (len(self._data) - start) // size)])

    def _offset(self, field: int) -> int:
        is_listed = 4 + 2 * field < _number("<H", self._data, self._index)
        return _number("<H", self._data, self._index + 4 + 2 * field) if is_listed else 0

    def _target(self, field: int) -> int:
        return self._at + self._offset(field) + self.number(field, "<I")
