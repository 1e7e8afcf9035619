"""JSON files that are one object, and records that lie inside lists."""

import json
import math

import pyarrow as pa
import pytest

import batchfeed as bf
from batchfeed.errors import DataLoss
from tests.support.files import arrow, in_small_reads, load, loader, parquet

ROWS = [
    {"text": "Zoë", "ids": [1, 2], "y": 1.5},
    {"text": "b", "ids": [], "y": 20.25},
    {"text": "c", "ids": [3], "y": 0},
]
QUESTIONS = [{"id": "q0", "answers": [{"at": 1}, {"at": 2}]}, {"id": "q1", "answers": []}]
ARTICLES = [{"title": "T", "id": 7, "paragraphs": [{"context": "a", "qas": QUESTIONS}, {"context": "b", "qas": []}]}]
ASKED = [
    {"title": "T", "parent.id": 7, "context": "a", "id": "q0", "answers.at": [1, 2]},
    {"title": "T", "parent.id": 7, "context": "a", "id": "q1", "answers.at": []},
]


@pytest.fixture(params=[7, 2**20], ids=["in small reads", "at once"])
def read(request, tmp_path, monkeypatch):
    in_small_reads(monkeypatch, request.param)
    save = loader(tmp_path, "t.json")
    return lambda value, **options: save(value if isinstance(value, str | bytes) else json.dumps(value), **options)


@pytest.mark.parametrize("orient", ["records", "columns", "split", "index", "table", "values"])
@pytest.mark.parametrize("index", [[0, 1, 2], [9, 4, 6], ["x", "y", "z"]], ids=["plain", "shuffled", "labels"])
def test_each_layout_of_pandas_is_a_table(read, orient, index):
    frame = pytest.importorskip("pandas").DataFrame(ROWS, index)
    loaded = read(frame.to_json(orient=orient, indent=1))
    assert loaded.error is None
    if orient == "index" or (orient in ("columns", "split") and index != [0, 1, 2]):
        assert [str(record.pop("key")) for record in loaded.records] == list(map(str, index))
    if orient == "table":
        assert [record.pop("index") for record in loaded.records] == index
    names = ["c0", "c1", "c2"] if orient == "values" else list(ROWS[0])
    assert loaded.records == [dict(zip(names, row.values(), strict=True)) for row in ROWS]


@pytest.mark.parametrize(
    ("value", "records"),
    [
        ({"a": [1, 2], "x1": [[3], []]}, [{"a": 1, "x1": [3]}, {"a": 2, "x1": []}]),
        ({"ann": {"n": 1}, "bob": {"n": 2}}, [{"key": "ann", "n": 1}, {"key": "bob", "n": 2}]),
        ({"u1": "yes", "u2": "no"}, [{"key": "u1", "value": "yes"}, {"key": "u2", "value": "no"}]),
        ({"a.jpg": ["x"], "b.jpg": ["y"]}, [{"key": "a.jpg", "value": ["x"]}, {"key": "b.jpg", "value": ["y"]}]),
        ({"a": {"key": "C"}, "b": {"key": "G"}}, [{"parent.key": "a", "key": "C"}, {"parent.key": "b", "key": "G"}]),
        ({"x": {"0": 1, "1": None}}, [{"x": 1, "x.present": True}, {"x": 0, "x.present": False}]),
        ({"t": {"a1": "x", "a2": "y"}}, [{"key": "a1", "t": "x"}, {"key": "a2", "t": "y"}]),
        ({"0": {"0": 1}, "1": {"0": 2}}, [{"key": "0", "0": 1}, {"key": "1", "0": 2}]),
        ({"utt001": {"n": 1}}, [{"key": "utt001", "n": 1}]),
        ({"q": "why", "a": "so"}, [{"q": "why", "a": "so"}]),
        ({"a": [1, 2], "b": [3]}, [{"a": [1, 2], "b": [3]}]),
        ({"meta": {"id": 1}, "body": {"text": "a"}}, [{"meta.id": 1, "body.text": "a"}]),
        ({"train": [{"x": 1}], "test": [{"x": 2}]}, [{"train.x": [1], "test.x": [2]}]),
    ],
)
def test_one_object_is_a_table_only_if_it_looks_like_one(read, value, records):
    assert read(value).records == records


def test_more_entries_than_a_queue_has_components_are_keyed(tmp_path):
    loaded = loader(tmp_path, "t.json")(json.dumps({chr(0x4E00 + n): {"n": n} for n in range(1500)}))
    assert loaded.column("n") == list(range(1500))


