"""Lightning, fed from queues. Needs the `lightning` extra."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

try:
    import torch
    from lightning.pytorch import Callback, LightningDataModule, LightningModule, Trainer
    from lightning.pytorch.callbacks import ModelCheckpoint
    from lightning.pytorch.plugins.io import AsyncCheckpointIO
except ImportError as error:
    raise ImportError(f"batchfeed.lightning needs {error.name}: pip install -e '.[lightning]'") from error

from batchfeed.client.queues import Queue
from batchfeed.client.subscriptions import Subscription
from batchfeed.errors import InvalidArgument
from batchfeed.torch import QueueDataset, TensorBatch
from batchfeed.torch.evaluation import evaluation_batches, held_out_queue
from batchfeed.torch.place import Place, check_processes
from batchfeed.torch.training import Step, TrainingData

__all__ = ["QueueDataModule"]

# These options ask for fixed shapes, which batches would lose with their fillers.
_FIXED_SHAPES = {"buckets", "max_records"}


class QueueDataModule(LightningDataModule):
    """`queue.batches(batch_size, **options)` for `Trainer.fit`, which trains on each record once.

    It gives each process its rank, saves the data's position in each checkpoint, and commits it once that is written.
    `val`, `test` and `predict` are queues with `keep`, read whole each time. They are batched like the training data,
    but not augmented; give a `QueueDataset` for other options.
    """

    def __init__(
        self,
        queue: Queue | Subscription | None = None,
        batch_size: int | None = None,
        *,
        val: Queue | QueueDataset | None = None,
        test: Queue | QueueDataset | None = None,
        predict: Queue | QueueDataset | None = None,
        **options: Any,
    ) -> None:
        super().__init__()
        manual: dict[str, Any] = {"ack": "manual"} if "consumer" in options else {}
        self._dataset = None if queue is None else QueueDataset(queue, batch_size, **options | manual)
        self._fitting: _Fitting | None = None
        options |= manual | ({"training": False} if options.get("training") else {})
        for name, given in {"val": val, "test": test, "predict": predict}.items():
            if given is not None:
                dataset = given if isinstance(given, QueueDataset) else QueueDataset(given, batch_size, **options)
                held_out_queue(dataset)  # It is refused now, and not after hours of training.
                # Only those that are given, as Lightning warns of a loader for which the model has no step.
                setattr(self, f"{name}_dataloader", partial(self._held_out_loader, dataset, name != "predict"))

    def setup(self, stage: str) -> None:
        if stage != "fit":
            return
        if self._dataset is None:
            raise InvalidArgument("this QueueDataModule was given no queue to train on")
        if self._fitting not in self.trainer.callbacks:  # Otherwise the same trainer goes on.
            if self._fitting:
                self._fitting.data.close()
            self._fitting = _Fitting(self.trainer, self._dataset)
            self.trainer.callbacks = [self._fitting, *(c for c in self.trainer.callbacks if type(c) is not _Fitting)]

    def train_dataloader(self) -> Any:
        assert self._fitting is not None
        return self._fitting.loader()

    def _held_out_loader(self, dataset: QueueDataset, has_metrics: bool) -> "_Loader":
        return _Loader(partial(_batches_with_records, dataset, _place_in(self.trainer), has_metrics))

    def state_dict(self) -> dict[str, Any]:
        return self._fitting.checkpoint_state() if self._fitting else {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        # Evaluating an older checkpoint must not take the training data back to it.
        if self._fitting and self.trainer.state.fn == "fit":
            self._fitting.resume(state_dict)

    def commit(self) -> None:
        """Commit a checkpoint that was saved after `fit`, of which Lightning tells nobody. Every process calls it."""
        if self._fitting:
            self._fitting.commit_all()


class _Loader:
    """It has no length, because a resumed Lightning would count the old world size's batches against it."""

    def __init__(self, batches: Callable[[], Iterator[TensorBatch]]) -> None:
        self._batches = batches

    def __iter__(self) -> Iterator[TensorBatch]:
        return self._batches()


