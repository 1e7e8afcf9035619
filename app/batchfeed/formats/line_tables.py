"""Files with one record on each line: plain text, and the line loop that JSON Lines shares with it."""

from collections.abc import Callable, Sequence
from typing import Any

from batchfeed.formats.data_file import BadRecords, DataFile, Place
from batchfeed.formats.tables import CellGroup, Table, Tables
from batchfeed.formats.text import Piece, Text, first_invalid
from batchfeed.formats.value_cells import ValueCells

MakeTable = Callable[[Sequence[Any], Callable[[int], Place], int], Table]


def text_tables(file: DataFile) -> Tables:
    for piece in Text(file).lines():
        yield from parse_lines(file, piece, bytes.decode, _text_table)


class _Lines(ValueCells):
    def summarize(self) -> list[CellGroup]:
        """A line is text even if it says "nan"."""
        return [group._replace(dtype="text") for group in super().summarize()]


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
    return table.around(row, None if error is None else BadRecords(error, damaged))
