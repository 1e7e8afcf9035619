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
from batchfeed.schema.dtypes import Array, DType, numpy_dtype
from batchfeed.schema.shapes import MAX_RANK

MEDIA_TYPE = "application/vnd.safetensors"
MAX_HEADER_BYTES = 4 * 2**20
SMALL_HEADER_BYTES = 64 * 2**10  # A header of up to this size is quick enough to parse on the event loop.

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
        elif small:
            pieces += [b"".join(small), buffer]
            small = []
        else:
            pieces.append(buffer)
    return [memoryview(piece) for piece in filter(len, [*pieces, b"".join(small)])]


class Entry(NamedTuple):
    """A tensor's entry in the header. `start` and `end` count from the start of the file."""

    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    start: int
    end: int

    def array(self, data: Bytes) -> Array:
        """The tensor, from its own bytes: a view of them where they are aligned."""
        array: Array = np.ndarray(self.shape, self.dtype, data)
        return array if array.flags.aligned else array.copy()


def read(file: Bytes) -> tuple[dict[str, Array], dict[str, str]]:
    """The tensors and the metadata."""
    entries, metadata = read_header(file, len(file))
    return {name: entry.array(file[entry.start : entry.end]) for name, entry in entries.items()}, metadata


def header_size(file: Bytes) -> int:
    return int.from_bytes(file[:8].tobytes(), "little")


def read_header(start: Bytes, file_size: int) -> tuple[dict[str, Entry], dict[str, str]]:
    """The entries and the metadata. `start` is the part of the file that has arrived, and must include the header."""
    size = header_size(start)
    if file_size < 8 + size or size > MAX_HEADER_BYTES:
        raise _malformed(f"it has {file_size} bytes, and gives its header {size} (the limit is {MAX_HEADER_BYTES})")
    try:
        header = orjson.loads(start.data[8 : 8 + size])
    except orjson.JSONDecodeError as error:
        raise _malformed(f"its header is not JSON: {error}") from None
    if not isinstance(header, dict):
        raise _malformed("its header is not an object")
    if (metadata := header.pop(_METADATA, None)) is None:
        metadata = {}
    if not isinstance(metadata, dict) or not all(isinstance(value, str) for value in metadata.values()):
        raise _malformed("its metadata is not an object of strings")
    data_size, covered = file_size - 8 - size, 0
    entries = {name: _entry(name, fields, 8 + size, data_size) for name, fields in header.items()}
    for first, end in sorted([fields["data_offsets"] for fields in header.values()]):
        if first != covered:
            raise _malformed(f"its tensors overlap or leave a gap at byte {min(first, covered)}")
        covered = end
    if covered != data_size:
        raise _malformed(f"{data_size - covered} bytes follow its last tensor")
    return entries, metadata


def _entry(name: str, fields: Any, data_start: int, data_size: int) -> Entry:
    try:
        code, shape, (start, end) = fields["dtype"], fields["shape"], fields["data_offsets"]
        numbers = [start, end] + shape  # noqa: RUF005 (Unlike unpacking, `+` refuses a shape that is not a list.)
        if type(code) is not str or set(map(type, numbers)) != {int} or min(numbers) < 0:
            raise ValueError
    except (KeyError, TypeError, ValueError):
        raise _malformed(f"tensor {brief(name)} needs a dtype, a shape and two data_offsets") from None
    if code not in _DTYPES:
        raise InvalidArgument(f"tensor {brief(name)} has the unsupported dtype {brief(code)}")
    dtype = numpy_dtype(_DTYPES[code])
    if len(shape) > MAX_RANK + 1 or math.prod(filter(None, shape)) >= 2**59:
        raise _malformed(f"tensor {brief(name)} has the impossible shape {brief(shape)}")
    if end > data_size or end - start != math.prod(shape) * dtype.itemsize:
        raise _malformed(f"tensor {brief(name)}, {code}{shape}, does not fit bytes {start} to {end} of {data_size}")
    return Entry(dtype, tuple(shape), data_start + start, data_start + end)


def _malformed(cause: str) -> InvalidArgument:
    return InvalidArgument(f"the body is not a safetensors file: {cause}")
