"""The messages of an Arrow stream, each checked for size first, since Arrow allocates whatever they claim."""

import io
import struct
from collections.abc import Iterator

from batchfeed.formats.data_file import DataFile, Place

FILE_MAGIC = b"ARROW1"
CONTINUATION = b"\xff\xff\xff\xff"

_BOMB_RATIO = 1000
_MAX_BATCH_RECORDS = 16  # A batch is held whole. It may take this many times the largest record.
_DICTIONARY_BATCH, _RECORD_BATCH = 2, 3


class Messages(io.RawIOBase):
    """Arrow's file format is a stream between a mark and an index, so both are read alike, and from a pipe too."""

    def __init__(self, file: DataFile) -> None:
        self.place = Place(0)  # Of the latest message.
        self._file, self._stream = file, file.stream
        self._pieces, self._piece = self._checked_pieces(), memoryview(b"")

    def readable(self) -> bool:
        return True

    def read(self, size: int = -1, /) -> memoryview:
        if not self._piece and size:
            self._piece = memoryview(next(self._pieces, b""))
        data, self._piece = self._piece[:size], self._piece[size:]
        return data

    def _checked_pieces(self) -> Iterator[bytes]:
        stream = self._stream
        if is_file := stream.peek(len(FILE_MAGIC)) == FILE_MAGIC:
            stream.read_exactly(8)
            while stream.tell() < 64 and stream.peek(8) == bytes(8):
                stream.read_exactly(8)
        # A stream may end after any message. A file must end with an empty one.
        while is_file or stream.peek(1):
            self.place = Place(stream.tell())
            prefix = self._read(4)
            prefix += self._read(4) if prefix == CONTINUATION else b""
            if not (size := int.from_bytes(prefix[-4:], "little")):
                return self._check_end(is_file)
            header = self._read(size)
            try:
                message = _Table(header, _number("<I", header, 0))
                body = self._read(message.number(3, "<q"))
                self._check_inflated(message, body)
            except struct.error:
                raise self._file.damage(self.place, "a message is damaged") from None
            yield from filter(None, (prefix, header, body))
        return None

    def _check_end(self, is_file: bool) -> None:
        rest = self._stream.read_exactly(self._file.options.max_record_bytes)
        if not rest.endswith(FILE_MAGIC) if is_file else rest.strip(b"\0"):
            cause = (
                "its index is cut short" if is_file else "more follows the stream's end; give joined ones one by one"
            )
            raise self._file.damage(self.place, cause)

    def _read(self, size: int) -> bytes:
        if size >= 0 and self._stream.could_reach(self._stream.tell() + size):
            self._check_size(size, self._stream.stored_size or size)
            if len(data := self._stream.read_exactly(size)) == size:
                return data
        raise self._file.damage(self.place, "it is damaged or cut short inside a message")

    def _check_inflated(self, message: "_Table", body: bytes) -> None:
        if (kind := message.number(1, "<B")) not in (_DICTIONARY_BATCH, _RECORD_BATCH):
            return
        batch = message.table(2) if kind == _RECORD_BATCH else message.table(2).table(1)
        # Nulls take no bytes, so the number of values counts too. A compressed buffer starts with its full size.
        values = max((length for length, _ in batch.pairs(1)), default=0)
        buffers = [offset for offset, size in batch.pairs(2) if size and batch.has(3)]
        self._check_size(max(values, sum(max(_number("<q", body, offset), 0) for offset in buffers)), len(body))

    def _check_size(self, size: int, stored: int) -> None:
        limit = self._file.options.max_record_bytes
        if size > limit and size > _BOMB_RATIO * stored:
            raise self._file.oversized(self.place, f"a batch grows over {_BOMB_RATIO} times, and")
        if size > _MAX_BATCH_RECORDS * limit:
            raise self._file.oversized(self.place, f"a batch is read whole, and 1/{_MAX_BATCH_RECORDS} of this one")


def _number(format: str, data: bytes, offset: int) -> int:
    if offset < 0:
        raise struct.error("a negative offset")
    return int(struct.unpack_from(format, data, offset)[0])


class _Table:
    """A FlatBuffers table. pyarrow shows none of a message's sizes; the fields are numbered as in Message.fbs."""

    def __init__(self, data: bytes, at: int) -> None:
        self._data, self._at, self._index = data, at, at - _number("<i", data, at)

    def _offset(self, field: int) -> int:
        is_listed = 4 + 2 * field < _number("<H", self._data, self._index)
        return _number("<H", self._data, self._index + 4 + 2 * field) if is_listed else 0

    def has(self, field: int) -> bool:
        return self._offset(field) != 0

    def number(self, field: int, format: str) -> int:
        return _number(format, self._data, self._at + self._offset(field)) if self.has(field) else 0

    def _target(self, field: int) -> int:
        return self._at + self._offset(field) + self.number(field, "<I")

    def table(self, field: int) -> "_Table":
        return _Table(self._data, self._target(field))

    def pairs(self, field: int) -> Iterator[tuple[int, int]]:
        start = self._target(field) + 4
        count = _number("<I", self._data, start - 4) if self.has(field) else 0
        return struct.iter_unpack("<qq", self._data[start : start + 16 * count])
