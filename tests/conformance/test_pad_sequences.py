"""TFLearn's recorded `pad_sequences` cases, as options of a batch; `corrected` stands where TFLearn has a defect."""

import json
from pathlib import Path

import pytest

import batchfeed as bf
from batchfeed.errors import InvalidArgument
from tests.conformance.drivers import to_tensor

RECORDED = json.loads((Path(__file__).parent / "formats" / "transforms.json").read_text())["cases"]
CASES = [case for case in RECORDED if case["kind"] == "pad_sequences"]
SIDES = {"pre": "left", "post": "right"}
# TFLearn cuts 1.9 down to 1. batchfeed never changes a value silently.
REFUSED = {"pad_floats_to_int"}


async def pad_sequences(
    make, streamed, sequences, maxlen=None, dtype="int32", padding="post", truncating="post", value=0
):
    inner = [len(step) for row in sequences[:1] for step in row[:1] if isinstance(step, list)]
    queue = await make([bf.Component("x", dtype, [-1, *inner], value)])
    await queue.enqueue_many({"x": sequences})
    options = {"pad_to": maxlen, "too_long": "truncate"}
    options |= {"pad_side": SIDES.get(padding, padding), "truncate_side": SIDES.get(truncating, truncating)}
    if not streamed or not sequences:
        return await queue.dequeue_many(len(sequences), **options)
    async with queue.batches(len(sequences), **options) as stream:
        return await anext(stream)


@pytest.mark.parametrize("streamed", [False, True], ids=["dequeue", "stream"])
@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
async def test_pad_sequences(make, case, streamed):
    expected, call = (
        case.get("corrected", case["tflearn"]),
        pad_sequences(make, streamed, case["sequences"], **case["options"]),
    )
    if "error" in expected or case["name"] in REFUSED:
        with pytest.raises(InvalidArgument):
            await call
    else:
        assert to_tensor((await call)["x"]) == expected["output"]
