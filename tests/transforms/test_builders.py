import json
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import batchfeed as bf
from batchfeed.errors import InvalidArgument
from tests.support.inputs import cifar, image, pixels

P, A, S = bf.ImagePreprocessing, bf.ImageAugmentation, bf.SequencePreprocessing


def test_a_spec_without_pipelines_has_no_trace_of_them():
    spec = bf.QueueSpec(components=[bf.input_data([3], name="x", data_preprocessing=P())])
    assert spec == bf.QueueSpec(components=[bf.Component("x", "float32", [3])])
    assert "fit_records" not in spec.model_dump()
    assert spec.model_dump()["components"] == ({"name": "x", "dtype": "float32", "shape": (3,), "pad_value": 0.0},)


def test_steps_survive_json_and_rebuild_their_builder():
    component = cifar()
    assert bf.Component.parse(json.loads(component.model_dump_json())) == component
    assert tuple(P(component.data_preprocessing)) == component.data_preprocessing
    assert list(A([{"method": "random_flip_updown"}])) == list(A().add_random_flip_updown())


def test_a_placeholder_gives_the_shape_dtype_and_name():
    bare = bf.Component("x", "uint8", [8, 8, 3], pad_value=7)
    component = bf.input_data(
        placeholder=bare, data_preprocessing=P().add_crop_center((2, 3)).add_image_normalization()
    )
    assert component.placeholder == bare
    assert component.delivered() == bf.Component("x", "float32", [2, 3, 3], pad_value=7)
    with pytest.raises(InvalidArgument, match="not the placeholder's"):
        bf.input_data([4], placeholder=bare)


def test_repeated_default_names_are_numbered_within_a_queue():
    inputs = bf.FIFOQueue([bf.input_data([1]), cifar(), bf.input_data([2]), bf.input_data([3])]).inputs
    assert inputs.names == ["InputData", "x", "InputData_1", "InputData_2"]
    assert inputs["x"] == inputs[1] == cifar()
    assert inputs["InputData_2"].shape == (3,)


@pytest.mark.parametrize(
    ("declare", "cause"),
    [
        (lambda: image(preprocessing=P().add_crop_center((9, 8))), r"crop of \[9, 8\] is larger than .* \[8, 8\]"),
        (lambda: image((None, 4), augmentation=A().add_random_crop((9, 9), 2)), "larger than .* padded by 2"),
        (lambda: image((8, 8), P().add_crop_center((9, 9)), A().add_random_crop((9, 9), 1)), "without augmentation"),
        (lambda: image((64, 64, 3), P().add_zca_whitening()), "12288 x 12288 matrix"),
        (lambda: image((None, 8), P().add_zca_whitening()), "fixed shape"),
        (lambda: image((8, 8), P().add_zca_whitening(), A().add_random_crop((4, 4))), "crop or resize before it"),
        (lambda: image((2, 2), P().add_zca_whitening(np.eye(3))), r"needs \[4, 4\]"),
        (lambda: P().add_zca_whitening(np.eye(200)), "set_statistics"),
        (lambda: image(preprocessing=P().add_featurewise_zero_center([1, 2])), r"shape \[2\] does not fit"),
        (lambda: image((None,), P().add_featurewise_zero_center([1, 2])), "does not fit"),
        (lambda: image((None,), P().add_featurewise_stdnorm(per_feature=True)), "last axis of fixed size"),
        (lambda: image((), P().add_featurewise_stdnorm(per_feature=True)), "last axis of fixed size"),
        (lambda: image((8, 8, None), P().add_featurewise_stdnorm(per_channel=True)), "last axis of fixed size"),
        (lambda: image((8,), P().add_featurewise_stdnorm(per_channel=True)), "per_channel is for images"),
        (lambda: P().add_featurewise_stdnorm(per_channel=True, per_feature=True), "not both"),
        (lambda: image(preprocessing=P().add_featurewise_stdnorm(-1)), "negative"),
        (lambda: P().add_featurewise_zero_center(float("nan")), "finite"),
        (lambda: P().add_featurewise_zero_center([[1], [1, 2]]), "finite number or an array"),
        (lambda: image((8,), augmentation=A().add_random_flip_updown()), "needs .height, width."),
        (lambda: image((), P().add_samplewise_stdnorm()), "too few axes"),
        (lambda: image((8,), P().add_image_normalization(), dtype="text"), "needs numbers"),
        (lambda: image((None, None, 3), P().add_resize((60_000, 60_000))), "over the limit"),
        (lambda: image(augmentation=A().add_random_crop((2, 2), padding=60_000)), "over the limit"),
        (lambda: image((None,), S().add_sequence_padding(2**30)), "over the limit"),
        (lambda: image((8,), S().add_sequence_padding(4)), "variable first axis"),
        (lambda: image((None,), S().add_sequence_padding().add_sequence_padding()), "once"),
        (lambda: image((None,), S().add_sequence_padding(value=-1)), "-1 does not fit uint8"),
        (lambda: image((None,), S().add_samplewise_stdnorm().add_sequence_padding(dtype="int8")), "must come before"),
        (lambda: image(preprocessing=A().add_random_blur()), "data_preprocessing.*random_blur"),
        (lambda: bf.Component("x", "uint8", None, data_preprocessing=P().add_blur()), "declared shape"),
        (lambda: P([{"method": "custom", "name": "f", "function": "print"}]), "callable"),
        (lambda: P().add_custom_preprocessing("print"), "expected a function"),
        (lambda: P().add_featurewise_stdnorm().apply(pixels(1, 2, 2)), r"need the statistics \['std'\]"),
        (lambda: P().add_featurewise_stdnorm().apply(pixels(1, 2, 2), np.ones(2)), "need the statistics"),
        (lambda: P().add_featurewise_stdnorm().fit([]), "no records"),
    ],
)
def test_what_cannot_work_is_refused_with_the_reason(declare, cause):
    with pytest.raises(InvalidArgument, match=cause):
        declare()


