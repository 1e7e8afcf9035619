"""Batches as PyTorch tensors. Needs the `torch` extra."""

import copy
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from types import TracebackType
from typing import Any, NoReturn, Self

import numpy as np

try:
    import torch
    from torch.utils.data import IterableDataset, get_worker_info
    from torch.utils.data._utils.collate import default_collate_fn_map
except ImportError as error:
    raise ImportError("batchfeed.torch needs PyTorch: pip install -e '.[torch]'") from error

from batchfeed.client.queues import Queue
from batchfeed.client.streams import BatchStream
from batchfeed.errors import InvalidArgument
from batchfeed.records.batch import FILLER_ID, Batch, SparseTensor
from batchfeed.schema.dtypes import is_bfloat16

__all__ = ["QueueDataset", "TensorBatch"]

_TENSOR_FIELDS = ("ids", "lengths", "segment_ids", "positions", "cumulative_lengths")


def _tensor(array: Any) -> Any:
    if array.dtype == object:
        return array.tolist()
    if is_bfloat16(array.dtype):
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def _each(change: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _each(change, item) for name, item in value.items()}
    if isinstance(value, SparseTensor):
        return SparseTensor(*(_each(change, part) for part in value))
    return change(value) if isinstance(value, np.ndarray | torch.Tensor) else value


class TensorBatch(dict[str, Any]):
    """A `Batch` as tensors that share its memory. Strings are lists.

    It is a `dict` so that a DataLoader passes it on with its attributes, and `model(**batch)` works.
    """

    ids: torch.Tensor
    lengths: dict[str, torch.Tensor]
    segment_ids: dict[str, torch.Tensor]
    positions: dict[str, torch.Tensor]
    cumulative_lengths: dict[str, torch.Tensor]

    def __init__(self, batch: Batch) -> None:
        self._batch = batch
        self.step, self.count = batch.step, batch.count
        self._fill(batch, _tensor)

    def _fill(self, source: "Batch | TensorBatch", change: Callable[[Any], Any]) -> None:
        self.update(_each(change, dict(source)))
        for field in _TENSOR_FIELDS:
            setattr(self, field, _each(change, getattr(source, field)))

    def copy(self) -> Self:
        return copy.copy(self)

    def _changed(self, change: Callable[[torch.Tensor], torch.Tensor]) -> Self:
        batch = copy.copy(self)
        batch._fill(self, change)
        return batch

    @property
    def valid(self) -> torch.Tensor:
        return self.ids != FILLER_ID

    def mask(self, name: str) -> torch.Tensor:
        return torch.from_numpy(self._batch.mask(name)).to(self.ids.device)

    def to(self, device: torch.device | str | int, non_blocking: bool = False) -> Self:
        """The batch with every tensor on `device`."""
        return self._changed(lambda tensor: tensor.to(torch.device(device), non_blocking=non_blocking))

    def pin_memory(self) -> Self:
        """A copy in page-locked memory, from which `to(device, non_blocking=True)` does not wait."""
        return self._changed(lambda tensor: tensor.pin_memory())


def _refuse_collation(*_: object, **__: object) -> NoReturn:
    raise InvalidArgument("the dataset gives whole batches: use DataLoader(dataset, batch_size=None)")


# PyTorch's documented hook. Stacked batches would keep only the first one's ids, lengths and step.
default_collate_fn_map[TensorBatch] = _refuse_collation


class QueueDataset(IterableDataset[TensorBatch]):
    """`queue.batches(batch_size, **options)` as a dataset. Iterate it, or use `DataLoader(dataset, batch_size=None)`.

    `distributed=True` takes the rank and world size from `torch.distributed`, or from a process group given instead.
    `pin_memory` does nothing where there is no accelerator.
    """

    def __init__(
        self,
        queue: Queue,
        batch_size: int | None = None,
        *,
        distributed: Any = False,
        pin_memory: bool = False,
        **options: Any,
    ) -> None:
        if not isinstance(queue, Queue):
            raise InvalidArgument(f"a dataset needs a queue from batchfeed.Client, not {type(queue).__name__}")
        if distributed not in (False, None):
            options |= _place_in(None if distributed is True else distributed, options)
        self._queue, self._options = queue, {"batch_size": batch_size, **options}
        self._pin_memory = pin_memory and torch.accelerator.is_available()
        self.stream  # noqa: B018 - Bad options are refused here, not at the first batch.

    @cached_property
    def stream(self) -> BatchStream:
        """The stream beneath."""
        return self._queue.batches(**self._options)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "stream"}

    def __iter__(self) -> Iterator[TensorBatch]:
        if get_worker_info() is not None:
            raise InvalidArgument(
                "use DataLoader(dataset, batch_size=None, num_workers=0): workers read ahead, so batches would be "
                "acknowledged before they were trained on. The dataset already prefetches in the background"
            )
        for batch in self.stream:
            yield TensorBatch(batch).pin_memory() if self._pin_memory else TensorBatch(batch)

    def state_dict(self, step: int | None = None) -> dict[str, Any]:
        return self.stream.state_dict(step)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.stream.load_state_dict(state)

    def commit(self, state: Mapping[str, Any] | None = None) -> None:
        self.stream.commit(state)

    def close(self) -> None:
        self.stream.close()

    def __enter__(self) -> Self:
        self.stream.__enter__()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        self.stream.__exit__(kind, error, traceback)


def _place_in(group: Any, options: Mapping[str, Any]) -> dict[str, int]:
    if "rank" in options or "world_size" in options:
        raise InvalidArgument("give either distributed, or rank and world_size")
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        raise InvalidArgument("distributed needs torch.distributed.init_process_group() to have been called")
    return {"rank": torch.distributed.get_rank(group), "world_size": torch.distributed.get_world_size(group)}
