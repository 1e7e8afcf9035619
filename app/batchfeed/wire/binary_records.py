"""Unpadded records as safetensors: what an enqueue sends, a raw fetch answers and the journal keeps."""

import math
from collections.abc import Mapping

import numpy as np

from batchfeed.errors import InvalidArgument
from batchfeed.records.batch import published_lengths
from batchfeed.records.convert import as_records
from batchfeed.records.records import Column, Records, check_lengths, element_counts, errors_at, record_bytes, refusal
from batchfeed.records.rows import Ints, as_bytes, offsets_of
from batchfeed.schema.base import MAX_RECORDS, brief
from batchfeed.schema.component import Components, ResolvedComponent
from batchfeed.schema.dtypes import Array, cast_array
from batchfeed.schema.shapes import MAX_RANK
from batchfeed.wire.safetensors import Entry, Scattered

IDS = ":ids"
LENGTHS = ":lengths"
SIZES = ":sizes"

_INT64 = np.dtype(np.int64)
_UINT8 = np.dtype(np.uint8)
# Empty records take no bytes in a dense tensor, so a tiny body could otherwise claim any number of them.
_MAX_EMPTY_RECORDS = 2**20


def to_tensors(records: Records) -> dict[str, Array | Scattered]:
    tensors: dict[str, Array | Scattered] = {} if records.ids is None else {IDS: records.ids}
    for column in records.columns:
        component = column.component
        if component.variable_axes:
            tensors[component.name + LENGTHS] = published_lengths(component, column.lengths)
        shape = (column.element_total,) if component.variable_axes else (len(records), *component.shape_with(()))
        if column.sizes is None:
            tensors[component.name] = Scattered(component.dtype, shape, column.values.buffers())
        else:
            tensors[component.name] = Scattered(_UINT8, (column.values.nbytes,), column.values.buffers())
            tensors[component.name + SIZES] = Scattered(_INT64, shape, column.sizes.buffers())
    return tensors


def from_tensors(components: Components, tensors: Mapping[str, Array], ready: Mapping[str, Column] = {}) -> Records:
    """Check tensors against a queue's components. They may be ragged, dense, or padded with lengths.

    `ready` has the columns whose values were received into their own buffers, and so are not among the tensors.
    """
    unread = dict(tensors)
    ids = unread.pop(IDS, None)
    columns = []
    for component in components:
        if component.name in ready:
            columns.append(ready[component.name])
            if component.variable_axes:
                unread.pop(component.name + LENGTHS, None)
            continue
        with errors_at(component):
            columns.append(_read_column(component, unread))
    if unread:
        names = [component.name for component in components]
        raise InvalidArgument(f"tensor {brief(next(iter(unread)))} is unknown; the queue has the components {names}")
    records = as_records(columns)
    records.ids = ids
    return records


def unpadded_sizes(component: ResolvedComponent, values: Entry, table: Array | None) -> tuple[Ints, Ints] | None:
    """The records' lengths and sizes in bytes, or None if the tensor is padded or its values would need checking."""
    if component.is_string or component.dtype == bool or values.dtype != component.dtype:
        return None
    if table is None:
        lengths = _dense_lengths(component, values.shape)
    elif _is_padded(component, values.shape):
        return None
    else:
        _check_ragged(component, values.shape, lengths := _read_lengths(component, table))
    return lengths, record_bytes(component, lengths)


def _read_column(component: ResolvedComponent, unread: dict[str, Array]) -> Column:
    data = _take(unread, component.name, _UINT8 if component.is_string else component.dtype)
    # For strings, it is the tensor of sizes that has the records' shape. The data is only their bytes, end to end.
    cells = _integers(_take(unread, component.name + SIZES)) if component.is_string else data
    real = None
    if component.variable_axes and component.name + LENGTHS in unread:
        lengths = _read_lengths(component, unread.pop(component.name + LENGTHS))
        if _is_padded(component, cells.shape):
            real = _real_cells(component, cells, lengths)
        else:
            _check_ragged(component, cells.shape, lengths)
    else:
        lengths = _dense_lengths(component, cells.shape)
    if not component.is_string:
        column = Column.of_numbers(component, lengths, cells if real is None else cells[real])
        if component.dtype == bool:
            _refuse_first(column, as_bytes(column.elements()) > 1, "a bool must be the byte 0 or 1")
        return column
    sizes, data = cells.ravel(), data.ravel()
    if (sizes.size and not 0 <= sizes.min() <= sizes.max() <= min(len(data), MAX_RECORDS)) or sizes.sum() != len(data):
        raise InvalidArgument(f"its sizes do not add up to its {len(data)} bytes")
    if real is not None:
        sizes, data = sizes[real.ravel()], data[np.repeat(real.ravel(), sizes)]
    column = Column.of_strings(component, lengths, sizes, data)
    if component.dtype_name == "text":
        _check_utf8(column, sizes)
    return column


