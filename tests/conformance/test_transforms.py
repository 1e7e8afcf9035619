"""The cases in transforms.json were recorded from TFLearn; `corrected` stands where TFLearn has a defect."""

import json
from pathlib import Path

import numpy as np
import pytest

import batchfeed as bf
from batchfeed.errors import InvalidArgument

CASES = json.loads((Path(__file__).parent / "formats" / "transforms.json").read_text())["cases"]


def cases(kind):
    return pytest.mark.parametrize("case", [c for c in CASES if c["kind"] == kind], ids=lambda case: case["name"])


def array(recorded):
    return np.array(recorded["values"], recorded["dtype"]).reshape(recorded["shape"])


def build(builder, steps):
    for step in steps:
        getattr(builder, f"add_{step['method']}")(**{k: v for k, v in step.items() if k not in ("method", "draws")})
    return builder


async def check(case, call):
    expected = case.get("corrected", case["tflearn"])
    if "error" in expected:
        with pytest.raises(InvalidArgument):
            await call
        return
    output, wanted = await call, array(expected["output"])
    assert output.shape == wanted.shape
    if wanted.dtype.kind == "f":
        assert output.dtype == np.float32
        np.testing.assert_allclose(output, wanted, rtol=1e-4, atol=1e-4)
    else:
        assert output.dtype == wanted.dtype
        assert np.abs(output.astype(object) - wanted).max(initial=0) <= ("rotation" in case["name"])


def test_every_case_is_of_a_kind_that_is_run():
    assert len(CASES) == 83
    assert {case["kind"] for case in CASES} == {"preprocessing", "augmentation", "pad_sequences", "input_data"}


@cases("preprocessing")
async def test_preprocessing_in_a_queue(make, case):
    async def deliver():
        given, steps = array(case["input"]), build(getattr(bf, case["class"])(), case["steps"])
        first = array(case["fit"]) if "fit" in case else given[:0]
        component = bf.input_data(given.shape[1:], dtype=given.dtype, data_preprocessing=steps, name="x")
        queue = await make([component], fit_records=len(first) or 1)
        for part in np.array_split(first, len(first) if case.get("fit_streamed") else 1):
            await queue.enqueue_many({"x": part})
        await queue.enqueue_many({"x": given})
        output = (await queue.dequeue_many(len(first) + len(given)))["x"][len(first) :]
        for name, value in (await queue.statistics()).get("x", {}).items():
            wanted = array(case.get("corrected", case["tflearn"])["statistics"][name])
            np.testing.assert_allclose(value, wanted, rtol=1e-4, atol=1e-4, strict=True)
        return output

    await check(case, deliver())


@cases("preprocessing")
async def test_preprocessing_with_no_queue(case):
    async def apply():
        steps = build(getattr(bf, case["class"])(), case["steps"])
        return steps.apply(array(case["input"]), steps.fit(array(case["fit"])) if "fit" in case else None)

    await check(case, apply())


@cases("augmentation")
async def test_augmentation(case, monkeypatch):
    def recorded(step, key, ids):
        draws = next((each["draws"] for each in case["steps"] if each["method"] == step.method), None)
        if step.method == "random_crop":  # Its choice is a part of the places that there are.
            places = np.array(case["input"]["shape"][1:3]) + 2 * step.padding - step.crop_shape + 1
            return ((np.array(draws) + 0.5) / places)[ids]
        return draws and np.array([np.nan if draw is None else draw for draw in draws])[ids]

    async def deliver():
        given = array(case["input"])
        component = bf.input_data(
            given.shape[1:],
            dtype=given.dtype,
            data_augmentation=build(getattr(bf, case["class"])(), case["steps"]),
            data_preprocessing=build(bf.ImagePreprocessing(), case.get("then_preprocessing", [])),
        )
        queue = bf.FIFOQueue([component])
        await queue.enqueue_many({"InputData": given})
        return (await queue.dequeue_many(len(given), training=True))["InputData"]

    monkeypatch.setattr("batchfeed.transforms.run.choose", recorded)
    await check(case, deliver())


@pytest.mark.parametrize("queued", [False, True], ids=["no_queue", "queue"])
@cases("pad_sequences")
async def test_sequence_padding(case, queued):
    async def pad():
        rows = case["sequences"]
        steps = bf.SequencePreprocessing().add_sequence_padding(**{"dtype": "int32", **case["options"]})
        if not queued:
            return steps.apply(rows)
        first = np.array(rows[0] if rows and rows[0] else [0])
        queue = bf.FIFOQueue([bf.input_data([None, None, *first.shape[1:]], None, first.dtype, steps, name="x")])
        await queue.enqueue_many({"x": rows})
        return (await queue.dequeue_many(len(rows)))["x"]

    await check(case, pad())


@cases("input_data")
def test_input_data(case):
    expected = case.get("corrected", case["tflearn"])
    if "error" in expected:
        with pytest.raises(InvalidArgument):
            bf.input_data(**case["options"])
    else:
        component = bf.input_data(**case["options"])
        assert {"shape": list(component.batch_shape), "dtype": component.dtype} == expected
