"""One file of several that are read at once. It is parsed a run ahead, on another thread."""

import threading
from collections.abc import Callable, Generator
from concurrent.futures import Executor, Future, wait
from contextlib import closing
from dataclasses import dataclass

from batchfeed.errors import DataLoss, TooLarge
from batchfeed.formats.data_file import Fault
from batchfeed.formats.files import open_file, records_in
from batchfeed.formats.streams import Opener
from batchfeed.ingest.file_sets import FileChanged, Stamp, check_unchanged
from batchfeed.records.records import Records
from batchfeed.schema.queue import QueueSpec
from batchfeed.schema.source import FileOptions

Item = Records | Fault


class Interrupted(Exception):
    """The reading was closed from another thread."""


@dataclass(frozen=True)
class Job:
    """What all lanes share."""

    opener: Opener
    options: FileOptions
    queue: QueueSpec
    on_note: Callable[[str], None]
    pool: Executor
    interrupted: threading.Event


class Lane:
    """It starts after `records` records and `skipped` skipped ones, which are read again and dropped."""

    def __init__(self, job: Job, stamp: Stamp, records: int = 0, skipped: int = 0) -> None:
        self.stamp, self.records, self.skipped = stamp, records, skipped
        self.bytes_read = 0
        self._job = job
        self._items = self._read(records, skipped)
        self._rest: Records | None = None
        self._next: Future[tuple[Item, int] | None] | None = None
        self._read_ahead()

    def _read_ahead(self) -> None:
        # A thread that waits on a pipe could not be stopped.
        if self.stamp.size is not None:
            self._next = self._job.pool.submit(next, self._items, None)

    def _read(self, records: int, skipped: int) -> Generator[tuple[Item, int], None, None]:
        job = self._job
        with open_file(job.opener, self.stamp.name, job.options, job.queue, job.on_note) as file:
            try:
                check_unchanged(self.stamp, file.stored)
                with closing(records_in(file, job.queue)) as items:
                    for item in items:
                        if job.interrupted.is_set():
                            raise Interrupted
                        if isinstance(item, Fault):
                            if item.records > skipped:
                                yield item._replace(records=item.records - skipped), file.bytes_read
                            skipped = max(skipped - item.records, 0)
                        elif item is not None:
                            if len(item) > records:
                                check_unchanged(self.stamp, file.stored)
                                yield item.slice(records, len(item)), file.bytes_read
                            records = max(records - len(item), 0)
                check_unchanged(self.stamp, file.stored)
            except FileChanged:
                raise
            except (DataLoss, TooLarge) as error:
                check_unchanged(self.stamp, file.stored)
                yield Fault(error, records=0), file.bytes_read

    def is_ready(self, seconds: float) -> bool:
        """Whether `take` can answer at once, after waiting that long for it."""
        return self._rest is not None or (self._next is not None and not wait([self._next], seconds).not_done)

    def take(self, most: int | None) -> Item | None:
        """Some records, or a fault, or None at the end. A fault of no records has ended the file."""
        if self._rest is None:
            found = next(self._items, None) if self._next is None else self._next.result()
            if found is None:
                return None
            item, self.bytes_read = found
            self._read_ahead()
            if isinstance(item, Fault):
                self.skipped += item.records
                return item
            self._rest = item
        records, count = self._rest, min(len(self._rest), most or len(self._rest))
        self._rest = records.slice(count, len(records)) if count < len(records) else None
        self.records += count
        return records.slice(0, count)

    def close(self) -> None:
        if self._next is not None and not self._next.cancel():
            wait([self._next])
        self._items.close()
