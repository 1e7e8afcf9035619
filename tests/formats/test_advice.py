"""An error or a note names an option only if that option settles it."""

import re
import shlex
from contextlib import closing

import pytest
import typer
from typer.testing import CliRunner

import batchfeed as bf
from batchfeed.cli.files.options import FileFlags, file_options
from batchfeed.cli.option_groups import expand_groups
from batchfeed.errors import BatchfeedError
from batchfeed.ingest.planning import dry_run, infer_queue
from batchfeed.ingest.reading import RecordStream
from tests.support.files import file_set, in_small_reads, loader, parquet

ADVICE = re.compile(
    r"--(?:dtype|fill) (?:'[^']*'|[^\s,]+)|--on-error skip|--(?:no-)?quotes|--decimal [.,]|--header-line \d+"
    r"|--survey-bytes all"
)


def options_of(flags):
    """As the command line gives them, so that the advice is tried as it is spelled."""
    app, parsed = typer.Typer(), []

    def command(*, flags: FileFlags) -> None:
        parsed.append(file_options(flags))

    app.command()(expand_groups(command))
    CliRunner().invoke(app, shlex.split(flags), catch_exceptions=False)
    return parsed[0]


def outcome(path, flags=""):
    """The number of records that `load` would store, or its error."""
    files, options = file_set(path), options_of(flags)
    try:
        queue = infer_queue(files, options, {}, print)
        dry_run(files, options, queue, print)
        with closing(RecordStream(files, options, queue)) as stream:
            return sum(map(len, stream))
    except BatchfeedError as error:
        return str(error)


def lines(usual, last):
    return "".join(f'{{"my x": {value}, "n": 1}}\n' for value in [usual] * 12 + [last])


@pytest.mark.parametrize(
    ("name", "content"),
    [
        *(("a.jsonl", lines("1", last)) for last in ["null", "0.5", '"x"', "[1]", '{"a": 1}', str(2**70)]),
        *(("a.jsonl", lines("0.5", last)) for last in ["null", str(2**53 + 1), "true"]),
        *(("a.jsonl", lines('"a"', last)) for last in ["null", '{"b64": "/w=="}']),
        ("a.jsonl", lines("true", "null")),
        *(("a.jsonl", lines("[1]", last)) for last in ["null", "[null]", "[0.5]", '[1, "x"]', "[[1], 2]", "3", '"x"']),
        ("a.jsonl", lines("[[1]]", "[[1], []]")),
        ("a.jsonl", lines('[{"c": "a"}]', '[{"c": [{"part": "a"}]}]')),
        ("a.jsonl", lines('[{"c": [{"part": "a"}]}]', '[{"c": "a"}]')),
        ("a.jsonl", lines('[{"c": "a"}]', "[{}]")),
        *(("a.csv", "x,n\n" + "1,1\n" * 12 + f"{last},1\n") for last in ["", "0.5", "x", "007", "#DIV/0!"]),
        *(("a.csv", "x,n\n" + "[1],1\n" * 12 + f"{last},1\n") for last in ["", "x", "[1 ... 2]", "[[1] 2]"]),
        ("a.csv", "x,n\n[1 ... 2],1\n"),
        ("a.tsv", "x\tn\n" + '"a ""b"""\t1\n' * 12 + '"c" d\t1\n'),
        ("a.tsv", "x\tn\n" + 'a\t1\n"b"\t1\n' * 6 + '"c\td"\t1\n'),
        ("a.parquet", parquet({"x": [[[1]]] * 12 + [[[1], []]]}, row_group_size=4)),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else value[-32:],
)
def test_each_flag_that_an_error_advises_loads_the_file(tmp_path, monkeypatch, name, content):
    """The last row lies beyond the sample, where every kind of odd value is an error."""
    monkeypatch.setattr("batchfeed.ingest.planning.SAMPLE_BYTES", 1)
    monkeypatch.setattr("batchfeed.formats.data_file.SURVEY_BYTES", 1)
    monkeypatch.setattr("batchfeed.formats.csv.tables._HEAD_BYTES", 16)
    monkeypatch.setattr("batchfeed.formats.csv.tables.WINDOW_BYTES", 24)
    in_small_reads(monkeypatch, 16)
    (path := tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    message = outcome(path)
    assert isinstance(message, str)
    flags = ADVICE.findall(message)
    assert flags or message.endswith("save it as a list")
    for flag in flags:
        assert outcome(path, flag) in ((12,) if "skip" in flag else (13, 14)), (message, flag)


@pytest.mark.parametrize(
    "content",
    [
        "a,b,c\n1,1,1\nx,2,2\n3,3,3\n4,y,4\n5,5,z\n",
        'a,b,c\n1,1,1\nx,2,2\n3,"1,234",3\n4,4,0.5\n5,5,9007199254740993\n',
        'a,b,c\n"1,234",1,1\n2,"1,234",2\n3,3,"1,234"\n',
    ],
)
def test_one_error_names_every_column_at_fault(tmp_path, content):
    (path := tmp_path / "a.csv").write_text(content)
    message = outcome(path)
    assert re.findall(r"column '(\w)'", message) == ["a", "b", "c"]
    assert outcome(path, " ".join(re.findall(r"--dtype \w=text", message))) == content.count("\n") - 1


def test_one_error_names_every_column_that_a_queue_lacks(tmp_path):
    components = [bf.Component(name, "int64") for name in "xay"]
    message = str(loader(tmp_path, "a.csv")("a,b\n1,2\n", components=components).error)
    assert "no column 'x', 'y'" in message and "--column x=COLUMN --column y=COLUMN" in message


@pytest.mark.parametrize("content", ['{"a": {"b64": "?"}}\n', "{\n"])
def test_skipping_every_record_is_an_error(tmp_path, content):
    loaded = loader(tmp_path, "a.jsonl")(content * 2, components=[bf.Component("a", "string")], on_error="skip")
    assert "every record was skipped. The first: " in str(loaded.error)
