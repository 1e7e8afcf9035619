"""A small file of each kind that people train on, against its right records."""

import base64
import json
from pathlib import Path

import pytest

from tests.support.files import load

FOLDER = Path(__file__).with_name("cases")
EXPECTED = json.loads((FOLDER / "expected.json").read_text())
OPTIONS = {"squad-nesting-a.json": {"records": "paragraphs.qas"}, "elided-list-a.csv": {"on_error": "skip"}}


def restored(record, name, like):
    """The file's value, from a component and its companion, or from JSON text."""
    value, present = record[name], record.get(f"{name}.present", True)
    if isinstance(present, list):
        return [item if is_there else None for item, is_there in zip(value, present, strict=True)]
    return None if not present else json.loads(value) if isinstance(like, list) and isinstance(value, str) else value


@pytest.mark.parametrize("name", EXPECTED)
def test_a_case_gives_its_records(name):
    loaded, case = load(FOLDER / name, **OPTIONS.get(name, {})), EXPECTED[name]
    assert loaded.error is None
    for record, expected in zip(loaded.records, case["records"], strict=True):
        found = {key: restored(record, key, expected.get(key)) for key in record if not key.endswith(".present")}
        for key in case.get("base64", ()):
            found[key] = base64.b64encode(found[key].encode() if key == "cls" else found[key]).decode()
        assert found == expected
