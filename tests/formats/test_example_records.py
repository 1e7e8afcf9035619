import numpy as np
import pytest

import batchfeed as bf
from batchfeed.errors import InvalidArgument, TooLarge
from batchfeed.formats.examples.records import ExampleDecoder


def columns(records):
    return {column.component.name: [array.tolist() for array in column.arrays()] for column in records.columns}


def decode(spec, *examples):
    return columns(ExampleDecoder.of(bf.QueueSpec(**spec)).decode(examples))


def test_each_kind_of_feature_makes_its_component():
    features = {
        "a:b": bf.VarLenFeature("string"),
        "fixed": bf.FixedLenFeature([1, 2], "int64", [8, 9]),
        "pairs": bf.FixedLenSequenceFeature([2], "float32", True, -1),
        "raw": bf.FixedLenFeature([], "string", b"", decode=bf.DecodeRaw("uint8", [-1, 2])),
    }
    lists = {"steps": bf.FixedLenSequenceFeature([], "int64", True), "ragged": bf.VarLenFeature("string")}
    spec = bf.QueueSpec(features=features, sequence_features=lists)
    assert spec == bf.QueueSpec.model_validate_json(spec.model_dump_json())
    assert spec.components[2] == bf.Component("pairs", "float32", [-1, 2], -1)
    example = bf.make_sequence_example(
        {"a:b": ["x", ""], "fixed": [1, 2], "pairs": [1.0, 2, 3, 4], "raw": b"\1\2"},
        {"steps": [5, 6], "ragged": [["a"], [], ["b", "c"]]},
    )
    assert columns(ExampleDecoder.of(spec).decode([example, b""])) == {
        "a_b": [[b"x", b""], []],
        "fixed": [[[1, 2]], [[8, 9]]],
        "pairs": [[[1, 2], [3, 4]], []],
        "raw": [[[1, 2]], []],
        "steps": [[5, 6], []],
        "ragged": [[[b"a", b""], [b"", b""], [b"b", b"c"]], []],
        "ragged/lengths": [[1, 0, 2], []],
    }
    assert len(ExampleDecoder.of(spec).decode([])) == 0


def test_components_alone_say_how_to_read_examples():
    components = [
        bf.Component("wide", "int8", [2, -1]),
        bf.Component("flag", "bool"),
        bf.Component("name", "text"),
        bf.Component("any", "float16", None),
    ]
    example = {"wide": range(6), "flag": 1, "name": "é", "any": [0.5], "unused": 3}
    assert decode({"components": components}, bf.make_example(example)) == {
        "wide": [[[0, 1, 2], [3, 4, 5]]],
        "flag": [True],
        "name": ["é"],
        "any": [[0.5]],
    }
    for name, value, cause in [("wide", [300, 0], "300 does not fit int8"), ("name", b"\xff", "not valid UTF-8")]:
        with pytest.raises(InvalidArgument, match=f"record 1, component '{name}': .*{cause}"):
            decode({"components": components}, bf.make_example(example), bf.make_example(example | {name: value}))
    with pytest.raises(InvalidArgument, match="record 0, feature 'wide': it is missing"):
        decode({"components": components[:1]}, bf.make_example({"wied": [1, 2]}))


def test_a_component_may_narrow_its_feature():
    spec = {"features": {"x": bf.VarLenFeature("int64")}, "components": [bf.Component("x", "int16", [2])]}
    assert decode(spec, bf.make_example({"x": [1, 2]})) == {"x": [[1, 2]]}
    with pytest.raises(InvalidArgument, match=r"record 0, component 'x': shape \[1\] does not fit \[2\]"):
        decode(spec, bf.make_example({"x": [1]}))


@pytest.mark.parametrize(
    ("component", "cause"),
    [(("y", "int64", [-1]), "no component 'x'"), (("x", "text", [-1]), "gives int64"), (("x", "int64"), "gives shape")],
)
def test_a_feature_that_contradicts_the_components_is_refused(component, cause):
    with pytest.raises(InvalidArgument, match=cause):
        bf.QueueSpec(features={"x": bf.VarLenFeature("int64")}, components=[bf.Component(*component)])


def test_the_first_bad_record_is_named_and_all_can_be_sifted_out():
    decoder = ExampleDecoder([bf.Component("a", "int64"), bf.Component("b", "int64")])
    payloads = [bf.make_example({"a": n, "b": n}) for n in range(20)]
    payloads[3], payloads[9], payloads[19] = bf.make_example({"a": 3}), bf.make_example({"b": 9}), b"\xff"
    with pytest.raises(InvalidArgument, match="record 3, feature 'b'"):
        decoder.decode(payloads)
    records, faults = decoder.decode_valid(payloads)
    assert columns(records)["a"] == [n for n in range(19) if n not in (3, 9)]
    assert [int(str(fault).split()[1].strip(",:")) for fault in faults.values()] == list(faults) == [3, 9, 19]


@pytest.mark.parametrize(
    ("spec", "steps"),
    [
        ({"features": {"x": bf.FixedLenFeature([999], "int64", np.zeros(999, int))}}, []),
        ({"features": {"x": bf.FixedLenFeature([], "string", "x" * 9999)}}, []),
        ({"sequence_features": {"x": bf.VarLenFeature("int64")}}, [range(30), *[[]] * 30]),
    ],
)
def test_defaults_and_padding_cannot_grow_without_bound(spec, steps):
    with pytest.raises(TooLarge):
        ExampleDecoder.of(bf.QueueSpec(**spec), 50_000).decode([bf.make_sequence_example(None, {"x": steps})] * 10)
