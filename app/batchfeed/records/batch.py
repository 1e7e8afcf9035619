"""What a trainer receives."""

from collections.abc import Iterator, Mapping
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from batchfeed.errors import InvalidArgument
from batchfeed.records.records import element_counts
from batchfeed.records.rows import Ints, offsets_of
from batchfeed.schema.batch import Layout
from batchfeed.schema.component import Form
from batchfeed.schema.dtypes import Array

FILLER_ID = -1


class SparseTensor(NamedTuple):
    """The elements of a padded array that are not padding, with their positions, in row-major order."""

    indices: Ints
    values: Array
    dense_shape: Ints


class _Arrays(Mapping[str, Any]):
    def __init__(self, arrays: dict[str, Any]) -> None:
        self._arrays = arrays

    def __getitem__(self, name: str) -> Any:
        return self._arrays[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._arrays)

    def __len__(self) -> int:
        return len(self._arrays)


class Record(_Arrays):
    """One unpadded record: a mapping from component name to array. Scalars are arrays of shape ()."""

    def __init__(self, arrays: dict[str, Array], id: int) -> None:
        super().__init__(arrays)
        self.id = id

    def __repr__(self) -> str:
        return f"Record(id={self.id}, {self._arrays!r})"


class Batch(_Arrays):
    """A mapping from component name to a writable array that belongs to the caller.

    `ids` has each row's record id. `lengths` has an entry for each variable component, of shape [rows], or
    [rows, k] for k variable axes. `step` is the consumer's step, or None after a plain dequeue.
    """

    def __init__(
        self,
        forms: Mapping[str, Form],
        arrays: dict[str, Array | SparseTensor],
        lengths: dict[str, Ints],
        ids: Ints,
        layout: Layout,
        step: int | None = None,
    ) -> None:
        super().__init__(arrays)
        self._forms = forms
        self.lengths = lengths
        self.ids = ids
        self.layout = layout
        self.step = step

    @property
    def count(self) -> int:
        """The number of rows. (`len` counts components, as for any mapping.)"""
        return len(self.ids)

    @property
    def valid(self) -> NDArray[np.bool_]:
        """False for the rows that only fill up a last batch."""
        return np.not_equal(self.ids, FILLER_ID)

    def mask(self, name: str) -> NDArray[np.bool_]:
        """True where the padded component has real values: [rows], then one axis for each variable axis."""
        if self._forms[name].shape is None:
            raise InvalidArgument(f"component {name!r} has no declared shape, so it has no mask")
        mask = self.valid
        for lengths in self._length_table(name).T:
            inside = np.arange(lengths.max(initial=0)) < lengths[:, None]
            mask = mask[..., None] & np.expand_dims(inside, tuple(range(1, mask.ndim)))
        return mask

    def rows(self, name: str) -> list[Array]:
        """Each row's value without its padding, in any layout. The arrays are views of the batch."""
        form, values, table = self._forms[name], self[name], self._length_table(name)
        shapes = map(form.shape_with, table.tolist())
        if self.layout == "padded" or not form.variable_axes:
            return [values[(row, *map(slice, shape), ...)] for row, shape in enumerate(shapes)]
        flat = values.values if isinstance(values, SparseTensor) else values
        spans = pairwise(offsets_of(element_counts(form, table)).tolist())
        return [flat[start:stop].reshape(shape) for (start, stop), shape in zip(spans, shapes, strict=True)]

    def _length_table(self, name: str) -> Ints:
        lengths = self.lengths.get(name, np.empty((self.count, 0), np.int64))
        return lengths[:, None] if lengths.ndim == 1 else lengths

    def _padded_shape(self, name: str) -> tuple[int, ...]:
        return padded_shape(self._forms[name], self._length_table(name))

    def __repr__(self) -> str:
        shapes = ", ".join(
            f"{name!r}: {form.dtype_name}{list(self._padded_shape(name))}" for name, form in self._forms.items()
        )
        return f"Batch({{{shapes}}}, layout={self.layout!r}, step={self.step})"


def padded_shape(form: Form, lengths: Ints) -> tuple[int, ...]:
    """The shape of the smallest array that holds all the records."""
    longest = lengths.max(axis=0, initial=-1 if form.shape is None else 0)
    return (len(lengths), *form.shape_with(longest.tolist()))


def published_lengths(form: Form, lengths: Ints) -> Ints:
    """A length table as callers see it: flat for one variable axis, and without axes that no record has."""
    if form.shape is None:
        return lengths[:, : len(padded_shape(form, lengths)) - 1]
    return lengths[:, 0] if len(form.variable_axes) == 1 else lengths
