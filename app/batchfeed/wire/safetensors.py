"""The safetensors container, read and written without copying the data.

The official package copies every tensor, cannot give NumPy a bfloat16, and ignores strides when it saves.
"""

import math
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import orjson

from batchfeed.errors import InvalidArgument
from batchfeed.records.rows import LARGE_ROW, Buffer, Bytes, as_bytes
from batchfeed.schema.base import brief
from batchfeed.schema.component import MAX_RANK
from batchfeed.schema.dtypes import Array, DType, numpy_dtype

MEDIA_TYPE = "application/vnd.safetensors"
MAX_HEADER_BYTES = 4 * 2**20

_METADATA = "__metadata__"
_DTYPES: dict[str, DType] = {
    "BOOL": "bool", "I8": "int8", "I16": "int16", "I32": "int32", "I64": "int64",
    "U8": "uint8", "U16": "uint16", "U32": "uint32", "U64": "uint64",
    "F16": "float16", "F32": "float32", "F64": "float64", "BF16": "bfloat16",
}  # fmt: skip


@cache
def _code(dtype: np.dtype[Any]) -> str:
    return next(code for code, name in _DTYPES.items() if name == dtype.name)


class Scattered(NamedTuple):
    """A tensor whose bytes lie in several buffers."""

    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    buffers: Sequence[Buffer]


def write(tensors: Mapping[str, Array | Scattered], metadata: Mapping[str, str] | None = None) -> list[memoryview]:
    """The file, in pieces to be sent one after another. Large pieces are views of the tensors."""
    header: dict[str, Any] = {_METADATA: metadata} if metadata else {}
    buffers: list[Buffer] = []
    offset = 0
    # The widest dtypes go first, which leaves every tensor aligned.
    for name, tensor in sorted(tensors.items(), key=lambda item: -item[1].dtype.itemsize):
        end = offset + math.prod(tensor.shape) * tensor.dtype.itemsize
        header[name] = {"dtype": _code(tensor.dtype), "shape": tensor.shape, "data_offsets": (offset, end)}
        buffers += tensor.buffers if isinstance(tensor, Scattered) else [as_bytes(tensor)]
        offset = end
    text = orjson.dumps(header)
    text += b" " * (-len(text) % 8)
    return _coalesce([len(text).to_bytes(8, "little"), text, *buffers])


def _coalesce(buffers: Sequence[Buffer]) -> list[memoryview]:
    pieces: list[Buffer] = []
    small: list[Buffer] = []
    for buffer in buffers:
        if len(buffer) < LARGE_ROW:
            small.append(buffer)
        else:
            pieces += [b"".join(small), buffer]
            small = []
    return [memoryview(piece) for piece in [*pieces, b"".join(small)] if len(piece)]


def read(file: Bytes) -> tuple[dict[str, Array], dict[str, str]]:
    """The tensors, as views of `file` where they are aligned, and the metadata."""
    header, data = _split(file)
    if (metadata := header.pop(_METADATA, None)) is None:
        metadata = {}
    if not isinstance(metadata, dict) or not all(isinstance(value, str) for value in metadata.values()):
        raise _malformed("its metadata is not an object of strings")
    tensors = {name: _view(name, entry, data) for name, entry in header.items()}
    covered = 0
    for start, end in sorted(entry["data_offsets"] for entry in header.values()):
        if start != covered:
            raise _malformed(f"its tensors overlap or leave a gap at byte {min(start, covered)}")
        covered = end
    if covered != len(data):
        raise _malformed(f"{len(data) - covered} bytes follow its last tensor")
    return tensors, metadata


def header_size(file: Bytes) -> int:
    return int.from_bytes(file[:8].tobytes(), "little")


def _split(file: Bytes) -> tuple[dict[str, Any], Bytes]:
    size = header_size(file)
    if len(file) < 8 + size or size > MAX_HEADER_BYTES:
        raise _malformed(f"it has {len(file)} bytes, and gives its header {size} (the limit is {MAX_HEADER_BYTES})")
    try:
        header = orjson.loads(file[8 : 8 + size].data)
    except orjson.JSONDecodeError as error:
        raise _malformed(f"its header is not JSON: {error}") from None
    if not isinstance(header, dict):
        raise _malformed("its header is not an object")
    return header, file[8 + size :]


def _view(name: str, entry: Any, data: Bytes) -> Array:
    match entry:
        case {"dtype": str(code), "shape": list(shape), "data_offsets": [start, end]} if all(
            type(number) is int and number >= 0 for number in (start, end, *shape)
        ):
            pass
        case _:
            raise _malformed(f"tensor {brief(name)} needs a dtype, a shape and two data_offsets")
    if code not in _DTYPES:
        raise InvalidArgument(f"tensor {brief(name)} has the unsupported dtype {brief(code)}")
    dtype = numpy_dtype(_DTYPES[code])
    if len(shape) > MAX_RANK + 1 or math.prod(max(size, 1) for size in shape) >= 2**59:
        raise _malformed(f"tensor {brief(name)} has the impossible shape {brief(shape)}")
    if end > len(data) or end - start != math.prod(shape) * dtype.itemsize:
        raise _malformed(f"tensor {brief(name)}, {code}{shape}, does not fit bytes {start} to {end} of {len(data)}")
    array = data[start:end].view(dtype).reshape(shape)
    return array if array.flags.aligned else array.copy()


def _malformed(cause: str) -> InvalidArgument:
    return InvalidArgument(f"the body is not a safetensors file: {cause}")