def test_the_callers_array_is_left_alone():
    images = pixels(4, 5, 5, 3).astype(np.float32)
    before = images.copy()
    P().add_samplewise_zero_center().add_blur().apply(images)
    A().add_random_flip_leftright().apply(images, seed=0)
    np.testing.assert_array_equal(images, before)


def test_each_statistic_is_fitted_on_what_reaches_it_and_leaves_out_what_is_not_finite():
    steps = P().add_featurewise_zero_center().add_featurewise_stdnorm(2).add_featurewise_zero_center(per_feature=True)
    fitted = steps.fit(np.array([[1, 10], [3, np.nan], [np.inf, 30]], np.float32))
    assert {name: value.tolist() for name, value in fitted.items()} == {"mean": 11, "mean_2": [-4.5, 4.5]}


def test_statistics_over_many_runs_keep_their_precision():
    values = 1e9 + np.random.default_rng(0).normal(size=(5, 2**19)) + np.arange(5)[:, None]
    fitted = bf.DataPreprocessing().add_featurewise_stdnorm().fit(values)
    assert fitted["std"] == pytest.approx(values.std(), rel=1e-6)


def test_whitened_records_are_uncorrelated():
    random = np.random.default_rng(0)
    records = random.normal(size=(500, 6)) @ random.normal(size=(6, 6))
    steps = bf.DataPreprocessing().add_featurewise_zero_center(per_feature=True).add_zca_whitening()
    np.testing.assert_allclose(np.cov(steps.apply(records, steps.fit(records)).T, bias=True), np.eye(6), atol=1e-4)


@pytest.mark.parametrize(("count", "epsilon", "warns"), [(5, 1e-8, True), (6, 1e-8, False), (5, 0.1, False)])
def test_whitening_on_too_few_records_is_warned_of(caplog, count, epsilon, warns):
    P().add_zca_whitening(epsilon=epsilon).fit(pixels(count, 2, 3))
    assert ("fitted on 5 records of 6 values" in caplog.text, bool(caplog.records)) == (warns, warns)


@pytest.mark.parametrize("kind", ["samplewise", "featurewise"])
@pytest.mark.parametrize("method", ["zero_center", "stdnorm"])
def test_a_grey_image_has_one_channel_with_or_without_an_axis_for_it(kind, method):
    grey, steps = pixels(4, 3, 5), getattr(P(), f"add_{kind}_{method}")(per_channel=True)
    with_axis = steps.apply(grey[..., None], steps.fit(grey[..., None]))
    np.testing.assert_allclose(steps.apply(grey, steps.fit(grey)), with_axis[..., 0], rtol=1e-6)
    assert image((None, None), steps).delivered().shape == (-1, -1)


@pytest.mark.parametrize("dtype", ["bool", "uint8", "float16", "int64"])
@pytest.mark.parametrize("channels", [(), (1,), (3,)])
def test_a_crop_is_a_window_of_the_padded_image(dtype, channels):
    images = (pixels(20, 3, 4, *channels) % 100).astype(dtype)
    padded = np.pad(images, [(0, 0), (1, 1), (1, 1), *[(0, 0)] * len(channels)])
    crops = A().add_random_crop((4, 3), padding=1).apply(images, seed=0)
    assert crops.dtype == dtype
    for crop, whole in zip(crops, padded, strict=True):
        assert any(np.array_equal(crop, whole[top : top + 4, left : left + 3]) for top, left in np.ndindex(2, 4))