def test_an_option_or_the_queue_can_make_the_object_one_record(read):
    value = {"ids": [1, 2], "labels": [3, 4]}
    assert "--records . takes it for one record" in read(value).notes[0]
    assert read(value, records=".").records == read(value, format="jsonl").records == [value]
    assert read(value, components=[bf.Component(name, "int64", [-1]) for name in value]).records == [value]
    nested = read({"a": {"x": 1}, "b": {"x": 2}}, components=[bf.Component("b.x", "int64")])
    assert nested.records == [{"b.x": 2}]


def test_every_cut_of_an_object_is_noticed(read):
    content = json.dumps({"a": [10, 22.5], "b": ["x", "y"]})
    for size in range(1, len(content)):
        assert isinstance(read(content[:size]).error, DataLoss)


@pytest.mark.parametrize(
    ("content", "path"),
    [
        ({"version": "1.1", "data": ARTICLES}, "paragraphs.qas"),
        ({"version": "1.1", "data": ARTICLES}, "data.paragraphs.qas"),
        (ARTICLES, "paragraphs.qas"),
        (ARTICLES[0], "paragraphs.qas"),
        (json.dumps(ARTICLES[0]) + '\n{"title": "empty"}\n', "paragraphs.qas"),
        (parquet(pa.Table.from_pylist(ARTICLES)), "paragraphs.qas"),
        (arrow(pa.Table.from_pylist(ARTICLES)), "paragraphs.qas"),
    ],
    ids=["envelope", "named envelope", "array", "object", "lines", "Parquet", "Arrow"],
)
def test_records_may_be_the_items_of_a_nested_list(read, content, path):
    loaded = read(content, records=path)
    assert (loaded.error, loaded.records) == (None, ASKED)
    assert "no items in 'qas'" in str(loaded.notes)


def test_one_of_several_lists_is_chosen_as_the_note_says(read):
    coco = {"info": {"year": 2017}, "images": [{"id": 1}], "annotations": [{"area": 0.5}, {"area": math.inf}]}
    assert "--records images gives" in read(coco).notes[0]
    loaded = read(coco, records="annotations")
    assert loaded.records == [{"info.year": 2017, "area": 0.5}, {"info.year": 2017, "area": math.inf}]
    assert "'images', which is left out" in loaded.notes[0]
    assert "no records" in str(read(coco, records="typo").error)
    assert "--records is for" in str(read("a,b\n1,2\n", format="csv", records="a").error)


WORDS = [first + second for first in "abcdefgh" for second in "abcde"] + ["key", "value"]


@pytest.mark.parametrize("rows", [5, 42])
def test_columns_of_text_under_an_index_of_words_are_not_transposed(read, rows):
    value = {name: dict.fromkeys(WORDS[:rows], name) for name in ("text", "label")}
    loaded = read(value)
    assert loaded.records == [{"key": word, "text": "text", "label": "label"} for word in WORDS[:rows]]
    assert "--layout keyed" in loaded.notes[0] and len(read(value, layout="keyed").records) == 2


def test_words_with_vectors_are_records_and_a_flag_settles_the_unclear(read):
    short, long = (dict.fromkeys(WORDS, [0.5] * size) for size in (3, 50))
    assert read(short).records == [{"key": word, "value": [0.5] * 3} for word in WORDS]
    assert "--layout columns" in read(short).notes[0]
    assert "--layout keyed" in str(read(long).error) and "--layout columns" in str(read(long).error)
    assert (read(long, layout="keyed").column("key"), len(read(long, layout="columns").column("aa"))) == (WORDS, 50)
    assert "as --layout says" in str(read({"a": [1], "b": []}, layout="columns").error)


@pytest.mark.parametrize(
    ("values", "records"),
    [
        ([{"a1": {"q": 1}, "a2": {"q": 2}}, {"a3": {"q": 3}}], [{"key": f"a{n}", "q": n} for n in (1, 2, 3)]),
        ([{"a": [1], "b": [2]}, {"a": [3], "b": []}], [{"a": [1], "b": [2]}, {"a": [3], "b": []}]),
    ],
)
@pytest.mark.parametrize("step", [1, -1])
def test_all_files_of_a_load_are_read_alike(tmp_path, values, records, step):
    paths = [tmp_path / f"{n}.json" for n in range(2)]
    for path, value in zip(paths, values, strict=True):
        path.write_text(json.dumps(value))
    assert sorted(load(*paths[::step]).records, key=str) == records


@pytest.mark.parametrize("broken", ["{\n{\n", "{\n", "[\n", '[{"a": 0}\n'])
def test_broken_first_lines_of_json_lines_can_be_skipped(read, broken):
    assert read(broken + '{"a": 1}\n{"a": 2}\n', name="t.jsonl", on_error="skip").column("a") == [1, 2]
