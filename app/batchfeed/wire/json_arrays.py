"""Arrays on their way into a JSON document.

`tolist` and the encoder each hold the GIL until they are done, so a large array is encoded a piece at a time. The event
loop can then run between pieces, and only one piece exists as Python objects at once.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import orjson

from batchfeed.errors import TooLarge
from batchfeed.schema.dtypes import Array, is_float, json_value

MAX_ELEMENTS = 2**25
_PIECE = 2**14


def nested(arrays: Sequence[Array]) -> list[Any]:
    """Each array as nested lists or, if they are large together, as JSON that is already encoded."""
    total = sum(map(_objects, arrays))
    if total > MAX_ELEMENTS:
        raise TooLarge(f"a JSON answer holds {MAX_ELEMENTS} elements a component; ask for fewer, or for safetensors")
    if total <= _PIECE:
        return [_spelled(array).tolist() for array in arrays]
    return [orjson.Fragment(b"".join(_pieces(array))) for array in arrays]


def _objects(array: Array) -> int:
    """About how many Python objects `tolist` makes. An empty axis counts as 1, since each `[]` is an object too."""
    return math.prod(max(size, 1) for size in array.shape)


def _pieces(array: Array) -> Iterator[bytes]:
    if _objects(array) <= _PIECE or not len(array):
        yield orjson.dumps(_spelled(array).tolist())
        return
    rows = _PIECE * len(array) // _objects(array)
    for start in range(0, len(array), rows or 1):
        yield b"," if start else b"["
        if rows:
            yield orjson.dumps(_spelled(array[start : start + rows]).tolist())[1:-1]
        else:
            yield from _pieces(array[start])
    yield b"]"


def _spelled(array: Array) -> Array:
    if is_float(array.dtype):
        with np.errstate(invalid="ignore"):  # Widening a signalling NaN would warn, but it is valid data.
            array = array.astype(np.float64)
        if np.isfinite(array).all():
            return array
    elif array.dtype != object:
        return array
    return np.fromiter(map(json_value, array.ravel().tolist()), object, array.size).reshape(array.shape)
