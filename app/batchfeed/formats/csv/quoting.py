"""Whether quotation marks enclose cells, or are characters like any other, as in tables written with no quoting."""

import re
from contextlib import suppress
from typing import NamedTuple

from batchfeed.errors import DataLoss, TooLarge
from batchfeed.formats.data_file import SHORT_SURVEY_BYTES, DataFile, survey_limit
from batchfeed.formats.streams import StoredFile
from batchfeed.formats.text import Text, whole_lines
from batchfeed.schema.source import SourceSpec

# A possessive repeat takes no memory for backtracking. Before Python 3.11.5 it works only around an atomic group.
QUOTED = rb'"(?>[^"]+|"")*+'
WINDOW_BYTES = 2**20

_MAX_UNEVEN = 0.02  # Published tables have a few broken rows.


class Quoting(NamedTuple):
    encloses: bool
    is_certain: bool = True  # False if the other reading makes a table too.


def opening_quote(delimiter: str) -> re.Pattern[bytes]:
    """Matches a mark at the start of a cell. Up to the first of them, both readings are the same."""
    return re.compile(rb'"(?<![^%b\r\n]")' % re.escape(delimiter.encode()))


def later_marked_lines(file: DataFile, first: int) -> tuple[bytes, int]:
    """The lines from number `first` on that have a mark, up to a window's worth, and the first line not looked at."""
    found, left = bytearray(), survey_limit(file.options, isinstance(file.stored, StoredFile))
    if isinstance(file.options, SourceSpec):  # No clock may end this, since every reading must judge alike.
        left = min(left, SHORT_SURVEY_BYTES)
    with suppress(DataLoss, TooLarge), file.reopen() as again:
        for piece in Text(again).lines():
            data, left = piece.data[: whole_lines(piece.data[:left] + b" ")], left - len(piece.data)
            if b'"' in data:
                for line in data.splitlines(keepends=True)[max(first - piece.line, 0) :]:
                    found += line if b'"' in line else b""
                    first = max(first, piece.line) + 1
                    if len(found) > WINDOW_BYTES:
                        return bytes(found), first
            first = max(first, piece.place(len(data)).number)
            if left <= 0:
                break
    return bytes(found), first


def swallows_rows(row: bytes, delimiter: str, width: int) -> bool:
    """Whether what is one row with quoting is several whole ones without."""
    lines = [line for line in row.splitlines() if line.strip()]
    return len(lines) > 1 < width and all(line.count(delimiter.encode()) == width - 1 for line in lines)


def judge_quoting(rows: bytes, delimiter: str, width: int, earlier_marks: bool) -> Quoting:
    """`rows` start with the first that has an opening quote. `earlier_marks` says that cells before it had marks."""
    mark = delimiter.encode()
    lines = [line for line in rows.splitlines() if line.strip()]
    uneven = sum(line.count(mark) != width - 1 for line in lines)
    if uneven > _MAX_UNEVEN * len(lines):
        return Quoting(True)
    opening = opening_quote(delimiter)
    cell = re.compile(rb'%b%b"(?=[%b\r\n])' % (opening.pattern, QUOTED[1:], re.escape(mark)))
    enclosed = [found[1:-1] for found in cell.findall(rows)]
    rest = [line for line in cell.sub(b"\0", rows).splitlines() if line.strip()]
    broken = sum(line.count(mark) != width - 1 or bool(opening.search(line)) for line in rest)
    if uneven > broken or _has_a_quoted_column(rest, mark):
        return Quoting(True, is_certain=uneven > 0 or broken > 0)
    # A writer that quotes leaves no mark outside an enclosed cell, and doubles those inside.
    loose = earlier_marks + sum(b'"' in line for line in rest)
    doubled = sum(b'""' in each or not each for each in enclosed)
    is_csv = delimiter in ",;" or width == 1  # Text has commas, so these are seldom written with no quoting.
    if not is_csv and not uneven and any(b"\n" in each for each in enclosed):
        return Quoting(False, is_certain=broken > 0)  # Lines inside a cell would hardly be whole rows by chance.
    may_be_cut = is_csv and loose == 1 and any(line.count(b'"') == 1 for line in rest[-1:])
    if loose and not may_be_cut:
        return Quoting(loose < min(doubled, 2), is_certain=broken > uneven)
    # Spreadsheets enclose every cell that has a comma, whatever the delimiter.
    for_commas = all(b"," in each and mark not in each for each in enclosed) and not any(b"," in each for each in rest)
    return Quoting(is_csv or doubled > 0 or for_commas, is_certain=broken > uneven)


def _has_a_quoted_column(lines: list[bytes], mark: bytes) -> bool:
    """Whether a column is enclosed in every row, as by a writer that quotes all text. The last row may be cut."""
    columns = zip(*(line.split(mark) for line in lines[:-1]), strict=False)
    return len(lines) > 2 and any(set(cells) == {b"\0"} for cells in columns)
