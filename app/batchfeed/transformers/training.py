"""One call of `Trainer.train` on a queue."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from accelerate.utils import recursively_apply
from transformers import Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from batchfeed.errors import InvalidArgument
from batchfeed.torch.causal_lm import IGNORED_LABEL
from batchfeed.torch.training import Step, TrainingData
from batchfeed.transformers.checkpoints import QueueState
from batchfeed.transformers.inputs import InputBuilder

_ENDS_SOONER = "This data is not repeated to reach max_steps, so training ends sooner if the data does"
_IS_REPEATED = (
    "As with any dataset, max_steps overrides num_train_epochs, and the queue is repeated until it is reached. "
    "To stop after n epochs, give max_steps and train on queue.subscribe('epochs', epochs=n)"
)


class StandIn(dict[str, Any]):
    """Inputs that the model runs only because the other processes wait for its gradients."""

    def without_labels(self) -> dict[str, Any]:
        labels = self.keys() & {"labels", "shift_labels"}
        return {**self, **{name: torch.full_like(self[name], IGNORED_LABEL) for name in labels}}


@contextmanager
def without_gradient(model: torch.nn.Module) -> Iterator[None]:
    """It acts on the model's outputs, and so holds whatever a subclass's `compute_loss` makes of them."""

    def drop_gradient(output: torch.Tensor) -> None:
        if output.requires_grad:
            output.register_hook(lambda gradient: None if gradient is None else torch.zeros_like(gradient))

    def on_outputs(module: torch.nn.Module, arguments: Any, outputs: Any) -> None:
        recursively_apply(drop_gradient, list(outputs.values()) if isinstance(outputs, dict) else outputs)

    with model.register_forward_hook(on_outputs):
        yield


class Training(TrainerCallback):
    """The loader, and the callback that follows what Trainer does with its batches."""

    def __init__(self, trainer: Trainer, data: TrainingData, first_step: int) -> None:
        self._trainer, self._data = trainer, data
        self._first_step = self._saved_step = self._evaluated_step = first_step
        self._last: Step | None = None

    def __iter__(self) -> Iterator[dict[str, Any]]:
        build = InputBuilder(self._trainer, self._trainer.train_dataset)
        for step in self._data.epoch():
            self._last = step
            yield StandIn(build(step.batch)) if step.is_stand_in else build(step.batch)

    def max_steps(self, args: TrainingArguments) -> int:
        if args.max_steps > 0:
            return int(args.max_steps)
        is_default = args.num_train_epochs == TrainingArguments.num_train_epochs
        epochs = self._data.epochs if is_default and self._data.epochs else args.num_train_epochs
        if epochs > (self._data.epochs or epochs):
            raise InvalidArgument(
                f"num_train_epochs is {epochs:g}, but the data ends after {self._data.epochs}. Only a queue with "
                "keep=True can be read again, and a subscription only as often as its epochs say"
            )
        if (left := self._data.updates_left(args.gradient_accumulation_steps, epochs)) is None:
            raise InvalidArgument(
                "the learning rate's schedule needs max_steps, since the steps cannot be known: the queue is open, or "
                f"the records' lengths decide them. {_ENDS_SOONER if self._data.epochs else _IS_REPEATED}"
            )
        return max(1, self._first_step + left)

    def _note_position(self, state: TrainerState) -> None:
        state.epoch = self._data.epochs_trained
        for callback in self._trainer.callback_handler.callbacks:
            if isinstance(callback, QueueState):
                callback.position = self._data.state()

    def on_epoch_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self._note_position(state)

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        assert self._last is not None  # Trainer reads the batches of one update, and no more.
        self._data.trained(self._last)
        self._note_position(state)

    def on_epoch_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self._trainer.model.zero_grad()  # The batches of an update that a callback broke off will come again.
        if not control.should_training_stop:
            following = self._data.untrained(0)
            state.epoch = float(following.epoch if following else self._data.position.epoch + 1)
            if following is None:  # Do what Trainer does at max_steps.
                control.should_training_stop = True
                control.should_save |= args.save_strategy == "steps"
                control.should_evaluate |= args.eval_strategy == "steps" and state.global_step != self._evaluated_step
        # A kill while a checkpoint was written over would leave none at the committed step.
        control.should_save &= state.global_step != self._saved_step

    def on_evaluate(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self._evaluated_step = state.global_step

    def on_save(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self._trainer.accelerator.wait_for_everyone()
        self._saved_step = state.global_step
        self._data.commit(self._data.state())
