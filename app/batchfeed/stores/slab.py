"""Records in memory, addressed by slot number, in one array for each column."""

from array import array
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from batchfeed.records.records import Column, Records
from batchfeed.records.rows import Ints, Rows, repeated
from batchfeed.schema.component import ResolvedComponent
from batchfeed.stores.allocator import release_gradually

# Up to this width a value is smaller than the object that would otherwise hold it.
_INLINE_BYTES = 32
_SMALLEST_WORTH_COMPACTING = 4096
# Growing and compacting hold up every caller, so neither touches more slots than this at once.
_SLOTS_AT_ONCE = 2**14
_SMALL_OBJECT_BYTES = 479  # With its header, the largest `bytes` that Python allocates by itself.
_NOTHING = np.array([None])


class _Inline:
    """Small values of one size, side by side."""

    def __init__(self, width: int) -> None:
        self.width = width
        self.arrays: list[NDArray[Any]] = [np.zeros(0, f"V{width}")]

    def put(self, slots: Ints, rows: Rows) -> None:
        self.arrays[0][slots] = rows.packed().view(self.arrays[0].dtype)

    def get(self, slots: Ints) -> Rows:
        return Rows(self.sizes(slots), self.arrays[0][slots].view(np.uint8))

    def sizes(self, slots: Ints) -> Ints:
        return repeated(self.width, len(slots))

    def keep_only(self, slots: Ints) -> None:
        self.arrays = [self.arrays[0][slots]]


class _Boxed:
    """Any other values, each in a buffer of its own, so that it is freed when it leaves."""

    def __init__(self) -> None:
        self.arrays: list[NDArray[Any]] = [np.zeros(0, np.int64), np.zeros(0, object)]

    def put(self, slots: Ints, rows: Rows) -> None:
        sizes, values = self.arrays
        sizes[slots], values[slots] = rows.sizes, np.fromiter(rows.to_keep(), object, len(slots))

    def get(self, slots: Ints) -> Rows:
        sizes, values = self.arrays
        return Rows(sizes[slots], values.take(slots).tolist())

    def free(self, slots: Ints) -> None:
        self.arrays[1].put(slots, _NOTHING)

    def keep_only(self, slots: Ints) -> None:
        """Small values move too: Python frees their memory by the megabyte, and a few survivors would keep it all."""
        self.arrays = sizes, values = [each[slots] for each in self.arrays]
        small = np.flatnonzero(sizes <= _SMALL_OBJECT_BYTES)
        values[small] = np.fromiter([bytes(memoryview(value)) for value in values[small].tolist()], object, len(small))

    def sizes(self, slots: Ints) -> Ints:
        return self.arrays[0][slots]


def _strips_for(component: ResolvedComponent) -> list[_Inline | _Boxed]:
    if component.is_string:
        return [_Boxed(), _Boxed()]
    width = component.fixed_bytes
    return [_Inline(width) if not component.variable_axes and width <= _INLINE_BYTES else _Boxed()]


def _kept_axes(component: ResolvedComponent) -> int:
    """How many lengths are kept for a record. Where its size tells its one length, none is."""
    return 0 if len(component.variable_axes) == 1 and not component.is_string else len(component.variable_axes)