def test_resizing():
    steps = np.array([[[0, 100], [0, 100]]], np.uint8)
    assert P().add_resize((1, 4), "nearest").apply(steps).tolist() == [[[0, 0, 100, 100]]]
    for dtype in ("uint8", "int16", "float32"):
        assert P().resize(1, 4).apply(steps.astype(dtype)).tolist() == [[[0, 25, 75, 100]]]
    colours = np.broadcast_to(np.uint8([10, 20, 30, 40]), (1, 5, 7, 4))
    assert (P().add_resize((3, 2), "bicubic").apply(colours) == [10, 20, 30, 40]).all()


def test_a_blur_keeps_the_channels_apart_and_the_total():
    spot = np.zeros((1, 9, 9, 2), np.float32)
    spot[0, 4, 4, 0] = 1
    [blurred] = P().add_blur(1).apply(spot)
    assert blurred.sum(axis=(0, 1)) == pytest.approx([1, 0])
    assert blurred[4, 4, 0] == pytest.approx(1 / (2 * np.pi), rel=1e-3)


AUGMENTATION = [
    *A().add_random_crop((3, 3), 1).add_random_flip_leftright().add_random_flip_updown(),
    *A().add_random_90degrees_rotation([0, 2]).add_random_rotation().add_random_blur(),
]
PREPROCESSING = [
    *P().add_crop_center((2, 3)).add_resize((3, 4)).add_resize((4, 3), "nearest").add_blur(),
    *P().add_image_normalization().add_samplewise_zero_center(True).add_samplewise_stdnorm(),
    *P().add_featurewise_zero_center(3).add_featurewise_stdnorm(2),
]


@settings(max_examples=150)
@given(
    dtype=st.sampled_from(["bool", "uint8", "int16", "int64", "uint64", "float16", "bfloat16", "float32", "float64"]),
    channels=st.sampled_from([(), (1,), (3,), (5,)]),
    sizes=st.lists(st.tuples(st.integers(0, 5), st.integers(0, 5)), max_size=4),
    augmentation=st.lists(st.sampled_from(AUGMENTATION), max_size=3),
    preprocessing=st.lists(st.sampled_from(PREPROCESSING), max_size=3),
)
async def test_whatever_a_queue_takes_comes_out_as_declared(dtype, channels, sizes, augmentation, preprocessing):
    try:
        component = image((None, None, *channels), preprocessing, augmentation, dtype)
    except InvalidArgument:
        return
    queue, taken = bf.FIFOQueue([component], seed=1), []
    for size in sizes:
        record = pixels(*size, *channels) >> (7 if dtype == "bool" else 0)
        try:
            await queue.enqueue({"x": record})
            taken.append(record)
        except InvalidArgument:
            assert min(size) < 3
    alone = bf.FIFOQueue([component], seed=1)
    await alone.enqueue_many({"x": taken})
    batch, declared = await queue.dequeue_many(len(taken), training=True), component.delivered(training=True)
    assert batch["x"].dtype.name == declared.dtype
    assert all(size in (None, real) for size, real in zip(declared.batch_shape, batch["x"].shape, strict=True))
    for row in batch.rows("x"):
        np.testing.assert_array_equal(row, (await alone.dequeue(training=True))["x"])


def test_imaging_libraries_load_only_when_their_steps_run():
    program = """
import sys, numpy, batchfeed as bf
bf.FIFOQueue([bf.input_data([4, 4], data_preprocessing=bf.ImagePreprocessing().add_resize((2, 2)).add_blur())])
bf.ImageAugmentation().add_random_crop((2, 2)).apply(numpy.ones((1, 4, 4)))
assert not {"scipy", "PIL"} & sys.modules.keys()
sys.modules["scipy"] = None
bf.ImagePreprocessing().add_blur().apply(numpy.ones((1, 4, 4)))
"""
    error = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stderr
    assert "[images]" in error.splitlines()[-1]


def test_steps_on_a_generator_that_refills_one_array_see_each_of_its_values():
    def refilled():
        scratch = np.zeros(2, np.float32)
        for scratch[:] in range(3):
            yield scratch

    steps = bf.DataPreprocessing()
    steps.add_featurewise_zero_center(mean=1.0)
    assert np.asarray(steps.apply(refilled())).tolist() == [[-1, -1], [0, 0], [1, 1]]
