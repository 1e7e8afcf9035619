"""The five readers' kinds of record, as iterators that can start again at any record."""

import os
from collections.abc import Generator
from itertools import accumulate

from batchfeed.formats.chunks import START, Chunk, Position, extended
from batchfeed.formats.streams import BLOCK_BYTES, Stream, damage, oversized
from batchfeed.formats.tfrecord.files import tfrecord_chunks
from batchfeed.schema.reader import Compression, ReaderSpec

Chunks = Generator[Chunk, None, None]

_MAX_CHUNK_RECORDS = 2**16


def compression_of(spec: ReaderSpec) -> Compression | None:
    """A whole_file reader never decompresses: it gives each file as it is stored."""
    return "NONE" if spec.kind == "whole_file" else spec.compression


def chunks_of(spec: ReaderSpec, stream: Stream, start: Position = START, skip_damaged: bool = False) -> Chunks:
    if spec.kind == "identity":
        if not start.index:
            yield Chunk([os.fsencode(stream.name)], [0, 0], 0)
    elif spec.kind == "whole_file":
        if not start.index:
            yield _whole_file(stream, spec.max_record_bytes)
    elif spec.kind == "fixed_length":
        yield from _fixed_lengths(stream, spec, start.index)
    else:
        stream.skip_to(start.offset)
        if stream.tell() < start.offset:
            raise damage(stream.name, stream.tell(), f"it has shrunk: reading had reached offset {start.offset}")
        if spec.kind == "tfrecord":
            yield from tfrecord_chunks(stream, start, spec.max_record_bytes, skip_damaged)
        else:
            yield from _lines(stream, spec, start)


def key_of(spec: ReaderSpec, name: str, chunk: Chunk, index: int) -> str:
    if spec.kind == "tfrecord":
        return f"{name}:{chunk.offsets[index]}"
    if spec.kind in ("identity", "whole_file"):
        return name
    return f"{name}:{chunk.first + index + (spec.kind == 'text_line')}"


def _whole_file(stream: Stream, limit: int) -> Chunk:
    if (stream.stored_size or 0) > limit or len(data := extended(stream, b"", limit + 1)) > limit:
        raise oversized(stream.name, 0, "the file", limit)
    return Chunk([data], [0, len(data)], 0)


def _lines(stream: Stream, spec: ReaderSpec, start: Position) -> Chunks:
    offset, index = start
    limit = spec.max_record_bytes
    unended: list[bytes] = []
    while True:
        # No block is over the limit, so only a line that spans blocks can be.
        block = stream.read(min(BLOCK_BYTES // 4, limit))
        *lines, rest = block.split(b"\n")
        if stream.tell() - len(block) + len(lines[0] if lines else rest) - offset > limit:
            raise oversized(stream.name, offset, f"line {index + 1}", limit)
        if not block and b"".join(unended) not in (b"", b"\r"):
            lines = [b""]
        if lines:
            lines[0] = b"".join([*unended, lines[0]])
            unended = []
            offsets = list(accumulate([len(line) + 1 for line in lines], initial=offset))
            offsets[-1] = min(offsets[-1], stream.tell())
            skipped = max(spec.skip_header_lines - index, 0)
            if skipped < len(lines):
                yield Chunk([line.removesuffix(b"\r") for line in lines[skipped:]], offsets[skipped:], index + skipped)
            offset, index = offsets[-1], index + len(lines)
        if not block:
            return
        unended.append(rest)


def _fixed_lengths(stream: Stream, spec: ReaderSpec, index: int) -> Chunks:
    assert spec.record_bytes is not None
    size, hop = spec.record_bytes, spec.hop_bytes or spec.record_bytes
    needed = size + spec.footer_bytes
    if needed > spec.max_record_bytes:
        raise oversized(stream.name, spec.header_bytes, "a record with the footer", spec.max_record_bytes)
    # Overlapping records take more room than the bytes that they are cut from.
    most = min(max(BLOCK_BYTES // size, 1), _MAX_CHUNK_RECORDS)
    data = b""
    while True:
        offset = spec.header_bytes + index * hop
        stream.skip_to(offset)
        if not index and stream.tell() < offset:
            raise damage(stream.name, stream.tell(), f"it ends inside its header of {offset} bytes")
        data = extended(stream, data, needed)
        if len(data) < needed:
            return
        count = min((len(data) - needed) // hop + 1, most)
        values = [data[start : start + size] for start in range(0, count * hop, hop)]
        yield Chunk(values, range(offset, offset + (count + 1) * hop, hop), index)
        data, index = data[count * hop :], index + count
