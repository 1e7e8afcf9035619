"""The open file of a work item. The cursor is only a cache: each read says where it starts, and may be repeated."""

import copy
import os
import threading
import weakref
from collections import deque
from collections.abc import Callable
from typing import IO, NamedTuple

from batchfeed.errors import BatchfeedError
from batchfeed.formats.chunks import Chunk, Position
from batchfeed.formats.record_kinds import Chunks, chunks_of, compression_of, key_of
from batchfeed.formats.streams import BLOCK_BYTES, Opener, open_stream
from batchfeed.schema.reader import ReaderSpec
from batchfeed.wire.readings import Reading


class ReadResult(NamedTuple):
    reading: Reading
    end: Position | None  # None once the item's end has been found.


class Cursor:
    def __init__(self, spec: ReaderSpec, item: bytes, opener: Opener) -> None:
        self._spec = spec
        self._item = item
        self._name = os.fsdecode(item)
        self._opener = opener
        # A cancelled caller leaves its thread running, so two reads can overlap.
        self._lock = threading.Lock()
        self._chunks: Chunks | None = None
        self._close: Callable[[], object] = lambda: None
        self._can_seek = False
        # Chunks stay until a read starts beyond them, since another server may win the race and take only a part.
        self._buffer: deque[Chunk] = deque()
        self._first = self._reached = Position()
        self._ended = False
        self._failure: BatchfeedError | None = None

    def read_buffered(self, start: Position, count: int, max_bytes: int) -> ReadResult | None:
        """Like `read`, but gives None instead of blocking."""
        if self._spec.kind == "identity":
            return ReadResult(Reading([self._item], [self._item]), None)
        if not self._lock.acquire(blocking=False):
            return None
        try:
            if self._chunks is None or not self._buffer:
                return None
            enough = self._buffer[0].first <= start.index <= self._reached.index - count
            return self._collect(start, count, max_bytes) if enough else None
        finally:
            self._lock.release()

    def read(self, start: Position, count: int, max_bytes: int) -> ReadResult:
        """Up to `count` records, or fewer once they reach `max_bytes`. An error is raised if no record precedes it."""
        with self._lock:
            far_ahead = self._can_seek and start.offset > self._reached.offset + BLOCK_BYTES
            if self._chunks is None or start.index < self._first.index or far_ahead:
                self._open(start)
            result = self._collect(start, count, max_bytes)
            if self._failure is not None and not result.reading.values:
                # The next read opens the file again, since it may have been repaired or completed by then.
                self._chunks = None
                raise copy.copy(self._failure)
            return result

    def _open(self, start: Position) -> None:
        self._close()
        self._chunks = None
        file = self._opener(self._name)
        try:
            stream = open_stream(file, compression_of(self._spec), name=self._name)
        except BaseException:
            file.close()
            raise
        self._close = weakref.finalize(self, file.close)
        self._chunks = _closing(chunks_of(self._spec, stream, start), file)
        self._can_seek = stream.compression == "NONE"
        self._buffer.clear()
        self._first = self._reached = start
        self._ended, self._failure = False, None

    def _collect(self, start: Position, count: int, max_bytes: int) -> ReadResult:
        reading, end, place = Reading([], []), start, 0
        while len(reading.values) < count and max_bytes > 0:
            if place == len(self._buffer) and not self._advance():
                return ReadResult(reading, None if self._ended else end)
            chunk = self._buffer[place]
            if chunk.end.index <= start.index:
                self._first = self._buffer.popleft().end
                continue
            first = max(start.index - chunk.first, 0)
            values = chunk.values[first : first + count - len(reading.values)]
            keys = (key_of(self._spec, self._name, chunk, index) for index in range(first, first + len(values)))
            reading.keys.extend(map(os.fsencode, keys))
            reading.values.extend(values)
            max_bytes -= sum(map(len, values)) + len(values) * len(self._item)
            end, place = chunk.position(first + len(values)), place + 1
        return ReadResult(reading, None if self._spec.kind == "whole_file" else end)

    def _advance(self) -> bool:
        assert self._chunks is not None
        try:
            if not self._ended and self._failure is None:
                self._buffer.append(next(self._chunks))
                self._reached = self._buffer[-1].end
                return True
        except StopIteration:
            self._ended = True
        except BatchfeedError as error:
            self._failure = copy.copy(error)
        except BaseException:
            self._chunks = None  # A generator that has raised would look like one that has reached the end.
            raise
        return False


def _closing(chunks: Chunks, file: IO[bytes]) -> Chunks:
    with file:
        yield from chunks