def _take(unread: dict[str, Array], name: str, dtype: np.dtype | None = None) -> Array:
    if name not in unread:
        raise InvalidArgument(f"the tensor {name!r} is missing")
    tensor = unread.pop(name)
    if dtype is not None and tensor.dtype != dtype:
        raise InvalidArgument(f"dtype is {tensor.dtype.name}, not {dtype.name}; binary tensors are never cast")
    return tensor


def _integers(tensor: Array) -> Ints:
    if tensor.dtype.kind not in "iu":
        raise InvalidArgument(f"lengths and sizes must be integers, not {tensor.dtype.name}")
    return cast_array(tensor, _INT64)


def _check_count(shape: tuple[int, ...]) -> None:
    if shape[0] > _MAX_EMPTY_RECORDS and 0 in shape:
        raise InvalidArgument(f"one request may hold at most {_MAX_EMPTY_RECORDS} empty records")


def _read_lengths(component: ResolvedComponent, tensor: Array) -> Ints:
    lengths = _integers(tensor[:, None] if tensor.ndim == 1 else tensor)
    axes = len(component.variable_axes)
    if lengths.ndim != 2 or not (lengths.shape[1] <= MAX_RANK if component.shape is None else lengths.shape[1] == axes):
        raise InvalidArgument(f"its lengths have shape {list(tensor.shape)}, not [records, {axes}]")
    _check_count(lengths.shape)
    if component.shape is None:
        lengths = np.pad(lengths, [(0, 0), (0, MAX_RANK - lengths.shape[1])], constant_values=-1)
    check_lengths(component, lengths)
    return lengths


def _dense_lengths(component: ResolvedComponent, shape: tuple[int, ...]) -> Ints:
    if not shape:
        raise InvalidArgument("the tensor needs a first axis that counts the records")
    if shape[1:] == component.shape and not component.variable_axes:
        return np.empty((shape[0], 0), np.int64)
    try:
        lengths = np.array([component.lengths_of(shape[1:])], np.int64)
    except InvalidArgument as error:
        hint = f", or flat with {component.name + LENGTHS!r}" if component.variable_axes else ""
        raise InvalidArgument(f"{error}; send the records along a first axis{hint}") from None
    _check_count(shape)
    check_lengths(component, lengths)
    return np.repeat(lengths, shape[0], axis=0)


def _is_padded(component: ResolvedComponent, shape: tuple[int, ...]) -> bool:
    """Whether a tensor that comes with lengths is padded, rather than ragged."""
    return component.shape is not None and len(shape) == len(component.shape) + 1


def _check_ragged(component: ResolvedComponent, shape: tuple[int, ...], lengths: Ints) -> None:
    total = int(np.add.reduce(element_counts(component, lengths)))
    is_stacked = component.shape is not None and component.variable_axes == [0] and shape[1:] == component.shape[1:]
    if math.prod(shape) != total or not (len(shape) == 1 or is_stacked):
        raise InvalidArgument(f"its lengths call for {total} flat elements, but its shape is {list(shape)}")


def _real_cells(component: ResolvedComponent, cells: Array, lengths: Ints) -> Array:
    """Which cells of a padded tensor are not padding."""
    if len(cells) != len(lengths):
        raise InvalidArgument(f"it has {len(cells)} rows, but {len(lengths)} lengths")
    too_long = (lengths > component.lengths_of(cells.shape[1:])).any(axis=1)
    if too_long.any():
        record = int(too_long.argmax())
        raise refusal(f"lengths {lengths[record].tolist()} exceed the shape {list(cells.shape[1:])}", component, record)
    real = np.ones(cells.shape, bool)
    for axis, length in zip(component.variable_axes, lengths.T, strict=True):
        if real.size:
            inside = np.arange(cells.shape[axis + 1]) < length[:, None]
            real &= np.expand_dims(inside, [other for other in range(1, cells.ndim) if other != axis + 1])
    return real


def _check_utf8(column: Column, sizes: Ints) -> None:
    """Every element is valid if all the bytes together are, and no element starts inside a character."""
    data = column.values.packed()
    wrong = np.zeros(len(data), bool)
    try:
        str(data.data, "utf-8")
    except UnicodeDecodeError as error:
        wrong[error.start] = True
    starts = offsets_of(sizes)[:-1][sizes > 0]
    wrong[starts] |= data[starts] & 0xC0 == 0x80
    _refuse_first(column, wrong, "text must be valid UTF-8")


def _refuse_first(column: Column, wrong_bytes: Array, cause: str) -> None:
    if wrong_bytes.any():
        record = np.searchsorted(column.values.offsets, wrong_bytes.argmax(), side="right") - 1
        raise refusal(cause, column.component, int(record))
