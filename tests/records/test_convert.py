from collections.abc import Sequence

import ml_dtypes
import numpy as np
import pytest

import batchfeed as bf
from batchfeed.errors import InvalidArgument
from batchfeed.schema.component import ResolvedComponent
from batchfeed.wire.json import read_lines, read_records
from tests.support.staging import TOKENS, xs

SPELLINGS = {
    "lists": lambda good, value: {"v": [[good], [good, value]]},
    "tuples": lambda good, value: [[(good,)], {"v": (good, value)}],
    "arrays": lambda good, value: {"v": [np.array([good]), np.array([value])]},
}


@pytest.mark.parametrize("spell", SPELLINGS.values(), ids=SPELLINGS)
@pytest.mark.parametrize(
    ("dtype", "value"),
    [
        ("int32", 1.5), ("uint8", 300), ("uint8", -1), ("uint64", -1), ("int64", 2**63), ("int64", 2**70),
        ("int64", 2.0**53), ("int64", np.datetime64(1, "ns")),
        ("int64", -(2.0**63)), ("int32", float("nan")), ("int32", float("inf")), ("int32", True), ("int32", "3"),
        ("float32", None), ("float32", 1e39), ("float16", 70000), ("bfloat16", 1e39), ("float64", 10**400),
        ("float32", "1.5"), ("float32", 1j), ("float32", {}), ("bool", 2), ("bool", "true"),
        ("string", 3), ("string", None), ("text", b"\xff"), ("text", "\ud800"), ("string", {"b64": "!"}),
    ],
    ids=lambda value: ascii(value)[:12],
)  # fmt: skip
async def test_a_value_is_never_changed_silently(dtype, value, spell):
    queue = bf.FIFOQueue([bf.Component("v", dtype, [-1])])
    with pytest.raises(InvalidArgument, match="record 1, component 'v': ") as refused:
        await queue.enqueue_many(spell("a" if dtype in ("string", "text") else 1, value))
    assert refused.value.details == {"record": 1, "component": "v"}
    assert await queue.size() == 0


@pytest.mark.parametrize(
    ("dtype", "given", "stored"),
    [
        ("int32", np.array([1, -2], np.int64), [1, -2]),
        ("uint8", [255, 2.0, np.int64(3), np.array(4)], [255, 2, 3, 4]),
        ("int64", [2**63 - 1, 1.0], [2**63 - 1, 1]),
        ("uint64", [2**64 - 1, 0], [2**64 - 1, 0]),
        ("int16", np.array([258], ">i2"), [258]),
        ("int8", np.arange(6)[::2], [0, 2, 4]),
        ("int8", np.array([3], ml_dtypes.bfloat16), [3]),
        ("int8", range(2), [0, 1]),
        ("int8", np.array([]), []),
        ("bool", [1, False], [True, False]),
        ("float16", np.array([0.1]), [float(np.float16(0.1))]),
        ("bfloat16", [1.00390625, 3], [1.0, 3.0]),
        ("float32", ["inf", "-inf", 1], [np.inf, -np.inf, 1.0]),
        ("string", ["é", b"\xff\0", {"b64": "AA=="}], [b"\xc3\xa9", b"\xff\0", b"\0"]),
        ("text", np.array(["é", "ab"]), ["é", "ab"]),
    ],
)
async def test_lossless_casts_and_float_rounding_are_made(dtype, given, stored):
    queue = bf.FIFOQueue([bf.Component("v", dtype, [-1])])
    await queue.enqueue({"v": given})
    async with queue.writer() as writer:
        await writer.put({"v": given})
    assert (await queue.dequeue_many(2))["v"].tolist() == [stored, stored]


@pytest.mark.parametrize(
    ("records", "message"),
    [
        ([{"tokens": [1]}], "record 0, component 'label': is missing"),
        ([{"tokens": [1], "lable": 0}], "'label': is missing; got \\['lable'\\]"),
        ([{"tokens": [1], "label": 0, "z": 1}], "record 0: component 'z' is unknown"),
        ([[[1], 0], [[1]]], "record 1: expected the components"),
        ([[[[1]], 0]], r"record 0, component 'tokens': shape \[1, 1\] does not fit \[-1\]"),
        ([[1, 0]], r"shape \[\] does not fit \[-1\]"),
        ([[[1], [0]]], r"'label': shape \[1\] does not fit \[\]"),
        ([[[[1], [2, 3]], 0]], "differ in length"),
        ([[[1], np.ma.masked]], "masked"),
        ([[None, 0]], "null"),
        ([[np.ma.array([1, 2], mask=[0, 1]), 0]], "masked"),
        ({"tokens": [[1], [2]], "label": [0]}, "'label': has 1 records, but 'tokens' has 2"),
        ({"tokens": [[1]], "label": 0}, "'label': expected one value for each record"),
        ({"tokens": [[np.ma.masked]], "label": [0]}, "masked"),
        ("tokens", "expected a mapping of columns or a list of records"),
    ],
)
async def test_a_misshapen_record_is_named(records, message):
    with pytest.raises(InvalidArgument, match=message):
        await bf.FIFOQueue(TOKENS).enqueue_many(records)


@pytest.mark.parametrize("side", [3, 200])
async def test_strided_arrays_keep_their_values_and_the_queue_keeps_its_own_copy(make, side):
    queue = await make([bf.Component("m", "float32", [-1, -1])])
    matrix = np.arange(side * (side + 1), dtype=np.float32).reshape(side, -1)
    given = [matrix.T, matrix[::-1, ::2], matrix]
    expected = [each.tolist() for each in given]
    await queue.enqueue_many({"m": given})
    matrix[:] = 0
    assert [row.tolist() for row in (await queue.dequeue_many(3)).rows("m")] == expected


