"""Records in columns, unpadded: the form in which they travel and are stored."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import pairwise
from typing import Self

import numpy as np

from batchfeed.errors import InvalidArgument, TooLarge
from batchfeed.records.rows import Ints, Rows, as_bytes, largest, offsets_of, repeated
from batchfeed.schema.component import ResolvedComponent
from batchfeed.schema.dtypes import Array
from batchfeed.schema.shapes import MAX_ELEMENTS

SIZE_BYTES = 8


def refusal(cause: object, component: ResolvedComponent | None = None, record: int | None = None) -> InvalidArgument:
    """An error that says which record and component are at fault."""
    where = {"record": record, "component": component and component.name}
    details = {key: value for key, value in where.items() if value is not None}
    return InvalidArgument(", ".join(f"{key} {value!r}" for key, value in details.items()) + f": {cause}", **details)


def not_like(component: ResolvedComponent, length: int, wanted: int) -> str:
    return f"its length is {length}, but it is like {component.like!r}, whose length is {wanted}"


def too_large(record: int, nbytes: int, setting: str) -> TooLarge:
    return TooLarge(f"record {record} has {nbytes} bytes, and can never fit {setting}", record=record)


def check_each_within(records: "Records", most_bytes: int, setting: str) -> None:
    """Refuse the first record that is larger than `most_bytes` by itself."""
    if len(records) and records.nbytes > most_bytes and (sizes := records.sizes()).max() > most_bytes:
        record = int((sizes > most_bytes).argmax())
        raise too_large(record, int(sizes[record]), setting)


@contextmanager
def errors_at(component: ResolvedComponent, record: int | None = None) -> Iterator[None]:
    """Add the component and the record to an `InvalidArgument` that does not yet say where it arose."""
    try:
        yield
    except InvalidArgument as error:
        if error.details:
            raise
        raise refusal(error, component, record) from None


def element_counts(component: ResolvedComponent, lengths: Ints) -> Ints:
    """How many elements each record has."""
    return _variable_elements(component, lengths) * component.fixed_elements


def record_bytes(component: ResolvedComponent, lengths: Ints) -> Ints:
    """How many bytes each record of a numeric component has."""
    if not component.variable_axes:
        return repeated(component.fixed_bytes, len(lengths))
    return _variable_elements(component, lengths) * component.fixed_bytes


def _variable_elements(component: ResolvedComponent, lengths: Ints) -> Ints:
    counts: Ints = lengths[:, 0] if len(component.variable_axes) == 1 else np.abs(lengths).prod(axis=1)
    return counts


def check_lengths(component: ResolvedComponent, lengths: Ints) -> None:
    """Refuse negative or huge lengths. An empty axis counts as 1, because padding would fill it."""
    if not lengths.size or (
        lengths.item(lengths.argmin()) >= 0
        and max(1, largest(lengths)) ** lengths.shape[1] * component.fixed_elements <= MAX_ELEMENTS
    ):
        return
    absent = lengths < 0
    if component.shape is None:
        wrong = (lengths < -1).any(axis=1) | (absent[:, :-1] & ~absent[:, 1:]).any(axis=1)
    else:
        wrong = absent.any(axis=1)
    with np.errstate(over="ignore"):
        wrong |= np.maximum(lengths, 1).prod(axis=1, dtype=np.float64) * component.fixed_elements > MAX_ELEMENTS
    if wrong.any():
        record = int(wrong.argmax())
        shown = component.shape_with(lengths[record].tolist()) if component.shape is None else lengths[record].tolist()
        raise refusal(f"lengths {list(shown)} are negative or give over {MAX_ELEMENTS} elements", component, record)


@dataclass(slots=True)
class Column:
    """One component of a run of records."""

    component: ResolvedComponent
    lengths: Ints  # [records, variable axes]
    values: Rows
    sizes: Rows | None = None  # Strings only: the size in bytes of each element, as int64.

    @classmethod
    def of_numbers(cls, component: ResolvedComponent, lengths: Ints, elements: Array, are_own: bool = False) -> Self:
        return cls(component, lengths, Rows(record_bytes(component, lengths), as_bytes(elements), are_own))

    @classmethod
    def of_strings(cls, component: ResolvedComponent, lengths: Ints, sizes: Ints, data: Array) -> Self:
        counts = element_counts(component, lengths)
        record_sizes = np.diff(offsets_of(sizes)[offsets_of(counts)])
        return cls(component, lengths, Rows(record_sizes, data), Rows(counts * SIZE_BYTES, as_bytes(sizes)))

    @classmethod
    def of_elements(cls, component: ResolvedComponent, lengths: Ints, elements: Array) -> Self:
        """The inverse of `elements`, except that text must be given as `bytes`."""
        if not component.is_string:
            return cls.of_numbers(component, lengths, elements)
        strings = Rows.of(elements.tolist())
        return cls.of_strings(component, lengths, strings.sizes, strings.packed())

    @property
    def parts(self) -> tuple[Rows, ...]:
        return (self.values,) if self.sizes is None else (self.values, self.sizes)

    @property
    def element_total(self) -> int:
        if self.sizes is None:
            return self.values.nbytes // self.component.dtype.itemsize
        return self.sizes.nbytes // SIZE_BYTES

    def slice(self, start: int, stop: int) -> "Column":
        sizes = None if self.sizes is None else self.sizes.slice(start, stop)
        return Column(self.component, self.lengths[start:stop], self.values.slice(start, stop), sizes)

    def take(self, indices: Ints) -> "Column":
        return Column(self.component, self.lengths[indices], *(part.take(indices) for part in self.parts))

    def elements(self) -> Array:
        """Every record's elements, end to end."""
        if self.sizes is None:
            return self.values.packed().view(self.component.dtype)
        return string_array(self.component, self.sizes.packed().view(np.int64), self.values.packed())

    def arrays(self) -> list[Array]:
        """Each record's value, in its own shape."""
        return split_elements(self.component, self.lengths, self.elements())

    def padded(self, shape: tuple[int, ...], left: bool) -> Array:
        """An array of `shape` with one record in each row, and the pad value everywhere else."""
        padded = np.full(shape, self.component.fill, self.component.dtype)
        for row, array in enumerate(self.arrays()):
            padded[row, ...][self.component.place_of(array.shape, shape[1:], left)] = array
        return padded


