"""Collects a writer's records. Each is checked and copied as it comes, so the caller may reuse its arrays."""

import struct
from collections.abc import Sequence
from typing import Any

import numpy as np

from batchfeed.errors import InvalidArgument
from batchfeed.records.convert import from_any, join_tensors, split_record
from batchfeed.records.records import Column, Records, check_each_within, joined, not_like, refusal, too_large
from batchfeed.records.rows import Rows
from batchfeed.records.tensors import to_tensor
from batchfeed.schema.component import Components, ResolvedComponent
from batchfeed.schema.shapes import VARIABLE

# A value's lengths, its size in bytes, and its copy. The copy is `bytes` for numbers, or an array of them for strings.
Copied = tuple[Sequence[int], int, Any]


class _ValueCopier:
    """Copies one component's values. A value of the exact type and shape skips the conversion, which is 10x slower."""

    def __init__(self, component: ResolvedComponent) -> None:
        self.component = component
        is_plain = not component.is_string and component.pipeline is None
        self._is_sequence = is_plain and component.variable_axes == [0]
        # The shape that an array must have, leaving out its first axis if that is variable.
        self._fixed = tuple(size for size in component.shape or () if size != VARIABLE)
        self._takes_arrays = self._is_sequence or (is_plain and not component.variable_axes)
        is_scalar = is_plain and component.shape == ()
        self._scalar_type = component.dtype.type if is_scalar else None
        is_integer = is_scalar and component.dtype.kind in "iu"
        self._pack_int = struct.Struct(component.dtype.char).pack if is_integer else None

    def copy(self, value: Any) -> Copied:
        kind = type(value)
        if kind is np.ndarray and self._takes_arrays and value.dtype == self.component.dtype and value.size:
            shape = value.shape
            if not self._is_sequence and shape == self._fixed:
                return (), value.nbytes, value.tobytes()
            if self._is_sequence and shape and shape[1:] == self._fixed:
                return shape[:1], value.nbytes, value.tobytes()
        elif kind is self._scalar_type:
            return (), self.component.fixed_bytes, value.tobytes()
        elif kind is int and self._pack_int is not None:
            try:
                return (), self.component.fixed_bytes, self._pack_int(value)
            except struct.error:
                pass  # The integer is out of range, and the conversion below words the error.
        return self._convert(value)

    def _convert(self, value: Any) -> Copied:
        component = self.component
        lengths, elements = to_tensor(component, value)
        if component.pipeline is not None:
            component.pipeline.check_shape(component.shape_with(lengths))
            component.pipeline.check_values(elements)
        if component.is_string:
            return lengths, elements.nbytes + sum(map(len, elements)), elements.copy()
        return lengths, elements.nbytes, elements.tobytes()

    def column(self, values: Sequence[Copied]) -> Column:
        component, (lengths, sizes, copies) = self.component, zip(*values, strict=True)
        if component.is_string:
            return join_tensors(component, list(zip(lengths, copies, strict=True)))
        table = np.array(lengths, np.int64).reshape(len(values), len(component.variable_axes))
        return Column(component, table, Rows(np.array(sizes, np.int64), list(copies)))


class RecordBuffer:
    def __init__(self, components: Components, max_bytes: int | None) -> None:
        self._components = components
        self._copiers = [_ValueCopier(component) for component in components]
        self._max_bytes = max_bytes
        names = [component.name for component in components]
        self._ties = [(place, names.index(each.like)) for place, each in enumerate(components) if each.like]
        self._runs: list[Records] = []
        self._singles: list[list[Copied]] = []  # Those that were added one at a time, since the last run.
        self.count = self.nbytes = 0

    def add(self, record: Any, index: int) -> None:
        values, nbytes = [], 0
        for copier, value in zip(self._copiers, split_record(self._components, record, index), strict=True):
            try:
                values.append(copied := copier.copy(value))
            except InvalidArgument as error:
                raise refusal(error, copier.component, index) from None
            nbytes += copied[1]
        for place, other in self._ties:
            if (own := values[place][0][0]) != (wanted := values[other][0][0]):
                raise refusal(not_like(self._components[place], own, wanted), self._components[place], index)
        if self._max_bytes is not None and nbytes > self._max_bytes:
            raise too_large(index, nbytes, f"max_bytes={self._max_bytes}")
        self._singles.append(values)
        self.count, self.nbytes = self.count + 1, self.nbytes + nbytes

    def add_many(self, records: Records) -> None:
        """They must have come from `copied`."""
        self._end_singles()
        self._runs.append(records)
        self.count, self.nbytes = self.count + len(records), self.nbytes + records.nbytes

    def _end_singles(self) -> None:
        if self._singles:
            columns = zip(self._copiers, zip(*self._singles, strict=True), strict=True)
            run = Records([copier.column(values) for copier, values in columns])
            self._runs, self._singles = [*self._runs, run], []

    def records(self) -> Records:
        """The records added so far, of which there must be at least one."""
        self._end_singles()
        return joined(self._runs)


def copied(records: Records) -> Records:
    for column in records.columns:
        column.lengths, column.values = column.lengths.copy(), column.values.copy()
    return records


def checked_copy(components: Components, given: Any, max_bytes: int | None) -> Records:
    records = copied(from_any(components, given))
    if max_bytes is not None:
        check_each_within(records, max_bytes, f"max_bytes={max_bytes}")
    return records
