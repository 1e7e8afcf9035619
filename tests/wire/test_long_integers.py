"""An integer of over 64 bits in a JSON spec is judged as an integer, as it is in Python."""

import pytest

import batchfeed as bf
from tests.support.http import Http

EXACT = 2**70
INEXACT = [("float64", 2**70 + 1), ("float64", -(2**63) - 1), ("float32", 2**70 + 2**30)]


def spec(dtype="float64", **fields):
    return {"components": [{"name": "x", "dtype": dtype, "shape": [-1], **fields}]}


@pytest.mark.parametrize(("dtype", "number"), INEXACT)
def test_a_pad_value_that_would_be_rounded_is_refused(http, dtype, number):
    answer = http("PUT", "q", spec(dtype, pad_value=number))
    assert answer.problem == (400, "invalid_argument")
    assert f"pad_value: {number} would be rounded in {dtype}" in answer.json["detail"]


def test_a_pad_value_that_fits_exactly_pads(http):
    assert http("PUT", "q", spec(pad_value=EXACT)).status == 201
    assert http("POST", "q/enqueue", {"records": [{"x": [1]}, {"x": []}]}).status == 200
    assert http("POST", "q/dequeue?n=2").json["batch"]["x"] == [[1], [EXACT]]


def test_a_default_value_that_would_be_rounded_is_refused(http):
    feature = {"kind": "FixedLenFeature", "dtype": "float32", "default_value": EXACT + 1}
    assert f"{EXACT + 1} would be rounded" in http("PUT", "q", {"features": {"x": feature}}).json["detail"]


@pytest.mark.parametrize(
    ("method", "field"), [("sequence_padding", "value"), ("featurewise_zero_center", "mean")], ids=["value", "mean"]
)
def test_a_step_may_round_its_numbers(http, method, field):
    answer = http("PUT", "q", spec(data_preprocessing=[{"method": method, field: EXACT + 1}]))
    assert answer.status == 201
    assert answer.json["spec"]["components"][0]["data_preprocessing"][0][field] == EXACT


def test_statistics_may_be_rounded(http):
    http("PUT", "q", spec(data_preprocessing=[{"method": "featurewise_zero_center"}]))
    assert http("PUT", "q/statistics", {"statistics": {"x": {"mean": EXACT + 1}}}).status == 204
    assert http("GET", "q/statistics").json["statistics"] == {"x": {"mean": EXACT}}


def test_a_fill_is_not_rounded(own_server, tmp_path):
    (tmp_path / "a.jsonl").write_text('{"x": [0.5]}\n{"x": null}\n')
    server = own_server("--data-root", tmp_path)
    http, source = Http(server.port, None), {"files": "a.jsonl", "queue": "q"}
    answer = http("PUT", "/v1/sources/s", source | {"fill": {"x": [EXACT + 1]}})
    assert f"{EXACT + 1} would be rounded" in answer.json.get("detail", "")
    assert http("PUT", "/v1/sources/s", source | {"fill": {"x": [EXACT]}}).status == 201
    with bf.Client(server.url) as client:
        assert client.queue("q").dequeue_many(2)["x"].tolist() == [[0.5], [EXACT]]
    assert http("GET", "/v1/sources/s").status == 200
