"""JSON Lines, an array of records, or values one after another. None of them is ever read whole."""

import json
import re
from contextlib import suppress
from typing import Any

import orjson

from batchfeed.formats.data_file import DataFile
from batchfeed.formats.json.rows import json_table
from batchfeed.formats.line_tables import parse_lines
from batchfeed.formats.streams import BLOCK_BYTES
from batchfeed.formats.tables import Table, Tables
from batchfeed.formats.text import Piece, Text, first_invalid
from batchfeed.schema.base import brief
from batchfeed.wire.json import may_hold_long_integer

_DECODER = json.JSONDecoder()
_SPACE = re.compile(r"[ \t\r\n]*")
_SECOND_LINE = re.compile(rb"\s*(\S[^\r\n]*)[\r\n]\s*\S")
_SPANS_LINES = re.compile(rb"\s*(\[\s*\{|[\[{][ \t]*[\r\n])")
# Only a string can be longer than "-Infinity", so an error this near the end of a read may just be a token cut in two.
_LONGEST_TOKEN = 12
_PUNCTUATION = {("start", "["): "first", ("first", "]"): "end", ("comma", ","): "item", ("comma", "]"): "end"}
_NUMBER_GOES_ON = ("", ".", "e", "E", "e+", "e-", "E+", "E-")
_ENVELOPES = ("data", "records", "rows", "items", "examples", "results")


def json_tables(file: DataFile, lines: bool) -> Tables:
    text = Text(file)
    if not _has_a_value_a_line(text, lines):
        yield from _Values(file, text).tables()
        return
    for piece in text.lines():
        parse = _parse_exactly if may_hold_long_integer(piece.data) else _parse
        yield from parse_lines(file, piece, parse, json_table)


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
    return declared and not _SPANS_LINES.match(text.data)


def _parse(line: bytes) -> Any:
    try:
        return orjson.loads(line)
    except orjson.JSONDecodeError:
        return _parse_exactly(line)  # Python's parser also reads NaN and Infinity, which Python writes.


def _parse_exactly(line: bytes) -> Any:
    try:
        return _DECODER.decode(line.decode())
    except (ValueError, RecursionError) as error:
        raise ValueError(_not_json(error, line.decode(errors="replace"))) from None


def _not_json(error: Exception, text: str) -> str:
    if not isinstance(error, json.JSONDecodeError):
        return "it is nested too deeply, or has a number that is too long"
    near = text[error.pos : error.pos + 30].strip()
    return f"it is not JSON: {error.msg.removesuffix(' at').lower()} at {brief(near) if near else 'its end'}"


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
            undecodable = invalid is not None and (self._text.ended or invalid < len(self._text.data) - 3)
            values, starts, position, cause = self._scan(source, self._text.ended and not undecodable)
            piece = self._text.take(len(source[:position].encode()))
            yield self._table(piece, source, values, starts)
            if cause or undecodable:
                raise self._file.damage(self._text.ahead(0).place(0), cause or piece.undecodable)
            if not self._text.more():
                break
        if self._expected in ("first", "item", "comma"):
            raise self._file.damage(self._text.ahead(0).place(0), "the file ends before its array does")

    def _scan(self, source: str, final: bool) -> tuple[list[Any], list[int], int, str | None]:
        """The complete values, where each starts, where to go on reading, and the error at that position, if any."""
        values: list[Any] = []
        starts: list[int] = []
        position = 0
        while (position := _SPACE.match(source, position).end()) < len(source):  # type: ignore[union-attr]
            step = _PUNCTUATION.get((self._expected, source[position]))
            if step:
                self._expected, position = step, position + 1
                continue
            if self._expected in ("comma", "end"):
                wanted = "',' or ']'" if self._expected == "comma" else "the end of the file"
                return values, starts, position, f"expected {wanted}, found {brief(source[position : position + 30])}"
            try:
                value, end = _DECODER.raw_decode(source, position)
            except (ValueError, RecursionError) as error:
                unfinished = isinstance(error, json.JSONDecodeError) and (
                    error.pos > len(source) - _LONGEST_TOKEN or error.msg.startswith("Unterminated")
                )
                return values, starts, position, None if unfinished and not final else _not_json(error, source)
            # A number at the end may go on in the next read. If the file ends there, inside an array, it was cut off.
            if isinstance(value, int | float) and end > len(source) - 3 and source[end:].strip() in _NUMBER_GOES_ON:
                if not final:
                    break
                if self._expected in ("first", "item"):
                    return values, starts, position, "the file ends before its array does"
            alone = self._expected == "start" and isinstance(value, dict) and not source[end:].strip()
            if alone and not final:
                break  # Read on: the object is an envelope only if no other value follows it.
            found = self._unwrapped(value) if alone else [value]
            values += found
            starts += [position] * len(found)
            self._expected, position = "value" if self._expected in ("start", "value") else "comma", end
        return values, starts, position, None

    def _unwrapped(self, value: dict[str, Any]) -> list[Any]:
        """A file that is one object may be an envelope around its records."""
        if not value:
            return [value]
        parts = value.values()
        by_row_number = all(isinstance(part, dict) and part and all(map(str.isdecimal, part)) for part in parts)
        if by_row_number or value.keys() - {"index"} == {"columns", "data"}:
            raise self._file.refusal('it is a whole table of pandas; save it with to_json(orient="records")')
        lists = [key for key, item in value.items() if isinstance(item, list) and item and isinstance(item[0], dict)]
        if len(lists) != 1 or not (len(value) == 1 or lists[0] in _ENVELOPES):
            if lists or all(isinstance(item, list) for item in value.values()):
                self._file.note("it is one object, and so one record; for many, save an array of objects or JSON Lines")
            return [value]
        self._file.note(f"its records are taken from {brief(lists[0])}; --format jsonl reads one record a line")
        records: list[Any] = value[lists[0]]
        return records

    @staticmethod
    def _table(piece: Piece, source: str, values: list[Any], starts: list[int]) -> Table:
        return json_table(values, lambda row: piece.place(len(source[: starts[row]].encode())), len(piece.data))
