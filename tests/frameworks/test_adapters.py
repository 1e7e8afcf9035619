"""What QueueTrainer and QueueDataModule both promise. FRAMEWORK_MATRIX=1 tries every kill with every set-up."""

import os
from itertools import islice, product
from types import SimpleNamespace

import pytest

from batchfeed.cli.queues.remote import Remote
from batchfeed.errors import InvalidArgument
from tests.support.frameworks import needs_frameworks, run, run_to_its_death

pytestmark = [needs_frameworks, pytest.mark.timeout(300)]

POINTS = ["mid-accumulation", "mid-step", "during the save", "between the save and the commit", "after the commit"]
SHAPES = {"padded": {"batch_size": 2}, "packed": {"batch_size": 1, "pack_to": 8}}
PADDED = SHAPES["padded"]


def train(framework, *arguments):
    from tests.support import adapters

    return getattr(adapters, f"with_{framework.lower()}")(*arguments)


@pytest.fixture(params=["Trainer", "Lightning"])
def framework(request):
    return request.param


@pytest.fixture
def job(framework, tmp_path):
    """Runs a job to its end or its death. An argument may be given for each framework, by the framework's name."""

    def job(queue, options=PADDED, processes=1, death=None, resume=True, **arguments):
        arguments = (framework, queue, options, arguments.get(framework, {}), death, resume)
        if death:
            return run_to_its_death(train, *arguments, folder=tmp_path, processes=processes)
        results = run(train, *arguments, folder=tmp_path, processes=processes)
        assert all(each["trained"] == results[0]["trained"] for each in results)
        return results[0]

    return job


def each(count, times=1):
    return sorted([*range(1, count + 1)] * times)


HISTORIES = [
    ("packed", 1, list(zip([2, 1, 1, 1, 2], POINTS, strict=True)), 1),
    ("padded", 3, list(zip([1, 2, 1, 2, 1], POINTS, strict=True)), 2),
]
if os.environ.get("FRAMEWORK_MATRIX"):
    HISTORIES += [
        (shape, epochs, [(before, point)], after)
        for shape, epochs, point, before, after in product(SHAPES, [1, 3], POINTS, [1, 2], [1, 2])
    ]


@pytest.mark.parametrize(("shape", "epochs", "kills", "processes"), HISTORIES, ids=str)
def test_a_job_that_is_killed_and_resized_trains_on_each_record_once(job, texts, shape, epochs, kills, processes):
    count = 125 if epochs == 1 else 37
    queue = texts(count, kind="random_shuffle", keep=epochs > 1)
    source = queue.subscribe("run", epochs=epochs) if epochs > 1 else queue
    limits = {"Trainer": {"save_total_limit": 1} | ({"max_steps": 10**9} if shape == "packed" else {})}
    for before, point in kills:
        job(source, SHAPES[shape], before, point, **limits)
        assert source.info().consumers[0].step > 0
    assert job(source, SHAPES[shape], processes, **limits)["trained"] == each(count, epochs)


def test_a_job_that_dies_before_its_first_checkpoint_starts_again_at_another_size(job, texts):
    queue = texts(21)
    next(iter(queue.batches(3, consumer="job", ack="manual", world_size=4)))
    assert job(queue)["trained"] == each(21)


def test_a_finished_job_has_committed_everything_and_trains_no_more(job, texts):
    queue = texts(19)
    at_the_end = {
        "Trainer": {"save_total_limit": 1, "max_steps": 99},
        "Lightning": {"saver": {"every_n_train_steps": 0, "every_n_epochs": 1}},
    }
    for _ in range(2):
        assert job(queue, **at_the_end)["trained"] == each(19)
        assert queue.info().bytes == 0


def test_a_rank_with_only_fillers_adds_no_gradient(job, texts):
    limits = {"max_steps": 99, "gradient_accumulation_steps": 4, "logging_nan_inf_filter": False}
    assert job(texts(9), PADDED, 2, Trainer=limits)["trained"] == each(9)


def test_the_frameworks_epochs_repeat_a_kept_queue_and_can_be_raised(job, texts):
    queue = texts(13, kind="random_shuffle", keep=True)
    for epochs in 2, 2, 3:
        result = job(queue, Trainer={"num_train_epochs": epochs}, Lightning={"max_epochs": epochs})
        assert (result["trained"], result["steps"], result["planned"]) == (each(13, epochs), 4 * epochs, 4 * epochs)


@pytest.mark.parametrize("epochs", [1, 2])
def test_the_steps_are_known_ahead_and_again_at_another_size(job, texts, epochs):
    queue, limits = (
        texts(45, keep=epochs > 1),
        {"Trainer": {"num_train_epochs": epochs}, "Lightning": {"max_epochs": epochs}},
    )
    job(queue, PADDED, 1, "between the save and the commit", **limits)
    result = job(queue, {"batch_size": 5}, **limits)
    steps = 4 + 3 + 5 * (epochs - 1)  # Four of 4 records, and then the rest by 10.
    assert (result["trained"], result["steps"], result["planned"]) == (each(45, epochs), steps, steps)


