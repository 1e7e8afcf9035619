"""Values that are absent, or that make no tensor. Nothing may be changed unseen."""

import csv
import io
import json
import math

import pyarrow as pa
import pytest

import batchfeed as bf
from batchfeed.ingest.planning import infer_queue
from batchfeed.schema.source import FileOptions
from tests.support.files import arrow, file_set, in_small_reads, loader, parquet, tfrecord


def as_lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def as_csv(rows):
    csv.writer(written := io.StringIO()).writerows([list(rows[0]), *(row.values() for row in rows)])
    return written.getvalue()


WRITERS = {
    "t.jsonl": as_lines,
    "absent.jsonl": lambda rows: as_lines({key: row[key] for key in row if row[key] is not None} for row in rows),
    "t.parquet": lambda rows: parquet(pa.Table.from_pylist(rows), row_group_size=1),
    "t.arrow": lambda rows: arrow(pa.Table.from_pylist(rows)),
    "t.csv": as_csv,
}


@pytest.fixture(params=[9, 2**20], ids=["in small reads", "at once"])
def read(request, tmp_path, monkeypatch):
    in_small_reads(monkeypatch, request.param)
    return lambda rows, name="t.jsonl", **options: loader(tmp_path, name)(WRITERS[name](rows), **options)


def column(*values):
    return [{"n": n, "x": value} for n, value in enumerate(values)]


@pytest.mark.parametrize("name", WRITERS)
def test_a_null_gets_a_neutral_value_and_a_companion(read, name):
    for value, neutral in [(7, 0), (True, False), ([1, 2], []), (["a"], []), *[("a", "")] * (name != "t.csv")]:
        loaded = read(column(None, value, neutral), name)
        assert (loaded.column("x"), loaded.column("x.present")) == ([neutral, value, neutral], [False, True, True])
        assert "'x.present' is false there" in str(loaded.notes)
    loaded = read(column(0.5, None), name)
    assert math.isnan(loaded.column("x")[1]) and loaded.column("x.present") == [True, False]
    loaded = read(column([1, None], [], [3]), name)
    assert (loaded.column("x"), loaded.column("x.present")) == ([[1, 0], [], [3]], [[True, False], [], [True]])


@pytest.mark.parametrize("name", WRITERS)
def test_a_fill_takes_the_place_of_a_companion(read, name):
    assert read(column(7, None), name, fill={"x": "-1"}).records == column(7, -1)
    assert read(column([7], None), name, fill={"x": "[9]"}).records == column([7], [9])
    assert read(column([7, None], None), name, fill={"x": "9"}).records == column([7, 9], [])
    assert read(column(7, None), name, columns={"y": "x"}).records[1] == {"y": 0, "y.present": False}


def test_a_queue_with_no_companion_for_a_null_refuses_it(read):
    ids, whole, each = (
        bf.Component("x", "int64", [-1]),
        bf.Component("x.present", "bool"),
        bf.Component("x.present", "bool", [-1]),
    )
    for components, value in [([ids], None), ([ids, whole], [None]), ([ids, each], None)]:
        assert ("--fill x=0" if value else "--fill 'x=[]'") in str(
            read(column([1], value), components=components).error
        )


def test_a_files_own_column_is_never_taken_for_a_companion(read):
    rows = [{"x": 1, "x.present": False}, {"x": 2, "x.present": True}]
    assert read(rows).records == rows
    assert "--fill x=0" in str(read([*rows, {"x": None, "x.present": True}]).error)


def test_parquets_footer_shows_nulls_beyond_the_sample(read, monkeypatch):
    monkeypatch.setattr("batchfeed.formats.data_file.SURVEY_BYTES", 1)
    assert read(column(1, 2, None), "t.parquet").column("x.present") == [True, True, False]


def test_a_stray_value_among_objects_is_no_record_of_absent_keys(read):
    loaded = read([{"a": 1}, {"b": 2}, 3], on_error="skip")
    assert (len(loaded.records), loaded.progress.skipped) == (2, 1)


@pytest.mark.parametrize(
    ("values", "names"),
    [
        ([[[1]], [[1, 2], [3]]], ["t.jsonl", "t.parquet", "t.csv"]),
        ([[["é"], []], []], ["t.jsonl", "t.arrow"]),
        ([[[1], None], [[2]]], ["t.jsonl", "t.parquet"]),
        ([[[0, 4, "A"]], []], ["t.jsonl"]),
        ([1, [2], {"a": None}], ["t.jsonl"]),
        ([[1], ["a"]], ["t.jsonl"]),
        ([[[{"a": 1}]]], ["t.jsonl"]),
        ([{f"word{n}": n} for n in range(20)], ["t.jsonl"]),
    ],
)
def test_a_column_that_is_no_tensor_is_kept_whole(tmp_path, values, names):
    for name in names:
        loaded = loader(tmp_path, name)(WRITERS[name](column(*values)))
        assert list(map(json.loads, loaded.column("x"))) == values
        assert "'x' is no tensor" in str(loaded.notes)


