"""Cells that are Python values, as JSON gives them. Other kinds of cell fall back on these to find the bad ones."""

import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np

from batchfeed.errors import InvalidArgument
from batchfeed.formats.tables import (
    IGNORE_INDEX,
    IGNORED,
    IRREGULAR,
    NON_FINITE,
    NOTHING,
    NULL,
    UNREADABLE,
    BadCells,
    CellGroup,
    ColumnRule,
    integer_dtype,
)
from batchfeed.records.convert import to_column
from batchfeed.records.records import Column
from batchfeed.records.rows import Ints, Rows
from batchfeed.records.tensors import to_tensor
from batchfeed.schema.component import Component, ResolvedComponent
from batchfeed.schema.dtypes import NON_FINITE_SPELLINGS, RoundedInteger, is_float, json_value
from batchfeed.schema.shapes import MAX_RANK, VARIABLE

_NON_FINITE = frozenset(NON_FINITE_SPELLINGS)
_NONE = type(None)


@dataclass(frozen=True)
class Unreadable:
    """Stands in a cell for a value that no component can take."""

    cause: str


def is_object(value: Any) -> bool:
    """Whether the value is an object, other than the JSON forms of bytes and tensors."""
    return type(value) is dict and "b64" not in value and not ("shape" in value and "values" in value)


def holds_object(value: Any, depth: int = 0) -> bool:
    if type(value) is list and depth < MAX_RANK:
        return any(holds_object(item, depth + 1) for item in value)
    return is_object(value)


class ValueCells:
    def __init__(self, values: Sequence[Any]) -> None:
        self._values = values

    def take(self, rows: Ints) -> "ValueCells":
        return type(self)([self._values[row] for row in rows.tolist()])

    def summarize(self) -> list[CellGroup]:
        values = self._values
        kinds = set(map(type, values))
        if kinds in ({int}, {float}, {bool}) or (kinds == {str} and _NON_FINITE.isdisjoint(values)):
            return [CellGroup(_dtype_of(values, kinds), (), len(values), 0, values[0])]
        rows: dict[tuple[str, int], list[int]] = {}
        for row, value in enumerate(values):
            leaves, rank, is_ragged = _leaves(value)
            if _NONE in (kinds := set(map(type, leaves))):
                rows.setdefault((NULL, rank), []).append(row)
                leaves = [leaf for leaf in leaves if leaf is not None]
            if rank and IGNORE_INDEX in leaves:
                rows.setdefault((IGNORED, rank), []).append(row)
            if value is not None:
                dtype = IRREGULAR if is_ragged else _dtype_of(leaves, kinds - {_NONE})
                rows.setdefault((dtype, rank), []).append(row)
        return [
            CellGroup(dtype, (VARIABLE,) * rank, len(found), found[0], values[found[0]])
            for (dtype, rank), found in rows.items()
        ]

    def present(self, rule: ColumnRule) -> list[Any]:
        if rule.companion and rule.companion.shape:
            return [_each_leaf([] if value is None else value, lambda leaf: leaf is not None) for value in self._values]
        return [value is not None for value in self._values]

    def convert(self, rule: ColumnRule) -> Column:
        with suppress(InvalidArgument, UnicodeError):
            return _to_column(rule.component, self._values)
        if rule.takes_json and not rule.declared and any(map(_needs_json, self._values)):
            rule.on_json_text()
        values = [_adjusted(value, rule) for value in self._values]
        with suppress(InvalidArgument, UnicodeError):
            return _to_column(rule.component, values)
        errors = {row: error for row, value in enumerate(values) if (error := _cell_error(value, rule))}
        if errors:
            row, first = next(iter(errors.items()))
            dtype = None if isinstance(first, str) else _dtype_that_fits(self._values[row], rule)
            raise BadCells(list(errors), rule.unfit(first, dtype) if dtype else str(first))
        return to_column(rule.component, values)


class TextCells(ValueCells):
    def summarize(self) -> list[CellGroup]:
        """A line or a file's content is text even if it says "nan"."""
        return [group._replace(dtype="text") if group.dtype == NON_FINITE else group for group in super().summarize()]


def _to_column(component: ResolvedComponent, values: Sequence[Any]) -> Column:
    if component.is_string and component.shape == () and set(map(type, values)) == {str}:
        strings = Rows.of(list(map(str.encode, values)))
        return Column.of_strings(component, np.empty((len(strings), 0), np.int64), strings.sizes, strings.packed())
    return to_column(component, list(values))


