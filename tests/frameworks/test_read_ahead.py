"""Every way to put a queue under a framework is right, or is refused with nothing lost."""

import importlib
import os
from concurrent.futures import ThreadPoolExecutor
from itertools import chain, islice
from multiprocessing.pool import ThreadPool

import pytest

from batchfeed.errors import InvalidArgument
from tests.support.frameworks import needs_frameworks, run

pytestmark = [needs_frameworks, pytest.mark.timeout(300)]

ALL = list(range(1, 41))
MANUAL = {"consumer": "run", "ack": "manual"}


@pytest.fixture
def queue(create):
    queue = create()
    queue.enqueue_many({"x": ALL})
    queue.close()
    return queue


@pytest.fixture
def result(queue, tmp_path):
    return lambda job, *arguments, processes=1: run(job, queue, *arguments, folder=tmp_path, processes=processes)[0]


@pytest.fixture
def refused(queue, result):
    def refused(reason, job, *arguments, processes=1):
        with pytest.raises(InvalidArgument, match=reason):
            result(job, *arguments, processes=processes)
        info = queue.info()
        assert (info.counters.acknowledged, info.size + info.held) == (0, len(ALL))

    return refused


def dataset_of(make_iterator, length=None):
    from torch.utils.data import IterableDataset

    methods = {"__iter__": lambda _: iter(make_iterator())} | ({"__len__": lambda _: length} if length else {})
    return type("Wrapper", (IterableDataset,), methods)()


def loader_of(dataset, **options):
    from torch.utils.data import DataLoader

    return DataLoader(dataset, batch_size=None, **options)


def source(queue, kind, **options):
    from torchdata.stateful_dataloader import StatefulDataLoader

    from batchfeed.torch import QueueDataset, TensorBatch

    dataset, stream = QueueDataset(queue, 4, **options), queue.batches(4, **options)

    def looked_at_first():
        batches = iter(dataset)
        first = [next(batches)]
        return dataset_of(lambda: chain(first, batches))

    return {
        "dataset": lambda: dataset,
        "loader": lambda: loader_of(dataset),
        "stateful loader": lambda: StatefulDataLoader(dataset, batch_size=None),
        "stream": lambda: stream,
        "generator": lambda: (TensorBatch(batch) for batch in stream),
        "own dataset": lambda: dataset_of(lambda: map(TensorBatch, stream)),
        "own stream": lambda: dataset_of(lambda: map(TensorBatch, queue.batches(4, **options))),
        "calls of next": lambda: dataset_of(lambda: map(TensorBatch, iter(lambda: next(stream, None), None))),
        "looked at first": looked_at_first,
        "with a length": lambda: dataset_of(lambda: dataset, length=10),
    }[kind]()


DATASETS = ["dataset", "own dataset", "own stream", "calls of next", "looked at first"]


def xs(batches):
    return [x for batch in batches for x in batch["x"].flatten().tolist()]


def lightning_parts(package="lightning", **options):
    from tests.support import models

    lightning = importlib.import_module(package)
    trainer = lightning.Trainer(**{"max_epochs": 1, "logger": False} | models.QUIET_LIGHTNING | options)
    return models.lightning_model(lightning), trainer


def fit(data, validation=None, resume=None, **options):
    model, trainer = lightning_parts(**options)
    trainer.fit(model, data, validation, ckpt_path=resume)
    return model, trainer


def other_data():
    import torch

    return loader_of([{"x": torch.tensor([100])}] * 3)


def lightning_fit(queue, kind, stream_options, options):
    return fit(source(queue, kind, **stream_options), **options)[0].trained()


@pytest.mark.parametrize("package", ["lightning", "pytorch_lightning"])
@pytest.mark.parametrize("kind", [*DATASETS, "loader", "stream", "generator"])
def test_lightning_needs_manual_acknowledgement(refused, kind, package):
    refused("Lightning reads .*QueueDataModule", lightning_fit, kind, {}, {"package": package})


@pytest.mark.parametrize("kind", ["dataset", "stream", "stateful loader"])
def test_lightning_may_not_save_the_state_itself(refused, kind):
    refused("would save this loader's state", lightning_fit, kind, MANUAL, {})


