"""One round of Trainer's evaluation or prediction on a queue."""

from collections.abc import Callable, Iterator
from itertools import chain, pairwise
from typing import Any

import torch
from accelerate.utils import gather_object, recursively_apply
from transformers import Trainer

from batchfeed.torch.dataset import QueueDataset
from batchfeed.torch.evaluation import evaluation_batches
from batchfeed.torch.place import Place
from batchfeed.transformers.inputs import InputBuilder


class Evaluation:
    """The loader. Every process runs every step, but only the rows of real records are gathered and counted."""

    def __init__(self, trainer: Trainer, dataset: QueueDataset, place: Place) -> None:
        self._accelerator, self._dataset, self._place = trainer.accelerator, dataset, place
        self._build = InputBuilder(trainer, dataset)
        self._rows = self._loss_weight = 0  # Of the present batch.
        self._totals = torch.zeros(3, dtype=torch.float64)  # The records, the weights and the weighted losses.
        self._is_last = False

    def __iter__(self) -> Iterator[dict[str, Any]]:
        inputs = None
        for batch, following in pairwise(chain(evaluation_batches(self._dataset, self._place), [None])):
            assert batch is not None
            if batch.count:
                inputs = self._build(batch)
            elif inputs is None:  # The other processes wait for this one, so it runs any real batch.
                inputs = self._build(next(evaluation_batches(self._dataset, self._place._replace(rank=0))))
            self._is_last, self._rows, self._loss_weight = following is None, 0, 0
            if batch.count and not self._place.replica:
                self._rows = self._build.rows_of(batch, inputs)
                self._loss_weight = self._build.loss_weight(inputs, self._rows)
                self._totals[0] += batch.count
            yield dict(inputs)

    def add_loss(self, loss: torch.Tensor) -> torch.Tensor:
        """Gives the loss once for each row, at least, as `gather` takes the rows from the front."""
        if self._loss_weight:
            self._totals[1:] += self._loss_weight * torch.tensor([1, loss.item()], dtype=torch.float64)
        return loss.repeat(max(1, self._rows))

    def gather(self, outputs: Any) -> Any:
        """The real rows of every process, in the order of the ranks."""
        accelerator = self._accelerator
        counts = accelerator.gather(torch.tensor([self._rows], device=accelerator.device)).tolist()

        def gather_rows(tensor: torch.Tensor) -> torch.Tensor:
            own = torch.atleast_1d(tensor)[: max(counts)]
            parts = accelerator.gather(accelerator.pad_across_processes(own, dim=0)).chunk(len(counts))
            return torch.cat([part[:count] for part, count in zip(parts, counts, strict=True)])

        return recursively_apply(gather_rows, outputs)

    def by_batch(self, compute_metrics: Callable[..., Any]) -> Callable[..., Any]:
        """With `batch_eval_metrics`, Trainer asks Accelerate's loader whether a batch is the last."""
        return lambda prediction, compute_result: compute_metrics(prediction, compute_result=self._is_last)

    def result(self) -> tuple[int, float | None]:
        """The number of records, and the mean loss, which depends on neither the batches nor the processes."""
        records, weight, loss = map(sum, zip(*gather_object([self._totals.tolist()]), strict=True))
        return int(records), loss / weight if weight else None