def test_a_job_stops_at_max_steps_and_goes_on(job, texts):
    queue = texts(27, close=False)
    for steps, count in (2, 8), (2, 8), (4, 16):
        assert job(queue, Trainer={"max_steps": steps}, Lightning={"max_steps": steps})["trained"] == each(count)
    queue.close()
    assert job(queue)["trained"] == each(27)


def test_a_checkpoint_that_the_framework_keeps_can_be_gone_back_to(job, texts, framework):
    queue, keeps_all = texts(41, kind="random_shuffle"), {"Lightning": {"saver": {"save_top_k": -1}}}
    assert job(queue, **keeps_all)["trained"] == each(41)
    first = {"Trainer": "run/checkpoint-2", "Lightning": "run/step=2.ckpt"}[framework]
    job(queue, {"batch_size": 3}, death="after the commit", resume=first, **keeps_all)
    assert job(queue, **keeps_all)["trained"] == each(41)  # The first history's later checkpoints are still there.


def take(source, committed, held):
    """As a job does that is killed after a checkpoint."""
    with source.batches(1, consumer="job", ack="manual", prefetch=0, keep_checkpoints=2) as stream:
        for batch in islice(stream, committed + held):
            if batch.step + 1 == committed:
                stream.commit()


def test_a_new_model_misses_records_only_by_choice(job, texts, framework):
    queue, other = texts(20), PADDED | {"consumer": "other"}
    take(queue, committed=8, held=3)
    cause = {"Trainer": "not told to resume", "Lightning": "has loaded no checkpoint"}[framework]
    with pytest.raises(InvalidArgument, match=f"miss 8 records.*Only resuming.*{cause}.*fill a new queue"):
        job(queue, resume=None)
    with pytest.raises(InvalidArgument, match=r"miss 11 records.*\(8 committed, 3 held by consumer 'job'\)"):
        job(queue, other)
    assert job(queue, PADDED | {"allow_missed_records": True})["trained"] == list(range(9, 21))


def test_a_new_model_reads_a_kept_queue_whole_under_another_name(job, texts):
    queue, once = texts(6, keep=True), {"Trainer": {"num_train_epochs": 1}, "Lightning": {"max_epochs": 1}}
    take(queue.subscribe("job", epochs=None), committed=2, held=1)
    with pytest.raises(InvalidArgument, match="miss 2 records.*name another consumer"):
        job(queue, **once)
    assert job(queue, PADDED | {"consumer": "other"}, **once)["trained"] == each(6)


@pytest.mark.parametrize("keep", [False, True])
def test_the_status_counts_as_held_only_what_is_not_committed(client, container, texts, keep):
    queue = texts(12, keep=keep)
    take(queue.subscribe("job") if keep else queue, committed=8, held=4)
    status = Remote(SimpleNamespace(connect=lambda **_: client), container).details(queue.name, "job" if keep else None)
    assert (status.held, status.kept, [consumer.held for consumer in status.consumers]) == (4, 8, [4])
    assert status.cause == "uncommitted"


def sees_one_process(framework, queue):
    del os.environ["ACCELERATE_USE_CPU"]
    train(framework, queue, PADDED, {"Trainer": {"use_cpu": False}, "Lightning": {"devices": 1}}[framework])


def test_launched_processes_may_not_each_train_alone(framework, texts, tmp_path):
    remedy = {"Trainer": "use_cpu=True", "Lightning": "devices"}[framework]
    with pytest.raises(InvalidArgument, match=f"sees one process where 2 were launched.*{remedy}"):
        run(sees_one_process, framework, texts(8), folder=tmp_path, processes=2)


def shares_a_model(framework, queue):
    from lightning.pytorch.strategies import DDPStrategy

    from batchfeed.transformers import QueueTrainer

    class OneRank(DDPStrategy):
        distributed_sampler_kwargs = property(lambda _: {"num_replicas": 1, "rank": 0})

    QueueTrainer.get_tp_size = lambda _: 2
    return train(framework, queue, PADDED, {"strategy": OneRank()} if framework == "Lightning" else {})["steps"]


def test_processes_that_share_a_model_are_replicas_of_one_rank(framework, texts, tmp_path):
    queue = texts(16)
    assert run(shares_a_model, framework, queue, folder=tmp_path, processes=2) == [4, 4]
    [consumer] = queue.info().consumers
    assert (consumer.spec.world_size, consumer.spec.replicas, consumer.step) == (1, 2, 8)


@pytest.mark.parametrize("options", [{"buckets": [4, 8]}, {"pack_to": 8, "max_records": 3}], ids=str)
def test_batches_of_fixed_shapes_train_on_each_record_once(job, texts, options):
    assert job(texts(11), PADDED | options, Trainer={"max_steps": 99})["trained"] == each(11)


def test_training_needs_a_consumer(job, texts):
    with pytest.raises(InvalidArgument, match="consumer='run-7'"):
        job(texts(4), PADDED | {"consumer": None})
