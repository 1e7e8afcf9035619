"""Which of a CSV file's first rows is its header."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from batchfeed.errors import InvalidArgument
from batchfeed.formats.csv.number_spelling import ANY_NUMBER, MISSING, NON_FINITE_WORD
from batchfeed.formats.data_file import DataFile
from batchfeed.formats.table_records import find_name
from batchfeed.formats.text import Piece
from batchfeed.schema.base import brief

_MAX_PREAMBLE_ROWS = 20
_NAME = re.compile(r"[^\W\d][\w ./()%-]{0,60}")
# Traits that are common in values but rare in names: a sentence's end, many words, a file name, an address, a list.
_VALUE_TRAITS = [
    re.compile(trait)
    for trait in (r"\S[.!?]\Z| [!?]\Z", r"\A(?:\S++\s++){4}", r"\w\.[a-z]\w{1,3}\Z", r"://|\w@\w", r"\A\[")
]
_NUMBER = re.compile(ANY_NUMBER, re.ASCII)


class Row(NamedTuple):
    cells: list[str]
    start: int  # The index of the row's first line.
    stop: int

    @property
    def filled(self) -> list[int]:
        return [index for index, cell in enumerate(self.cells) if cell.strip()]


def usual_width(rows: Sequence[Row]) -> int:
    """The commonest number of cells. Later rows count double, since a title may have more rows than a short table."""
    widths = Counter(len(row.cells) for row in (*rows, *rows[len(rows) // 2 : -1]))
    return max(widths, key=lambda width: (widths[width], width))


def columns_of(rows: Sequence[Row], width: int) -> list[list[str]]:
    return [[row.cells[index].strip() for row in rows if index < len(row.cells)] for index in range(width)]


def find_header(file: DataFile, head: Piece, rows: Sequence[Row]) -> int | None:
    """None if the file surely has no header."""
    for index, row in enumerate(rows[:_MAX_PREAMBLE_ROWS] if file.components else ()):
        if all(find_name(name, row.cells) for name in file.components or ()):
            return index
    body = _Body(rows)
    index = body.header_index()
    header, cause = rows[index], None
    if not index and body.starts_with_a_record():
        file.note(f"it is taken to have no header; pass --header-line {header.start + 1} if that line is one")
        return None
    counts_columns = [cell for cell in header.cells if cell] == list(map(str, range(len(header.filled))))
    if (numbers := body.numbers_in(header)) and not counts_columns:
        cause = f"it has the number {brief(numbers[0])}"
    elif repeated := _repeated_name(header, rows[index + 1 :]):
        cause = f"{brief(repeated)} is a value further down as well"
    elif not body.has_names_over_numbers(header) and (value := body.value_in(index)):
        cause = f"{brief(value)} is like the values below it"
    elif index and rows[index - 1].stop == header.start and len(rows[index - 1].filled) == body.width - 1 > 1:
        cause = "the line above names all columns but one"
    if cause:
        advice = f"pass --header-line {header.start + 1} if it is, or --header-line 0 if there is none"
        raise file.error(InvalidArgument, head.place_of_line(header.start), f"is this the header? {cause}; {advice}")
    if not index and not body.has_names_over_numbers(header) and not body.has_labels:
        file.note(f"line {header.start + 1} is taken for the header; pass --header-line 0 if it is a record")
    return index


class _Body:
    """What the later rows are like. The header, and any title above it, are recognized by differing from them."""

    def __init__(self, rows: Sequence[Row]) -> None:
        self._rows, self.width = rows, usual_width(rows)
        later = [row for row in rows[len(rows) // 2 :] if len(row.cells) == self.width] or rows
        columns = columns_of(later, self.width)
        self._used = sum(map(any, columns))
        self._numeric = [index for index, cells in enumerate(columns) if _mostly_numbers(cells)]
        self._labels = [index for index, cells in enumerate(columns) if 2 * len(set(cells)) <= len(cells)]

    def numbers_in(self, row: Row) -> list[str]:
        return [row.cells[i] for i in self._numeric if i < len(row.cells) and _NUMBER.fullmatch(row.cells[i].strip())]

    @property
    def has_labels(self) -> bool:
        return bool(self._labels)

    def has_names_over_numbers(self, row: Row) -> bool:
        return not _are_blank(row, [index for index in self._numeric if index < len(row.cells)])

    def value_in(self, index: int) -> str | None:
        """A cell of that row that looks like a value: one of its column's labels, or of the same pattern as most."""
        row, below = self._rows[index], self._rows[index + 1 :]
        columns = columns_of([other for other in below if other.cells != row.cells], len(row.cells))
        for column in row.filled:
            cell, cells = row.cells[column].strip(), columns[column]
            alike = [sum(bool(trait.search(each)) for each in cells) for trait in _VALUE_TRAITS if trait.search(cell)]
            if (skeleton := _without_digits(cell)) != cell:
                alike.append(sum(_without_digits(each) == skeleton for each in cells))
            if (column in self._labels and cell in cells) or 2 * max(alike, default=0) > len(cells):
                return cell
        return None

    def starts_with_a_record(self) -> bool:
        """Whether the first row has an id, or only cells like those below. Numbers alone may be names, as years are."""
        row, numbers = self._rows[0], self.numbers_in(self._rows[0])
        columns = columns_of([other for other in self._rows[1:] if other.cells != row.cells], len(row.cells))
        texts = [(row.cells[index].strip(), columns[index]) for index in row.filled if row.cells[index] not in numbers]
        is_survey = all(cell.endswith("?") for cell, _ in texts)  # Or it has no text at all.
        has_id = any(_is_id(cell, cells) for cell, cells in texts) and len(numbers) == len(self._numeric)
        return len(row.filled) > 1 and not is_survey and (has_id or all(_is_like(*each) for each in texts))

    def header_index(self) -> int:
        rows = self._rows
        index = next((index for index, row in enumerate(rows[:_MAX_PREAMBLE_ROWS]) if self._fits(row)), 0)
        if index == 1 and rows[0].stop == rows[1].start:
            # If other rows are as wide as the first, it is not a title: the wider rows have delimiters in their cells.
            alike = sum(len(row.cells) == len(rows[0].cells) != self.width for row in rows[2:-1])
            index = 0 if 50 * alike > len(rows) or (len(rows[0].cells) == 1 and self.numbers_in(rows[1])) else 1
        # Notes above an exported table may be as wide as the table. A blank line then sets them apart.
        for after in range(index + 1, min(len(rows) - 1, _MAX_PREAMBLE_ROWS)):
            if rows[after].start > rows[after - 1].stop:
                return after if self._starts_the_table(after, rows[index]) else index
        return index

    def _fits(self, row: Row) -> bool:
        named = len(row.filled) + (row.filled[0] == 1)  # pandas leaves the name of its index out.
        return row.filled[-1] < self.width and len(row.cells) >= self._used and 2 * named > self._used

    def _starts_the_table(self, index: int, rival: Row) -> bool:
        row, below = self._rows[index], self._rows[index + 1 :]
        if not self._fits(row) or below[0].start > row.stop or not _are_names(row) or _repeated_name(row, below):
            return False
        if self._numeric:
            return set(self._numeric) <= set(row.filled) and not _are_blank(row, self._numeric)
        seen = columns_of(self._rows[:index], self.width), columns_of(below, self.width)
        new_labels = [i for i in self._labels if set(seen[1][i]).isdisjoint([*seen[0][i], *row.cells[i : i + 1]])]
        return bool(new_labels) or not _are_names(rival)


