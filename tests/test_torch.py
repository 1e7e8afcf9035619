import pickle
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest

import batchfeed as bf
from batchfeed.errors import InvalidArgument
from tests.support.staging import TOKENS, until

torch = pytest.importorskip("torch", reason="needs PyTorch: run `make torch`")
from torch.utils.data import DataLoader  # noqa: E402

from batchfeed.torch import QueueDataset, TensorBatch  # noqa: E402


@pytest.fixture
def queue(create):
    queue = create(TOKENS)
    queue.enqueue_many([[[label + 1] * (1 + label % 3), label] for label in range(10)])
    queue.close()
    return queue


@pytest.mark.parametrize("dtype", ["bool", "uint8", "uint16", "uint64", "int64", "float16", "bfloat16", "float64"])
def test_tensors_go_in_and_come_out_without_a_copy(create, dtype):
    queue = create([bf.Component("x", dtype, [-1]), bf.Component("s", "text"), bf.Component("y", dtype)])
    ones = torch.ones(3, 2).to(getattr(torch, dtype))
    queue.enqueue({"x": ones[:, 0], "s": "é", "y": ones[0, 0]})
    queue.enqueue_many({"x": ones, "s": ["a"] * 3, "y": list(ones[:, 0])})
    arrays = queue.dequeue_many(4)
    batch = TensorBatch(arrays)
    assert (batch["x"].dtype, batch["x"].data_ptr()) == (ones.dtype, arrays["x"].ctypes.data)
    assert batch["x"].tolist() == batch.mask("x").tolist() == [[1, 1, 1], [1, 1, 0], [1, 1, 0], [1, 1, 0]]
    assert (batch["s"], batch["y"].tolist()) == (["é", "a", "a", "a"], [1] * 4)


def test_tensors_follow_the_rules_for_values(create):
    queue = create([bf.Component("x", "bfloat16", [-1]), bf.Component("n", "uint8")])
    queue.enqueue([torch.tensor([1.5], requires_grad=True) * 2, torch.tensor(255)])
    with pytest.raises(InvalidArgument, match="300 does not fit uint8"):
        queue.enqueue([torch.ones(1), torch.tensor(300)])
    with pytest.raises(InvalidArgument, match="cannot be read as an array"):
        queue.enqueue([torch.ones(1).to_sparse(), 0])
    assert np.array_equal(queue.dequeue()["x"], np.array([3], ml_dtypes.bfloat16))


def test_a_dataloader_keeps_the_attributes_and_acknowledges_only_what_was_trained_on(queue):
    with QueueDataset(queue, 1, pack_to=8) as dataset:
        batches = iter(DataLoader(dataset, batch_size=None))
        first = next(batches)
        assert (first.step, first.segment_ids["tokens"].shape, first.cumulative_lengths["tokens"][-1]) == (0, (1, 8), 8)
        assert queue.info().counters.acknowledged == 0
        second = next(batches)
        until(lambda: queue.info().counters.acknowledged == first.count)
        ids = torch.cat([first.ids, second.ids, *(batch.ids for batch in batches)])
    assert sorted(ids.tolist()) == list(range(10))


@pytest.mark.parametrize("start", ["fork", "spawn"])
@pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")
def test_workers_are_refused_and_take_nothing(queue, start):
    loader = DataLoader(QueueDataset(queue, 2), batch_size=None, num_workers=1, multiprocessing_context=start)
    with pytest.raises(InvalidArgument, match="num_workers=0"):
        list(loader)
    assert queue.size() == 10


def test_a_dataloader_that_would_stack_batches_is_refused(queue):
    with QueueDataset(queue, 2) as dataset, pytest.raises(InvalidArgument, match="batch_size=None"):
        list(DataLoader(dataset))
    assert queue.size() == 10


def test_a_dataset_checkpoints(queue):
    with QueueDataset(queue, 4, consumer="c", ack="manual") as dataset:
        first = next(iter(dataset))
        state = dataset.state_dict()
    with pickle.loads(pickle.dumps(dataset)) as again:
        again.load_state_dict(state)
        assert torch.cat([first["label"], *(batch["label"] for batch in again)]).tolist() == list(range(10))
        again.commit()
    assert queue.info().held == 0


def test_a_batch_moves_whole(queue):
    batch = next(iter(QueueDataset(queue, 4, layout="sparse")))
    moved = batch.to("meta")
    tensors = [*moved["tokens"], moved["label"], moved.ids, moved.valid, moved.lengths["tokens"], moved.mask("tokens")]
    assert {tensor.device.type for tensor in tensors} == {"meta"}
    assert batch["label"].tolist() == [0, 1, 2, 3]


def test_memory_is_pinned_where_there_is_an_accelerator(queue):
    batch = next(iter(QueueDataset(queue, 4, pin_memory=True)))
    assert batch["tokens"].is_pinned() == batch.lengths["tokens"].is_pinned() == torch.accelerator.is_available()


def test_distributed_needs_a_process_group(queue):
    with pytest.raises(InvalidArgument, match="init_process_group"):
        QueueDataset(queue, 4, consumer="c", distributed=True)


def test_without_pytorch_the_error_says_what_to_install():
    code = "import sys; sys.modules['torch'] = None; import batchfeed.torch"
    assert (
        ".[torch]" in subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=False).stderr
    )


def test_a_dataset_takes_replicas_and_the_options_for_fixed_shapes(create):
    queue = create([bf.Component("input_ids", "int64", [-1])])
    queue.enqueue_many({"input_ids": [[1, 2, 3, 4, 5], [6]]})
    queue.close()
    options = {"pack_to": 3, "too_long": "split", "max_records": 4, "consumer": "c", "replicas": 2}
    for replica in range(2):
        [batch] = QueueDataset(queue, 2, replica=replica, **options)
        assert (batch["input_ids"].tolist(), batch.ids.tolist()) == ([[1, 2, 3], [4, 5, 6]], [0, 0, 1, -1])
        assert batch.for_causal_lm()["labels"].flatten().tolist() == [-100, 2, 3, -100, 5, -100]
    with pytest.raises(InvalidArgument, match="data-parallel process group"):
        QueueDataset(queue, 2, distributed=True, **options)


@pytest.mark.parametrize(("spec", "options"), [({"pacing": bf.Pacing(1, 0)}, {}), ({}, {"batch_size": 2})])
def test_a_framework_is_refused_updates_that_it_cannot_follow(create, spec, options):
    from batchfeed.torch.training import Place, TrainingData

    with pytest.raises(InvalidArgument, match="write that loop yourself"):
        TrainingData(QueueDataset(create(**spec), groups=1, consumer="job", **options), Place(0, 1), 1)
