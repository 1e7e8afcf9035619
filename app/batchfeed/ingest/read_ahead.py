"""One open file of a `RecordStream`. Its next records are parsed ahead of time, on another thread."""

import threading
from collections.abc import Callable, Generator
from concurrent.futures import Executor, Future, wait
from contextlib import closing
from dataclasses import dataclass

from batchfeed.errors import DataLoss, TooLarge
from batchfeed.formats.data_file import BadRecords
from batchfeed.formats.files import open_file, records_in
from batchfeed.formats.streams import Opener
from batchfeed.ingest.file_sets import FileChanged, FileStat, check_unchanged
from batchfeed.records.records import Records
from batchfeed.schema.queue import QueueSpec
from batchfeed.schema.source import FileOptions

Item = Records | BadRecords


class Interrupted(Exception):
    """The stream was closed from another thread."""


@dataclass(frozen=True)
class ReadContext:
    """What all the open files of a stream share."""

    opener: Opener
    options: FileOptions
    queue: QueueSpec
    on_note: Callable[[str], None]
    on_departure: Callable[[str], None]
    inferred: bool
    pool: Executor
    interrupted: threading.Event


class PrefetchedFile:
    """To resume, it reads and drops the first `records` good records and `skipped` bad ones."""

    def __init__(self, context: ReadContext, stat: FileStat, records: int = 0, skipped: int = 0) -> None:
        self.stat, self.records, self.skipped = stat, records, skipped
        self.bytes_read = 0
        self._context = context
        self._items = self._read(records, skipped)
        self._rest: Records | None = None
        self._next: Future[tuple[Item, int] | None] | None = None
        self._read_ahead()

    def _read_ahead(self) -> None:
        # A pipe is not read ahead, since a thread that waits on one cannot be stopped.
        if self.stat.size is not None:
            self._next = self._context.pool.submit(next, self._items, None)

    def _read(self, records: int, skipped: int) -> Generator[tuple[Item, int], None, None]:
        context = self._context
        more = context.on_note, context.on_departure, context.inferred
        with open_file(context.opener, self.stat.name, context.options, context.queue, *more) as file:
            try:
                check_unchanged(self.stat, file.stored)
                with closing(records_in(file, context.queue)) as items:
                    for item in items:
                        if context.interrupted.is_set():
                            raise Interrupted
                        if isinstance(item, BadRecords):
                            if item.records > skipped:
                                yield item._replace(records=item.records - skipped), file.bytes_read
                            skipped = max(skipped - item.records, 0)
                        elif item is not None:
                            if len(item) > records:
                                check_unchanged(self.stat, file.stored)
                                yield item.slice(records, len(item)), file.bytes_read
                            records = max(records - len(item), 0)
                check_unchanged(self.stat, file.stored)
            except FileChanged:
                raise
            except (DataLoss, TooLarge) as error:
                check_unchanged(self.stat, file.stored)
                yield BadRecords(error, records=0), file.bytes_read

    def is_ready(self, seconds: float) -> bool:
        """Whether `take` can answer at once, after waiting that long for it."""
        return self._rest is not None or (self._next is not None and not wait([self._next], seconds).not_done)

    def take(self, most: int | None) -> Item | None:
        """Gives records, a fault, or None at the end. A fault that covers no records ends the file."""
        if self._rest is None:
            found = next(self._items, None) if self._next is None else self._next.result()
            if found is None:
                return None
            item, self.bytes_read = found
            self._read_ahead()
            if isinstance(item, BadRecords):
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
