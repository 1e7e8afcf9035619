"""How a record is kept: as an entry, which the script orders, and a payload, which it never sees.

Both are part of the stored layout.
"""

import io
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from batchfeed.records.records import Column, Records
from batchfeed.records.rows import LARGE_ROW, ROWS_IN_CACHE, Buffer, Ints, Rows, as_bytes
from batchfeed.schema.component import ResolvedComponent
from batchfeed.schema.queue import QueueSpec, resolve_components

Entries = NDArray[np.void]

CHUNK_ID_BYTES = 10
_HEADER = np.dtype("<i4")


class Layout:
    def __init__(self, spec: QueueSpec) -> None:
        self.components: Sequence[ResolvedComponent] = resolve_components(spec)
        self._has_priority = spec.kind == "priority"
        self._variable = [component.name for component in self.components if component.variable_axes]
        # Big-endian, so that entries sort as bytes; the id is a double because Lua's numbers are.
        self.entry = np.dtype(
            [
                ("priority", ">u8"),
                ("id", ">f8"),
                ("chunk", f"V{CHUNK_ID_BYTES}"),
                ("field", "V2"),
                ("size", ">u4"),
                ("lengths", ">i4", (len(self._variable),)),
            ]
        )
        self._axes = np.cumsum([0, *(len(component.variable_axes) for component in self.components)]).tolist()
        self._header_bytes = _HEADER.itemsize * (
            self._axes[-1] + sum(1 + component.is_string for component in self.components)
        )

    def read(self, blob: bytes) -> Entries:
        return np.frombuffer(blob, self.entry)

    def entries(self, records: Records, chunk: bytes) -> Entries:
        """Those of one chunk's records, still without ids."""
        entries = np.zeros(len(records), self.entry)
        if self._has_priority:
            entries["priority"] = records.columns[0].elements().view(np.uint64) ^ np.uint64(2**63)
        entries["chunk"], entries["size"] = chunk, records.sizes()
        entries["field"] = np.arange(len(records), dtype=">u2").view("V2")
        for index, column in enumerate(column for column in records.columns if column.component.variable_axes):
            entries["lengths"][:, index] = column.lengths[:, 0]
        return entries

    def lengths(self, entries: Entries) -> dict[str, Ints]:
        return {name: entries["lengths"][:, index].astype(np.int64) for index, name in enumerate(self._variable)}

    def payloads(self, records: Records) -> list[bytes]:
        """For each record: the lengths of its variable axes, the sizes of its parts, and the parts."""
        parts = [part for column in records.columns for part in column.parts]
        table = np.column_stack([*(column.lengths for column in records.columns), *(part.sizes for part in parts)])
        headers = Rows(np.full(len(records), self._header_bytes), as_bytes(table.astype(_HEADER)))
        return list(map(b"".join, zip(headers.read(), *(part.read() for part in parts), strict=True)))

    def records(self, entries: Entries, payloads: Sequence[Any]) -> Records:
        width = self._header_bytes
        headers = np.frombuffer(b"".join([payload[:width] for payload in payloads]), _HEADER)
        table = headers.reshape(-1, width // _HEADER.itemsize).astype(np.int64)
        sizes = np.ascontiguousarray(table[:, self._axes[-1] :].T)
        pieces = _cut(payloads, np.column_stack([np.full(len(table), width), sizes.T]))
        parts = (Rows(own, pieces[number :: 1 + len(sizes)]) for number, own in enumerate(sizes, 1))
        columns = [
            Column(component, table[:, start:stop], *[next(parts) for _ in range(1 + component.is_string)])
            for component, (start, stop) in zip(self.components, pairwise(self._axes), strict=True)
        ]
        return Records(columns, ids_of(entries))


def _cut(payloads: Sequence[bytes], sizes: Ints) -> list[Buffer]:
    """Each payload's pieces in turn, given a row of sizes for each. A small piece is cheaper to copy than to view."""
    if sizes.sum() < LARGE_ROW * len(sizes):
        pieces: list[Buffer] = []
        for at in range(0, len(payloads), ROWS_IN_CACHE):
            block = slice(at, at + ROWS_IN_CACHE)
            pieces += map(io.BytesIO(b"".join(payloads[block])).read, sizes[block].ravel().tolist())
        return pieces
    return [
        piece
        for payload, own in zip(payloads, sizes, strict=True)
        for piece in Rows(own, np.frombuffer(payload, np.uint8)).pieces()
    ]


def ids_of(entries: Entries) -> Ints:
    return entries["id"].astype(np.int64)


def chunks_in(blob: bytes) -> list[bytes]:
    return [blob[start : start + CHUNK_ID_BYTES] for start in range(0, len(blob), CHUNK_ID_BYTES)]
