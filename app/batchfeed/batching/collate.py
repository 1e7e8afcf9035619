"""Records become a batch here, on the server for plain HTTP callers and in the client for its streams."""

from collections.abc import Callable

import numpy as np

from batchfeed.batching.batch_format import BatchFormat
from batchfeed.batching.packing import pack, rows_in_order
from batchfeed.batching.padding import RowPadder, pad_by_shape
from batchfeed.batching.sizes import check_collated, check_transformed
from batchfeed.batching.too_long import apply_limits
from batchfeed.records.batch import FILLER_ID, Batch, Packing, Record, SparseTensor, padded_shape, published_lengths
from batchfeed.records.records import Column, Records, element_counts
from batchfeed.records.rows import Ints, detached, positions_in
from batchfeed.schema.dtypes import Array
from batchfeed.schema.limits import Limits
from batchfeed.transforms.run import Constants, transform


def transformed(
    records: Records, batch_format: BatchFormat, constants: Constants | None, limits: Limits | None = None
) -> Records:
    if not batch_format.transforms:
        return records
    assert constants is not None
    check_transformed(records, batch_format.training, limits)
    return transform(records, batch_format.training, constants)


def collate(
    records: Records,
    batch_format: BatchFormat,
    step: int | None = None,
    constants: Constants | None = None,
    limits: Limits | None = None,
) -> Batch:
    """Transform the records, apply the limits on length, and pad, pack or sparsify. Only a server has `limits`."""
    collator = Collator(transformed(records, batch_format, constants, limits), batch_format, limits)
    return collator.batch(0, len(collator.records), step, records.epoch)


class Collator:
    """Makes batches from slices of transformed records, doing only once the work that the batches share.

    The limit on a batch's size applies to all the records together.
    """

    def __init__(self, records: Records, batch_format: BatchFormat, limits: Limits | None = None) -> None:
        self.records, self.skipped = apply_limits(records, batch_format)
        check_collated(self.records, batch_format, limits)
        assert self.records.ids is not None
        self._ids, self._batch_format = self.records.ids, batch_format
        columns = self.records.columns
        self._builders = {column.component.name: _builder(column, batch_format) for column in columns}
        self._variable = [column for column in columns if column.component.variable_axes]

    def batch(self, start: int, stop: int, step: int | None, epoch: int = 0) -> Batch:
        batch_format = self._batch_format
        rows = max(stop - start, batch_format.least_rows)
        packed = _packed(self.records.slice(start, stop), batch_format) if batch_format.packed else {}
        arrays: dict[str, Array | SparseTensor] = {}
        lengths, packings = {}, {}
        for name, build in self._builders.items():
            if name in packed:
                arrays[name], packings[name] = packed[name]
            else:
                arrays[name] = build(start, stop, rows)
        for column in self._variable:
            table = _extended(column.lengths[start:stop], rows, 0)
            lengths[column.component.name] = published_lengths(column.component, table)
        ids, layout = _extended(self._ids[start:stop], rows, FILLER_ID), batch_format.spec.layout
        components, left = batch_format.components, batch_format.padded_left
        return Batch(components, arrays, lengths, ids, layout, step, self.skipped, packings, left, epoch)


def collate_one(
    records: Records, batch_format: BatchFormat, constants: Constants | None = None, limits: Limits | None = None
) -> Record:
    records = transformed(records, batch_format, constants, limits)
    assert records.ids is not None
    arrays = {column.component.name: detached(column.arrays()[0]) for column in records.columns}
    return Record(arrays, int(records.ids[0]), records.epoch)


def _extended(array: Ints, rows: int, filler: int) -> Ints:
    if rows == len(array):
        return array.copy()
    return np.concatenate([array, np.full((rows - len(array), *array.shape[1:]), filler)])


def _packed(records: Records, batch_format: BatchFormat) -> dict[str, tuple[Array, Packing]]:
    widths, rows = batch_format.packed, batch_format.spec.batch_size or 0
    columns = {column.component.name: column for column in records.columns if column.component.name in widths}
    record_rows = rows_in_order([columns[name].lengths[:, 0] for name in widths], list(widths.values()))
    return {
        name: pack(column, record_rows, rows, widths[name], batch_format.least_rows) for name, column in columns.items()
    }


def _builder(column: Column, batch_format: BatchFormat) -> Callable[[int, int, int], Array | SparseTensor]:
    """A function that gives the column's array for the records from `start` to `stop`, with fillers up to `rows`."""
    component, layout = column.component, batch_format.spec.layout
    if component.variable_axes and layout == "sparse":
        return lambda start, stop, rows: _sparse(column.slice(start, stop), rows)
    if component.variable_axes and layout != "padded":
        return lambda start, stop, rows: detached(column.slice(start, stop).elements())
    if component.is_string or component.variable_axes not in ([], [0]):
        return lambda start, stop, rows: pad_by_shape(column.slice(start, stop), rows, batch_format)
    if component.variable_axes or batch_format.least_rows or not column.values.is_packed:
        return RowPadder(column, batch_format).pad
    stacked = column.elements().reshape(len(column.lengths), *component.shape_with(()))
    return lambda start, stop, rows: detached(stacked[start:stop])


def _sparse(column: Column, rows: int) -> SparseTensor:
    dense_shape = np.array(padded_shape(column.component, _extended(column.lengths, rows, 0)), np.int64)
    return SparseTensor(_positions(column), detached(column.elements()), dense_shape)


def _positions(column: Column) -> Ints:
    """Where each element would lie in the padded array."""
    component = column.component
    assert component.shape is not None
    counts = element_counts(component, column.lengths)
    positions = np.empty((int(counts.sum()), 1 + len(component.shape)), np.int64)
    rows = positions[:, 0] = np.repeat(np.arange(len(counts)), counts)
    rest = positions_in(counts)
    for axis in reversed(range(len(component.shape))):
        variable = axis in component.variable_axes
        size = column.lengths[rows, component.variable_axes.index(axis)] if variable else component.shape[axis]
        rest, positions[:, 1 + axis] = np.divmod(rest, size)
    return positions
