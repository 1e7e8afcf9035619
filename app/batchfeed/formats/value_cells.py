"""Cells that are Python values, as JSON gives them. Other kinds of cell fall back on these to find the bad ones."""

import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import chain
from typing import Any, get_args

import numpy as np

from batchfeed.errors import InvalidArgument
from batchfeed.formats.tables import NON_FINITE, NOTHING, BadCells, CellGroup, ColumnRule, integer_dtype
from batchfeed.records.convert import to_column
from batchfeed.records.records import Column
from batchfeed.records.rows import Ints, Rows
from batchfeed.records.tensors import to_tensor
from batchfeed.schema.component import Component, ResolvedComponent
from batchfeed.schema.dtypes import NON_FINITE_SPELLINGS, DType, RoundedInteger
from batchfeed.schema.shapes import MAX_RANK, VARIABLE

_NON_FINITE = frozenset(NON_FINITE_SPELLINGS)


class ValueCells:
    def __init__(self, values: Sequence[Any]) -> None:
        self._values = values

    def take(self, rows: Ints) -> "ValueCells":
        return ValueCells([self._values[row] for row in rows.tolist()])

    def summarize(self) -> list[CellGroup]:
        values = self._values
        kinds = set(map(type, values))
        if kinds in ({int}, {float}, {bool}) or (kinds == {str} and _NON_FINITE.isdisjoint(values)):
            return [CellGroup(_dtype_of(values), (), len(values), 0, values[0])]
        rows: dict[tuple[str, int], list[int]] = {}
        for row, value in enumerate(values):
            if value is not None:
                leaves, rank = _leaves(value)
                rows.setdefault((_dtype_of(leaves), rank), []).append(row)
        return [
            CellGroup(dtype, (VARIABLE,) * rank, len(found), found[0], values[found[0]])
            for (dtype, rank), found in rows.items()
        ]

    def convert(self, rule: ColumnRule) -> Column:
        component = rule.component
        with suppress(InvalidArgument, UnicodeError):
            if component.is_string and component.shape == () and set(map(type, self._values)) == {str}:
                strings = Rows.of(list(map(str.encode, self._values)))
                lengths = np.empty((len(strings), 0), np.int64)
                return Column.of_strings(component, lengths, strings.sizes, strings.packed())
            return to_column(component, list(self._values))
        values = [_adjusted(value, rule) for value in self._values]
        errors = {row: error for row, value in enumerate(values) if (error := _cell_error(value, rule))}
        if errors:
            row, first = next(iter(errors.items()))
            cause = first if isinstance(first, str) else rule.unfit(first, _fits_some_dtype(values[row], rule))
            raise BadCells(list(errors), cause)
        return to_column(component, values)


def _leaves(value: Any) -> tuple[list[Any], int]:
    """A value's elements, and its rank."""
    if isinstance(value, dict) and isinstance(value.get("shape"), list) and isinstance(value.get("values"), list):
        return value["values"], min(len(value["shape"]), MAX_RANK)
    level, rank = [value], 0
    while level and rank < MAX_RANK and all(isinstance(item, list) for item in level):
        level, rank = list(chain.from_iterable(level)), rank + 1
    return level, rank


def _dtype_of(leaves: Sequence[Any]) -> str:
    kinds = set(map(type, leaves))
    if type(None) in kinds:
        return _dtype_of([leaf for leaf in leaves if leaf is not None])
    if not kinds:
        return NOTHING
    if kinds == {int}:
        return integer_dtype(min(leaves), max(leaves))
    if kinds == {bool}:
        return "bool"
    if kinds <= {int, float}:
        return "float64"
    if kinds <= {int, float, str} and _NON_FINITE.issuperset(leaf for leaf in leaves if isinstance(leaf, str)):
        return NON_FINITE if kinds == {str} else "float64"
    if 2 * sum(type(leaf) in (int, float) for leaf in leaves) >= len(leaves):
        return "float64" if float in kinds else "int64"  # The error will then name the element that is no number.
    return "string" if kinds & {bytes, dict} else "text"


def _each_leaf(value: Any, change: Callable[[Any], Any], depth: int = 0) -> Any:
    if isinstance(value, list) and depth < MAX_RANK:
        return [_each_leaf(item, change, depth + 1) for item in value]
    return change(value)


def _adjusted(value: Any, rule: ColumnRule) -> Any:
    """The value with its nulls filled, and converted between text and number if the user declared the dtype."""
    if value is None:
        return rule.fill if isinstance(rule.fill, list | dict) or not rule.component.shape else None
    if rule.fill is not None and not isinstance(rule.fill, list):
        value = _each_leaf(value, lambda leaf: rule.fill if leaf is None else leaf)
    if not rule.declared:
        return value
    if rule.component.is_string:
        return _as_text(value) if rule.component.shape == () else _each_leaf(value, _as_text)
    value = _each_leaf(value, _as_number)
    return _each_leaf(value, _as_float) if rule.rounds_integers else value


def _as_text(value: Any) -> Any:
    with suppress(TypeError, ValueError, RecursionError):
        if isinstance(value, int | float | list):
            return json.dumps(value, ensure_ascii=False)
    return value


def _as_number(value: Any) -> Any:
    with suppress(ValueError, RecursionError):
        if isinstance(value, str) and isinstance(number := json.loads(value), int | float):
            return number
    return value


def _as_float(value: Any) -> Any:
    with suppress(OverflowError):
        if type(value) is int:
            return float(value)
    return value


def _fits_some_dtype(value: Any, rule: ColumnRule) -> bool:
    name, shape = rule.component.name, rule.component.shape
    rules = (ColumnRule(ResolvedComponent(Component(name, dtype, shape)), declared=True) for dtype in get_args(DType))
    return any(_cell_error(_adjusted(value, retyped), retyped) is None for retyped in rules)


def _cell_error(value: Any, rule: ColumnRule) -> str | InvalidArgument | None:
    """Why the value does not fit, if it does not. An exception still lacks its advice, which is slow to work out."""
    leaves, _ = _leaves(value)
    if any(leaf is None for leaf in leaves):
        return rule.empty("it is null or absent" if value is None else "it holds a null", whole=value is None)
    try:
        to_tensor(rule.component, value)
    except RoundedInteger as error:
        return rule.inexact(error)
    except InvalidArgument as error:
        return error.with_traceback(None)  # Otherwise the traceback's frames stay in memory for every bad cell.
    return None
