"""A run of byte strings, one for each record, that is copied only when its other form is needed."""

import io
from collections.abc import Iterable, Sequence
from itertools import chain, pairwise, repeat
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]
Bytes = NDArray[np.uint8]
Buffer = Any  # Anything flat with the buffer protocol. NumPy's stubs declare that protocol only from Python 3.12.

# From this size up, a row costs more to copy than to handle alone.
LARGE_ROW = 32 * 1024


def as_bytes(array: NDArray[Any]) -> Bytes:
    """An array's elements in row-major order; a view if it is contiguous."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def detached(view: NDArray[Any]) -> NDArray[Any]:
    """A small view is copied, so that a caller who keeps the labels does not keep the whole answer they came in."""
    return view.copy() if view.nbytes < 8 * LARGE_ROW else view


def offsets_of(sizes: Ints) -> Ints:
    offsets = np.zeros(len(sizes) + 1, np.int64)
    np.cumsum(sizes, out=offsets[1:])
    return offsets


class Rows:
    """Either packed end to end in one array, as on the wire, or a list with one buffer for each row, as stored."""

    __slots__ = ("_data", "_nbytes", "_offsets", "sizes")

    def __init__(self, sizes: Ints, data: Bytes | list[Buffer]) -> None:
        self.sizes = sizes
        self._data = data
        self._offsets: Ints | None = None
        self._nbytes = None if isinstance(data, list) else len(data)

    @classmethod
    def of(cls, pieces: list[Buffer]) -> Self:
        return cls(np.fromiter(map(len, pieces), np.int64, len(pieces)), pieces)

    def __len__(self) -> int:
        return len(self.sizes)

    @property
    def offsets(self) -> Ints:
        if self._offsets is None:
            self._offsets = offsets_of(self.sizes)
        return self._offsets

    @property
    def nbytes(self) -> int:
        if self._nbytes is None:
            self._nbytes = int(self.sizes.sum())
        return self._nbytes

    @property
    def is_packed(self) -> bool:
        return not isinstance(self._data, list)

    @property
    def are_large(self) -> bool:
        return self.nbytes >= LARGE_ROW * len(self.sizes)

    def slice(self, start: int, stop: int) -> "Rows":
        if isinstance(self._data, list):
            return Rows(self.sizes[start:stop], self._data[start:stop])
        offset = self.offsets.item
        return Rows(self.sizes[start:stop], self._data[offset(start) : offset(stop)])

    def take(self, indices: Ints) -> "Rows":
        pieces = self.pieces()
        return Rows(self.sizes[indices], [pieces[index] for index in indices.tolist()])

    def packed(self) -> Bytes:
        return np.frombuffer(bytearray().join(self._data), np.uint8) if isinstance(self._data, list) else self._data

    def pieces(self) -> Sequence[Buffer]:
        """One buffer for each row, without copying."""
        if isinstance(self._data, list):
            return self._data
        view = self._data.data
        return [view[start:stop] for start, stop in pairwise(self.offsets.tolist())]

    def copies(self) -> list[bytes]:
        """One `bytes` for each row, so that a row that is kept does not keep its neighbours' memory."""
        return list(map(bytes, self.pieces()) if self._is_read_as_views else self.read())

    @property
    def _is_read_as_views(self) -> bool:
        return isinstance(self._data, list) or self.are_large

    def read(self) -> Iterable[Buffer]:
        """Each row in turn. For small rows, a copy is cheaper to make than a view."""
        if self._is_read_as_views:
            return self.pieces()
        return map(io.BytesIO(self.packed().data).read, self.sizes.tolist())

    def padded(self, count: int, width: int, fill: bytes, left: bool) -> Bytes:
        """`count` rows of `width` bytes, each with `fill` repeated where it has no data. No byte is written twice."""
        if self.are_large:
            return self._padded_in_place(count, width, fill, left)
        rows: Iterable[bytes] = map(bytes, self._data) if isinstance(self._data, list) else self.read()
        if fillers := count - len(self.sizes):
            rows = chain(rows, repeat(b"", fillers))
        if left or any(fill):
            blank = fill * (width // len(fill))
            rows = (blank[len(row) :] + row if left else row + blank[len(row) :] for row in rows)
        # NumPy fills a short string up with zeros.
        return np.fromiter(rows, f"S{width}", count).view(np.uint8)

    def _padded_in_place(self, count: int, width: int, fill: bytes, left: bool) -> Bytes:
        """NumPy lets go of the GIL for each copy, so the next answer can be read meanwhile."""
        padded = np.empty((count, width), np.uint8)
        value = np.frombuffer(fill, f"u{len(fill)}") if any(fill) else np.uint8(0)
        for row, piece in zip(padded, chain(self.pieces(), repeat(b"")), strict=False):
            gap = width - len(piece)
            own, blank = (row[gap:], row[:gap]) if left else (row[: len(piece)], row[len(piece) :])
            own[:] = np.frombuffer(piece, np.uint8)
            blank.view(value.dtype).fill(value.item())
        return padded.reshape(-1)

    def buffers(self) -> list[Buffer]:
        """The packed bytes, in the pieces that are cheapest to send."""
        if not isinstance(self._data, list):
            return [self._data]
        return self._data if self.are_large else [b"".join(self._data)]
