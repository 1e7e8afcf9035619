"""A file that is one JSON object, as records. It is copied and read twice, so that it never has to be in memory."""

import codecs
import tempfile
from collections.abc import Collection, Iterator
from itertools import repeat
from typing import IO, Any

from batchfeed.formats.data_file import DataFile, Place
from batchfeed.formats.json.layouts import ENVELOPES, Member, envelope_key, layout_of, outline
from batchfeed.formats.json.levels import path_of, size_of, with_parent
from batchfeed.formats.json.rows import row_tables
from batchfeed.formats.json.scanner import NotJson, Scanner, ValueTooLarge
from batchfeed.formats.streams import BLOCK_BYTES
from batchfeed.formats.table_records import listing
from batchfeed.formats.tables import Tables
from batchfeed.formats.text import Text, undecodable
from batchfeed.schema.base import brief
from batchfeed.schema.queue import MAX_COMPONENTS

_AS_TABLE = {"split": "pandas' columns and data", "columns": "columns", "keyed": "a record for each key"}
_COPY_IN_MEMORY_BYTES = 4 * BLOCK_BYTES


def document_tables(file: DataFile, text: Text) -> Tables:
    """The records have no lines of their own, so errors give the object's offset and the record's number."""
    start = text.ahead(0).place(0)
    with tempfile.SpooledTemporaryFile(_COPY_IN_MEMORY_BYTES) as copy:
        size = _copy(file, text, copy)
        try:
            yield from _Document(file, copy, size).tables(start.offset)
        except NotJson as error:
            raise file.damage(start, str(error)) from None
        except ValueTooLarge:
            raise file.oversized(start) from None


def _copy(file: DataFile, text: Text, copy: IO[bytes]) -> int:
    decoder = codecs.getincrementaldecoder("utf-8")()
    while True:
        piece = text.take(len(text.data))
        try:
            decoder.decode(piece.data)
        except UnicodeDecodeError as error:
            raise undecodable(file, piece.place(piece.data.rfind(b"\n", 0, error.start) + 1), piece.encoding) from None
        file.check_inflation(copy.tell())
        copy.write(piece.data)
        if not text.more():
            return copy.tell()


class _Document:
    def __init__(self, file: DataFile, copy: IO[bytes], size: int) -> None:
        self._file, self._copy, self._size = file, copy, size
        self._path = path_of(file)  # What is left of `--records` for each row.
        self._scanners: list[Scanner] = []
        self._repeated = 0  # The size of the fields that every row gets.

    def tables(self, offset: int) -> Tables:
        rows: list[Any] = []
        first = done = 0
        try:
            for row in self._rows():
                rows.append(row)
                size = sum(scanner.characters_read for scanner in self._scanners) - done
                if size + self._repeated * len(rows) >= BLOCK_BYTES:
                    self._file.fraction_read = (done := done + size) / self._size
                    yield from self._run(rows, Place(offset, "record", first + 1), size)
                    rows, first = [], first + len(rows)
        except (NotJson, ValueTooLarge):
            yield from self._run(rows, Place(offset, "record", first + 1), 0)
            raise
        self._file.fraction_read = 1.0
        yield from self._run(rows, Place(offset, "record", first + 1), self._size - done)

    def _run(self, rows: list[Any], first: Place, size: int) -> Tables:
        return row_tables(self._file, rows, first.after, size, self._path)

    def _scanner(self, offset: int = 0) -> Scanner:
        self._scanners.append(Scanner(self._copy, offset, self._file.options.max_record_bytes))
        return self._scanners[-1]

    def _items(self, member: Member) -> Iterator[Any]:
        return (item for _, item in self._scanner(member.offset).entries())

    def _rows(self) -> Iterator[Any]:
        file, scanner = self._file, Scanner(self._copy, 0, self._file.options.max_record_bytes)
        members = outline(scanner)
        if len(members) <= MAX_COMPONENTS and scanner.peek():
            return self._values()  # The object is only the first of several, and was too large to see past.
        if self._path and self._path[0] in members and members[self._path[0]].kind == "array":
            return self._level(members, self._path.pop(0))
        layout = layout_of(file, members)
        if layout == "record":
            lists = [key for key, member in members.items() if member.holds_objects]
            if not self._path and (lists or all(member.kind in ("array", "object") for member in members.values())):
                advice = f"; --records {lists[0]} gives one for each item of {brief(lists[0])}" if lists else ""
                file.note(f"it is one object, and so one record{advice}")
            return self._values()
        if layout == "envelope":
            key = str(envelope_key(members))
            file.note(f"its records are taken from {brief(key)}; --records . takes the object for one record")
            return self._items(members[key])
        other = next((each for each in ("keyed", "columns") if each != layout and each in file.layouts), None)
        advice = f", and --layout {other} reads it as {_AS_TABLE[other]}" if other else ""
        file.note(f"its object is read as {_AS_TABLE[layout]}; --records . takes it for one record{advice}")
        file.departs_from_release("its object is now a table, unless --records . is given")
        if layout == "keyed":
            return self._keyed()
        return self._split(members) if layout == "split" else self._columns(members)

    def _keeps(self, index: Member, columns: Collection[str]) -> bool:
        """Whether pandas' index becomes `key`. Row numbers do if the queue has it, as for a later shard."""
        return not index.counts_from_zero or ("key" in (self._file.components or ()) and "key" not in columns)

    def _values(self) -> Iterator[Any]:
        scanner = self._scanner()
        while scanner.peek():
            yield scanner.value()

    def _level(self, members: dict[str, Member], key: str) -> Iterator[Any]:
        """The other arrays are tables of their own, and an envelope's fields are about the file."""
        others = {} if key in ENVELOPES else {name: member for name, member in members.items() if name != key}
        if tables := [name for name, member in others.items() if member.kind == "array"]:
            self._file.note(f"beside {brief(key)} it has {listing(tables)}, which is left out")
        fields = {name: self._scanner(each.offset).value() for name, each in others.items() if name not in tables}
        self._repeated = size_of(fields)
        for item in self._items(members[key]):
            yield from with_parent(fields, [item], key)

    def _keyed(self) -> Iterator[Any]:
        scanner = self._scanner()
        for key, value in scanner.entries():
            yield from with_parent({"key": key}, [value], "value")
        if scanner.peek():
            raise NotJson("more follows the object that holds its records")

    def _columns(self, members: dict[str, Member]) -> Iterator[Any]:
        first = next(iter(members.values()))
        has_labels = first.kind == "object" and self._keeps(first, members)
        for entries in zip(*(self._scanner(member.offset).entries() for member in members.values()), strict=True):
            row = {name: value for name, (_, value) in zip(members, entries, strict=True)}
            yield from with_parent({"key": entries[0][0]}, [row], "") if has_labels else [row]

    def _split(self, members: dict[str, Member]) -> Iterator[Any]:
        names, index = list(map(str, self._items(members["columns"]))), members.get("index")
        if len(set(names)) < len(names):
            raise self._file.refusal(f"two of its columns have one name: {listing(names)}")
        if index and index.count != members["data"].count:
            raise NotJson(f"its index has {index.count} labels for {members['data'].count} rows")
        has_labels = index is not None and self._keeps(index, names)
        labels = self._items(members["index"]) if has_labels else repeat(None)
        for cells, label in zip(self._items(members["data"]), labels, strict=False):
            if not isinstance(cells, list) or len(cells) != len(names):
                raise NotJson(f"the row {brief(cells)} does not fit its {len(names)} columns")
            row = dict(zip(names, cells, strict=True))
            yield from with_parent({"key": label}, [row], "") if has_labels else [row]
