"""The lists that a batch of Examples holds for each feature, checked against the feature's rules."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np
from google.protobuf.message import DecodeError

from batchfeed.errors import InvalidArgument, TooLarge
from batchfeed.formats.examples import batches, messages
from batchfeed.formats.examples.batches import Cells
from batchfeed.records.rows import Ints, offsets_of
from batchfeed.schema.base import brief
from batchfeed.schema.dtypes import Array, numpy_dtype
from batchfeed.schema.feature import Feature, FixedLenFeature, FixedLenSequenceFeature, ListType, VarLenFeature

# Parsing messages as one run (see batches.py) saves work for each, but has a fixed cost and copies bytes more often.
_FEWEST_IN_RUN = 8
_LARGEST_IN_RUN = 8 * 1024

# glibc keeps only twice as much freed memory as the largest block freed so far, and faulting each batch's memory in
# again takes as long as parsing it. Freeing one large, untouched block raises that bound without overriding a setting.
np.empty(16 * 2**20, np.uint8)


@dataclass(slots=True)
class Lists:
    """One feature of a run of records."""

    values: Array
    counts: Ints  # The values in each record, or for a feature list in each step.
    cells: Cells
    steps: Ints | None = None  # Feature lists only: the steps in each record.


def bad_feature(record: int, name: str, cause: str) -> InvalidArgument:
    return InvalidArgument(f"record {record}, feature {brief(name)}: {cause}", record=record, feature=name)


def check_room(name: str, nbytes: int, max_bytes: int | None) -> None:
    """Defaults and padding can make a few bytes of input into any amount of output."""
    if max_bytes is not None and nbytes > max_bytes:
        raise TooLarge(f"feature {brief(name)} would take over {max_bytes} bytes; send fewer or smaller records")


def stored_bytes(elements: Array) -> int:
    return elements.nbytes + (sum(map(len, elements.flat)) if elements.dtype == object else 0)


def read_lists(
    payloads: Sequence[bytes],
    features: Mapping[str, Feature],
    sequence_features: Mapping[str, Feature],
    others: set[bytes] | None = None,
) -> tuple[dict[str, Lists], dict[str, Lists]]:
    """Each feature's and each feature list's values. Any other names that the records have are added to `others`."""
    names = [name.encode() for name in features], [name.encode() for name in sequence_features]
    found = batches.cells_of(payloads, *names, others) if _suits_run(payloads) else None
    context, lists = found or _cells_of_each(payloads, *names, others)
    cells, list_cells = dict(zip(features, context, strict=True)), dict(zip(sequence_features, lists, strict=True))
    return (
        {name: _read_feature(name, feature, cells[name]) for name, feature in features.items()},
        {name: _read_feature_list(name, feature, list_cells[name]) for name, feature in sequence_features.items()},
    )


def _suits_run(serialized: Sequence[bytes]) -> bool:
    sample = serialized[:: len(serialized) // _FEWEST_IN_RUN + 1]
    return len(serialized) >= _FEWEST_IN_RUN and sum(map(len, sample)) <= _LARGEST_IN_RUN * len(sample)


def entries_of(payload: bytes, record: int, with_lists: bool) -> tuple[dict[bytes, bytes], dict[bytes, bytes]]:
    """One record's serialized features and feature lists, by name."""
    try:
        example = (messages.SequenceExample if with_lists else messages.Example).FromString(payload)
    except DecodeError:
        kind = "SequenceExample" if with_lists else "Example"
        raise InvalidArgument(f"record {record}: {brief(payload[:24])} is not a valid {kind}", record=record) from None
    lists = example.feature_lists.entries if with_lists else ()
    return {entry.key: entry.value for entry in example.features.entries}, {entry.key: entry.value for entry in lists}


def _cells_of_each(
    payloads: Sequence[bytes], names: Sequence[bytes], list_names: Sequence[bytes], others: set[bytes] | None
) -> tuple[list[Cells], list[Cells]]:
    def entries(payload: bytes, record: int) -> tuple[dict[bytes, bytes], dict[bytes, bytes]]:
        if others is not None:
            with suppress(InvalidArgument):  # An Example may hold anything where a SequenceExample has its lists.
                return entries_of(payload, record, with_lists=True)
        return entries_of(payload, record, bool(list_names))

    records = [entries(payload, record) for record, payload in enumerate(payloads)]
    if others is not None:
        for place, wanted in enumerate((names, list_names)):
            others.update(set[bytes]().union(*(record[place] for record in records)).difference(wanted))
    return (
        [[features.get(name) for features, _ in records] for name in names],
        [[lists.get(name) for _, lists in records] for name in list_names],
    )


