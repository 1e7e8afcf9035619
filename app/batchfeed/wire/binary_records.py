"""Unfinished records as safetensors: what an enqueue sends, a raw fetch answers and the journal keeps."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from batchfeed.errors import InvalidArgument
from batchfeed.records.batch import published_lengths
from batchfeed.records.convert import matched
from batchfeed.records.records import Column, Records, blaming, check_lengths, element_counts, record_bytes, refusal
from batchfeed.records.rows import Ints, as_bytes, offsets_of
from batchfeed.schema.base import MAX_RECORDS, brief
from batchfeed.schema.component import MAX_RANK, Form
from batchfeed.schema.dtypes import Array, cast_array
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
        form = column.form
        if form.variable_axes:
            tensors[form.name + LENGTHS] = published_lengths(form, column.lengths)
        shape = (column.element_total,) if form.variable_axes else (len(records), *form.shape_with(()))
        if column.sizes is None:
            tensors[form.name] = Scattered(form.dtype, shape, column.values.buffers())
        else:
            tensors[form.name] = Scattered(_UINT8, (column.values.nbytes,), column.values.buffers())
            tensors[form.name + SIZES] = Scattered(_INT64, shape, column.sizes.buffers())
    return tensors


def from_tensors(forms: Sequence[Form], tensors: Mapping[str, Array], ready: Mapping[str, Column] = {}) -> Records:
    """Check tensors against a queue's components. They may be ragged, dense, or padded with lengths.

    The values of the columns that are `ready` are not among them.
    """
    unread = dict(tensors)
    ids = unread.pop(IDS, None)
    columns = []
    for form in forms:
        if form.name in ready:
            columns.append(ready[form.name])
            if form.variable_axes:
                unread.pop(form.name + LENGTHS, None)
            continue
        with blaming(form):
            columns.append(_read_column(form, unread))
    if unread:
        names = [form.name for form in forms]
        raise InvalidArgument(f"tensor {brief(next(iter(unread)))} is unknown; the queue has the components {names}")
    records = matched(columns)
    records.ids = ids
    return records


def unpadded_sizes(form: Form, values: Entry, table: Array | None) -> tuple[Ints, Ints] | None:
    """The lengths and sizes of the records in a tensor, if it can be checked unseen and has them end to end."""
    if form.is_string or form.dtype == bool or values.dtype != form.dtype:
        return None
    if table is None:
        lengths = _dense_lengths(form, values.shape)
    elif _is_padded(form, values.shape):
        return None
    else:
        _check_ragged(form, values.shape, lengths := _read_lengths(form, table))
    return lengths, record_bytes(form, lengths)


def _read_column(form: Form, unread: dict[str, Array]) -> Column:
    data = _take(unread, form.name, _UINT8 if form.is_string else form.dtype)
    # A string's sizes stand where numbers would, and have the shape that they would have.
    cells = _integers(_take(unread, form.name + SIZES)) if form.is_string else data
    real = None
    if form.variable_axes and form.name + LENGTHS in unread:
        lengths = _read_lengths(form, unread.pop(form.name + LENGTHS))
        if _is_padded(form, cells.shape):
            real = _real_cells(form, cells, lengths)
        else:
            _check_ragged(form, cells.shape, lengths)
    else:
        lengths = _dense_lengths(form, cells.shape)
    if not form.is_string:
        column = Column.of_numbers(form, lengths, cells if real is None else cells[real])
        if form.dtype == bool:
            _refuse_first(column, as_bytes(column.elements()) > 1, "a bool must be the byte 0 or 1")
        return column
    sizes, data = cells.ravel(), data.ravel()
    if (sizes.size and not 0 <= sizes.min() <= sizes.max() <= min(len(data), MAX_RECORDS)) or sizes.sum() != len(data):
        raise InvalidArgument(f"its sizes do not add up to its {len(data)} bytes")
    if real is not None:
        sizes, data = sizes[real.ravel()], data[np.repeat(real.ravel(), sizes)]
    column = Column.of_strings(form, lengths, sizes, data)
    if form.dtype_name == "text":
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


def _read_lengths(form: Form, tensor: Array) -> Ints:
    lengths = _integers(tensor[:, None] if tensor.ndim == 1 else tensor)
    axes = len(form.variable_axes)
    if lengths.ndim != 2 or not (lengths.shape[1] <= MAX_RANK if form.shape is None else lengths.shape[1] == axes):
        raise InvalidArgument(f"its lengths have shape {list(tensor.shape)}, not [records, {axes}]")
    _check_count(lengths.shape)
    if form.shape is None:
        lengths = np.pad(lengths, [(0, 0), (0, MAX_RANK - lengths.shape[1])], constant_values=-1)
    check_lengths(form, lengths)
    return lengths


def _dense_lengths(form: Form, shape: tuple[int, ...]) -> Ints:
    if not shape:
        raise InvalidArgument("the tensor needs a first axis that counts the records")
    if shape[1:] == form.shape and not form.variable_axes:
        return np.empty((shape[0], 0), np.int64)
    try:
        lengths = np.array([form.lengths_of(shape[1:])], np.int64)
    except InvalidArgument as error:
        hint = f", or flat with {form.name + LENGTHS!r}" if form.variable_axes else ""
        raise InvalidArgument(f"{error}; send the records along a first axis{hint}") from None
    _check_count(shape)
    check_lengths(form, lengths)
    return np.repeat(lengths, shape[0], axis=0)


def _is_padded(form: Form, shape: tuple[int, ...]) -> bool:
    """Of a tensor that comes with lengths."""
    return form.shape is not None and len(shape) == len(form.shape) + 1


def _check_ragged(form: Form, shape: tuple[int, ...], lengths: Ints) -> None:
    total = int(np.add.reduce(element_counts(form, lengths)))
    is_stacked = form.shape is not None and form.variable_axes == [0] and shape[1:] == form.shape[1:]
    if math.prod(shape) != total or not (len(shape) == 1 or is_stacked):
        raise InvalidArgument(f"its lengths call for {total} flat elements, but its shape is {list(shape)}")


def _real_cells(form: Form, cells: Array, lengths: Ints) -> Array:
    """Which cells of a padded tensor are not padding."""
    if len(cells) != len(lengths):
        raise InvalidArgument(f"it has {len(cells)} rows, but {len(lengths)} lengths")
    too_long = (lengths > form.lengths_of(cells.shape[1:])).any(axis=1)
    if too_long.any():
        record = int(too_long.argmax())
        raise refusal(f"lengths {lengths[record].tolist()} exceed the shape {list(cells.shape[1:])}", form, record)
    real = np.ones(cells.shape, bool)
    for axis, length in zip(form.variable_axes, lengths.T, strict=True):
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
        raise refusal(cause, column.form, int(record))
