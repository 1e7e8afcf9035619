"""Work that the release left halfway goes on: in a folder after a clean stop, in one after `kill -9`, and in Valkey.

`write_samples.py` shows what had happened to each queue. The stopped folder has snapshots, and the killed one has only
logs. Each test has queues of its own.
"""

import json
import lzma
import shutil
import tarfile
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest

import batchfeed as bf
from tests.promises.midway import (
    COMPONENTS,
    JOB,
    LARGE_SIZES,
    PRIORITIES,
    SOURCES,
    WINDOW,
    digest,
    large_record,
    record,
    save_files,
)
from tests.support.server import ServerProcess
from tests.support.valkey import ALWAYS_ON_DISK, ValkeyProcess

SAMPLES = Path(__file__).with_name("samples")


@pytest.fixture(scope="module", params=["stopped", "killed", "valkey"])
def sample(request):
    return request.param


@pytest.fixture(scope="module")
def known(sample):
    return json.loads((SAMPLES / f"midway-{sample}.json").read_text())


def unpack(archive, folder):
    folder.mkdir()
    with tarfile.open(archive) as members:
        for member in filter(tarfile.TarInfo.isfile, members):
            with (folder / Path(member.name).name).open("wb") as file:
                shutil.copyfileobj(members.extractfile(member), file)
    return folder


@pytest.fixture(scope="module")
def client(sample, tmp_path_factory):
    """The tests get the second server to open the sample, so whatever the first made of it must have been kept."""
    scratch = tmp_path_factory.mktemp(sample)
    with ExitStack() as stack:
        if sample == "valkey":
            valkey = stack.enter_context(ValkeyProcess(scratch, *ALWAYS_ON_DISK))
            for command in json.loads(lzma.decompress((SAMPLES / "midway-valkey.commands.xz").read_bytes())):
                valkey(*(part.encode("latin-1") for part in command))
            store = None, "--store", valkey.url
        else:
            store = (unpack(SAMPLES / f"midway-{sample}.tar.xz", scratch / "data"),)
        server = stack.enter_context(ServerProcess(*store, "--data-root", str(save_files(scratch / "root"))))
        with bf.Client(server.url) as client:
            assert all(client.queue(info.name).info() for info in client.list_queues())
        server.kill_and_restart()
        yield stack.enter_context(bf.Client(server.url))


def numbers(batch):
    """The numbers of a batch's records, once their values are found whole."""
    rows = zip(batch["n"].tolist(), batch.rows("tokens"), batch["word"], batch.valid, strict=True)
    found = [{"n": n, "tokens": tokens.tolist(), "word": word} for n, tokens, word, valid in rows if valid]
    assert found == [record(each["n"]) for each in found]
    return [each["n"] for each in found]


def train_to_the_end(queue, state, options):
    with ExitStack() as stack:
        ranks = [stack.enter_context(queue.batches(**options, rank=rank)) for rank in range(options["world_size"])]
        for rank in ranks:
            rank.load_state_dict(state)
        steps = [[numbers(batch) for batch in step] for step in zip(*ranks, strict=True)]
        for rank in ranks:
            rank.commit()
    info = queue.info()
    assert (info.size, info.held, info.bytes) == (0, 0, 0)
    return steps


def all_in(steps):
    return sorted(n for step in steps for batch in step for n in batch)


def finish_producing(queue):
    producers = {each.id: (each.next_offset, each.finished) for each in queue.info().producers}
    assert producers == {"done": (30, True), "busy": (30, False)}
    assert not queue.is_closed()
    with queue.writer(producer="busy") as writer:
        for offset in range(writer.offset, 50):
            writer.put(record(30 + offset))
    assert queue.is_closed()


def test_a_job_gets_its_uncommitted_steps_again(client, known):
    queue = client.create_queue("job", components=COMPONENTS, kind="random_shuffle", producers=2, durable=True, seed=5)
    dealt, (consumer,) = known["job"]["steps"], queue.info().consumers
    assert (consumer.acked, consumer.next_step, consumer.held) == ([4, 2], 6, 24)
    finish_producing(queue)
    with pytest.raises(bf.errors.InvalidArgument), queue.batches(**JOB, rank=0) as stream:
        stream.load_state_dict(known["job"]["too old"])
    steps = train_to_the_end(queue, known["job"]["committed"], JOB)
    assert steps[:4] == dealt[2:]
    assert all_in(dealt[:2] + steps) == list(range(80))


