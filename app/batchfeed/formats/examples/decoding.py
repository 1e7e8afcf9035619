"""Strings that hold raw numbers, JPEG or PNG, as tensors."""

import io
import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from batchfeed.errors import InvalidArgument
from batchfeed.extras import need
from batchfeed.formats.examples.cells import bad_feature
from batchfeed.formats.examples.lists import check_room
from batchfeed.schema.dtypes import Array, numpy_dtype
from batchfeed.schema.feature import DecodeImage, DecodeRaw
from batchfeed.schema.shapes import VARIABLE

MAX_PIXELS = 2**26

_MODES = {1: "L", 2: "LA", 3: "RGB", 4: "RGBA"}
# Each format's class is called directly, because `Image.open` would also try formats that run outside programs.
_OPENERS = {b"\xff\xd8\xff": ("JpegImagePlugin", "JpegImageFile"), b"\x89PN": ("PngImagePlugin", "PngImageFile")}
_PNG_METADATA = (b"tEXt", b"zTXt", b"iTXt", b"iCCP")


def decode_tensors(
    name: str, how: DecodeRaw | DecodeImage, strings: Iterable[bytes], max_bytes: int | None = None
) -> list[Array]:
    if isinstance(how, DecodeImage):
        need("PIL.Image", "images", "decoding images")
    tensors, nbytes = [], 0
    for record, data in enumerate(strings):
        try:
            tensor = _raw(how, data) if isinstance(how, DecodeRaw) else _image(how, data)
        except InvalidArgument as error:
            raise bad_feature(record, name, str(error)) from None
        nbytes += tensor.nbytes
        check_room(name, nbytes, max_bytes)
        tensors.append(tensor)
    return tensors


def _raw(how: DecodeRaw, data: bytes) -> Array:
    dtype = numpy_dtype(how.dtype)
    unit = abs(math.prod(how.shape)) * dtype.itemsize
    if len(data) % unit if VARIABLE in how.shape else len(data) != unit:
        raise InvalidArgument(f"{len(data)} bytes do not make {how.dtype} of shape {list(how.shape)}")
    words = np.frombuffer(data, f"{'<' if how.little_endian else '>'}u{dtype.itemsize}")
    elements = words != 0 if how.dtype == "bool" else words.astype(f"=u{dtype.itemsize}", copy=False).view(dtype)
    return elements.reshape([len(data) // unit if size == VARIABLE else size for size in how.shape])


def _image(how: DecodeImage, data: bytes) -> Array:
    if data[:3] not in _OPENERS:
        raise InvalidArgument("it is neither JPEG nor PNG")
    module, opener = _OPENERS[data[:3]]
    if opener == "PngImageFile":
        data = _without_metadata(data)
    try:
        with getattr(need(f"PIL.{module}", "images", "decoding images"), opener)(io.BytesIO(data)) as image:
            _check_size(how, image.height, image.width)
            return np.asarray(_eight_bit(image).convert(_MODES[how.channels])).reshape(image.height, image.width, -1)
    except (InvalidArgument, MemoryError):
        raise
    except Exception as error:  # Pillow has no one type for a broken file.
        raise InvalidArgument(f"the image is damaged ({str(error)[:100]!r})") from None


def _without_metadata(png: bytes) -> bytes:
    """Text and colour profiles change no pixel. Pillow would inflate them, and refuse the image if they are large."""
    kept, start, at = [], 0, 8
    while at < len(png) and (kind := png[at + 4 : at + 8]).isalpha():
        end = at + 12 + int.from_bytes(png[at : at + 4])
        if kind in _PNG_METADATA:
            kept.append(png[start:at])
            start = end
        at = end
    return b"".join([*kept, png[start:]])


def _check_size(how: DecodeImage, height: int, width: int) -> None:
    if height * width > MAX_PIXELS:
        raise InvalidArgument(f"an image of {height} by {width} is over the limit of {MAX_PIXELS} pixels")
    if any(wanted not in (size, VARIABLE) for size, wanted in zip((height, width), how.size, strict=True)):
        raise InvalidArgument(f"the image's size is {[height, width]}, not {list(how.size)}")


def _eight_bit(image: Any) -> Any:
    """Pillow would clip 16-bit grey to 255, and warns when it drops a palette's transparency."""
    if image.mode.startswith("I"):
        return need("PIL.Image", "images", "decoding images").fromarray((np.asarray(image) >> 8).astype(np.uint8))
    return image.convert("RGBA") if image.mode == "P" else image
