"""Reads a text file of any encoding as UTF-8, in pieces that know their line and offset in the file."""

import codecs
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

from batchfeed.errors import DataLoss, InvalidArgument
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
_UNMARKED = {"utf-16-le": re.compile(rb"([^\0]\0){4}"), "utf-16-be": re.compile(rb"(\0[^\0]){4}")}
# Windows-1252 text has single accented letters. Runs of high bytes, or bytes that it lacks, mean another code page.
_NOT_WESTERN = re.compile(rb"[\x80-\xff]{4}|[\x81\x8d\x8f\x90\x9d]")
_CUT_CHARACTER = re.compile(rb"([\xc2\xc3]|[\xe0-\xf4][\x80-\xbf]+)\Z")
_SAMPLE_BYTES = 2**16

# This error handler turns undecodable bytes into invalid UTF-8, so that the error can later name their record.
_KEEP_INVALID = "batchfeed.keep_invalid"
codecs.register_error(_KEEP_INVALID, lambda error: ("\udcff", error.end))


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

    @property
    def undecodable(self) -> str:
        return f"it is not valid {self.encoding}; if the file is not damaged, pass its --encoding"


class Text:
    """`data` is what has been read and not yet taken. At the end of the file it ends in a line break."""

    def __init__(self, file: DataFile) -> None:
        self.data = b""
        self.ended = False
        self._file = file
        self._failure: DataLoss | None = None
        self._decoder: codecs.IncrementalDecoder | None = None
        self._encoding: str | None = None  # It stays None for as long as the text has been ASCII.
        self._line = 1
        self._offset = self._read_mark()

    def _read_mark(self) -> int:
        stream, encoding = self._file.stream, self._file.options.encoding
        start = stream.peek(4)
        for mark, marked in _MARKS.items():
            if start.startswith(mark):
                self._use(marked)
                return len(stream.read(len(mark)))
        if encoding is None and b"\0" in start:
            encoding = next((name for name, pattern in _UNMARKED.items() if pattern.match(stream.peek(8))), None)
        if encoding is not None:
            self._use({"utf-8-sig": "utf-8", "utf-16": "utf-16-le", "utf-32": "utf-32-le"}.get(encoding, encoding))
        return 0

    def _use(self, encoding: str) -> None:
        self._encoding = encoding
        if encoding != "utf-8":
            self._decoder = codecs.getincrementaldecoder(encoding)(_KEEP_INVALID)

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
                if self._encoding is None and not block.isascii():
                    self.data = b"".join(blocks)
                    self._use(self._detect(block))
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

    def _detect(self, block: bytes) -> str:
        """The encoding, from the first block that is not ASCII."""
        if first_invalid(block) is None:
            return "utf-8"
        with suppress(DataLoss):
            block += self._file.stream.peek(_SAMPLE_BYTES)
        text = codecs.getincrementaldecoder("utf-8")("replace").decode(block, not _CUT_CHARACTER.search(block[-3:]))
        wrong = text.count("\ufffd") - block.count("\ufffd".encode())
        # Other encodings seldom give valid sequences, so with enough of them this is UTF-8 that has been damaged.
        if len(text) - len(text.encode("ascii", "ignore")) >= 2 * wrong:
            return "utf-8"
        if found := _NOT_WESTERN.search(block):
            place = Piece(self.data + block, self._line, self._offset, "utf-8").place(len(self.data) + found.start())
            cause = "the text is neither UTF-8 nor Windows-1252; pass its --encoding, such as cp1251, gbk or shift_jis"
            raise self._file.error(InvalidArgument, place, cause)
        self._file.note("it is not UTF-8, and is read as Windows-1252; --encoding names another")
        return "cp1252"

    def ahead(self, size: int | None = None) -> Piece:
        return Piece(self.data[:size], self._line, self._offset, self._encoding or "utf-8")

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
