import base64
import io

import numpy as np
import pytest

import batchfeed as bf
from batchfeed.schema.dtypes import numpy_dtype

Image = pytest.importorskip("PIL.Image")

RGB = np.random.default_rng(0).integers(0, 256, (10, 12, 3), np.uint8)
RGB[0, :2, 0] = 0, 255


@pytest.fixture
def preview(create, http):
    def preview(dtype, value, count=1):
        create([bf.Component("x", dtype, None)]).enqueue_many([[value]] * count)
        return [record["values"][0] for record in http("GET", "q/preview").json["records"]]

    return preview


def opened(value):
    return Image.open(io.BytesIO(base64.b64decode(value["image"].partition(",")[2])))


@pytest.mark.parametrize(
    ("array", "shown"),
    [
        (RGB, RGB),
        (RGB.transpose(2, 0, 1) / np.float32(127.5) - 1, RGB),
        (RGB[..., 0].astype(numpy_dtype("bfloat16")), RGB[..., 0]),
        (np.full((8, 8), np.nan, np.float32), np.zeros((8, 8))),
        (np.ones((4000, 2000), np.uint8), np.full((96, 48), 255)),
        (np.eye(8, dtype=np.uint8), 255 * np.eye(8)),
    ],
    ids=["rgb", "channels first", "grey", "nan", "huge", "mask"],
)
def test_an_array_in_the_shape_of_a_picture_gets_a_thumbnail(preview, array, shown):
    [value] = preview(array.dtype.name, array)
    assert value["shape"] == list(array.shape)
    np.testing.assert_array_equal(opened(value), shown)


@pytest.mark.parametrize(
    ("dtype", "value", "text"),
    [
        ("uint64", 2**64 - 1, "18446744073709551615"),
        ("float32", [0.1, np.inf], "[0.1, inf]"),
        ("int8", np.zeros((0, 9, 3), np.int8), "[]"),
        ("int8", np.zeros(10**6, np.int8), f"[{'0, ' * 16}…]"),
        ("text", "a" + "é" * 10**6, "a" + "é" * 199 + "…"),
        ("text", ["a", ""], '["a", ""]'),
        ("string", b"\xffa", r"\xffa"),
        ("string", b"<svg onload='x'/>", "<svg onload='x'/>"),
    ],
    ids=range(8),
)
def test_other_values_show_their_beginning(preview, dtype, value, text):
    [shown] = preview(dtype, value)
    assert (shown["text"], shown["image"]) == (text, None)


def test_encoded_pictures_are_passed_on_until_the_answer_is_large(preview):
    file = io.BytesIO()
    Image.fromarray(RGB).save(file, "JPEG")
    first, second = preview("string", file.getvalue() + bytes(2 * 2**20), count=2)
    assert opened(first).size == (12, 10)
    assert (second["image"], second["text"]) == (None, first["text"])
    assert (first["image_left_out"], second["image_left_out"]) == (False, True)