def parsed(kind: Any, cell: bytes, record: int, name: str) -> Any:
    try:
        return kind.FromString(cell)
    except DecodeError:
        raise bad_feature(record, name, "its bytes are not valid protobuf") from None


def _present(cells: Cells) -> list[bytes]:
    return cast(list[bytes], cells) if all(cells) else [cell or b"" for cell in cells]


def _values(name: str, dtype: ListType, cells: list[bytes], steps: Ints | None = None) -> tuple[Array, Ints]:
    if _suits_run(cells) and (found := batches.values_of(cells, dtype)):
        return found
    records = range(len(cells)) if steps is None else np.repeat(np.arange(len(steps)), steps).tolist()
    arrays = []
    for record, cell in zip(records, cells, strict=True):
        feature = parsed(messages.FeatureMessage, cell, record, name)
        if (kind := feature.WhichOneof("kind")) not in (dtype, None):
            raise bad_feature(record, name, f"it holds {kind}, not {dtype}")
        values = getattr(feature, dtype).value
        arrays.append(np.fromiter(values, object, len(values)) if dtype == "string" else np.asarray(values, dtype))
    counts = np.fromiter(map(len, arrays), np.int64, len(arrays))
    return np.concatenate(arrays) if arrays else np.empty(0, numpy_dtype(dtype)), counts


def _read_feature(name: str, feature: Feature, cells: Cells) -> Lists:
    values, counts = _values(name, feature.dtype, _present(cells))
    if isinstance(feature, FixedLenSequenceFeature):
        for record in np.flatnonzero(counts % math.prod(feature.shape))[:1].tolist():
            raise bad_feature(record, name, f"{counts[record]} values do not make whole steps of {list(feature.shape)}")
    elif isinstance(feature, FixedLenFeature):
        for record in np.flatnonzero(counts != math.prod(feature.shape)).tolist():
            if (cell := cells[record]) and messages.FeatureMessage.FromString(cell).WhichOneof("kind"):
                raise bad_feature(record, name, f"{counts[record]} values do not fit shape {list(feature.shape)}")
            if feature.default_value is None:
                raise bad_feature(record, name, "it is missing, and has no default_value")
    return Lists(values, counts, cells)


def _read_feature_list(name: str, feature: Feature, cells: Cells) -> Lists:
    if isinstance(feature, FixedLenSequenceFeature) and not feature.allow_missing and None in cells:
        raise bad_feature(cells.index(None), name, "the feature list is missing; allow_missing would read it as empty")
    present = _present(cells)
    if _suits_run(present) and (found := batches.steps_of(present)):
        flat, steps = found
    else:
        lists = [parsed(messages.FeatureList, cell, record, name).steps[:] for record, cell in enumerate(present)]
        flat, steps = [step for own in lists for step in own], np.fromiter(map(len, lists), np.int64, len(lists))
    values, counts = _values(name, feature.dtype, flat, steps)
    if not isinstance(feature, VarLenFeature):
        for step in np.flatnonzero(counts != math.prod(feature.shape))[:1].tolist():
            starts = offsets_of(steps)
            record = int(np.searchsorted(starts, step, "right")) - 1
            cause = f"step {step - starts[record]} has {counts[step]} values, which do not fit {list(feature.shape)}"
            raise bad_feature(record, name, cause)
    return Lists(values, counts, cells, steps)


def with_defaults(name: str, feature: FixedLenFeature, lists: Lists, max_bytes: int | None = None) -> Lists:
    size, given = math.prod(feature.shape), lists.counts > 0
    if given.all():
        return lists
    default = feature.default_elements()
    check_room(name, int((~given).sum()) * stored_bytes(default), max_bytes)
    values = np.empty((len(given), size), lists.values.dtype)
    values[given], values[~given] = lists.values.reshape(-1, size), default
    return replace(lists, values=values.ravel(), counts=np.full(len(given), size))