def _is_id(cell: str, cells: Sequence[str]) -> bool:
    """Whether the cell has a long number, and differs from all of its column in the digits alone."""
    return bool(re.search(r"\d{3}", cell)) and set(map(_without_digits, cells)) == {_without_digits(cell)}


def _is_like(cell: str, cells: Sequence[str]) -> bool:
    """Whether the cell is one of the column's labels, or looks like a value as most of the column does."""
    if (skeleton := _without_digits(cell)) != cell and 2 * sum(
        _without_digits(each) == skeleton for each in cells
    ) > len(cells):
        return True
    look_like_values = [any(trait.search(each) for trait in _VALUE_TRAITS) for each in (cell, *cells)]
    return (cell in cells and 2 * len(set(cells)) <= len(cells)) or (
        look_like_values[0] and 2 * sum(look_like_values[1:]) > len(cells)
    )


def _without_digits(cell: str) -> str:
    return re.sub(r"\d+", "#", cell)


def _are_names(row: Row) -> bool:
    return all(_NAME.fullmatch(row.cells[index].strip()) for index in row.filled)


def _are_blank(row: Row, columns: Sequence[int]) -> bool:
    return all(re.fullmatch(f"{MISSING}|{NON_FINITE_WORD}", row.cells[index].strip()) for index in columns)


def _mostly_numbers(cells: Sequence[str]) -> bool:
    return 2 * sum(bool(_NUMBER.fullmatch(cell)) for cell in cells) > sum(map(bool, cells))


def _repeated_name(header: Row, rows: Sequence[Row]) -> str | None:
    """A header cell that many rows have as a value too. One match may be chance, as in a column `word` of words."""
    others = [row.cells for row in rows if row.cells != header.cells and len(row.cells) == len(header.cells)]
    for index in header.filled:
        if 20 * (matches := sum(cells[index] == header.cells[index] for cells in others)) > len(others) and matches:
            return header.cells[index]
    return None
