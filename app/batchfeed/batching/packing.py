"""Several records in one row.

The planner chooses rows by best fit, and lists a batch's records row by row. Filling rows in that order never takes
more rows than the plan did, so the order is all that has to travel.
"""

import operator
from bisect import bisect_left, insort
from collections.abc import Sequence

import numpy as np

from batchfeed.records.batch import Packing
from batchfeed.records.records import Column
from batchfeed.records.rows import Ints, offsets_of
from batchfeed.schema.dtypes import Array


def best_fit(sizes: Sequence[Sequence[int]], widths: Sequence[int], max_rows: int) -> list[list[int]]:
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
        insort(by_room, (list(map(operator.sub, room, size)), row))
    return rows


def rows_in_order(lengths: Sequence[Ints], widths: Sequence[int]) -> Ints:
    """Each record's row, if every row takes as many of the next records as fit."""
    ends = [offsets_of(each) for each in lengths]
    rows = np.empty(len(lengths[0]), np.int64)
    row = start = 0
    while start < len(rows):
        stops = (np.searchsorted(end, end[start] + width, "right") for end, width in zip(ends, widths, strict=True))
        stop = int(min(stops)) - 1
        rows[start:stop] = row
        row, start = row + 1, stop
    return rows


def pack(column: Column, record_rows: Ints, row_count: int, width: int) -> tuple[Array, Packing]:
    component, lengths = column.component, column.lengths[:, 0]
    starts = offsets_of(lengths)
    real = np.arange(width) < np.bincount(record_rows, lengths, row_count)[:, None]
    inner = component.shape_with([0])[1:]
    values = np.full((row_count, width, *inner), component.fill, component.dtype)
    values[real] = column.elements().reshape(-1, *inner)
    segment_ids, positions = np.zeros((2, row_count, width), np.int32)
    segment_ids[real] = np.repeat(np.arange(1, len(lengths) + 1), lengths)
    positions[real] = np.arange(starts[-1]) - np.repeat(starts[:-1], lengths)
    return values, Packing(segment_ids, positions, starts.astype(np.int32))
