"""Files with one record on each line: plain text, and the line loop that JSON Lines shares with it."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from batchfeed.formats.data_file import BadRecords, DataFile, Place
from batchfeed.formats.tables import Table, Tables
from batchfeed.formats.text import NO_GUESSING, Piece, Text, first_invalid, undecodable
from batchfeed.formats.value_cells import TextCells

MakeTables = Callable[[Sequence[Any], Callable[[int], Place], int], Iterable[Table]]


def text_tables(file: DataFile) -> Tables:
    for piece in Text(file).lines():
        yield from parse_lines(file, piece, bytes.decode, _text_table)


def _text_table(lines: Sequence[Any], place: Callable[[int], Place], nbytes: int) -> list[Table]:
    return [Table(len(lines), ["text"], lambda _: TextCells(lines), place, nbytes, named=False)]


def parse_lines(file: DataFile, piece: Piece, parse: Callable[[bytes], Any], make: MakeTables) -> Tables:
    """Blank lines are no records. `parse` raises a `ValueError` that says what is wrong with a line."""
    values: list[Any] = []
    numbers: list[int] = []
    error, row, damaged = None, 0, 0
    for number, line in enumerate(() if piece.data.isspace() else piece.data.splitlines()):
        if line and not line.isspace():
            try:
                values.append(parse(line))
                numbers.append(number)
            except ValueError as wrong:
                damaged += 1
                is_text = first_invalid(line) is None
                if error is None:
                    place, row = piece.place_of_line(number), len(values)
                    error = file.damage(place, str(wrong)) if is_text else undecodable(file, place, piece.encoding)
                elif not is_text:
                    file.departs_from_release(NO_GUESSING, in_skipping=True)

    def tables(start: int, stop: int) -> Iterable[Table]:
        nbytes = len(piece.data) * (stop - start) // len(values) if values else len(piece.data)
        return make(values[start:stop], lambda row: piece.place_of_line(numbers[start + row]), nbytes)

    if error is not None:
        yield from tables(0, row)
        yield BadRecords(error, damaged)
    yield from tables(row, len(values))
