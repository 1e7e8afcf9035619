"""How a CSV file is laid out, worked out from its first lines: the delimiter, the header and the decimal mark."""

import csv
import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import takewhile
from typing import NamedTuple

from batchfeed.errors import InvalidArgument
from batchfeed.formats.data_file import DataFile
from batchfeed.formats.number_spelling import ANY_NUMBER, decimal_marks
from batchfeed.formats.table_records import find_name
from batchfeed.formats.text import Piece
from batchfeed.schema.base import brief

_DELIMITERS = "\t;,|"
_MAX_ROWS = 500
_MAX_LINE_BYTES = 2**20
_MAX_PREAMBLE_ROWS = 20
_SEPARATOR_LINE = re.compile(r'"?sep=([^"\w])"?\s*', re.ASCII)
_NUMBER = re.compile(ANY_NUMBER, re.ASCII)


class Row(NamedTuple):
    cells: list[str]
    start: int  # Lines before it.
    stop: int

    @property
    def filled(self) -> list[int]:
        return [index for index, cell in enumerate(self.cells) if cell.strip()]


@dataclass(frozen=True)
class Layout:
    delimiter: str
    spaced: bool  # A space follows each delimiter, and is no part of the next cell.
    header_lines: int
    header: list[str]  # As it is spelled; empty if there is none.
    width: int
    marks: list[str]


def looks_delimited(head: bytes) -> bool:
    lines = head.decode(errors="replace").replace("\0", "").splitlines(keepends=True)
    return max(_evenness(_rows(lines, delimiter, True)) for delimiter in _DELIMITERS) > 0.9


def find_layout(file: DataFile, head: Piece, usual: str) -> Layout | None:
    """None if the file is blank."""
    options = file.options
    lines = [line.decode(errors="replace") for line in takewhile(_is_short, head.data.splitlines(keepends=True))]
    delimiter, skipped = options.delimiter, max((options.header_line or 0) - 1, 0)
    if lines and (told := _SEPARATOR_LINE.fullmatch(lines[0])):
        delimiter, skipped = delimiter or told[1], max(skipped, 1)
    lines[:skipped] = ["\n"] * len(lines[:skipped])
    if delimiter is None:
        # A decimal comma makes rows look even too, so a tie goes to the others.
        scores = {each: _evenness(_rows(lines, each, options.quotes)) for each in _DELIMITERS}
        delimiter = max(scores, key=lambda each: scores[each]) if any(scores.values()) else usual
    rows = _rows(lines, delimiter, options.quotes)
    if not rows:
        if options.header_line and head.data.strip():
            raise file.refusal(f"--header-line {options.header_line} is not among its first lines")
        return None
    if options.header_line is None:
        rows = rows[_header_index(file, head, rows) :]
        if any(line.strip() for line in lines[: rows[0].start]):
            file.note(f"line {rows[0].start + 1} is taken for the header; --header-line names another")
    first, body = rows[0], rows if options.header_line == 0 else rows[1:]
    width = _usual_width(rows)
    if width < len(first.cells) or any(row.filled[-1] >= len(first.cells) for row in body if len(row.cells) == width):
        width = max(len(first.cells) if width >= len(first.cells) else width, first.filled[-1] + 1)
    line = lines[first.start]
    return Layout(
        delimiter,
        spaced=delimiter != " " and 0 < line.count(delimiter) == line.count(f"{delimiter} "),
        header_lines=skipped if options.header_line == 0 else first.stop,
        header=[] if options.header_line == 0 else first.cells,
        width=width,
        marks=decimal_marks(_columns(body, width), delimiter, options.decimal),
    )


def _is_short(line: bytes) -> bool:
    return len(line) <= _MAX_LINE_BYTES


