"""The bytes of a file or pipe, decompressed in bounded memory. A compressed file that is cut short is an error."""

import io
import os
import stat
from collections.abc import Callable
from typing import IO, Any

from batchfeed.errors import BatchfeedError, DataLoss, InvalidArgument, NotFound, PermissionDenied, TooLarge
from batchfeed.formats.compression import ERRORS, TRIAL_BYTES, WINDOW_BITS, decompressor_for, detect
from batchfeed.schema.base import brief, printable
from batchfeed.schema.reader import Compression

Source = str | os.PathLike[str] | IO[bytes]
Opener = Callable[[str], IO[bytes]]

BLOCK_BYTES = 2**20

_INPUT_BYTES = 2**17
_LARGEST_DEFLATE_RATIO = 1032
# The other kinds of compression can grow a million times. Beyond this size they are held to deflate's ratio.
_MAX_BOMB_BYTES = 2**30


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
        self.compression: Compression = compression or detect(self._fill)
        self._decompressor = None if self.compression == "NONE" else decompressor_for(self.compression)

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
        if self.stored_size is None or self._decompressor is None:
            return self.stored_size is None or offset <= self.stored_size
        return self.compression not in WINDOW_BITS or offset <= self.stored_size * _LARGEST_DEFLATE_RATIO

    def read(self, size: int | None = -1, /) -> bytes:
        if size is None or size < 0:
            return b"".join(iter(lambda: self.read(BLOCK_BYTES), b""))
        if self._peeked or not size:
            data, self._peeked = self._peeked[:size], self._peeked[size:]
        else:
            data = self._next(size)
        self._position += len(data)
        return data

    def read_exactly(self, size: int) -> bytes:
        """`size` bytes, or fewer at the end."""
        data = io.BytesIO()
        while data.tell() < size and (piece := self.read(min(size - data.tell(), BLOCK_BYTES))):
            data.write(piece)
        return data.getvalue()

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
        if self._decompressor is None and self.stored_size is not None:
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
        while len(self._input) < size and (data := self._stored(TRIAL_BYTES)):
            self._input += data
        return self._input

    def _next(self, size: int) -> bytes:
        if self._decompressor is None:
            return self._next_stored(size)
        if self._position > max(_MAX_BOMB_BYTES, _LARGEST_DEFLATE_RATIO * self.stored_position):
            cause = f"it grows over {_LARGEST_DEFLATE_RATIO} times; if it is no compression bomb, unpack it first"
            message = f"{self.name!r}, offset {self._position}: {cause}"
            raise TooLarge(message, file=printable(self.name), offset=self._position)
        return self._decompress(size)

    def _next_stored(self, size: int) -> bytes:
        data, self._input = self._input[:size], self._input[size:]
        return data or self._stored(size)

    def _decompress(self, size: int) -> bytes:
        assert self._decompressor is not None
        while self._failure is None:
            if self._decompressor.eof:
                # Another member may follow. Some archivers fill the last block with zeros.
                rest = self._decompressor.unused_data
                while not (rest := rest.lstrip(b"\0")):
                    if not (rest := self._next_stored(_INPUT_BYTES)):
                        return b""
                self._input, self._decompressor = rest + self._input, decompressor_for(self.compression)
            stored = b""
            if self._decompressor.needs_input and not (stored := self._next_stored(_INPUT_BYTES)):
                self._failure = f"the {self.compression} stream is cut short"
                break
            try:
                if data := self._decompressor.decompress(stored, size):
                    return data
            except ERRORS as error:
                self._failure = f"it is damaged, or is not {self.compression} ({str(error).rpartition(': ')[2]})"
        raise damage(self.name, self._position + len(self._peeked), self._failure)


class StoredFile(io.RawIOBase):
    """A file that has no descriptor, and so says itself what `fstat` would."""

    size: int | None
    version: int | None  # It changes whenever the content does.


def _bytes_left(file: IO[bytes]) -> int | None:
    """None unless the size is certain. A wrapper such as GzipFile has the descriptor of the compressed file."""
    if isinstance(file, io.BytesIO | StoredFile) and file.seekable():
        start, end = file.tell(), file.seek(0, os.SEEK_END)
        return end - file.seek(start)
    if not isinstance(getattr(file, "raw", file), io.FileIO):
        return None
    status = os.fstat(file.fileno())
    return status.st_size - file.tell() if stat.S_ISREG(status.st_mode) else None
