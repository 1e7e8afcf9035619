"""Several records in one row.

The planner chooses rows by best fit, and lists a batch's records row by row. Filling rows in that order never takes
more rows than the plan did, so the order is all that has to travel.
"""

import operator
from bisect import bisect_left, insort
from collections.abc import Sequence
from heapq import heappop, heappush

import numpy as np

from batchfeed.kernels.batches import fill_rows, number_segments, pad
from batchfeed.records.batch import Packing
from batchfeed.records.buffers import allocate
from batchfeed.records.records import Column
from batchfeed.records.rows import Ints, offsets_of
from batchfeed.schema.dtypes import Array


def best_fit(
    sizes: Sequence[Sequence[int]], widths: Sequence[int], max_rows: int, max_in_row: int | None = None
) -> list[list[int]]:
    """Put each record in the row that has room and is fullest in the first component. One that fits none stays out."""
    rows: list[list[int]] = []
    by_room: list[tuple[list[int], int]] = []
    for record, size in enumerate(sizes):
        place = bisect_left(by_room, ([size[0]],))
        while place < len(by_room) and len(size) > 1 and any(map(operator.lt, by_room[place][0], size)):
            place += 1
        if place < len(by_room):
            room, row = by_room.pop(place)
        elif len(rows) < max_rows:
            room, row = list(widths), len(rows)
            rows.append([])
        else:
            continue
        rows[row].append(record)
        if len(rows[row]) != max_in_row:
            insort(by_room, (list(map(operator.sub, room, size)), row))
    return rows


def spread(rows: Sequence[Ints], batch_count: int, batch_size: int) -> list[list[Ints]]:
    """Share the rows out so that the batches have about equally many records. In each, they keep their order."""
    batches: list[list[int]] = [[] for _ in range(batch_count)]
    by_records = [(0, batch) for batch in range(batch_count)]
    for row in sorted(range(len(rows)), key=lambda row: -len(rows[row])):
        records, batch = heappop(by_records)
        batches[batch].append(row)
        if len(batches[batch]) < batch_size:
            heappush(by_records, (records + len(rows[row]), batch))
    return [[rows[row] for row in sorted(batch)] for batch in batches]


def rows_in_order(lengths: Sequence[Ints], widths: Sequence[int]) -> Ints:
    """Each record's row, if every row takes as many of the next records as fit."""
    rows = np.empty(len(lengths[0]), np.int64)
    fill_rows(lengths, np.array(widths, np.int64), rows)
    return rows


def pack(column: Column, record_rows: Ints, row_count: int, width: int, count: int) -> tuple[Array, Packing]:
    """Fillers of no length bring the records up to `count`."""
    component, lengths = column.component, column.lengths[:, 0]
    segment_ids, positions = np.zeros((2, row_count, width), np.int32)
    number_segments(lengths, record_rows, width, segment_ids, positions)
    shape = (row_count, *component.shape_with([width]))
    if component.is_string:
        values = np.full(shape, component.fill, component.dtype)
        values[segment_ids > 0] = column.elements().reshape(-1, *shape[2:])
    else:  # The records of one row lie end to end already, so they are padded as one.
        row_sizes = np.bincount(record_rows, column.values.sizes).astype(np.int64)
        row_bytes = width * component.fixed_bytes
        padded = allocate(row_count * row_bytes)
        pad(column.values.spans(0, len(lengths)), row_sizes, component.fill_bytes, False, row_bytes, padded)
        values = np.ndarray(shape, component.dtype, padded)
    if count > len(lengths):
        lengths = np.pad(lengths, (0, count - len(lengths)))
    return values, Packing(segment_ids, positions, offsets_of(lengths).astype(np.int32))
