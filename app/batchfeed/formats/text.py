"""Reads a text file as UTF-8, in pieces that know their line and offset in the file.

Its encoding is that of its byte order mark, or else `--encoding`, or else UTF-8.
"""

import codecs
from collections.abc import Iterator
from dataclasses import dataclass

from batchfeed.errors import DataLoss
from batchfeed.formats.data_file import DataFile, Place
from batchfeed.formats.streams import BLOCK_BYTES

# UTF-32's mark starts with UTF-16's, so it comes first.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
    codecs.BOM_UTF8: "utf-8",
}
_WITHOUT_MARK = {"utf-8-sig": "utf-8", "utf-16": "utf-16-le", "utf-32": "utf-32-le"}
NO_GUESSING = "it is not UTF-8, and its --encoding is no longer guessed"

# This error handler turns undecodable bytes into invalid UTF-8, so that the error can later name their record.
_KEEP_INVALID = "batchfeed.keep_invalid"
codecs.register_error(_KEEP_INVALID, lambda error: ("\udcff", error.end))


class Undecodable(DataLoss):
    """Bytes that are no text in the file's encoding. Unlike other damage, an option may settle it."""


def undecodable(file: DataFile, place: Place, encoding: str) -> Undecodable:
    file.departs_from_release(NO_GUESSING, in_skipping=True)
    advice = "if the file is not damaged, pass its --encoding, such as cp1252, cp1251, gbk or shift_jis"
    return file.error(Undecodable, place, f"it is not valid {encoding}; {advice}")


def first_invalid(data: bytes) -> int | None:
    """Where the first byte that is not UTF-8 lies."""
    try:
        if not data.isascii():
            data.decode()
    except UnicodeDecodeError as error:
        return error.start
    return None


def whole_lines(data: bytes) -> int:
    """The size of the lines that have surely ended. A last CR may be half of a CRLF."""
    return max(data.rfind(b"\n"), data.rfind(b"\r", 0, -1)) + 1


@dataclass(frozen=True)
class Piece:
    data: bytes
    line: int
    offset: int
    encoding: str

    def place(self, position: int) -> Place:
        before = self.data[:position]
        lines = before.count(b"\n") + (before.count(b"\r") - before.count(b"\r\n") if b"\r" in before else 0)
        size = len(before)
        if self.encoding != "utf-8":
            size = len(before.decode(errors="surrogatepass").encode(self.encoding, "replace"))
        return Place(self.offset + size, "line", self.line + lines)

    def place_of_line(self, index: int) -> Place:
        return self.place(sum(map(len, self.data.splitlines(keepends=True)[:index])))


def _encoding_of(start: bytes, given: str | None) -> tuple[str, int]:
    """The encoding, and the size of the byte order mark."""
    marks = ((marked, len(mark)) for mark, marked in _MARKS.items() if start.startswith(mark))
    return next(marks, (_WITHOUT_MARK.get(given or "", given or "utf-8"), 0))


def decoded(file: DataFile, data: bytes, place: Place) -> str:
    """A whole text that lies inside the file."""
    encoding, start = _encoding_of(data, file.options.encoding)
    try:
        return data[start:].decode(encoding)
    except UnicodeError:
        raise undecodable(file, place, encoding) from None


class Text:
    """`data` is what has been read and not yet taken. At the end of the file it ends in a line break."""

    def __init__(self, file: DataFile) -> None:
        self.data = b""
        self.ended = False
        self._file = file
        self._failure: DataLoss | None = None
        self._line = 1
        start = file.stream.peek(4)
        self.encoding, self._offset = _encoding_of(start, file.options.encoding)
        # UTF-16 of Latin letters would pass for UTF-8, with a NUL beside each of them.
        if b"\0" in start[:2] and not (file.options.encoding or self._offset):
            raise file.refusal(
                "it starts with a NUL; if it is text, pass its --encoding, such as utf-16-le or utf-16-be"
            )
        file.stream.read(self._offset)
        self._decoder = None if self.encoding == "utf-8" else codecs.getincrementaldecoder(self.encoding)(_KEEP_INVALID)

    def more(self) -> bool:
        """Read on, or give False at the end. Call it when `data` holds no whole record."""
        if self.ended:
            return False
        if self._failure is not None:
            raise self._failure
        room = self._file.options.max_record_bytes + 1 - len(self.data)
        if room <= 0:
            raise self._file.oversized(self.ahead().place(0))
        # A long record is scanned again after each read, so the reads grow with it.
        self.fill(len(self.data) + (min(len(self.data), room) if len(self.data) > BLOCK_BYTES else 1))
        return True

    def fill(self, size: int) -> bytes:
        """Read until `data` has that size, or the file ends. `more` raises any damage, once the text before is used."""
        blocks, total = [self.data], len(self.data)
        try:
            while total < size and not self.ended and self._failure is None:
                block = self._file.stream.read(min(BLOCK_BYTES, self._file.options.max_record_bytes))
                self.ended = not block
                if self._decoder is not None:
                    block = self._decoder.decode(block, self.ended).encode(errors="surrogatepass")
                blocks.append(block)
                total += len(block)
        except DataLoss as error:
            self._failure = error
        self.data = b"".join(blocks)
        if self.ended and self.data and not self.data.endswith(b"\n"):
            self.data += b"\n"
        return self.data

    def ahead(self, size: int | None = None) -> Piece:
        return Piece(self.data[:size], self._line, self._offset, self.encoding)

    def take(self, size: int) -> Piece:
        piece, self.data = self.ahead(size), self.data[size:]
        self._offset, _, self._line = piece.place(size)
        return piece

    def lines(self) -> Iterator[Piece]:
        """The rest of the file, in runs of whole lines."""
        while True:
            if size := whole_lines(self.data):
                yield self.take(size)
            if not self.more():
                return
