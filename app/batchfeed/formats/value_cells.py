"""Cells that are Python values, as JSON gives them. Other cells come here to have their misfits found."""

import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import chain
from typing import Any, get_args

import numpy as np

from batchfeed.errors import InvalidArgument
from batchfeed.formats.tables import NON_FINITE, NOTHING, Finding, Misfits, Rule, integer_dtype
from batchfeed.records.convert import to_column
from batchfeed.records.records import Column
from batchfeed.records.rows import Ints, Rows
from batchfeed.records.tensors import to_tensor
from batchfeed.schema.component import MAX_RANK, VARIABLE, Component, ResolvedComponent
from batchfeed.schema.dtypes import NON_FINITE_SPELLINGS, DType, RoundedInteger

_NON_FINITE = frozenset(NON_FINITE_SPELLINGS)


class ValueCells:
    def __init__(self, values: Sequence[Any]) -> None:
        self._values = values

    def take(self, rows: Ints) -> "ValueCells":
        return ValueCells([self._values[row] for row in rows.tolist()])

    def survey(self) -> list[Finding]:
        values = self._values
        kinds = set(map(type, values))
        if kinds in ({int}, {float}, {bool}) or (kinds == {str} and _NON_FINITE.isdisjoint(values)):
            return [Finding(_dtype_of(values), (), len(values), 0, values[0])]
        rows: dict[tuple[str, int], list[int]] = {}
        for row, value in enumerate(values):
            if value is not None:
                leaves, rank = _leaves(value)
                rows.setdefault((_dtype_of(leaves), rank), []).append(row)
        return [
            Finding(dtype, (VARIABLE,) * rank, len(found), found[0], values[found[0]])
            for (dtype, rank), found in rows.items()
        ]

    def convert(self, rule: Rule) -> Column:
        with suppress(InvalidArgument, UnicodeError):
            if rule.component.is_string and rule.component.shape == () and set(map(type, self._values)) == {str}:
                strings = Rows.of(list(map(str.encode, self._values)))
                return Column.of_strings(
                    rule.component, np.empty((len(strings), 0), np.int64), strings.sizes, strings.packed()
                )
            return to_column(rule.component, list(self._values))
        values = [_adjusted(value, rule) for value in self._values]
        objections = {row: found for row, value in enumerate(values) if (found := _objection(value, rule))}
        if objections:
            row, first = next(iter(objections.items()))
            cause = first if isinstance(first, str) else rule.unfit(first, _fits_some_dtype(values[row], rule))
            raise Misfits(list(objections), cause)
        return to_column(rule.component, values)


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
        return "float64" if float in kinds else "int64"  # So that what is no number gets the blame.
    return "string" if kinds & {bytes, dict} else "text"


def _each_leaf(value: Any, change: Callable[[Any], Any], depth: int = 0) -> Any:
    if isinstance(value, list) and depth < MAX_RANK:
        return [_each_leaf(item, change, depth + 1) for item in value]
    return change(value)


def _adjusted(value: Any, rule: Rule) -> Any:
    """The value with nulls filled, and in the spelling of the type that the user declared."""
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


def _fits_some_dtype(value: Any, rule: Rule) -> bool:
    for dtype in get_args(DType):
        retyped = Rule(ResolvedComponent(Component(rule.component.name, dtype, rule.component.shape)), declared=True)
        if _objection(_adjusted(value, retyped), retyped) is None:
            return True
    return False


def _objection(value: Any, rule: Rule) -> str | InvalidArgument | None:
    """A cause with its advice, or a refusal whose advice takes too long to find for every cell."""
    leaves, _ = _leaves(value)
    if any(leaf is None for leaf in leaves):
        return rule.empty("it is null or absent" if value is None else "it holds a null", whole=value is None)
    try:
        to_tensor(rule.component, value)
    except RoundedInteger as error:
        return rule.inexact(error)
    except InvalidArgument as error:
        return error.with_traceback(None)  # Its frames would be kept for every cell that does not fit.
    return None
