"""Records become a batch here, on the server for plain HTTP callers and in the client for its streams."""

import math

import numpy as np

from batchfeed.batching.fitting import fit
from batchfeed.batching.packing import pack, rows_in_order
from batchfeed.batching.recipe import Recipe
from batchfeed.batching.sizes import check_finished, check_transformed, padded_shapes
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
    if recipe.transforms:
        records = transformed(records, recipe, constants, limits)
    records, skipped = fit(records, recipe)
    assert records.ids is not None
    shapes = padded_shapes(records, recipe)
    check_finished(records, recipe, shapes, limits)
    layout, rows = recipe.spec.layout, max(len(records.ids), recipe.least_rows)
    arrays: dict[str, Array | SparseTensor] = {}
    lengths, packings = {}, {}
    packed = _packed(records, recipe) if recipe.packed else {}
    for column in records.columns:
        form, name = column.form, column.form.name
        if not form.variable_axes:
            arrays[name] = _pad(column, (rows, *(form.shape or ())), False)
            continue
        table = _extended(column.lengths, rows, 0)
        lengths[name] = published_lengths(form, table)
        if name in packed:
            arrays[name], packings[name] = packed[name]
        elif layout == "padded":
            arrays[name] = _pad(column, shapes[name], name in recipe.padded_left)
        elif layout == "sparse":
            dense_shape = np.array(padded_shape(form, table), np.int64)
            arrays[name] = SparseTensor(_positions(column), detached(column.elements()), dense_shape)
        else:
            arrays[name] = detached(column.elements())
    ids = _extended(records.ids, rows, FILLER_ID)
    return Batch(recipe.forms, arrays, lengths, ids, layout, step, skipped, packings, recipe.padded_left)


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


def _pad(column: Column, shape: tuple[int, ...], left: bool) -> Array:
    form, count = column.form, len(column.lengths)
    if (not form.variable_axes and shape[0] == count) or column.element_total == math.prod(shape):
        return detached(column.elements()).reshape(shape)
    if form.variable_axes == [0] and not form.is_string:
        # Each record is then one run of bytes in its row, and can be copied with no thought of shape.
        width = shape[1] * form.fixed_elements * form.dtype.itemsize
        return column.values.padded(shape[0], width, form.fill.tobytes(), left).view(form.dtype).reshape(shape)
    padded = np.full(shape, form.fill, form.dtype)
    for row, array in enumerate(column.arrays()):
        padded[row, ...][form.place_of(array.shape, shape[1:], left)] = array
    return padded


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
