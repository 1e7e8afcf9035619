"""What comes late in the input: a survey finds it, and beyond the survey's limit it is an error whose advice works."""

import gzip
import json
import re
import subprocess
import sys
import tracemalloc

import pyarrow as pa
import pytest

import batchfeed as bf
from batchfeed.ingest.planning import infer_queue
from batchfeed.schema.source import FileOptions, SourceSpec
from tests.support.files import arrow, file_set, in_small_reads, load, loader, parquet, tar, tfrecord

USER = {"role": "user", "content": "hi"}
CALL = {"role": "assistant", "content": None, "tool_calls": [{"id": "c", "function": {"name": "f"}}]}
PARTS = {"role": "user", "content": [{"type": "text", "text": "see"}]}
WRITERS = {
    "t.jsonl": lambda rows: "".join(json.dumps(row) + "\n" for row in rows).encode(),
    "t.json": lambda rows: json.dumps({f"id{n:03}": row for n, row in enumerate(rows)}).encode(),
    "t.parquet": lambda rows: parquet(pa.Table.from_pylist(rows), row_group_size=4),
    "t.feather": lambda rows: arrow(pa.Table.from_pylist(rows), pa.ipc.new_file, rows=4),
    "t.tfrecord": lambda rows: tfrecord(map(bf.make_example, rows)),
}
LATE = [
    ({"a": 1, "l": [1]}, {"a": None, "l": None}),
    ({"a": 1}, {"a": 1.5}),
    ({"labels": [1, 2]}, {"labels": [-100, 2, 3]}),
    ({"tags": [1, 2]}, {"tags": [-100]}),
    ({"r": [[1, 2], [3, 4]]}, {"r": [[1, 2], [3]]}),
    ({"n": 1, "e": None}, {"n": 1, "e": "x"}),
]
LATE_IN_JSON = [
    ({"a": 1}, {"a": 1, "b": 2}),
    ({"s": "a"}, {"s": {"t": "b"}}),
    ({"s": {"t": "b"}}, {"s": "a"}),
    ({"e": []}, {"e": [[0, 4, "LOC"]]}),
    ({"m": [USER]}, {"m": [USER, CALL]}),
    ({"m": [USER]}, {"m": [PARTS, USER]}),
    ({"m": [USER]}, {"m": [USER, USER | {"weight": 1}]}),
]


@pytest.fixture(autouse=True)
def small_sample(monkeypatch):
    monkeypatch.setattr("batchfeed.ingest.planning.SAMPLE_BYTES", 1)
    monkeypatch.setattr("batchfeed.formats.csv.tables._HEAD_BYTES", 64)
    in_small_reads(monkeypatch, 32)


def saved(folder, name, rows):
    (folder / name).write_bytes(WRITERS[name](rows))
    return folder / name


def components_of(*paths, **options):
    return set(infer_queue(file_set(*paths), FileOptions(**options), {}, print).components)


@pytest.mark.parametrize(
    ("name", "usual", "late"),
    [(name, *case) for name in list(WRITERS)[:4] for case in LATE + LATE_IN_JSON * ("json" in name)],
)
def test_a_late_value_gives_the_queue_that_an_early_one_does(tmp_path, monkeypatch, name, usual, late):
    path = saved(tmp_path, name, [usual] * 20 + [late])
    loaded, components = load(path), components_of(path)
    assert (loaded.error, len(loaded.records)) == (None, 21)
    assert "left out" not in str(loaded.notes)
    monkeypatch.undo()
    assert components == components_of(saved(tmp_path, name, [late] + [usual] * 20))
    assert (load(path).records[0] | {"key": 0}) == (loaded.records[-1] | {"key": 0})


def test_every_file_of_many_is_surveyed(tmp_path):
    paths = [tmp_path / f"{n}.jsonl" for n in range(12)]
    for n, path in enumerate(paths):
        path.write_text(json.dumps({"a": None, "labels": [-100], "b": "x"} if n == 5 else {"a": 1, "labels": [1]}))
    assert load(*paths).records[5] == {"a": 0, "a.present": False, "labels": [-100], "b": "x", "b.present": True}
    assert bf.Component("labels", "int64", [-1], -100) in components_of(*paths)


