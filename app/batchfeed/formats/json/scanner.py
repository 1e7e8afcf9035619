"""Reads JSON a value at a time, from any place in a copy of the text."""

import codecs
import json
import re
from collections.abc import Iterator
from typing import IO, Any

from batchfeed.schema.base import brief

DECODER = json.JSONDecoder()
SPACE = re.compile(r"[ \t\r\n]*")

# Only a string can be longer than "-Infinity", so an error this near the end of a read may just be a token cut in two.
_LONGEST_TOKEN = 12
_READ_BYTES = 2**16


class NotJson(Exception):
    pass


class ValueTooLarge(Exception):
    pass


def may_be_unfinished(error: Exception, text: str) -> bool:
    return isinstance(error, json.JSONDecodeError) and (
        error.pos > len(text) - _LONGEST_TOKEN or error.msg.startswith("Unterminated")
    )


def not_json(error: Exception, text: str) -> str:
    if not isinstance(error, json.JSONDecodeError):
        return "it is nested too deeply, or has a number that is too long"
    near = text[error.pos : error.pos + 30].strip()
    return f"it is not JSON: {error.msg.removesuffix(' at').lower()} at {brief(near) if near else 'its end'}"


class Scanner:
    """Several scanners may share one copy, which is valid UTF-8."""

    def __init__(self, copy: IO[bytes], offset: int, max_bytes: int) -> None:
        self._copy, self._end, self._max_bytes = copy, offset, max_bytes
        self._decoder = codecs.getincrementaldecoder("utf-8")()
        self._text, self._at = "", 0
        self._dropped = 0

    @property
    def characters_read(self) -> int:
        return self._dropped + self._at

    def offset(self) -> int:
        return self._end - len(self._decoder.getstate()[0]) - len(self._text[self._at :].encode())

    def peek(self) -> str:
        """The next character that is not a space, or "" at the end."""
        while True:
            self._at = SPACE.match(self._text, self._at).end()  # type: ignore[union-attr]
            if self._at < len(self._text) or not self._more():
                return self._text[self._at : self._at + 1]

    def value(self) -> Any:
        self.peek()
        while True:
            try:
                value, end = DECODER.raw_decode(self._text, self._at)
            except (ValueError, RecursionError) as error:
                if not (may_be_unfinished(error, self._text) and self._more()):
                    raise NotJson(not_json(error, self._text)) from None
                continue
            if end + _LONGEST_TOKEN < len(self._text) or not self._more():  # A number may go on in the next read.
                self._at = end
                return value

    def enter(self) -> Iterator[str | None]:
        """Enter an object or an array, and stop before each of its values, which the caller then reads."""
        closing = "}" if self._take("{[") == "{" else "]"
        if self.peek() == closing:
            self._at += 1
            return
        while True:
            key = None
            if closing == "}":
                if not isinstance(key := self.value(), str):
                    raise NotJson(f"it is not JSON: the key {brief(key)} is no string")
                self._take(":")
            yield key
            if self._take(f",{closing}") == closing:
                return

    def entries(self) -> Iterator[tuple[str | None, Any]]:
        """The keys and values of an object, or the items of an array with None for their keys."""
        return ((key, self.value()) for key in self.enter())

    def _take(self, allowed: str) -> str:
        if not (found := self.peek()) or found not in allowed:
            near = brief(self._text[self._at : self._at + 30]) if found else "the end of the file"
            raise NotJson(f"it is not JSON: expected {' or '.join(map(repr, allowed))}, found {near}")
        self._at += 1
        return found

    def _more(self) -> bool:
        """A long value is parsed again after each read, so the reads grow with it."""
        if (left := len(self._text) - self._at) > self._max_bytes + _LONGEST_TOKEN:
            raise ValueTooLarge
        self._copy.seek(self._end)
        if not (data := self._copy.read(max(_READ_BYTES, left))):
            return False
        self._end, self._dropped = self._end + len(data), self._dropped + self._at
        self._text, self._at = self._text[self._at :] + self._decoder.decode(data), 0
        return True
