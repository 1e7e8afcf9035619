"""A load that did not get to its end, and the same command again."""

import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager

import numpy as np
import pytest
import typer

import batchfeed as bf
from batchfeed import errors
from batchfeed.cli import app
from batchfeed.cli.files.resuming.checkpoints import Checkpoint, State
from batchfeed.client.queues import Queue
from tests.support.proxy import Proxy
from tests.support.server import clean_environment
from tests.support.staging import NUMBER, until, xs


@pytest.fixture(autouse=True)
def folder(server, client, container, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("BATCHFEED_URL", server.url)
    monkeypatch.setenv("BATCHFEED_CONTAINER", container)
    return tmp_path


@pytest.fixture
def save(folder):
    def save(name, *parts):
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text("".join(f"{line}\n" for part in parts for line in part))

    return save


@pytest.fixture
def load(capsys):
    def load(*arguments):
        capsys.readouterr()
        typer.main.get_command(app).main(["load", "q", *arguments], standalone_mode=False)
        return capsys.readouterr().out

    return load


@pytest.fixture
def spawn(server, container):
    @contextmanager
    def spawn(*arguments, url=server.url):
        command = [sys.executable, "-m", "batchfeed", "load", "q", *arguments, "--url", url, "--container", container]
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        with subprocess.Popen(command, env=clean_environment(), text=True, **pipes) as process:
            try:
                yield process
            finally:
                process.kill()

    return spawn


@pytest.fixture
def fail_after(load, save):
    """Leaves an unfinished load of 0, 1, ..."""

    def fail_after(count, *arguments):
        save("a.jsonl", range(count), ["{"])
        with pytest.raises(errors.DataLoss):
            load("a.jsonl", *arguments)

    return fail_after


def taken(queue):
    return xs(queue.dequeue_many(queue.size()))


def drain(queue):
    return [x for batch in queue.batches(2000) for x in xs(batch)]


def as_lines(numbers):
    return "".join(f"{number}\n" for number in numbers)


@pytest.mark.every_store
@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=lambda how: how.name)
def test_a_load_that_a_signal_ended_goes_on_from_other_paths(create, spawn, save, folder, how):
    queue = create(capacity=3000)
    save("old/a.jsonl", range(5000))
    with spawn("old/a.jsonl", "--close") as process:
        until(lambda: queue.size() == 3000)
        process.send_signal(how)
        printed, complaint = process.communicate()
    assert (printed, complaint) == ("" if how == signal.SIGKILL else "Loaded 3,000 records into 'q'.\n", "")
    assert process.returncode
    shutil.copy("old/a.jsonl", "moved.jsonl")
    with spawn("moved.jsonl", "--close") as process:
        assert "going on after the 3,000 records" in process.stderr.readline()
        assert drain(queue) == [*range(5000)]
        assert "Loaded 2,000 records into 'q', after the 3,000 that an unfinished run" in process.communicate()[0]


@pytest.mark.parametrize("count", [2, 3000])
def test_after_a_mended_line_it_goes_on_and_after_its_end_it_loads_again(create, load, save, fail_after, count):
    queue = create(producers=1)
    fail_after(count)
    save("a.jsonl", range(count + 2))
    assert f"Loaded 2 records into 'q', after the {count:,}" in load("a.jsonl")
    assert load("a.jsonl") == f"Loaded {count + 2:,} records into 'q'.\n"
    assert (taken(queue), queue.is_closed()) == ([*range(count + 2)] * 2, False)


def test_it_goes_on_with_the_option_that_the_error_asked_for(create, load, save, fail_after):
    queue = create()
    fail_after(2)
    save("a.jsonl", [0, 1, "{", 2])
    load("a.jsonl", "--on-error", "skip")
    assert taken(queue) == [0, 1, 2]


def test_a_record_that_the_queue_refused_may_be_mended(create, load, save, monkeypatch):
    monkeypatch.setattr("batchfeed.cli.files.resuming.fingerprints.RUN_BYTES", 2**20)
    queue = create([bf.Component("text", "text")], max_bytes=2**22)
    save("a.txt", ["some short text"] * 100_000, ["x" * 2**22])
    with pytest.raises(errors.TooLarge):
        load("a.txt")
    assert queue.size()
    save("a.txt", ["some short text"] * 100_000, ["x"])
    load("a.txt")
    assert queue.size() == 100_001


