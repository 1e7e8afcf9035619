"""An open file on its way to becoming records, and the errors that point into it."""

import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import IO, NamedTuple, TypeVar

from batchfeed.errors import BatchfeedError, DataLoss, InvalidArgument, TooLarge
from batchfeed.formats.chunks import Chunk
from batchfeed.formats.streams import BLOCK_BYTES, Stream
from batchfeed.schema.base import printable
from batchfeed.schema.source import FileOptions, SourceSpec

# Archives hold numbers, or data that is compressed already. Only a decompression bomb grows by more than this.
_MAX_ARCHIVE_RATIO = 200
BOMB_RATIO = 1000  # For one column or batch, which may well be all one value.

SURVEY_BYTES = 2**30
SHORT_SURVEY_BYTES = 128 * 2**20

SURVEY_ALL = "--survey-bytes all"

Error = TypeVar("Error", bound=BatchfeedError)


def survey_limit(options: FileOptions, is_remote: bool) -> int:
    """The default is lower where the bytes must be fetched, or where a request to a server waits for the survey."""
    return options.survey_bytes or (
        SHORT_SURVEY_BYTES if is_remote or isinstance(options, SourceSpec) else SURVEY_BYTES
    )


class Place(NamedTuple):
    """Where a record is: its offset in the uncompressed file, and its line or row, counted from 1."""

    offset: int
    unit: str | None = None
    number: int = 0

    def after(self, rows: int) -> "Place":
        """The place of a later row that has no offset of its own."""
        return self._replace(number=self.number + rows)


def place_in(chunk: Chunk, index: int) -> Place:
    return Place(chunk.offsets[index], "record", chunk.first + index + 1)


class ColumnFault(NamedTuple):
    """A cell that does not fit. The cause ends in the advice that settles it, if there is any."""

    file: "DataFile"
    place: Place
    column: str
    cause: str


class BadRecords(NamedTuple):
    """A number of bad records, with the error of the first. The records after them can still be loaded."""

    error: BatchfeedError
    records: int = 1
    faults: tuple[ColumnFault, ...] = ()  # If cells do not fit: the first such cell of each column.


@dataclass
class DataFile:
    stored: IO[bytes]
    stream: Stream
    options: FileOptions
    # The shapes of the queue's components, by name, or None while they are being inferred.
    components: Mapping[str, tuple[int, ...] | None] | None
    on_note: Callable[[str], None]
    on_departure: Callable[[str], None]
    reopen: Callable[[], AbstractContextManager["DataFile"]]
    # Whether this load inferred the queue. Then nobody has chosen to leave out what the queue cannot hold.
    inferred: bool = False
    layouts: tuple[str, ...] = ()  # For a JSON object: the layout in which it is read, and the others that it fits.
    parsed_bytes: int = 0  # About how much has become records, uncompressed.
    fraction_read: float | None = None  # Set by formats that do not read `stream` from start to end.

    @property
    def name(self) -> str:
        return self.stream.name

    @property
    def bytes_read(self) -> int:
        if self.fraction_read is None:
            return self.stream.stored_position
        return int(self.fraction_read * (self.stream.stored_size or self.stream.stored_position))

    def note(self, text: str) -> None:
        self.on_note(f"{self.name!r}: {text}")

    def leave_out(self, what: str, keep: str = SURVEY_ALL) -> None:
        """For columns that the queue lacks. The note names no file, so that a thousand shards give one note."""
        if self.inferred:
            raise self.refusal(
                f"the queue has no component for {what}, of which the survey saw no value. To keep that, delete the "
                f"queue and pass {keep}; to go on without, pass --column NAME for each of the queue's components"
            )
        self.on_note(f"the queue has no component for {what}, so that is left out; a new queue would have it")

    def departs_from_release(self, how: str, in_skipping: bool = False) -> None:
        """Say that 0.1.0 may have counted this file's records otherwise, so that its counts are no positions here.

        `in_skipping` means that the two differ only in which records are bad, which shifts no count unless they skip.
        """
        if not in_skipping or self.options.on_error == "skip":
            self.on_departure(f"{self.name!r} is not read as batchfeed 0.1.0 read it: {how}")

    def error(self, kind: type[Error], place: Place, cause: str) -> Error:
        unit = f"{place.unit} {place.number}, " if place.unit else ""
        details: dict[str, object] = {"file": printable(self.name), "offset": place.offset}
        if place.unit in ("line", "row"):
            details[place.unit] = place.number
        return kind(f"{self.name!r}, {unit}offset {place.offset}: {cause}", **details)

    def damage(self, place: Place, cause: str) -> DataLoss:
        return self.error(DataLoss, place, cause)

    def refusal(self, cause: str) -> InvalidArgument:
        """An error about the whole file, which skipping does not get past."""
        return InvalidArgument(f"{self.name!r}: {cause}", file=printable(self.name))

    def oversized(self, place: Place, what: str = "a record") -> BatchfeedError:
        return self.error(TooLarge, place, f"{what} is larger than --max-record-bytes {self.options.max_record_bytes}")

    def check_inflation(self, size: int) -> None:
        """Refuse to go on unpacking a decompression bomb."""
        stored = self.stream.stored_size or self.stream.stored_position
        if size > max(self.options.max_record_bytes, _MAX_ARCHIVE_RATIO * stored):
            raise self.oversized(Place(size), f"it must be unpacked, grows over {_MAX_ARCHIVE_RATIO} times, and")

    def check_growth(self, place: Place, what: str, size: int, stored: int) -> None:
        """Refuse a part of the file by the size that it claims to unpack to."""
        if size > max(self.options.max_record_bytes, BOMB_RATIO * stored):
            raise self.oversized(place, f"{what} grows over {BOMB_RATIO} times, and")

    @contextmanager
    def seekable(self) -> Iterator[IO[bytes]]:
        """The uncompressed bytes, for a format that must seek. A pipe or a compressed file is first copied to disk."""
        if self.stream.compression == "NONE" and self.stream.stored_size is not None:
            self.stored.seek(0)
            yield self.stored
            return
        with tempfile.TemporaryFile() as copy:
            while block := self.stream.read(BLOCK_BYTES):
                self.check_inflation(copy.tell())
                copy.write(block)
            copy.seek(0)
            yield copy
