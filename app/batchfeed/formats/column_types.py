"""The component for one column, from the kinds of cell that a survey finds in it."""

from collections import Counter
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from batchfeed.errors import InvalidArgument
from batchfeed.formats.data_file import ColumnFault, DataFile, Place
from batchfeed.formats.table_records import json_note, setting_for
from batchfeed.formats.tables import (
    BLANK,
    DIGITS,
    ELIDED,
    IGNORED,
    IRREGULAR,
    NON_FINITE,
    NOTHING,
    NULL,
    PRESENT,
    UNREADABLE,
    Table,
    flag,
)
from batchfeed.formats.value_cells import holds_object
from batchfeed.schema.base import brief
from batchfeed.schema.component import Component
from batchfeed.schema.dtypes import STRING_DTYPES
from batchfeed.schema.feature import component_name
from batchfeed.schema.shapes import VARIABLE

Shape = tuple[int, ...]


class Ambiguous(Exception):
    """The column could have either of two types, and the user must choose."""

    def __init__(self, fault: ColumnFault) -> None:
        self.fault = fault


class _Cell(NamedTuple):
    """A cell that is kept so that a message can point to it."""

    file: DataFile
    place: Place
    value: object


class SurveyedColumn:
    def __init__(self, first_file: DataFile, name: str) -> None:
        self.has_objects = False
        self.has_own_values = False  # Whether it has had a value in a table that names it as a column.
        self._file, self._options, self._name = first_file, first_file.options, name
        self._counts = Counter[tuple[str, Shape]]()  # Of the cells that have a value.
        self._first: dict[tuple[str, Shape], _Cell] = {}
        self._ranks = {kind: set[int]() for kind in (NULL, NOTHING, BLANK, UNREADABLE, ELIDED, IGNORED)}

    @property
    def has_values(self) -> bool:
        return bool(self._counts or self._ranks[BLANK] or self._ranks[UNREADABLE])

    @property
    def has_ignored(self) -> bool:
        return bool(self._ranks[IGNORED])

    def add(self, file: DataFile, table: Table, source: str) -> None:
        if source in table.has_nulls:
            self._ranks[NULL].add(0)
        groups = table.cells(source).summarize()
        self.has_own_values |= source in table.names and any(group.dtype not in (NULL, NOTHING) for group in groups)
        for group in groups:
            if group.dtype in self._ranks:
                self._ranks[group.dtype].add(len(group.shape))
                continue
            self.has_objects |= group.dtype == IRREGULAR and holds_object(group.value)
            self._counts[kind := (group.dtype, group.shape)] += group.cells
            if kind not in self._first:
                self._first[kind] = _Cell(file, table.place(group.row), group.value)

    def components(self, may_have_companion: bool) -> list[Component]:
        """The column's component, and its companion if it needs one. Nothing if the column shows no value."""
        name, declared = self._name, setting_for(self._name, self._options.dtypes)
        if not self.has_values and not declared:
            self._file.note(f"column {brief(name)} shows no value, so it is left out; {self._retype('json')} keeps it")
            return []
        is_filled = setting_for(name, self._options.fill) is not None
        dtype, shape = self._type(declared, is_filled)
        nulls = {rank for rank in self._ranks[NULL] if rank == 0 or shape}
        if self._ranks[BLANK] and (shape or dtype not in STRING_DTYPES):
            nulls.add(0)
        try:
            components = [Component(component_name(name), dtype, shape)]
            if nulls and may_have_companion and not is_filled:
                components.append(Component(component_name(name) + PRESENT, "bool", () if 0 in nulls else shape))
                self._file.on_note(
                    f"column {brief(name)} lacks some values; {brief(components[1].name)} is false there"
                )
        except InvalidArgument as error:
            raise self._file.refusal(f"column {brief(name)}: {error}; pass --column NAME=COLUMN to rename it") from None
        return components

    def _type(self, declared: str | None, is_filled: bool) -> tuple[str, Shape]:
        if declared == "json" or (declared in STRING_DTYPES and self._ranks[ELIDED]):
            return "text" if declared == "json" else str(declared), ()
        kinds = list(self._counts) if declared in STRING_DTYPES else self._usual_kinds(declared)
        # Lists of text in some rows and of numbers in others have a shape, and still no dtype.
        families = {
            (_is_number(dtype), dtype == "bool")
            for dtype, shape in kinds
            if shape and dtype not in (NON_FINITE, DIGITS)
        }
        if (declared or len(families) < 2) and (shape := self._shape(kinds, is_filled)) is not None:
            return declared or self._dtype(kinds), shape
        if declared and declared not in STRING_DTYPES:  # Loading will report the cells that are no tensors.
            return declared, max(self._counts or [("", ())], key=lambda kind: self._counts[kind])[1]
        if not declared:
            self._file.on_note(json_note(self._name))
        return declared or "text", ()

    def _usual_kinds(self, declared: str | None) -> list[tuple[str, Shape]]:
        """A few words among numbers are more likely faults than a reason to make the whole column text."""
        counts = self._counts
        numbers = [kind for kind in counts if _is_number(kind[0])]
        words = [kind for kind in counts if kind[0] in ("text", "bool")]
        total, odd = sum(counts[kind] for kind in numbers), sum(counts[kind] for kind in words)
        is_open = any(dtype in (DIGITS, "string", IRREGULAR) for dtype, _ in counts)
        if not odd or is_open or total <= odd or (odd > 2 and total < 9 * odd):
            return list(counts)
        if self._options.on_error == "fail" and not declared:
            dtype = "text" if len({len(shape) for _, shape in counts}) == 1 else "json"
            raise self._ambiguous(self._first[words[0]], "is no number, unlike most of its column", dtype)
        return [kind for kind in counts if kind not in words]

    def _shape(self, kinds: list[tuple[str, Shape]], is_filled: bool) -> Shape | None:
        """None if no one tensor and companion can hold all the cells."""
        empty_rank = max(self._ranks[NOTHING], default=0)
        shapes = [shape for _, shape in kinds] or [(VARIABLE,) * empty_rank]
        rank, nulls = len(shapes[0]), self._ranks[NULL] | self._ranks[BLANK]
        if any(dtype == IRREGULAR for dtype, _ in kinds) or any(len(shape) != rank for shape in shapes):
            return None
        if empty_rank > rank or not nulls <= {0, rank} or (len(nulls) > 1 and not is_filled):
            return None
        return tuple(sizes[0] if len(set(sizes)) == 1 else VARIABLE for sizes in zip(*shapes, strict=True))

    def _dtype(self, kinds: list[tuple[str, Shape]]) -> str:
        name, first = brief(self._name), {dtype: self._first[dtype, shape] for dtype, shape in reversed(kinds)}
        if DIGITS in first:
            file, _, value = first[DIGITS]
            if not isinstance(value, str):
                raise self._ambiguous(first[DIGITS], "fits no integer type", "text")
            file.note(f"column {name} is text, since {brief(value)} would change as a number")
            return "text"
        if "string" in first:
            return "string"
        if not (numbers := list(filter(_is_number, first))):
            known = (("text", "text"), ("bool", "bool"), (NON_FINITE, "float64"))
            return next((dtype for kind, dtype in known if kind in first), "text")
        if not (word := first.get("text") or first.get("bool")):
            return _widest(numbers, NON_FINITE in first, setting_for(self._name, self._options.fill))
        if 3 * sum(self._counts[kind] for kind in kinds if _is_number(kind[0])) >= self._counts.total():
            word.file.note(f"column {name} is text, since {brief(word.value)} is no number")
        return "text"

    def _retype(self, dtype: str) -> str:
        return flag("--dtype", self._name, dtype)

    def _ambiguous(self, cell: _Cell, cause: str, dtype: str) -> Ambiguous:
        cause = f"{brief(cell.value)} {cause}; pass {self._retype(dtype)} to keep every value as it is written"
        return Ambiguous(ColumnFault(cell.file, cell.place, self._name, cause))


def _is_number(dtype: str) -> bool:
    return "int" in dtype or "float" in dtype


def _widest(dtypes: Iterable[str], non_finite: bool, fill: Any) -> str:
    kinds = set(dtypes)
    widest = "uint64" if kinds == {"int64", "uint64"} else np.result_type(*kinds).name
    fills_a_float = fill is not None and not str(fill).lstrip("-").isdecimal() and not str(fill).startswith("[")
    return "float64" if "int" in widest and (non_finite or fills_a_float) else widest
