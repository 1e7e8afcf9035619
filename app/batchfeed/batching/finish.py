"""Records become a batch here, on the server for plain HTTP callers and in the client for its streams."""

import math

import numpy as np

from batchfeed.batching.fitting import fit
from batchfeed.batching.packing import pack, rows_in_order
from batchfeed.batching.recipe import MAX_PADDING_BYTES, PLAIN, Recipe, Shaping
from batchfeed.errors import TooLarge
from batchfeed.records.batch import FILLER_ID, Batch, Packing, Record, SparseTensor, padded_shape, published_lengths
from batchfeed.records.records import Column, Records, element_counts
from batchfeed.records.rows import Ints, as_bytes, detached, offsets_of
from batchfeed.schema.base import brief
from batchfeed.schema.dtypes import Array

_FILLER_BYTES = 256  # The most that a filler row takes in one component's lengths.


def finish(records: Records, recipe: Recipe, step: int | None = None) -> Batch:
    records, skipped = fit(records, recipe)
    assert records.ids is not None
    spec, rows = recipe.spec, len(records)
    if spec.ending == "pad" and not recipe.packed:
        rows = max(rows, 1 if recipe.budgets else spec.batch_size or 0)
        if (rows - len(records)) * _FILLER_BYTES * len(records.columns) > MAX_PADDING_BYTES:
            raise TooLarge(f"the last batch is too large to fill up to {rows} rows", ids=records.ids.tolist())
    arrays: dict[str, Array | SparseTensor] = {}
    lengths, packings = {}, {}
    packed = _packed(records, recipe) if recipe.packed else {}
    for column in records.columns:
        form, table = column.form, _extended(column.lengths, rows, 0)
        if form.variable_axes:
            lengths[form.name] = published_lengths(form, table)
        if form.name in packed:
            arrays[form.name], packings[form.name] = packed[form.name]
        elif spec.layout == "padded" or not form.variable_axes:
            arrays[form.name] = _pad(column, rows, recipe.shapings.get(form.name, PLAIN), records.ids)
        elif spec.layout == "sparse":
            shape = np.array(padded_shape(form, table), np.int64)
            arrays[form.name] = SparseTensor(_positions(column), detached(column.elements()), shape)
        else:
            arrays[form.name] = detached(column.elements())
    return assemble(recipe, arrays, lengths, _extended(records.ids, rows, FILLER_ID), skipped, packings, step)


def assemble(
    recipe: Recipe,
    arrays: dict[str, Array | SparseTensor],
    lengths: dict[str, Ints],
    ids: Ints,
    skipped: Ints,
    packings: dict[str, Packing],
    step: int | None,
) -> Batch:
    left = {name for name, shaping in recipe.shapings.items() if shaping.pad_side == "left"}
    return Batch(recipe.forms, arrays, lengths, ids, recipe.spec.layout, step, skipped, packings, left)


def finish_one(records: Records) -> Record:
    assert records.ids is not None
    return Record({column.form.name: detached(column.arrays()[0]) for column in records.columns}, int(records.ids[0]))


def _extended(array: Ints, rows: int, filler: int) -> Ints:
    if rows == len(array):
        return array.copy()
    return np.concatenate([array, np.full((rows - len(array), *array.shape[1:]), filler)])


def _packed(records: Records, recipe: Recipe) -> dict[str, tuple[Array, Packing]]:
    columns = [column for column in records.columns if column.form.name in recipe.packed]
    row_count, widths = recipe.spec.batch_size or 0, list(recipe.packed.values())
    record_rows = rows_in_order([column.lengths[:, 0] for column in columns], widths)
    return {
        column.form.name: pack(column, record_rows, row_count, width)
        for column, width in zip(columns, widths, strict=True)
    }


def _check_padding(column: Column, shape: tuple[int, ...], ids: Ints) -> None:
    # An empty axis counts as 1, since masks and JSON still spend memory on the other axes.
    padding = math.prod(max(size, 1) for size in shape) - column.element_total
    if padding * column.form.dtype.itemsize > MAX_PADDING_BYTES:
        raise TooLarge(
            f"component {column.form.name!r} of records {brief(ids.tolist())} would be padded to {list(shape)}, over "
            f"the limit of {MAX_PADDING_BYTES} bytes of padding; ask for fewer records, or for the ragged layout",
            component=column.form.name,
            ids=ids.tolist(),
        )


def _pad(column: Column, rows: int, shaping: Shaping, ids: Ints) -> Array:
    form = column.form
    if not form.variable_axes and rows == len(ids):
        return detached(column.elements()).reshape(rows, *form.shape_with(()))
    # A batch of fillers alone still gets one position, since few models can take none.
    longest = column.lengths.max(axis=0, initial=int(rows > 0 and not len(ids))).tolist()
    shape = (rows, *form.shape_with([*map(shaping.padded, longest[:1]), *longest[1:]]))
    _check_padding(column, shape, ids)
    if column.element_total == math.prod(shape):
        return detached(column.elements()).reshape(shape)
    fill_is_zero = not form.is_string and not any(form.fill.tobytes())
    padded = np.zeros(shape, form.dtype) if fill_is_zero else np.full(shape, form.fill, form.dtype)
    left = shaping.pad_side == "left"
    if form.variable_axes == [0] and not form.is_string:
        # Each record is then one run of bytes in its row, and can be copied with no thought of shape.
        width = padded.strides[0]
        column.values.scatter(
            as_bytes(padded), np.arange(len(ids)) * width + (width - column.values.sizes if left else 0)
        )
    else:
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
