"""Rows as the arguments of a Valkey command."""

from collections.abc import Iterable
from itertools import chain, repeat

from batchfeed.kernels.arrays import Buffer, Bytes, Ints
from batchfeed.kernels.columns import cut
from batchfeed.kernels.dispatch import kernel

FIELD_BYTES = 8  # With its framing.


def framed_pairs(fields: Bytes, sizes: Ints, rows: Iterable[Buffer]) -> list[Buffer]:
    """Each field, which is framed already, and then its row as an argument. The rows are not copied."""
    lengths = map(b"$%d\r\n".__mod__, sizes.tolist())
    return list(chain.from_iterable(zip(fields.view(f"V{FIELD_BYTES}").tolist(), lengths, rows, repeat(b"\r\n"))))


@kernel
def join_pairs(fields: Bytes, sizes: Ints, data: Bytes, /) -> bytearray:
    """`framed_pairs` in one piece, for rows of these `sizes` that lie end to end in `data`."""
    if len(fields) != FIELD_BYTES * len(sizes):
        raise ValueError("each row needs a field")
    return bytearray().join(framed_pairs(fields, sizes, cut(data, sizes)))
