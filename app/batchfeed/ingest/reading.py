"""Files as one stream of records, which sources, `batchfeed load` and `batchfeed inspect` all read.

The order depends on the files and the options alone: not on timing, nor on the sizes in which files are parsed.
That is what lets a count of records stand for a position.
"""

import hashlib
import threading
import time
from collections.abc import Generator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from pydantic import BaseModel

from batchfeed.errors import BatchfeedError, DataLoss
from batchfeed.formats.data_file import Fault
from batchfeed.ingest.file_sets import FileSet
from batchfeed.ingest.read_ahead import Job, Lane
from batchfeed.records.records import Records, joined
from batchfeed.schema.base import printable
from batchfeed.schema.queue import QueueSpec
from batchfeed.schema.source import FileOptions, Progress

STATE_VERSION = 1
RUN_BYTES = 2**20
# Records wait this long for others to join their run.
_LINGER_SECONDS = 0.05
_MAX_NOTES = 20
_MORE_NOTES = "there are more notes than these; `batchfeed inspect --all FILE` gives those of one file"


class _State(BaseModel):
    version: int = STATE_VERSION
    epoch: int = 0
    started: int = 0  # Files of this epoch.
    lanes: list[tuple[int, int, int]] = []  # Each one's file, records and skipped records.
    turn: int = 0
    taken: int = 0  # In this turn.
    records: int = 0
    skipped: int = 0
    skipped_files: int = 0
    first_skipped: str | None = None
    files_read: int = 0
    bytes_read: int = 0  # Of those files.
    notes: list[str] = []


def file_order(count: int, options: FileOptions, epoch: int) -> list[int]:
    """Sorted by a hash, which unlike a library's generator is the same in every release."""
    if not options.shuffle:
        return list(range(count))
    return sorted(range(count), key=lambda file: hashlib.sha256(f"{options.seed}/{epoch}/{file}".encode()).digest())


def start_of_epoch(epoch: int, records_in_each: int) -> dict[str, Any]:
    """The state from which a `Reading` begins with that epoch."""
    return _State(epoch=epoch, records=epoch * records_in_each).model_dump(mode="json")


class Reading:
    """Iterates over runs of records. After any run, `state()` is plain data from which another goes on.

    With `start`, the records before that one of the whole stream are dropped.
    """

    def __init__(
        self,
        files: FileSet,
        options: FileOptions,
        queue: QueueSpec,
        state: Mapping[str, Any] | None = None,
        start: int = 0,
        run_bytes: int | None = None,
    ) -> None:
        if state and state["version"] > STATE_VERSION:
            raise DataLoss("this position was saved by a later release of batchfeed")
        self._state = _State.model_validate(state or {})
        self._files, self._options, self._start = files, options, start
        self._run_bytes = run_bytes
        self.first_epoch_records: int | None = None  # Known once this reading has come to the end of that epoch.
        pool = ThreadPoolExecutor(options.parallel, thread_name_prefix="batchfeed-read")
        self._job = Job(files.opener, options, queue, self.note, pool, threading.Event())
        self._lanes = [(file, Lane(self._job, files.stamps[file], *counts)) for file, *counts in self._state.lanes]
        self._order = file_order(len(files.stamps), options, self._state.epoch)
        self._runs = self._gather()

    def __iter__(self) -> "Reading":
        return self

    def __next__(self) -> Records:
        return next(self._runs)

    def note(self, text: str) -> None:
        notes = self._state.notes
        if text not in notes and len(notes) <= _MAX_NOTES:
            notes.append(text if len(notes) < _MAX_NOTES else _MORE_NOTES)

    def state(self) -> dict[str, Any]:
        # A fault that fails the reading has not been got past, though the records before it may have just been given.
        skips = self._options.on_error == "skip"
        self._state.lanes = [(file, lane.records, lane.skipped if skips else 0) for file, lane in self._lanes]
        return self._state.model_dump(mode="json")

    def progress(self) -> Progress:
        counts = self._state.model_dump(include=set(Progress.model_fields))
        counts["bytes_read"] += sum(lane.bytes_read for _, lane in self._lanes)
        return Progress(**counts, current_files=[printable(lane.stamp.name) for _, lane in self._lanes])

    def interrupt(self) -> None:
        """Make a `next` that runs on another thread raise `Interrupted` soon."""
        self._job.interrupted.set()

    def close(self) -> None:
        self.interrupt()
        for _, lane in self._lanes:
            lane.close()
        self._job.pool.shutdown()

    def _gather(self) -> Generator[Records, None, None]:
        pieces: list[Records] = []
        nbytes, due, most_bytes = 0, 0.0, self._run_bytes or RUN_BYTES
        while lane := self._lane_in_turn():
            if pieces and (nbytes >= most_bytes or not lane.is_ready(max(due - time.monotonic(), 0))):
                yield joined(pieces)
                pieces, nbytes = [], 0
            try:
                piece = self._step(lane)
            except BatchfeedError:
                if pieces:
                    yield joined(pieces)
                raise
            if piece is not None:
                due = due if pieces else time.monotonic() + _LINGER_SECONDS
                pieces.append(piece)
                nbytes += piece.nbytes + len(piece)
        if pieces:
            yield joined(pieces)

    def _lane_in_turn(self) -> Lane | None:
        """An epoch's files all end before the next epoch's start."""
        state = self._state
        while self._options.num_epochs is None or state.epoch < self._options.num_epochs:
            while len(self._lanes) < self._options.parallel and state.started < len(self._order):
                self._lanes.append(self._next_file())
            if self._lanes:
                return self._lanes[state.turn][1]
            if not state.epoch:
                self.first_epoch_records = state.records
            state.epoch, state.started = state.epoch + 1, 0
            if not state.records:
                return None  # More epochs would give nothing either, and might do so for ever.
            self._order = file_order(len(self._order), self._options, state.epoch)
        return None

    def _next_file(self) -> tuple[int, Lane]:
        file = self._order[self._state.started]
        self._state.started += 1
        return file, Lane(self._job, self._files.stamps[file])

    def _step(self, lane: Lane) -> Records | None:
        state, block = self._state, self._options.block_length
        # A lane that is alone stays so until its file ends, and may as well give all that it has.
        item = lane.take(None if len(self._lanes) == 1 else block - state.taken)
        if isinstance(item, Records):
            before, state.records = state.records, state.records + len(item)
            state.taken += len(item)
            if state.taken >= block or len(self._lanes) == 1:
                state.turn, state.taken = (state.turn + 1) % len(self._lanes), 0
            return item.slice(max(self._start - before, 0), len(item)) if state.records > self._start else None
        if isinstance(item, Fault):
            if self._options.on_error == "fail":
                raise item.error
            state.first_skipped = state.first_skipped or str(item.error)
            state.skipped += item.records
            if item.records:
                return None
            state.skipped_files += 1
        self._end(lane)
        return None

    def _end(self, lane: Lane) -> None:
        """The next file takes the lane's place, and its turn."""
        state = self._state
        lane.close()
        state.files_read, state.taken = state.files_read + 1, 0
        state.bytes_read += lane.stamp.size or lane.bytes_read
        if state.started < len(self._order):
            self._lanes[state.turn] = self._next_file()
        else:
            del self._lanes[state.turn]
            state.turn %= max(len(self._lanes), 1)
