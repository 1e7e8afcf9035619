"""A record that its component's steps cannot take is a bad record of its file, like any other."""

import json

import pytest

import batchfeed as bf
from batchfeed.formats.examples.writing import make_example
from tests.support.files import load, tfrecord

FILES = {
    "a.jsonl": (lambda rows: "".join(json.dumps({"x": row}) + "\n" for row in rows).encode(), "line 2"),
    "a.tfrecord": (lambda rows: tfrecord([make_example({"x": row}) for row in rows]), "record 2"),
}


@pytest.mark.parametrize("name", FILES)
def test_it_is_named_by_its_place_and_can_be_skipped(tmp_path, name):
    write, place = FILES[name]
    (tmp_path / name).write_bytes(write([[1], [2, 300], [3], [400], [5]]))
    steps = bf.SequencePreprocessing().add_sequence_padding(dtype="uint8")
    components = [bf.input_data([None, None], dtype="int64", data_preprocessing=steps, name="x")]

    failed = load(tmp_path / name, components=components)
    assert failed.records == [{"x": [1]}]
    assert place in str(failed.error) and "300 does not fit uint8" in str(failed.error)

    skipped = load(tmp_path / name, components=components, on_error="skip")
    assert (skipped.column("x"), skipped.progress.skipped, skipped.error) == ([[1], [3], [5]], 2, None)