def test_a_job_resumes_from_its_saved_state_at_another_size(client, known):
    queue, job = client.queue("resized-job"), known["resized-job"]
    finish_producing(queue)
    steps = train_to_the_end(queue, job["saved"], JOB | {"world_size": 3, "batch_size": 4})
    assert [len(batch) for batch in steps[0]] == [4, 4, 4]
    assert all_in(job["steps"][:4] + steps) == list(range(80))


def test_a_planned_window_is_dealt_as_planned(client, known):
    queue, planned = client.queue("window"), known["window"]["steps"]
    queue.close()
    steps = planned[:1] + train_to_the_end(queue, known["window"]["committed"], WINDOW)
    assert steps[: len(planned)] == planned
    assert all_in(steps) == list(range(50))


def test_a_planned_window_is_planned_again_for_another_size(client, known):
    queue, job = client.queue("resized-window"), known["resized-window"]
    queue.close()
    steps = train_to_the_end(queue, job["committed"], WINDOW | {"world_size": 1, "max_tokens": 16})
    assert all(len(batch) * max(len(record(n)["tokens"]) for n in batch) <= 16 for (batch,) in steps)
    assert all_in(job["steps"][:1] + steps) == list(range(50))


def test_a_shuffle_goes_on_in_its_seeded_order(client, known):
    queue = client.queue("shuffle")
    queue.close()
    assert numbers(queue.dequeue_up_to(99)) == known["shuffle"]


def test_stored_and_new_records_come_by_priority(client):
    queue, new = client.queue("priority"), [5, -(2**63), 2**53]
    assert (queue.size(), queue.info().held) == (len(PRIORITIES) - 4, 3)
    queue.enqueue_many(list(zip(new, range(len(PRIORITIES), 99), strict=False)))
    queue.delete_consumer("gone")
    queue.close()
    batch = queue.dequeue_up_to(99)
    expected = sorted((priority, n) for n, priority in enumerate(PRIORITIES + new))[1:]
    assert list(zip(batch["priority"].tolist(), batch["n"].tolist(), strict=True)) == expected
    assert batch.ids.tolist() == batch["n"].tolist()


def test_large_records_are_whole_and_the_error_follows_them(client):
    with client.queue("large").batches(1, consumer="run") as stream:
        for n in range(len(LARGE_SIZES)):
            batch, expected = next(stream), large_record(n)
            assert np.array_equal(batch["values"][0], expected["values"])
            assert batch["name"][0] == expected["name"]
        with pytest.raises(bf.errors.ProducerFailed, match="the camera broke"):
            next(stream)


@pytest.mark.parametrize("name", SOURCES)
def test_a_running_source_goes_on_with_no_gap_or_repeat(client, known, name):
    source, (epochs, taken) = client.source(name), SOURCES[name]
    assert source.info().state == "running"
    rest = [x for batch in client.queue(name).batches(50) for x in batch["x"].tolist()]
    in_files = [100 * shard + x for shard in range(3) for x in range(20 + shard)]
    assert taken + len(rest) == epochs * len(in_files)
    assert sorted(rest[-len(in_files) :]) == in_files
    assert digest(rest) == known[name]
    info = source.wait()
    assert (info.state, info.records, info.epoch) == ("finished", epochs * len(in_files), epochs)


def test_a_reader_goes_on_in_its_file(client):
    reader, work = client.reader("lines"), client.queue("work")
    assert reader.read_up_to(work, 99).values == [b'{"x": %d}' % x for x in range(105, 121)]
    assert reader.read(work) == (b"0.jsonl:1", b'{"x": 0}')
    assert (reader.num_records_produced(), reader.num_work_units_completed()) == (22, 1)


def test_statistics_outlive_the_records_that_they_were_fitted_on(client):
    assert client.queue("fitted").dequeue()["v"].tolist() == [100 - 4, 200 - 4]


def test_the_records_of_a_dead_trainer_return(client):
    assert sorted(n for batch in client.queue("leased").batches(2) for n in numbers(batch)) == [2, 3, 4, 5]
