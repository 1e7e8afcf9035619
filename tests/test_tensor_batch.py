"""A batch on its way through the frameworks' own functions."""

import copy
import io
import pickle

import pytest

import batchfeed as bf
from tests.support.frameworks import needs_frameworks, run
from tests.support.rollouts import ROLLOUT, group

torch = pytest.importorskip("torch", reason="needs PyTorch: run `make torch`")
from torch.distributed.utils import _recursive_to  # noqa: E402
from torch.utils._pytree import tree_map, tree_map_only, tree_structure  # noqa: E402

from batchfeed.torch import QueueDataset, TensorBatch  # noqa: E402


@pytest.fixture
def queue(create):
    queue = create([bf.Component("tokens", "int32", [-1]), bf.Component("y", "float32"), bf.Component("name", "text")])
    queue.enqueue_many([[[1 + n] * (1 + n % 3), n / 3 if n else float("nan"), str(n)] for n in range(6)])
    queue.close()
    return queue


@pytest.fixture
def batches(queue):
    return list(QueueDataset(queue, 3))


def facts(batch):
    tensors = batch.ids, batch.valid, batch.lengths["tokens"], batch.mask("tokens")
    return type(batch), batch.step, batch.count, [tensor.tolist() for tensor in tensors]


def saved_and_loaded(batch):
    torch.save(batch, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


KEEPING = {
    "mapping": TensorBatch,
    "dict": lambda batch: TensorBatch(dict(batch)),
    "pairs": lambda batch: TensorBatch((name, batch[name]) for name in batch),
    "keywords": lambda batch: TensorBatch(**batch),
    "fewer and more": lambda batch: TensorBatch({name: batch[name] for name in batch if name != "y"}, extra=1),
    "cast": lambda batch: tree_map_only(torch.Tensor, torch.Tensor.double, batch),
    "copy": copy.copy,
    "deepcopy": copy.deepcopy,
    "pickle": lambda batch: pickle.loads(pickle.dumps(batch)),
    "torch.save": saved_and_loaded,
}


@pytest.mark.parametrize("way", KEEPING)
def test_a_rebuilt_batch_keeps_its_attributes(batches, way):
    for batch in batches:
        assert facts(KEEPING[way](KEEPING[way](batch))) == facts(batch)


@pytest.mark.parametrize("change", [lambda x: x[:2], lambda x: x.flip(0), lambda x: x * 2, lambda x: torch.cat([x, x])])
def test_a_changed_batch_has_no_attributes_rather_than_wrong_ones(batches, change):
    changed = tree_map_only(torch.Tensor, change, batches[1]).to(torch.float64).copy()
    assert torch.equal(changed["tokens"], change(batches[1]["tokens"]))
    for use in (lambda: changed.ids), (lambda: changed.step), (lambda: changed.valid), (lambda: changed.mask("tokens")):
        with pytest.raises(AttributeError, match="Take them from the original batch"):
            use()


def test_values_of_two_batches_have_the_attributes_of_neither(batches):
    assert tree_structure(batches[0]) == tree_structure(batches[1])
    first, second = map(dict, batches)
    assert not hasattr(TensorBatch(first | {"y": second["y"]}), "ids")


def test_equal_batches_are_not_mistaken_for_each_other(create):
    queue = create()
    queue.enqueue_many({"x": [7] * 4})
    queue.close()
    batches = list(QueueDataset(queue, 2))
    pairs = [list(batch.items()) for batch in batches]
    assert [TensorBatch(own).ids.tolist() for own in pairs] == [[0, 1], [2, 3]]
    assert not hasattr(TensorBatch((name, value.clone()) for name, value in pairs[0]), "ids")


@pytest.mark.parametrize("options", [{}, {"layout": "sparse"}, {"pack_to": 8}])
def test_ddp_moves_a_batch_with_its_attributes(queue, options):
    batch = next(iter(QueueDataset(queue, 2, **options)))
    (((same,),), ((moved,),)) = (_recursive_to((batch,), torch.device(device), False) for device in ("cpu", "meta"))
    assert facts(same) == facts(batch)
    assert {tensor.device.type for tensor in (moved["y"], moved.ids, moved.mask("tokens"))} == {"meta"}
    assert (moved.step, moved["name"]) == (batch.step, batch["name"])


def through_frameworks(batch):
    from accelerate.utils import convert_to_fp32, send_to_device
    from lightning.fabric.utilities import move_data_to_device
    from lightning.pytorch.plugins import HalfPrecision
    from transformers import Trainer, TrainingArguments

    trainer = Trainer(torch.nn.Linear(1, 1), TrainingArguments(use_cpu=True, report_to="none"))
    half = HalfPrecision("bf16-true").convert_input(batch)
    moved = [trainer._prepare_inputs(batch), send_to_device(batch, "cpu"), move_data_to_device(batch, "cpu")]
    return [(str(each["y"].dtype), facts(each)) for each in (half, convert_to_fp32(half), *moved)]


@needs_frameworks
def test_the_frameworks_keep_the_attributes(queue, tmp_path):
    (found,) = run(read_and_pass_on, queue, folder=tmp_path)
    expected, passed_on = found
    assert passed_on == [("torch.bfloat16", expected), *[("torch.float32", expected)] * 4]


def read_and_pass_on(queue):
    batch = next(iter(QueueDataset(queue, 3)))
    return facts(batch), through_frameworks(batch)


@pytest.mark.parametrize(
    ("args", "kwargs"),
    [
        ((torch.float16,), {}),
        (("cpu", torch.float16, True, True), {}),
        ((torch.zeros(1, dtype=torch.float16),), {"non_blocking": True}),
        ((), {"device": "cpu", "dtype": torch.float16, "memory_format": torch.channels_last}),
    ],
)
def test_a_float_dtype_leaves_integers_alone(batches, args, kwargs):
    cast = batches[1].to(*args, **kwargs)
    assert (cast["y"].dtype, cast["tokens"].dtype, cast.ids.dtype) == (torch.float16, torch.int32, torch.int64)
    assert (facts(cast), batches[1]["y"].dtype) == (facts(batches[1]), torch.float32)


def test_an_integer_dtype_leaves_floats_and_indices_alone(queue):
    cast = next(iter(QueueDataset(queue, 3, layout="sparse"))).to(torch.int16)
    dtypes = [tensor.dtype for tensor in (*cast["tokens"], cast["y"], cast.ids)]
    assert dtypes == [torch.int64, torch.int16, torch.int64, torch.float32, torch.int64]


def test_a_batch_can_be_given_to_a_compiled_function(batches):
    def total(batch):
        return sum(value.sum() for name, value in batch.items() if name == "tokens")

    compiled = torch.compile(total, backend="eager", fullgraph=True)
    assert [compiled(batch) for batch in batches] == [total(batch) for batch in batches]
    assert tree_map(lambda leaf: leaf, batches[0]).step == 0


@pytest.mark.parametrize("way", KEEPING)
def test_a_batch_of_groups_keeps_its_update_and_is_still_a_dict(create, way):
    queue = create(ROLLOUT, pacing=bf.Pacing(1, 0))
    with queue.reserve() as ticket:
        ticket.put(group(0, 1, 2))
    with QueueDataset(queue, groups=1) as dataset:
        batch = KEEPING[way](next(iter(dataset))).to("cpu")
        queue.publish(batch.update)
    assert (batch.groups.tolist(), (batch.update - batch.versions).tolist()) == ([0, 0], [0, 0])
    assert (batch.keys, batch.ends_update, batch.update_lengths["tokens"]) == ([ticket.key] * 2, True, 3)
    assert (type(batch.update + 1), type(pickle.loads(pickle.dumps(batch.update)))) == (int, int)
    batch.update(more=1)
    assert "more" in batch.keys()  # noqa: SIM118
    assert tree_map(lambda value: value, batch).keys == batch.keys
