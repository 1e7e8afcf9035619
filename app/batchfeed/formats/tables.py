"""Every format but TFRecord is parsed into a series of `Table`s, each a run of rows whose columns are `Cells`."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol

import numpy as np

from batchfeed.formats.data_file import BadRecords, Place
from batchfeed.records.records import Column
from batchfeed.records.rows import Ints
from batchfeed.schema.component import ResolvedComponent
from batchfeed.schema.dtypes import Array, cast_array, cast_exactly

# Besides dtypes, `Cells.summarize` can report these kinds of cell.
DIGITS = "digits"  # Looks like a number, but would not survive as one: 007, or 30 digits.
NON_FINITE = "non-finite"  # A word such as "nan", which is a float only among numbers.
BLANK = "blank"  # An empty cell or "n/a", which is text unless the column has something else.
NOTHING = "nothing"  # An empty list.


class CellGroup(NamedTuple):
    """The cells of a column that have one dtype and shape: how many there are, and the row and value of the first."""

    dtype: str
    shape: tuple[int, ...]
    cells: int
    row: int
    value: object


@dataclass(frozen=True)
class ColumnRule:
    """How a column becomes a component. `declared` means that the user named its dtype, which allows conversions."""

    component: ResolvedComponent
    fill: Any = None
    declared: bool = False

    def empty(self, shown: str, whole: bool = True) -> str:
        """The message for an empty cell. Like those of `inexact` and `unfit`, it ends in advice."""
        example = "[]" if whole and self.component.shape else "nan" if self.component.dtype.kind == "f" else "VALUE"
        return (
            f"{shown}; pass --fill {self.component.name}={example} to give such cells a value, "
            "or --on-error skip to leave their rows out"
        )

    def inexact(self, cause: object) -> str:
        name = self.component.name
        if self.component.dtype_name != "float64":
            return self.unfit(cause)
        return f"{cause}; pass --dtype {name}=text to keep it, or --dtype {name}=float64 to allow that"

    def unfit(self, cause: object, fits_another_dtype: bool = True) -> str:
        retype = f"--dtype {self.component.name}=TYPE for a new queue, or " if fits_another_dtype else ""
        return f"{cause}; pass {retype}--on-error skip to leave such rows out"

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
        """The kinds of value that the cells hold, leaving out nulls."""

    def convert(self, rule: ColumnRule) -> Column:
        """The cells as a column of the rule's component. Raises `BadCells` if some do not fit."""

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

    def take(self, rows: Ints) -> "Table":
        return replace(
            self,
            rows=len(rows),
            cells=lambda name: self.cells(name).take(rows),
            place=lambda row: self.place(int(rows[row])),
            nbytes=self.nbytes * len(rows) // max(self.rows, 1),
        )

    def around(self, row: int, fault: BadRecords | None) -> Iterator["Table | BadRecords"]:
        """The rows before `row`, the fault, and the rest."""
        if fault is None:
            yield self
        else:
            yield from (self.take(np.arange(row)), fault, self.take(np.arange(row, self.rows)))


Tables = Iterator[Table | BadRecords]


def integer_dtype(low: int, high: int) -> str:
    if low >= -(2**63) and high < 2**63:
        return "int64"
    return "uint64" if low >= 0 and high < 2**64 else DIGITS
