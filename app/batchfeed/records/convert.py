"""Callers' records and columns as `Records`.

Uniform input is converted a whole column at a time. Other input is converted record by record, and so is input that
fails, so that the error can name the record.
"""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from itertools import chain
from operator import itemgetter
from typing import Any

import numpy as np

from batchfeed.errors import InvalidArgument
from batchfeed.kernels.columns import join_arrays
from batchfeed.records.records import Column, Records, check_lengths, errors_at, record_bytes, refusal
from batchfeed.records.rows import LARGE_ROW, Ints, Rows, are_large, as_bytes
from batchfeed.records.tensors import as_array, cast_elements, is_array, snapshot, to_tensor
from batchfeed.schema.base import brief
from batchfeed.schema.component import Components, ResolvedComponent
from batchfeed.schema.dtypes import Array
from batchfeed.schema.shapes import VARIABLE

Tensor = tuple[list[int], Array]


def from_any(components: Components, records: Mapping[str, Any] | Iterable[Any]) -> Records:
    """A mapping is read as columns, and any other iterable as records."""
    if hasattr(records, "keys"):  # A DataFrame is no Mapping, and iterating it would give its column names.
        return from_columns(components, _by_name(components, dict(records), None))
    if isinstance(records, str | bytes) or not isinstance(records, Iterable):
        raise InvalidArgument(f"expected a mapping of columns or a list of records, got {brief(records)}")
    return from_records(components, records)


def from_records(components: Components, records: Iterable[Any]) -> Records:
    if type(records) is list and set(map(type, records)) == {dict} and set(map(len, records)) == {len(components)}:
        with suppress(KeyError):
            return from_columns(components, [[*map(itemgetter(each.name), records)] for each in components])
    if type(records) in (list, tuple) or is_array(records):
        rows = [split_record(components, record, index) for index, record in enumerate(records)]
    else:  # Making the next record may overwrite this one, as when a generator refills one buffer.
        rows = [[*map(snapshot, split_record(components, record, index))] for index, record in enumerate(records)]
    return from_columns(components, list(zip(*rows, strict=True)) if rows else [()] * len(components))


def from_columns(components: Components, values: Sequence[Any]) -> Records:
    return as_records([to_column(component, column) for component, column in zip(components, values, strict=True)])


def as_records(columns: Sequence[Column]) -> Records:
    """The columns as records, after checking that all have the same number of them."""
    name, count = columns[0].component.name, len(columns[0].lengths)
    for column in columns:
        if len(column.lengths) != count:
            raise refusal(f"has {len(column.lengths)} records, but {name!r} has {count}", column.component)
    return Records(columns)


def split_record(components: Components, record: Any, index: int) -> Sequence[Any]:
    """A record's values in the order of the components."""
    if isinstance(record, (dict, Mapping)):
        return _by_name(components, record, index)
    if isinstance(record, list | tuple):
        if len(record) == len(components) and not _lacks_its_list(components, record):
            return record
    elif len(components) == 1:
        return (record,)
    names = [component.name for component in components]
    expected = f"the components {names}, by name or as a list of {len(names)}, as in {{{names[0]!r}: ...}}"
    raise refusal(f"expected {expected}; got {brief(record)}", record=index)


def _lacks_its_list(components: Components, record: Sequence[Any]) -> bool:
    """Whether the caller wrote `[5]` for `[[5]]`. The outer list is the record, and its items are the components."""
    return len(components) == 1 and bool(components[0].shape) and isinstance(record[0], int | float | str)


def _by_name(components: Components, values: Mapping[str, Any], index: int | None) -> list[Any]:
    found = [values[component.name] for component in components if component.name in values]
    if len(found) == len(components) == len(values):
        return found
    names = [component.name for component in components]
    unknown = [key for key in values if key not in names]
    for component in components:
        if component.name not in values:
            raise refusal("is missing" + (f"; got {brief(unknown)} instead" if unknown else ""), component, index)
    cause = f"component {brief(unknown[0])} is unknown; the queue has {names}"
    raise InvalidArgument(cause) if index is None else refusal(cause, record=index)


