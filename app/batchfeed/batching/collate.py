"""Records become a batch here, on the server for plain HTTP callers and in the client for its streams."""

from collections.abc import Callable

import numpy as np

from batchfeed.batching.batch_format import Recipe
from batchfeed.batching.packing import pack, rows_in_order
from batchfeed.batching.padding import RowPadder, pad_by_shape
from batchfeed.batching.sizes import check_finished, check_transformed
from batchfeed.batching.too_long import fit
from batchfeed.records.batch import FILLER_ID, Batch, Packing, Record, SparseTensor, padded_shape, published_lengths
from batchfeed.records.records import Column, Records, element_counts
from batchfeed.records.rows import Ints, detached, offsets_of
from batchfeed.schema.dtypes import Array
from batchfeed.schema.limits import Limits
from batchfeed.transforms.run import Constants, transform


def transformed(records: Records, recipe: Recipe, constants: Constants | None, limits: Limits | None = None) -> Records:
    if not recipe.transforms:
        return records
    assert constants is not None
    check_transformed(records, recipe, limits)
    return transform(records, recipe.training, constants)


def finish(
    records: Records,
    recipe: Recipe,
    step: int | None = None,
    constants: Constants | None = None,
    limits: Limits | None = None,
) -> Batch:
    """Transform, fit to the limits on length, and then pad, pack or sparsify. Only a server has `limits`."""
    batcher = Batcher(transformed(records, recipe, constants, limits), recipe, limits)
    return batcher.batch(0, len(batcher.records), step)


class Batcher:
    """Makes batches of transformed records. What is the same for all of them is done once.

    It refuses records that could not make one batch all together.
    """

    def __init__(self, records: Records, recipe: Recipe, limits: Limits | None = None) -> None:
        self.records, self.skipped = fit(records, recipe)
        check_finished(self.records, recipe, limits)
        assert self.records.ids is not None
        self._ids, self._recipe = self.records.ids, recipe
        columns = self.records.columns
        self._makers = {column.form.name: _maker(column, recipe) for column in columns}
        self._variable = [column for column in columns if column.form.variable_axes]

    def batch(self, start: int, stop: int, step: int | None) -> Batch:
        recipe = self._recipe
        rows = max(stop - start, recipe.least_rows)
        packed = _packed(self.records.slice(start, stop), recipe) if recipe.packed else {}
        arrays: dict[str, Array | SparseTensor] = {}
        lengths, packings = {}, {}
        for name, make in self._makers.items():
            if name in packed:
                arrays[name], packings[name] = packed[name]
            else:
                arrays[name] = make(start, stop, rows)
        for column in self._variable:
            lengths[column.form.name] = published_lengths(column.form, _extended(column.lengths[start:stop], rows, 0))
        ids, layout = _extended(self._ids[start:stop], rows, FILLER_ID), recipe.spec.layout
        return Batch(recipe.forms, arrays, lengths, ids, layout, step, self.skipped, packings, recipe.padded_left)


def finish_one(
    records: Records, recipe: Recipe, constants: Constants | None = None, limits: Limits | None = None
) -> Record:
    records = transformed(records, recipe, constants, limits)
    assert records.ids is not None
    return Record({column.form.name: detached(column.arrays()[0]) for column in records.columns}, int(records.ids[0]))


def _extended(array: Ints, rows: int, filler: int) -> Ints:
    if rows == len(array):
        return array.copy()
    return np.concatenate([array, np.full((rows - len(array), *array.shape[1:]), filler)])


def _packed(records: Records, recipe: Recipe) -> dict[str, tuple[Array, Packing]]:
    columns = [column for column in records.columns if column.form.name in recipe.packed]
    rows, widths = recipe.spec.batch_size or 0, list(recipe.packed.values())
    record_rows = rows_in_order([column.lengths[:, 0] for column in columns], widths)
    return {
        column.form.name: pack(column, record_rows, rows, width) for column, width in zip(columns, widths, strict=True)
    }


def _maker(column: Column, recipe: Recipe) -> Callable[[int, int, int], Array | SparseTensor]:
    """Gives the column's value in a batch, from the start and stop of its records and its rows with fillers."""
    form, layout = column.form, recipe.spec.layout
    if form.variable_axes and layout == "sparse":
        return lambda start, stop, rows: _sparse(column.slice(start, stop), rows)
    if form.variable_axes and layout != "padded":
        return lambda start, stop, rows: detached(column.slice(start, stop).elements())
    if form.is_string or form.variable_axes not in ([], [0]):
        return lambda start, stop, rows: pad_by_shape(column.slice(start, stop), rows, recipe)
    if form.variable_axes or recipe.least_rows or not column.values.is_packed:
        return RowPadder(column, recipe).pad
    stacked = column.elements().reshape(len(column.lengths), *form.shape_with(()))
    return lambda start, stop, rows: detached(stacked[start:stop])


def _sparse(column: Column, rows: int) -> SparseTensor:
    dense_shape = np.array(padded_shape(column.form, _extended(column.lengths, rows, 0)), np.int64)
    return SparseTensor(_positions(column), detached(column.elements()), dense_shape)


def _positions(column: Column) -> Ints:
    """Where each element would lie in the padded array."""
    form = column.form
    assert form.shape is not None
    counts = element_counts(form, column.lengths)
    positions = np.empty((int(counts.sum()), 1 + len(form.shape)), np.int64)
    rows = positions[:, 0] = np.repeat(np.arange(len(counts)), counts)
    rest = np.arange(len(rows)) - offsets_of(counts)[rows]
    for axis in reversed(range(len(form.shape))):
        variable = axis in form.variable_axes
        size = column.lengths[rows, form.variable_axes.index(axis)] if variable else form.shape[axis]
        rest, positions[:, 1 + axis] = np.divmod(rest, size)
    return positions
