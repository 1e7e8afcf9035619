"""What the adapters of training frameworks share: one process's place in a job's data."""

import math
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any, NamedTuple

from batchfeed.batching.batch_format import BatchFormat
from batchfeed.batching.plan import needs_planning
from batchfeed.client.queues import Queue
from batchfeed.errors import InvalidArgument
from batchfeed.records.batch import Batch
from batchfeed.schema.batch import MAX_CHECKPOINTS
from batchfeed.schema.queue import resolve_components
from batchfeed.torch.dataset import QueueDataset
from batchfeed.torch.new_model import check_nothing_is_missed
from batchfeed.torch.place import Place


class Step(NamedTuple):
    """Every process must run every step. One that got only fillers runs a stand-in, whose gradient must be dropped."""

    batch: Batch
    is_stand_in: bool
    number: int
    epoch: int


@dataclass(frozen=True)
class Position:
    """How far the model has been trained. `records` counts within the epoch, as if every batch were full."""

    stream: dict[str, Any]
    epoch: int = 0
    records: int = 0
    previous_records: int = 0  # Those of the whole epoch before.


class TrainingData:
    """Gives a framework an epoch's steps at a time, and holds each until the optimizer has taken it.

    A framework may read ahead, or leave an epoch with gradients that it never applies. So every new loop begins with
    the first step that is not in the model, and `position` is never past that step.
    """

    def __init__(self, dataset: QueueDataset, place: Place, checkpoints: int | None) -> None:
        """`checkpoints` is how many of its latest the framework keeps, or None if it may keep any."""
        self._dataset, self._source = dataset, dataset.queue
        self._options: dict[str, Any] = dataset.options | place._asdict() | {"ack": "manual"}
        self._consumer = self._options.get("consumer")
        if self._consumer is None:
            raise InvalidArgument("training needs a name under which its place is kept, such as consumer='run-7'")
        info = self._source.info()
        has_long_updates = self._options.get("groups") and (
            self._options["batch_size"] or self._options.get("max_tokens")
        )
        if info.spec.pacing or has_long_updates:
            raise InvalidArgument(
                "a framework reads ahead, and steps its optimizer by a count of batches, so it cannot follow a paced "
                "queue, or updates of several batches; write that loop yourself, over a QueueDataset"
            )
        if not info.spec.keep:
            self._options.setdefault("keep_checkpoints", min(checkpoints or MAX_CHECKPOINTS, MAX_CHECKPOINTS))
        self.epochs: int | None = 1  # None where the framework decides.
        if not isinstance(self._source, Queue):
            self.epochs = next(each.spec.epochs for each in info.subscriptions if each.id == self._source.name)
        elif info.spec.keep:
            self._source, self.epochs = self._source.subscribe(self._consumer, epochs=None), None
        self._stream = self._source.batches(**self._options)
        self._untrained: deque[Step] = deque()
        self._latest: Step | None = None
        self._step_size = (self._options["batch_size"] or 1) * place.world_size
        self._epoch_size: int | None = None
        self._has_ended = False

    def start(self, saved: Mapping[str, Any] | None, how_to_resume: str) -> None:
        """Go on from a checkpoint's position, or else from the beginning, unless an earlier job has got past that."""
        if not (saved or self._dataset.allow_missed_records):
            is_own = isinstance(self._dataset.queue, Queue)
            reread = "name another consumer" if is_own else "subscribe under another name"
            check_nothing_is_missed(self._source.info(), self._consumer, how_to_resume, reread)
        position = Position(**saved) if saved else Position(self._stream.state_dict())
        self._stream.load_state_dict(position.stream)  # Even at the beginning, as the world size may have changed.
        self.position, self._latest, self._has_ended = position, None, False
        self._untrained.clear()
        self._epoch_size = self._count_epoch()

    def state(self) -> dict[str, Any]:
        return asdict(self.position)

    def commit(self, state: Mapping[str, Any]) -> None:
        self._stream.commit(state["stream"])

    def close(self) -> None:
        self._stream.close()

    def epoch(self) -> Iterator[Step]:
        """The rest of the epoch that the first untrained step is in."""
        first = self.untrained(0)
        return self._steps_from(first) if first else iter(())

    def _steps_from(self, first: Step) -> Iterator[Step]:
        step: Step | None = first
        while step:
            yield step
            step = self.after(step)

    def after(self, step: Step) -> Step | None:
        """The next step of the same epoch."""
        following = self.untrained(step.number + 1 - self.position.stream["step"])
        return following if following and following.epoch == step.epoch else None

    def untrained(self, index: int) -> Step | None:
        """One of the steps that are not in the model yet, or None if the data ends before it."""
        while len(self._untrained) <= index and not self._has_ended:
            if (batch := next(self._stream, None)) is None:
                self._has_ended = True
            else:
                self._latest = self._step_of(batch)
                self._untrained.append(self._latest)
        return self._untrained[index] if index < len(self._untrained) else None

    def _step_of(self, batch: Batch) -> Step:
        assert batch.step is not None
        epoch, expected = 0 if self.epochs == 1 else batch.epoch, (self._latest or self.position).epoch
        if epoch < expected:
            raise InvalidArgument(
                "the queue's records were sent in several epochs, which are mixed, so they cannot be repeated in "
                "epochs again: train on queue.subscribe(name)"
            )
        if batch.valid.any():
            return Step(batch, False, batch.step, epoch)
        return Step(self._latest.batch if self._latest else self._first_ranks_batch(batch), True, batch.step, epoch)

    def _first_ranks_batch(self, fillers: Batch) -> Batch:
        """A stand-in has real records, since a model may fail or give NaN on those of no length."""
        options: dict[str, Any] = self._options | {"rank": 0, "prefetch": 0}
        with self._source.batches(**options) as stream:
            return next(stream, fillers)

    def trained(self, last: Step) -> None:
        """The optimizer has taken the steps up to this one."""
        while self._untrained and self._untrained[0].number <= last.number:
            epoch = self._untrained.popleft().epoch
            if epoch != self.position.epoch:
                self.position = replace(self.position, epoch=epoch, records=0, previous_records=self.position.records)
            self.position = replace(self.position, records=self.position.records + self._step_size)
        self.position = replace(self.position, stream=self._stream.state_dict(step=last.number))

    @property
    def is_finished(self) -> bool:
        """Whether the data's end has been read, and all before it trained on."""
        return self._has_ended and not self._untrained

    @property
    def epochs_trained(self) -> float:
        """Where the steps cannot be known, the fraction takes this epoch to be as long as the one before."""
        size = self._epoch_size or self.position.previous_records
        return self.position.epoch + (min(1, self.position.records / size) if size else 0)

    def updates_left(self, accumulation: int, epochs: float) -> int | None:
        """The optimizer's steps until that many epochs are over, or the data ends. None if they cannot be known."""
        if self._epoch_size is None:
            return None

        def updates(records: int) -> int:
            steps = records / self._step_size
            return math.ceil(max(0, int(steps) if self._options.get("last") == "leave" else steps) / accumulation)

        later_epochs = min(epochs, self.epochs or epochs) - 1 - self.position.epoch
        in_this_epoch = updates(self._epoch_size - self.position.records)
        return max(0, in_this_epoch + math.ceil(later_epochs * updates(self._epoch_size)))

    def _count_epoch(self) -> int | None:
        """The records of an epoch, if their number alone decides the steps."""
        if self.epochs == 1:
            left = self._stream.steps_left()
            return None if left is None else self.position.records + left * self._step_size
        info = self._source.info()
        spec = next(each.spec for each in info.consumers if each.id == self._consumer)
        if not info.closed or needs_planning(BatchFormat(spec, resolve_components(info.spec)), spec):
            return None
        return next(each.records for each in info.subscriptions if each.id == self._source.name)