def split_elements(component: ResolvedComponent, lengths: Ints, elements: Array) -> list[Array]:
    spans = pairwise(offsets_of(element_counts(component, lengths)).tolist())
    shapes = map(component.shape_with, lengths.tolist())
    return [elements[start:stop].reshape(shape) for (start, stop), shape in zip(spans, shapes, strict=True)]


def string_array(component: ResolvedComponent, sizes: Ints, data: Array) -> Array:
    strings = Rows(sizes, data).copies()
    return np.fromiter(map(bytes.decode, strings) if component.dtype_name == "text" else strings, object, len(strings))


@dataclass(slots=True)
class Records:
    """A run of records that fit a queue's components. They have ids once a queue has taken them."""

    columns: Sequence[Column]
    ids: Ints | None = None
    epoch: int = 0  # That in which they are sent or, as a batch, delivered.

    def __len__(self) -> int:
        return len(self.columns[0].lengths)

    @property
    def nbytes(self) -> int:
        nbytes = 0
        for column in self.columns:
            nbytes += column.values.nbytes + (0 if column.sizes is None else column.sizes.nbytes)
        return nbytes

    def sizes(self) -> Ints:
        """Each record's size in bytes, as it counts towards `max_bytes`."""
        sizes: Ints = np.add.reduce([part.sizes for column in self.columns for part in column.parts])
        return sizes

    def slice(self, start: int, stop: int) -> "Records":
        if start == 0 and stop == len(self):
            return self
        columns = [column.slice(start, stop) for column in self.columns]
        return Records(columns, None if self.ids is None else self.ids[start:stop], self.epoch)

    def split(self, max_bytes: int, max_records: int = 2**20) -> Iterator["Records"]:
        """Consecutive runs within both limits, except that a larger record makes a run of its own."""
        if self.nbytes <= max_bytes and len(self) <= max_records:
            yield self
            return
        offsets, start = offsets_of(self.sizes()), 0
        while start < len(self):
            fitting = int(np.searchsorted(offsets, offsets[start] + max_bytes, "right")) - 1
            stop = min(max(fitting, start + 1), start + max_records)
            yield self.slice(start, stop)
            start = stop

    def take(self, indices: Ints) -> "Records":
        columns = [column.take(indices) for column in self.columns]
        return Records(columns, None if self.ids is None else self.ids[indices], self.epoch)


def joined(runs: Sequence[Records]) -> Records:
    """Runs of the same components, end to end."""
    if len(runs) == 1:
        return runs[0]
    columns = []
    for alike in zip(*(run.columns for run in runs), strict=True):
        parts = map(Rows.joined, zip(*(column.parts for column in alike), strict=True))
        columns.append(Column(alike[0].component, np.concatenate([column.lengths for column in alike]), *parts))
    ids = [run.ids for run in runs if run.ids is not None]
    return Records(columns, np.concatenate(ids) if ids else None, runs[0].epoch)
