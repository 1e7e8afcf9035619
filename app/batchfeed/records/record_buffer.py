"""Collects a writer's records. Each is checked and copied as it comes, so the caller may reuse its arrays."""

import struct
from collections.abc import Sequence
from typing import Any

import numpy as np

from batchfeed.errors import InvalidArgument
from batchfeed.records.convert import join_tensors, split_record
from batchfeed.records.records import Column, Records, refusal, too_large
from batchfeed.records.rows import Rows
from batchfeed.records.tensors import to_tensor
from batchfeed.schema.component import VARIABLE, Form

# A value's lengths, its size, and a copy: bytes for numbers, and an array of bytes for strings.
Kept = tuple[Sequence[int], int, Any]


class _Keeper:
    """Copies one component's values. Those that plainly fit skip the conversion, which costs ten times the copy."""

    def __init__(self, form: Form) -> None:
        self.form = form
        is_plain = not form.is_string and form.pipeline is None
        self._is_sequence = is_plain and form.variable_axes == [0]
        # The shape of an array that fits, after its first axis if that varies.
        self._fixed = tuple(size for size in form.shape or () if size != VARIABLE)
        self._takes_arrays = self._is_sequence or (is_plain and not form.variable_axes)
        is_scalar = is_plain and form.shape == ()
        self._scalar_type = form.dtype.type if is_scalar else None
        self._pack_int = struct.Struct(form.dtype.char).pack if is_scalar and form.dtype.kind in "iu" else None

    def keep(self, value: Any) -> Kept:
        kind = type(value)
        if kind is np.ndarray and self._takes_arrays and value.dtype == self.form.dtype and value.size:
            shape = value.shape
            if not self._is_sequence and shape == self._fixed:
                return (), value.nbytes, value.tobytes()
            if self._is_sequence and shape and shape[1:] == self._fixed:
                return shape[:1], value.nbytes, value.tobytes()
        elif kind is self._scalar_type:
            return (), self.form.fixed_bytes, value.tobytes()
        elif kind is int and self._pack_int is not None:
            try:
                return (), self.form.fixed_bytes, self._pack_int(value)
            except struct.error:
                pass  # The conversion says why.
        return self._convert(value)

    def _convert(self, value: Any) -> Kept:
        form = self.form
        lengths, elements = to_tensor(form, value)
        if form.pipeline is not None:
            form.pipeline.check_shape(form.shape_with(lengths))
            form.pipeline.check_values(elements)
        if form.is_string:
            return lengths, elements.nbytes + sum(map(len, elements)), elements.copy()
        return lengths, elements.nbytes, elements.tobytes()

    def column(self, values: Sequence[Kept]) -> Column:
        form, (lengths, sizes, copies) = self.form, zip(*values, strict=True)
        if form.is_string:
            return join_tensors(form, list(zip(lengths, copies, strict=True)))
        table = np.array(lengths, np.int64).reshape(len(values), len(form.variable_axes))
        return Column(form, table, Rows(np.array(sizes, np.int64), list(copies)))


class RecordBuffer:
    def __init__(self, forms: Sequence[Form], max_bytes: int | None) -> None:
        self._forms = forms
        self._keepers = [_Keeper(form) for form in forms]
        self._max_bytes = max_bytes
        self._records: list[list[Kept]] = []
        self.count = self.nbytes = 0

    def add(self, record: Any, index: int) -> None:
        values, nbytes = [], 0
        for keeper, value in zip(self._keepers, split_record(self._forms, record, index), strict=True):
            try:
                values.append(kept := keeper.keep(value))
            except InvalidArgument as error:
                raise refusal(error, keeper.form, index) from None
            nbytes += kept[1]
        if self._max_bytes is not None and nbytes > self._max_bytes:
            raise too_large(index, nbytes, f"max_bytes={self._max_bytes}")
        self._records.append(values)
        self.count, self.nbytes = len(self._records), self.nbytes + nbytes

    def records(self) -> Records:
        """There must be some."""
        columns = zip(self._keepers, zip(*self._records, strict=True), strict=True)
        return Records([keeper.column(values) for keeper, values in columns])
