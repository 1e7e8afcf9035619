"""Pads a column's records to one shape."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from batchfeed.batching.batch_format import BatchFormat
from batchfeed.batching.sizes import filler_length, shape_when_padded
from batchfeed.kernels.batches import pad
from batchfeed.records.buffers import allocate
from batchfeed.records.records import Column
from batchfeed.records.rows import detached
from batchfeed.schema.dtypes import Array


def pad_by_shape(column: Column, rows: int, batch_format: BatchFormat) -> Array:
    shape = shape_when_padded(column, rows, batch_format)
    if column.element_total == math.prod(shape):
        return detached(column.elements()).reshape(shape)
    return column.padded(shape, left=column.component.name in batch_format.padded_left)


def pad_rows(column: Column, batch_format: BatchFormat, spans: Sequence[slice], rows: Sequence[int]) -> Iterator[Array]:
    """Each span of records, with fillers up to its `rows`.

    It is a faster way for numbers that vary in their first axis at most, where a record is one run of bytes.
    """
    component, values, unit = column.component, column.values, column.component.fixed_bytes
    options, is_left = batch_format.length_options.get(component.name), component.name in batch_format.padded_left
    inner_shape, dtype = component.shape_with(())[len(component.variable_axes) :], component.dtype
    offset, data = values.offsets.item, values.packed() if values.is_packed else None
    for span, count in zip(spans, rows, strict=True):
        sizes, first, last = values.sizes[span], offset(span.start), offset(span.stop)
        if component.variable_axes:
            length = sizes.item(sizes.argmax()) // unit if len(sizes) else filler_length(count)
            length = length if options is None else options.padded(length)
            shape, width = (count, length, *inner_shape), unit * length
        else:
            shape, width = (count, *inner_shape), unit
        if last - first == count * width:
            yield detached(np.ndarray(shape, dtype, values.slice(span.start, span.stop).packed()))
        else:
            pieces = values.spans(span.start, span.stop) if data is None else [data[first:last]]
            pad(pieces, sizes, component.fill_bytes, is_left, width, padded := allocate(count * width))
            yield np.ndarray(shape, dtype, padded)
