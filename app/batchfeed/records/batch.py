"""What a trainer receives."""

import copy
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from batchfeed.errors import InvalidArgument
from batchfeed.extras import when_imported
from batchfeed.records import pytree
from batchfeed.records.records import split_elements
from batchfeed.records.rows import Ints
from batchfeed.schema.batch import Layout
from batchfeed.schema.component import ResolvedComponent
from batchfeed.schema.dtypes import Array, cast_numbers, encode_string

FILLER_ID = -1
# Frameworks rebuild a mapping as `type(batch)(pairs)`. With this default, that call gets an error that explains itself.
_REQUIRED: Any = None
_NO_GROUPS: Ints = np.empty(0, np.int64)


class SparseTensor(NamedTuple):
    """The elements of a padded array that are not padding, with their positions, in row-major order."""

    indices: Ints
    values: Array
    dense_shape: Ints

    def to_padded(self, pad_value: Any = None) -> Array:
        """The dense array, with `pad_value` wherever there is no element: 0, or an empty string, by default."""
        values = np.asarray(self.values)
        padded = np.empty(tuple(self.dense_shape), values.dtype)
        if values.dtype != object:
            padded.fill(cast_numbers([0 if pad_value is None else pad_value], values.dtype)[0])
        elif len(values) and isinstance(values[0], str):
            padded.fill(encode_string(pad_value or "", "text").decode())
        else:
            padded.fill(encode_string(pad_value or b"", "string"))
        padded[tuple(np.asarray(self.indices).T)] = values
        return padded

    def row_lengths(self) -> Ints:
        """How many elements there are at each place along the first axis."""
        return np.bincount(np.asarray(self.indices)[:, 0], minlength=self.dense_shape[0])


class Packing(NamedTuple):
    segment_ids: NDArray[np.int32]
    positions: NDArray[np.int32]
    cumulative_lengths: NDArray[np.int32]


class RecordKeys(list[str]):
    """The key of each record's group. A batch is also a mapping, so calling this gives the names of its components."""

    def __init__(self, keys: Iterable[str], names: Callable[[], Any]) -> None:
        super().__init__(keys)
        self._names = names

    def __call__(self) -> Any:
        return self._names()

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)


class _Arrays(Mapping[str, Any]):
    def __init__(self, arrays: dict[str, Any]) -> None:
        self._arrays = arrays

    def __getitem__(self, name: str) -> Any:
        return self._arrays[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._arrays)

    def __len__(self) -> int:
        return len(self._arrays)

    # Mapping's own `==` would raise, because an array of comparisons has no truth value.
    __eq__ = object.__eq__
    __hash__ = object.__hash__


class Record(_Arrays):
    """One unpadded record: a mapping from component name to array. Scalars are arrays of shape ()."""

    def __init__(self, arrays: dict[str, Array], id: int, epoch: int = 0) -> None:
        super().__init__(arrays)
        self.id = id
        self.epoch = epoch

    def __repr__(self) -> str:
        return f"Record(id={self.id}, {self._arrays!r})"


