"""The manual's code, as printed but for smaller numbers, on the real frameworks."""

import importlib.util
import os
import re
from pathlib import Path

import pytest

import batchfeed as bf
from batchfeed.errors import InvalidArgument
from tests.support.frameworks import needs_frameworks, run, run_to_its_death

pytestmark = [needs_frameworks, pytest.mark.timeout(300)]

ROOT = Path(__file__).parents[2]
SMALLER = {"queue, 8": "queue, 2", "% 200 == 199": "% 4 == 3", "=2048": "=16", "steps=500": "steps=2"}


def follow(heading, page="docs/frameworks.md", **names):
    text = (ROOT / page).read_text(encoding="utf-8")
    section = re.search(rf"{heading}\n(.*?)(?=^##|\Z)", text, re.S | re.M)[1]
    code = "".join(re.findall(r"^```python\n(.*?)^```", section, re.S | re.M))
    for large, small in SMALLER.items():
        code = code.replace(large, small)
    exec(code, names)
    return names


def own_loop(heading, queue, death=None):
    import torch

    from batchfeed.torch import QueueDataset
    from tests.support.adapters import Counting, CountingGPT2, die, tiny_gpt2

    model = parallel = tiny_gpt2(CountingGPT2)
    optimizer, calls = Counting(model), {"forward": 0, "commit": 0}
    if heading == "Distributed checkpoints":
        alone = {"rank": 0, "world_size": 1, "store": torch.distributed.HashStore()}
        torch.distributed.init_process_group("gloo", **{} if "RANK" in os.environ else alone)
        parallel = torch.nn.parallel.DistributedDataParallel(model)

    def count(call):
        calls[call] += 1
        if (call, calls[call]) == death:
            die()

    def train_step(batch):
        parallel(**batch.for_causal_lm()).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    commit = QueueDataset.commit
    QueueDataset.commit = lambda data: count("commit") or commit(data)
    model.register_forward_pre_hook(lambda *_: count("forward"))
    follow(f"^### {heading}", queue=queue, model=model, optimizer=optimizer, train_step=train_step)
    return model.trained()


@pytest.mark.parametrize(
    ("heading", "most"), [("Accelerate", 2), ("StatefulDataLoader", 1), ("Distributed checkpoints", 2)]
)
def test_a_loop_that_is_killed_and_resized_trains_on_each_record_once(texts, tmp_path, heading, most):
    queue, everything = texts(61, kind="random_shuffle"), list(range(1, 62))
    for processes, death in (1, ("forward", 2)), (most, ("forward", 7)), (1, ("commit", 1)):
        run_to_its_death(own_loop, heading, queue, death, folder=tmp_path, processes=processes)
    assert 0 < queue.info().counters.acknowledged < 61
    assert run(own_loop, heading, queue, folder=tmp_path, processes=most) == [everything] * most
    assert queue.info().bytes == 0
    assert run(own_loop, heading, queue, folder=tmp_path) == [everything]  # From the last checkpoint alone.


@pytest.mark.parametrize("heading", ["Accelerate", "StatefulDataLoader", "Distributed checkpoints"])
def test_a_loop_with_no_checkpoint_may_not_miss_records(texts, tmp_path, heading):
    queue = texts(5)
    queue.dequeue_many(2)
    with pytest.raises(InvalidArgument, match="miss 2 records"):
        run(own_loop, heading, queue, folder=tmp_path)


def accelerates_alone(queue):
    del os.environ["ACCELERATE_USE_CPU"]
    own_loop("Accelerate", queue)


def test_launched_processes_may_not_each_run_the_accelerate_loop_alone(texts, tmp_path):
    with pytest.raises(InvalidArgument, match=r"sees one process where 2 were launched.*Accelerator\(cpu=True\)"):
        run(accelerates_alone, texts(5), folder=tmp_path, processes=2)


def place_under_accelerate(queue):
    from types import SimpleNamespace

    from accelerate import ParallelismConfig

    from batchfeed.torch import QueueDataset

    accelerator = SimpleNamespace(process_index=5, num_processes=6, parallelism_config=ParallelismConfig(tp_size=2))
    options = QueueDataset(queue, 2, consumer="job", distributed=accelerator).options
    return [options[name] for name in ("rank", "world_size", "replica", "replicas")]


def test_an_accelerators_processes_that_share_a_model_are_replicas(texts, tmp_path):
    assert run(place_under_accelerate, texts(1), folder=tmp_path) == [[2, 3, 1, 2]]


