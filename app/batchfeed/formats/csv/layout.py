"""How a CSV file is laid out, worked out from its first lines: the delimiter, the header and the decimal mark."""

import csv
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import takewhile

from batchfeed.formats.csv.header import Row, columns_of, find_header, usual_width
from batchfeed.formats.csv.number_spelling import decimal_marks
from batchfeed.formats.data_file import DataFile
from batchfeed.formats.text import Piece

_DELIMITERS = "\t;,|"
_MAX_ROWS = 500
_MAX_LINE_BYTES = 2**20
_SEPARATOR_LINE = re.compile(r'"?sep=([^"\w])"?\s*', re.ASCII)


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
    if lines and (stated := _SEPARATOR_LINE.fullmatch(lines[0])):
        delimiter, skipped = delimiter or stated[1], max(skipped, 1)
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
        rows = rows[find_header(file, head, rows) :]
        if any(line.strip() for line in lines[: rows[0].start]):
            file.note(f"line {rows[0].start + 1} is taken for the header; --header-line names another")
    first, body = rows[0], rows if options.header_line == 0 else rows[1:]
    width = usual_width(rows)
    if width < len(first.cells) or any(row.filled[-1] >= len(first.cells) for row in body if len(row.cells) == width):
        width = max(len(first.cells) if width >= len(first.cells) else width, first.filled[-1] + 1)
    line = lines[first.start]
    return Layout(
        delimiter,
        spaced=delimiter != " " and 0 < line.count(delimiter) == line.count(f"{delimiter} "),
        header_lines=skipped if options.header_line == 0 else first.stop,
        header=[] if options.header_line == 0 else first.cells,
        width=width,
        marks=decimal_marks(columns_of(body, width), delimiter, options.decimal),
    )


def _is_short(line: bytes) -> bool:
    return len(line) <= _MAX_LINE_BYTES


def _rows(lines: Sequence[str], delimiter: str, quotes: bool) -> list[Row]:
    """The first rows that are not blank."""
    quoting = csv.QUOTE_MINIMAL if quotes else csv.QUOTE_NONE
    reader = csv.reader(lines, delimiter=delimiter, quoting=quoting, skipinitialspace=delimiter != " ")  # type: ignore[arg-type]
    rows, start = [], 0
    with suppress(csv.Error):  # Raised for a field of over 128 KiB. The rows before it are enough to judge by.
        for cells in reader:
            if "".join(cells).strip():
                rows.append(Row(cells, start, reader.line_num))
            start = reader.line_num
            if len(rows) == _MAX_ROWS:
                break
    return rows


def _evenness(rows: Sequence[Row]) -> float:
    """The fraction of the rows that have the usual number of cells, or 0 if that number is 1."""
    width = usual_width(rows) if rows else 1
    return 0.0 if width == 1 else sum(len(row.cells) == width for row in rows) / len(rows)
