"""Recognizes a spreadsheet's last row of totals, which is not a record."""

import math
import re
from collections.abc import Iterable
from contextlib import suppress

import numpy as np

from batchfeed.formats.tables import BadCells, ColumnRule, Table
from batchfeed.schema.component import Component, ResolvedComponent

# Checking a sum keeps all rows in memory, so it is done only up to this size. Larger files seldom have totals.
MAX_SUMMED_BYTES = 2**22

_LABEL = re.compile(rb'[,;|\t" ]*(grand )?(total|sum)s?:?"?[,;|\t]', re.IGNORECASE)
_MAX_ROW_BYTES = 2**16
_AS_NUMBER = ColumnRule(ResolvedComponent(Component("total", "float64")), fill=0, declared=True)


def labelled_total(data: bytes) -> bytes | None:
    """The last line that is not blank, if it calls itself a total."""
    last = b"".join(data[-_MAX_ROW_BYTES:].rstrip(b" \t\r\n,;|").splitlines()[-1:])
    return last if _LABEL.match(last) else None


def ends_in_sums(tables: Iterable[Table]) -> bool:
    """Whether the last row has the sum of a column. Its label is not enough: "total" may be a word in a word list."""
    tables = [table for table in tables if table.rows]
    for name in tables[-1].names if sum(table.rows for table in tables) > 2 else ():
        with suppress(BadCells), np.errstate(all="ignore"):
            values = np.concatenate([table.cells(name).convert(_AS_NUMBER).elements() for table in tables])
            if np.count_nonzero(values) > 2 and math.isclose(values[:-1].sum(), values[-1], rel_tol=1e-6):
                return True
    return False
