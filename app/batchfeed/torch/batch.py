"""A batch of tensors that keeps its ids and lengths on its way through a framework."""

import copy
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, NoReturn, Self

import numpy as np
import torch
from torch.utils import _pytree as pytree
from torch.utils.data._utils.collate import default_collate_fn_map

from batchfeed.errors import InvalidArgument
from batchfeed.records.batch import FILLER_ID, Batch, RecordKeys, SparseTensor
from batchfeed.schema.dtypes import is_bfloat16
from batchfeed.torch.causal_lm import causal_lm_inputs

_TENSOR_FIELDS = ("ids", "lengths", "segment_ids", "positions", "cumulative_lengths")
_RECORD_FIELDS = {*_TENSOR_FIELDS, "step", "epoch", "count", "valid", "_batch"}
_GROUP_FIELDS = ("groups", "versions", "ends_update", "update_lengths")
_FORMAT_AXES = {torch.channels_last: 4, torch.channels_last_3d: 5}

# `type(batch)(pairs)` does not say which batch the pairs came from, but that batch has just been iterated.
_last_iterated: "deque[weakref.ref[TensorBatch]]" = deque(maxlen=4)


def _tensor(array: Any) -> Any:
    if array.dtype == object:
        return array.tolist()
    if is_bfloat16(array.dtype):
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def _each(change: Callable[[Any], Any], value: Any, change_indices: Callable[[Any], Any] | None = None) -> Any:
    if isinstance(value, dict):
        return {name: _each(change, item, change_indices) for name, item in dict.items(value)}
    if isinstance(value, SparseTensor):
        indices, shape = (_each(change_indices or change, part) for part in (value.indices, value.dense_shape))
        return SparseTensor(indices, _each(change, value.values), shape)
    return change(value) if isinstance(value, np.ndarray | torch.Tensor) else value


