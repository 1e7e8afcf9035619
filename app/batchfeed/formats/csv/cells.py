"""The cells of a CSV file, which are text: inferring their types, and converting them to numbers or lists."""

import re
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from batchfeed.errors import InvalidArgument
from batchfeed.formats.arrow.cells import string_column
from batchfeed.formats.csv import number_spelling as spelling
from batchfeed.formats.csv.arrays import as_numpy, taken
from batchfeed.formats.csv.list_spelling import as_list, json_spelling, without_ellipsis
from batchfeed.formats.csv.number_spelling import AMBIGUOUS, MISSING, NON_FINITE_WORD, UNSEEN
from batchfeed.formats.tables import (
    BLANK,
    DIGITS,
    ELIDED,
    NON_FINITE,
    BadCells,
    CellGroup,
    ColumnRule,
    flag,
    integer_dtype,
)
from batchfeed.formats.value_cells import Unreadable, ValueCells
from batchfeed.records.records import Column
from batchfeed.records.rows import Ints
from batchfeed.schema.base import brief
from batchfeed.schema.dtypes import Array, cast_array, cast_exactly, cast_numbers, first_gap, is_float

Mask = NDArray[np.bool_]

_BOOL = r"(?i:true|false)"
_INTEGER = r"[+-]?\d+"
# Postal codes and telephone numbers, which would lose their first characters as numbers.
_PADDED = r"[+-]?0\d+|\+\d{7,}"
# These need no further checks: they lose no leading zeros, and fit int64 or float64.
_SIMPLE_INTEGER = r"0|-?[1-9]\d{0,17}"
_SIMPLE_FLOAT = r"-?(?:0|[1-9]\d{0,14})(?:\.\d+)?(?:[eE][+-]?\d\d?)?"


def _matching(cells: pa.Array, pattern: str) -> Mask:
    mask: Mask = as_numpy(pc.match_substring_regex(cells, f"^(?:{pattern})$"))
    return mask


