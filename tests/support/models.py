"""Models whose weight number x counts how often record x was trained on. Record 0 is a filler."""

import os
import signal

import torch

from tests.support.frameworks import RECORDS

QUIET_LIGHTNING = {"accelerator": "cpu", "enable_progress_bar": False, "enable_model_summary": False}
QUIET_TRAINER = {"use_cpu": True, "report_to": "none", "disable_tqdm": True, "logging_strategy": "no"}


def die(*_):
    os.kill(os.getpid(), signal.SIGKILL)


class Counts(torch.nn.Module):
    def __init__(self, die_after=None):
        super().__init__()
        self.counts = torch.nn.Parameter(torch.zeros(1 + RECORDS))
        self.batches_left, self.evaluated = die_after, []

    def forward(self, x, noise=None, labels=None):
        if not self.training:
            self.evaluated += x.flatten().tolist()
        elif self.batches_left == 0:
            die()
        elif self.batches_left:
            self.batches_left -= 1
        return {"loss": self.counts[x].sum()}

    def trained(self):
        return [x for x, count in enumerate(self.counts.tolist()) for _ in range(int(count)) if x]


class Counting(torch.optim.Optimizer):
    """Adds the gradient, without the factor by which a framework has scaled it."""

    def __init__(self, model):
        super().__init__([model.counts], {"lr": 1.0})

    def step(self, closure=None):
        if closure:
            closure()
        (counts,) = self.param_groups[0]["params"]
        counts.data += (counts.grad / counts.grad[counts.grad > 0].min()).round()


def lightning_model(lightning, die_after=None):
    class Model(Counts, lightning.LightningModule):
        def training_step(self, batch):
            return self(**batch)["loss"]

        def validation_step(self, batch):
            self(**batch)

        test_step = predict_step = validation_step

        def configure_optimizers(self):
            return Counting(self)

    return Model(die_after)