class TensorBatch(dict[str, Any]):
    """A `Batch` as tensors that share its memory. Strings are lists.

    It is a `dict` so that a DataLoader passes it on with its attributes, and `model(**batch)` works. Like a `dict`, it
    can be made from a mapping or from pairs, which is how frameworks move and cast it. If those hold a batch's values,
    on any device and in any dtype, it has that batch's attributes. Otherwise it has none, as they might be wrong.
    """

    ids: torch.Tensor
    lengths: dict[str, torch.Tensor]
    segment_ids: dict[str, torch.Tensor]
    positions: dict[str, torch.Tensor]
    cumulative_lengths: dict[str, torch.Tensor]
    step: int | None
    epoch: int
    count: int
    # Only a batch of groups has these.
    groups: torch.Tensor
    versions: torch.Tensor
    ends_update: bool
    update_lengths: Mapping[str, int]
    _batch: Batch

    def __init__(self, batch: Mapping[str, Any] | Iterable[tuple[str, Any]] = (), **values: Any) -> None:
        if isinstance(batch, Batch):
            super().__init__(_each(_tensor, dict(batch)), **values)
            self._describe(batch, batch, _tensor)
            return
        super().__init__(batch, **values)
        if not torch.compiler.is_compiling() and (source := _source_of(self)) is not None:
            tensors = [leaf for name in source.keys() & self.keys() for leaf in _tensors_in(self[name])]
            device = tensors[0].device if tensors else source.ids.device
            self._describe(source._batch, source, lambda tensor: tensor.to(device))

    def _describe(self, batch: Batch, source: "Batch | TensorBatch", change: Callable[[Any], Any]) -> None:
        self._batch, self.step, self.epoch, self.count = batch, source.step, source.epoch, source.count
        fields: tuple[str, ...] = _TENSOR_FIELDS
        if batch.update is not None:
            self.__class__, fields = _GroupsBatch, (*fields, *_GROUP_FIELDS)
        for field in fields:
            setattr(self, field, _each(change, getattr(source, field)))

    if not TYPE_CHECKING:  # A type checker would take any name for an attribute.

        def __getattr__(self, name: str) -> NoReturn:
            if name not in _RECORD_FIELDS:
                raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
            raise AttributeError(
                "this batch has no ids, step, epoch, count, valid, lengths, packing fields or mask(): it was rebuilt "
                "from values that are not known to be one batch's, as after slicing, joining or computing. Take them "
                "from the original batch, or add them to it as items first, as in batch['mask'] = batch.mask('tokens')"
            )

    def _note_iteration(self) -> None:
        if not torch.compiler.is_compiling() and not (_last_iterated and _last_iterated[-1]() is self):
            _last_iterated.append(weakref.ref(self))

    def __iter__(self) -> Iterator[str]:
        self._note_iteration()
        return super().__iter__()

    def keys(self) -> Any:
        self._note_iteration()
        return super().keys()

    def items(self) -> Any:
        self._note_iteration()
        return super().items()

    def __copy__(self) -> Self:
        batch = type(self).__new__(type(self))
        batch.update(dict.items(self))
        vars(batch).update(vars(self))
        return batch

    def copy(self) -> Self:
        return copy.copy(self)

    def _changed(self, change: Callable[[Any], Any], change_indices: Callable[[Any], Any]) -> Self:
        batch = self.copy()
        batch.update(_each(change, self, change_indices))
        if hasattr(self, "_batch"):
            batch._describe(self._batch, self, change_indices)
        return batch

    @property
    def valid(self) -> torch.Tensor:
        return self.ids != FILLER_ID

    def mask(self, name: str) -> torch.Tensor:
        return torch.from_numpy(self._batch.mask(name)).to(self.ids.device)

    def for_causal_lm(
        self, input_ids: str = "input_ids", labels: str | None = None, *, flash_attention: bool = True
    ) -> dict[str, Any]:
        """Arguments with which a causal model gives the loss and logits of the records run one by one.

        `input_ids` and `labels` name components. The labels are by default the component "labels", or else the tokens,
        and the model shifts them. `flash_attention=False` leaves out a packed batch's `cu_seq_lens_q` and the like.
        """
        labels = labels or ("labels" if "labels" in self else input_ids)
        segments = self._token_segments(input_ids)
        if labels != input_ids and not torch.equal(segments, self._token_segments(labels)):
            raise InvalidArgument(
                f"{labels!r} must have one label for each token of {input_ids!r}, and be padded or packed alike: "
                f"declare it with like={input_ids!r}"
            )
        if "attention_mask" in self:  # The producer's own padding.
            segments = segments * self["attention_mask"].bool()
        is_packed = input_ids in self.segment_ids
        return causal_lm_inputs(
            self[input_ids], self[labels], segments, is_packed=is_packed, flash_attention=flash_attention
        )

    def _token_segments(self, name: str) -> torch.Tensor:
        if name not in self:
            raise InvalidArgument(f"for_causal_lm() needs the component {name!r}, and the batch has {list(self)}")
        tokens = self[name]
        if not isinstance(tokens, torch.Tensor) or tokens.dim() != 2 or _kind(tokens.dtype) != "integer":
            raise InvalidArgument(f"for_causal_lm() needs {name!r} as padded or packed integers with one axis")
        if name in self.segment_ids:
            return self.segment_ids[name]
        mask = self.mask(name)
        return (mask if mask.dim() == 2 else mask[:, None].expand_as(tokens)).int()

    def to(self, *args: Any, **kwargs: Any) -> Self:
        """As `Tensor.to`, for every tensor. A dtype applies only to components of its kind, such as floats."""
        device, dtype, options = _parse_to(args, kwargs)
        memory_format = options.pop("memory_format", None)

        def move(tensor: torch.Tensor) -> torch.Tensor:
            return tensor.to(device=device, **options)

        def convert(tensor: torch.Tensor) -> torch.Tensor:
            is_cast = dtype is not None and _kind(dtype) == _kind(tensor.dtype)
            has_axes = _FORMAT_AXES.get(memory_format, tensor.dim()) == tensor.dim()
            return tensor.to(
                device=device,
                dtype=dtype if is_cast else None,
                memory_format=memory_format if has_axes else None,
                **options,
            )

        return self._changed(convert, move)

    def pin_memory(self) -> Self:
        """A copy in page-locked memory, from which `to(device, non_blocking=True)` does not wait."""
        return self._changed(torch.Tensor.pin_memory, torch.Tensor.pin_memory)


class _UpdateNumber(int):
    add_items: Callable[..., None]

    def __call__(self, *items: Any, **values: Any) -> None:
        self.add_items(*items, **values)

    def __reduce__(self) -> tuple[Any, ...]:
        return int, (int(self),)