def _rows(lines: Sequence[str], delimiter: str, quotes: bool) -> list[Row]:
    """The first rows that are not blank."""
    quoting = csv.QUOTE_MINIMAL if quotes else csv.QUOTE_NONE
    reader = csv.reader(lines, delimiter=delimiter, quoting=quoting, skipinitialspace=delimiter != " ")  # type: ignore[arg-type]
    rows, start = [], 0
    with suppress(csv.Error):  # A field of over 128 KiB. The rows before it will do.
        for cells in reader:
            if "".join(cells).strip():
                rows.append(Row(cells, start, reader.line_num))
            start = reader.line_num
            if len(rows) == _MAX_ROWS:
                break
    return rows


def _usual_width(rows: Sequence[Row]) -> int:
    """The later rows count double, since a title may have more rows than a short table."""
    widths = Counter(len(row.cells) for row in (*rows, *rows[len(rows) // 2 : -1]))
    return max(widths, key=lambda width: (widths[width], width))


def _evenness(rows: Sequence[Row]) -> float:
    """The part of the rows that have the usual number of cells, if that is more than one."""
    width = _usual_width(rows) if rows else 1
    return 0.0 if width == 1 else sum(len(row.cells) == width for row in rows) / len(rows)


def _columns(rows: Sequence[Row], width: int) -> list[list[str]]:
    return [[row.cells[index].strip() for row in rows if index < len(row.cells)] for index in range(width)]


def _header_index(file: DataFile, head: Piece, rows: Sequence[Row]) -> int:
    width = _usual_width(rows)
    later = [row for row in rows[len(rows) // 2 :] if len(row.cells) == width] or rows
    columns = _columns(later, width)
    used = sum(map(any, columns))
    numeric = [index for index, cells in enumerate(columns) if _mostly_numbers(cells)]

    def could_be_header(row: Row) -> bool:
        # pandas leaves the name of its index out.
        named = len(row.filled) + (row.filled[0] == 1)
        return row.filled[-1] < width and len(row.cells) >= used and 2 * named > used

    def numbers_in(row: Row) -> list[str]:
        return [row.cells[i] for i in numeric if i < len(row.cells) and _NUMBER.fullmatch(row.cells[i].strip())]

    preamble = rows[:_MAX_PREAMBLE_ROWS]
    index = next((index for index, row in enumerate(preamble) if could_be_header(row)), 0)
    if _evenness(rows[index:]) < 0.7:
        index = 0  # There is no table below a title, only a column of text with delimiters in it.
    for after in range(index + 1, len(preamble) - 1):
        # Details of an export may have as many cells as the table, from which a blank line sets them apart.
        row = rows[after]
        apart = row.start > rows[after - 1].stop and not any(map(numbers_in, rows[index + 1 : after][1:]))
        if apart and numeric and could_be_header(row) and not numbers_in(row) and set(numeric) <= set(row.filled):
            index = after
            break
    header, cause = rows[index], None
    if file.components and all(find_name(name, header.cells) for name in file.components):
        return index
    if numbers_in(header) and [cell for cell in header.cells if cell] != list(map(str, range(len(header.filled)))):
        cause = f"it has the number {brief(numbers_in(header)[0])}"
    elif repeated := _repeated_name(header, rows[index + 1 :]):
        cause = f"{brief(repeated)} is a value further down as well"
    elif index and rows[index - 1].stop == header.start and len(rows[index - 1].filled) == width - 1 > 1:
        cause = "the line above names all columns but one"
    if cause:
        advice = f"pass --header-line {header.start + 1} if it is, or --header-line 0 if there is none"
        raise file.error(InvalidArgument, head.place_of_line(header.start), f"is this the header? {cause}; {advice}")
    return index


def _mostly_numbers(cells: Sequence[str]) -> bool:
    return 2 * sum(bool(_NUMBER.fullmatch(cell)) for cell in cells) > sum(map(bool, cells))


def _repeated_name(header: Row, rows: Sequence[Row]) -> str | None:
    """A label that many rows have. One match may be chance, as in a column `word` of words."""
    others = [row.cells for row in rows if row.cells != header.cells and len(row.cells) == len(header.cells)]
    for index in header.filled:
        if 20 * (matches := sum(cells[index] == header.cells[index] for cells in others)) > len(others) and matches:
            return header.cells[index]
    return None
