"""Spark's and Impala's INT96 timestamps as text. No unit of Arrow's has both their range and their precision."""

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from batchfeed.formats.arrow.cells import is_list
from batchfeed.formats.arrow.tables import with_items


def as_text(micro: pa.Array, nano: pa.Array) -> pa.Array:
    """One column, as read in each unit. Microseconds reach any year; nanoseconds wrap, but have the last digits."""
    kind = micro.type
    if kind == nano.type:
        return micro
    if pa.types.is_struct(kind):
        fields = list(map(as_text, micro.flatten(), nano.flatten()))
        return pa.StructArray.from_arrays(fields, [field.name for field in kind], mask=micro.is_null())
    if is_list(kind):
        return with_items(micro, as_text(micro.flatten(), nano.flatten()))
    if not pa.types.is_timestamp(kind):
        return micro
    counts = [each.cast(pa.int64()).fill_null(0).to_numpy() for each in (micro, nano)]
    rest, text = counts[1] - counts[0] * 1000, micro.cast(pa.large_string())
    if rest.any():
        cells = text.to_pylist()
        for row in np.flatnonzero(rest):
            cells[row] = re.sub(r"\.\d{6}", rf"\g<0>{rest[row]:03}", cells[row])
        text = pa.array(cells, pa.large_string())
    return pc.replace_substring_regex(text, r"\.000000(\D|$)", r"\1")
