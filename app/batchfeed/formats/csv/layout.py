"""How a CSV file is laid out, worked out from its first lines: the delimiter, the header and the decimal mark."""

import csv
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import takewhile

from batchfeed.formats.csv.header import Row, columns_of, find_header, usual_width
from batchfeed.formats.csv.list_spelling import as_list
from batchfeed.formats.csv.number_spelling import decimal_marks
from batchfeed.formats.csv.quoting import opening_quote
from batchfeed.formats.data_file import DataFile
from batchfeed.formats.tables import IRREGULAR
from batchfeed.formats.text import Piece
from batchfeed.formats.value_cells import ValueCells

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
    json_columns: list[bool]  # Whether each holds lists, which are spelled as JSON if its component is text.
    quotes: bool | None  # None unless the options or the header say whether quotation marks enclose cells.


def looks_delimited(head: bytes) -> bool:
    lines = head.decode(errors="replace").replace("\0", "").splitlines(keepends=True)
    return max(_scores(lines, delimiter, None)[0] for delimiter in _DELIMITERS) > 0.9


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
        scores = {each: _scores(lines, each, options.quotes) for each in _DELIMITERS}
        delimiter = max(scores, key=lambda each: scores[each]) if any(map(any, scores.values())) else usual
    best, if_quoted = _scores(lines, delimiter, options.quotes)
    rows = _rows(lines, delimiter, best == if_quoted if options.quotes is None else options.quotes)
    if not rows:
        if options.header_line and head.data.strip():
            raise file.refusal(f"--header-line {options.header_line} is not among its first lines")
        return None
    has_header = options.header_line != 0
    if options.header_line is None:
        has_header = (index := find_header(file, head, rows)) is not None
        rows = rows[index:]
        if has_header and any(line.strip() for line in lines[: rows[0].start]):
            file.note(f"line {rows[0].start + 1} is taken for the header; --header-line names another")
    first, body = rows[0], rows[1:] if has_header else rows
    width = usual_width(rows)
    if width < len(first.cells) or any(row.filled[-1] >= len(first.cells) for row in body if len(row.cells) == width):
        width = max(len(first.cells) if width >= len(first.cells) else width, first.filled[-1] + 1)
    header_lines = first.stop if has_header else skipped
    if has_header and body and width > 1 and re.fullmatch(r"[\s-]+", "".join(body[0].cells)):
        file.note(f"line {body[0].start + 1} has only dashes, as a row of units may, and is left out")
        file.departs_from_release("a row of dashes below its header is now left out")
        header_lines, body = body[0].stop, body[1:]
    columns, line = columns_of(body, width), lines[first.start]
    spaced = delimiter != " " and 0 < line.count(delimiter) == line.count(f"{delimiter} ")
    shows_quoting = spaced or (has_header and opening_quote(delimiter).search(line.encode()))
    return Layout(
        delimiter,
        spaced,
        header_lines=header_lines,
        header=first.cells if has_header else [],
        width=width,
        marks=decimal_marks(columns, delimiter, options.decimal),
        json_columns=[_holds_json(file, cells) for cells in columns],
        quotes=True if options.quotes is None and shows_quoting else options.quotes,
    )


def _holds_json(file: DataFile, cells: Sequence[str]) -> bool:
    """A queue that was not inferred may mean to have plain lists as they are written."""
    lists = [value for cell in cells if cell.startswith("[") and isinstance(value := as_list(cell), list)]
    if 2 * len(lists) <= sum(map(bool, cells)):
        return False
    return file.inferred or any(group.dtype == IRREGULAR for group in ValueCells(lists).summarize())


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


def _scores(lines: Sequence[str], delimiter: str, quotes: bool | None) -> tuple[float, float]:
    """How even the rows are at best, and in the usual reading. Reading them with no quoting must make them all even."""
    score = _evenness(_rows(lines, delimiter, quotes is not False))
    may_be_unquoted = quotes is None and score < 1 and any('"' in line for line in lines)
    return (1.0 if may_be_unquoted and _evenness(_rows(lines, delimiter, False)) == 1 else score), score


def _evenness(rows: Sequence[Row]) -> float:
    """The fraction of the rows that have the usual number of cells, or 0 if that number is 1."""
    width = usual_width(rows) if rows else 1
    return 0.0 if width == 1 else sum(len(row.cells) == width for row in rows) / len(rows)
