"""Sources on real servers."""

import gzip
import signal

import numpy as np
import pytest

import batchfeed as bf
from batchfeed import errors
from tests.support.files import load, tfrecord
from tests.support.http import Http
from tests.support.server import ServerProcess
from tests.support.staging import NUMBER, until

SHARDS = {"files": "shard-*", "num_epochs": 2, "shuffle": True, "seed": 3, "parallel": 2, "block_length": 7}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("root")
    save_shards(root)
    (root / "cut.tfrecord").write_bytes(tfrecord([bf.make_example({"x": x}) for x in range(3)])[:-1])
    (root / "gap.csv").write_text("x,y\n1,1\nsome,2\n3,3\n")
    (root / "out.csv").symlink_to(__file__)
    return root


def save_shards(folder):
    for shard in range(3):
        lines = "".join(f'{{"x": {1000 * shard + x}}}\n' for x in range(90 + 10 * shard))
        (folder / f"shard-{shard}.jsonl.gz").write_bytes(gzip.compress(lines.encode()))


@pytest.fixture(scope="module")
def expected(root):
    return load(*sorted(root.glob("shard-*")), **{key: SHARDS[key] for key in SHARDS if key != "files"}).column("x")


@pytest.fixture(scope="module")
def server(root, tmp_path_factory):
    server = ServerProcess(tmp_path_factory.mktemp("data"), "--data-root", str(root))
    yield server
    server.stop()


@pytest.fixture
def start(client, container):
    return lambda name="s", **spec: client.create_source(name, container=container, **{"queue": "q"} | spec)


def drain(queue):
    return [x for batch in queue.batches(20) for x in batch["x"].tolist()]


