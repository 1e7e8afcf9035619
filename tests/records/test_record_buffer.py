"""A writer takes and refuses what `enqueue` does, value for value."""

import ml_dtypes
import numpy as np
import pytest

import batchfeed as bf
from batchfeed.errors import InvalidArgument
from batchfeed.records.convert import from_records
from batchfeed.records.record_buffer import RecordBuffer
from batchfeed.schema.component import ResolvedComponent

TABLE = np.arange(6, dtype=np.int16).reshape(3, 2)
VALUES = [
    *(0, 1, -1, 255, 256, 2**15, 2**63, 2**64, True, 1.0, 1.5, None, "7", [], [1, 2], [[1, 2]]),
    *(np.int16(-3), np.uint64(2**63), np.bool_(True), np.float32(0.5), ml_dtypes.bfloat16(2), np.array(5, np.int16)),
    *(TABLE, TABLE.T, TABLE[::2], TABLE[0], TABLE[:, 0], TABLE[:0], TABLE.astype(">i2"), TABLE * 0.5, TABLE > 2),
    np.ma.masked_equal(TABLE, 3),
]


def outcome(make):
    try:
        records = make()
    except InvalidArgument as error:
        return str(error)
    return records.sizes().tolist(), [
        (array.dtype, array.shape, array.tolist()) for array in records.columns[0].arrays()
    ]


@pytest.mark.parametrize("dtype", ["int16", "uint8", "int64", "uint64", "bool", "float32", "bfloat16", "text"])
def test_every_value_has_the_same_outcome(dtype):
    def buffered():
        buffer = RecordBuffer([component], None)
        for index in range(2):
            buffer.add({"x": value}, index)
        assert buffer.nbytes == buffer.records().nbytes
        return buffer.records()

    for shape in ([], [-1], [2], [-1, 2], [3, 2], [3, -1], [-1, -1], None):
        component = ResolvedComponent(bf.Component("x", dtype, shape))
        for value in VALUES:
            assert outcome(buffered) == outcome(lambda: from_records([component], [{"x": value}] * 2)), (shape, value)  # noqa: B023