class Batch(_Arrays):
    """A mapping from component name to a writable array that belongs to the caller.

    `ids` has the records' ids. `lengths` has an entry for each variable component, of shape [records], or
    [records, k] for k variable axes. `step` is the consumer's step, or None after a plain dequeue. `skipped` has the
    ids of records that a plain dequeue left out as too long. `epoch` counts from 0.

    A packed component has several records in a row. `segment_ids` then gives each position's record, counting from 1
    in the order of `ids`, and 0 for padding; `positions` counts from 0 in each record; and `cumulative_lengths` has
    the records' bounds among the real positions.

    From `batches(groups=...)`, `groups`, `versions` and `keys` describe each record's group, with -1 or "" for a
    filler. The batch is a part of update number `update`, and its last if `ends_update`. `update_lengths` has each
    component's total length in that update, over all ranks; for a fixed shape, that is the number of records.

    It is a JAX pytree. One that JAX has rebuilt has no strings, `step`, `epoch` or `skipped`, and nothing of groups.
    """

    groups = versions = _NO_GROUPS
    update: int | None = None
    ends_update = False
    _keys: Sequence[str] = ()

    def __init__(
        self,
        components: Mapping[str, ResolvedComponent],
        arrays: dict[str, Array | SparseTensor] = _REQUIRED,
        lengths: dict[str, Ints] = _REQUIRED,
        ids: Ints = _REQUIRED,
        layout: Layout = _REQUIRED,
        step: int | None = _REQUIRED,
        skipped: Ints = _REQUIRED,
        packings: Mapping[str, Packing] = _REQUIRED,
        padded_left: Collection[str] = _REQUIRED,
        epoch: int = 0,
    ) -> None:
        if arrays is _REQUIRED:  # It must be a TypeError, since that makes a DataLoader fall back to a dict.
            raise TypeError(
                "a Batch of NumPy arrays cannot be rebuilt from its items: give a PyTorch framework a "
                "batchfeed.torch.QueueDataset, or TensorBatch(batch)"
            )
        super().__init__(arrays)
        self._components = components
        self._padded_left = padded_left
        self.lengths = lengths
        self.ids = ids
        self.layout = layout
        self.step = step
        self.epoch = epoch
        self.skipped = skipped
        self.update_lengths: dict[str, int] = {}
        self.segment_ids: dict[str, NDArray[np.int32]] = {}
        self.positions: dict[str, NDArray[np.int32]] = {}
        self.cumulative_lengths: dict[str, NDArray[np.int32]] = {}
        for name, packing in packings.items():
            self.segment_ids[name], self.positions[name], self.cumulative_lengths[name] = packing

    @property
    def keys(self) -> RecordKeys:
        return RecordKeys(self._keys, self._arrays.keys)

    @property
    def count(self) -> int:
        """The number of records, fillers included. (`len` counts components, as for any mapping.)"""
        return len(self.ids)

    @property
    def valid(self) -> NDArray[np.bool_]:
        """False for the rows that only fill up a last batch."""
        valid: NDArray[np.bool_] = self.ids != FILLER_ID
        return valid

    def mask(self, name: str) -> NDArray[np.bool_]:
        """True where the padded component has real values: [rows], then one axis for each variable axis."""
        component, shape = self._components[name], self._padded_shape(name)
        if component.shape is None:
            raise InvalidArgument(f"component {name!r} has no declared shape, so it has no mask")
        if name in self.segment_ids:
            return self.segment_ids[name] > 0
        mask = self.valid
        for axis, lengths in zip(component.variable_axes, self._length_table(name).T, strict=True):
            left = name in self._padded_left and axis == component.variable_axes[0]
            inside = np.arange(shape[1 + axis])[:: -1 if left else 1] < lengths[:, None]
            mask = mask[..., None] & inside[:, *[None] * (mask.ndim - 1)]
        return mask

    def rows(self, name: str) -> list[Array]:
        """Each record's value without padding, in any layout."""
        component, values, table = self._components[name], self[name], self._length_table(name)
        if name in self.segment_ids:
            return split_elements(component, table, values[self.mask(name)].ravel())
        if self.layout == "padded" or not component.variable_axes:
            left, shapes = name in self._padded_left, map(component.shape_with, table.tolist())
            return [values[row, ...][component.place_of(own, values.shape[1:], left)] for row, own in enumerate(shapes)]
        return split_elements(component, table, values.values if isinstance(values, SparseTensor) else values)

    def without_fillers(self) -> Self:
        """The real records alone, in arrays that share this batch's memory. Packed rows all stay."""
        count = int(self.valid.sum())
        if count == self.count:
            return self
        batch = copy.copy(self)
        batch.ids = self.ids[:count]
        batch.groups, batch.versions, batch._keys = self.groups[:count], self.versions[:count], self._keys[:count]
        batch.lengths = {name: lengths[:count] for name, lengths in self.lengths.items()}
        batch.cumulative_lengths = {name: bounds[: count + 1] for name, bounds in self.cumulative_lengths.items()}
        batch._arrays = {name: self._first_records(name, count) for name in self}
        return batch

    def _first_records(self, name: str, count: int) -> Array | SparseTensor:
        values: Array | SparseTensor = self[name]
        if isinstance(values, SparseTensor):
            return values._replace(dense_shape=np.array([count, *values.dense_shape[1:]]))
        has_rows = name not in self.segment_ids and (self.layout == "padded" or name not in self.lengths)
        return values[:count] if has_rows else values

    def _length_table(self, name: str) -> Ints:
        lengths = self.lengths.get(name, np.empty((self.count, 0), np.int64))
        return lengths[:, None] if lengths.ndim == 1 else lengths

    def _padded_shape(self, name: str) -> tuple[int, ...]:
        if self.layout == "padded":
            return tuple(self[name].shape)
        return padded_shape(self._components[name], self._length_table(name))

    def __repr__(self) -> str:
        if "step" not in vars(self):  # JAX has rebuilt it, and its values may be anything.
            return f"Batch({self._arrays!r})"
        components = self._components.items()
        shapes = (f"{name!r}: {own.dtype_name}{list(self._padded_shape(name))}" for name, own in components)
        return f"Batch({{{', '.join(shapes)}}}, layout={self.layout!r}, step={self.step})"


when_imported("jax", partial(pytree.register, Batch))


def padded_shape(component: ResolvedComponent, lengths: Ints) -> tuple[int, ...]:
    """The shape of the smallest array that holds all the records."""
    longest = lengths.max(axis=0, initial=-1 if component.shape is None else 0)
    return (len(lengths), *component.shape_with(longest.tolist()))


def published_lengths(component: ResolvedComponent, lengths: Ints) -> Ints:
    """A length table as callers see it: flat for one variable axis, and without axes that no record has."""
    if component.shape is None:
        return lengths[:, : len(padded_shape(component, lengths)) - 1]
    return lengths[:, 0] if len(component.variable_axes) == 1 else lengths
