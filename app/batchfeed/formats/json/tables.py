"""JSON Lines, an array of records, or values one after another. None of them is ever read whole."""

import re
from contextlib import suppress
from functools import partial
from typing import Any

import orjson

from batchfeed.formats.data_file import DataFile, Place
from batchfeed.formats.json.documents import document_tables
from batchfeed.formats.json.levels import TOP_LEVEL, path_of
from batchfeed.formats.json.rows import row_tables
from batchfeed.formats.json.scanner import DECODER, SPACE, may_be_unfinished, not_json
from batchfeed.formats.line_tables import parse_lines
from batchfeed.formats.streams import BLOCK_BYTES
from batchfeed.formats.tables import Tables
from batchfeed.formats.text import Piece, Text, first_invalid, undecodable
from batchfeed.schema.base import brief
from batchfeed.wire.json import may_hold_long_integer

_HEAD_BYTES = 2**16
_SECOND_LINE = re.compile(rb"\s*(\S[^\r\n]*)[\r\n]\s*\S")
# The start of a value that goes on in the next line, as against a broken line that is followed by other records.
_SPANS_LINES = re.compile(rb'\s*(?!\[\s*\{.*\}[ \t]*[\r\n]+\{)(\[\s*\{|\[[ \t]*[\r\n]|\{[ \t]*[\r\n]\s*+(["}]|\Z))')
_PUNCTUATION = {("start", "["): "first", ("first", "]"): "end", ("comma", ","): "item", ("comma", "]"): "end"}
_NUMBER_GOES_ON = ("", ".", "e", "E", "e+", "e-", "E+", "E-")


def json_tables(file: DataFile, lines: bool) -> Tables:
    text = Text(file)
    if not _has_a_value_a_line(text, lines):
        yield from _Values(file, text).tables()
        return
    for piece in text.lines():
        parse = _parse_exactly if may_hold_long_integer(piece.data) else _parse
        yield from parse_lines(file, piece, parse, partial(row_tables, file, path=path_of(file)))


def _has_a_value_a_line(text: Text, declared: bool) -> bool:
    """Whether the file is JSON Lines. Both kinds of JSON are found under either suffix, so the content decides."""
    while not (found := _SECOND_LINE.match(text.data)) and len(text.data) < BLOCK_BYTES:
        # On a pipe, waiting for a second line would hold the first one back.
        if declared and b"\n" in text.data.lstrip() and not _SPANS_LINES.match(text.data):
            return True
        if len(text.data) == len(text.fill(len(text.data) + 1)):
            break
    with suppress(ValueError):
        if found:
            _parse(found[1])
            return True
    return declared and not (_SPANS_LINES.match(text.data) and _SPANS_LINES.match(text.fill(_HEAD_BYTES)))


def _parse(line: bytes) -> Any:
    try:
        return orjson.loads(line)
    except orjson.JSONDecodeError:
        return _parse_exactly(line)  # Python's parser also reads NaN and Infinity, which Python writes.


def _parse_exactly(line: bytes) -> Any:
    try:
        return DECODER.decode(line.decode())
    except (ValueError, RecursionError) as error:
        raise ValueError(not_json(error, line.decode(errors="replace"))) from None


class _Values:
    """Reads values that may span lines. Damage ends the file, because the start of the next value cannot be found."""

    def __init__(self, file: DataFile, text: Text) -> None:
        self._file, self._text = file, text
        # What comes next: "start", and then "value" outside an array, or "first", "comma", "item" and "end" for one.
        self._expected = "start"

    def tables(self) -> Tables:
        while True:
            invalid = first_invalid(self._text.data)
            source = self._text.data[:invalid].decode()
            # A character that a read has cut in two looks invalid.
            is_invalid = invalid is not None and (self._text.ended or invalid < len(self._text.data) - 3)
            values, starts, position, cause = self._scan(source, self._text.ended and not is_invalid)
            piece = self._text.take(len(source[:position].encode()))
            yield from self._tables(piece, source, values, starts)
            if cause:
                raise self._file.damage(self._text.ahead(0).place(0), cause)
            if is_invalid:
                raise undecodable(self._file, self._text.ahead(0).place(0), piece.encoding)
            if self._may_hold_the_records(source, position) and (self._text.ended or len(source) >= BLOCK_BYTES):
                yield from document_tables(self._file, self._text)
                return
            if not self._text.more():
                break
        if self._expected in ("first", "item", "comma"):
            raise self._file.damage(self._text.ahead(0).place(0), "the file ends before its array does")

    def _scan(self, source: str, final: bool) -> tuple[list[Any], list[int], int, str | None]:
        """The complete values, where each starts, where to go on reading, and the error at that position, if any."""
        values: list[Any] = []
        starts: list[int] = []
        position = 0
        while (position := SPACE.match(source, position).end()) < len(source):  # type: ignore[union-attr]
            step = _PUNCTUATION.get((self._expected, source[position]))
            if step:
                self._expected, position = step, position + 1
                continue
            if self._expected in ("comma", "end"):
                wanted = "',' or ']'" if self._expected == "comma" else "the end of the file"
                return values, starts, position, f"expected {wanted}, found {brief(source[position : position + 30])}"
            try:
                value, end = DECODER.raw_decode(source, position)
            except (ValueError, RecursionError) as error:
                unfinished = may_be_unfinished(error, source) and not final
                return values, starts, position, None if unfinished else not_json(error, source)
            # A number at the end may go on in the next read. If the file ends there, inside an array, it was cut off.
            if isinstance(value, int | float) and end > len(source) - 3 and source[end:].strip() in _NUMBER_GOES_ON:
                if not final:
                    break
                if self._expected in ("first", "item"):
                    return values, starts, position, "the file ends before its array does"
            if self._may_hold_the_records(source, position) and not source[end:].strip():
                break  # It does only if no other value follows.
            values.append(value)
            starts.append(position)
            self._expected, position = "value" if self._expected in ("start", "value") else "comma", end
        return values, starts, position, None

    def _may_hold_the_records(self, source: str, position: int) -> bool:
        """Whether an object starts here that may be the whole file."""
        is_first = self._expected == "start" and self._file.options.records != TOP_LEVEL
        return is_first and source.startswith("{", position)

    def _tables(self, piece: Piece, source: str, values: list[Any], starts: list[int]) -> Tables:
        def place(row: int) -> Place:
            return piece.place(len(source[: starts[row]].encode()))

        return row_tables(self._file, values, place, len(piece.data), path_of(self._file))
