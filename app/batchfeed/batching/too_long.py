"""What becomes of records that are longer than a batch allows."""

import numpy as np

from batchfeed.batching.batch_format import BatchFormat
from batchfeed.errors import TooLarge
from batchfeed.records.convert import to_column
from batchfeed.records.records import Column, Records
from batchfeed.records.rows import Ints, Rows, as_bytes
from batchfeed.schema.base import brief
from batchfeed.schema.dtypes import Array

NO_IDS: Ints = np.empty(0, np.int64)
# A record's pieces are planned all at once, while the queue's other callers wait.
MAX_PIECES = 2**17


def apply_limits(records: Records, batch_format: BatchFormat) -> tuple[Records, Ints]:
    """Truncate, skip or refuse records that are too long. Gives those that remain, and the ids of those skipped."""
    assert records.ids is not None
    if not (limits := batch_format.limits):
        return records, NO_IDS
    lengths = {name: column.lengths[:, 0] for column in records.columns if (name := column.component.name) in limits}
    over = batch_format.too_long(lengths, len(records))
    if not over.any() or batch_format.spec.too_long == "truncate":
        columns = [_truncated(column, batch_format) for column in records.columns]
        return Records(columns, records.ids, records.epoch), NO_IDS
    if batch_format.spec.too_long == "skip":
        return records.take(np.flatnonzero(~over)), records.ids[over]
    first, ids = int(over.argmax()), records.ids[over].tolist()
    name = next(name for name, limit in limits.items() if lengths[name][first] > limit)
    raise TooLarge(
        f"record {ids[0]} has length {lengths[name][first]} in {name!r}, and a batch allows {limits[name]}"
        + (f", in at most {MAX_PIECES} pieces" if batch_format.spec.too_long == "split" else "")
        + (f"; records {brief(ids[1:])} are too long as well" if ids[1:] else "")
        + ". Set too_long to 'truncate' or 'skip' (a named consumer changes by resuming from a state), or catch "
        "this inside the stream's `with` block and go on without them",
        component=name,
        ids=ids,
    )


def _truncated(column: Column, batch_format: BatchFormat) -> Column:
    name = column.component.name
    if (limit := batch_format.limits.get(name)) is None or not (
        excess := np.maximum(column.lengths[:, 0] - limit, 0)
    ).any():
        return column
    starts = excess * (batch_format.length_options[name].truncate_side == "left")
    return cut(column, np.arange(len(starts)), starts, starts + limit)


def cut(column: Column, rows: Ints, starts: Ints, stops: Ints) -> Column:
    """Those `rows` of the column, each from its start to its stop along the first variable axis."""
    component, lengths = column.component, column.lengths[rows]
    kept = np.minimum(stops, lengths[:, 0]) - starts

    def part(array: Array, place: int) -> Array:
        return array[(slice(None),) * component.variable_axes[0] + (slice(starts[place], stops[place]),)]

    if component.is_string:
        arrays = column.arrays()
        return to_column(component, [part(arrays[row], place) for place, row in enumerate(rows.tolist())])
    pieces = list(column.values.take(rows).pieces())
    for place in np.flatnonzero(kept < lengths[:, 0]).tolist():
        shape = component.shape_with(lengths[place].tolist())
        pieces[place] = as_bytes(
            part(np.frombuffer(pieces[place], np.uint8).view(component.dtype).reshape(shape), place)
        )
    lengths[:, 0] = kept
    return Column(component, lengths, Rows.of(pieces))
