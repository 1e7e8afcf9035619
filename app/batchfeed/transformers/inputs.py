"""Turns a batch into a model's arguments, which is a data collator's job for other datasets."""

import inspect
from typing import Any, NoReturn

import torch
from transformers import DataCollatorWithPadding, PreTrainedModel, Trainer, default_data_collator
from transformers.trainer_pt_utils import find_batch_size

from batchfeed.errors import InvalidArgument
from batchfeed.records.batch import Batch
from batchfeed.torch.batch import TensorBatch
from batchfeed.torch.causal_lm import IGNORED_LABEL, causal_lm_inputs
from batchfeed.torch.dataset import QueueDataset


def _bare_model(trainer: Trainer) -> Any:
    model = trainer.accelerator.unwrap_model(trainer.model, keep_torch_compile=False)
    return model.get_base_model() if hasattr(model, "get_base_model") else model  # As PEFT's models have.


def has_causal_model(trainer: Trainer) -> bool:
    model = _bare_model(trainer)
    return isinstance(model, PreTrainedModel) and model.can_generate() and not model.config.is_encoder_decoder


class InputBuilder:
    def __init__(self, trainer: Trainer, dataset: QueueDataset) -> None:
        self._trainer, self._model, self._can_pack = trainer, _bare_model(trainer), False
        self._dataset, self._label_names = dataset, {*trainer.label_names, "labels"}
        self._parameters = {*inspect.signature(self._model.forward).parameters}
        self._keeps_unused = not trainer.args.remove_unused_columns
        collator = trainer.data_collator
        only_pads = collator is default_data_collator or type(collator) is DataCollatorWithPadding
        self._collator = None if only_pads else collator
        self._is_pretrained = isinstance(self._model, PreTrainedModel)
        self._is_causal = has_causal_model(trainer)

    def __call__(self, batch: Batch) -> dict[str, Any]:
        self._check_names(batch)
        if self._collator is not None:
            return self._collated(batch.without_fillers(), self._collator)
        if self._is_causal and "input_ids" in batch:
            return self._for_causal_lm(self._dataset.tensors(batch))
        if self._is_pretrained and batch.segment_ids:
            self._refuse_packing()
        return self._padded(self._dataset.tensors(batch.without_fillers()))

    def _check_names(self, batch: Batch) -> None:
        if (self._parameters - self._label_names - {"attention_mask"}) & {*batch}:
            return
        has_own_loss = type(self._trainer).compute_loss is not Trainer.compute_loss
        if self._keeps_unused and (self._collator is not None or has_own_loss or not self._is_pretrained):
            return  # The user's own code may read any name.
        main = f", such as {self._model.main_input_name!r}" if self._is_pretrained else ""
        raise InvalidArgument(
            f"the queue's components are {[*batch]}, and none is an input of {type(self._model).__name__}. Name the "
            f"component after a parameter of its forward{main}, or rename it in a data_collator, with "
            "remove_unused_columns=False"
        )

    def _is_used(self, name: str) -> bool:
        return self._keeps_unused or name in self._parameters or name in {"label", *self._label_names}

    def _collated(self, batch: Batch, collator: Any) -> dict[str, Any]:
        columns = {name: [row.tolist() for row in batch.rows(name)] for name in batch if self._is_used(name)}
        return dict(collator([dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]))

    def _for_causal_lm(self, batch: TensorBatch) -> dict[str, Any]:
        inputs = batch.for_causal_lm(flash_attention=self._has_flash_attention)
        del inputs["num_items_in_batch"]  # Trainer counts the labels of a whole update.
        if "attention_mask" not in inputs:
            self._check_packing()
        elif inputs["attention_mask"][:, 0].all():  # Some models count positions in their own way, as over images.
            del inputs["position_ids"]
        others = {name: value for name, value in batch.items() if self._is_used(name) and name != "attention_mask"}
        return others | inputs

    @property
    def _has_flash_attention(self) -> bool:
        return "flash" in str(self._model.config._attn_implementation)

    def _check_packing(self) -> None:
        """No model says whether it keeps packed records apart, so it is shown one record after two different ones."""
        if self._can_pack:
            return
        rows = torch.tensor([[1, 2, 3, 4], [5, 6, 3, 4], [1, 2, 3, 4]], device=self._trainer.args.device)
        segments = rows.new_tensor([1, 1, 2, 2]).expand_as(rows)
        inputs = causal_lm_inputs(rows, rows, segments, is_packed=True, flash_attention=self._has_flash_attention)
        del inputs["num_items_in_batch"]
        with torch.no_grad():  # Trainer puts the model in its training mode again at each step.
            logits = self._trainer.model_wrapped.eval()(**inputs)["logits"].float()
        in_first, in_second = (part.mean() for part in (logits[0] - logits[1]).abs().chunk(2))
        rounding = (logits[0] - logits[2]).abs().mean()  # Equal rows need not give equal bits.
        if in_second > 10 * rounding + 1e-3 * in_first:
            self._refuse_packing()
        self._can_pack = True

    def _refuse_packing(self) -> NoReturn:
        raise InvalidArgument(
            f"{type(self._model).__name__} would attend across the records of a packed row, so use group_by or "
            "max_tokens in place of pack_to. Packing needs the component 'input_ids', and a causal language model that "
            "finds the records' bounds in position_ids"
        )

    def _padded(self, batch: TensorBatch) -> dict[str, Any]:
        inputs = {}
        for name in filter(self._is_used, batch):
            value, parameter = batch[name], "labels" if name == "label" and name not in self._parameters else name
            if parameter in {"input_ids", *self._label_names} and not value.is_floating_point():
                value = value.long()
            if name in batch.lengths and parameter in self._label_names and value.dtype == torch.int64:
                value = _padded_with(IGNORED_LABEL, value, batch.mask(name))
            inputs[parameter] = value
        main = getattr(self._model, "main_input_name", "input_ids")
        if "attention_mask" in self._parameters and main in batch.lengths:
            mask = batch.mask(main)
            inputs["attention_mask"] = (mask & inputs.get("attention_mask", mask).bool()).long()
        return inputs

    def rows_of(self, batch: Batch, inputs: dict[str, Any]) -> int:
        """How many of the inputs' rows hold records. A packed batch may end in empty ones."""
        if self._collator is not None:
            return int(find_batch_size(inputs))
        return max((int(ids.any(axis=1).sum()) for ids in batch.segment_ids.values()), default=batch.count)

    def loss_weight(self, inputs: dict[str, Any], rows: int) -> int:
        """What the model's loss is a mean of: the labels, if each token has one, or else the rows."""
        if "shift_labels" in inputs:  # A collator's.
            return int((inputs["shift_labels"] != IGNORED_LABEL).sum())
        labels = inputs.get("labels")
        if not isinstance(labels, torch.Tensor) or labels.is_floating_point():
            return rows
        return int(((labels[..., 1:] if self._is_causal else labels) != IGNORED_LABEL).sum())


def _padded_with(filler: int, values: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    return values.masked_fill(~mask.reshape(*mask.shape, *[1] * (values.dim() - mask.dim())), filler)