@pytest.mark.parametrize(
    ("count", "changed", "name"), [(5, 0, "a.jsonl"), (5, 3, "./a.jsonl"), (3000, 2999, "renamed.jsonl")]
)
def test_a_change_in_what_was_stored_is_refused(create, load, save, fail_after, count, changed, name):
    queue = create()
    fail_after(count)
    numbers = [-1 if number == changed else number for number in range(count + 1)]
    save(name, numbers)
    with pytest.raises(errors.SpecMismatch, match=f"has stored {count:,} records.*--from-start"):
        load(name)
    assert taken(queue) == [*range(count)]
    load(name, "--from-start")
    load(name)
    assert taken(queue) == numbers * 2


@pytest.mark.parametrize(
    ("failed", "again"),
    [
        ("?.jsonl", "?.jsonl"),
        ("?.jsonl --parallel 2 --block-length 1", "[1-6].jsonl"),
        ("?.jsonl", "[1-6].jsonl --shuffle"),
        ("?.jsonl", "6.jsonl"),
        ("?.jsonl --shuffle --seed 2", "6.jsonl"),
        ("6.jsonl [1-5].jsonl --parallel 6 --block-length 1", "6.jsonl"),
        ("[1-2].jsonl 6.jsonl [3-5].jsonl --parallel 6 --block-length 1", "6.jsonl"),
        ("?.jsonl", "1.jsonl"),
        ("?.jsonl", "[1-6].jsonl --producer p"),
        ("?.jsonl --producer p", "[1-6].jsonl"),
    ],
)
def test_a_load_that_would_repeat_an_unfinished_one_is_refused(create, load, save, failed, again):
    queue = create()
    for file in range(1, 7):
        save(f"{file}.jsonl", [file, -file], ["{"] * (file == 6))
    with pytest.raises(errors.DataLoss):
        load(*failed.split())
    stored = queue.size()
    save("6.jsonl", [6, -6, 60])
    save("0.jsonl", [0])
    with pytest.raises(errors.SpecMismatch, match=f"has stored {stored} records.*--from-start"):
        load(*again.split())
    assert queue.size() == stored
    assert "after" not in load(*again.split(), "--from-start")
    assert "after" not in load("[1-6].jsonl")


def test_a_load_goes_on_from_one_unfinished_load_only_if_it_repeats_no_other(create, load, save, fail_after):
    queue = create()
    fail_after(2)
    save("b.jsonl", [7, "{"])
    with pytest.raises(errors.DataLoss):
        load("b.jsonl")
    save("a.jsonl", range(3))
    save("b.jsonl", [7, 8])
    with pytest.raises(errors.SpecMismatch):
        load("a.jsonl", "b.jsonl")
    load("a.jsonl")
    load("b.jsonl")
    assert taken(queue) == [0, 1, 7, 2, 8]


@pytest.mark.parametrize("other", ["b.jsonl", "c.jsonl", "shard/a.jsonl", "c.jsonl --producer p"])
def test_files_that_gave_an_unfinished_load_nothing_may_be_loaded(create, load, save, other):
    queue = create()
    save("a.jsonl", [0, 1])
    save("b.jsonl", ["{"])
    save("c.jsonl", [0, 9])
    with pytest.raises(errors.DataLoss):
        load("?.jsonl")
    for name in ("b.jsonl", "shard/a.jsonl"):
        save(name, [0, 9])
    load(*other.split())
    assert taken(queue) == [0, 1, 0, 9]


def test_a_load_that_closed_its_queue_with_an_error_is_told_that_it_cannot_go_on(create, load, save, fail_after):
    create()
    fail_after(2, "--close")
    save("a.jsonl", range(3))
    with pytest.raises(errors.QueueClosed, match="no load can go on.*delete it.*without --close.*line 3"):
        load("a.jsonl", "--close")


def test_another_load_with_the_same_first_record_leaves_an_unfinished_one_as_it_is(create, load, save, fail_after):
    queue = create()
    fail_after(3)
    save("b.jsonl", [0, 7, 8, 9])
    save("a.jsonl", range(4))
    load("b.jsonl")
    load("a.jsonl")
    assert taken(queue) == [0, 1, 2, 0, 7, 8, 9, 3]


def test_a_pipe_goes_on_if_it_gives_the_same_records(create, spawn, load, save, monkeypatch):
    queue = create()
    with spawn("--format", "jsonl") as process:
        process.stdin.write(as_lines(range(3)))
        process.stdin.flush()
        until(lambda: queue.size() == 3)
    for numbers in ([0, 8, 9], range(5)):
        save("piped", numbers)
        with open("piped") as piped:
            monkeypatch.setattr("sys.stdin", piped)
            load("--format", "jsonl")
    assert taken(queue) == [0, 1, 2, 0, 8, 9, 3, 4]


