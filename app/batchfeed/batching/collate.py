"""Records become a batch here, on the server for plain HTTP callers and in the client for its streams."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import accumulate, pairwise, repeat, starmap
from typing import Any

import numpy as np

from batchfeed.batching.batch_format import BatchFormat
from batchfeed.batching.packing import pack, rows_in_order
from batchfeed.batching.padding import pad_by_shape, pad_rows
from batchfeed.batching.sizes import check_collated, check_transformed
from batchfeed.batching.too_long import NO_IDS, apply_limits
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
    kept, skipped = apply_limits(transformed(records, batch_format, constants, limits), batch_format)
    check_collated(kept, batch_format, limits)
    return next(batches_of(kept, batch_format, [len(kept)], [step], [records.epoch], skipped))


def batches_of(
    records: Records,
    batch_format: BatchFormat,
    counts: Sequence[int],
    steps: Iterable[int | None],
    epochs: Iterable[int],
    skipped: Ints = NO_IDS,
) -> Iterator[Batch]:
    """A batch for each count of records that are transformed and within the limits, made when it is asked for.

    The work that the batches share is done once, since a small batch costs more in Python than in copying.
    """
    assert records.ids is not None
    spans = list(starmap(slice, pairwise(accumulate(counts, initial=0))))
    rows = [max(count, batch_format.least_rows) for count in counts] if batch_format.least_rows else counts
    names = [column.component.name for column in records.columns]
    variable = [column for column in records.columns if column.component.variable_axes]
    variable_names = [column.component.name for column in variable]
    arrays_of_each = zip(*[_arrays(column, batch_format, spans, rows) for column in records.columns], strict=True)
    lengths = [_lengths(column, spans, rows, rows == counts) for column in variable]
    ids = _per_record(records.ids, spans, rows, rows == counts, FILLER_ID)
    components, layout, left = batch_format.components, batch_format.spec.layout, batch_format.padded_left
    for span, step, epoch, values, own_ids, *tables in zip(
        spans, steps, epochs, arrays_of_each, ids, *lengths, strict=False
    ):
        arrays, packings = dict(zip(names, values, strict=True)), {}
        if batch_format.packed:
            for name, packed in _packed(records.slice(span.start, span.stop), batch_format).items():
                arrays[name], packings[name] = packed
        own_lengths = dict(zip(variable_names, tables, strict=True))
        yield Batch(components, arrays, own_lengths, own_ids, layout, step, skipped, packings, left, epoch)


def collate_one(
    records: Records, batch_format: BatchFormat, constants: Constants | None = None, limits: Limits | None = None
) -> Record:
    records = transformed(records, batch_format, constants, limits)
    assert records.ids is not None
    arrays = {column.component.name: detached(column.arrays()[0]) for column in records.columns}
    return Record(arrays, int(records.ids[0]), records.epoch)


def _lengths(column: Column, spans: Sequence[slice], rows: Sequence[int], are_full: bool) -> Iterator[Ints]:
    component = column.component
    if component.shape is None:  # Its axes depend on the batch's records.
        return map(partial(published_lengths, component), _per_record(column.lengths, spans, rows, are_full, 0))
    return _per_record(published_lengths(component, column.lengths), spans, rows, are_full, 0)


def _per_record(
    array: Ints, spans: Sequence[slice], rows: Sequence[int], are_full: bool, filler: int
) -> Iterator[Ints]:
    parts = map(array.__getitem__, spans)
    return map(np.ndarray.copy, parts) if are_full else map(_extended, parts, rows, repeat(filler))


def _extended(array: Ints, rows: int, filler: int) -> Ints:
    return np.concatenate([array, np.full((rows - len(array), *array.shape[1:]), filler)])


def _packed(records: Records, batch_format: BatchFormat) -> dict[str, tuple[Array, Packing]]:
    widths, rows = batch_format.packed, batch_format.spec.batch_size or 0
    columns = {column.component.name: column for column in records.columns if column.component.name in widths}
    record_rows = rows_in_order([columns[name].lengths[:, 0] for name in widths], list(widths.values()))
    return {
        name: pack(column, record_rows, rows, widths[name], batch_format.least_rows) for name, column in columns.items()
    }


def _arrays(column: Column, batch_format: BatchFormat, spans: Sequence[slice], rows: Sequence[int]) -> Iterator[Any]:
    """The column's array for each span of records, with fillers up to its `rows`. None if it is packed."""
    component, layout = column.component, batch_format.spec.layout
    parts = (column.slice(span.start, span.stop) for span in spans)
    if component.name in batch_format.packed:
        return repeat(None, len(spans))
    if component.variable_axes and layout == "sparse":
        return map(_sparse, parts, rows)
    if component.variable_axes and layout != "padded":
        return (detached(part.elements()) for part in parts)
    if component.is_string or component.variable_axes not in ([], [0]):
        return map(pad_by_shape, parts, rows, repeat(batch_format))
    if component.variable_axes or batch_format.least_rows or not column.values.is_packed:
        return pad_rows(column, batch_format, spans, rows)
    stacked = column.elements().reshape(len(column.lengths), *component.shape_with(()))
    return map(detached, map(stacked.__getitem__, spans))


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
