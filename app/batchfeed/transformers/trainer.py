"""The methods of Trainer that a queue changes."""

import copy
from collections.abc import Iterator
from contextlib import AbstractContextManager, closing, contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from transformers import Trainer, TrainingArguments

from batchfeed.client.consuming.streams import BatchStream
from batchfeed.client.reading import BaseReadable
from batchfeed.errors import InvalidArgument
from batchfeed.torch.dataset import QueueDataset
from batchfeed.torch.evaluation import held_out_queue
from batchfeed.torch.place import Place, check_processes
from batchfeed.torch.training import TrainingData
from batchfeed.transformers import checkpoints
from batchfeed.transformers.evaluation import Evaluation
from batchfeed.transformers.inputs import has_causal_model
from batchfeed.transformers.training import StandIn, Training, without_gradient


class QueueTrainerMixin(Trainer):
    """Makes a subclass of Trainer take `QueueDataset`s: `class Mine(QueueTrainerMixin, Seq2SeqTrainer)`.

    It gives each process its rank, saves the data's position in each checkpoint, and commits it once every process
    has saved. Each evaluation reads its whole queue. Other datasets work as they do without it.
    """

    _training: Training | None = None
    _evaluation: Evaluation | None = None

    def __init__(self, *arguments: Any, **options: Any) -> None:
        given = [*arguments, *options.values()]
        for each in given:
            _refuse_bare_queue(each)
        args = next((each for each in given if isinstance(each, TrainingArguments)), None)
        # Trainer refuses a dataset with no length unless there is max_steps, which `train` may yet work out.
        with _replaced(args, **{"max_steps": 1} if args and args.max_steps <= 0 else {}):
            super().__init__(*arguments, **options)
        for dataset in self.eval_dataset.values() if isinstance(self.eval_dataset, dict) else [self.eval_dataset]:
            if isinstance(dataset, QueueDataset):
                held_out_queue(dataset)  # It is refused now, and not after hours of training.

    def _place(self) -> Place:
        replicas = self.get_tp_size() * self.get_cp_size() * self.get_sp_size()
        return Place.of(self.args.process_index, self.args.world_size, replicas)

    def _counting_predicted_labels(self) -> AbstractContextManager[None]:
        """Trainer tells a causal model by its class's name, and so divides GPT-2's loss by the first labels too."""
        return _replaced(self, **{"_loss_shifts_labels": True} if has_causal_model(self) else {})

    def train(self, resume_from_checkpoint: str | Path | bool | None = None, *arguments: Any, **options: Any) -> Any:
        """`resume_from_checkpoint=True` takes the latest checkpoint that is whole, and starts afresh without one."""
        if not isinstance(self.train_dataset, QueueDataset):
            return super().train(resume_from_checkpoint, *arguments, **options)
        if self.args.auto_find_batch_size:
            raise InvalidArgument("auto_find_batch_size cannot change a QueueDataset's batch size; lower that instead")
        check_processes("Trainer", self.args.world_size)
        data = TrainingData(self.train_dataset, self._place(), checkpoints.checkpoints_kept(self.args))
        with closing(data):
            checkpoint, first_step = checkpoints.start(data, self.args, resume_from_checkpoint)
            training = Training(self, data, first_step)
            self.add_callback(checkpoints.QueueState)
            self.add_callback(training)
            try:
                with _replaced(self, _training=training), _replaced(self.args, ignore_data_skip=True):
                    return super().train(checkpoint, *arguments, **options)
            finally:
                self.remove_callback(checkpoints.QueueState)
                self.remove_callback(training)

    def get_train_dataloader(self) -> Any:
        return self._training or super().get_train_dataloader()

    def get_total_train_batch_size(self, args: TrainingArguments) -> Any:
        if self._training and (rows := self.train_dataset.options["batch_size"]):
            return rows * args.gradient_accumulation_steps * self._place().world_size
        return super().get_total_train_batch_size(args)

    def set_initial_training_values(self, args: TrainingArguments, dataloader: Any) -> Any:
        if self._training:
            args = copy.copy(args)
            args.max_steps = self._training.max_steps(args)
        return super().set_initial_training_values(args, dataloader)

    def get_batch_samples(self, epoch_iterator: Iterator[Any], num_batches: int, device: torch.device) -> Any:
        if not self._training:
            return super().get_batch_samples(epoch_iterator, num_batches, device)
        # On data with no length, Trainer would take a step when resumed at max_steps, and ask on after an epoch's end.
        self.control.should_training_stop |= self.state.global_step >= self.state.max_steps
        samples = [] if self.control.should_training_stop else list(islice(epoch_iterator, num_batches))
        self.control.should_epoch_stop |= not samples
        counted = (each.without_labels() if isinstance(each, StandIn) else each for each in samples)
        with self._counting_predicted_labels():
            return samples, super().get_batch_samples(counted, num_batches, device)[1]

    def training_step(self, model: torch.nn.Module, inputs: Any, num_items_in_batch: Any = None) -> Any:
        if not isinstance(inputs, StandIn):
            return super().training_step(model, inputs, num_items_in_batch)
        with without_gradient(model):
            # Unless the processes count their labels together, this one has none to divide by.
            count = None if num_items_in_batch is None else num_items_in_batch.clamp(min=1)
            return torch.zeros_like(super().training_step(model, dict(inputs), count))

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        dataset = self.eval_dataset[eval_dataset] if isinstance(eval_dataset, str) else eval_dataset
        dataset = self.eval_dataset if dataset is None else dataset
        _refuse_bare_queue(dataset)
        if isinstance(dataset, QueueDataset):
            return Evaluation(self, dataset, self._place())
        return super().get_eval_dataloader(eval_dataset)

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        _refuse_bare_queue(test_dataset)
        if isinstance(test_dataset, QueueDataset):
            return Evaluation(self, test_dataset, self._place())
        return super().get_test_dataloader(test_dataset)

    def evaluation_loop(
        self,
        dataloader: Any,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> Any:
        arguments = dataloader, description, prediction_loss_only, ignore_keys, metric_key_prefix
        if not isinstance(dataloader, Evaluation):
            return super().evaluation_loop(*arguments)
        metrics = self.compute_metrics
        metrics = dataloader.by_batch(metrics) if metrics and self.args.batch_eval_metrics else metrics
        with (
            _replaced(self, _evaluation=dataloader, gather_function=dataloader.gather, compute_metrics=metrics),
            _replaced(self.args, average_tokens_across_devices=False),  # Each loss must be its own batch's mean.
            self._counting_predicted_labels(),
        ):
            output = super().evaluation_loop(*arguments)
        records, loss = dataloader.result()
        if loss is not None:
            output.metrics[f"{metric_key_prefix}_loss"] = loss
        return output._replace(num_samples=records)

    def prediction_step(self, *arguments: Any, **options: Any) -> Any:
        loss, logits, labels = super().prediction_step(*arguments, **options)
        return self._evaluation.add_loss(loss) if self._evaluation and loss is not None else loss, logits, labels


class QueueTrainer(QueueTrainerMixin):
    """Trainer, for `train_dataset=QueueDataset(queue, 8, consumer="run-7")`. It trains on each record once."""


def _refuse_bare_queue(given: Any) -> None:
    for each in given.values() if isinstance(given, dict) else [given]:
        if isinstance(each, BaseReadable | BatchStream):
            raise InvalidArgument(
                f"Trainer needs a dataset, not a {type(each).__name__}: give it "
                "batchfeed.torch.QueueDataset(queue, 8), with consumer='run-7' to train on it"
            )


@contextmanager
def _replaced(target: Any, **attributes: Any) -> Iterator[None]:
    before = {name: getattr(target, name) for name in attributes}
    try:
        for name, value in attributes.items():
            setattr(target, name, value)
        yield
    finally:
        for name, value in before.items():
            setattr(target, name, value)
