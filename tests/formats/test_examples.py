import io
import os
import random
from collections import namedtuple
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import batchfeed as bf
from batchfeed.errors import InvalidArgument
from tests.support.features import infer_features

VALUES = {
    "int64": st.integers(-(2**63), 2**63 - 1),
    "float32": st.floats(width=32, allow_nan=False),
    "string": st.binary(max_size=5),
}
LISTS = {dtype: st.lists(values, max_size=4) for dtype, values in VALUES.items()}
VARIABLE = {dtype: bf.VarLenFeature(dtype) for dtype in VALUES}


def rows_of(sparse):
    return [row[:length].tolist() for row, length in zip(sparse.to_padded(), sparse.row_lengths(), strict=True)]


def picture(pixels, kind="PNG"):
    file = io.BytesIO()
    (pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)).save(file, kind)
    return file.getvalue()


def decoded(how, *strings):
    serialized = [bf.make_example({"x": string}) for string in strings]
    return bf.parse_example(serialized, {"x": bf.FixedLenFeature([], "string", decode=how)})["x"]


@given(st.lists(st.fixed_dictionaries({}, optional=LISTS), max_size=5), st.sampled_from([1, 8]))
def test_examples_come_back(records, copies):
    parsed = bf.parse_example(map(bf.make_example, records * copies), VARIABLE)
    for name in VARIABLE:
        assert rows_of(parsed[name]) == [record.get(name, []) for record in records * copies]


@given(st.sampled_from(list(VALUES)), st.data(), st.sampled_from([1, 8]))
def test_feature_lists_come_back(dtype, data, copies):
    records = data.draw(st.lists(st.lists(LISTS[dtype], max_size=3), max_size=3)) * copies
    serialized = [bf.make_sequence_example({"n": n}, {"s": steps}) for n, steps in enumerate(records)]
    context, lists, _ = bf.parse_sequence_example(
        serialized, {"n": bf.FixedLenFeature([], "int64")}, {"s": VARIABLE[dtype]}
    )
    assert context["n"].tolist() == list(range(len(records)))
    assert list(zip(lists["s"].indices.tolist(), lists["s"].values.tolist(), strict=True)) == [
        ([row, step, place], value)
        for row, steps in enumerate(records)
        for step, values in enumerate(steps)
        for place, value in enumerate(values)
    ]


def test_entries_whose_missing_and_doubled_values_cancel_out_are_not_mixed_up():
    five = bytes.fromhex("12051a030a0105")
    entries = [b"\x0a\x05int64", b"\x0a\x01b" + five + five]
    features = b"".join(b"\x0a" + bytes([len(entry)]) + entry for entry in entries)
    assert rows_of(bf.parse_example([b"\x0a" + bytes([len(features)]) + features] * 8, VARIABLE)["int64"]) == [[]] * 8


def test_a_fuzzed_example_is_read_or_refused_and_spares_its_neighbours():
    generator, values = random.Random(2), {"int64": [1, -1, 300], "float32": [0.5], "string": ["ab", ""]}
    sound = bf.make_sequence_example(values, {name: [own, [], own] for name, own in values.items()})
    features = VARIABLE | {"float32": bf.FixedLenFeature([], "float32", 7)}
    refused = 0
    for _ in range(rounds := int(os.environ.get("FUZZ_ROUNDS", 400))):
        changed, at = bytearray(sound), generator.randrange(len(sound))
        new = bytes([generator.choice([0, 2, 8, 10, 18, 26, generator.randrange(256)])])
        changed[at : at + generator.choice([0, 1, 1, 1, 999])] = new
        try:
            context, _, _ = bf.parse_sequence_example([sound, bytes(changed), sound], features, VARIABLE)
        except InvalidArgument as error:
            assert error.details["record"] == 1
            refused += 1
        else:
            assert rows_of(context["int64"])[::2] == [values["int64"]] * 2
    assert 0 < refused < rounds


def test_values_of_every_common_type_make_features():
    example = bf.make_example(
        {"int64": np.array([[True], [False]]), "float32": [1, np.float64(2.5)], "string": np.array(["é", "b"])}
    )
    parsed = {name: tensor.values.tolist() for name, tensor in bf.parse_single_example(example, VARIABLE).items()}
    assert parsed == {"int64": [1, 0], "float32": [1.0, 2.5], "string": ["é".encode(), b"b"]}
    steps, spec = bf.make_sequence_example(None, {"s": [1, 2.5]}), {"s": bf.FixedLenSequenceFeature([], "float32")}
    assert bf.parse_single_sequence_example(steps, None, spec)[1]["s"].tolist() == [1, 2.5]


@pytest.mark.parametrize("value", [2**63, 1e39, None, ["a", 1], [1, "a"], np.array([2**63], np.uint64), 1j, {"a": 1}])
def test_a_value_that_no_list_can_hold_is_refused(value):
    with pytest.raises(InvalidArgument, match="feature 'x'"):
        bf.make_example({"x": value})


def test_tensorflows_own_features_are_taken():
    dtype = SimpleNamespace(name="int64", as_numpy_dtype=np.int64)
    feature = namedtuple("FixedLenFeature", "shape dtype default_value")([2], dtype, [1, 2])
    assert bf.parse_single_example(b"", {"x": feature})["x"].tolist() == [1, 2]