def test_a_late_sample_of_a_tar_may_lack_a_member(tmp_path):
    members = [(f"{n}.{kind}", b"x") for n in range(9) for kind in ("jpg", "txt")]
    loaded = loader(tmp_path, "t.tar")(tar(members[:-1]))
    assert (loaded.column("jpg"), loaded.column("txt.present")) == ([b"x"] * 9, [True] * 8 + [False])


def test_flat_parquet_is_surveyed_by_its_footer(tmp_path):
    path, read = saved(tmp_path, "t.parquet", [{"a": 1}] * 20 + [{"a": None}]), []
    assert len(infer_queue(file_set(path), FileOptions(), {}, print, read.append).components) == 2
    assert len(read) == 1


def test_a_source_ends_its_survey_in_time(tmp_path, monkeypatch):
    path, notes = saved(tmp_path, "t.jsonl", [{"a": 1}] * 20 + [{"b": 1}]), []
    monkeypatch.setattr("batchfeed.ingest.planning._SOURCE_PASS_SECONDS", 0)
    queue = infer_queue(file_set(path), SourceSpec(files="t", queue="q", survey_bytes=2**40), {}, notes.append)
    assert [component.name for component in queue.components] == ["a"] and "a part of the input" in notes[0]


@pytest.mark.parametrize("name", ["t.jsonl", "t.parquet", "t.tfrecord"])
@pytest.mark.parametrize("on_error", ["fail", "skip"])
def test_minus_100_beyond_the_survey_is_never_padded_with_0_unasked(tmp_path, monkeypatch, name, on_error):
    monkeypatch.setattr("batchfeed.ingest.scans.MIN_FILES", 1)
    (tmp_path / "late").mkdir()
    paths = saved(tmp_path, name, [{"labels": [1, 2]}]), saved(tmp_path / "late", name, [{"labels": [-100, 2]}])
    loaded = load(*paths, survey_bytes=1, on_error=on_error)
    assert len(loaded.records) == 1 and re.findall(r"--pad labels=(-?\d+)", str(loaded.error)) == ["-100", "0"]
    for pad in (-100, 0):
        assert len(load(*paths, survey_bytes=1, pad={"labels": pad}).column("labels")) == 2
    theirs = load(*paths, components=[bf.Component("labels", "int64", [-1])])
    assert theirs.error is None and "pads it with 0" in theirs.notes[0]


@pytest.mark.parametrize("name", ["t.jsonl", "t.parquet", "t.feather"])
def test_a_column_whose_first_value_is_beyond_the_survey_is_an_error(tmp_path, name):
    rows = [{"n": 1, "e": None}] * 20 + [{"n": 1, "e": [[0, 4], [1]]}]
    assert load(saved(tmp_path, name, rows[:-1]), survey_bytes=1).column("n") == [1] * 20
    loaded = load(path := saved(tmp_path, name, rows), survey_bytes=1, on_error="skip")
    assert "no component for 'e'" in str(loaded.error) and "--dtype e=json keeps it" in str(loaded.notes)
    assert load(path, survey_bytes=1, columns=["n"]).column("n") == [1] * 21
    assert load(path, survey_bytes=1, dtypes={"e": "json"}, fill={"e": ""}).column("e")[-1] == "[[0, 4], [1]]"
    theirs = load(path, components=[bf.Component("n", "int64")])
    assert theirs.error is None and "'e', so that is left out" in theirs.notes[0]


def test_tool_calls_beyond_the_survey_are_an_error_that_advises_json(tmp_path):
    path = saved(tmp_path, "t.jsonl", [{"m": [USER]}] * 20 + [{"m": [CALL]}])
    assert "--survey-bytes all or --dtype m=json" in str(load(path, survey_bytes=1).error)
    assert json.loads(load(path, survey_bytes=1, dtypes={"m": "json"}).column("m")[-1]) == [CALL]


