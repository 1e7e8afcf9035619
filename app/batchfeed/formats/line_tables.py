"""Files with one record on each line, and the readers' raw records."""

from collections.abc import Callable, Sequence
from typing import Any

from batchfeed.formats.chunks import Chunk
from batchfeed.formats.data_file import DataFile, Fault, Place, place_in
from batchfeed.formats.record_kinds import key_of
from batchfeed.formats.tables import Finding, Table, Tables
from batchfeed.formats.text import Piece, Text, first_invalid
from batchfeed.formats.value_cells import ValueCells
from batchfeed.schema.base import printable
from batchfeed.schema.reader import ReaderSpec

MakeTable = Callable[[Sequence[Any], Callable[[int], Place], int], Table]


def text_tables(file: DataFile) -> Tables:
    for piece in Text(file).lines():
        yield from parse_lines(file, piece, bytes.decode, _text_table)


class _Lines(ValueCells):
    def survey(self) -> list[Finding]:
        """A line is text even if it says "nan"."""
        return [finding._replace(dtype="text") for finding in super().survey()]


def _text_table(lines: Sequence[Any], place: Callable[[int], Place], nbytes: int) -> Table:
    return Table(len(lines), ["text"], lambda _: _Lines(lines), place, nbytes, named=False)


def parse_lines(file: DataFile, piece: Piece, parse: Callable[[bytes], Any], make: MakeTable) -> Tables:
    """Blank lines are no records. `parse` raises a `ValueError` that says what is wrong with a line."""
    values: list[Any] = []
    numbers: list[int] = []
    error, row, damaged = None, 0, 0
    for number, line in enumerate(piece.data.splitlines()):
        if line and not line.isspace():
            try:
                values.append(parse(line))
                numbers.append(number)
            except ValueError as wrong:
                damaged += 1
                if error is None:
                    cause = str(wrong) if first_invalid(line) is None else piece.undecodable
                    error, row = file.damage(piece.place_of_line(number), cause), len(values)
    table = make(values, lambda row: piece.place_of_line(numbers[row]), len(piece.data))
    return table.around(row, None if error is None else Fault(error, damaged))


def raw_table(file: DataFile, reader: ReaderSpec, chunk: Chunk) -> Table:
    """A queue with one component gets the values alone."""

    def cells(name: str) -> ValueCells:
        if name == "value":
            return ValueCells(chunk.values)
        return ValueCells([key_of(reader, printable(file.name), chunk, row) for row in range(len(chunk.values))])

    alone = file.components is not None and len(file.components) == 1 and not file.options.columns
    return Table(
        len(chunk.values),
        ["value"] if alone and "key" not in (file.components or ()) else ["key", "value"],
        cells,
        lambda row: place_in(chunk, row),
        sum(map(len, chunk.values)) + len(chunk.values),
        named=False,
    )