def lightning_saves_a_wrappers_state(queue):
    dataset = source(queue, "dataset", **MANUAL)
    wrapper = dataset_of(lambda: dataset)
    wrapper.state_dict, wrapper.load_state_dict = lambda: dataset.state_dict(), dataset.load_state_dict
    fit(wrapper, max_steps=3)


def test_lightning_may_not_save_the_state_through_a_wrapper(refused):
    refused(r"has read ahead.*step=batch\.step", lightning_saves_a_wrappers_state)


def test_lightning_is_told_to_use_tensors(result):
    with pytest.raises(TypeError, match="QueueDataset"):
        result(lightning_fit, "stream", MANUAL, {"enable_checkpointing": False})


@pytest.mark.parametrize(
    ("kind", "stream_options", "options"),
    [
        ("loader", MANUAL, {}),
        ("calls of next", MANUAL, {}),
        ("dataset", MANUAL, {"enable_checkpointing": False}),
        ("with a length", {"consumer": "run"}, {}),
        ("loader", {"consumer": "run"}, {"limit_train_batches": 5, "max_epochs": 2}),
    ],
)
def test_lightning_is_allowed_where_it_is_exact(result, kind, stream_options, options):
    assert result(lightning_fit, kind, stream_options, options) == ALL


def test_lightning_epochs_may_not_return_their_last_batch(refused):
    refused("would come again", lightning_fit, "loader", {}, {"limit_train_batches": 5, "max_epochs": 2})


def lightning_slices(queue):
    dataset = source(queue, "dataset", **MANUAL)
    return fit(dataset_of(lambda: islice(dataset, 4)), max_epochs=3)[0].trained()


def test_epochs_may_be_slices_of_a_stream(result):
    assert result(lightning_slices) == ALL


def lightning_resumes_without_the_state(queue):
    fit(source(queue, "loader", **MANUAL), max_steps=3)[1].save_checkpoint("saved.ckpt")
    fit(source(queue, "loader", **MANUAL), resume="saved.ckpt", max_epochs=2)


def test_lightning_may_not_resume_without_the_state(refused):
    refused("has loaded no state", lightning_resumes_without_the_state)


def lightning_validates(queue, kind, stream_options, options):
    return fit(other_data(), validation=source(queue, kind, **stream_options), **options)[0].evaluated


@pytest.mark.parametrize("sanity_steps", [0, 2])
@pytest.mark.parametrize(("stream_options", "reason"), [({}, "would use up"), (MANUAL, "evaluates again")])
def test_validation_may_not_miss_records(refused, stream_options, reason, sanity_steps):
    options = {"num_sanity_val_steps": sanity_steps, "max_epochs": 2}
    refused(f"{reason}.*Evaluate on a queue with keep", lightning_validates, "loader", stream_options, options)


def test_validation_may_read_a_new_stream_each_time(result):
    assert result(lightning_validates, "own stream", MANUAL, {"max_epochs": 2}) == ALL[:8] + ALL + ALL


def reads_in_callbacks(queue):
    import lightning
    from transformers import TrainerCallback

    stream, seen = queue.batches(2, consumer="run"), []

    def read(*_, **__):
        seen.extend(xs(islice(stream, 1)))

    hooks = {"on_train_batch_start": read, "on_validation_batch_end": read}
    fit(other_data(), validation=other_data(), callbacks=type("Reader", (lightning.Callback,), hooks)())
    reader = type("Reader", (TrainerCallback,), {"on_step_end": read, "on_prediction_step": read})
    trainer = trainer_of(other_data().dataset, max_steps=3)
    trainer.add_callback(reader)
    trainer.train()
    trainer.evaluate(other_data().dataset)
    return seen


def test_callbacks_may_read_a_stream(result):
    assert result(reads_in_callbacks) == ALL[: 2 * (2 + 3 + 3 + 3 + 3)]


def fabric_loop(queue):
    from lightning import Fabric

    return xs(Fabric(accelerator="cpu").setup_dataloaders(source(queue, "loader")))


