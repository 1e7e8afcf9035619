"""How large a batch will be, worked out from its records' shapes before anything is allocated."""

import math

from batchfeed.batching.batch_format import PACKING_BYTES, BatchFormat
from batchfeed.errors import TooLarge
from batchfeed.records.records import Column, Records
from batchfeed.records.rows import largest
from batchfeed.schema.base import brief
from batchfeed.schema.limits import GIB, Limits
from batchfeed.transforms.run import transformed_bytes

_DEFAULT_BYTES = Limits().batch_bytes
_INDEX_BYTES = 8


def filler_length(rows: int) -> int:
    """The padded length of a batch that has only fillers. It is 1, because few models can take a length of 0."""
    return int(rows > 0)


def shape_when_padded(column: Column, rows: int, batch_format: BatchFormat) -> tuple[int, ...]:
    """The column's shape in a padded batch of `rows`, fillers included."""
    component, lengths = column.component, column.lengths
    if not lengths.size:
        longest = [filler_length(rows)] * len(component.variable_axes)
    elif len(component.variable_axes) == 1:
        longest = [largest(lengths)]
    else:
        longest = lengths.max(axis=0, initial=0).tolist()
    if component.name in batch_format.length_options:
        longest[0] = batch_format.length_options[component.name].padded(longest[0])
    return (rows, *component.shape_with(longest))


def _positions(shape: tuple[int, ...]) -> int:
    """The elements of an array. An empty axis counts as 1, since masks and JSON still take memory for the others."""
    return math.prod(shape) or math.prod(size or 1 for size in shape)


def collated_bytes(records: Records, batch_format: BatchFormat) -> int:
    """The size of the batch that `collate` makes of records which have been transformed already."""
    rows, layout = max(len(records), batch_format.least_rows), batch_format.spec.layout
    total = rows * _INDEX_BYTES
    for column in records.columns:
        component = column.component
        width = component.dtype.itemsize
        if not component.variable_axes:
            total += rows * component.fixed_bytes
        elif component.name in batch_format.packed:
            positions = (batch_format.spec.batch_size or 0) * batch_format.packed[component.name]
            total += positions * (component.fixed_bytes + PACKING_BYTES)
        elif layout == "padded":
            total += _positions(shape_when_padded(column, rows, batch_format)) * width
        else:
            indices = 1 + len(component.shape or ()) if layout == "sparse" else 0
            total += column.element_total * (width + indices * _INDEX_BYTES)
        total += rows * len(component.variable_axes) * _INDEX_BYTES
        total += column.values.nbytes if component.is_string else 0
    return total


def check_collated(records: Records, batch_format: BatchFormat, limits: Limits | None) -> None:
    if not _is_over(size := collated_bytes(records, batch_format), records, limits):
        return
    rows = max(len(records), batch_format.least_rows)
    shapes = {
        column.component.name: shape_when_padded(column, rows, batch_format)
        for column in records.columns
        if column.component.variable_axes and column.component.name not in batch_format.packed
    }
    if batch_format.spec.layout != "padded" or not shapes:
        raise _refusal(records, f"take {size} bytes", "", limits)
    name = max(shapes, key=lambda name: _positions(shapes[name]))
    what = f"be padded to {list(shapes[name])} in {name!r} and take {size} bytes"
    raise _refusal(records, what, ", or for the ragged layout", limits, component=name)


def check_transformed(records: Records, training: bool, limits: Limits | None) -> None:
    size = sum(transformed_bytes(column, training) for column in records.columns if column.component.pipeline)
    if _is_over(size, records, limits):
        raise _refusal(records, f"take {size} bytes after its transforms", "", limits)


def _is_over(size: int, records: Records, limits: Limits | None) -> bool:
    if limits is not None:
        return size > limits.batch_bytes
    # A client has no limits to set, so it accepts records of any size, and only bounds what collating adds to them.
    return size > _DEFAULT_BYTES and size - records.nbytes > _DEFAULT_BYTES


def _refusal(records: Records, would: str, otherwise: str, limits: Limits | None, **details: str) -> TooLarge:
    ids = [] if records.ids is None else records.ids.tolist()
    what = f"the batch of records {brief(ids)} would {would}"
    if limits is None:
        error = TooLarge(
            f"{what}; the records have {records.nbytes} bytes, and a batch that is made in this process may add at "
            f"most {_DEFAULT_BYTES // GIB} GiB to that; ask for fewer records, or shorter ones"
        )
    else:
        error = limits.too_large("batch_bytes", what, f"ask for fewer records{otherwise}")
    error.details |= {"ids": ids, **details}
    return error
