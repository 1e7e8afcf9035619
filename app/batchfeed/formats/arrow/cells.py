"""Cells that have an Arrow type, as Parquet and Arrow files give them."""

from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from batchfeed.errors import InvalidArgument
from batchfeed.formats.tables import IGNORE_INDEX, IGNORED, IRREGULAR, NOTHING, NULL, CellGroup, ColumnRule
from batchfeed.formats.value_cells import ValueCells
from batchfeed.records.records import Column, check_lengths
from batchfeed.records.rows import Ints
from batchfeed.schema.component import ResolvedComponent
from batchfeed.schema.shapes import VARIABLE


def string_column(component: ResolvedComponent, lengths: Ints, strings: pa.Array) -> Column:
    """Arrow keeps strings end to end, as a `Column` does, so this needs no loop over them."""
    strings = strings.cast(pa.large_binary())
    _, offsets, data = strings.buffers()
    if not len(strings):
        return Column.of_strings(component, lengths, np.empty(0, np.int64), np.empty(0, np.uint8))
    bounds = np.frombuffer(offsets, np.int64)[strings.offset : strings.offset + len(strings) + 1]
    values = np.frombuffer(data or b"", np.uint8)[bounds[0] : bounds[-1]]
    return Column.of_strings(component, lengths, np.diff(bounds), values)


def is_list(kind: pa.DataType) -> bool:
    return bool(pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind))


def describe(kind: pa.DataType) -> tuple[str | None, tuple[int, ...]]:
    """The dtype, if there is one, and the shape. Dates and decimals are text, which holds them exactly."""
    types = pa.types
    if is_list(kind):
        dtype, shape = describe(kind.value_type)
        return dtype, (getattr(kind, "list_size", 0) or VARIABLE, *shape)
    if types.is_dictionary(kind):
        return describe(kind.value_type)
    if types.is_null(kind):
        return NOTHING, ()
    if types.is_boolean(kind):
        return "bool", ()
    if types.is_integer(kind) or types.is_floating(kind):
        return str(kind) if types.is_integer(kind) else f"float{kind.bit_width}", ()
    if types.is_duration(kind):
        return "int64", ()
    if "binary" in str(kind).partition("<")[0]:
        return "string", ()
    is_text = "string" in str(kind).partition("<")[0] or types.is_decimal(kind)
    return "text" if is_text or types.is_timestamp(kind) or types.is_date(kind) or types.is_time(kind) else None, ()


def plain_type(kind: pa.DataType) -> pa.DataType:
    """The type whose Python values are those of JSON, or bytes."""
    if isinstance(kind, pa.BaseExtensionType):
        return plain_type(kind.storage_type)
    if pa.types.is_map(kind):
        return pa.large_list(plain_type(pa.struct([("key", kind.key_type), ("value", kind.item_type)])))
    if pa.types.is_struct(kind):
        return pa.struct([(field.name, plain_type(field.type)) for field in kind])
    if is_list(kind):
        return pa.large_list(plain_type(kind.value_type))
    dtype = describe(kind)[0]
    plain = {"text": pa.large_string(), "string": pa.large_binary(), NOTHING: pa.null()}
    return plain.get(dtype or NOTHING) or pa.from_numpy_dtype(np.dtype(dtype))


class ArrowCells:
    def __init__(self, cells: pa.Array) -> None:
        self._cells = cells

    def take(self, rows: Ints) -> "ArrowCells":
        return ArrowCells(self._cells.take(rows))

    def summarize(self) -> list[CellGroup]:
        dtype, shape = describe(self._cells.type)
        cells = level = self._cells
        shown = f"<{cells.type}>"
        groups = [CellGroup(NULL, (), cells.null_count, 0, shown)] if cells.null_count else []
        if cells.null_count == len(cells):
            return groups
        rows = np.arange(len(cells))  # The row that each value of the level is in.
        for rank in range(1, len(shape) + 1):
            sizes = pc.list_value_length(level).fill_null(0).to_numpy()
            if ((rows[1:] == rows[:-1]) & (sizes[1:] != sizes[:-1])).any():
                dtype = IRREGULAR
            level, rows = level.flatten(), np.repeat(rows, sizes) if rank < len(shape) else rows
            if level.null_count:
                groups.append(CellGroup(NULL, shape[:rank], level.null_count, 0, shown))
        is_signed = shape and (pa.types.is_signed_integer(level.type) or pa.types.is_floating(level.type))
        if is_signed and IGNORE_INDEX in level.to_numpy(zero_copy_only=False):
            groups.append(CellGroup(IGNORED, shape, 1, 0, shown))
        return [*groups, CellGroup(dtype or NOTHING, shape, len(cells), 0, shown)]

    def present(self, rule: ColumnRule) -> Any:
        if rule.companion and rule.companion.shape:
            return ValueCells(self._cells.cast(plain_type(self._cells.type)).to_pylist()).present(rule)
        return self._cells.is_valid().to_numpy(zero_copy_only=False)

    def convert(self, rule: ColumnRule) -> Column:
        cells = self._cells.cast(plain_type(self._cells.type))
        with suppress(InvalidArgument, pa.ArrowInvalid):
            if column := _convert_whole(cells, rule):
                return column
        return ValueCells(cells.to_pylist()).convert(rule)


def _convert_whole(cells: pa.Array, rule: ColumnRule) -> Column | None:
    """Convert all the cells at once, or give None if a null, a ragged row or their type needs them one by one."""
    component, count = rule.component, len(cells)
    if component.shape is None:
        return None
    shapes = np.zeros((count, len(component.shape)), np.int64)
    lists = np.ones(count, np.int64)  # How many lists each row has at this depth.
    for axis, declared in enumerate(component.shape):
        if not is_list(cells.type) or cells.null_count:
            return None
        sizes = pc.list_value_length(cells).to_numpy()
        shapes[:, axis] = max(declared, 0)
        shapes[lists > 0, axis] = sizes[(np.cumsum(lists) - lists)[lists > 0]]
        if (np.repeat(shapes[:, axis], lists) != sizes).any() or (declared != VARIABLE and (sizes != declared).any()):
            return None
        cells, lists = cells.flatten(), lists * shapes[:, axis]
    dtype, shape = describe(cells.type)
    if shape or cells.null_count or component.is_string != (dtype in ("text", "string")):
        return None
    lengths = shapes[:, component.variable_axes]
    check_lengths(component, lengths)
    if component.is_string:
        strings = cells.cast(pa.large_string()) if component.dtype_name == "text" else cells
        return string_column(component, lengths, strings)
    return Column.of_numbers(component, lengths, rule.cast(cells.to_numpy(zero_copy_only=False)))