def test_a_running_load_is_taken_over_only_by_the_same_command(create, spawn, load, save):
    queue = create(capacity=2000)
    for name, numbers in (("a", range(2000)), ("copy", range(2000)), ("b", [-1]), ("shard", [0, -22])):
        save(f"{name}.jsonl", numbers)
    with spawn("a.jsonl", "b.jsonl") as first:
        until(lambda: queue.info().waiters)
        for repeats in (["shard.jsonl", "a.jsonl"], ["copy.jsonl", "shard.jsonl"]):
            with pytest.raises(errors.SpecMismatch, match="may still be running"):
                load(*repeats)
        with spawn("shard.jsonl") as other, spawn("a.jsonl", "b.jsonl") as same:
            assert "going on after the 2,000" in same.stderr.readline()
            assert xs(queue.dequeue_many(2000)) == [*range(2000)]
            assert (same.wait(), other.wait(), first.wait(), sorted(taken(queue))) == (0, 0, 1, [-22, -1, 0])
            assert "taken over by another writer" in first.stderr.read()


def test_an_endless_load_goes_on_in_its_epoch(create, load, spawn, save, client, container):
    order = ["?.jsonl", "--shuffle", "--seed", "5", "--parallel", "2", "--block-length", "7"]
    for file in range(3):
        save(f"{file}.jsonl", range(100 * file, 100 * file + 100))
    queue = create()
    load(*order, "--epochs", "20")
    expected = taken(queue)
    queue.delete()
    queue = create(capacity=4000)
    with spawn(*order, "--epochs", "forever") as process:
        until(lambda: queue.size() == 4000)
        process.terminate()
        process.wait()
    with spawn(*order, "--epochs", "forever") as process:
        assert "going on after the 4,000" in process.stderr.readline()
        assert xs(queue.dequeue_many(4000)) + xs(queue.dequeue_many(2000)) == expected
        queue.close(cancel_pending_enqueues=True)
        assert (process.wait(), f"Loaded {2000 + queue.size():,} records" in process.stdout.read()) == (0, True)
    assert {Checkpoint.read(each.writer).state for each in queue.info().producers} == {State.DONE}


def test_an_end_between_the_last_record_and_the_close_is_made_up_for(create, load, save, monkeypatch):
    queue = create()
    save("a.jsonl", range(3))
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(Queue, "close", lambda _: sys.exit(137))
        load("a.jsonl", "--close")
    assert "Loaded 0 records" in load("a.jsonl", "--close")
    assert drain(queue) == [0, 1, 2]


def test_a_count_that_the_server_cannot_confirm_is_not_given_as_true(create, load, save, server, monkeypatch):
    queue, requests = create(), bytearray()
    monkeypatch.setattr("batchfeed.client.retry.RETRY_SECONDS", 0)

    def keep(direction, data):
        requests.extend(data if direction == "request" else b"")
        return 0 if direction == "reply" and b'"offset":' in requests else len(data)

    save("a.jsonl", range(3))
    printed = []
    with Proxy(server.port, keep) as proxy, monkeypatch.context() as patch, pytest.raises(errors.Unavailable):
        patch.setattr("builtins.print", lambda line, **_: printed.append(line))
        load("a.jsonl", "--url", proxy.url)
    assert printed == ["Loaded at least 0 records into 'q'; whether more went in is not known."]
    assert "after the 3 that" in load("a.jsonl")
    assert taken(queue) == [0, 1, 2]


def test_a_durable_queue_remembers_through_a_restart_and_the_role_produce_is_enough(
    own_server, load, save, fail_after, folder, container, monkeypatch
):
    (folder / "tokens.toml").write_text(f'[[tokens]]\ntoken = "{"p" * 32}"\nroles = ["produce"]\ncontainers = ["*"]')
    (folder / "tokens.toml").chmod(0o600)
    server = own_server("--token-file", str(folder / "tokens.toml"))
    monkeypatch.setenv("BATCHFEED_URL", server.url)
    monkeypatch.setenv("BATCHFEED_TOKEN", "p" * 32)
    with bf.Client(server.url) as client:
        queue = client.create_queue("q", container=container, components=NUMBER, durable=True)
        fail_after(3)
        server.kill_and_restart()
        save("a.jsonl", range(5))
        load("a.jsonl")
        assert queue.size() == 5


