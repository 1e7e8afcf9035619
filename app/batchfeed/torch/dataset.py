"""A stream as a PyTorch dataset."""

from collections.abc import Iterator, Mapping
from functools import cached_property
from types import TracebackType
from typing import Any, Self

import torch
from torch.utils.data import IterableDataset

from batchfeed.client.consuming.read_ahead import refuse_faulty_caller
from batchfeed.client.consuming.streams import BatchStream
from batchfeed.client.queues import Queue
from batchfeed.client.subscriptions import Subscription
from batchfeed.errors import InvalidArgument
from batchfeed.records.batch import Batch
from batchfeed.torch.batch import TensorBatch
from batchfeed.torch.new_model import check_nothing_is_missed
from batchfeed.torch.place import Place, check_processes


class QueueDataset(IterableDataset[TensorBatch]):
    """`queue.batches(batch_size, **options)` as a dataset. Iterate it, or use `DataLoader(dataset, batch_size=None)`.

    `distributed=True` takes the rank and world size from `torch.distributed`, or from a process group or an
    `Accelerator` given instead. `pin_memory` does nothing where there is no accelerator. `allow_missed_records` lets
    a new model start on what others have left of the queue.
    """

    def __init__(
        self,
        queue: Queue | Subscription,
        batch_size: int | None = None,
        *,
        distributed: Any = False,
        pin_memory: bool = False,
        allow_missed_records: bool = False,
        **options: Any,
    ) -> None:
        if not isinstance(queue, Queue | Subscription):
            raise InvalidArgument(f"a dataset needs a queue from batchfeed.Client, not {type(queue).__name__}")
        if distributed is True and options.get("replicas", 1) != 1:
            raise InvalidArgument("with replicas, give the data-parallel process group as distributed, not True")
        if distributed not in (False, None):
            options |= _place_in(None if distributed is True else distributed, options)
        self.queue, self.allow_missed_records = queue, allow_missed_records
        self.options: dict[str, Any] = {"batch_size": batch_size, **options}
        self._pin_memory = pin_memory and torch.accelerator.is_available()
        self.stream  # noqa: B018 - Bad options are refused here, not at the first batch.

    @cached_property
    def stream(self) -> BatchStream:
        """The stream beneath."""
        return self.queue.batches(**self.options)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "stream"}

    def __iter__(self) -> Iterator[TensorBatch]:
        for batch in self.stream:
            yield self.tensors(batch)

    def tensors(self, batch: Batch) -> TensorBatch:
        """A batch as this dataset gives it."""
        return TensorBatch(batch).pin_memory() if self._pin_memory else TensorBatch(batch)

    def set_epoch(self, epoch: int) -> None:
        """It sets nothing: epochs are a subscription's. Accelerate calls it even on processes that read no batch."""
        refuse_faulty_caller()

    def check_unread(self) -> None:
        """For a job that has no checkpoint: refuse if its model would miss records that an earlier job has taken."""
        if not self.allow_missed_records:
            resume, reread = "Load its checkpoint", "read queue.subscribe(name), with a new name"
            check_nothing_is_missed(self.queue.info(), self.options.get("consumer"), resume, reread)

    def state_dict(self, step: int | None = None) -> dict[str, Any]:
        return self.stream.state_dict(step)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.stream.load_state_dict(state)

    def commit(self, state: Mapping[str, Any] | None = None) -> None:
        self.stream.commit(state)

    def steps_left(self) -> int | None:
        return self.stream.steps_left()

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
    if hasattr(group, "process_index"):
        return _place_in_accelerator(group)
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        raise InvalidArgument("distributed needs torch.distributed.init_process_group() to have been called")
    return {"rank": torch.distributed.get_rank(group), "world_size": torch.distributed.get_world_size(group)}


def _place_in_accelerator(accelerator: Any) -> dict[str, int]:
    check_processes("Accelerate", accelerator.num_processes)
    replicas = accelerator.parallelism_config.non_data_parallel_size if accelerator.parallelism_config else 1
    return Place.of(accelerator.process_index, accelerator.num_processes, replicas)._asdict()
