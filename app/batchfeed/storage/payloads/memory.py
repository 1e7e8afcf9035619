"""Payloads in memory. A record is a row of an arena, except that each large value keeps a buffer of its own.

A row has a header of int64s, with each component's lengths and, for strings, the size of its values. The parts follow.
A header that would only be one length of numbers is left out, since the record's size tells it.
"""

import asyncio
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import repeat

import numpy as np

from batchfeed.core.entries import Entries
from batchfeed.core.index import RecordIndex
from batchfeed.core.slots import LOOKS_PER_MOVE, SWEPT_AT_ONCE
from batchfeed.records.buffers import allocate
from batchfeed.records.records import SIZE_BYTES, Column, Records, element_counts, record_bytes
from batchfeed.records.rows import LARGE_ROW, Buffer, Ints, Rows, as_bytes, repeated
from batchfeed.schema.component import Components
from batchfeed.storage.allocator import release_gradually
from batchfeed.storage.budget import Budget
from batchfeed.storage.payloads.arena import Arena
from batchfeed.storage.payloads.base import Cost, PayloadOwner

_OWN_SPARE_BYTES = 128 * 2**10
# Moving rows costs as much as reading them, and fresh pages more. So a server's queue shrinks once it has gone quiet.
QUIET_SECONDS = 1.0
_FREED_PER_TURN = 4096
_MOVED_AT_ONCE_BYTES = 2**20
_RELEASED_AT_ONCE_BYTES = 32 * 2**20

LargeValues = dict[int, dict[int, Buffer]]  # By record, and then by the number of the part.


@dataclass
class Spare:
    """How many more bytes of free cells some queues may keep between them, for their next records."""

    nbytes: int = 0


