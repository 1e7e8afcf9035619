"""Whole batches of Examples, read with a few calls to the protobuf runtime and no Python loop over records.

Messages are joined with a mark before each one, and parsed as a single merged message. The marks come out among the
values, and show where each message's share begins. Every function gives None for input that is broken, unusual or
holds a mark itself; the caller then goes one message at a time.
"""

from collections.abc import Mapping, Sequence
from functools import cache
from itertools import compress, repeat
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

from batchfeed.formats.examples import messages
from batchfeed.records.rows import Ints
from batchfeed.schema.dtypes import Array
from batchfeed.schema.feature import ListType

Cells = list[bytes | None]  # One name's serialized value in each record; None where the name is absent.

MARKS: Mapping[ListType, Any] = {
    "string": b"\xff\x9b\xfe\x07\xc1\xe5\x1a",
    "float32": float(np.float32(-3.1415731e-35)),
    "int64": 0x1D3_5A7C_96E1,
}
MARK: bytes = MARKS["string"]

_MAX_PREFIXES = 2**14


def _field_start(size: int) -> bytes:
    """Field 1, length-delimited, and its length as a varint."""
    start = bytearray(b"\x0a")
    while size > 0x7F:
        start.append(size & 0x7F | 0x80)
        size >>= 7
    return bytes([*start, size])


class _Joiner(dict[int, bytes]):
    """Caches the prefix for a message of each size. The prefix states the size, so a broken message ends there."""

    def __init__(self, mark: Any) -> None:
        data: bytes = mark.SerializeToString()
        self._mark = _field_start(len(data)) + data

    def __missing__(self, size: int) -> bytes:
        prefix = self._mark + _field_start(size)
        if len(self) < _MAX_PREFIXES:
            self[size] = prefix
        return prefix

    def join(self, serialized: Sequence[bytes]) -> bytes:
        pieces = [self._mark] * (2 * len(serialized) + 1)
        pieces[:-1:2] = map(self.__getitem__, map(len, serialized))
        pieces[1::2] = serialized
        return b"".join(pieces)


@cache
def _joiner(of: str) -> _Joiner:
    marked = {"entries": [{"key": MARK, "value": b""}]}
    if of == "examples":
        return _Joiner(messages.Example(features=marked))
    if of == "sequence_examples":
        return _Joiner(messages.SequenceExample(features=marked, feature_lists=marked))
    if of == "feature_lists":
        return _Joiner(messages.FeatureList(steps=[MARK]))
    return _Joiner(messages.FeatureMessage(**{of: {"value": [MARKS[of]]}}))  # type: ignore[index]


def cells_of(
    payloads: Sequence[bytes], names: Sequence[bytes], list_names: Sequence[bytes], others: set[bytes] | None = None
) -> tuple[list[Cells], list[Cells]] | None:
    """The cells of each named feature and feature list. The names of the rest are added to `others`."""
    data = _joiner("sequence_examples" if list_names else "examples").join(payloads)
    try:
        whole = (messages.SequenceExampleRun if list_names else messages.ExampleRun).FromString(data).merged
        flat = messages.FlatExampleRun.FromString(data).merged
    except DecodeError:
        return None
    if not whole.IsInitialized():
        return None
    features = _pick(flat.features.entries, len(whole.features.entries), len(payloads), names, others)
    lists: list[Cells] | None = []
    if list_names:
        lists = _pick(flat.feature_lists.entries, len(whole.feature_lists.entries), len(payloads), list_names, others)
    elif others is not None:
        others.update(flat.feature_lists.entries.keys)
    return None if features is None or lists is None else (features, lists)


def _pick(
    flat: Any, entries: int, records: int, names: Sequence[bytes], others: set[bytes] | None
) -> list[Cells] | None:
    # Every entry has a key and a value, so equal counts mean one of each, and the two lists line up.
    if not entries == len(flat.keys) == len(flat.values):
        return None
    keys, values = flat.keys[:], flat.values[:]
    # Most writers give every record the same names in the same order, so that a name's cells are evenly spaced.
    first = keys[: (entries - 1) // max(records, 1)]
    if first[:1] == [MARK] and len(set(first)) == len(first) and keys == [*first * records, MARK]:
        if others is not None:
            others.update(set(first[1:]).difference(names))
        return [values[first.index(name) : -1 : len(first)] if name in first else [None] * records for name in names]
    other, mark = len(names), len(names) + 1
    columns = {name: column for column, name in enumerate(names)} | {MARK: mark}
    column_of = np.fromiter(map(columns.get, keys, repeat(other)), np.intp, entries)
    row_of = np.cumsum(column_of == mark) - 1
    if row_of[-1] != records:
        return None
    if others is not None:
        others.update(compress(keys, (column_of == other).tobytes()))
    # Of two entries with one name the later is assigned last, and counts, as in any protobuf map.
    table = np.full((mark + 1, records + 1), entries)
    table[column_of, row_of] = np.arange(entries)
    values.append(None)
    return [list(map(values.__getitem__, row)) for row in table[:other, :records].tolist()]


def values_of(features: Sequence[bytes], dtype: ListType) -> tuple[Array, Ints] | None:
    """All the values of serialized Features, and how many each has."""
    try:
        kinds = messages.FeatureRun.FromString(_joiner(dtype).join(features)).merged
    except DecodeError:
        return None
    if len(kinds.ListFields()) > 1:
        return None
    marked = getattr(kinds, dtype).value
    if dtype == "string":
        strings = marked[:]
        values, real = np.fromiter(strings, object, len(strings)), _unmarked(strings)
    else:
        values = np.asarray(marked, dtype)
        real = values != MARKS[dtype]
    counts = _counts(real, len(features))
    return None if counts is None else (values[real], counts)


def steps_of(feature_lists: Sequence[bytes]) -> tuple[list[bytes], Ints] | None:
    """All the steps of serialized FeatureLists, and how many each has."""
    try:
        marked = messages.FeatureListRun.FromString(_joiner("feature_lists").join(feature_lists)).merged.steps[:]
    except DecodeError:
        return None
    real = _unmarked(marked)
    counts = _counts(real, len(feature_lists))
    return None if counts is None else (list(compress(marked, real.tobytes())), counts)


def _unmarked(strings: list[bytes]) -> Array:
    return np.frombuffer(bytes(map(MARK.__ne__, strings)), bool)


def _counts(real: Array, messages: int) -> Ints | None:
    marks = np.flatnonzero(~real)
    return marks[1:] - marks[:-1] - 1 if len(marks) == messages + 1 else None
