import numpy as np
import pytest

import batchfeed as bf
from batchfeed.errors import InvalidArgument

X = {"name": "x", "dtype": "int32"}
CENTER, FLIP = {"method": "samplewise_zero_center"}, {"method": "random_flip_leftright"}
TURNS = {"method": "random_90degrees_rotation", "rotations": [1] * 65}


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({}, "components: Field required"),
        ({"components": []}, "at least one"),
        ({"components": [X, X]}, "'x' is used 2 times"),
        ({"components": [{"name": "x"}]}, r"components\[0\].*dtype: Field required"),
        ({"components": [X | {"dtype": "complex64"}]}, "dtype: Input should be"),
        ({"components": [X | {"name": "a:b"}]}, "without ':'"),
        ({"components": [X | {"name": "\x1b[2J"}]}, r"\\x1b\[2J"),
        ({"components": [X | {"shape": [-2]}]}, r"shape\[0\]"),
        ({"components": [X | {"shape": [True]}]}, r"shape\[0\]"),
        ({"components": [X | {"shape": [2**20, 2**20]}]}, "elements"),
        ({"components": [X | {"pad_value": 1.5}]}, "1.5 does not fit int32"),
        ({"components": [X | {"shpae": []}]}, "shpae: is not a known field"),
        ({"components": [X], "capacity": 0}, "no record in"),
        ({"components": [X], "capacity": 2**31}, "capacity"),
        ({"components": [X], "capacity": "3"}, "capacity"),
        ({"components": [X], "capacity": 4, "min_after_dequeue": 4}, "must be below capacity"),
        ({"components": [X], "seed": 2**64}, "seed"),
        ({"components": [X], "kind": "priority"}, "int64 scalar"),
        ({"components": [X], "shapes": [[]]}, "not both"),
        ({"component_types": ["int32"], "names": ["a", "b"]}, "names has 2 entries"),
    ],
)
def test_a_bad_spec_names_its_fault(fields, message):
    with pytest.raises(InvalidArgument, match=message):
        bf.QueueSpec(**fields)


def test_spellings_of_one_spec_are_equal():
    ours = bf.QueueSpec(components=[bf.Component("c0", "int32", [-1, -1, 3]), bf.Component("c1", "text")], seed=-1)
    assert ours == bf.QueueSpec(
        kind="padding_fifo",
        component_types=[np.int32, str],
        shapes=[[None, 0, np.int64(3)], []],
        capacity=-7,
        seed=str(2**64 - 1),
    )
    assert bf.Component("f", "float32", [-1], float("nan")) == bf.Component("f", "float32", [0], "nan")


def test_tensorflows_spelling_puts_the_priority_in_front():
    spec = bf.QueueSpec(kind="priority", component_types=["string"], names=["job"])
    assert spec.components == (bf.Component("priority", "int64", []), bf.Component("job", "string", None))


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"components": [X | {"shape": [1] * 33}]}, "shape: 33 axes are over the limit of 32"),
        ({"component_types": ["int32"], "shapes": [[1] * 33]}, "33 axes are over the limit of 32"),
        ({"components": [X | {"name": f"x{n}"} for n in range(1025)]}, "1025 components are over the limit of 1024"),
        ({"component_types": ["int32"] * 1025}, "1025 components are over the limit of 1024"),
        (
            {"features": {"x": {"kind": "FixedLenFeature", "dtype": "int64", "shape": [1] * 32}}},
            "32 axes are over the limit of 31",
        ),
        ({"components": [X | {"data_preprocessing": [CENTER] * 99}]}, "99 steps are over the limit of"),
        ({"components": [X | {"data_augmentation": [FLIP] * 99}]}, "99 steps are over the limit of"),
        ({"components": [X | {"data_augmentation": iter([FLIP] * 99)}]}, ": the steps are over the limit of"),
        ({"components": [X | {"data_augmentation": [TURNS]}]}, "65 rotations are over the limit of 64"),
    ],
)
def test_too_long_a_list_names_its_limit(fields, message):
    with pytest.raises(InvalidArgument, match=message):
        bf.QueueSpec(**fields)


def test_the_limits_themselves_are_allowed():
    spec = bf.QueueSpec(components=[X | {"name": f"x{n}", "shape": [1] * 32} for n in range(1024)])
    assert (len(spec.components), len(spec.components[0].shape)) == (1024, 32)