def test_a_source_creates_its_queue_fills_it_and_closes_it(start, client, container, root, expected):
    info = start(**SHARDS).wait()
    assert (info.state, info.records, info.epoch, info.files, info.files_read) == ("finished", 600, 2, 3, 6)
    assert info.bytes_read == info.bytes_total == 2 * sum(path.stat().st_size for path in root.glob("shard-*"))
    shuffled = drain(client.queue("q", container=container))
    assert sorted(shuffled[:300]) == sorted(shuffled[300:]) == sorted(expected[:300])
    assert {x // 1000 for x in shuffled[:20]} == {0, 1, 2}
    assert client.list_sources(container=container) == [info]


def test_the_given_part_of_a_spec_must_be_the_queues(create, start):
    create(capacity=999)
    with pytest.raises(errors.SpecMismatch, match="capacity is 999, not 9"):
        start(files="shard-0*", queue_spec={"kind": "fifo", "capacity": 9})
    assert start(files="shard-0*", queue_spec={"capacity": 999}).wait().state == "finished"


def test_a_full_queue_holds_a_source_back_and_a_stop_is_final(create, start):
    queue, source = create(capacity=10), start(files="shard-0*", num_epochs=None)
    until(lambda: source.info().records == 10)
    with pytest.raises(errors.DeadlineExceeded, match="still running, at 10 records"):
        source.wait(timeout=0)
    assert (source.stop().state, source.stop().records) == ("stopped", 10)
    assert queue.dequeue_many(10)["x"].tolist() == list(range(10))
    assert (queue.size(), queue.is_closed(), queue.info().waiters) == (0, False, [])


def test_a_record_that_the_queue_refuses_is_counted_from_one(create, start, root):
    (root / "long.txt").write_text("some short text\n" * 100_000 + "x" * 2**22)
    create([bf.Component("text", "text")], max_bytes=2**22)
    with pytest.raises(errors.TooLarge, match="record 100001 of the load has"):
        start(files="long.txt").wait()


def test_a_failure_reaches_the_trainers_after_the_good_records(create, start):
    queue, source = create(), start(files="cut.tfrecord")
    offset = len(tfrecord([bf.make_example({"x": x}) for x in range(2)]))
    with pytest.raises(errors.DataLoss) as caught:
        source.wait()
    assert caught.value.details == {"file": "cut.tfrecord", "offset": offset}
    assert queue.dequeue_many(2)["x"].tolist() == [0, 1]
    with pytest.raises(errors.ProducerFailed, match=f"data_loss: 'cut.tfrecord', offset {offset}"):
        queue.dequeue()


def test_skips_are_counted_and_sources_count_as_producers(create, start):
    queue = create(producers=2)
    info = start("a", files="gap.csv", on_error="skip").wait()
    assert (info.records, info.skipped, "line 3" in info.first_skipped, queue.is_closed()) == (2, 1, True, False)
    assert start("b", files="cut.tfrecord", on_error="skip").wait().skipped_files == 1
    assert drain(queue) == [1, 3, 0, 1]


def test_a_source_is_attached_to_until_it_or_its_queue_is_deleted(create, start):
    queue, spec = create(), {"files": "shard-0*", "close": False}
    first = start(**spec).wait()
    assert start(**spec).info() == first
    with pytest.raises(errors.SpecMismatch, match="num_epochs is 1, not 2"):
        start(**spec, num_epochs=2)
    start(**spec).delete()
    assert (start(**spec).wait().records, queue.size()) == (90, 180)
    queue.delete()
    assert (create().size(), start(**spec).wait().records) == (0, 90)


def test_a_source_ends_with_its_queue(create, start):
    queue, source = create(capacity=1), start(files="shard-0*", num_epochs=None)
    queue.close(cancel_pending_enqueues=True)
    assert source.wait().state == "stopped"
    queue.delete()
    queue, source = create(capacity=1), start(files="shard-0*")
    queue.delete()
    with pytest.raises(errors.NotFound):
        source.wait()


@pytest.mark.parametrize(
    ("spec", "code", "message"),
    [
        ({"files": "out.csv"}, "permission_denied", "not below"),
        ({"files": "../*"}, "permission_denied", "not below"),
        ({"files": "*.parquet"}, "not_found", "matches"),
        ({"files": "gap.csv"}, "invalid_argument", "line 3"),
        ({"files": "gap.csv", "encoding": "zlib"}, "invalid_argument", "encoding"),
        ({"files": "gap.csv", "max_record_bytes": 2**30}, "too_large", "record_bytes"),
        ({"files": "shard-0*", "queue_spec": {"kind": "stack"}}, "invalid_argument", "kind"),
    ],
)
def test_a_refused_source_leaves_nothing_behind(http, client, container, spec, code, message):
    answer = http("PUT", f"/v1/sources/s?container={container}", {"queue": "q", **spec})
    assert (answer.problem[1], message in answer.json["detail"]) == (code, True)
    assert client.list_queues(container=container) == client.list_sources(container=container) == []


async def test_the_async_client_has_the_same_calls(server, container):
    async with bf.AsyncClient(server.url) as client:
        features = {"x": bf.VarLenFeature("int64")}
        await client.create_source(
            "s", files=["cut.tfrecord"], queue="q", container=container, features=features, on_error="skip"
        )
        source = await client.source("s", container=container)
        assert [await source.wait()] == [await source.stop()] == await client.list_sources(container=container)
        assert (await (await client.queue("q", container=container)).dequeue_many(2))["x"].tolist() == [[0], [1]]
        await source.delete()
        assert await client.list_sources(container=container) == []


def test_without_a_data_root_no_file_is_read(own_server):
    answer = Http(own_server().port, "c")("PUT", "/v1/sources/s", {"files": __file__, "queue": "q"})
    assert answer.problem == (403, "permission_denied")


def test_a_durable_source_goes_on_after_each_restart_with_no_gap_or_repeat(own_server, root, expected):
    server = own_server("--data-root", str(root))
    with bf.Client(server.url) as client:
        queue = client.create_queue("q", components=NUMBER, capacity=25, durable=True)
        source, got = client.create_source("s", queue="q", **SHARDS), []
        for how in (signal.SIGKILL, signal.SIGTERM):
            got += [x for _ in range(9) for x in queue.dequeue_many(19)["x"].tolist()]
            server.stop(how)
            server.start()
            assert source.info().state == "running"
        assert got + drain(queue) == expected
        assert source.wait().records == 600


def test_a_file_that_changed_while_the_server_was_down_fails_the_source(own_server, tmp_path):
    (tmp_path / "a.txt").write_text("a\nb\nc\n")
    server = own_server("--data-root", str(tmp_path))
    with bf.Client(server.url) as client:
        source = client.create_source("s", files="a.txt", queue="q", queue_spec={"capacity": 1, "durable": True})
        until(lambda: source.info().records)
        server.stop(signal.SIGKILL)
        (tmp_path / "a.txt").write_text("new\na\nb\nc\n")
        server.start()
        with pytest.raises(errors.DataLoss, match="'a.txt' has changed"):
            source.wait()
        assert client.queue("q").size() == 1


def test_another_server_shows_a_source_and_takes_it_up_when_its_own_dies(own_server, valkey, root, expected):
    first, second = (own_server("--store", valkey.url, "--data-root", str(root), data_dir=None) for _ in range(2))
    with bf.Client(first.url) as doomed, bf.Client(second.url) as client:
        queue = client.create_queue("q", components=NUMBER, capacity=25)
        doomed.create_source("s", queue="q", **SHARDS)
        doomed.create_source("endless", queue="other", files="shard-0*", num_epochs=None, queue_spec={"capacity": 5})
        until(lambda: client.source("endless").info().records == 5)
        assert client.source("endless").stop().state == "stopped"
        client.queue("other").dequeue_many(5)
        got = [x for _ in range(9) for x in queue.dequeue_many(19)["x"].tolist()]
        first.stop(signal.SIGKILL)
        assert got + drain(queue) == expected
        assert (client.source("s").wait().records, client.queue("other").size()) == (600, 0)


def test_a_fill_may_be_any_value_that_a_record_may_hold(root, start, client, container):
    (root / "nulls.jsonl").write_text('{"v": [0.5], "b": {"b64": "AA=="}, "n": 1}\n{}\n')
    start(files="nulls.jsonl", fill={"v": [float("inf")], "b": b"\xff", "n": np.int32(7)}).wait()
    batch = client.queue("q", container=container).dequeue_many(2)
    assert [batch[name][1:].tolist() for name in "vbn"] == [[[float("inf")]], [b"\xff"], [7]]


def test_a_stopped_source_no_longer_counts_as_a_waiting_enqueue(own_server, valkey, root):
    server = own_server("--store", valkey.url, "--data-root", str(root), data_dir=None)
    with bf.Client(server.url) as client:
        queue = client.create_queue("stopped", components=NUMBER, capacity=5)
        source = client.create_source("stopped", queue="stopped", files="shard-0*")
        until(lambda: queue.info().waiters)
        source.stop()
        queue.close()
        queue.dequeue_many(5)
        with pytest.raises(errors.OutOfRange):
            queue.dequeue(timeout=0)
