"""CSV and TSV. Arrow parses runs of whole rows, which are cut here so that every row's place is known."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from batchfeed.errors import BatchfeedError, DataLoss, InvalidArgument, TooLarge
from batchfeed.formats.csv.arrays import as_numpy, taken
from batchfeed.formats.csv.cells import CsvCells, Mask
from batchfeed.formats.csv.layout import Layout, find_layout
from batchfeed.formats.csv.quoting import (
    QUOTED,
    WINDOW_BYTES,
    judge_quoting,
    later_marked_lines,
    opening_quote,
    swallows_rows,
)
from batchfeed.formats.csv.totals import MAX_SUMMED_BYTES, ends_in_sums, labelled_total
from batchfeed.formats.data_file import BadRecords, DataFile, Place
from batchfeed.formats.tables import Table, Tables
from batchfeed.formats.text import Piece, Text, first_invalid, undecodable, whole_lines
from batchfeed.schema.base import brief

_HEAD_BYTES = 2**16
_MAX_COLUMNS = 2**15
_MAX_CELLS = 2**22
# A row of only delimiters. It is a spreadsheet's blank row, but also how pandas writes a row of missing values.
_EMPTY_CELLS = re.compile(rb'(?<![^\r\n])[,;|\t"]++[\r\n]')
_LINE = re.compile(rb"[^\r\n]*(?:\r\n?|\n)")


def csv_tables(file: DataFile, usual_delimiter: str) -> Tables:
    text = Text(file)
    size = _HEAD_BYTES
    while len(text.fill(size)) >= size and text.data.count(b"\n") + text.data.count(b"\r") < 4:
        if size > file.options.max_record_bytes:
            raise file.oversized(text.ahead(0).place(0), "one of the first lines")
        size *= 2
    head = text.ahead(whole_lines(text.data[:size]) or whole_lines(text.data))
    if (layout := find_layout(file, head, usual_delimiter)) is None:
        if any(piece.data.strip(b' \t\r\n,;|"') for piece in text.lines() if not piece.data.startswith(b"sep=")):
            raise file.refusal("its first lines hold no header that can be read; is it CSV? --format says what it is")
        return
    if layout.width > _MAX_COLUMNS:
        raise file.refusal(f"it has {layout.width} columns, and at most {_MAX_COLUMNS} can be read")
    header = text.take(sum(map(len, head.data.splitlines(keepends=True)[: layout.header_lines])))
    if (invalid := first_invalid(header.data)) is not None:
        raise undecodable(file, header.place(header.data.rfind(b"\n", 0, invalid) + 1), header.encoding)
    yield from _Parser(file, layout).tables(text)


def _names(header: Sequence[str], width: int) -> list[str]:
    """The columns' names, in lower case with underscores so that retyping keeps them, unless two would then merge."""
    spelled = [cell.strip() for cell in header[:width]] + [""] * (width - len(header))
    spelled[0] = spelled[0].removeprefix("# ")  # NumPy saves its header as a comment.
    plain = [re.sub(r"\s+", "_", name.lower()) for name in spelled]
    names: dict[str, None] = {}
    for index, name in enumerate(plain if len(set(plain)) == len(set(spelled)) else spelled):
        name = name or f"c{index}"
        while name in names:
            name = f"{name}_{index}"
        names[name] = None
    return list(names)


