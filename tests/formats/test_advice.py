"""An error or a note names an option only if that option settles it."""

from typing import get_args

import pytest

import batchfeed as bf
from batchfeed.schema.dtypes import DType
from tests.support.files import in_small_reads, load, loader, parquet


@pytest.mark.parametrize(
    ("name", "content", "helps"),
    [
        ("a.jsonl", '{"a": [[1, 2], [3]]}', False),
        ("a.jsonl", '{"a": [1, [2]]}', False),
        ("a.jsonl", '{"a": [1, {"b": 2}]}', False),
        ("a.jsonl", '{"a": {"shape": [3], "values": [1]}}', False),
        ("a.jsonl", '{"a": {"b64": "?"}}', False),
        ("a.csv", 'a,b\n"[[1, 2], [3]]",1\n', False),
        ("a.parquet", parquet({"a": [[[1, 2], [3]]]}), False),
        ("a.jsonl", '{"a": [1, 2, "x"]}', True),
        ("a.jsonl", '{"a": {"shape": [1], "values": [1], "dtype": "int8"}}', True),
        ("a.csv", 'a,b\n"[1, 2, true]",1\n"[1, 2, ""x""]",1\n', True),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else None,
)
def test_a_dtype_is_advised_exactly_if_one_helps(tmp_path, name, content, helps):
    read = loader(tmp_path, name)
    message = str(read(content).error)
    assert any(read(content, dtypes={"a": dtype}).error is None for dtype in get_args(DType)) == helps
    assert ("--dtype" in message, "--on-error skip" in message) == (helps, True)
    skipping = read(content, on_error="skip")
    assert skipping.error is None and skipping.progress.skipped


def test_no_dtype_is_advised_for_a_list_of_the_wrong_length(tmp_path):
    loaded = loader(tmp_path, "a.jsonl")('{"a": [1, 2]}', components=[bf.Component("a", "int64", [3])])
    assert str(loaded.error).endswith("shape [2] does not fit [3]; pass --on-error skip to leave such rows out")


def test_a_key_beyond_the_sample_is_noted_and_can_be_declared(tmp_path, monkeypatch):
    monkeypatch.setattr("batchfeed.ingest.planning.SAMPLE_BYTES", 1)
    in_small_reads(monkeypatch, 16)
    (path := tmp_path / "a.jsonl").write_text('{"a": 1}\n' * 2000 + '{"a": 1, "late": 2}\n')
    [note] = load(path).notes
    assert "no component for 'late'" in note and "--queue-spec, and give it a --fill" in note
    declared = load(path, components=[bf.Component("a", "int64"), bf.Component("late", "int64")], fill={"late": "0"})
    assert (declared.column("late"), declared.notes) == ([0] * 2000 + [2], [])
