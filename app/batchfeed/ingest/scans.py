"""Reading files before they are loaded: all of them if they fit a limit, and else parts from all over the set."""

import math
import re
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from typing import TypeVar

from batchfeed.errors import DataLoss, TooLarge
from batchfeed.formats.data_file import BadRecords, DataFile
from batchfeed.formats.files import open_file
from batchfeed.ingest.file_sets import FileSet
from batchfeed.schema.queue import QueueSpec
from batchfeed.schema.source import FileOptions

MIN_FILES = 8
_FILES_FOR_A_NOTE = 8
_MAX_FAULTS = 100  # A file's scan ends after this many in a row, since it may hold nothing else.

Item = TypeVar("Item")


@dataclass
class Scan:
    files: FileSet
    limit: int  # Of uncompressed bytes.
    seconds: float = math.inf
    on_progress: Callable[[int], None] = lambda _: None  # It is given `bytes_read`.
    bytes_read: int = 0  # Of the files as they are stored.
    is_partial: bool = False
    _noted: dict[str, set[str]] = field(default_factory=dict)  # For each kind of note, the files that have had it.

    def items(
        self,
        read: Callable[[DataFile], Generator[Item, None, None]],
        options: FileOptions,
        queue: QueueSpec | None,
        on_note: Callable[[str], None] = lambda _: None,
        inferred: bool = False,
    ) -> Generator[tuple[DataFile, Item | BadRecords | None], None, None]:
        """What `read` gives of each file, which may be left wherever it gives None. Damage ends a file."""
        self.bytes_read, left, deadline = 0, self.limit, time.monotonic() + self.seconds
        for name, share, is_needed in self._shares():
            if (left <= 0 and not is_needed) or (left < self.limit and time.monotonic() > deadline):
                self.is_partial = True
                continue
            note = partial(self._note, on_note, name)
            with open_file(self.files.opener, name, options, queue, note, inferred=inferred) as file:
                yield file, None
                with closing(self._until(file, read(file), min(share, left), deadline)) as items:
                    yield from ((file, item) for item in items)
                self.bytes_read, left = self.bytes_read + file.bytes_read, left - file.parsed_bytes

    def _note(self, on_note: Callable[[str], None], name: str, text: str) -> None:
        """A thousand shards that have the same note must not crowd out the others."""
        names = self._noted.setdefault(re.sub(r"\d+", "", text.removeprefix(repr(name))), set())
        if len(names) < _FILES_FOR_A_NOTE:
            names.add(name)
        on_note(text if name in names or not text.startswith(repr(name)) else "more files have notes like these")

    def _shares(self) -> Iterator[tuple[str, int, bool]]:
        """The files to read, each with its share of the limit and whether it is begun even if the limit is used up."""
        stats, total = [stat for stat in self.files.stats if stat.size != 0] or self.files.stats, self.files.nbytes
        fitting = 0 if total is None else len(stats) * self.limit // max(total, 1)
        chosen = stats[:: math.ceil(len(stats) / max(fitting, MIN_FILES))]
        self.is_partial |= len(chosen) < len(stats)
        share = self.limit if fitting >= len(stats) else self.limit // len(chosen)
        for index, stat in enumerate(chosen):
            yield stat.name, share, index % math.ceil(len(chosen) / MIN_FILES) == 0

    def _until(
        self, file: DataFile, items: Generator[Item, None, None], nbytes: int, deadline: float
    ) -> Generator[Item | BadRecords, None, None]:
        faults = 0
        try:
            for item in items:
                if item is None:
                    self.on_progress(self.bytes_read + file.bytes_read)
                    faults, is_enough = 0, file.parsed_bytes >= max(nbytes, 1) or time.monotonic() > deadline
                else:
                    yield item
                    faults += isinstance(item, BadRecords)
                    is_enough = faults > _MAX_FAULTS
                if is_enough:
                    self.is_partial = True
                    return
        except (DataLoss, TooLarge) as error:
            yield BadRecords(error, records=0)
        finally:
            items.close()
