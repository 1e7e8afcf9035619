"""Records cut down to what a person can glance at. The work does not grow with their size."""

import base64
import math
import re
import struct
import zlib

import numpy as np

from batchfeed.records.records import Column, Records
from batchfeed.records.rows import Buffer, Ints
from batchfeed.schema.activity import Preview, RecordPreview, ValuePreview
from batchfeed.schema.dtypes import Array, is_float

_COMPONENTS = 16
_ELEMENTS = 16
_TEXT_BYTES = 400
_THUMBNAIL_SIDE = 96
_LEAST_SIDE = 8
_DARK = 32  # Bytes that are all below this are a mask or labels, which would look black.
# For all pictures of one answer. Encoded ones are sent as they are: the server decodes nothing that users send.
_PICTURE_BYTES = 4 * 2**20
_PNG = b"\x89PNG\r\n\x1a\n"
# No SVG, which is markup.
_SIGNATURES = {"png": re.escape(_PNG), "jpeg": rb"\xff\xd8\xff", "gif": rb"GIF8[79]a", "webp": rb"RIFF....WEBP"}


def preview(records: Records) -> Preview:
    assert records.ids is not None
    shown, room = [], _PICTURE_BYTES
    for row, record_id in enumerate(records.ids.tolist()):
        values = []
        for column in records.slice(row, row + 1).columns[:_COMPONENTS]:
            values.append(_value(column, room))
            room -= len(values[-1].image or "")
        shown.append(RecordPreview(id=record_id, values=values))
    return Preview(records=shown, components_left_out=max(0, len(records.columns) - _COMPONENTS))


def _value(column: Column, room: int) -> ValuePreview:
    component, data = column.component, memoryview(column.values.pieces()[0])
    shape, image, is_picture = component.shape_with(column.lengths[0].tolist()), None, False
    if column.sizes is None:
        elements = np.frombuffer(data, np.uint8).view(component.dtype)
        text = _listed([_number(element) for element in elements[:_ELEMENTS]], shape)
        if elements.size and (picture := _picture(elements.reshape(shape))) is not None:
            image, is_picture = _data_url("png", _png(_pixels(picture))) if room > 0 else None, True
    elif shape:
        text = _listed(_strings(np.frombuffer(column.sizes.pieces()[0], np.int64), data), shape)
    elif kind := component.dtype_name == "string" and _image_kind(data):
        text = f"{kind.upper()} image, {len(data):,} bytes"
        image, is_picture = _data_url(kind, data) if len(data) <= room else None, True
    else:
        text = _text(data, _TEXT_BYTES)
    left_out = is_picture and image is None
    return ValuePreview(component=component.name, shape=list(shape), text=text, image=image, image_left_out=left_out)


def _number(element: np.generic) -> str:
    return f"{float(element.item()):.6g}" if is_float(element.dtype) else str(element.item()).lower()


def _listed(first: list[str], shape: tuple[int, ...]) -> str:
    return f"[{', '.join(first + ['…'] * (len(first) < math.prod(shape)))}]" if shape else first[0]


def _strings(sizes: Ints, data: memoryview) -> list[str]:
    texts, start = [], 0
    for size in sizes[:_ELEMENTS].tolist():
        texts.append(f'"{_text(data[start : start + size], _TEXT_BYTES // 10)}"')
        start += size
    return texts


def _text(data: memoryview, limit: int) -> str:
    end = min(limit, len(data))
    while max(limit - 3, 0) < end < len(data) and data[end] & 0xC0 == 0x80:  # Not in the middle of a character.
        end -= 1
    return bytes(data[:end]).decode(errors="backslashreplace") + "…" * (end < len(data))


def _image_kind(data: memoryview) -> str | None:
    return next((kind for kind, signature in _SIGNATURES.items() if re.match(signature, data[:12], re.S)), None)


def _data_url(kind: str, data: Buffer) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(data).decode()}"


def _picture(array: Array) -> Array | None:
    """A small view, as height x width x channels, if the array can be taken for a picture."""
    if array.ndim == 2:
        array = array[..., None]
    elif array.ndim == 3 and array.shape[0] in (1, 3, 4):
        array = array.transpose(1, 2, 0)
    if array.ndim != 3 or array.shape[2] not in (1, 3, 4) or min(array.shape[:2]) < _LEAST_SIDE:
        return None
    stride = -(-max(array.shape[:2]) // _THUMBNAIL_SIDE)
    return array[::stride, ::stride, :3]


def _pixels(picture: Array) -> Array:
    if picture.dtype == np.uint8 and picture.max() >= _DARK:
        return picture
    with np.errstate(all="ignore"):
        values = picture.astype(np.float64)
        finite = values[np.isfinite(values)]
        low, high = (finite.min(), finite.max()) if finite.size else (0, 0)
        low = low if low < high else min(low, 0)  # So a mask of all ones is white.
        return np.nan_to_num((values - low) / (high - low) * 255).clip(0, 255).round().astype(np.uint8)


def _png(pixels: Array) -> bytes:
    height, width, channels = pixels.shape
    lines = np.pad(pixels.reshape(height, -1), ((0, 0), (1, 0)))  # Each begins with its filter: none.
    header = struct.pack(">IIBBBBB", width, height, 8, 2 if channels == 3 else 0, 0, 0, 0)
    chunks = (b"IHDR" + header, b"IDAT" + zlib.compress(lines.tobytes(), 1), b"IEND")
    framed = (struct.pack(">I", len(each) - 4) + each + struct.pack(">I", zlib.crc32(each)) for each in chunks)
    return _PNG + b"".join(framed)
