"""The bytes of a file or pipe, decompressed in bounded memory. A compressed file that is cut short is an error."""

import io
import os
import stat
import zlib
from collections.abc import Callable
from typing import IO, Any

from batchfeed.errors import BatchfeedError, DataLoss, InvalidArgument, NotFound, PermissionDenied, TooLarge
from batchfeed.formats.tfrecord.frames import HEADER_BYTES, looks_like_tfrecord
from batchfeed.schema.base import brief, printable
from batchfeed.schema.reader import Compression

Source = str | os.PathLike[str] | IO[bytes]
Opener = Callable[[str], IO[bytes]]

BLOCK_BYTES = 2**20
WINDOW_BITS = {"GZIP": 16 + zlib.MAX_WBITS, "ZLIB": zlib.MAX_WBITS}

_INPUT_BYTES = 2**17
_TRIAL_BYTES = 2**12
_LARGEST_DEFLATE_RATIO = 1032
_GZIP_MAGIC = b"\x1f\x8b\x08"
_BINARY_ZLIB_MARKS = (b"x\x01", b"x\x9c", b"x\xda")


def damage(name: str, offset: int, cause: str) -> DataLoss:
    return DataLoss(f"{name!r}, offset {offset}: {cause}", file=printable(name), offset=offset)


def oversized(name: str, offset: int, what: str, limit: int) -> TooLarge:
    message = f"{name!r}, offset {offset}: {what} is over max_record_bytes={limit}"
    return TooLarge(message, file=printable(name), offset=offset)


def open_stream(source: Source, compression: Compression | None = None, *, name: str | None = None) -> "Stream":
    """Without a `compression`, it is detected. The stream closes the file only if it was opened here."""
    if not isinstance(source, str | os.PathLike):
        if not hasattr(source, "read") or isinstance(source, io.TextIOBase):
            raise InvalidArgument(f"expected a path or a file opened in binary mode, got {brief(source)}")
        return Stream(source, compression, str(getattr(source, "name", "stream")) if name is None else name)
    name = os.fspath(source) if name is None else name
    try:
        file = open(source, "rb", buffering=0)  # noqa: SIM115
    except (OSError, ValueError) as error:
        raise cannot_open(name, error) from None
    try:
        return Stream(file, compression, name, owns_file=True)
    except BaseException:
        file.close()
        raise


def cannot_open(name: str, error: OSError | ValueError) -> BatchfeedError:
    kind: type[BatchfeedError] = InvalidArgument
    if isinstance(error, FileNotFoundError | NotADirectoryError):
        kind = NotFound
    elif isinstance(error, PermissionError):
        kind = PermissionDenied
    return kind(f"cannot open {brief(name)}: {getattr(error, 'strerror', None) or error}", file=printable(name))