class MemoryPayloads:
    """A `free` may move any record, so entries must be read from the index just before a `get`."""

    location = np.dtype(np.int64)
    largest_record = None
    is_remote = False

    def __init__(self, components: Components, memory: Budget, spare: Spare) -> None:
        self._components = components
        numbers = sum(len(each.variable_axes) + each.is_string for each in components)
        fixed = [each.fixed_bytes for each in components if not each.variable_axes]
        # If there is just one length, a record has `_fixed_bytes`, and `_unit_bytes` for each unit of that length.
        self._fixed_bytes = sum(fixed)
        self._unit_bytes = sum(each.fixed_bytes for each in components if each.variable_axes) if numbers == 1 else 0
        self._header_bytes = 0 if self._unit_bytes else 8 * numbers
        self._arena = Arena(None if numbers else sum(nbytes for nbytes in fixed if nbytes < LARGE_ROW))
        self.costs = [Cost(memory, self._header_bytes + self._arena.overhead)]
        self._large: LargeValues = {}  # By location.
        self._spare, self._spare_kept = spare, 0
        self._index: RecordIndex | None = None
        self._is_served = memory.limit is not None  # An in-process caller may never give its event loop a turn.
        self._is_busy = False
        self._shrinking: asyncio.Handle | None = None

    async def attach(self, owner: PayloadOwner | None) -> None:
        self._index = None if owner is None else owner.index
        if self._shrinking is not None:
            self._shrinking.cancel()
            self._shrinking = None
        large, self._large = self._large, {}
        release_gradually([*self._arena.release(), _release(large)])
        self._keep_spare()

    async def put(self, records: Records) -> Ints:
        if not len(records):
            return np.empty(0, np.int64)
        parts = [part for column in records.columns for part in column.parts]
        sizes, data, large = [], [], []
        if self._header_bytes:
            sizes, data = [repeated(self._header_bytes, len(records))], [as_bytes(_header_of(records))]
        for part in parts:
            small_sizes, rows = _small_sizes(part.sizes)
            large.append(zip(rows, part.to_keep(rows), strict=True))
            sizes.append(small_sizes)
            data.append((part.take(small_sizes.nonzero()[0]) if rows else part).packed())
        locations = self._arena.put(sizes, data)
        for number, values in enumerate(large):
            for row, value in values:
                self._large.setdefault(locations.item(row), {})[number] = value
        self._keep_spare()
        return locations

    async def flush(self) -> None:
        pass

    async def get(self, entries: Entries) -> Records:
        counts = self._cell_counts(entries, large := self._large_of(entries))
        cells = self._arena.cells_of(entries["location"], counts)
        lengths, sizes = _read_header(self._components, self._header(entries, cells, counts))
        small = list(map(_small_sizes, sizes))
        in_cells = [repeated(self._header_bytes, len(entries))] if self._header_bytes else []
        in_cells += [own for own, _ in small]
        buffers = [allocate(int(np.add.reduce(own))) for own in in_cells]
        self._arena.read(cells, in_cells, buffers)
        data = buffers[-len(sizes) :]
        parts = []
        for number, (own, (small_sizes, rows), packed) in enumerate(zip(sizes, small, data, strict=True)):
            if rows:
                pieces = list(Rows(small_sizes, packed).pieces()) if len(packed) else [packed.data] * len(own)
                for row in rows:
                    pieces[row] = large[row][number]
            parts.append(Rows(own, pieces if rows else packed))
        columns = [
            Column(component, own, *[parts.pop(0) for _ in range(1 + component.is_string)])
            for component, own in zip(self._components, lengths, strict=True)
        ]
        return Records(columns, entries["id"].copy())

    def _header(self, entries: Entries, cells: Ints, counts: Ints) -> Ints:
        if self._header_bytes:
            return self._arena.first_numbers(cells, counts, self._header_bytes // 8)
        if self._unit_bytes:
            lengths: Ints = (entries["size"] - self._fixed_bytes) // self._unit_bytes
            return lengths[:, None]
        return np.empty((len(entries), 0), np.int64)

    def free(self, entries: Entries) -> None:
        large = self._large_of(entries, remove=True)
        freed = self._arena.free(entries["location"], self._cell_counts(entries, large))
        if self._index is not None:
            spare = (_OWN_SPARE_BYTES + self._spare_kept + self._spare.nbytes) // self._arena.cell_bytes
            self._arena.pool.shrink(freed, spare, partial(self._sweep, self._index))
        self._keep_spare()

    def _keep_spare(self) -> None:
        allowed = self._spare_kept + self._spare.nbytes
        self._spare_kept = min(allowed, self._arena.pool.excess * self._arena.cell_bytes)
        self._spare.nbytes = allowed - self._spare_kept
        self._is_busy = True
        if self._is_served and self._spare_kept > _OWN_SPARE_BYTES and self._shrinking is None:
            self._shrinking = asyncio.get_running_loop().call_later(QUIET_SECONDS, self._shrink_if_quiet)

    def _shrink_if_quiet(self) -> None:
        """A little at each turn of the event loop."""
        assert self._index is not None
        loop, spare = asyncio.get_running_loop(), _OWN_SPARE_BYTES // self._arena.cell_bytes
        if self._is_busy:
            self._shrinking = loop.call_later(QUIET_SECONDS, self._shrink_if_quiet)
        else:
            has_more = self._arena.pool.shrink(_FREED_PER_TURN, spare, partial(self._sweep, self._index))
            self._keep_spare()
            self._shrinking = loop.call_soon(self._shrink_if_quiet) if has_more else None
        self._is_busy = False

    def _large_of(self, entries: Entries, remove: bool = False) -> LargeValues:
        """The entries' large values, by their places among the entries."""
        if not self._large:
            return {}
        rows, find = (entries["size"] >= LARGE_ROW).nonzero()[0], self._large.pop if remove else self._large.get
        found = map(find, entries["location"][rows].tolist(), repeat(None))
        return {row: values for row, values in zip(rows.tolist(), found, strict=True) if values}

    def _cell_counts(self, entries: Entries, large: LargeValues) -> Ints:
        sizes = entries["size"] + self._header_bytes
        if large:
            sizes[list(large)] -= [sum(map(len, values.values())) for values in large.values()]
        return self._arena.counts(sizes)

    def _sweep(self, index: RecordIndex) -> Iterator[int]:
        """Go through the index for rows to move. It begins at the end, since the index moves entries to the front."""
        pool, stop = self._arena.pool, len(index.entries)
        while stop := min(stop, len(index.entries)):
            start = max(0, stop - SWEPT_AT_ONCE)
            is_high = self._arena.is_high(index.entries["location"][start:stop]) & index.is_live[start:stop]
            high = start + is_high.nonzero()[0][::-1]
            # Their sizes may be far above the mean, so the step ends early if it has moved enough.
            nbytes = np.add.accumulate(np.minimum(index.sizes(high), LARGE_ROW) + self._arena.width)
            if (count := int(nbytes.searchsorted(_MOVED_AT_ONCE_BYTES))) < len(high):
                high, start = high[: count + 1], high.item(count)
            moved = self._move_down(index, high) if len(high) else 0
            yield 1 + (stop - start) * pool.count // len(index.entries) + LOOKS_PER_MOVE * moved
            stop = start

    def _move_down(self, index: RecordIndex, slots: Ints) -> int:
        entries = index.get(slots)
        counts = self._cell_counts(entries, large := self._large_of(entries, remove=True))
        index.entries["location"][slots] = locations = self._arena.move_down(entries["location"], counts)
        self._large.update((locations.item(row), values) for row, values in large.items())
        return int(np.add.reduce(counts))


def _header_of(records: Records) -> Ints:
    tables = []
    for column in records.columns:
        tables += [column.lengths, column.values.sizes[:, None]] if column.component.is_string else [column.lengths]
    return np.concatenate(tables, axis=1, dtype=np.int64)


def _read_header(components: Components, header: Ints) -> tuple[list[Ints], list[Ints]]:
    """The lengths of each component, and the sizes of each part."""
    lengths, sizes, start = [], [], 0
    for component in components:
        stop = start + len(component.variable_axes)
        lengths.append(own := header[:, start:stop].copy())
        if component.is_string:
            sizes += [header[:, stop].copy(), element_counts(component, own) * SIZE_BYTES]
        else:
            sizes.append(record_bytes(component, own))
        start = stop + component.is_string
    return lengths, sizes


def _small_sizes(sizes: Ints) -> tuple[Ints, Sequence[int]]:
    """The sizes with 0 for each large value, and the rows that have one."""
    if not len(sizes) or sizes.item(sizes.argmax()) < LARGE_ROW:
        return sizes, ()
    is_large = sizes >= LARGE_ROW
    return np.where(is_large, 0, sizes), is_large.nonzero()[0].tolist()


def _release(large: LargeValues) -> Iterator[None]:
    nbytes = 0
    while large:
        nbytes += sum(map(len, large.popitem()[1].values()))
        if nbytes > _RELEASED_AT_ONCE_BYTES:
            nbytes = 0
            yield