@pytest.mark.parametrize("name", WRITERS)
def test_nulls_both_for_lists_and_inside_them_stay_apart(read, name):
    loaded = read(column("[1, null]" if name == "t.csv" else [1, None], None, []), name)
    assert loaded.column("x") == ["[1, null]", "", "[]"]
    assert name == "t.csv" or loaded.column("x.present") == [True, False, True]


PARTS = [{"type": "text", "text": "What is it?"}, {"type": "image_url", "image_url": {"url": "a.png"}}]
PLAIN = {"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yes?"}]}
PICTURE = {"messages": [{"role": "user", "content": PARTS}, {"role": "assistant", "content": "A cat."}]}
ONLY_PARTS = {"messages": [{"role": "user", "content": PARTS}]}
CALL = {"messages": [{"role": "assistant", "content": None, "tool_calls": [{"function": {"arguments": {"a": 1}}}]}]}


@pytest.mark.parametrize("chats", [[PLAIN, PICTURE, CALL], [ONLY_PARTS, PLAIN], [PLAIN, ONLY_PARTS]])
@pytest.mark.parametrize("fill", [{}, {"messages.content": ""}])
def test_a_turn_whose_content_is_a_list_of_parts_is_kept(read, chats, fill):
    loaded = read(chats, fill=fill)
    contents = [[turn["content"] for turn in chat["messages"]] for chat in chats]
    assert list(map(json.loads, loaded.column("messages.content"))) == contents
    assert loaded.column("messages.role") == [[turn["role"] for turn in chat["messages"]] for chat in chats]


def test_parts_are_refused_by_a_queue_of_plain_turns_whatever_the_fill(read):
    components = [bf.Component("messages.content", "text", [-1])]
    loaded = read([PLAIN, PICTURE], components=components, fill={"messages.content": ""})
    assert (len(loaded.records), "--dtype messages.content=json" in str(loaded.error)) == (1, True)


@pytest.mark.parametrize("options", [{"dtypes": {"messages": "json"}}, {"columns": ["messages"]}])
def test_nested_objects_can_be_had_whole(read, options):
    assert list(map(json.loads, read([PLAIN, CALL], **options).column("messages"))) == [
        PLAIN["messages"],
        CALL["messages"],
    ]


@pytest.mark.parametrize("cell", ["[   0    1 ... 1198 1199]", "[0, 1, ..., 8, 9]", "[[1 ... 2]\n ...\n [3 ... 4]]"])
def test_a_list_that_numpy_has_shortened_is_an_error_at_its_line(read, cell):
    whole = "[[5]]" if "\n" in cell else "[5]"
    for cells, line in [([whole, cell, whole], 3), ([cell, cell], 2)]:
        error = read(column(*cells), "t.csv").error
        assert (error.details["line"], "lost items to '...'" in str(error)) == (line, True)
    assert read(column(whole, cell), "t.csv", dtypes={"x": "text"}).column("x") == [whole, cell]
    assert "line 4" in str(read(column("[1]", "[2]", "[1, 2, 3, ..."), "t.csv").error)


def pads(path, content, **options):
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    queue = infer_queue(file_set(path), FileOptions(**options), {}, print)
    return {component.name: component.pad_value for component in queue.components}


@pytest.mark.parametrize("name", ["t.jsonl", "t.parquet", "t.csv", "t.tfrecord"])
def test_labels_that_hold_minus_100_pad_with_it(tmp_path, name):
    rows = [
        {"ids": [1], "labels": [3], "tags": [-100], "audio": [-100], "label_ids": [0]},
        {"ids": [1, 2], "labels": [-100, -1], "tags": [0, 1], "audio": [-3, 4], "label_ids": [0, 1]},
    ]
    content = tfrecord(map(bf.make_example, rows)) if name == "t.tfrecord" else WRITERS[name](rows)
    expected = {"ids": 0, "labels": -100, "tags": -100, "audio": 0, "label_ids": 0}
    assert pads(tmp_path / name, content) == expected
    assert pads(tmp_path / name, content, pad={"labels": "0", "ids": "9"}) == expected | {"labels": 0, "ids": 9}


def test_a_pad_that_cannot_apply_is_refused(read):
    assert "--pad 'y' names no component" in str(read(column([1]), pad={"y": "1"}).error)
    assert "--pad x: " in str(read(column([1]), pad={"x": "a"}).error)
    existing = [bf.Component("x", "int64", [-1])]
    assert "the queue exists and that component pads with 0" in str(
        read(column([1]), components=existing, pad={"x": 1}).error
    )