def _leaves(value: Any) -> tuple[list[Any], int, bool]:
    """A value's elements, its rank, and whether its lists differ in length."""
    if isinstance(value, dict) and isinstance(value.get("shape"), list) and isinstance(value.get("values"), list):
        return value["values"], min(len(value["shape"]), MAX_RANK), False
    level, rank, is_ragged = [value], 0, False
    while level and rank < MAX_RANK and all(isinstance(item, list) for item in level):
        is_ragged |= len(set(map(len, level))) > 1
        level, rank = list(chain.from_iterable(level)), rank + 1
    return level, rank, is_ragged


def _dtype_of(leaves: Sequence[Any], kinds: set[type]) -> str:
    if not kinds or Unreadable in kinds:
        return UNREADABLE if kinds else NOTHING
    if kinds == {int}:
        return integer_dtype(min(leaves), max(leaves))
    if kinds == {bool}:
        return "bool"
    if kinds <= {int, float}:
        return "float64"
    if kinds <= {int, float, str} and _NON_FINITE.issuperset(leaf for leaf in leaves if isinstance(leaf, str)):
        return NON_FINITE if kinds == {str} else "float64"
    if not kinds <= {str, bytes, dict} or (dict in kinds and any(map(is_object, leaves))):
        return IRREGULAR
    return "text" if kinds == {str} else "string"


def _each_leaf(value: Any, change: Callable[[Any], Any], depth: int = 0) -> Any:
    if isinstance(value, list) and depth < MAX_RANK:
        return [_each_leaf(item, change, depth + 1) for item in value]
    return change(value)


def _adjusted(value: Any, rule: ColumnRule) -> Any:
    """The value with its nulls filled, and converted between text and number if the user declared the dtype."""
    if value is None:
        return rule.whole_fill()
    if rule.takes_json:
        return _as_json(value) if _needs_json(value) else value
    if isinstance(rule.fill, list) and set(map(type, _leaves(value)[0])) == {_NONE}:
        return rule.fill  # No item of a list of objects has this key.
    if (fill := rule.item_fill()) is not None:
        value = _each_leaf(value, lambda leaf: fill if leaf is None else leaf)
    if not rule.declared:
        return value
    if rule.component.is_string:
        return _each_leaf(value, lambda leaf: _as_json(leaf) if isinstance(leaf, int | float) else leaf)
    value = _each_leaf(value, _as_number)
    return _each_leaf(value, _as_float) if rule.rounds_integers else value


def _needs_json(value: Any) -> bool:
    return isinstance(value, int | float | list) or is_object(value)


def _as_json(value: Any) -> Any:
    try:
        return _unreadable_in(value) or json.dumps(value, ensure_ascii=False, default=json_value)
    except (ValueError, RecursionError):
        return Unreadable("it is nested too deeply, or has a number that is too long")


def _unreadable_in(value: Any) -> Unreadable | None:
    if type(value) is list and not {list, Unreadable}.isdisjoint(map(type, value)):
        return next(filter(None, map(_unreadable_in, value)), None)
    return value if isinstance(value, Unreadable) else None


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


def _dtype_that_fits(value: Any, rule: ColumnRule) -> str | None:
    """The `--dtype` to advise. It holds the column's other values too, if they fit the present one."""
    name, shape = rule.component.name, rule.component.shape
    wider = ["float64"] if is_float(rule.component.dtype) else [] if rule.component.is_string else ["int64", "float64"]
    candidates = [*((dtype, dtype, shape) for dtype in [*wider, "text", "string"]), ("json", "text", ())]
    for advice, dtype, its_shape in candidates:
        retyped = ColumnRule(ResolvedComponent(Component(name, dtype, its_shape)), declared=True)
        if not _cell_error(_adjusted(value, retyped), retyped):
            return advice
    return None


def _cell_error(value: Any, rule: ColumnRule) -> str | InvalidArgument | None:
    """Why the value does not fit, if it does not. An exception still lacks its advice, which is slow to work out."""
    with suppress(RecursionError):
        if unreadable := _unreadable_in(value):
            return unreadable.cause
    if value is None:
        return rule.empty("it is null or absent")
    leaves, rank, is_ragged = _leaves(value)
    kinds = set(map(type, leaves))
    if _NONE in kinds and kinds.isdisjoint((list, dict)) and not is_ragged and rank == len(rule.component.shape or ()):
        return rule.empty("it holds a null", is_item=True)
    try:
        to_tensor(rule.component, value)
    except RoundedInteger as error:
        is_widest = rule.component.dtype_name == "float64"
        return rule.inexact(error) if is_widest else rule.unfit(error, "float64")
    except InvalidArgument as error:
        return error.with_traceback(None)  # Otherwise the traceback's frames stay in memory for every bad cell.
    return None
