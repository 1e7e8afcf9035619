"""A TFRecord frame: the payload's length, that length's checksum, the payload, and the payload's checksum."""

import struct
from collections.abc import Callable
from typing import TypeVar

import google_crc32c

from batchfeed.records.rows import Ints

HEADER = struct.Struct("<QI")
HEADER_BYTES = HEADER.size
CHECKSUM_BYTES = 4
FRAME_BYTES = HEADER_BYTES + CHECKSUM_BYTES

Checksums = TypeVar("Checksums", int, Ints)

crc32c: Callable[[bytes], int] = google_crc32c.value


def masked(crc: Checksums) -> Checksums:
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def header_of(length: int) -> bytes:
    return HEADER.pack(length, masked(crc32c(length.to_bytes(8, "little"))))


def frame(payload: bytes) -> bytes:
    return b"".join((header_of(len(payload)), payload, masked(crc32c(payload)).to_bytes(CHECKSUM_BYTES, "little")))


def looks_like_tfrecord(start: bytes) -> bool:
    """Whether the bytes start with a length and its checksum."""
    return start[:HEADER_BYTES] == header_of(int.from_bytes(start[:8], "little"))