def to_column(component: ResolvedComponent, values: Any) -> Column:
    with errors_at(component):
        if is_array(values):
            values = as_array(values)
        elif isinstance(values, Sequence) and not isinstance(values, list | tuple | range | str | bytes | bytearray):
            values = list(values)  # Such as a data set's column, which is slow to index.
        if not isinstance(values, list | tuple | range | np.ndarray) or getattr(values, "ndim", 1) == 0:
            raise InvalidArgument(f"expected one value for each record, got {brief(values)}")
        if isinstance(values, np.ndarray) and not len(values) and values.ndim > 1:
            component.lengths_of(values.shape[1:])
    with suppress(InvalidArgument):
        if column := _convert_uniform(component, values):
            return column
    tensors = []
    for index, value in enumerate(values):
        with errors_at(component, index):
            tensors.append(to_tensor(component, value))
    return join_tensors(component, tensors)


def join_tensors(component: ResolvedComponent, tensors: Sequence[Tensor]) -> Column:
    table = np.array([lengths for lengths, _ in tensors], np.int64).reshape(len(tensors), len(component.variable_axes))
    return _join_arrays(component, table, [elements for _, elements in tensors])


def _convert_uniform(component: ResolvedComponent, values: Sequence[Any] | Array) -> Column | None:
    count = len(values)
    if isinstance(values, np.ndarray):
        lengths = np.array([component.lengths_of(values.shape[1:])], np.int64).repeat(count, axis=0)
        check_lengths(component, lengths[:1])
        return Column.of_elements(component, lengths, cast_elements(component, values.ravel()))
    if component.shape == ():
        return Column.of_elements(component, np.empty((count, 0), np.int64), cast_elements(component, values))
    if count and is_array(values[0]) and component.shape and not component.is_string:
        return _convert_arrays(component, component.shape, values)
    if component.shape == (VARIABLE,) and set(map(type, values)) == {list}:
        lengths = np.fromiter(map(len, values), np.int64, count).reshape(count, 1)
        return Column.of_elements(component, lengths, cast_elements(component, list(chain.from_iterable(values))))
    return None


def _convert_arrays(component: ResolvedComponent, declared: tuple[int, ...], arrays: Sequence[Any]) -> Column | None:
    if type(arrays[0]) is not np.ndarray:  # They may be another library's tensors.
        if len(set(map(type, arrays))) > 1:
            return None
        arrays = list(map(as_array, arrays))
    dtype, shapes = arrays[0].dtype, np.empty((len(arrays), len(declared)), np.int64)
    is_plain = dtype == component.dtype or dtype.kind in "biuf"
    joined = join_arrays(arrays, len(declared), LARGE_ROW * len(arrays), shapes.reshape(-1)) if is_plain else None
    if joined is None:
        if not all(type(each) is np.ndarray and each.dtype == dtype and each.ndim == len(declared) for each in arrays):
            return None
        shapes[:] = [each.shape for each in arrays]
    if any((shapes[:, axis] != size).any() for axis, size in enumerate(declared) if size != VARIABLE):
        return None
    lengths = shapes[:, component.variable_axes]
    check_lengths(component, lengths)
    if joined is None:
        return _join_arrays(component, lengths, arrays)
    elements = cast_elements(component, np.frombuffer(joined, dtype))
    return Column.of_numbers(component, lengths, elements, are_own=True)


def _join_arrays(component: ResolvedComponent, lengths: Ints, arrays: Sequence[Array]) -> Column:
    """Join arrays of one dtype into a column. Large ones are not copied, but sent from where they lie."""
    if not arrays:
        return Column.of_elements(component, lengths, np.empty(0, component.dtype))
    if component.is_string:
        return Column.of_elements(component, lengths, np.concatenate(arrays))
    sizes = record_bytes(component, lengths)
    if are_large(int(sizes.sum()), len(arrays)):
        if arrays[0].dtype != component.dtype:
            arrays = [cast_elements(component, array.ravel()) for array in arrays]
        return Column(component, lengths, Rows(sizes, [*map(as_bytes, arrays)]))
    joined = np.concatenate(arrays, axis=None)
    return Column(component, lengths, Rows(sizes, as_bytes(cast_elements(component, joined))))
