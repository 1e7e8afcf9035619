"""A run of byte strings, one for each record, kept packed or apart and copied only to change between the two."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from batchfeed.kernels.arrays import Buffer as Buffer
from batchfeed.kernels.arrays import Bytes as Bytes
from batchfeed.kernels.arrays import Ints as Ints
from batchfeed.kernels.columns import cut
from batchfeed.records.buffers import allocate

# From this size up, copying a row costs more than handling it as a buffer of its own.
LARGE_ROW = 32 * 1024
# `bytes.join` passes over its rows three times, and stored rows are scattered. This many stay in the CPU's cache.
ROWS_IN_CACHE = 256


def as_bytes(array: NDArray[Any]) -> Bytes:
    """An array's elements in row-major order; a view if it is contiguous."""
    return array.ravel().view(np.uint8)


def detached(view: NDArray[Any]) -> NDArray[Any]:
    """Copy a small view, so that a caller who keeps only the labels does not keep the whole answer in memory."""
    return view.copy() if view.nbytes < 8 * LARGE_ROW else view


def offsets_of(sizes: Ints) -> Ints:
    offsets = np.zeros(len(sizes) + 1, np.int64)
    np.add.accumulate(sizes, out=offsets[1:])
    return offsets


def positions_in(counts: Ints) -> Ints:
    """For runs of these lengths laid end to end, each element's index in its own run."""
    starts = offsets_of(counts)
    positions: Ints = np.arange(starts[-1]) - np.repeat(starts[:-1], counts)
    return positions


def repeated(number: int, count: int) -> Ints:
    """A quicker `np.full`, without its Python wrapper, for code that runs in every request."""
    numbers = np.empty(count, np.int64)
    numbers.fill(number)
    return numbers


def largest(numbers: Ints) -> int:
    """The maximum of a non-empty array. Python's `max` is faster than NumPy's for as few as a batch has."""
    most: int = max(numbers.ravel().tolist()) if numbers.size <= 128 else numbers.item(numbers.argmax())
    return most


def are_large(nbytes: int, count: int) -> bool:
    return nbytes >= LARGE_ROW * count


def drop_bytes(backwards: list[memoryview], nbytes: int) -> None:
    """Remove the `nbytes` that were sent or received from the start of some buffers, which are listed last first."""
    while backwards and nbytes >= len(backwards[-1]):
        nbytes -= len(backwards.pop())
    if nbytes:
        backwards[-1] = backwards[-1][nbytes:]


class Rows:
    """Either packed end to end in one array, as on the wire, or a list with one buffer for each row, as stored.

    `are_own` says that the buffers were made for these rows alone and never change, so that they need no copy.
    """

    __slots__ = ("_are_own", "_data", "_nbytes", "_offsets", "sizes")

    def __init__(self, sizes: Ints, data: Bytes | list[Buffer], are_own: bool = False) -> None:
        self.sizes = sizes
        self._are_own = are_own
        self._data = data
        self._offsets: Ints | None = None
        self._nbytes = None if isinstance(data, list) else len(data)

    @classmethod
    def of(cls, pieces: list[Buffer]) -> Self:
        return cls(np.fromiter(map(len, pieces), np.int64, len(pieces)), pieces)

    @classmethod
    def joined(cls, runs: "Sequence[Rows]") -> Self:
        data = np.concatenate([run.packed() for run in runs], out=allocate(sum(run.nbytes for run in runs)))
        return cls(np.concatenate([run.sizes for run in runs]), data)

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
            self._nbytes = int(np.add.reduce(self.sizes))
        return self._nbytes

    @property
    def is_packed(self) -> bool:
        return not isinstance(self._data, list)

    @property
    def are_large(self) -> bool:
        return are_large(self.nbytes, len(self.sizes))

    def slice(self, start: int, stop: int) -> "Rows":
        if start == 0 and stop == len(self.sizes):
            return self
        if isinstance(self._data, list):
            return Rows(self.sizes[start:stop], self._data[start:stop], self._are_own)
        offset = self.offsets.item
        return Rows(self.sizes[start:stop], self._data[offset(start) : offset(stop)])

    def take(self, indices: Ints) -> "Rows":
        pieces = self.pieces()
        return Rows(self.sizes[indices], [pieces[index] for index in indices.tolist()])

    def packed(self) -> Bytes:
        if not isinstance(self._data, list):
            return self._data
        if self._data and self.are_large:
            return np.concatenate([np.frombuffer(piece, np.uint8) for piece in self._data], out=allocate(self.nbytes))
        return np.frombuffer(bytearray().join(self._data), np.uint8)

    def copy(self) -> "Rows":
        if self._are_own:
            return self
        packed = self.packed()
        return Rows(self.sizes, np.concatenate([packed], out=allocate(len(packed))) if self.is_packed else packed)

    def pieces(self) -> Sequence[Buffer]:
        """One buffer for each row, without copying."""
        if isinstance(self._data, list):
            return self._data
        view = self._data.data
        return [view[start:stop] for start, stop in pairwise(self.offsets.tolist())]

    def spans(self, start: int, stop: int) -> list[Buffer]:
        """Buffers that hold these rows end to end, without copying, as the kernels take them."""
        if isinstance(self._data, list):
            return self._data[start:stop]
        if start == 0 and stop == len(self.sizes):
            return [self._data]
        offset = self.offsets.item
        return [self._data[offset(start) : offset(stop)]]

    def copies(self) -> list[bytes]:
        return list(map(bytes, self._data)) if isinstance(self._data, list) else cut(self._data, self.sizes)

    def to_keep(self, rows: Sequence[int]) -> list[Buffer]:
        """A buffer for each of the `rows` that is safe to store: it never changes, and keeps no other row alive."""
        if self._are_own and isinstance(self._data, list):
            return [self._data[row] for row in rows]
        return [bytes(self.spans(row, row + 1)[0]) for row in rows]

    def buffers(self) -> list[Buffer]:
        """The packed bytes, in the pieces that are cheapest to send."""
        if not isinstance(self._data, list):
            return [self._data]
        if self.are_large:
            return self._data
        return [b"".join(self._data[at : at + ROWS_IN_CACHE]) for at in range(0, len(self._data), ROWS_IN_CACHE)]