def test_fabric_does_not_read_ahead(result, queue):
    assert (result(fabric_loop), queue.info().counters.acknowledged) == (ALL, len(ALL))


def prepare(dataset, batch_size=None, **options):
    from accelerate import Accelerator, DataLoaderConfiguration
    from torch.utils.data import DataLoader

    loader = DataLoader(dataset, batch_size=batch_size, collate_fn=(lambda batches: batches[0]) if batch_size else None)
    return Accelerator(dataloader_config=DataLoaderConfiguration(**options)).prepare(loader)


def prepared_loop(queue, kind, stream_options, dispatch, batch_size=None):
    return xs(prepare(source(queue, kind, **stream_options), batch_size, dispatch_batches=dispatch))


@pytest.mark.parametrize("dispatch", [False, True])
@pytest.mark.parametrize("kind", DATASETS)
def test_a_prepared_loader_needs_manual_acknowledgement(refused, kind, dispatch):
    refused("Accelerate reads ahead.*out of prepare", prepared_loop, kind, {}, dispatch)


@pytest.mark.parametrize("dispatch", [False, True])
@pytest.mark.parametrize(("kind", "batch_size"), [("dataset", None), ("own dataset", 1)])
def test_a_prepared_loader_is_refused_on_two_processes(queue, tmp_path, kind, batch_size, dispatch):
    # A process that waits for the first one's batches may see it end before its refusal is seen.
    with pytest.raises((InvalidArgument, RuntimeError), match=r"out of prepare|Connection"):
        run(prepared_loop, queue, kind, MANUAL, dispatch, batch_size, folder=tmp_path, processes=2)
    assert queue.size() == len(ALL)


def test_unpadded_batches_may_not_be_dispatched(refused):
    refused("would cut every component", prepared_loop, "dataset", MANUAL | {"layout": "ragged"}, True)


def prepared_loop_stops(queue, dispatch, then):
    from accelerate import skip_first_batches

    dataset = source(queue, "dataset", **MANUAL)
    loader = prepare(dataset, dispatch_batches=dispatch, use_stateful_dataloader=then == "the loader's state")
    trained = list(islice(loader, 3))
    again = source(queue, "dataset", **MANUAL)
    match then:
        case "the step's state":
            state = dataset.state_dict(step=trained[-1].step)
            dataset.commit(state)
            again.load_state_dict(state)
            return xs(trained) + xs(prepare(again, dispatch_batches=dispatch))
        case "the loader's state":
            resumed = prepare(again, dispatch_batches=dispatch, use_stateful_dataloader=True)
            resumed.load_state_dict(loader.state_dict())
            return xs(trained) + xs(resumed)
        case "skip":
            return xs(skip_first_batches(loader_of(again), 3))
        case "loop":
            return xs(loader)
    return getattr(dataset, then)()


@pytest.mark.parametrize("dispatch", [False, True])
@pytest.mark.parametrize("then", ["the step's state", "the loader's state"])
def test_a_prepared_loader_resumes_from_what_was_trained_on(result, dispatch, then):
    assert result(prepared_loop_stops, dispatch, then) == ALL


@pytest.mark.parametrize(
    ("then", "reason"),
    [
        ("state_dict", r"step=batch\.step"),
        ("commit", r"step=batch\.step"),
        ("loop", "a new loop would skip"),
        ("skip", "would throw away 3 batches"),
    ],
)
def test_what_was_read_ahead_is_not_skipped(refused, then, reason):
    refused(reason, prepared_loop_stops, False, then)


def trainer_of(data, own_loader=False, **options):
    from transformers import Trainer, TrainingArguments

    from tests.support import models

    class WithOwnLoader(Trainer):
        def get_train_dataloader(self, *_):
            return loader_of(data)

        get_eval_dataloader = get_train_dataloader

    model = models.Counts()
    sizes = {"max_steps": 99, "per_device_train_batch_size": 1, "per_device_eval_batch_size": 1}
    return (WithOwnLoader if own_loader else Trainer)(
        model,
        TrainingArguments("run", **models.QUIET_TRAINER | sizes | options),
        data_collator=lambda batches: batches[0],
        train_dataset=data,
        optimizers=(models.Counting(model), None),
    )


