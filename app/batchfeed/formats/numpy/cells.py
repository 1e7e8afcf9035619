"""Cells that are the rows of a NumPy array."""

import sys
from contextlib import suppress

import numpy as np

from batchfeed.errors import InvalidArgument
from batchfeed.formats.tables import IGNORE_INDEX, IGNORED, BadCells, CellGroup, ColumnRule
from batchfeed.formats.value_cells import ValueCells
from batchfeed.records.convert import to_column
from batchfeed.records.records import Column
from batchfeed.records.rows import Ints
from batchfeed.schema.dtypes import Array, dtype_name


class ArrayCells:
    def __init__(self, array: Array) -> None:
        array = array.astype(array.dtype.newbyteorder("="), copy=False)
        self._array = array.astype(str) if array.dtype.kind == "M" else array

    def take(self, rows: Ints) -> "ArrayCells":
        return ArrayCells(self._array[rows])

    def summarize(self) -> list[CellGroup]:
        array = self._array
        group = CellGroup(str(dtype_name(array.dtype)), array.shape[1:], len(array), 0, f"<{array.dtype}>")
        has_ignored = array.ndim > 1 and array.dtype.kind in "if" and (array == IGNORE_INDEX).any()
        return [group, group._replace(dtype=IGNORED)] if has_ignored else [group]

    def present(self, rule: ColumnRule) -> Array:
        return np.ones(self._array.shape if rule.companion and rule.companion.shape else len(self._array), bool)

    def convert(self, rule: ColumnRule) -> Column:
        if self._array.dtype.kind == "U":  # NumPy would turn a code beyond Unicode's range into a broken `str`.
            codes = np.ascontiguousarray(self._array).view(np.uint32)
            if (wrong := (codes > sys.maxunicode)).any():
                raise BadCells(np.flatnonzero(wrong.reshape(len(self._array), -1).any(axis=1)), "it is not Unicode")
        with suppress(InvalidArgument):
            if not rule.component.is_string and self._array.dtype.kind in "biuf":
                return to_column(rule.component, rule.cast(self._array))
        return ValueCells(self._array.tolist()).convert(rule)