class _Parser:
    def __init__(self, file: DataFile, layout: Layout) -> None:
        self._file, self._layout = file, layout
        self._names = _names(layout.header, layout.width)
        self._indices = {name: index for index, name in enumerate(self._names)}
        self._is_judged, self._has_seen_marks = layout.quotes is not None, False
        self._doubtful_from: int | None = None  # If quoting was a guess: the first line that had no say in it.
        self._use_quotes(layout.quotes is not False)

    def _use_quotes(self, quotes: bool) -> None:
        layout = self._layout
        delimiter = re.escape(layout.delimiter.encode())
        self._quotes, self._row, self._open_row = quotes, _LINE, None
        if quotes:
            # A quote opens a cell only at its start, and must close at its end: Arrow would drop any other pair.
            opens = rb"(?:(?<![^%b\r\n])%b)" % (delimiter, rb"|(?<=%b )" % delimiter if layout.spaced else b"")
            cells = rb'(?>[^"\r\n]+|%b%b"(?=[%b\r\n])|(?!%b)")*+' % (opens, QUOTED, delimiter, opens)
            self._row = re.compile(cells + rb"(?:\r\n?|\n)")
            self._open_row = re.compile(rb'%b(?:%b"?)?\r?\Z' % (cells, QUOTED))
        self._rows = re.compile(rb"(?>%b)*+" % self._row.pattern)
        quoted = rb'(?<![^%b \r\n])%b"' % (delimiter, QUOTED) if quotes else rb"(?!)"
        self._spaces = re.compile(rb"(%b)|(?<=%b) " % (quoted, delimiter))

    def _judge_quotes(self, text: Text) -> None:
        """Decide at the first cell that starts with a mark, by fixed numbers of bytes, so that reads do not matter."""
        layout = self._layout
        if not (found := opening_quote(layout.delimiter).search(text.data)):
            self._has_seen_marks |= b'"' in text.data[: whole_lines(text.data)]
            return
        start = whole_lines(text.data[: found.end()])
        rows = text.fill(start + WINDOW_BYTES)[start : start + WINDOW_BYTES]
        earlier_marks = self._has_seen_marks or b'"' in text.data[:start]
        rows, has_more = rows[: whole_lines(rows)], len(rows) == WINDOW_BYTES
        quoting = judge_quoting(rows, layout.delimiter, layout.width, earlier_marks)
        end = text.ahead().place(start + len(rows)).number
        if has_more and not quoting.is_certain and self._file.stream.stored_size is not None:
            later, end = later_marked_lines(self._file, end)
            quoting = judge_quoting(rows + later, layout.delimiter, layout.width, earlier_marks)
        self._doubtful_from = end if quoting.encloses and not quoting.is_certain else None
        self._is_judged = True
        self._use_quotes(quoting.encloses)
        if not quoting.encloses:
            self._file.departs_from_release("its quotation marks are now characters, unless --quotes is given")
        if not quoting.is_certain:
            self._file.note(
                f"from line {text.ahead().place(start).number} on, it makes a table whether or not quotation marks "
                f"enclose cells; it is read as with {'--quotes' if quoting.encloses else '--no-quotes'}, and "
                f"{'--no-quotes' if quoting.encloses else '--quotes'} gives the other reading"
            )

    def _check_guess(self, piece: Piece) -> None:
        """A guess that marks enclose cells must not swallow rows that it never saw."""
        if self._doubtful_from is None or b'"' not in piece.data:
            return
        for row in self._row.finditer(piece.data):
            is_swallowing = swallows_rows(row[0], self._layout.delimiter, self._layout.width)
            if is_swallowing and (place := piece.place(row.start())).number >= self._doubtful_from:
                cause = "a quotation mark here would make one row of several; pass --quotes if it does, or delete the "
                raise self._file.error(InvalidArgument, place, cause + "queue and pass --no-quotes")

    def tables(self, text: Text) -> Tables:
        last, done, earlier = None, 0, list[Table]()
        while True:
            if not self._is_judged:
                self._judge_quotes(text)
            data = text.data[: whole_lines(text.data)]
            # Only the end of the file shows whether a total is its last row.
            if done + len(text.data) <= MAX_SUMMED_BYTES and labelled_total(data):
                with suppress(DataLoss, TooLarge):  # These are raised again, after the rows before them.
                    if text.more():
                        continue
            invalid = first_invalid(data)
            size = self._whole_rows(data if invalid is None else data[:invalid])
            if size:
                self._check_guess(piece := text.take(size))
                last, done, parsed = labelled_total(piece.data), done + size, list(self._parse(piece))
                earlier += [table for table in parsed if isinstance(table, Table)]
                if done > MAX_SUMMED_BYTES:
                    earlier.clear()
                elif last and text.ended and not text.data and earlier[-1].rows and ends_in_sums(earlier):
                    self._file.note(f"its last row, {_shown(last)}, holds the sums of the others, and is left out")
                    parsed[-1], last = earlier[-1].take(np.arange(earlier[-1].rows - 1)), None
                yield from parsed
            elif data and (error := self._take_bad_row(text, data)):
                yield BadRecords(error)
            elif not text.more():
                break
        if last:
            self._file.note(f"its last row, {_shown(last)}, is loaded as a record; remove it if it is a sum")

    def _whole_rows(self, data: bytes) -> int:
        # The rows of a run are limited, because a blank line of one byte becomes a cell in every column in Arrow.
        most = max(_MAX_CELLS // self._layout.width, 1)
        if len(data) > most and data.count(b"\n") + data.count(b"\r") > 2 * most:
            return re.compile(rb"(?>%b){0,%d}+" % (self._row.pattern, most)).match(data).end()  # type: ignore[union-attr]
        if self._open_row is None or b'"' not in data:
            return max(data.rfind(b"\n"), data.rfind(b"\r")) + 1
        return self._rows.match(data).end()  # type: ignore[union-attr]

    def _take_bad_row(self, text: Text, data: bytes) -> BatchfeedError | None:
        """What is wrong with the first row, or None if it has just not been read to its end."""
        if whole := self._row.match(data):
            return undecodable(self._file, text.take(whole.end()).place(0), text.encoding)
        line = _LINE.match(data).end()  # type: ignore[union-attr]
        if self._open_row is None or not self._open_row.match(data):
            cause = f"a quoted cell does not end at its closing quote: {_shown(data[:line])}"
        elif text.ended:
            cause = "the file ends in a quoted cell that starts in this row"
        else:
            return None
        advice = "if quotes mean nothing in this file, pass --no-quotes"
        return self._file.damage(text.take(line).place(0), f"{cause}; {advice}")

    def _parse(self, piece: Piece) -> Tables:
        layout, names = self._layout, self._names
        data = self._spaces.sub(rb"\1", piece.data) if layout.spaced else piece.data
        uneven: list[int] = []
        damaged: list[pyarrow.csv.InvalidRow] = []

        def set_aside(row: pyarrow.csv.InvalidRow) -> str:
            uneven.append(row.number - 1)
            if row.text.strip(f'{layout.delimiter} \t"\x1a'):
                damaged.append(row)
            return "skip"

        # Arrow would drop a byte order mark from the first cell, so a blank row goes first.
        table = pyarrow.csv.read_csv(
            pa.BufferReader(b"\r\n" + data),
            pyarrow.csv.ReadOptions(use_threads=False, column_names=names, block_size=len(data) + 3),
            pyarrow.csv.ParseOptions(
                delimiter=layout.delimiter,
                quote_char=self._quotes and '"',
                newlines_in_values=True,
                ignore_empty_lines=False,
                invalid_row_handler=set_aside,
            ),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.large_string()), check_utf8=False),
        )
        columns = [column.combine_chunks() for column in table.columns]
        kept = np.flatnonzero(~self._hold_no_record(columns))
        if len(kept) < table.num_rows - 1 and _EMPTY_CELLS.search(data):
            self._file.note("rows in which every cell is empty are left out")
        numbers = np.delete(np.arange(table.num_rows + len(uneven)), uneven)[kept] - 1

        def cells(name: str) -> CsvCells:
            index = self._indices[name]
            own = columns[index][1:] if len(kept) == table.num_rows - 1 else taken(columns[index], kept)
            return CsvCells(own, layout.marks[index], layout.json_columns[index])

        def place(number: int) -> Place:
            return piece.place(next(islice(self._row.finditer(piece.data), number, None)).start())

        rows = Table(
            len(kept),
            [name for index, name in enumerate(names) if self._is_column(index, columns[index])],
            cells,
            lambda row: place(int(numbers[row])),
            len(piece.data),
            named=bool(layout.header),
        )
        if not damaged:
            return iter([rows])
        number = damaged[0].number - 2
        before, after = np.split(np.arange(rows.rows), [np.searchsorted(numbers, number)])
        fault = BadRecords(self._uneven(place(number), damaged[0]), len(damaged))
        return iter([rows.take(before), fault, rows.take(after)])

    def _uneven(self, place: Place, row: pyarrow.csv.InvalidRow) -> BatchfeedError:
        advice = ""
        if row.expected_columns == 1:
            advice = f"; if {self._layout.delimiter!r} divides no cells here, pass another --delimiter, such as tab"
        elif not self._quotes and '"' in row.text:
            advice = "; if quotation marks enclose cells in this file, pass --quotes"
        counts = f"{row.actual_columns} cell{'s' * (row.actual_columns != 1)}"
        cause = f"the row has {counts}, but the table has {row.expected_columns}: {brief(row.text)}{advice}"
        return self._file.damage(place, cause)

    def _hold_no_record(self, columns: list[pa.Array]) -> Mask:
        """Which rows are blank, or repeat the header as happens where files were concatenated."""
        header = self._layout.header
        blank = _in_all(map(_are_blank, columns))
        if len(header) < 2:
            return blank
        again = _in_all(
            as_numpy(pc.starts_with(column, name)) & (as_numpy(pc.binary_length(column)) == len(name.encode()))
            for column, name in zip(columns, header, strict=False)
        )
        if again[1:].any():
            self._file.note("rows that repeat the header are left out")
        return blank | again

    def _is_column(self, index: int, cells: pa.Array) -> bool:
        """False for a column with no name and no values, which a delimiter at the end of each row makes."""
        header = self._layout.header
        if not header or "".join(header[index : index + 1]).strip():
            return True
        return not _are_blank(cells).all()


def _are_blank(cells: pa.Array) -> Mask:
    blank: Mask = (as_numpy(pc.binary_length(cells)) == 0) | as_numpy(pc.utf8_is_space(cells))
    return blank


def _in_all(masks: Iterator[Mask]) -> Mask:
    """The rows that every mask has. The first row is the blank one that was put there, and so settles nothing."""
    rows = next(masks)
    while rows[1:].any() and (mask := next(masks, None)) is not None:
        rows &= mask
    return rows


def _shown(line: bytes) -> str:
    return brief(line.rstrip(b"\r\n")[:200].decode(errors="replace"))
