"""Every format but TFRecord is parsed into a series of `Table`s, each a run of rows whose columns are `Cells`."""

import json
import math
import shlex
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol

import numpy as np

from batchfeed.formats.data_file import SURVEY_ALL, BadRecords, Place
from batchfeed.records.records import Column
from batchfeed.records.rows import Ints
from batchfeed.schema.component import ResolvedComponent
from batchfeed.schema.dtypes import Array, cast_array, cast_exactly, is_float
from batchfeed.schema.shapes import VARIABLE

# Besides dtypes, `Cells.summarize` can report these kinds of cell.
DIGITS = "digits"  # Looks like a number, but would not survive as one: 007, or 30 digits.
NON_FINITE = "non-finite"  # A word such as "nan", which is a float only among numbers.
BLANK = "blank"  # An empty cell or "n/a", which is text unless the column has something else.
NOTHING = "nothing"  # An empty list.
NULL = "null"  # A null or an absent key. With a shape, a list that holds nulls.
IRREGULAR = "irregular"  # No tensor: an object, ragged lists, or text and numbers in one list.
UNREADABLE = "unreadable"  # No component takes it, so it has no say in the type.
ELIDED = "elided"  # A list that was printed with "..." for most of its items.
IGNORED = "ignored"  # A list that holds IGNORE_INDEX. It is in the group of its dtype as well.

MAX_TABLE_ROWS = 2**16
IGNORE_INDEX = -100  # PyTorch's losses leave out a target with this value.
PRESENT = ".present"  # Ends the name of a component's companion, which is false where the file had no value.


class CellGroup(NamedTuple):
    """The cells of a column that have one dtype and shape: how many there are, and the row and value of the first."""

    dtype: str
    shape: tuple[int, ...]
    cells: int
    row: int
    value: object


def flag(option: str, name: str, value: str) -> str:
    """An option as advice gives it, so that it can be pasted into a shell."""
    return f"{option} {shlex.quote(f'{name}={value}')}"


@dataclass(frozen=True)
class ColumnRule:
    """How a column becomes a component. `declared` means that the user named its dtype, which allows conversions."""

    component: ResolvedComponent
    fill: Any = None
    declared: bool = False
    companion: ResolvedComponent | None = None
    on_json_text: Callable[[], None] = lambda: None  # Called when values that are no text are kept as JSON text.
    declared_json: bool = False

    @property
    def takes_json(self) -> bool:
        return self.component.is_string and self.component.shape == ()

    @property
    def neutral(self) -> Any:
        kind = self.component.dtype.kind
        return "" if self.component.is_string else False if kind == "b" else math.nan if self._is_float else 0

    @property
    def _is_float(self) -> bool:
        return is_float(self.component.dtype)

    def item_fill(self) -> Any:
        """What stands in for a null inside a list, or None if nothing may."""
        if self.fill is not None:
            return None if isinstance(self.fill, list) else self.fill
        return self.neutral if self.companion and self.companion.shape else None

    def whole_fill(self) -> Any:
        """What stands in for a cell that is null, or None if nothing may."""
        if self.fill is None and (self.companion is None or self.companion.shape):
            return None
        fill = self.neutral if self.fill is None else self.fill
        if isinstance(fill, list | dict) or not self.component.shape:
            return fill
        return np.full([max(size, 0) for size in self.component.shape], fill, object).tolist()

    def empty(self, shown: str, is_item: bool = False) -> str:
        """The message for an empty cell. Like those of `inexact` and `unfit`, it ends in advice."""
        example = "" if self.component.is_string else "nan" if self._is_float else json.dumps(self.neutral)
        if not is_item and self.component.shape == (VARIABLE,):
            example = "[]"
        fill = flag("--fill", self.component.name, example)
        return f"{shown}; pass {fill} to give such cells a value, or {SURVEY_ALL} for a new queue that marks them"

    def inexact(self, cause: object) -> str:
        keep, allow = (flag("--dtype", self.component.name, dtype) for dtype in ("text", "float64"))
        return f"{cause}; pass {keep} to keep it, or {allow} to allow that"

    def unfit(self, cause: object, dtype: str) -> str:
        return f"{cause}; pass {flag('--dtype', self.component.name, dtype)} for a new queue"

    @property
    def rounds_integers(self) -> bool:
        """Declaring float64 allows rounding: no dtype is wider, so large integers among floats have no other way in."""
        return self.component.dtype_name == "float64" and self.declared

    def cast(self, array: Array) -> Array:
        return (cast_array if self.rounds_integers else cast_exactly)(array, self.component.dtype)


class BadCells(Exception):
    """The rows whose cells cannot be converted, and the cause for the first of them."""

    def __init__(self, rows: Sequence[int] | Ints, cause: str) -> None:
        self.rows, self.cause = np.asarray(rows, np.int64), cause


class Cells(Protocol):
    """One column of a run of rows."""

    def summarize(self) -> list[CellGroup]:
        """The kinds of value that the cells hold."""

    def convert(self, rule: ColumnRule) -> Column:
        """The cells as a column of the rule's component. Raises `BadCells` if some do not fit."""

    def present(self, rule: ColumnRule) -> Any:
        """The values of the rule's companion, for cells that fit: a bool for each cell, or for each of its items."""

    def take(self, rows: Ints) -> "Cells": ...


@dataclass(frozen=True)
class Table:
    rows: int
    names: Sequence[str]
    cells: Callable[[str], Cells]
    place: Callable[[int], Place]
    nbytes: int  # About how many bytes of the file the rows take.
    named: bool = True  # False if the names are made up, so that columns go to components by position.
    sparse: bool = False  # True if other rows may have columns that these lack.
    has_nulls: Collection[str] = ()  # Columns that are known to have nulls, if only in other rows.

    def take(self, rows: Ints) -> "Table":
        return replace(
            self,
            rows=len(rows),
            cells=lambda name: self.cells(name).take(rows),
            place=lambda row: self.place(int(rows[row])),
            nbytes=self.nbytes * len(rows) // max(self.rows, 1),
        )


Tables = Iterator[Table | BadRecords]


def integer_dtype(low: int, high: int) -> str:
    if low >= -(2**63) and high < 2**63:
        return "int64"
    return "uint64" if low >= 0 and high < 2**64 else DIGITS
