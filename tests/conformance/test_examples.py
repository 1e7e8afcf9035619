"""Parsing gives what TensorFlow gave, for recorded cases and for files that other projects wrote."""

import base64
import hashlib
import json
from pathlib import Path

import numpy as np
import pytest

from batchfeed.errors import InvalidArgument
from batchfeed.formats.examples import parsing
from batchfeed.formats.examples.records import ExampleDecoder
from batchfeed.formats.tfrecord.files import read_tfrecords
from batchfeed.records.batch import SparseTensor
from batchfeed.schema.feature import components_of
from tests.support.features import infer_features
from tests.support.public_data import BANKING77_TRAIN
from tests.support.tensors import describe

CASES = json.loads((Path(__file__).parent / "formats/examples.json").read_text())["cases"]
PUBLIC = BANKING77_TRAIN.parent


def specs(recorded):
    """The recordings spell a string default in base64."""
    return {
        name: spec
        | ({"default_value": {"b64": spec["default_value"]}} if isinstance(spec.get("default_value"), str) else {})
        for name, spec in (recorded or {}).items()
    }


def parse(op, payloads, case):
    serialized = payloads[0] if "single" in op else payloads
    if "sequence" not in op:
        return {"features": getattr(parsing, op)(serialized, specs(case["features"]))}
    results = getattr(parsing, op)(serialized, specs(case["features"]), specs(case["sequence_features"]))
    return dict(zip(("features", "sequence_features", "lengths"), results, strict=False))


def outcome(case):
    try:
        return describe(parse(case["op"], [base64.b64decode(p) for p in case["serialized"]], case))
    except InvalidArgument:
        return "refused"


def exactly(result):
    """As text, so that 0.0 is neither -0.0 nor 0."""
    refused = result == "refused" or "error" in result
    return "refused" if refused else json.dumps({k: v for k, v in result.items() if v}, sort_keys=True)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_recorded_case(case):
    acceptable = [exactly(case[key]) for key in ("expect", "by_protobuf_rules") if key in case]
    assert exactly(outcome(case)) in acceptable


def digest(array):
    if array.dtype == object:
        return hashlib.sha256(b"".join(len(s).to_bytes(8, "little") + s for s in array.ravel())).hexdigest()
    return hashlib.sha256(np.ascontiguousarray(array).tobytes()).hexdigest()


def summary(tensor):
    if isinstance(tensor, SparseTensor):
        return summary(tensor.values) | {"shape": tensor.dense_shape.tolist(), "indices_sha256": digest(tensor.indices)}
    return {"shape": list(tensor.shape), "value_count": tensor.size, "values_sha256": digest(tensor)}


@pytest.mark.public_data
@pytest.mark.skipif(not (PUBLIC / "expected.json").exists(), reason="set PUBLIC_DATA to a folder with expected.json")
@pytest.mark.parametrize(
    "name", ["penguins.tfrecord.gz", "iris.tfrecord", "toy_columns.tfrecord", "sequences.tfrecord"]
)
def test_public_file(name):
    [case] = [case for case in json.loads((PUBLIC / "expected.json").read_text())["tfrecords"] if case["file"] == name]
    payloads = list(read_tfrecords(PUBLIC / name))
    assert hashlib.sha256(b"".join(payloads)).hexdigest() == case["records_sha256"]
    op = "parse_sequence_example" if case.get("sequence_features") else "parse_example"
    assert describe(parse(op, payloads, case), summary) == case["expect"]

    inferred = infer_features(payloads)
    assert [set(found) for found in inferred] == [set(case["features"]), set(case.get("sequence_features", ()))]
    assert len(ExampleDecoder(components_of(*inferred), *inferred).decode(payloads)) == case["record_count"]
