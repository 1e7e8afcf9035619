"""The manual's recipes, as printed, on the real frameworks."""

import re
from pathlib import Path

import pytest

import batchfeed as bf
from tests.support.frameworks import RECORDS, Killed, needs_frameworks, run

pytestmark = [needs_frameworks, pytest.mark.timeout(300)]

PAGE = Path(__file__).parents[2] / "docs/training.md"


def follow(heading, max_steps=10_000, **names):
    code = re.search(rf"^### {heading}\n.*?^```python\n(.*?)^```", PAGE.read_text(encoding="utf-8"), re.S | re.M)[1]
    exec(code.replace("max_steps=10_000", f"max_steps={max_steps}"), names)
    return names


def train(framework, queue, processes, death):
    import lightning

    from batchfeed.torch import QueueDataset
    from tests.support import models

    if death == "between the save and the commit":
        commit = QueueDataset.commit
        QueueDataset.commit = lambda self, state=None: models.die() if Path("run-7").exists() else commit(self, state)
    die_after = death if isinstance(death, int) else None
    model, options = models.Counts(die_after), {}
    if framework == "Lightning":
        model = models.lightning_model(lightning, die_after)
        options = models.QUIET_LIGHTNING | {
            "devices": processes,
            "accumulate_grad_batches": 2,
            "precision": "bf16-true",
        }
    elif framework == "Trainer":
        options = models.QUIET_TRAINER | {"gradient_accumulation_steps": 2}
    else:
        options = {"gradient_accumulation_steps": 2}
    follow(framework, queue=queue, model=model, optimizer=models.Counting(model), your_options=options)
    return model.trained()


@pytest.mark.parametrize("framework", ["Lightning", "Trainer", "Accelerate"])
def test_a_job_that_is_killed_and_resized_trains_on_each_record_once(create, tmp_path, framework):
    queue = create([bf.Component("x", "int64"), bf.Component("noise", "float32")], kind="random_shuffle", capacity=9999)
    queue.enqueue_many({"x": range(1, RECORDS + 1), "noise": [0.1] * RECORDS})
    queue.close()

    def job(processes, death=None):
        return run(train, framework, queue, processes, death, folder=tmp_path, processes=processes)

    for processes, death in (2, 107), (1, 3), (1, "between the save and the commit"):
        with pytest.raises((Killed, RuntimeError)) as raised:
            job(processes, death)
        assert raised.type is Killed or "Connection" in str(raised.value)  # A rank may see the other's death first.
        assert 0 < queue.info().counters.acknowledged < RECORDS
    everything = list(range(1, RECORDS + 1))
    assert job(2) == [everything, everything]
    assert queue.info().bytes == 0
    assert job(1) == [everything]  # From the last checkpoint alone.


def train_until(framework, queue, limit):
    import lightning

    from tests.support import models

    model, options = models.Counts(), {"gradient_accumulation_steps": 4}
    if framework == "Lightning":
        model = models.lightning_model(lightning)
        options = models.QUIET_LIGHTNING | {"accumulate_grad_batches": 4} | limit
    elif framework == "Trainer":
        options |= models.QUIET_TRAINER
    names = {"queue": queue, "model": model, "optimizer": models.Counting(model), "your_options": options}
    follow(framework, limit.get("max_steps", 10_000), **names)
    return model.trained()


@pytest.mark.parametrize(
    ("framework", "runs"),
    [
        ("Lightning", [({"max_time": {"seconds": 0}}, 0), *[({"max_steps": 2}, 64)] * 2, ({"max_steps": 3}, 96)]),
        ("Trainer", [({"max_steps": 2}, 64), ({"max_steps": 3}, 96)]),
        ("Accelerate", []),
    ],
)
def test_a_job_stops_at_its_limit_and_goes_on_to_the_last_short_group(create, tmp_path, framework, runs):
    queue = create()
    queue.enqueue_many({"x": range(1, 141)})
    queue.close()
    for limit, count in [*runs, ({}, 140)]:
        assert run(train_until, framework, queue, limit, folder=tmp_path) == [list(range(1, count + 1))]
        assert queue.info().counters.acknowledged == count


def evaluate_twice(held_out):
    import lightning
    from torch.utils.data import DataLoader
    from transformers import Trainer, TrainingArguments

    from batchfeed.torch import QueueDataset
    from tests.support import models

    def loader():
        return follow("Evaluation in a framework", held_out=held_out, QueueDataset=QueueDataset, DataLoader=DataLoader)[
            "loader"
        ]

    class Evaluator(Trainer):
        def get_eval_dataloader(self, eval_dataset=None):
            return loader()

    first, second = models.lightning_model(lightning), models.Counts()
    fitter = lightning.Trainer(max_epochs=2, logger=False, **models.QUIET_LIGHTNING)
    fitter.fit(first, loader(), val_dataloaders=loader())
    evaluator = Evaluator(second, TrainingArguments(**models.QUIET_TRAINER))
    for _ in range(2):
        evaluator.evaluate()
    return first.evaluated, second.evaluated


def test_every_evaluation_sees_every_record(create, tmp_path):
    held_out, records = create(), list(range(1, 31))
    held_out.enqueue_many({"x": records})
    held_out.close()
    sanity_check = records[:16]
    assert run(evaluate_twice, held_out, folder=tmp_path) == [(sanity_check + 2 * records, 2 * records)]
