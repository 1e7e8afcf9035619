"""Pads a column's records to one shape."""

import math
from collections.abc import Iterable
from itertools import chain, repeat

import numpy as np

from batchfeed.batching.batch_format import BatchFormat
from batchfeed.batching.sizes import filler_length, shape_when_padded
from batchfeed.records.buffers import allocate
from batchfeed.records.records import Column
from batchfeed.records.rows import Buffer, Bytes, are_large, cut_copies, detached
from batchfeed.schema.dtypes import Array


def pad_by_shape(column: Column, rows: int, batch_format: BatchFormat) -> Array:
    shape = shape_when_padded(column, rows, batch_format)
    if column.element_total == math.prod(shape):
        return detached(column.elements()).reshape(shape)
    return column.padded(shape, left=column.component.name in batch_format.padded_left)


class RowPadder:
    """A faster way to pad numbers that vary in their first axis at most, where a record is one run of bytes."""

    def __init__(self, column: Column, batch_format: BatchFormat) -> None:
        self._component = component = column.component
        self._values = values = column.values
        self._sizes: list[int] = values.sizes.tolist()
        self._packed = values.packed().data if values.is_packed else None
        self._options = batch_format.length_options.get(component.name)
        self._is_left = component.name in batch_format.padded_left
        self._ends_in_zeros = not (self._is_left or any(component.fill_bytes))
        self._inner_shape = component.shape_with(())[len(component.variable_axes) :]

    def pad(self, start: int, stop: int, rows: int) -> Array:
        """The records from `start` to `stop`, and fillers up to `rows`."""
        component, sizes = self._component, self._sizes[start:stop]
        shape, width, nbytes = (rows, *self._inner_shape), component.fixed_bytes, sum(sizes)
        if component.variable_axes:
            longest = max(sizes) // width if sizes else filler_length(rows)
            length = longest if self._options is None else self._options.padded(longest)
            shape, width = (rows, length, *self._inner_shape), width * length
        if nbytes == rows * width:
            return detached(np.ndarray(shape, component.dtype, self._values.slice(start, stop).packed()))
        if are_large(nbytes, len(sizes)):
            padded = self._in_place(self._values.slice(start, stop).pieces(), rows, width)
        else:
            padded = self._as_strings(self._copies(start, sizes, nbytes), rows, width)
        return np.ndarray(shape, component.dtype, padded)

    def _copies(self, start: int, sizes: list[int], nbytes: int) -> Iterable[bytes]:
        if self._packed is None:
            return map(bytes, self._values.pieces()[start : start + len(sizes)])
        first = self._values.offsets.item(start)
        return cut_copies(self._packed[first : first + nbytes], sizes)

    def _as_strings(self, pieces: Iterable[bytes], rows: int, width: int) -> Array:
        """Pad small rows as fixed-width byte strings, which NumPy fills up with zeros by itself."""
        pieces = chain(pieces, repeat(b""))
        return np.fromiter(pieces if self._ends_in_zeros else self._filled_up(pieces, width), f"S{width}", rows)

    def _filled_up(self, pieces: Iterable[bytes], width: int) -> Iterable[bytes]:
        blank = self._component.fill_bytes * (width // self._component.dtype.itemsize)
        if self._is_left:
            return (blank[len(piece) :] + piece for piece in pieces)
        return (piece + blank[len(piece) :] for piece in pieces)

    def _in_place(self, pieces: Iterable[Buffer], rows: int, width: int) -> Bytes:
        """Pad large rows one by one. NumPy releases the GIL for each copy, so the next answer can be read meanwhile."""
        padded, fill = allocate(rows * width).reshape(rows, width), self._component.fill_bytes
        value = np.frombuffer(fill, f"u{len(fill)}") if any(fill) else np.uint8(0)
        for row, piece in zip(padded, chain(pieces, repeat(b"")), strict=False):
            gap = width - len(piece)
            own, blank = (row[gap:], row[:gap]) if self._is_left else (row[: len(piece)], row[len(piece) :])
            own[:] = np.frombuffer(piece, np.uint8)
            blank.view(value.dtype).fill(value.item())
        return padded.reshape(-1)