class CsvCells:
    def __init__(self, cells: pa.Array, mark: str, holds_json: bool) -> None:
        self._cells, self._mark, self._holds_json = cells, mark, holds_json

    def take(self, rows: Ints) -> "CsvCells":
        return CsvCells(taken(self._cells, rows), self._mark, self._holds_json)

    def _are_simple(self, pattern: str) -> bool:
        points_are_plain = pattern == _SIMPLE_INTEGER or self._mark in (".", UNSEEN)
        return points_are_plain and bool(_matching(self._cells, pattern).all())

    def _numbers(self, cells: pa.Array) -> tuple[pa.Array, Mask, Mask]:
        """The cells without thousands separators, which of them are numbers, and which depend on the decimal mark."""
        mark = "," if self._mark == "," else "."
        numbers, ambiguous = _matching(cells, spelling.NUMBER[mark]), np.zeros(len(cells), bool)
        if self._mark in (UNSEEN, AMBIGUOUS):
            ambiguous = _matching(cells, spelling.ANY_NUMBER) & (~numbers | _matching(cells, ".*,.*"))
        if self._mark == AMBIGUOUS:
            ambiguous |= _matching(cells, spelling.AMBIGUOUS_POINT)
        plain = pc.replace_substring_regex(cells, f"[{spelling.SPACES}{'.' if mark == ',' else ','}]", "")
        plain = pc.replace_substring(pc.replace_substring(plain, spelling.MINUS, "-"), mark, ".")
        return plain, numbers & ~ambiguous, ambiguous

    def summarize(self) -> list[CellGroup]:
        if len(self._cells) and self._are_simple(_SIMPLE_INTEGER):
            return [CellGroup("int64", (), len(self._cells), 0, self._cells[0].as_py())]
        cells = pc.utf8_trim_whitespace(self._cells)
        left = ~_matching(cells, MISSING)
        groups = [] if left.all() else [CellGroup(BLANK, (), int((~left).sum()), 0, "")]
        if 2 * _matching(cells, r"(?s:\[.*\])").sum() > left.sum() and (lists := _summarize_lists(cells, left)):
            return groups + lists
        plain, numbers, ambiguous = self._numbers(cells)
        integers = numbers & _matching(plain, _INTEGER)
        kinds = {DIGITS: _matching(cells, _PADDED), "uint64": np.zeros_like(left)}
        for row in np.flatnonzero(integers & ~_matching(plain, _SIMPLE_INTEGER) & ~kinds[DIGITS]):
            number = int(plain[row].as_py()[:30])
            if (dtype := integer_dtype(number, number)) in kinds:
                kinds[dtype][row] = True
        kinds |= {"int64": integers, "float64": numbers | ambiguous, "bool": _matching(cells, _BOOL)}
        kinds |= {NON_FINITE: _matching(cells, NON_FINITE_WORD), "text": left}
        for dtype, mask in kinds.items():
            if len(rows := np.flatnonzero(mask & left)):
                groups.append(CellGroup(dtype, (), len(rows), int(rows[0]), cells[rows[0]].as_py()))
                left = left & ~mask
        return groups

    def present(self, rule: ColumnRule) -> Any:
        if rule.companion and rule.companion.shape:
            return self._lists(rule).present(rule)
        if rule.takes_json:
            return ~_matching(self._cells, "")
        return ~self._missing(pc.utf8_trim_whitespace(self._cells), rule)

    @staticmethod
    def _missing(cells: pa.Array, rule: ColumnRule) -> Mask:
        return _matching(cells, MISSING if is_float(rule.component.dtype) else f"{MISSING}|(?i:nan)")

    def convert(self, rule: ColumnRule) -> Column:
        component, count = rule.component, len(self._cells)
        if component.shape:
            return self._lists(rule).convert(rule)
        lengths = np.tile(np.array(component.lengths_of(()), np.int64), (count, 1))
        if component.is_string:
            if self._holds_json and (rule.declared_json or not rule.declared):
                cells = [json_spelling(cell) if cell or rule.fill is None else None for cell in self._cells.to_pylist()]
                return ValueCells(cells).convert(rule)
            if rule.fill is None:
                return string_column(component, lengths, self._cells)
            return ValueCells([cell or None for cell in self._cells.to_pylist()]).convert(rule)
        if component.dtype.kind == "b" and _matching(self._cells, _BOOL).all():
            flags = as_numpy(pc.cast(self._cells, pa.bool_()))
            return Column.of_numbers(component, lengths, flags)
        with suppress(InvalidArgument):
            if self._are_simple(_SIMPLE_FLOAT if is_float(component.dtype) else _SIMPLE_INTEGER):
                wide = as_numpy(pc.cast(self._cells, pa.float64() if is_float(component.dtype) else pa.int64()))
                return Column.of_numbers(component, lengths, _narrowed(self._cells, wide, component.dtype))
        return Column.of_numbers(component, lengths, self._convert_numbers(rule))

    def _lists(self, rule: ColumnRule) -> ValueCells:
        component, cells = rule.component, pc.utf8_trim_whitespace(self._cells)
        # "None" may be the one word of a list of words.
        missing = _matching(cells, "") if component.is_string and not rule.companion else self._missing(cells, rule)

        def read(cell: str) -> Any:
            if not cell.startswith("["):
                return cell.split() if component.is_string else as_list(f"[{cell}]")
            if isinstance(value := as_list(cell), str) and without_ellipsis(cell):
                return Unreadable(
                    f"{brief(cell)} has lost items to '...', as NumPy prints long arrays; save it as a list"
                )
            return value

        return ValueCells([None if gone else read(cell) for cell, gone in zip(cells.to_pylist(), missing, strict=True)])

    def _convert_numbers(self, rule: ColumnRule) -> Array:
        component, name = rule.component, rule.component.name
        cells = pc.utf8_trim_whitespace(self._cells)
        plain, numbers, ambiguous = self._numbers(cells)

        def refuse(mask: Mask, cause: str) -> None:
            """Refuse the masked cells. The message shows the first of them, and goes on with `cause`."""
            if len(rows := np.flatnonzero(mask)):
                raise BadCells(rows, f"{brief(cells[rows[0]].as_py())} {cause}")

        missing, words = self._missing(cells, rule), np.zeros_like(numbers)
        if is_float(component.dtype):
            numbers |= _matching(cells, NON_FINITE_WORD)
        if component.dtype.kind == "b":
            words = _matching(cells, _BOOL)
        refuse(
            ambiguous,
            "is a number only once the decimal mark is known; pass --decimal , or --decimal . "
            f"(the other mark then groups thousands), or {flag('--dtype', name, 'text')}",
        )
        if rule.whole_fill() is None and missing.any():
            cell = cells[missing.argmax()].as_py()
            raise BadCells(np.flatnonzero(missing), rule.empty(f"it is {brief(cell) if cell else 'empty'}"))
        refuse(~(numbers | missing | words), rule.unfit(f"does not fit {component.dtype_name}", "text"))
        refuse(
            _matching(cells, _PADDED) & (not rule.declared),
            f"would lose its first characters as a number; pass {flag('--dtype', name, 'text')} to keep them, "
            f"or {flag('--dtype', name, component.dtype_name)} to allow that",
        )
        result = np.zeros(len(cells), component.dtype)
        if missing.any():
            result[missing] = cast_numbers([rule.whole_fill()], component.dtype)[0]
        result[words] = _matching(cells, "(?i:true)")[words]
        rows = np.flatnonzero(numbers)
        try:
            result[rows] = _cast(taken(plain, rows), rule)
        except BadCells as bad:
            raise BadCells(rows[bad.rows], bad.cause) from None
        return result