class _GroupsBatch(TensorBatch):
    """`keys` and `update` are a `Batch`'s, and can still be called as a `dict`'s.

    `torch.compile` cannot trace such calls, so other batches keep the plain methods.
    """

    @property
    def keys(self) -> Any:
        return RecordKeys(self._batch.keys, super().keys) if "_batch" in vars(self) else super().keys

    @property
    def update(self) -> Any:
        if "_batch" not in vars(self):
            return super().update
        number = _UpdateNumber(self._batch.update or 0)
        number.add_items = super().update
        return number


def _parse_to(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any, dict[str, Any]]:
    """The device, the dtype and the other options among the arguments of `Tensor.to`."""
    flags = [given for given in args if isinstance(given, bool)]
    options = dict(zip(("non_blocking", "copy"), flags, strict=False)) | kwargs
    device, dtype = options.pop("device", None), options.pop("dtype", None)
    for given in (*args, options.pop("tensor", None)):
        if isinstance(given, torch.Tensor):
            device, dtype = given.device, given.dtype
        elif isinstance(given, torch.dtype):
            dtype = given
        elif given is not None and not isinstance(given, bool):
            device = torch.device(given)
    return device, dtype, options


def _kind(dtype: torch.dtype) -> str:
    return "float" if dtype.is_floating_point or dtype.is_complex else "bool" if dtype == torch.bool else "integer"


def _tensors_in(value: Any) -> list[torch.Tensor]:
    return [leaf for leaf in pytree.tree_leaves(value) if isinstance(leaf, torch.Tensor)]


def _source_of(rebuilt: TensorBatch) -> TensorBatch | None:
    """The batch whose values `rebuilt` holds, unless there is none or several."""
    values = dict(dict.items(rebuilt))
    recent = [batch for ref in list(_last_iterated) if hasattr(batch := ref(), "_batch") and batch is not None]
    # A tensor that was not converted tells its batch even from an equal one.
    sharing = [batch for batch in recent if any(name in batch and batch[name] is values[name] for name in values)]
    matches = {id(batch._batch): batch for batch in sharing or recent if _holds_values_of(batch, values)}
    return matches.popitem()[1] if len(matches) == 1 else None


def _holds_values_of(batch: TensorBatch, values: dict[str, Any]) -> bool:
    shared = [name for name in values if name in batch]
    old, old_structure = pytree.tree_flatten([batch[name] for name in shared])
    new, new_structure = pytree.tree_flatten([values[name] for name in shared])
    return bool(shared) and old_structure == new_structure and all(map(_is_conversion, old, new))


def _is_conversion(old: Any, new: Any) -> bool:
    """Whether `new` is `old`, moved or cast at most. Equal shapes would not do, as rows may have been reordered."""
    if old is new:
        return True
    if type(new) is not torch.Tensor or not isinstance(old, torch.Tensor):
        return isinstance(old, str | bytes) and isinstance(new, str | bytes) and old == new
    if (old.shape, old.layout) != (new.shape, new.layout) or old.is_meta:
        return False
    if new.is_meta:
        return True
    old = old.to(new)
    return bool(((old == new) | (old.isnan() & new.isnan())).all())


def _refuse_collation(*_: object, **__: object) -> NoReturn:
    raise InvalidArgument("the dataset gives whole batches: use DataLoader(dataset, batch_size=None)")


# PyTorch's documented hook. Stacked batches would keep only the first one's ids, lengths and step.
default_collate_fn_map[TensorBatch] = _refuse_collation

# The attributes are no leaves, as a function mapped over them would give wrong ids. Nor are they context, as then no
# two batches would have the same structure.
for _kind_of_batch in (TensorBatch, _GroupsBatch):
    pytree.register_pytree_node(
        _kind_of_batch,
        lambda batch: (list(batch.values()), list(batch)),
        lambda values, names: TensorBatch(zip(names, values, strict=True)),
        serialized_type_name=f"batchfeed.torch.{_kind_of_batch.__name__}",
        flatten_with_keys_fn=lambda batch: ([(pytree.MappingKey(name), batch[name]) for name in batch], list(batch)),
    )
