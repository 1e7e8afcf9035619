import gzip
import json
import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import batchfeed as bf
from batchfeed.errors import DataLoss
from tests.support.files import in_small_reads, loader, npy, parquet, tfrecord

RECORDS = [{"a": 1, "t": "Zoë", "v": [1.5, 2]}, {"a": 2, "t": "b", "v": []}]
LINES = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)
SAVED = {
    "lines": LINES,
    "array": json.dumps(RECORDS),
    "indented array": json.dumps(RECORDS, indent=2),
    "indented values": "\n".join(json.dumps(record, indent=2) for record in RECORDS),
    "envelope": json.dumps({"version": 1, "data": RECORDS}, indent=1),
    "bom and crlf": LINES.replace("\n", "\r\n\r\n").encode("utf-8-sig"),
    "utf-16": LINES.encode("utf-16"),
    "gzip": gzip.compress(LINES.encode()),
}


@pytest.fixture
def read(tmp_path):
    return loader(tmp_path, "t.jsonl")


@pytest.mark.parametrize("how", SAVED)
@pytest.mark.parametrize("name", ["t.json", "t.JSONL", "t"])
def test_json_loads_however_it_is_saved_and_named(read, how, name):
    loaded = read(SAVED[how], name)
    assert (loaded.error, loaded.records) == (None, RECORDS)
    assert loaded.components == {"a": ("int64",), "t": ("text",), "v": ("float64", -1)}


def test_nested_objects_give_dotted_columns(read):
    loaded = read('{"m": {"id": 1}, "turns": [{"by": "a"}, {"by": "b"}]}\n{"m": {"id": 2}, "turns": []}\n')
    assert loaded.records == [{"m.id": 1, "turns.by": ["a", "b"]}, {"m.id": 2, "turns.by": []}]


def test_values_that_are_no_objects_fill_a_queue_with_one_component(read):
    assert read("[1, 2]\n[3]\n", components=[bf.Component("ids", "int32", [-1])]).column("ids") == [[1, 2], [3]]
    assert read("[[1, 2], [3]]", "t.json").column("value") == [[1, 2], [3]]


def test_the_spellings_of_enqueue_and_of_python_are_read(read):
    loaded = read('{"x": Infinity, "b": {"b64": "/w=="}}\n{"x": "-inf", "b": "a"}\n{"x": 1, "b": ""}\n')
    assert (loaded.column("x"), loaded.column("b")) == ([math.inf, -math.inf, 1], [b"\xff", b"a", b""])


@pytest.mark.parametrize(
    ("last", "message", "options", "value"),
    [
        ('{"x": "3"}', "'3' is no number", {"dtypes": {"x": "int64"}}, 3),
        ('{"x": 100000000000000000001}', "fits no integer type", {"dtypes": {"x": "text"}}, "100000000000000000001"),
    ],
)
def test_a_value_that_does_not_fit_names_its_line_and_the_option(read, last, message, options, value):
    content = '{"x": 1}\n{"x": 2}\n' + last
    error = read(content).error
    assert message in str(error)
    assert (error.details["line"], error.details["offset"]) == (3, 18)
    assert read(content, **options).column("x")[2] == value


@pytest.mark.parametrize("big", [2**53 + 1, 10**25 + 1, -(2**63) - 1])
def test_an_integer_among_floats_is_not_rounded(read, big):
    loaded = read(f'{{"x": 0.5}}\n{{"x": {big}}}\n', components=[bf.Component("x", "float64")])
    assert (loaded.records, "would be rounded" in str(loaded.error)) == ([{"x": 0.5}], True)


def test_a_bad_line_is_reported_or_skipped(read):
    content = '{"x": 1}\n{"x": \n' + "[" * 100_000 + '\n{"x": 4}\n'
    loaded = read(content)
    assert (loaded.records, type(loaded.error), loaded.error.details["offset"]) == ([{"x": 1}], DataLoss, 9)
    loaded = read(content, on_error="skip")
    assert (loaded.column("x"), loaded.progress.skipped) == ([1, 4], 2)


@pytest.mark.parametrize("values", [[{"x": 11}, {"x": 22}, {"x": 33}], [1.5, 22.25, 333.125]])
def test_every_cut_of_an_array_is_noticed_after_the_whole_values(read, values):
    content = json.dumps(values)
    ends = [len(json.dumps(values[: count + 1])) - isinstance(values[0], dict) for count in range(3)]
    for size in range(1, len(content)):
        loaded = read(content[:size], "t.json", components=[bf.Component("x", "float64")])
        assert isinstance(loaded.error, DataLoss)
        assert len(loaded.records) == sum(end <= size for end in ends)