def test_the_fill_that_is_advised_for_a_null_list_is_the_empty_one(tmp_path):
    path = saved(tmp_path, "t.jsonl", [{"l": [1]}] * 20 + [{"l": None}])
    assert "--fill 'l=[]'" in str(load(path, survey_bytes=1).error)
    assert load(path, survey_bytes=1, fill={"l": "[]"}).column("l")[-1] == []
    assert "--on-error" not in load(path, survey_bytes=1, on_error="skip").progress.first_skipped


@pytest.mark.parametrize("late", [['"Open', "mid", 'close"', '"Whole."'], ['"Go," he said.']])
@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_late_marks_have_a_say_in_the_quoting(tmp_path, monkeypatch, late, pack):
    monkeypatch.setattr("batchfeed.formats.csv.tables.WINDOW_BYTES", 64)
    sentences = ['"He said ""no"" to it."'] + ["Hi there."] * 30 + late
    content = pack(("n\tsentence\tup\n" + "".join(f"1\t{each}\t2\n" for each in sentences)).encode())
    read = loader(tmp_path, "t.tsv")
    assert read(content).column("sentence") == sentences
    assert "--no-quotes" in str(read(content, survey_bytes=1).error)
    assert read(content, survey_bytes=1, quotes=False).column("sentence") == sentences
    if len(late) > 1:
        assert "line 33" in str(read(content, survey_bytes=1, on_error="skip").error)
        assert len(read(content, survey_bytes=1, quotes=True).column("sentence")) == 33


def test_a_late_cell_of_several_lines_leaves_a_quoted_table_quoted(tmp_path, monkeypatch):
    monkeypatch.setattr("batchfeed.formats.csv.tables.WINDOW_BYTES", 64)
    content = 'n\tx\n1\t"a ""b"""\n' + "1\tHi there.\n" * 99 + '1\t"two\nlines"\n'
    for survey_bytes in (None, 1):
        assert loader(tmp_path, "t.tsv")(content, survey_bytes=survey_bytes).column("x")[::100] == [
            'a "b"',
            "two\nlines",
        ]


def test_reading_csv_imports_neither_pandas_nor_protobuf(tmp_path):
    (tmp_path / "t.csv").write_text('a,b,c,d,\n1,x,true,[1],\n\na,b,c,d,\n,"y,z",false,[],\n2.5,x,true,[2],\n')
    program = (
        "import sys, batchfeed.cli.files.loading; from batchfeed.cli.files.inspection import FileOptions, run_inspect;"
        "run_inspect(sys.argv[1:], FileOptions(), 0, True, False);"
        "print({'pandas', 'google.protobuf'} & set(sys.modules))"
    )
    output = subprocess.check_output([sys.executable, "-c", program, tmp_path / "t.csv"], text=True)
    assert "3 records" in output and output.endswith("set()\n")


def test_a_note_that_every_file_has_is_given_for_a_few(tmp_path):
    paths, notes = [tmp_path / f"{n}.json" for n in range(30)], {}
    for path in paths:
        path.write_text('{"a": [1, 2]}')
    infer_queue(file_set(*paths), FileOptions(), {}, notes.setdefault)
    assert len(notes) == 9 and "more files have notes like these" in notes


def test_minus_100_beyond_the_survey_gets_a_note_in_a_list_of_another_name(tmp_path):
    path = saved(tmp_path, "t.jsonl", [{"tags": [1], "audio": [1]}] * 9 + [{"tags": [-100], "audio": [-100, -3]}])
    assert re.findall(r"column '(\w+)' holds -100", str(load(path, survey_bytes=1).notes)) == ["tags"]


def test_a_surveys_memory_does_not_grow_with_the_file(tmp_path, monkeypatch):
    in_small_reads(monkeypatch, 2**14)
    peaks = []
    for count in (100, 1000):
        path = saved(tmp_path, "t.jsonl", [{"a": "x" * 2000}] * count + [{"late": 1}])
        tracemalloc.start()
        assert len(components_of(path)) == 4
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < peaks[0] + 2**18