def test_misuse_is_explained():
    with pytest.raises(InvalidArgument, match="features.x: expected a feature whose kind is one of VarLenFeature"):
        bf.parse_example([], {"x": {"dtype": "int64"}})
    with pytest.raises(InvalidArgument, match="parse_single"):
        bf.parse_example(b"\x0a\x00", VARIABLE)
    with pytest.raises(InvalidArgument, match="record 1: expected bytes"):
        bf.parse_example([b"", "text"], VARIABLE)
    with pytest.raises(InvalidArgument, match="single string"):
        bf.FixedLenFeature([2], "string", decode=bf.DecodeImage())


def test_a_sparse_tensor_pads_with_the_given_value():
    parsed = bf.parse_example([bf.make_example({"int64": [1, 2], "string": b"a\0"}), b""], VARIABLE)
    assert parsed["int64"].to_padded(-1).tolist() == [[1, 2], [-1, -1]]
    assert parsed["string"].to_padded(b"\0").tolist() == [[b"a\0"], [b"\0"]]
    with pytest.raises(InvalidArgument):
        parsed["int64"].to_padded(0.5)


def test_raw_bytes_decode_in_either_byte_order():
    assert decoded(bf.DecodeRaw("int16"), b"\1\0\2\0", b"").tolist() == [[1, 2], [0, 0]]
    assert decoded(bf.DecodeRaw("float32", [], little_endian=False), b"\x3f\x80\0\0").tolist() == [1.0]
    assert decoded(bf.DecodeRaw("bool", [2, -1]), b"\0\7").view(np.uint8).tolist() == [[[0], [1]]]
    with pytest.raises(InvalidArgument, match=r"record 1, feature 'x': 3 bytes do not make int16"):
        decoded(bf.DecodeRaw("int16"), b"", b"abc")


def test_images_decode_to_the_channels_asked_for():
    pixels = np.arange(18, dtype=np.uint8).reshape(2, 3, 3)
    assert np.array_equal(decoded(bf.DecodeImage(), picture(pixels))[0], pixels)
    assert decoded(bf.DecodeImage(1), picture(np.full((8, 8), 90, np.uint8), "JPEG")).tolist() == [[[[90]] * 8] * 8]
    assert decoded(bf.DecodeImage(1), picture(np.array([[0x8000]], np.uint16))).item() == 0x80
    assert np.array_equal(decoded(bf.DecodeImage(), picture(Image.fromarray(pixels).quantize()))[0], pixels)
    with pytest.raises(InvalidArgument, match=r"size is \[2, 3\], not \[3, 2\]"):
        decoded(bf.DecodeImage(size=[3, 2]), picture(pixels))
    with pytest.raises(InvalidArgument, match="neither JPEG nor PNG"):
        decoded(bf.DecodeImage(), picture(pixels, "BMP"))
    with pytest.raises(InvalidArgument, match="damaged"):
        decoded(bf.DecodeImage(), picture(pixels)[:45])


def test_an_image_bomb_is_refused_by_its_header():
    data = bytearray(picture(np.zeros((8, 8), np.uint8), "JPEG"))
    size = data.index(b"\xff\xc0") + 5
    data[size : size + 4] = b"\xf0\0\xf0\0"
    with pytest.raises(InvalidArgument, match="61440 by 61440 is over the limit"):
        decoded(bf.DecodeImage(), bytes(data))


def test_features_are_inferred():
    serialized = [
        bf.make_sequence_example(
            {"id": n, "pair": [0.5, 1.5], "words": ["a"] * n, "none": []} | ({"rare": 1} if n else {}),
            {"frames": np.ones((n, 2)), "ragged": [[1], [2, 3]]},
        )
        for n in range(16)
    ]
    assert infer_features(serialized) == (
        {
            "id": bf.FixedLenFeature([], "int64"),
            "pair": bf.FixedLenFeature([2], "float32"),
            "rare": bf.VarLenFeature("int64"),
            "words": bf.VarLenFeature("string"),
        },
        {"frames": bf.FixedLenSequenceFeature([2], "float32", True), "ragged": bf.VarLenFeature("int64")},
    )
    assert infer_features(serialized[:2])[0]["pair"] == bf.VarLenFeature("float32")
    with pytest.raises(InvalidArgument, match="record 1, feature 'id': it holds string, but held int64"):
        infer_features([serialized[0], bf.make_example({"id": "x"})])


def test_records_are_kept_apart_when_their_names_repeat_in_a_pattern():
    """Joined messages merge, so a record may hold a name twice, and the later value counts."""
    features = {"a": bf.VarLenFeature("int64"), "absent": bf.VarLenFeature("int64")}
    one = [bf.make_example({"a": number}) for number in range(16)]
    for payloads, rows in [
        (one, [[number] for number in range(16)]),
        ([one[0] + each for each in one], [[number] for number in range(16)]),
        ([one[1] + one[2], b""] * 8, [[2], [0]] * 8),
        ([b""] * 16, [[]] * 16),
    ]:
        parsed = bf.parse_example(payloads, features)
        assert (parsed["a"].to_padded().tolist(), parsed["absent"].dense_shape.tolist()) == (rows, [16, 0])
