"""Jobs on the adapters, as a user writes them. Their language model also counts each token that it is trained on."""

import math
import os
from pathlib import Path

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins.io import TorchCheckpointIO
from torchmetrics import MeanMetric
from transformers import GPT2LMHeadModel, TrainerCallback, TrainerState, TrainingArguments
from transformers.conversion_mapping import get_checkpoint_conversion_mapping

from batchfeed.lightning import QueueDataModule
from batchfeed.torch import QueueDataset
from batchfeed.transformers import QueueTrainer
from tests.support.language_models import VOCABULARY, tiny_gpt2
from tests.support.models import QUIET_LIGHTNING, QUIET_TRAINER, Counting, Counts, die

SAVE_EVERY = 2
get_checkpoint_conversion_mapping("gpt2")  # Or else every forked job would build this table as it saves.


class CountingGPT2(GPT2LMHeadModel):
    trained = Counts.trained

    def __init__(self, config):
        super().__init__(config)
        self.counts = torch.nn.Parameter(torch.zeros(VOCABULARY))

    def forward(self, input_ids, labels=None, attention_mask=None, **options):
        output = super().forward(input_ids, labels=labels, attention_mask=attention_mask, **options)
        counted = self.counts[labels[labels != -100]].sum()
        output.loss = output.loss + counted - counted.detach()
        return output


class Death:
    """Kills the first process when it reaches a point for the second time since its first save began."""

    def __init__(self, point):
        self.point, self.passes, self.is_armed = point, 0, False

    def reach(self, point, before=lambda: None):
        self.is_armed |= point == "during the save"
        self.passes += self.is_armed and point == self.point
        if self.passes == 2 and os.environ.get("RANK", "0") == "0":
            before()
            die()


def trainer_of(queue, options, arguments, kind=QueueTrainer, model=None, **more):
    model = model or tiny_gpt2(CountingGPT2)
    defaults = {"gradient_accumulation_steps": 2, "save_steps": SAVE_EVERY}
    return kind(
        model,
        TrainingArguments("run", **QUIET_TRAINER | defaults | arguments),
        train_dataset=queue and QueueDataset(queue, **{"consumer": "job"} | options),
        optimizers=(Counting(model) if hasattr(model, "counts") else None, None),
        **more,
    )


def with_trainer(queue, options, arguments, death=None, resume=True):
    death, save = Death(death), TrainerState.save_to_json

    def save_state(state, path):
        death.reach("during the save", before=lambda: Path(path).write_text('{"global_st'))
        save(state, path)

    class Points(TrainerCallback):
        on_substep_end = staticmethod(lambda *_, **__: death.reach("mid-accumulation"))
        on_optimizer_step = staticmethod(lambda *_, **__: death.reach("mid-step"))
        on_save = staticmethod(lambda *_, **__: death.reach("between the save and the commit"))

        def on_step_begin(self, args, state, control, **_):
            if state.global_step % SAVE_EVERY == 0:
                death.reach("after the commit")

    TrainerState.save_to_json = save_state
    trainer = trainer_of(queue, options, arguments, callbacks=[Points()])
    assert math.isfinite(trainer.train(resume_from_checkpoint=resume).training_loss)
    return {"trained": trainer.model.trained(), "steps": trainer.state.global_step, "planned": trainer.state.max_steps}


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model, self.losses, self.evaluated = tiny_gpt2(CountingGPT2), [], []
        self.mean_id = MeanMetric()

    def training_step(self, batch):
        loss = self.model(**batch.for_causal_lm()).loss
        self.losses.append(loss.item())
        return loss

    def on_validation_start(self):
        self.evaluated.append([])

    def validation_step(self, batch):
        self.evaluated[-1] += batch.ids.tolist()
        self.mean_id.update(batch.ids)
        self.log("id", self.mean_id)

    def predict_step(self, batch):
        return batch.ids

    def configure_optimizers(self):
        self.planned = self.trainer.estimated_stepping_batches
        return Counting(self.model)


def lightning_trainer(saver=(), callbacks=(), **arguments):
    saver = ModelCheckpoint("run", **{"filename": "{step}", "every_n_train_steps": SAVE_EVERY} | dict(saver))
    defaults = {"accumulate_grad_batches": 2, "logger": False, "devices": int(os.environ.get("WORLD_SIZE", 1))}
    return lightning.Trainer(callbacks=[saver, *callbacks], **QUIET_LIGHTNING | defaults | arguments)


def with_lightning(queue, options, arguments, death=None, resume=True):
    death = Death(death)

    class Writer(TorchCheckpointIO):
        def save_checkpoint(self, *arguments, **options):
            death.reach("during the save")
            super().save_checkpoint(*arguments, **options)
            death.reach("between the save and the commit")

    class Points(lightning.Callback):
        on_before_optimizer_step = staticmethod(lambda *_: death.reach("mid-step"))

        def on_train_batch_start(self, trainer, module, batch, index):
            if index % 2:
                death.reach("mid-accumulation")
            elif trainer.global_step % SAVE_EVERY == 0:
                death.reach("after the commit")

    if resume is True:
        resume = max(Path("run").glob("*.ckpt"), key=os.path.getmtime, default=None)
    module, trainer = Module(), lightning_trainer(**{"callbacks": [Points()], "plugins": [Writer()]} | arguments)
    trainer.fit(module, datamodule=QueueDataModule(queue, **{"consumer": "job"} | options), ckpt_path=resume)
    assert all(map(math.isfinite, module.losses))
    return {"trained": module.model.trained(), "steps": trainer.global_step, "planned": module.planned}
