"""Reading and writing TFRecord files."""

import os
import zlib
from collections.abc import Generator, Iterator
from typing import IO, Self

import numpy as np

from batchfeed.errors import DataLoss, InvalidArgument
from batchfeed.formats.chunks import START, Chunk, Position, extended
from batchfeed.formats.compression import WINDOW_BITS
from batchfeed.formats.streams import Source, Stream, cannot_open, damage, open_stream, oversized
from batchfeed.formats.tfrecord import frames
from batchfeed.formats.tfrecord.frames import FRAME_BYTES, HEADER_BYTES, looks_like_tfrecord
from batchfeed.kernels.frames import HEADER, split_frames
from batchfeed.records.rows import offsets_of
from batchfeed.schema.base import brief
from batchfeed.schema.reader import MAX_RECORD_BYTES, ReaderSpec

_SUFFIXES = {".gz": "GZIP", ".gzip": "GZIP", ".z": "ZLIB", ".zz": "ZLIB", ".zlib": "ZLIB"}


def read_tfrecords(
    file: Source, compression: str | None = None, *, max_record_bytes: int = MAX_RECORD_BYTES
) -> Iterator[bytes]:
    """Each payload of a TFRecord file, which is a path or is open in binary mode.

    `compression` is "GZIP", "ZLIB" or "NONE", and is detected if absent. A cut or damaged file raises `DataLoss`,
    after the good records before the fault.
    """
    spec = ReaderSpec.parse({"kind": "tfrecord", "compression": compression, "max_record_bytes": max_record_bytes})
    with open_stream(file, spec.compression) as stream:
        for chunk in tfrecord_chunks(stream, START, spec.max_record_bytes):
            yield from chunk.values


def tfrecord_chunks(
    stream: Stream, start: Position = START, max_record_bytes: int = MAX_RECORD_BYTES, skip_damaged: bool = False
) -> Generator[Chunk, None, None]:
    """With `skip_damaged`, a bad payload is skipped. A bad length always ends the file: the next frame is lost."""
    offset, index = start
    data = b""
    while data := _with_whole_frame(stream, data, offset, max_record_bytes):
        payloads, damaged = split_frames(data, max_record_bytes)
        bounds = offsets_of(np.fromiter(map(len, payloads), np.int64, len(payloads)) + FRAME_BYTES)
        offsets, done = (bounds + offset).tolist(), 0
        for bad in [*damaged, len(payloads)]:
            if bad > done:
                yield Chunk(payloads[done:bad], offsets[done : bad + 1], index + done)
            if bad < len(payloads):
                error = damage(stream.name, offsets[bad], f"record {index + bad} fails its checksum")
                if not skip_damaged:
                    raise error
                yield Chunk([], [offsets[bad + 1]], index + bad + 1, error)
            done = bad + 1
        data, offset, index = data[bounds[-1] :], offsets[-1], index + len(payloads)


def _with_whole_frame(stream: Stream, data: bytes, offset: int, limit: int) -> bytes:
    """`data`, extended until it starts with a whole frame, or b"" at the end. The length is checked before reading."""
    data = _extended(stream, data, HEADER_BYTES, offset)
    if not data:
        return data
    if len(data) < HEADER_BYTES:
        raise damage(stream.name, offset, "it is cut short inside a record's header")
    if not looks_like_tfrecord(data):
        cause = "a record's length fails its checksum"
        raise damage(stream.name, offset, cause if offset else f"it is damaged or is no TFRecord file: {cause}")
    length, _ = HEADER.unpack_from(data)
    if stream.could_reach(offset + FRAME_BYTES + length):
        if length > limit:
            raise oversized(stream.name, offset, f"a record of {length} bytes", limit)
        data = _extended(stream, data, FRAME_BYTES + length, offset)
    if len(data) < FRAME_BYTES + length:
        raise damage(stream.name, offset, f"it is cut short inside a record of {length} bytes")
    return data


def _extended(stream: Stream, data: bytes, size: int, offset: int) -> bytes:
    """Like `extended`, but damage to the compressed stream is reported at the offset of the first record lost."""
    try:
        return extended(stream, data, size)
    except DataLoss as error:
        raise damage(stream.name, offset, str(error).partition(f"offset {error.details['offset']}: ")[2]) from None


class TFRecordWriter:
    """Writes a TFRecord file, which is complete once the writer is closed.

    `file` is a path, or a file open in binary mode, which is left open. `compression` is "GZIP", "ZLIB" or "NONE".
    If absent, it is GZIP for a path that ends in .gz or .gzip, and ZLIB for .z, .zz or .zlib.
    """

    def __init__(self, file: Source, compression: str | None = None) -> None:
        method: str | None = ReaderSpec.parse({"kind": "tfrecord", "compression": compression}).compression
        if method not in (None, "NONE", *WINDOW_BITS):
            raise InvalidArgument(f"TensorFlow reads no {method} files, so none are written; use GZIP or ZLIB")
        self._owns_file = isinstance(file, str | os.PathLike)
        if isinstance(file, str | os.PathLike):
            method = method or _SUFFIXES.get(os.path.splitext(file)[1].lower())
            try:
                self._file: IO[bytes] = open(file, "wb")  # noqa: SIM115
            except (OSError, ValueError) as error:
                raise cannot_open(os.fspath(file), error) from None
        else:
            self._file = file
        self._deflater = zlib.compressobj(wbits=WINDOW_BITS[method]) if method in WINDOW_BITS else None
        self._closed = False

    def write(self, record: bytes | bytearray | memoryview) -> None:
        if not isinstance(record, bytes | bytearray | memoryview):
            raise InvalidArgument(f"a record is bytes, such as make_example gives; got {brief(record)}")
        self._check_open()
        data = frames.frame(bytes(record))
        self._file.write(self._deflater.compress(data) if self._deflater else data)

    def flush(self) -> None:
        """Hand every record so far to the operating system."""
        self._check_open()
        if self._deflater:
            self._file.write(self._deflater.flush(zlib.Z_SYNC_FLUSH))
        self._file.flush()

    def close(self) -> None:
        if self._closed:
            return
        self._closed = True
        try:
            if self._deflater:
                self._file.write(self._deflater.flush())
            self._file.flush()
        finally:
            if self._owns_file:
                self._file.close()

    def _check_open(self) -> None:
        if self._closed:
            raise InvalidArgument("the writer is closed")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
