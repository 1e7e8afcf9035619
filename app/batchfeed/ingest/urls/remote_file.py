"""One file at a URL, fetched in blocks. A block that fails is asked for again, so a lost connection loses nothing."""

import hashlib
import io
import math
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

from batchfeed.errors import Unavailable
from batchfeed.formats.streams import StoredFile
from batchfeed.ingest.file_sets import changed
from batchfeed.ingest.urls.errors import translated
from batchfeed.ingest.urls.names import is_web, scheme_of

BLOCK_BYTES = 4 * 2**20
PAUSES = (0.1, 0.5, 2.0, 5.0)

_KEPT_BLOCKS = 6  # Parquet reads its columns side by side.
_RECHECK_SECONDS = 5.0
# How each kind of store names a file's version. The first that it has counts.
_VERSION_FIELDS = ("generation", "ETag", "etag", "blob_id", "xet_hash", "Last-Modified")

Result = TypeVar("Result")


class RemoteFile(StoredFile):
    def __init__(self, system: Any, url: str, name: str) -> None:
        self._system, self._url, self._name = system, url, name
        self._file: Any = None
        self._position, self._blocks = 0, dict[int, bytes]()
        self._has_ranges: bool | None = None
        self.size, self.version = self._retried(self._stat)
        self._checked_at = time.monotonic()

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        """A web server may send files only from their start. That is tried when it first matters."""
        if self._has_ranges is None:
            is_sure = self.size is not None and (self.size <= BLOCK_BYTES or not is_web(self._url))
            self._has_ranges = is_sure or (self.size is not None and self._retried(self._gives_a_range))
        return self._has_ranges

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = io.SEEK_SET, /) -> int:
        if (position := offset + (0, self._position, self.size or 0)[whence]) < 0:
            raise OSError("a seek before the file's start")
        self._position = position
        return position

    def read(self, size: int | None = -1, /) -> bytes:
        pieces, end = [], None if size is None or size < 0 else self._position + size
        while self._position != end and (self.size is None or self._position < self.size):
            number, start = divmod(self._position, BLOCK_BYTES)
            if not (piece := self._block(number)[start : None if end is None else start + end - self._position]):
                break
            pieces.append(piece)
            self._position += len(piece)
        return b"".join(pieces)

    def close(self) -> None:
        self._drop_connection()
        self._blocks.clear()
        super().close()

    def _block(self, number: int) -> bytes:
        if (block := self._blocks.pop(number, None)) is None:
            block = self._retried(lambda: self._fetch(number * BLOCK_BYTES))
            if len(self._blocks) >= _KEPT_BLOCKS:
                del self._blocks[next(iter(self._blocks))]
        self._blocks[number] = block
        return block

    def _fetch(self, start: int) -> bytes:
        if self._file is None:
            self._file = self._open(self.seekable())
        if self.seekable():
            self._file.seek(start)
        while self._file.tell() < start and self._file.read(min(start - self._file.tell(), BLOCK_BYTES)):
            pass
        wanted, block = min(BLOCK_BYTES, self.size - start) if self.size else BLOCK_BYTES, io.BytesIO()
        while block.tell() < wanted and (piece := self._file.read(wanted - block.tell())):
            block.write(piece)
        is_last = block.tell() < BLOCK_BYTES or start + block.tell() == self.size
        if is_last or time.monotonic() > self._checked_at + _RECHECK_SECONDS:
            self._check_unchanged()
        if self.size is not None and block.tell() < wanted:
            raise ConnectionError("the answer ended early")
        return block.getvalue()

    def _open(self, in_ranges: bool) -> Any:
        if in_ranges:
            return self._system.open(self._url, "rb", cache_type="none", size=self.size)
        return self._system.open(self._url, "rb", block_size=0)

    def _gives_a_range(self) -> bool:
        with suppress(ValueError), self._open(in_ranges=True) as file:
            file.seek(1)
            return len(file.read(1)) == 1
        return False

    def _stat(self) -> tuple[int | None, int | None]:
        if scheme_of(self._url) == "hf":  # Without its cache it would list the whole folder again for each file.
            info = self._system.info(self._url, refresh=True, expand_info=True)
        else:
            self._system.invalidate_cache()
            info = self._system.info(self._url)
        if info["type"] != "file":
            raise FileNotFoundError
        tag = next((info[field] for field in _VERSION_FIELDS if info.get(field)), None)
        return info["size"], tag and int.from_bytes(hashlib.sha256(ascii(tag).encode()).digest()[:6])

    def _check_unchanged(self) -> None:
        if (now := self._stat()) != (self.size, self.version):
            self.size, self.version = now
            raise changed(self._name, "it has been written to")
        self._checked_at = time.monotonic()

    def _retried(self, call: Callable[[], Result]) -> Result:
        for pause in PAUSES:
            with suppress(Unavailable), translated(self._name):
                return call()
            self._drop_connection()
            self._checked_at = -math.inf  # The failure may have come from a change.
            time.sleep(pause)
        with translated(self._name):
            return call()

    def _drop_connection(self) -> None:
        file, self._file = self._file, None
        if file is not None:
            file.close()
