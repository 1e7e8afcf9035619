"""A load's records, with a running fingerprint of all that have been read.

A fingerprint covers records and not files, so it still matches after a file is moved or a later line is repaired.
"""

import hashlib
import os
import socket
import zlib
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from batchfeed.errors import BatchfeedError
from batchfeed.formats.table_records import normalized_name, setting_for
from batchfeed.ingest.file_sets import FileSet
from batchfeed.ingest.reading import RecordStream, file_order, start_of_epoch
from batchfeed.ingest.urls.names import is_url
from batchfeed.records.records import Records
from batchfeed.schema.queue import QueueSpec
from batchfeed.schema.source import FileOptions

# Two loads that begin with this many equal records are taken for the same one.
HEAD_RECORDS = 1024
# A checkpoint takes two small requests before each run, so runs are larger than a source's.
RUN_BYTES = 4 * 2**20


def digest_of(*facts: object) -> bytes:
    return hashlib.sha256(ascii(facts).encode()).digest()[:6]


def _path_digest(name: str) -> bytes:
    """This includes the host and the folder's inode, since a path may mean other data elsewhere."""
    if is_url(name):
        return digest_of(name)
    path = os.path.realpath(name)
    return digest_of(socket.gethostname(), path, os.stat(os.path.dirname(path)).st_ino)


class Prefix(NamedTuple):
    """The first records of a load: how many, and their digest."""

    records: int
    digest: bytes


@dataclass(frozen=True)
class Fingerprint:
    """Each part of each column has a running checksum, so the sizes in which records were read do not matter."""

    records: int
    checksums: dict[tuple[int, int], int]
    order: tuple[object, ...] = ()  # Later epochs repeat the first, so only their shuffle options count.

    @property
    def prefix(self) -> Prefix:
        return Prefix(self.records, digest_of(sorted(self.checksums.items()), self.order))


@dataclass(frozen=True)
class Run:
    """Records that lie all in the first epoch, or all after it."""

    start: Fingerprint
    records: Records
    columns: tuple[int, ...]  # The columns to add to the checksums.
    order: tuple[object, ...] = ()

    @cached_property
    def end(self) -> Fingerprint:
        return self.up_to(self.start.records + len(self.records))

    def up_to(self, count: int) -> Fingerprint:
        checksums = dict(self.start.checksums)
        for index in self.columns:
            column = self.records.columns[index].slice(0, count - self.start.records)
            parts = [[np.ascontiguousarray(column.lengths, "<i8").ravel()], *(rows.buffers() for rows in column.parts)]
            for part, buffers in enumerate(parts):
                checksum = checksums.get((index, part), 0)
                for buffer in buffers:
                    checksum = zlib.crc32(buffer, checksum)
                checksums[index, part] = checksum
        return Fingerprint(count, checksums, self.order)


class FingerprintedStream:
    """An error in the files looks like their end to `skip_to` and `peek_prefix`. Iterating raises it."""

    def __init__(self, files: FileSet, options: FileOptions, queue: QueueSpec, inferred: bool) -> None:
        self.files, self.options, self._queue, self.inferred = files, options, queue, inferred
        self._columns = _data_columns(queue, options)
        shuffles = options.shuffle and len(files.stats) > 1
        self._order = (options.seed, options.parallel, options.block_length, len(files.stats)) if shuffles else ()
        self.reading = RecordStream(files, options, queue, run_bytes=RUN_BYTES, inferred=inferred)
        self.position = Fingerprint(0, {})
        self.failure: BatchfeedError | None = None
        self.first = self.head = b""  # The digests of 1 and of HEAD_RECORDS records, once those have been read.
        self._first_epoch = file_order(len(files.stats), options, 0)
        self.paths = {index: _path_digest(stat.name) for index, stat in enumerate(files.stats) if stat.size}
        self._epoch_records: int | None = None
        self._ahead: deque[Records] = deque()

    def close(self) -> None:
        self.reading.close()

    def __iter__(self) -> Iterator[Run]:
        while run := self._take(None):
            yield run
        if self.failure:
            raise self.failure

    def skip_to(self, count: int) -> None:
        while self.position.records < count and self._take(count):
            self._skip_epochs(count)

    def peek_prefix(self, count: int) -> Prefix:
        """The first `count` records, or all if there are fewer. It reads ahead, and leaves the position as it is."""
        start, runs = self.position, []
        while self.position.records < count and (run := self._take(count)):
            runs.append(run.records)
        end, self.position = self.position, start
        self._ahead.extendleft(reversed(runs))
        return end.prefix

    def paths_read(self) -> tuple[bytes, ...]:
        """The files that have given records: the first, the one in turn, and then the others from the latest back."""
        state = self.reading.state()
        begun, lanes = self._first_epoch, state["lanes"]
        if not state["epoch"]:
            unread = {index for index, records, _ in lanes if not records}
            begun = [index for index in begun[: state["started"]] if index not in unread]
        begun = [index for index in begun if index in self.paths]
        in_turn = [index for index, _, _ in lanes[state["turn"] :][:1] if index in begun]
        return tuple(self.paths[index] for index in dict.fromkeys(begun[:1] + in_turn + begun[:-5:-1]))

    def _skip_epochs(self, count: int) -> None:
        """Jump over whole epochs without reading them, since an endless load may have gone through very many."""
        size, at = self._epoch_records, self.position.records
        if size and at > size and at >= HEAD_RECORDS:
            epoch = min(count // size, self.options.num_epochs or count)
            if epoch * size > at:
                self.close()
                state = start_of_epoch(epoch, size)
                self.reading = RecordStream(
                    self.files, self.options, self._queue, state, run_bytes=RUN_BYTES, inferred=self.inferred
                )
                self.position = replace(self.position, records=epoch * size)
                self._ahead.clear()

    def _take(self, stop: int | None) -> Run | None:
        if (records := self._next_records()) is None:
            return None
        start, size = self.position, self._epoch_records
        repeats = size is not None and start.records >= size
        limits = [limit - start.records for limit in (stop, None if repeats else size) if limit is not None]
        if (count := min([len(records), *limits])) < len(records):
            self._ahead.appendleft(records.slice(count, len(records)))
        records = records.slice(0, count)
        run = Run(start, records, (), self._order) if repeats else Run(start, records, self._columns)
        if not start.records:
            self.first = run.up_to(1).prefix.digest
        if start.records < HEAD_RECORDS <= run.end.records:
            self.head = run.up_to(HEAD_RECORDS).prefix.digest
        self.position = run.end
        return run

    def _next_records(self) -> Records | None:
        if self._ahead:
            return self._ahead.popleft()
        try:
            records = next(filter(len, self.reading), None)
        except BatchfeedError as error:
            records, self.failure = None, error
        self._epoch_records = self._epoch_records or self.reading.first_epoch_records
        return records


def _data_columns(queue: QueueSpec, options: FileOptions) -> tuple[int, ...]:
    """All columns but a reader's keys, which hold the files' paths and so may differ from run to run."""
    names = [setting_for(each.name, options.columns or {}) or each.name for each in queue.components]
    has_keys = options.reader is not None and len(names) > 1
    return tuple(index for index, name in enumerate(names) if not (has_keys and normalized_name(name) in ("key", "c0")))