def trainer_trains(queue, kind, stream_options, options):
    trainer = trainer_of(source(queue, kind, **stream_options), **options)
    trainer.train()
    return trainer.model.trained()


@pytest.mark.parametrize(
    ("kind", "options"),
    [*((kind, {}) for kind in DATASETS), ("dataset", {"own_loader": True, "gradient_accumulation_steps": 2})],
)
def test_trainer_needs_manual_acknowledgement(refused, kind, options):
    refused("Trainer reads ahead.*QueueTrainer", trainer_trains, kind, {}, options)


@pytest.mark.parametrize(("stream_options", "options"), [({}, {"own_loader": True}), (MANUAL, {"max_steps": 10})])
def test_trainer_is_allowed_where_it_is_exact(result, stream_options, options):
    assert result(trainer_trains, "dataset", stream_options, options) == ALL


@pytest.mark.parametrize("dispatch", [False, True])
def test_trainers_own_loader_is_refused_on_two_processes(refused, dispatch):
    options = {"accelerator_config": {"dispatch_batches": dispatch}}
    refused("Trainer would .*QueueTrainer", trainer_trains, "dataset", MANUAL, options, processes=2)


def trainer_resumes(queue, options):
    trainer_of(source(queue, "dataset", **MANUAL), max_steps=3, save_steps=3, **options).train()
    trainer_of(source(queue, "own dataset", **MANUAL), **options).train(resume_from_checkpoint=True)


@pytest.mark.parametrize("own_loader", [False, True])
@pytest.mark.parametrize(("ignore_skip", "reason"), [(False, "would throw away 3"), (True, "has loaded no state")])
def test_trainer_may_neither_skip_nor_repeat_on_resuming(refused, own_loader, ignore_skip, reason):
    refused(reason, trainer_resumes, {"own_loader": own_loader, "ignore_data_skip": ignore_skip})


def trainer_evaluates(queue, stream_options, own_loader):
    dataset = source(queue, "dataset", **stream_options)
    trainer = trainer_of(dataset, own_loader)
    for _ in range(2):
        trainer.evaluate(dataset)


@pytest.mark.parametrize("own_loader", [False, True])
def test_trainers_evaluation_may_not_miss_records(refused, own_loader):
    refused("evaluates again.*Evaluate on a queue with keep", trainer_evaluates, MANUAL, own_loader)


def trainer_validates(queue):
    trainer = trainer_of(other_data().dataset, max_steps=1)
    trainer.args.eval_strategy, trainer.eval_dataset = "epoch", source(queue, "dataset")
    trainer.train()


def test_trainers_validation_needs_manual_acknowledgement(refused):
    refused("would use up.*Evaluate on a queue with keep", trainer_validates)


def evaluates_once(queue, framework, method, options):
    data = source(queue, "loader")
    if framework == "Trainer":
        trainer = trainer_of(data.dataset)
        getattr(trainer, method)(data.dataset)
        return trainer.model.evaluated
    model, trainer = lightning_parts(**options)
    getattr(trainer, method)(model, data)
    return model.evaluated


@pytest.mark.parametrize(
    ("framework", "method", "options"),
    [
        *(("Lightning", method, {}) for method in ["test", "validate", "predict"]),
        ("Lightning", "test", {"limit_test_batches": 10}),
        *(("Trainer", method, {}) for method in ["evaluate", "predict"]),
    ],
)
def test_one_evaluation_may_acknowledge_as_it_goes(result, framework, method, options):
    assert result(evaluates_once, framework, method, options) == ALL


def writes_predictions(queue, stream_options, has_writer):
    from lightning.pytorch.callbacks import BasePredictionWriter

    data = source(queue, "loader", **stream_options)

    class Writer(BasePredictionWriter):
        def write_on_batch_end(self, trainer, model, prediction, indices, batch, *_):
            data.dataset.commit(data.dataset.state_dict(step=batch.step))

    model, trainer = lightning_parts(callbacks=[Writer()] if has_writer else [])
    trainer.predict(model, data, return_predictions=has_writer)
    return model.evaluated