@pytest.mark.parametrize("record", [[5], [5, 6]])
async def test_a_lone_components_values_in_place_of_the_record_get_a_hint(record):
    with pytest.raises(InvalidArgument, match=r"as in \{'tokens': ...\}"):
        await bf.FIFOQueue(TOKENS[:1]).enqueue(record)


async def test_a_table_that_is_no_mapping_is_read_as_columns():
    class Table:
        keys, __getitem__, __iter__ = lambda self: ["s"], lambda self, name: ["a", "b"], lambda self: iter(["s"])

    assert await bf.FIFOQueue([bf.Component("s", "text")]).enqueue_many(Table()) == 2


@pytest.mark.parametrize(
    ("dtype", "exact", "inexact"),
    [
        ("bfloat16", [256, 258, 50176, -(2**62)], [257, 50257, -50257]),
        ("float16", [2048, 2050, 65504], [2049, -2049, 65505]),
        ("float32", [2**24, 2**24 + 2, -(2**63), 2**100], [2**24 + 1, 2**60 + 1, 2**63 - 1, 2**100 + 1]),
        ("float64", [2**53, 2**53 + 2, 2**63], [2**53 + 1, -(2**53) - 1, 2**63 - 1, 2**64 - 1, 10**30]),
    ],
)
async def test_a_float_type_takes_only_the_integers_that_it_holds_exactly(dtype, exact, inexact):
    def spellings(value):
        scalar = np.array([value])[0]
        return [[value], [0.5, value], ["nan", value], [0.5, scalar], np.array([value])]

    queue = bf.FIFOQueue([bf.Component("v", dtype, [-1])])
    async with queue.writer() as writer:
        for value in inexact:
            with pytest.raises(InvalidArgument, match=f"pad_value: {value} would be rounded"):
                bf.Component("v", dtype, [-1], pad_value=value)
            for given in spellings(value):
                for put in (queue.enqueue, writer.put):
                    with pytest.raises(InvalidArgument, match=f"component 'v': {value} would be rounded in {dtype}"):
                        await put({"v": given})
    for value in exact:
        for given in spellings(value):
            await queue.enqueue({"v": given})
            assert int((await queue.dequeue())["v"][-1].item()) == value


async def test_an_integer_tensor_is_not_rounded():
    torch = pytest.importorskip("torch")
    with pytest.raises(InvalidArgument, match="record 1, component 'v': 50257 would be rounded"):
        await bf.FIFOQueue([bf.Component("v", "bfloat16")]).enqueue_many({"v": torch.tensor([1, 50257])})


@pytest.mark.parametrize("number", [2**53 + 1, 2**64 + 1, -(2**63) - 1])
@pytest.mark.parametrize(("read", "body"), [(read_records, '{"records": [[1], [%d]]}'), (read_lines, "1\n%d")])
def test_an_integer_in_a_json_body_is_not_rounded(read, body, number):
    components = [ResolvedComponent(bf.Component("v", "float64"))]
    with pytest.raises(InvalidArgument, match=f"record 1, component 'v': {number} would be rounded"):
        read(components, (body % number).encode())
    assert read(components, (body % 2**70).encode()).columns[0].elements().tolist() == [1, 2**70]


def a_tensor():
    return pytest.importorskip("torch").zeros((1, 1))


BUFFERS = {
    "array": lambda: np.zeros((1, 1), np.int64),
    "large array": lambda: np.zeros((1, 2**13), np.int64),
    "lists": lambda: [[0]],
    "array in a tuple": lambda: (np.zeros(1, np.int64),),
    "tensor": a_tensor,
}


@pytest.mark.parametrize("buffer", BUFFERS.values(), ids=BUFFERS)
@pytest.mark.parametrize("by_name", [True, False])
async def test_a_generator_may_refill_what_it_has_given(make, buffer, by_name):
    def records():
        matrix, data = buffer(), bytearray(1)
        record, keys = ({}, ("m", "s", "n")) if by_name else ([None] * 3, range(3))
        for number in range(3):
            matrix[0][0] = data[0] = number
            for key, value in zip(keys, (matrix, data, number), strict=True):
                record[key] = value
            yield record

    queue = await make([bf.Component("m", "int64", [1, -1]), bf.Component("s", "string"), bf.Component("n", "int8")])
    await queue.enqueue_many(records())
    batch = await queue.dequeue_many(3)
    assert (batch["m"][:, 0, 0].tolist(), batch["n"].tolist()) == ([0, 1, 2], [0, 1, 2])
    assert batch["s"].tolist() == [b"\0", b"\1", b"\2"]


def test_a_sequence_that_refills_one_array_and_a_generators_bad_record(create):
    class Dataset(Sequence):
        value = np.zeros((), np.int64)

        def __len__(self):
            return 3

        def __getitem__(self, index):
            self.value[...] = range(3)[index]
            return self.value

    queue = create()
    queue.enqueue_many(Dataset())
    assert xs(queue.dequeue_many(3)) == [0, 1, 2]
    with pytest.raises(InvalidArgument, match="record 1, component 'x': the array has masked"):
        queue.enqueue_many(iter([1, np.ma.masked]))


def test_a_step_that_converts_to_floats_rounds_the_pad_value_as_it_does_the_records():
    steps = [{"method": "sequence_padding", "dtype": "float16"}]
    assert bf.Component("v", "int32", [-1], -9999, data_preprocessing=steps).delivered().pad_value == -10000
    steps = [{"method": "sequence_padding", "value": -9999}]
    assert bf.Component("v", "float16", [-1], data_preprocessing=steps).delivered().pad_value == -10000