class Stream(io.RawIOBase):
    """`read` gives all the bytes before a cut or damage, and only then raises `DataLoss`."""

    def __init__(self, file: IO[bytes], compression: Compression | None, name: str, owns_file: bool = False) -> None:
        self.name = name
        self._file = file
        self._owns_file = owns_file
        # On a pipe, read1 gives what has come, where read would wait for all that was asked for.
        self._read_file = getattr(file, "read1", file.read)
        self.stored_size = _bytes_left(file)
        self.stored_position = 0
        self._position = 0
        self._input = b""
        self._peeked = b""
        self._failure: str | None = None
        self.compression: Compression = compression or self._detect()
        self._inflater = None if self.compression == "NONE" else zlib.decompressobj(WINDOW_BITS[self.compression])

    def readable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def close(self) -> None:
        if self._owns_file:
            self._file.close()
        super().close()

    def could_reach(self, offset: int) -> bool:
        """False if the file is too small to hold that many bytes, however well they compress."""
        ratio = 1 if self._inflater is None else _LARGEST_DEFLATE_RATIO
        return self.stored_size is None or offset <= self.stored_size * ratio

    def read(self, size: int | None = -1, /) -> bytes:
        if size is None or size < 0:
            return b"".join(iter(lambda: self.read(BLOCK_BYTES), b""))
        if self._peeked or not size:
            data, self._peeked = self._peeked[:size], self._peeked[size:]
        else:
            data = self._next(size)
        self._position += len(data)
        return data

    def readinto(self, buffer: Any, /) -> int:
        view = memoryview(buffer).cast("B")
        data = self.read(len(view))
        view[: len(data)] = data
        return len(data)

    def peek(self, size: int) -> bytes:
        """The next `size` bytes, or all that can be read if there are fewer."""
        try:
            while len(self._peeked) < size and (data := self._next(size - len(self._peeked))):
                self._peeked += data
        except DataLoss:
            if not self._peeked:
                raise
        return self._peeked[:size]

    def skip_to(self, offset: int) -> None:
        """Move forward, no further than the end."""
        if self._inflater is None and self.stored_size is not None:
            target = min(offset, self.stored_size)
            if target > self.stored_position:
                self._file.seek(target - self.stored_position, os.SEEK_CUR)
                self._input = self._peeked = b""
                self._position = self.stored_position = target
        while self._position < offset and self.read(min(offset - self._position, BLOCK_BYTES)):
            pass

    def _stored(self, size: int) -> bytes:
        try:
            data: bytes = self._read_file(size)
        except OSError as error:
            raise damage(self.name, self._position, f"it cannot be read: {error.strerror or error}") from None
        self.stored_position += len(data)
        return data

    def _fill(self, size: int) -> bytes:
        while len(self._input) < size and (data := self._stored(_TRIAL_BYTES)):
            self._input += data
        return self._input

    def _detect(self) -> Compression:
        start = self._fill(2)
        is_zlib = len(start) > 1 and start[0] & 0x8F == 8 and int.from_bytes(start[:2]) % 31 == 0
        # A TFRecord file starts with a length, which may be any two bytes.
        if not (is_zlib or start[:2] == _GZIP_MAGIC[:2]) or looks_like_tfrecord(self._fill(HEADER_BYTES)):
            return "NONE"
        if self._input.startswith(_GZIP_MAGIC):
            return "GZIP"
        return "ZLIB" if is_zlib and _inflates(self._fill(_TRIAL_BYTES)[:_TRIAL_BYTES]) else "NONE"

    def _next(self, size: int) -> bytes:
        if self._inflater is not None:
            return self._inflate(size)
        data, self._input = self._input[:size], self._input[size:]
        return data or self._stored(size)

    def _inflate(self, size: int) -> bytes:
        assert self._inflater is not None
        while self._failure is None:
            if self._inflater.eof:
                # Some archivers fill the last block with zeros.
                while not (rest := self._input.lstrip(b"\0")):
                    self._input = self._stored(_INPUT_BYTES)
                    if not self._input:
                        return b""
                self._input, self._inflater = rest, zlib.decompressobj(WINDOW_BITS[self.compression])
            before = self._inflater.copy()
            try:
                data = self._inflater.decompress(self._input, size)
            except zlib.error as error:
                self._failure = f"it is damaged, or is not {self.compression} ({str(error).rpartition(': ')[2]})"
                data = _inflate_to_error(before, self._input, size)
            self._input = self._inflater.unused_data if self._inflater.eof else self._inflater.unconsumed_tail
            if data:
                return data
            if not self._input and not self._inflater.eof and self._failure is None:
                self._input = self._stored(_INPUT_BYTES)
                if not self._input:
                    self._failure = f"the {self.compression} stream is cut short"
        raise damage(self.name, self._position + len(self._peeked), self._failure)


def _inflate_to_error(inflater: Any, data: bytes, size: int) -> bytes:
    """The bytes that inflate before the damage. zlib gives nothing when it fails, so ever smaller steps are tried."""
    output, step = b"", len(data)
    while step and data and len(output) < size:
        trial = inflater.copy()
        try:
            output += trial.decompress(data[:step], size - len(output))
            inflater, data = trial, data[step:]
        except zlib.error:
            step //= 2
    return output


def _inflates(start: bytes) -> bool:
    """Whether the bytes are ZLIB. Its two-byte mark also starts plain text, such as "x^2", so they are tried."""
    inflater, is_usual = zlib.decompressobj(), start[:2] in _BINARY_ZLIB_MARKS
    try:
        inflater.decompress(start, BLOCK_BYTES)
    except zlib.error:
        # A damaged stream must not pass for plain bytes.
        return is_usual and len(_inflate_to_error(zlib.decompressobj(), start, HEADER_BYTES)) == HEADER_BYTES
    return is_usual or inflater.eof or len(start) == _TRIAL_BYTES


def _bytes_left(file: IO[bytes]) -> int | None:
    """None unless the size is certain. A wrapper such as GzipFile has the descriptor of the compressed file."""
    if isinstance(file, io.BytesIO):
        start, end = file.tell(), file.seek(0, os.SEEK_END)
        return end - file.seek(start)
    if not isinstance(getattr(file, "raw", file), io.FileIO):
        return None
    status = os.fstat(file.fileno())
    return status.st_size - file.tell() if stat.S_ISREG(status.st_mode) else None