def test_predictions_that_are_written_as_they_come_need_manual_acknowledgement(refused, result, queue):
    for has_writer in False, True:
        refused("reads ahead.*predictions are written", writes_predictions, {}, has_writer)
    assert (result(writes_predictions, MANUAL, True), queue.info().counters.acknowledged) == (ALL, len(ALL))


def tunes(queue, kind, stream_options, in_fit):
    from lightning.pytorch.callbacks import LearningRateFinder
    from lightning.pytorch.tuner import Tuner

    data = source(queue, kind, **stream_options)
    finders = [LearningRateFinder(num_training_steps=3, update_attr=False)] if in_fit else []
    model, trainer = lightning_parts(callbacks=finders, max_epochs=2)
    if not in_fit:
        Tuner(trainer).lr_find(model, data, num_training=3, update_attr=False)
    trainer.fit(model, data)
    return model.trained()


@pytest.mark.parametrize(("kind", "in_fit"), [("loader", False), ("loader", True), ("with a length", False)])
def test_the_batches_that_a_tuner_tried_are_trained_on(refused, result, kind, in_fit):
    refused("in its tuner", tunes, kind, {"consumer": "run"}, in_fit)
    assert result(tunes, kind, MANUAL, in_fit) == ALL


def looks_first(queue, framework, stream_options, then=None):
    dataset = source(queue, "dataset", **stream_options)
    next(iter(loader_of(dataset)))
    if then == "commit":
        dataset.commit()
    elif then == "a new dataset":
        dataset = source(queue, "dataset", **stream_options)
    if framework == "Lightning":
        return fit(loader_of(dataset))[0].trained()
    if framework == "Trainer":
        trainer = trainer_of(dataset, own_loader=True)
        trainer.train()
        return trainer.model.trained()
    return xs(prepare(dataset) if framework == "Accelerate" else dataset)


@pytest.mark.parametrize(
    ("framework", "stream_options"), [("Lightning", MANUAL), ("Accelerate", MANUAL), ("Trainer", {"consumer": "run"})]
)
def test_a_batch_that_was_looked_at_is_not_skipped(refused, framework, stream_options):
    refused(f"{framework} would miss the batches", looks_first, framework, stream_options)


@pytest.mark.parametrize(
    ("framework", "stream_options", "then", "expected"),
    [
        ("Lightning", MANUAL, "a new dataset", ALL),
        ("Lightning", MANUAL, "commit", ALL[4:]),
        ("Trainer", {}, None, ALL),
        (None, MANUAL, None, ALL[4:]),
    ],
)
def test_a_loop_may_follow_another_where_nothing_is_missed(result, framework, stream_options, then, expected):
    assert result(looks_first, framework, stream_options, then) == expected


def on_two_processes(queue, framework, setup):
    from lightning.pytorch.strategies import DDPStrategy

    class OneReplica(DDPStrategy):
        distributed_sampler_kwargs = property(lambda _: {"num_replicas": 1, "rank": 0})

    stream_options = {
        "no rank": MANUAL | {"world_size": 2},
        "own names": MANUAL | {"consumer": f"run-{os.environ['RANK']}", "prefetch": 0},
        "anonymous": {"prefetch": 0},
    }.get(setup, MANUAL)
    data = source(queue, "loader", **stream_options)
    if framework == "Trainer":
        trainer = trainer_of(data.dataset, own_loader=True, max_steps=2, save_strategy="no")
        if setup == "model parallel":
            trainer.get_tp_size = lambda: 2
        trainer.train()
        return trainer.model.trained()
    options = {"devices": 2, "max_steps": 2, "strategy": OneReplica() if setup == "model parallel" else "ddp"}
    if setup == "evaluation":
        return fit(other_data(), validation=data, num_sanity_val_steps=0, **options)[0].evaluated
    return fit(data, **options)[0].trained()


@pytest.mark.parametrize(
    ("framework", "setup"), [("Lightning", "no place"), ("Lightning", "no rank"), ("Trainer", "no place")]
)
def test_replicas_may_not_share_a_rank(refused, framework, setup):
    refused(
        f"{framework} has two processes on the same rank.*batchfeed", on_two_processes, framework, setup, processes=2
    )


