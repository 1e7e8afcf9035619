"""The kinds of compression: the bytes that each starts with, and its library's decompressor."""

import bz2
import lzma
import re
import sys
import zlib
from collections.abc import Callable
from typing import Any, Protocol

from batchfeed.formats.tfrecord.frames import HEADER_BYTES, looks_like_tfrecord
from batchfeed.schema.reader import Compression

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

WINDOW_BITS = {"GZIP": 16 + zlib.MAX_WBITS, "ZLIB": zlib.MAX_WBITS}
ERRORS = (zlib.error, lzma.LZMAError, zstd.ZstdError, OSError)  # bz2 raises OSError.
TRIAL_BYTES = 2**12

_MAGIC: dict[Compression, re.Pattern[bytes]] = {
    "GZIP": re.compile(rb"\x1f\x8b\x08"),
    "ZSTD": re.compile(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18"),  # pzstd starts with a frame that is skipped.
    "XZ": re.compile(rb"\xfd7zXZ\0"),
    "BZ2": re.compile(rb"BZh[1-9](1AY&SY|\x17rE8P\x90)"),
}
_FIRST_BYTES = re.compile(rb"\x1f\x8b|\x28\xb5|[\x50-\x5f]\x2a|\xfd7|BZ")
_BINARY_ZLIB_MARKS = (b"x\x01", b"x\x9c", b"x\xda")
_LONGEST_ZSTD_WINDOW = 31  # As `zstd --long=31` writes. The library's default would refuse such files.


class Decompressor(Protocol):
    """One member of a file. The libraries' file classes are not used, since they end in silence at a damaged member."""

    @property
    def eof(self) -> bool: ...

    @property
    def needs_input(self) -> bool: ...

    @property
    def unused_data(self) -> bytes: ...

    def decompress(self, data: bytes, max_length: int) -> bytes: ...


def decompressor_for(compression: Compression) -> Decompressor:
    if compression == "ZSTD":
        return zstd.ZstdDecompressor(options={zstd.DecompressionParameter.window_log_max: _LONGEST_ZSTD_WINDOW})
    if compression == "XZ":
        return lzma.LZMADecompressor()
    return bz2.BZ2Decompressor() if compression == "BZ2" else _Inflater(WINDOW_BITS[compression])


def detect(first: Callable[[int], bytes]) -> Compression:
    """`first` gives at least that many of the first bytes. It is asked for few, since a pipe may be slow."""
    start = first(2)
    is_zlib = len(start) > 1 and start[0] & 0x8F == 8 and int.from_bytes(start[:2]) % 31 == 0
    # A TFRecord file starts with a length, which may be any bytes.
    if not (is_zlib or _FIRST_BYTES.match(start)) or looks_like_tfrecord(start := first(HEADER_BYTES)):
        return "NONE"
    for compression, magic in _MAGIC.items():
        if magic.match(start):
            return compression
    return "ZLIB" if is_zlib and _inflates(first(TRIAL_BYTES)[:TRIAL_BYTES]) else "NONE"


class _Inflater:
    """zlib's decompressor with the interface of the others. It gives the bytes before any damage, and then raises."""

    def __init__(self, window_bits: int) -> None:
        self.eof, self.needs_input, self.unused_data = False, True, b""
        self._zlib = zlib.decompressobj(window_bits)
        self._error: str | None = None

    def decompress(self, data: bytes, max_length: int) -> bytes:
        if self._error is not None:
            raise zlib.error(self._error)
        data, before = self._zlib.unconsumed_tail + data, self._zlib.copy()
        try:
            output = self._zlib.decompress(data, max_length)
        except zlib.error as error:
            self._error, self.needs_input = str(error), False
            return _inflate_to_error(before, data, max_length)
        self.eof, self.unused_data = self._zlib.eof, self._zlib.unused_data
        self.needs_input = not output and not self._zlib.unconsumed_tail
        return output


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
        inflater.decompress(start, 2**20)
    except zlib.error:
        # A damaged stream must not pass for plain bytes.
        return is_usual and len(_inflate_to_error(zlib.decompressobj(), start, HEADER_BYTES)) == HEADER_BYTES
    return is_usual or inflater.eof or len(start) == TRIAL_BYTES