def resizes_a_stateful_loader(queue, batch_size, steps, resumes):
    from itertools import islice

    import torch.distributed as dist
    import torch.distributed.checkpoint as dcp
    from torchdata.stateful_dataloader import StatefulDataLoader

    from batchfeed.torch import QueueDataset

    if distributed := "RANK" in os.environ:
        dist.init_process_group("gloo")
    dataset = QueueDataset(queue, batch_size, consumer="run", ack="manual", distributed=distributed)
    loader = StatefulDataLoader(dataset, batch_size=None)
    if resumes:
        dcp.load({"data": loader}, checkpoint_id="saved")
    batches = iter(loader)
    trained = [x for batch in islice(batches, steps) for x in batch.ids[batch.valid].tolist()]
    dcp.save({"data": loader}, checkpoint_id="saved")
    next(batches, None)  # A step that is lost with the process.
    return trained


def test_a_stateful_loader_in_a_distributed_checkpoint_resumes_at_other_sizes(texts, tmp_path):
    queue, trained = texts(50), []
    for index, (processes, batch_size, steps) in enumerate([(1, 7, 0), (2, 3, 2), (1, 5, 2), (2, 4, None)]):
        for own in run(
            resizes_a_stateful_loader, queue, batch_size, steps, index > 0, folder=tmp_path, processes=processes
        ):
            trained += own
    assert sorted(trained) == list(range(50))


def with_trainer(heading, page, queue, held_out):
    from transformers import TrainingArguments

    from batchfeed.torch import QueueDataset
    from tests.support.adapters import QUIET_TRAINER, tiny_gpt2

    args = TrainingArguments("run", max_steps=99, **QUIET_TRAINER)
    trainer = follow(heading, page, model=tiny_gpt2(), args=args, queue=queue, held_out=held_out)["trainer"]
    return trainer.evaluate(None if trainer.eval_dataset else QueueDataset(held_out, 2))["eval_loss"]


@pytest.mark.parametrize(
    ("heading", "page"), [("^## Trainer", "docs/frameworks.md"), ("take a queue too.", "README.md")]
)
def test_the_lines_for_trainer(texts, tmp_path, heading, page):
    queue = texts(30)
    [loss] = run(with_trainer, heading, page, queue, texts(5, "held-out", keep=True), folder=tmp_path)
    assert loss > 0
    assert (queue.size(), queue.info().consumers[0].kept) == (0, 30)


def test_the_readmes_queue_goes_into_its_trainer(server, container, texts, tmp_path):
    [code] = re.findall(r"^components = .*?^queue.close\(\)", (ROOT / "README.md").read_text("utf-8"), re.S | re.M)
    names = {"bf": bf}
    exec(code.replace("Client()", f"Client({server.url!r})").replace('"train"', repr(container)), names)
    queue, held_out = names["queue"], texts(5, "held-out", keep=True)
    run(with_trainer, "take a queue too.", "README.md", queue, held_out, folder=tmp_path)
    assert queue.info().consumers[0].kept == 3
    queue.delete()


def with_lightning(queue, held_out, fatal_step=None):
    from tests.support.adapters import Module, die

    model = Module()
    model.on_train_batch_start = lambda *_: die() if model.global_step == fatal_step else None
    follow("^## Lightning", model=model, queue=queue, held_out=held_out)
    return model.model.trained(), len(model.losses)


def test_the_lines_for_lightning_resume_under_the_default_logger(texts, tmp_path):
    queues = texts(12), texts(5, "held-out", keep=True)
    run_to_its_death(with_lightning, *queues, 3, folder=tmp_path)
    for steps in 4, 0:
        assert run(with_lightning, *queues, folder=tmp_path) == [(list(range(1, 13)), steps)]


def with_jax(queue, large):
    names = follow("^## JAX", queue=queue)
    jax, first = names["jax"], large.peek(1)
    narrow = jax.device_put(first)
    jax.config.update("jax_enable_x64", True)
    lacking = [name for name in ("ids", "lengths", "valid", "step", "epoch", "skipped") if not hasattr(narrow, name)]
    return int(names["total"]), lacking, [each["x"].item() for each in (narrow, jax.device_put(first))]


@pytest.mark.skipif(not importlib.util.find_spec("jax"), reason="needs JAX: run `make torch`")
def test_the_lines_for_jax(texts, create, tmp_path):
    large = create([bf.Component("x", "int64")])
    large.enqueue_many({"x": [2**40 + 1]})
    [(total, lacking, values)] = run(with_jax, texts(30), large, folder=tmp_path)
    assert total == sum(2 + x % 5 for x in range(1, 31))
    assert (lacking, values) == (["step", "epoch", "skipped"], [1, 2**40 + 1])


def with_replicas(queue):
    import torch.distributed as dist

    dist.init_process_group("gloo")
    return [
        x for batch in follow("^## Tensor and pipeline parallelism", queue=queue)["data"] for x in batch.ids.tolist()
    ]


def test_the_lines_for_replicas(texts, tmp_path):
    assert run(with_replicas, texts(9), folder=tmp_path, processes=2) == [list(range(9))] * 2