def _length_table(component: ResolvedComponent, kept: Ints, slots: Ints, sizes: Ints) -> Ints:
    if kept.shape[1]:
        return kept.take(slots, axis=0)
    return (sizes // component.fixed_bytes)[:, None] if component.variable_axes else np.empty((len(slots), 0), np.int64)


def bookkeeping_bytes(components: Sequence[ResolvedComponent]) -> int:
    """About how much memory a record takes beyond its data: id, order, lengths, and a header for each box."""
    boxes = sum(isinstance(strip, _Boxed) for component in components for strip in _strips_for(component))
    return 24 + 8 * sum(map(_kept_axes, components)) + 60 * boxes


class Slab:
    def __init__(self, components: Sequence[ResolvedComponent]) -> None:
        self.components = components
        self.ids: Ints = np.zeros(0, np.int64)
        self._lengths = [np.zeros((0, _kept_axes(component)), np.int64) for component in components]
        self._columns = [_strips_for(component) for component in components]
        self._strips = [strip for strips in self._columns for strip in strips]
        self._boxed = [strip for strip in self._strips if isinstance(strip, _Boxed)]
        self._inline_bytes = sum(strip.width for strip in self._strips if isinstance(strip, _Inline))
        self._free = array("q")
        self._unswept: list[Ints] = []  # Free slots that still have their values.
        self.nbytes = 0

    def __len__(self) -> int:
        return len(self.ids) - len(self._free)

    @property
    def is_sparse(self) -> bool:
        return len(self) <= _SLOTS_AT_ONCE and len(self.ids) > max(_SMALLEST_WORTH_COMPACTING, 8 * len(self))

    def put(self, records: Records, ids: Ints) -> Ints:
        self.sweep()
        slots = self._allocate(len(records))
        self.ids[slots] = ids
        for column, lengths, strips in zip(records.columns, self._lengths, self._columns, strict=True):
            if lengths.shape[1]:
                lengths[slots] = column.lengths
            for strip, rows in zip(strips, column.parts, strict=True):
                strip.put(slots, rows)
        self.nbytes += records.nbytes
        return slots

    def get(self, slots: Ints) -> Records:
        columns = []
        for component, kept, strips in zip(self.components, self._lengths, self._columns, strict=True):
            parts = [strip.get(slots) for strip in strips]
            columns.append(Column(component, _length_table(component, kept, slots, parts[0].sizes), *parts))
        return Records(columns, self.ids[slots])

    def free(self, slots: Ints) -> None:
        """The memory comes back with the next `sweep`."""
        self.nbytes -= self.weigh(slots)
        self._free.frombytes(slots.tobytes())
        if self._boxed:
            self._unswept.append(slots)

    @property
    def needs_sweeping(self) -> bool:
        return bool(self._unswept)

    def sweep(self) -> None:
        while self._unswept:
            slots = np.sort(self._unswept.pop())  # Neighbours in slots tend to be neighbours in memory.
            for strip in self._boxed:
                strip.free(slots)

    @property
    def _arrays(self) -> list[NDArray[Any]]:
        return [self.ids, *self._lengths, *(values for strip in self._strips for values in strip.arrays)]

    def weigh(self, slots: Ints) -> int:
        return int(np.add.reduce(self.sizes(slots)))

    def sizes(self, slots: Ints) -> Ints:
        sizes = repeated(self._inline_bytes, len(slots))
        for strip in self._boxed:
            sizes += strip.sizes(slots)
        return sizes

    def lengths(self, slots: Ints) -> dict[str, Ints]:
        """The length of each variable component."""
        return {
            component.name: _length_table(component, kept, slots, strips[0].sizes(slots))[:, 0]
            for component, kept, strips in zip(self.components, self._lengths, self._columns, strict=True)
            if component.variable_axes
        }

    def priorities(self, slots: Ints) -> Ints:
        return self._strips[0].get(slots).packed().view(np.int64)

    def compact(self, slots: Ints) -> Ints:
        """Keep only `slots`, which must be all that are in use, and give their new numbers."""
        old = self._arrays
        self.ids = self.ids[slots]
        self._lengths = [lengths[slots] for lengths in self._lengths]
        for strip in self._strips:
            strip.keep_only(slots)
        self._free, self._unswept = array("q"), []
        release_gradually(old)
        return np.arange(len(slots))

    def clear(self) -> None:
        self.compact(np.empty(0, np.int64))
        self.nbytes = 0

    def _allocate(self, count: int) -> Ints:
        if len(self._free) < count:
            old = len(self.ids)
            new = old + max(count - len(self._free), min(old // 8, _SLOTS_AT_ONCE))
            for values in self._arrays:
                # In place, a large array grows without being copied. No view of these arrays is ever handed out.
                values.resize((new, *values.shape[1:]), refcheck=False)
            self._free.frombytes(np.arange(old, new, dtype=np.int64).tobytes())
        start = len(self._free) - count
        slots = np.array(self._free[start:], np.int64)
        del self._free[start:]
        return slots
