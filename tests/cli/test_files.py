import gzip
import json
import subprocess
import sys
from contextlib import nullcontext

import pytest
import typer

import batchfeed as bf
from batchfeed import errors
from batchfeed.cli import app
from tests.support.files import parquet
from tests.support.server import clean_environment
from tests.support.staging import until, xs


@pytest.fixture
def run(server, client, container, tmp_path, monkeypatch, capsys):
    """Runs a command in this process, and gives what it printed."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("BATCHFEED_URL", server.url)
    monkeypatch.setenv("BATCHFEED_CONTAINER", container)

    def run(*arguments, **files):
        for name, content in files.items():
            (tmp_path / name.replace("_", ".")).write_text(content)
        capsys.readouterr()
        typer.main.get_command(app).main(arguments, standalone_mode=False)
        return "".join(capsys.readouterr())

    return run


@pytest.fixture
def piped(server, client, container):
    def start(*arguments):
        command = [sys.executable, "-m", "batchfeed", *arguments, "--url", server.url, "--container", container]
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        return subprocess.Popen(command, env=clean_environment(), **pipes)

    return start


def test_load_infers_creates_fills_and_closes(run, client, container):
    spec = '{"kind": "random_shuffle"}'
    printed = run(
        "load",
        "q",
        "*.csv",
        "--epochs",
        "2",
        "--close",
        "--dtype",
        "x=int8",
        "--queue-spec",
        spec,
        a_csv="X\n1\n",
        b_csv="x\n2\n",
    )
    assert printed == "Created queue 'q':\n  x  int8     []\nLoaded 4 records into 'q'.\nClosed 'q'.\n"
    queue = client.queue("q", container=container)
    assert (queue.spec.kind, sorted(xs(queue.dequeue_up_to(9)))) == ("random_shuffle", [1, 1, 2, 2])


def test_what_an_option_would_settle_is_refused_before_anything_is_made(run, client, container):
    with pytest.raises(errors.InvalidArgument, match="line 3.*--dtype x=text"):
        run("load", "q", "a.csv", a_csv="x,y\n1,1\nsome,2\n3,3\n")
    assert client.list_queues(container=container) == []
    assert "Skipped 1 record. The first: 'a.csv', line 3" in run("load", "q", "a.csv", "--on-error", "skip")


def test_damage_comes_after_the_good_records_and_reaches_the_trainers(run, create):
    queue = create()
    with pytest.raises(errors.DataLoss, match="data_loss: 'a.jsonl', line 3, offset 4"):
        run("load", "q", "a.jsonl", "--close", a_jsonl="1\n2\n{\n")
    assert xs(queue.dequeue_many(2)) == [1, 2]
    with pytest.raises(errors.ProducerFailed, match="line 3"):
        queue.dequeue()


def test_a_named_load_goes_on_where_it_failed(run, create):
    queue = create(producers=1)
    with pytest.raises(errors.DataLoss):
        run("load", "q", "a.jsonl", "--producer", "p", a_jsonl="1\n2\n{\n4\n")
    assert "after the 2 that 'p' had" in run("load", "q", "a.jsonl", "--producer", "p", a_jsonl="1\n2\n3\n4\n")
    assert xs(queue.dequeue_up_to(9)) == [1, 2, 3, 4]


def test_standard_input_may_be_compressed_need_seeking_and_be_read_twice(piped, client, container):
    with piped("load", "q", "--epochs", "2", "--close") as process:
        _, complaint = process.communicate(gzip.compress(parquet({"x": [1, 2, 3]})))
    assert (process.returncode, complaint) == (0, b"")
    assert xs(client.queue("q", container=container).dequeue_up_to(9)) == [1, 2, 3, 1, 2, 3]


def test_lines_from_a_pipe_arrive_before_it_ends(piped, create):
    queue = create()
    with piped("load", "q", "--format", "jsonl") as process:
        process.stdin.write(b'{"x": 1}\n')
        process.stdin.flush()
        until(lambda: queue.size() == 1)
        assert process.communicate(b'{"x": 2}\n') == (b"Loaded 2 records into 'q'.\n", b"")


def test_inspect_gives_a_spec_that_creates_the_queue(run, client, container):
    document = json.loads(run("inspect", "a.jsonl", "--json", "-n", "1", a_jsonl='{"v": [1]}\n{"v": [2, 3]}\n'))
    assert (document["format"], document["count"], document["complete"]) == ("jsonl", 2, True)
    assert (document["records"], document["lengths"]) == ([{"v": [1]}], {"v": [1, 2]})
    assert client.create_queue("q", container=container, **document["spec"]).components[0].shape == (-1,)


def test_the_largest_record_is_given_as_a_size(run):
    with pytest.raises(errors.TooLarge, match="--max-record-bytes 1024"):
        run("inspect", "a.txt", "--max-record-bytes", "1KiB", a_txt="x" * 3000)
    with pytest.raises(typer.BadParameter, match="not a size"):
        run("inspect", "a.txt", "--max-record-bytes", "lots")


def test_a_files_text_cannot_drive_the_terminal(run):
    evil = "\x1b[2J\u202e[bold]"
    for arguments in (["inspect"], ["inspect", "--json"], ["load", "q"]):
        content = f"{evil}\n\nt,n\n{evil},1\n{evil},2\n{evil},3\n{evil},{evil}\n"
        printed = run(*arguments, f"{evil}.csv", "--on-error", "skip", **{f"{evil}_csv": content})
        assert "[bold]" in printed
        assert printed.replace("\n", "").isprintable()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["absent.csv"], "cannot open 'absent.csv'"),
        (["*.npy"], "no file matches"),
        (["."], "is a folder"),
        (["a.csv", "--epochs", "0"], "--epochs takes"),
        (["a.csv", "--format", "xml"], "--format: .*'csv'"),
        (["a.csv", "--dtype", "x"], "NAME=VALUE"),
        (["a.csv", "--dtype", "x=long"], "--dtype x: "),
        (["a.csv", "--fill", "x=?"], "--fill x: "),
        (["a.csv", "--features", "{"], "JSON object"),
    ],
)
def test_a_wrong_argument_is_named(run, arguments, message):
    with pytest.raises(errors.BatchfeedError, match=message):
        run("load", "q", *arguments, a_csv="x\n1\n")


@pytest.mark.parametrize("before", [2, 100_000], ids=["in one call", "in several"])
def test_a_record_that_the_queue_refuses_is_counted_from_one_over_all_files(run, create, before, monkeypatch):
    monkeypatch.setattr("batchfeed.cli.files.resuming.fingerprints.RUN_BYTES", 2**20)
    create([bf.Component("text", "text")], max_bytes=2**22)
    with pytest.raises(errors.TooLarge, match=f"record {before + 2} of the load has"):
        run("load", "q", "a.txt", "b.txt", a_txt="some short text\n" * before, b_txt="c\n" + "x" * 2**22)


def test_output_to_a_pipe_is_utf8_in_any_locale(tmp_path):
    (path := tmp_path / "names.jsonl").write_text('{"name": "Zoë"}\n', encoding="utf-8")
    environment = clean_environment() | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    command = [sys.executable, "-m", "batchfeed", "inspect", path]
    assert "Zoë" in subprocess.check_output(command, env=environment).decode()
    assert json.loads(subprocess.check_output([*command, "--json"], env=environment))["records"] == [{"name": "Zoë"}]


@pytest.mark.parametrize(
    ("given", "differs"),
    [
        ({"durable": False, "capacity": 9}, "durable"),
        ({"durable": True}, None),
        ({"kind": "fifo"}, "kind"),
        ({"min_after_dequeue": 20}, "min_after_dequeue"),
        ({"seed": 4}, "seed"),
        ({"components": [{"name": "x", "dtype": "int8"}]}, "components"),
        ({"component_types": ["int8"], "shapes": [[]], "names": ["x"]}, "components"),
        ({"capacity": 9, "seed": "3", "max_bytes": None}, None),
        ({"components": [{"name": "x", "dtype": "int64"}], "seed": 0}, None),
    ],
)
def test_the_given_part_of_a_spec_must_be_the_queues(run, create, given, differs):
    queue = create(kind="random_shuffle", capacity=9, seed=3)
    with pytest.raises(errors.SpecMismatch) if differs else nullcontext() as refused:
        run("load", "q", "a.csv", "--queue-spec", json.dumps(given), a_csv="x\n1\n")
    assert (refused and refused.value.details["fields"], queue.size()) == (([differs], 0) if differs else (None, 1))


def test_a_misspelt_field_is_refused_though_the_queue_exists(run, create):
    create()
    with pytest.raises(errors.InvalidArgument, match="durabel: is not a known field"):
        run("load", "q", "a.csv", "--queue-spec", '{"durabel": true}', a_csv="x\n1\n")


@pytest.mark.parametrize(
    ("command", "complaint", "size"),
    [
        ("get q --timeout 0 >&-", "standard output is closed", 1),
        ("put q a.jsonl --rejects - >&-", "standard output is closed", 1),
        ("put q <&-", "standard input is closed", 1),
        ("load q <&-", "standard input is closed", 1),
        ("create q --spec - <&-", "standard input is closed", 1),
        ("load q a.jsonl <&- >&- 2>&-", "", 2),
        ("get q -n 1 <&- 2>&- >got && grep -q 7 got", "", 0),
        ("inspect noted --json 2>&- | { ! grep -q ^note; }", "", 1),
    ],
)
def test_a_closed_standard_stream_loses_no_record(run, create, tmp_path, command, complaint, size):
    queue = create()
    queue.enqueue([7])
    (tmp_path / "a.jsonl").write_text("1\n")
    (tmp_path / "noted").write_text("some words\n")
    ended = subprocess.run(f"'{sys.executable}' -m batchfeed {command}", shell=True, capture_output=True, text=True)
    assert (ended.returncode, ended.stderr.count("\n")) == ((1, 1) if complaint else (0, 0)), ended.stderr
    assert (complaint in ended.stderr, queue.size()) == (True, size)


def test_a_count_with_no_checksum_is_no_position_in_a_file_that_is_now_counted_otherwise(run, client, container):
    queue = client.create_queue("q", container=container, components=[bf.Component("x", "text")])
    with queue.writer(producer="p") as writer:
        writer.put({"x": "a\n2\tb"})
    with pytest.raises(errors.SpecMismatch, match="unless --quotes is given"):
        run("load", "q", "a.tsv", "--producer", "p", a_tsv='n\tx\n1\t"a\n2\tb"\n3\tc\n')
    run("load", "q", "a.tsv", "--producer", "p", "--quotes")
    assert queue.dequeue_many(2)["x"].tolist() == ["a\n2\tb", "c"]


def test_labels_pad_with_minus_100_and_a_load_that_skips_all_fails(run, client, container):
    printed = run(
        "load", "q", "a.jsonl", "--pad", "ids=7", a_jsonl='{"ids":[1,2],"labels":[-100,2]}\n{"ids":[1],"labels":[1]}'
    )
    batch = client.queue("q", container=container).dequeue_many(2)
    assert (batch["ids"][1].tolist(), batch["labels"][1].tolist(), "--pad labels=0" in printed) == (
        [1, 7],
        [1, -100],
        True,
    )
    with pytest.raises(errors.InvalidArgument, match="every record was skipped"):
        run("load", "q", "b.jsonl", "--on-error", "skip", b_jsonl='{"ids": "a"}\n')
