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
from batchfeed.schema.component import VARIABLE, Form
from batchfeed.schema.dtypes import Array

Tensor = tuple[list[int], Array]


def from_any(forms: Sequence[Form], records: Mapping[str, Any] | Iterable[Any]) -> Records:
    """A mapping is read as columns, and any other iterable as records."""
    if hasattr(records, "keys"):  # A DataFrame is no Mapping, and iterating it would give its column names.
        return from_columns(forms, _by_name(forms, dict(records), None))
    if isinstance(records, str | bytes) or not isinstance(records, Iterable):
        raise InvalidArgument(f"expected a mapping of columns or a list of records, got {brief(records)}")
    return from_records(forms, records)


def from_records(forms: Sequence[Form], records: Iterable[Any]) -> Records:
    if type(records) in (list, tuple) or is_array(records):
        rows = [split_record(forms, record, index) for index, record in enumerate(records)]
    else:  # Making the next record may overwrite this one, as when a generator refills one buffer.
        rows = [[*map(snapshot, split_record(forms, record, index))] for index, record in enumerate(records)]
    return from_columns(forms, list(zip(*rows, strict=True)) if rows else [()] * len(forms))


def from_columns(forms: Sequence[Form], values: Sequence[Any]) -> Records:
    return matched([to_column(form, column) for form, column in zip(forms, values, strict=True)])


def matched(columns: Sequence[Column]) -> Records:
    first = columns[0]
    for column in columns:
        if len(column.lengths) != len(first.lengths):
            raise refusal(
                f"has {len(column.lengths)} records, but {first.form.name!r} has {len(first.lengths)}", column.form
            )
    return Records(columns)


def split_record(forms: Sequence[Form], record: Any, index: int) -> Sequence[Any]:
    """A record's values in the order of the components."""
    if isinstance(record, (dict, Mapping)):
        return _by_name(forms, record, index)
    if isinstance(record, list | tuple):
        if len(record) == len(forms) and not _lacks_its_list(forms, record):
            return record
    elif len(forms) == 1:
        return (record,)
    raise refusal(
        f"expected the components {[form.name for form in forms]}, by name or as a list of {len(forms)}, as in "
        f"{{{forms[0].name!r}: ...}}; got {brief(record)}",
        record=index,
    )


def _lacks_its_list(forms: Sequence[Form], record: Sequence[Any]) -> bool:
    """`[5]` where `[[5]]` was meant: a list is the record, and its items are the components."""
    return len(forms) == 1 and bool(forms[0].shape) and isinstance(record[0], int | float | str)


def _by_name(forms: Sequence[Form], values: Mapping[str, Any], index: int | None) -> list[Any]:
    found = [values[form.name] for form in forms if form.name in values]
    if len(found) == len(forms) == len(values):
        return found
    names = [form.name for form in forms]
    unknown = [key for key in values if key not in names]
    for form in forms:
        if form.name not in values:
            raise refusal("is missing" + (f"; got {brief(unknown)} instead" if unknown else ""), form, index)
    cause = f"component {brief(unknown[0])} is unknown; the queue has {names}"
    raise InvalidArgument(cause) if index is None else refusal(cause, record=index)


def to_column(form: Form, values: Any) -> Column:
    with blaming(form):
        if is_array(values):
            values = as_array(values)
        if not isinstance(values, list | tuple | range | np.ndarray) or getattr(values, "ndim", 1) == 0:
            raise InvalidArgument(f"expected one value for each record, got {brief(values)}")
        if isinstance(values, np.ndarray) and not len(values) and values.ndim > 1:
            form.lengths_of(values.shape[1:])
    with suppress(InvalidArgument):
        if column := _convert_uniform(form, values):
            return column
    tensors = []
    for index, value in enumerate(values):
        with blaming(form, index):
            tensors.append(to_tensor(form, value))
    return join_tensors(form, tensors)


def join_tensors(form: Form, tensors: Sequence[Tensor]) -> Column:
    lengths = np.array([lengths for lengths, _ in tensors], np.int64).reshape(len(tensors), len(form.variable_axes))
    return _join_arrays(form, lengths, [elements for _, elements in tensors])


def _convert_uniform(form: Form, values: Sequence[Any] | Array) -> Column | None:
    count = len(values)
    if isinstance(values, np.ndarray):
        lengths = np.tile(np.array(form.lengths_of(values.shape[1:]), np.int64), (count, 1))
        check_lengths(form, lengths[:1])
        return _column(form, lengths, cast_elements(form, values.ravel()))
    if form.shape == ():
        return _column(form, np.empty((count, 0), np.int64), cast_elements(form, values))
    kinds = set(map(type, values))
    if kinds == {list} and form.shape == (VARIABLE,):
        lengths = np.fromiter(map(len, values), np.int64, count).reshape(count, 1)
        return _column(form, lengths, cast_elements(form, list(chain.from_iterable(values))))
    if len(kinds) == 1 and is_array(values[0]) and form.shape and not form.is_string:
        return _convert_arrays(form, form.shape, values if kinds == {np.ndarray} else list(map(as_array, values)))
    return None


def _convert_arrays(form: Form, declared: tuple[int, ...], arrays: Sequence[Array]) -> Column | None:
    if set(map(attrgetter("ndim"), arrays)) != {len(declared)} or len(set(map(attrgetter("dtype"), arrays))) > 1:
        return None
    sizes = map(len, arrays) if len(declared) == 1 else chain.from_iterable(map(attrgetter("shape"), arrays))
    shapes = np.fromiter(sizes, np.int64, len(arrays) * len(declared)).reshape(len(arrays), -1)
    if any((shapes[:, axis] != size).any() for axis, size in enumerate(declared) if size != VARIABLE):
        return None
    lengths = shapes[:, form.variable_axes]
    check_lengths(form, lengths)
    return _join_arrays(form, lengths, arrays)


def _join_arrays(form: Form, lengths: Ints, arrays: Sequence[Array]) -> Column:
    """Arrays that share a dtype. Large ones are left where they are, to be sent from there."""
    if not arrays:
        return _column(form, lengths, np.empty(0, form.dtype))
    if form.is_string:
        return _column(form, lengths, np.concatenate(arrays))
    sizes = record_bytes(form, lengths)
    if are_large(int(sizes.sum()), len(arrays)):
        if arrays[0].dtype != form.dtype:
            arrays = [cast_elements(form, array.ravel()) for array in arrays]
        return Column(form, lengths, Rows(sizes, [*map(as_bytes, arrays)]))
    try:
        joined = np.frombuffer(bytearray().join(arrays), arrays[0].dtype)  # type: ignore[arg-type]
    except (TypeError, ValueError):  # One is not contiguous, or their dtype has no buffer.
        joined = np.concatenate(arrays, axis=None)
    return Column(form, lengths, Rows(sizes, as_bytes(cast_elements(form, joined))))


def _column(form: Form, lengths: Ints, elements: Array) -> Column:
    if not form.is_string:
        return Column.of_numbers(form, lengths, elements)
    strings = Rows.of(elements.tolist())
    return Column.of_strings(form, lengths, strings.sizes, strings.packed())
