"""Callers' records and columns as `Records`.

Uniform input is converted a column at a time. Anything else, and anything wrong, goes record by record, which is
what finds the record to blame.
"""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from itertools import chain
from operator import attrgetter
from typing import Any

import numpy as np

from batchfeed.errors import InvalidArgument
from batchfeed.records.records import Column, Records, blaming, check_lengths, record_bytes, refusal
from batchfeed.records.rows import Ints, Rows, are_large, as_bytes
from batchfeed.records.tensors import as_array, cast_elements, is_array, snapshot, to_tensor
from batchfeed.schema.base import brief
from batchfeed.schema.component import VARIABLE, ResolvedComponent
from batchfeed.schema.dtypes import Array

Tensor = tuple[list[int], Array]


def from_any(components: Sequence[ResolvedComponent], records: Mapping[str, Any] | Iterable[Any]) -> Records:
    """A mapping is read as columns, and any other iterable as records."""
    if hasattr(records, "keys"):  # A DataFrame is no Mapping, and iterating it would give its column names.
        return from_columns(components, _by_name(components, dict(records), None))
    if isinstance(records, str | bytes) or not isinstance(records, Iterable):
        raise InvalidArgument(f"expected a mapping of columns or a list of records, got {brief(records)}")
    return from_records(components, records)


def from_records(components: Sequence[ResolvedComponent], records: Iterable[Any]) -> Records:
    if type(records) in (list, tuple) or is_array(records):
        rows = [split_record(components, record, index) for index, record in enumerate(records)]
    else:  # Making the next record may overwrite this one, as when a generator refills one buffer.
        rows = [[*map(snapshot, split_record(components, record, index))] for index, record in enumerate(records)]
    return from_columns(components, list(zip(*rows, strict=True)) if rows else [()] * len(components))


def from_columns(components: Sequence[ResolvedComponent], values: Sequence[Any]) -> Records:
    return matched([to_column(component, column) for component, column in zip(components, values, strict=True)])


def matched(columns: Sequence[Column]) -> Records:
    first = columns[0]
    for column in columns:
        if len(column.lengths) != len(first.lengths):
            raise refusal(
                f"has {len(column.lengths)} records, but {first.component.name!r} has {len(first.lengths)}",
                column.component,
            )
    return Records(columns)


def split_record(components: Sequence[ResolvedComponent], record: Any, index: int) -> Sequence[Any]:
    """A record's values in the order of the components."""
    if isinstance(record, (dict, Mapping)):
        return _by_name(components, record, index)
    if isinstance(record, list | tuple):
        if len(record) == len(components) and not _lacks_its_list(components, record):
            return record
    elif len(components) == 1:
        return (record,)
    raise refusal(
        f"expected the components {[component.name for component in components]}, "
        f"by name or as a list of {len(components)}, as in "
        f"{{{components[0].name!r}: ...}}; got {brief(record)}",
        record=index,
    )


def _lacks_its_list(components: Sequence[ResolvedComponent], record: Sequence[Any]) -> bool:
    """`[5]` where `[[5]]` was meant: a list is the record, and its items are the components."""
    return len(components) == 1 and bool(components[0].shape) and isinstance(record[0], int | float | str)


def _by_name(components: Sequence[ResolvedComponent], values: Mapping[str, Any], index: int | None) -> list[Any]:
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
    with blaming(component):
        if is_array(values):
            values = as_array(values)
        if not isinstance(values, list | tuple | range | np.ndarray) or getattr(values, "ndim", 1) == 0:
            raise InvalidArgument(f"expected one value for each record, got {brief(values)}")
        if isinstance(values, np.ndarray) and not len(values) and values.ndim > 1:
            component.lengths_of(values.shape[1:])
    with suppress(InvalidArgument):
        if column := _convert_uniform(component, values):
            return column
    tensors = []
    for index, value in enumerate(values):
        with blaming(component, index):
            tensors.append(to_tensor(component, value))
    return join_tensors(component, tensors)


def join_tensors(component: ResolvedComponent, tensors: Sequence[Tensor]) -> Column:
    lengths = np.array([lengths for lengths, _ in tensors], np.int64).reshape(
        len(tensors), len(component.variable_axes)
    )
    return _join_arrays(component, lengths, [elements for _, elements in tensors])


def _convert_uniform(component: ResolvedComponent, values: Sequence[Any] | Array) -> Column | None:
    count = len(values)
    if isinstance(values, np.ndarray):
        lengths = np.tile(np.array(component.lengths_of(values.shape[1:]), np.int64), (count, 1))
        check_lengths(component, lengths[:1])
        return _column(component, lengths, cast_elements(component, values.ravel()))
    if component.shape == ():
        return _column(component, np.empty((count, 0), np.int64), cast_elements(component, values))
    kinds = set(map(type, values))
    if kinds == {list} and component.shape == (VARIABLE,):
        lengths = np.fromiter(map(len, values), np.int64, count).reshape(count, 1)
        return _column(component, lengths, cast_elements(component, list(chain.from_iterable(values))))
    if len(kinds) == 1 and is_array(values[0]) and component.shape and not component.is_string:
        return _convert_arrays(
            component, component.shape, values if kinds == {np.ndarray} else list(map(as_array, values))
        )
    return None


def _convert_arrays(component: ResolvedComponent, declared: tuple[int, ...], arrays: Sequence[Array]) -> Column | None:
    if set(map(attrgetter("ndim"), arrays)) != {len(declared)} or len(set(map(attrgetter("dtype"), arrays))) > 1:
        return None
    sizes = map(len, arrays) if len(declared) == 1 else chain.from_iterable(map(attrgetter("shape"), arrays))
    shapes = np.fromiter(sizes, np.int64, len(arrays) * len(declared)).reshape(len(arrays), -1)
    if any((shapes[:, axis] != size).any() for axis, size in enumerate(declared) if size != VARIABLE):
        return None
    lengths = shapes[:, component.variable_axes]
    check_lengths(component, lengths)
    return _join_arrays(component, lengths, arrays)


def _join_arrays(component: ResolvedComponent, lengths: Ints, arrays: Sequence[Array]) -> Column:
    """Arrays that share a dtype. Large ones are left where they are, to be sent from there."""
    if not arrays:
        return _column(component, lengths, np.empty(0, component.dtype))
    if component.is_string:
        return _column(component, lengths, np.concatenate(arrays))
    sizes = record_bytes(component, lengths)
    if are_large(int(sizes.sum()), len(arrays)):
        if arrays[0].dtype != component.dtype:
            arrays = [cast_elements(component, array.ravel()) for array in arrays]
        return Column(component, lengths, Rows(sizes, [*map(as_bytes, arrays)]))
    try:
        joined = np.frombuffer(bytearray().join(arrays), arrays[0].dtype)  # type: ignore[arg-type]
    except (TypeError, ValueError):  # One is not contiguous, or their dtype has no buffer.
        joined = np.concatenate(arrays, axis=None)
    return Column(component, lengths, Rows(sizes, as_bytes(cast_elements(component, joined))))


def _column(component: ResolvedComponent, lengths: Ints, elements: Array) -> Column:
    if not component.is_string:
        return Column.of_numbers(component, lengths, elements)
    strings = Rows.of(elements.tolist())
    return Column.of_strings(component, lengths, strings.sizes, strings.packed())