@settings(max_examples=25)
@given(
    records=st.lists(
        st.fixed_dictionaries(
            {"i": st.lists(st.integers(0, 2**64 - 1)), "f": st.floats(allow_nan=False), "t": st.text()}
        ),
        min_size=1,
    ),
    indent=st.sampled_from(["lines", None, 1]),
    escaped=st.booleans(),
    size=st.sampled_from([5, 61, 2**20]),
)
def test_what_python_writes_is_read_back(tmp_path, records, indent, escaped, size):
    if indent == "lines":
        content = "\n".join(json.dumps(record, ensure_ascii=escaped) for record in records)
    else:
        content = json.dumps(records, indent=indent, ensure_ascii=escaped)
    components = [bf.Component("i", "uint64", [-1]), bf.Component("f", "float64"), bf.Component("t", "text")]
    with pytest.MonkeyPatch.context() as monkeypatch:
        in_small_reads(monkeypatch, size)
        loaded = loader(tmp_path, "t.json")(content, components=components)
    assert (loaded.error, loaded.records) == (None, records)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("size", [1, 4, 2**20])
def test_text_lines(read, monkeypatch, encoding, size):
    in_small_reads(monkeypatch, size)
    loaded = read("one, two \r\n\r\n  \n12\ncafé “x”\nnan".encode(encoding), "t.txt", encoding=encoding)
    assert loaded.column("text") == ["one, two ", "12", "café “x”", "nan"]


def test_text_is_text_whatever_it_says(read):
    assert read("nan\ninf\n", "t.txt").column("text") == ["nan", "inf"]


def test_a_readers_records_are_keys_and_values(read, tmp_path):
    loaded = read(b"head\na\n\n\xff\n", "t", reader={"kind": "text_line", "skip_header_lines": 1})
    assert loaded.column("value") == [b"a", b"", b"\xff"]
    assert loaded.column("key") == [f"{tmp_path}/t:{line}" for line in (2, 3, 4)]
    assert read(b"\x1f\x8b", "t", reader="whole_file", components=[bf.Component("x", "string")]).column("x") == [
        b"\x1f\x8b"
    ]
    fixed = {"kind": "fixed_length", "record_bytes": 2}
    assert read(b"aabb", "t", reader=fixed, columns=["value"]).records == [{"value": b"aa"}, {"value": b"bb"}]


@pytest.mark.parametrize(
    ("content", "message"),
    [(b"", "no records"), (b"\x89PNG\r\n\x1a\n\0\0\0\r", "--reader whole_file"), (b"\x89HDF\r\n", "HDF5")],
)
def test_what_cannot_be_read_says_why(read, content, message):
    assert message in str(read(content, "t").error)


@pytest.mark.parametrize("size", [5, 2**20])
def test_the_first_of_several_values_is_no_envelope(read, monkeypatch, size):
    in_small_reads(monkeypatch, size)
    chats = [{"turns": [{"by": "a"}, {"by": "b"}]}, {"turns": [{"by": "c"}]}]
    loaded = read("\n".join(json.dumps(chat, indent=1) for chat in chats), "t.json")
    assert loaded.records == [{"turns.by": ["a", "b"]}, {"turns.by": ["c"]}]


def test_a_column_that_is_both_dotted_and_nested_is_refused(read):
    loaded = read('{"a.b": 1, "a": {"b": 2}}\n')
    assert (loaded.records, "both dotted and nested, as 1 and 2" in str(loaded.error)) == ([], True)


INTEGER_FILES = {
    "a.jsonl": lambda number: f'{{"x": 0.5}}\n{{"x": {number}}}\n',
    "a.csv": lambda number: f"x\n0.5\n{number}\n",
    "spaced.csv": lambda number: f"x,y\n 0.5,1\n+{number},1\n" if number < 10**6 else f"x,y\n0.5 ,1\n{number} ,1\n",
    "a.npy": lambda number: npy(np.array([(1,), (number,)], [("x", np.int64)])),
    "a.parquet": lambda number: parquet({"x": [1, number]}),
    "a.tfrecord": lambda number: tfrecord([bf.make_example({"x": x}) for x in (1, number)]),
}


@pytest.mark.parametrize("name", INTEGER_FILES)
@pytest.mark.parametrize(("dtype", "number"), [("bfloat16", 50257), ("float16", 2049), ("float32", 2**24 + 1)])
def test_no_file_has_an_integer_rounded_into_a_narrow_float(read, name, dtype, number):
    features = {"features": {"x": bf.FixedLenFeature([], "int64")}} if name == "a.tfrecord" else {}
    for options in ({"dtypes": {"x": dtype}}, {"components": [bf.Component("x", dtype)], **features}):
        loaded = read(INTEGER_FILES[name](number), name, **options)
        assert (len(loaded.records), f"{number} would be rounded in {dtype}" in str(loaded.error)) == (1, True)


def test_a_float_in_a_file_is_rounded_and_a_fill_that_is_an_integer_is_not(read):
    assert read("x\n50257.0\n5.0257e4\n", "a.csv", dtypes={"x": "bfloat16"}).column("x") == [50176, 50176]
    loaded = read("x,y\n1,1\n,1\n", "a.csv", dtypes={"x": "bfloat16"}, fill={"x": "50257"})
    assert "--fill x: 50257 would be rounded" in str(loaded.error)


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv", "a.npy", "a.parquet"])
def test_only_naming_float64_allows_an_integer_to_be_rounded(read, name):
    content = INTEGER_FILES[name](2**53 + 1)
    assert "--dtype x=float64 to allow" in str(read(content, name, components=[bf.Component("x", "float64")]).error)
    assert read(content, name, dtypes={"x": "float64"}).column("x")[1] == 2**53