def _summarize_lists(cells: pa.Array, filled: Mask) -> list[CellGroup]:
    """Nothing, unless most of the cells are lists. One that was shortened still shows the column's type."""
    texts = [cell if is_filled else "" for cell, is_filled in zip(cells.to_pylist(), filled, strict=True)]
    elided = list(map(without_ellipsis, texts))
    values = [
        items or (as_list(text) if text.startswith("[") else text or [])
        for items, text in zip(elided, texts, strict=True)
    ]
    if 2 * sum(isinstance(value, str) for value in values) >= filled.sum():
        return []
    return ValueCells(values).summarize() + [CellGroup(ELIDED, (), 1, 0, "")] * any(elided)


def _narrowed(cells: pa.Array, wide: Array, dtype: np.dtype[Any]) -> Array:
    """Cast `wide` to `dtype`. A cell that is written as a float may be rounded, but one written as an integer not."""
    if is_float(dtype) and len(large := np.flatnonzero(np.abs(wide) > first_gap(dtype))):
        cast_exactly(wide[large[_matching(taken(cells, large), _INTEGER)]].astype(np.int64), dtype)
    return cast_array(wide, dtype)


def _cast(cells: pa.Array, rule: ColumnRule) -> Array:
    """Convert plainly written numbers. Those that a float may not hold exactly are read one by one."""
    wide = as_numpy(pc.cast(cells, pa.float64()))
    dtype, gap = rule.component.dtype, first_gap(wide.dtype)
    if not (np.abs(wide) >= gap).any():
        with suppress(InvalidArgument):
            return _narrowed(cells, wide, dtype)
    large = np.flatnonzero(np.abs(wide) >= (first_gap(dtype) if is_float(dtype) else gap))
    values: list[Any] = wide.tolist()
    for row, cell in zip(large.tolist(), taken(cells, large).to_pylist(), strict=True):
        if re.fullmatch(r"[+-]?\d{1,300}", cell):
            values[row] = int(cell)
        elif np.isinf(wide[row]) and not re.fullmatch(NON_FINITE_WORD, cell):
            values[row] = f"{cell}, which is too large,"
    return ValueCells(values).convert(rule).elements()
