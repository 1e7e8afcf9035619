"""Records become a batch here, on the server for plain HTTP callers and in the client for its streams."""

import math

import numpy as np

from batchfeed.errors import TooLarge
from batchfeed.records.batch import FILLER_ID, Batch, Record, SparseTensor, padded_shape, published_lengths
from batchfeed.records.records import Column, Records, element_counts
from batchfeed.records.rows import Ints, as_bytes, detached, offsets_of
from batchfeed.schema.base import brief
from batchfeed.schema.batch import BatchSpec, ConsumerSpec, Layout
from batchfeed.schema.dtypes import Array

MAX_PADDING_BYTES = 2**30


def finish(records: Records, spec: BatchSpec, step: int | None = None) -> Batch:
    assert records.ids is not None
    fill_up = (spec.ending if isinstance(spec, ConsumerSpec) else spec.last) == "pad"
    rows = spec.batch_size if fill_up else len(records)
    forms, arrays, lengths = {}, {}, {}
    for column in records.columns:
        form = forms[column.form.name] = column.form
        _check_padding(column, rows, spec.layout, records.ids)
        table = _extended(column.lengths, rows, 0)
        arrays[form.name] = _lay_out(column, table, spec.layout)
        if form.variable_axes:
            lengths[form.name] = published_lengths(form, table)
    return Batch(forms, arrays, lengths, _extended(records.ids, rows, FILLER_ID), spec.layout, step)


def finish_one(records: Records) -> Record:
    assert records.ids is not None
    arrays = {
        column.form.name: detached(column.elements()).reshape(column.form.shape_with(column.lengths[0].tolist()))
        for column in records.columns
    }
    return Record(arrays, int(records.ids[0]))


def _extended(array: Ints, rows: int, filler: int) -> Ints:
    if rows == len(array):
        return array.copy()
    return np.concatenate([array, np.full((rows - len(array), *array.shape[1:]), filler)])


def _check_padding(column: Column, rows: int, layout: Layout, ids: Ints) -> None:
    form = column.form
    if form.variable_axes and layout != "padded":
        return
    if not form.variable_axes and rows == len(ids):
        return
    shape = (rows, *padded_shape(form, column.lengths)[1:])
    # An empty axis counts as 1, since masks and JSON still spend memory on the other axes.
    padding = math.prod(max(size, 1) for size in shape) - column.element_total
    if padding * form.dtype.itemsize > MAX_PADDING_BYTES:
        raise TooLarge(
            f"component {form.name!r} of records {brief(ids.tolist())} would be padded to {list(shape)}, over the "
            f"limit of {MAX_PADDING_BYTES} bytes of padding; ask for fewer records, or for the ragged layout",
            component=form.name,
            ids=ids.tolist(),
        )


def _lay_out(column: Column, lengths: Ints, layout: Layout) -> Array | SparseTensor:
    shape = padded_shape(column.form, lengths)
    if layout == "padded" or not column.form.variable_axes:
        return _pad(column, shape)
    if layout == "sparse":
        return SparseTensor(_positions(column), detached(column.elements()), np.array(shape, np.int64))
    return detached(column.elements())


def _pad(column: Column, shape: tuple[int, ...]) -> Array:
    form = column.form
    if column.element_total == math.prod(shape):
        return detached(column.elements()).reshape(shape)
    fill_is_zero = not form.is_string and not any(form.fill.tobytes())
    padded = np.zeros(shape, form.dtype) if fill_is_zero else np.full(shape, form.fill, form.dtype)
    if form.variable_axes == [0] and not form.is_string:
        # Each record is then a prefix of its row, so bytes can be copied with no thought of shape.
        target, width = as_bytes(padded).data, padded.strides[0]
        for start, piece in zip(range(0, len(target), width), column.values.pieces(), strict=False):
            target[start : start + len(piece)] = piece
        return padded
    elements, offsets = column.elements(), offsets_of(element_counts(form, column.lengths)).tolist()
    for row, own in enumerate(map(form.shape_with, column.lengths.tolist())):
        padded[row, ...][tuple(map(slice, own))] = elements[offsets[row] : offsets[row + 1]].reshape(own)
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