def test_the_names_of_finished_loads_are_used_again(create, load, save, fail_after, monkeypatch):
    monkeypatch.setattr("batchfeed.cli.files.resuming.matching.SPARE_NAMES", 1)
    queue = create()
    save("b.jsonl", [7, 8])
    load("b.jsonl")
    fail_after(3)
    save("a.jsonl", range(4))
    load("a.jsonl")
    assert (taken(queue), len(queue.info().producers)) == ([7, 8, 0, 1, 2, 3], 1)


def test_how_records_were_cut_into_runs_does_not_matter(create, load, folder, monkeypatch):
    queue = create([bf.Component("value", "string")])
    random = np.random.default_rng(0)
    for number in range(6):
        (folder / f"{number}.bin").write_bytes(random.bytes(number * 20_000))
    arguments = ["?.bin", "--reader", "whole_file", "--max-record-bytes"]
    with pytest.raises(errors.TooLarge):
        load(*arguments, "90000")
    monkeypatch.setattr("batchfeed.cli.files.resuming.fingerprints.RUN_BYTES", 1)
    load(*arguments, "1MiB")
    assert queue.size() == 6


@pytest.mark.every_store
@pytest.mark.parametrize("finished", [False, True])
@pytest.mark.parametrize("other", [["b.jsonl"], ["short.jsonl"], ["b.jsonl", "a.jsonl"]])
def test_a_named_load_refuses_other_files(create, load, save, fail_after, finished, other):
    queue = create()
    fail_after(3, "--producer", "p")
    save("a.jsonl", range(4))
    save("b.jsonl", range(10, 20))
    save("short.jsonl", range(2))
    if finished:
        load("a.jsonl", "--producer", "p")
    with pytest.raises(errors.SpecMismatch, match="producer 'p' has stored"):
        load(*other, "--producer", "p")
    load("a.jsonl", "--producer", "p")
    assert taken(queue) == [0, 1, 2, 3]


@pytest.mark.parametrize("other", [["--epochs", "1"], ["--epochs", "3", "--shuffle", "--seed", "2"]])
def test_a_named_load_refuses_other_options(create, load, save, other):
    create()
    for file in range(4):
        save(f"{file}.jsonl", [file])
    load("?.jsonl", "--producer", "p", "--epochs", "3", "--shuffle")
    with pytest.raises(errors.SpecMismatch):
        load("?.jsonl", "--producer", "p", *other)


def test_a_named_load_cannot_go_back_and_another_name_loads_again(create, load, save, fail_after):
    queue = create()
    fail_after(2, "--producer", "p")
    save("a.jsonl", range(3))
    with pytest.raises(errors.InvalidArgument, match="cannot go back"):
        load("a.jsonl", "--producer", "p", "--from-start")
    load("a.jsonl", "--producer", "other")
    assert taken(queue) == [0, 1, 0, 1, 2]


def test_a_named_load_goes_on_after_a_writer_that_left_no_fingerprint(create, load, save):
    queue = create()
    with queue.writer(producer="p") as writer:
        writer.put([0])
        writer.put([1])
    save("a.jsonl", [0])
    with pytest.raises(errors.SpecMismatch):
        load("a.jsonl", "--producer", "p")
    save("a.jsonl", range(4))
    load("a.jsonl", "--producer", "p")
    assert taken(queue) == [0, 1, 2, 3]


def test_a_load_does_not_take_its_name_back_from_a_later_writer(create, spawn):
    queue = create()
    with spawn("--format", "jsonl", "--producer", "p") as process:
        process.stdin.write('{"x": 0}\n')
        process.stdin.flush()
        until(queue.size)
        with queue.writer(producer="p") as writer:
            assert "taken over" in process.communicate('{"x": 1}\n')[1]
            writer.put([7])
    assert taken(queue) == [0, 7]


@pytest.mark.parametrize(
    ("late", "advice"),
    [('{"labels": [1], "b": 2}', ["--column", "labels"]), ('{"labels": [-100]}', ["--pad", "labels=0"])],
)
def test_what_the_survey_missed_stops_every_run_until_an_option_allows_it(load, save, monkeypatch, late, advice):
    monkeypatch.setattr("batchfeed.ingest.planning.SAMPLE_BYTES", 1)
    monkeypatch.setattr("batchfeed.formats.text.BLOCK_BYTES", 16)
    save("a.jsonl", ['{"labels": [1]}'] * 9, [late])
    for flags in (["--survey-bytes", "1"], []):
        with pytest.raises(errors.InvalidArgument, match=advice[0]):
            load("a.jsonl", *flags)
    assert "Loaded 1 record into 'q', after the 9" in load("a.jsonl", *advice)
    assert "Loaded 10 records" in load("a.jsonl")  # The queue now is one that exists, and decides what is taken.
