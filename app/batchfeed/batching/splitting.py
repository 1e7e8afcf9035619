"""Plans records that go on in further rows, as `too_long="split"` asks, and cuts them into those pieces.

A plan has all the pieces of a record or none, and deals them from the record's start to its end. So whatever step a
consumer stops at, one number says how much of a record is done.
"""

from dataclasses import replace
from itertools import chain

import numpy as np
from numpy.typing import NDArray

from batchfeed.batching.batch_format import BatchFormat
from batchfeed.batching.plan import Plan, Step, Window, plan
from batchfeed.batching.too_long import MAX_PIECES, NO_IDS, cut
from batchfeed.records.records import Records
from batchfeed.records.rows import Ints, positions_in
from batchfeed.schema.base import MAX_RECORDS
from batchfeed.schema.batch import ConsumerSpec

WHOLE = MAX_RECORDS  # The `stop` of a record that is not split.


def plan_pieces(
    batch_format: BatchFormat, spec: ConsumerSpec, window: Window, ids: Ints, starts: Ints, random: np.random.Generator
) -> Plan:
    """Of each record, what comes before its place in `starts` is done already."""
    name, width = next(iter(batch_format.packed.items()))
    left, most = window.lengths[name] - starts, batch_format.limits[name]
    if len(too_long := np.flatnonzero(left > MAX_PIECES * most)):
        return Plan([], too_long)
    # A window of long records makes far more pieces than it has records, so the later ones wait for the next plan.
    count = min(window.count, int(np.searchsorted(left.cumsum(), max(spec.window * most, spec.step_size * width))) + 1)
    counts = np.maximum(1, -(-left[:count] // most))
    records = np.repeat(np.arange(count), counts)  # Of each piece.
    sizes = np.minimum(most, left[records] - positions_in(counts) * most)
    pieces = replace(
        window,
        count=len(records),
        lengths={each: sizes if each in batch_format.packed else own[records] for each, own in window.lengths.items()},
        carried=int(counts[: window.carried].sum()) if window.carried < count else 0,
        flush=window.flush and count == window.count,
        epochs=None if window.epochs is None else window.epochs[records],
    )
    planned = plan(batch_format, spec, pieces, random).steps
    dealt = np.concatenate([NO_IDS, *chain.from_iterable(planned)])
    is_complete = (np.bincount(records[dealt], minlength=count) == counts)[records]
    steps = [[batch[is_complete[batch]] for batch in step] for step in planned]
    steps = [step for step in steps if any(map(len, step))]
    # Taking incomplete records out leaves gaps. If those are large, a short step for all the rest wastes less.
    gaps = sizes[dealt[~is_complete[dealt]]].sum()
    if 2 * gaps > spec.step_size * width or (not steps and (planned or count < window.count)):
        steps = plan(batch_format, spec, replace(pieces, flush=True), random).steps
    return _in_order(steps, records, sizes, ids, starts, (counts > 1) | (starts[:count] > 0))


def _in_order(
    steps: list[Step], records: Ints, sizes: Ints, ids: Ints, starts: Ints, is_split: NDArray[np.bool_]
) -> Plan:
    """Give each piece the next part of its record. The record itself goes into the step that has its last piece."""
    spans, is_last = np.tile([0, WHOLE], (len(records), 1)), ~is_split[records]
    reached, last_pieces, tables = starts.tolist(), {}, []
    for step in steps:
        pieces = np.concatenate(step)
        split = pieces[is_split[records[pieces]]]
        for piece in split.tolist():
            start = reached[record := records.item(piece)]
            reached[record], last_pieces[record] = start + sizes.item(piece), piece
            spans[piece] = start, reached[record]
        ranks = np.repeat(np.arange(len(step)), list(map(len, step)))
        tables.append(np.column_stack([ranks, ids[records[pieces]], spans[pieces]]).tolist() if len(split) else [])
    is_last[list(last_pieces.values())] = True
    return Plan([[records[batch[is_last[batch]]] for batch in step] for step in steps], NO_IDS, tables)


def pieces_of(records: Records, rows: Ints, spans: Ints, batch_format: BatchFormat) -> Records:
    """Those `rows` of the records, each with its packed components cut to a [start, stop] of `spans`."""
    assert records.ids is not None
    columns = [
        cut(column, rows, *spans.T) if column.component.name in batch_format.packed else column.take(rows)
        for column in records.columns
    ]
    return Records(columns, records.ids[rows], records.epoch)