class _Fitting(Callback):
    """Follows what one trainer does with the batches."""

    def __init__(self, trainer: Trainer, dataset: QueueDataset) -> None:
        if "dataloader_iter" in inspect.signature(trainer.lightning_module.training_step).parameters:
            raise InvalidArgument("QueueDataModule cannot tell what a training_step with dataloader_iter trains on")
        check_processes("Lightning", trainer.world_size)
        self._trainer, self._dataset = trainer, dataset
        self.data = TrainingData(dataset, _place_in(trainer), _checkpoints_kept(trainer))
        self._keeps_fillers = dataset.options.get("last") == "pad" or not _FIXED_SHAPES.isdisjoint(dataset.options)
        self._has_started = self._has_read = self._is_configuring = False
        self._step: Step | None = None  # The one that Lightning is running, or ran last.
        self._global_step = 0  # Lightning's, when the data's position last moved.
        self._max_steps = trainer.max_steps
        self._writing: dict[str, Any] | None = None
        self._written: dict[str, Any] | None = None

    def resume(self, state: Mapping[str, Any] | None) -> None:
        if self._has_read and self._is_configuring and state and state["position"] != self.data.state():
            raise InvalidArgument(
                "Lightning has read a batch before it restored the checkpoint; with this strategy, do not use "
                "estimated_stepping_batches in configure_optimizers"
            )
        self.data.start(state["position"] if state else None, _how_to_resume(self._trainer))
        self._global_step = state["global_step"] if state else self._trainer.global_step
        self._has_started, self._step, self._writing, self._written = True, None, None, None

    def _start(self) -> None:
        if not self._has_started:
            self.resume(None)

    def loader(self) -> _Loader:
        self._start()
        trainer = self._trainer
        if self._is_configuring and trainer.max_epochs != -1:
            # For a loader with no length, `estimated_stepping_batches` is `max_steps`, until `on_fit_start`.
            left = self.data.updates_left(trainer.accumulate_grad_batches, trainer.max_epochs)
            if left is not None and not 0 <= self._max_steps < self._global_step + left:
                trainer.fit_loop.epoch_loop.max_steps = self._global_step + left
        return _Loader(self._epoch)

    def _epoch(self) -> Iterator[TensorBatch]:
        self._follow_optimizer()
        self._step, self._has_read = None, True
        batches = (step.batch for step in self.data.epoch())
        return (self._dataset.tensors(each if self._keeps_fillers else each.without_fillers()) for each in batches)

    def _follow_optimizer(self) -> None:
        """Batches whose gradients are only accumulated are in no checkpoint."""
        if self._step and self._trainer.global_step > self._global_step:
            self._global_step = self._trainer.global_step
            self.data.trained(self._step)

    def checkpoint_state(self) -> dict[str, Any]:
        self._start()
        self._follow_optimizer()
        return {"position": self.data.state(), "global_step": self._global_step}

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._follow_optimizer()
        self._step, self._has_read = None, False
        self._is_configuring, self._max_steps = stage == "fit", trainer.max_steps

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._is_configuring, trainer.fit_loop.epoch_loop.max_steps = False, self._max_steps

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.fit_loop.restarted_on_epoch_end:  # With max_steps, Lightning would count that epoch's end twice.
            trainer.fit_loop.epoch_loop.batch_progress.reset_on_run()

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        self._commit()
        if not self._has_read:  # The trainer has gone on to other data.
            return
        self._follow_optimizer()
        if self._step is None:  # A loop begins. Lightning has restored its own count by now.
            self._global_step = trainer.global_step
        self._step = self.data.after(self._step) if self._step else self.data.untrained(0)
        assert self._step is not None
        # With limit_train_batches, Lightning does not see the end coming, and would not apply the last gradients.
        trainer.fit_loop.epoch_loop.batch_progress.is_last_batch |= self.data.after(self._step) is None

    def on_before_backward(self, trainer: Trainer, pl_module: LightningModule, loss: torch.Tensor) -> None:
        if self._step and self._step.is_stand_in:
            loss.register_hook(torch.zeros_like)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._follow_optimizer()
        trainer.should_stop |= self._has_read and self.data.is_finished

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        """The save ends in a barrier. So by the next hook, what the first process has written by then is safe."""
        state = self.data.state()
        if not isinstance(writer := trainer.strategy.checkpoint_io, AsyncCheckpointIO):
            self._written = state
        elif state != self._writing:
            writer.teardown()  # It waits for the earlier checkpoints.
            self._written, self._writing = self._writing, state

    def _commit(self) -> None:
        if self._written:
            self.data.commit(self._written)
            self._written = None

    def commit_all(self) -> None:
        if self._writing:
            self._trainer.strategy.checkpoint_io.teardown()
            self._trainer.strategy.barrier()
            self._written, self._writing = self._writing, None
        self._commit()

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.commit_all()


def _place_in(trainer: Trainer) -> Place:
    sampler = trainer.distributed_sampler_kwargs or {"rank": 0, "num_replicas": 1}
    replicas = trainer.world_size // sampler["num_replicas"]
    return Place(sampler["rank"], sampler["num_replicas"], trainer.global_rank % replicas, replicas)


def _how_to_resume(trainer: Trainer) -> str:
    if trainer.ckpt_path:
        return f"{trainer.ckpt_path} holds no position in the queue, so give ckpt_path one of that job's checkpoints"
    folder = getattr(trainer.checkpoint_callback, "dirpath", None)
    return (
        "Lightning has loaded no checkpoint, so give ckpt_path that job's file. ckpt_path='last' finds only what "
        f"ModelCheckpoint(save_last=True) wrote to its dirpath{f', which is now {folder}' if folder else ''}. Unless "
        "dirpath is given, the logger makes it a new version_N in each run"
    )


def _checkpoints_kept(trainer: Trainer) -> int | None:
    """One callback that keeps only its latest is the default. Any other checkpoint may be of any age."""
    match trainer.checkpoint_callbacks:
        case [ModelCheckpoint(monitor=None, save_top_k=1)]:
            return 1
    return None


def _batches_with_records(dataset: QueueDataset, place: Place, has_metrics: bool) -> Iterator[TensorBatch]:
    """A process leaves out a step that has no record for it, so that no metric is updated."""
    for batch in evaluation_batches(dataset, place):
        if batch.count:
            yield dataset.tensors(batch)
        elif has_metrics and batch.step == 0:  # It would log nothing, and the others would wait for it for ever.
            raise InvalidArgument(f"the held-out queue is too small to give each of {place.world_size} ranks a batch")
