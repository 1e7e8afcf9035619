"""Between Arrow and NumPy. Arrow's own conversions import pandas if it is installed, which takes a quarter second."""

from typing import Any

import numpy as np
import pyarrow as pa

from batchfeed.records.rows import Ints


def as_numpy(values: pa.Array) -> Any:
    """Numbers or bools that have no nulls."""
    if pa.types.is_boolean(values.type):
        return np.from_dlpack(values.cast(pa.uint8())).astype(bool)
    return np.from_dlpack(values)


def taken(values: pa.Array, rows: Ints) -> pa.Array:
    indices = pa.py_buffer(np.ascontiguousarray(rows, np.int64))
    return values.take(pa.Array.from_buffers(pa.int64(), len(rows), [None, indices]))
