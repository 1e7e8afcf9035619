"""Where the bytes of an enqueue go as they arrive. Each large value gets its own buffer, which a store can keep."""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from batchfeed.errors import InvalidArgument
from batchfeed.records.records import Column, Records
from batchfeed.records.rows import Bytes, Rows, are_large
from batchfeed.schema.component import Components, ResolvedComponent
from batchfeed.wire import safetensors
from batchfeed.wire.binary_records import LENGTHS, from_tensors, unpadded_sizes


class ReceiveBuffers:
    def __init__(self, components: Components) -> None:
        self._components = components
        self._columns: dict[str, Column] = {}
        self._others: dict[str, tuple[safetensors.Entry, Bytes]] = {}
        self.has_body = False
        self.other_bytes = 0  # Those that are yet to be checked.

    def buffers_for(self, start: Bytes, size: int) -> list[Bytes] | None:
        """The buffers that a body is to fill, in order. None if its start does not tell, or is wrong."""
        if (header_size := safetensors.header_size(start)) > min(safetensors.SMALL_HEADER_BYTES, len(start) - 8):
            return None
        try:
            entries, _ = safetensors.read_header(start, size)
        except InvalidArgument:
            return None
        places: dict[str, Sequence[Bytes]] = {}
        for component in self._components:
            with suppress(InvalidArgument):  # `records` meets it again.
                if component.name in entries and (column := _large_column(component, entries, start)):
                    self._columns[component.name], places[component.name] = column, column.values.pieces()
        buffers = [np.empty(8 + header_size, np.uint8)]
        for name, entry in sorted(entries.items(), key=lambda item: item[1].start):
            if name not in places:
                places[name] = [np.empty(entry.end - entry.start, np.uint8)]
                self._others[name] = entry, places[name][0]
                self.other_bytes += entry.end - entry.start
            buffers += places[name]
        self.has_body = True
        return buffers

    def records(self) -> Records:
        """Once the buffers are full."""
        tensors = {name: entry.array(data) for name, (entry, data) in self._others.items()}
        return from_tensors(self._components, tensors, self._columns)


def _large_column(component: ResolvedComponent, entries: dict[str, safetensors.Entry], start: Bytes) -> Column | None:
    values, table = entries[component.name], entries.get(component.name + LENGTHS) if component.variable_axes else None
    nbytes, count = values.end - values.start, (table or values).shape[:1]
    if not count or not are_large(nbytes, max(1, count[0])) or (table and table.end > len(start)):
        return None
    found = unpadded_sizes(component, values, table.array(start[table.start : table.end].copy()) if table else None)
    if found is None:
        return None
    lengths, sizes = found
    return Column(component, lengths, Rows(sizes, [np.empty(size, np.uint8) for size in sizes.tolist()], are_own=True))
