"""Making serialized Examples from plain values."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from batchfeed.errors import InvalidArgument
from batchfeed.formats.examples import messages
from batchfeed.records.tensors import as_array, is_array
from batchfeed.schema.base import brief
from batchfeed.schema.dtypes import cast_exactly, cast_numbers, encode_string, is_float


def make_example(features: Mapping[str, Any]) -> bytes:
    """A serialized Example. Each value is a scalar, a list or an array, and is stored flat.

    Integers and booleans are stored as int64, floats as float32, and `str` and `bytes` as strings. An empty list has
    no type, and is read as an absent feature; an empty array keeps its own.
    """
    data: bytes = messages.Example(features=_entries(features, _feature)).SerializeToString()
    return data


def make_sequence_example(
    context: Mapping[str, Any] | None = None, feature_lists: Mapping[str, Iterable[Any]] | None = None
) -> bytes:
    """A serialized SequenceExample. A feature list has one value, of the kinds that `make_example` takes, per step."""
    data: bytes = messages.SequenceExample(
        features=_entries(context or {}, _feature), feature_lists=_entries(feature_lists or {}, _feature_list)
    ).SerializeToString()
    return data


def _entries(values: Mapping[str, Any], serialize: Any) -> dict[str, Any]:
    if not isinstance(values, Mapping):
        raise InvalidArgument(f"expected a mapping from feature name to values, got {brief(values)}")
    entries = []
    for name, value in values.items():
        try:
            entries.append({"key": encode_string(name, "text"), "value": serialize(value)})
        except InvalidArgument as error:
            raise InvalidArgument(f"feature {brief(name)}: {error}", feature=name) from None
    return {"entries": entries}


def _feature_list(steps: Any) -> bytes:
    if isinstance(steps, str | bytes) or not isinstance(steps, Iterable):
        raise InvalidArgument(f"expected one value for each step, got {brief(steps)}")
    values = list(steps)
    # The steps share one type, so [1, 2.5] is two floats.
    floats = any(_typed(step)[0] == "float32" for step in values)
    if len(kinds := {_typed(step, floats)[0] for step in values} - {None}) > 1:
        raise InvalidArgument(f"its steps mix {' and '.join(sorted(map(str, kinds)))}")
    data: bytes = messages.FeatureList(steps=[_feature(step, floats) for step in values]).SerializeToString()
    return data


def _feature(value: Any, floats: bool = False) -> bytes:
    kind, values = _typed(value, floats)
    data: bytes = messages.FeatureMessage(**{kind: {"value": values}} if kind else {}).SerializeToString()
    return data


def _typed(value: Any, floats: bool = False) -> tuple[str | None, list[Any]]:
    if is_array(value) and (array := as_array(value)).dtype.kind not in "OSUT":
        kind = "float32" if floats or is_float(array.dtype) else "int64"
        numbers = array.astype(np.int64) if array.dtype.kind == "b" else array
        return kind, cast_exactly(numbers, np.dtype(kind)).ravel().tolist()
    flat = _flat(value)
    types = set(map(type, flat))
    if not flat:
        return "string" if is_array(value) else None, flat
    if isinstance(flat[0], str | bytes | bytearray | memoryview):
        return "string", [encode_string(element, "string") for element in flat]
    if bool in types:
        flat = [int(element) if isinstance(element, bool) else element for element in flat]
    kind = "float32" if floats or any(issubclass(own, float) for own in types) else "int64"
    return kind, cast_numbers(flat, np.dtype(kind)).tolist()


def _flat(value: Any) -> list[Any]:
    if is_array(value):
        return as_array(value).ravel().tolist()
    if not isinstance(value, list | tuple | range):
        return [value]
    if set(map(type, value)) <= {int, float, bytes, str}:
        return list(value)
    return [element for item in value for element in _flat(item)]
