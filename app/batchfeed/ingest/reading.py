"""Files as one stream of records, which sources, `batchfeed load` and `batchfeed inspect` all read.

The order depends on the files and the options alone: not on timing, nor on the sizes in which files are parsed.
So a count of records is enough to name a position.
"""

import hashlib
import threading
import time
from collections.abc import Generator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

from pydantic import BaseModel

from batchfeed.errors import BatchfeedError, DataLoss, InvalidArgument
from batchfeed.formats.data_file import BadRecords
from batchfeed.ingest.file_sets import FileSet
from batchfeed.ingest.read_ahead import PrefetchedFile, ReadContext
from batchfeed.records.records import Records, joined
from batchfeed.schema.base import printable
from batchfeed.schema.queue import QueueSpec
from batchfeed.schema.source import FileOptions, Progress

STATE_VERSION = 1
RUN_BYTES = 2**20
# A run is the records that one `next` gives. A short run waits this long for more records.
_LINGER_SECONDS = 0.05
_MAX_NOTES = 20
_MORE_NOTES = "there are more notes than these; `batchfeed inspect --all FILE` gives those of one file"


class _State(BaseModel):
    """The stored format of a position."""

    version: int = STATE_VERSION
    epoch: int = 0
    started: int = 0  # How many files of this epoch have been opened.
    lanes: list[tuple[int, int, int]] = []  # For each open file: its index, records read and records skipped.
    turn: int = 0  # Which of the open files gives records next.
    taken: int = 0  # How many records that file has given in this turn.
    records: int = 0
    skipped: int = 0
    skipped_files: int = 0
    first_skipped: str | None = None
    files_read: int = 0
    bytes_read: int = 0  # The size of the files that have been read to their end.
    notes: list[str] = []


def file_order(count: int, options: FileOptions, epoch: int) -> list[int]:
    """A shuffle sorts by a hash, which, unlike a library's random generator, is the same in every release."""
    if not options.shuffle:
        return list(range(count))
    return sorted(range(count), key=lambda file: hashlib.sha256(f"{options.seed}/{epoch}/{file}".encode()).digest())


def start_of_epoch(epoch: int, records_in_each: int) -> dict[str, Any]:
    """The state from which a `RecordStream` begins with that epoch."""
    return _State(epoch=epoch, records=epoch * records_in_each).model_dump(mode="json")