def unaware_of_its_launch(queue):
    del os.environ["ACCELERATE_USE_CPU"]
    data = source(queue, "loader", **MANUAL).dataset
    trainer_of(data, own_loader=True, max_steps=2, save_strategy="no", use_cpu=False).train()


def test_nor_may_the_processes_of_a_trainer_that_sees_only_one(refused):
    refused("same rank.*sees one process where 2 were launched.*use_cpu=True", unaware_of_its_launch, processes=2)


@pytest.mark.parametrize(
    ("framework", "setup", "records"),
    [
        ("Lightning", "own names", 16),
        ("Lightning", "model parallel", 8),
        ("Lightning", "evaluation", 40),
        ("Trainer", "anonymous", 16),
        ("Trainer", "model parallel", 8),
    ],
)
def test_processes_need_no_rank_where_that_is_right(queue, tmp_path, framework, setup, records):
    for used in run(on_two_processes, queue, framework, setup, folder=tmp_path, processes=2):
        assert len(used) == len(set(used)) == records


def in_workers(queue, kind, stateful):
    from torch.utils.data import DataLoader
    from torchdata.stateful_dataloader import StatefulDataLoader

    loader = StatefulDataLoader if stateful else DataLoader
    return xs(loader(source(queue, kind), batch_size=None, num_workers=2, multiprocessing_context="fork"))


@pytest.mark.parametrize("stateful", [False, True])
@pytest.mark.parametrize("kind", ["dataset", "own dataset", "own stream", "calls of next"])
def test_workers_are_refused(refused, kind, stateful):
    refused("num_workers=0", in_workers, kind, stateful)


def read_by(queue, library, stream_options):
    from torch.utils.data import DataLoader
    from torch.utils.data.datapipes.iter import IterableWrapper
    from torchdata import nodes

    batches = source(queue, "generator", **stream_options)
    match library:
        case "Executor.map":
            return xs(ThreadPoolExecutor(2).map(dict, batches))
        case "Pool.map" | "Pool.imap":
            return xs(getattr(ThreadPool(2), library.removeprefix("Pool."))(dict, batches))
        case "background thread":
            return xs(nodes.Loader(nodes.Prefetcher(nodes.IterableWrapper(batches), 4)))
        case "shuffle":
            return sorted(xs(IterableWrapper(batches, deepcopy=False).shuffle()))
    return xs(DataLoader(dataset_of(lambda: map(dict, batches)), batch_size=2))


@pytest.mark.parametrize(
    "library", ["Executor.map", "Pool.map", "Pool.imap", "background thread", "shuffle", "with a batch_size"]
)
def test_other_libraries_that_read_ahead_need_manual_acknowledgement(refused, result, queue, library):
    refused(f"{library} reads ahead", read_by, library, {"consumer": "run"})
    assert result(read_by, library, MANUAL) == ALL


def rows_in_a_loader(queue, batch_size):
    from torch.utils.data import DataLoader

    return xs(DataLoader(dataset_of(lambda: ({"x": x} for batch in queue.batches(4) for x in batch["x"])), batch_size))


def test_a_loader_may_gather_the_rows_of_one_batch_only(refused, result):
    refused("Give the loader's batch size to the queue", rows_in_a_loader, 16)
    assert result(rows_in_a_loader, 4) == ALL


def fast_forwards(queue, as_node):
    from torchdata import nodes
    from torchdata.stateful_dataloader import StatefulDataLoader

    def loader():
        dataset = source(queue, "own stream", **MANUAL)
        return nodes.Loader(nodes.IterableWrapper(dataset)) if as_node else StatefulDataLoader(dataset, batch_size=None)

    first, second = loader(), loader()
    next(iter(first))
    second.load_state_dict(first.state_dict())
    return xs(second)


@pytest.mark.parametrize("as_node", [False, True])
def test_torchdata_may_not_resume_by_skipping(refused, as_node):
    refused("throwing batches away", fast_forwards, as_node)
