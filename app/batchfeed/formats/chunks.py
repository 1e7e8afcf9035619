"""Runs of records as they are read from a file, each record with the place from which it can be read again."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from batchfeed.errors import DataLoss
from batchfeed.formats.streams import BLOCK_BYTES, Stream


class Position(NamedTuple):
    """Where a record starts in the uncompressed stream, and how many come before it, skipped ones included."""

    offset: int = 0
    index: int = 0  # type: ignore[assignment]


START = Position()


@dataclass(slots=True)
class Chunk:
    values: list[bytes]
    offsets: Sequence[int]  # One for each value, and one for what follows.
    first: int
    skipped: DataLoss | None = None  # The error of a damaged record that was skipped. The chunk then has no values.

    def position(self, index: int) -> Position:
        return Position(self.offsets[index], self.first + index)

    @property
    def end(self) -> Position:
        return self.position(len(self.values))


def extended(stream: Stream, data: bytes, size: int) -> bytes:
    """`data` and what follows it: `size` bytes or somewhat more, or fewer at the end."""
    pieces, total = [data] if data else [], len(data)
    while total < size and (piece := stream.read(BLOCK_BYTES)):
        pieces.append(piece)
        total += len(piece)
    return b"".join(pieces)