class RecordStream:
    """Iterates over runs of records, each of one epoch.

    After any run, `state()` is plain data from which another stream can go on. `start` counts from the beginning of
    the whole stream, and the records before it are dropped. `inferred` is as for a `DataFile`.
    """

    def __init__(
        self,
        files: FileSet,
        options: FileOptions,
        queue: QueueSpec,
        state: Mapping[str, Any] | None = None,
        start: int = 0,
        run_bytes: int | None = None,
        inferred: bool = False,
    ) -> None:
        if state and state["version"] > STATE_VERSION:
            raise DataLoss("this position was saved by a later release of batchfeed")
        self._state = _State.model_validate(state or {})
        self._files, self._options, self._start = files, options, start
        self._run_bytes = run_bytes
        self.first_epoch_records: int | None = None  # Known once this stream has come to the end of that epoch.
        # How the files read so far may have had other records for 0.1.0, whose counts are then no positions.
        self.departures: set[str] = set()
        pool = ThreadPoolExecutor(options.parallel, thread_name_prefix="batchfeed-read")
        self._context = ReadContext(
            files.opener, options, queue, self.note, self.departures.add, inferred, pool, threading.Event()
        )
        self._open_files = [self._open(*position) for position in self._state.lanes]
        self._order = file_order(len(files.stats), options, self._state.epoch)
        self._runs, self._lock = self._join_runs(), threading.Lock()

    def __iter__(self) -> "RecordStream":
        return self

    def __next__(self) -> Records:
        with self._lock:
            return next(self._runs)

    def note(self, text: str) -> None:
        notes = self._state.notes
        if text not in notes and len(notes) <= _MAX_NOTES:
            notes.append(text if len(notes) < _MAX_NOTES else _MORE_NOTES)

    def state(self) -> dict[str, Any]:
        # A bad record that fails the stream does not count as skipped, so that a resumed stream fails at it too.
        skips = self._options.on_error == "skip"
        self._state.lanes = [(index, file.records, file.skipped if skips else 0) for index, file in self._open_files]
        return self._state.model_dump(mode="json")

    def progress(self) -> Progress:
        counts = self._state.model_dump(include=set(Progress.model_fields))
        counts["bytes_read"] += sum(file.bytes_read for _, file in self._open_files)
        return Progress(**counts, current_files=[printable(file.stat.name) for _, file in self._open_files])

    def close(self) -> None:
        """A `next` that is running on another thread raises `Interrupted` soon, and is waited for."""
        self._context.interrupted.set()
        with self._lock:
            for _, file in self._open_files:
                file.close()
            self._context.pool.shutdown()

    def _join_runs(self) -> Generator[Records, None, None]:
        pieces: list[Records] = []
        nbytes, due, most_bytes = 0, 0.0, self._run_bytes or RUN_BYTES
        while file := self._file_in_turn():
            is_whole = nbytes >= most_bytes or (pieces and pieces[0].epoch != self._state.epoch)
            if pieces and (is_whole or not file.is_ready(max(due - time.monotonic(), 0))):
                yield joined(pieces)
                pieces, nbytes = [], 0
            try:
                piece = self._step(file)
            except BatchfeedError:
                if pieces:
                    yield joined(pieces)
                raise
            if piece is not None:
                due = due if pieces else time.monotonic() + _LINGER_SECONDS
                pieces.append(replace(piece, epoch=self._state.epoch))
                nbytes += piece.nbytes + len(piece)
        if pieces:
            yield joined(pieces)

    def _file_in_turn(self) -> PrefetchedFile | None:
        """All the files of an epoch are read to their end before the next epoch starts."""
        state = self._state
        while self._options.num_epochs is None or state.epoch < self._options.num_epochs:
            while len(self._open_files) < self._options.parallel and state.started < len(self._order):
                self._open_files.append(self._next_file())
            if self._open_files:
                return self._open_files[state.turn][1]
            if not state.epoch:
                self.first_epoch_records = state.records
            if not state.records and state.first_skipped:
                cause = f"every record was skipped. The first: {state.first_skipped}"
                raise InvalidArgument(cause, file=printable(self._files.stats[0].name))
            state.epoch, state.started = state.epoch + 1, 0
            if not state.records:
                return None  # More epochs would give nothing either, and might do so for ever.
            self._order = file_order(len(self._order), self._options, state.epoch)
        return None

    def _next_file(self) -> tuple[int, PrefetchedFile]:
        self._state.started += 1
        return self._open(self._order[self._state.started - 1])

    def _open(self, index: int, records: int = 0, skipped: int = 0) -> tuple[int, PrefetchedFile]:
        return index, PrefetchedFile(self._context, self._files.stats[index], records, skipped)

    def _step(self, file: PrefetchedFile) -> Records | None:
        state, block = self._state, self._options.block_length
        # When only one file is open, there is no other to take turns with, so it gives all that it has.
        item = file.take(None if len(self._open_files) == 1 else block - state.taken)
        if isinstance(item, Records):
            before, state.records = state.records, state.records + len(item)
            state.taken += len(item)
            if state.taken >= block or len(self._open_files) == 1:
                state.turn, state.taken = (state.turn + 1) % len(self._open_files), 0
            return item.slice(max(self._start - before, 0), len(item)) if state.records > self._start else None
        if isinstance(item, BadRecords):
            if self._options.on_error == "fail":
                raise item.error
            state.first_skipped = state.first_skipped or str(item.error)
            state.skipped += item.records
            if item.records:
                return None
            state.skipped_files += 1
        self._end(file)
        return None

    def _end(self, file: PrefetchedFile) -> None:
        """The next file takes the place and the turn of the one that has ended."""
        state = self._state
        file.close()
        state.files_read, state.taken = state.files_read + 1, 0
        state.bytes_read += file.stat.size or file.bytes_read
        if state.started < len(self._order):
            self._open_files[state.turn] = self._next_file()
        else:
            del self._open_files[state.turn]
            state.turn %= max(len(self._open_files), 1)
