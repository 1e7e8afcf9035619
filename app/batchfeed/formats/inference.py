"""Infers a queue's components from a sample of some files."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from batchfeed.errors import BatchfeedError, DataLoss, InvalidArgument, TooLarge
from batchfeed.formats.data_file import BadRecords, DataFile, Place
from batchfeed.formats.examples.files import check_example_options
from batchfeed.formats.examples.inference import infer_features
from batchfeed.formats.examples.records import without_record
from batchfeed.formats.files import chunks_in, format_of, holds_examples, tables_in
from batchfeed.formats.table_records import check_settings, find_name, listing, match_columns, setting_for
from batchfeed.formats.tables import BLANK, DIGITS, NON_FINITE, NOTHING, CellGroup, Table
from batchfeed.schema.base import brief
from batchfeed.schema.component import Component
from batchfeed.schema.dtypes import STRING_DTYPES
from batchfeed.schema.feature import component_name, components_of
from batchfeed.schema.queue import MAX_COMPONENTS
from batchfeed.schema.shapes import VARIABLE
from batchfeed.schema.source import FileOptions

_MAX_EXAMPLES = 5000
_MAX_BAD_EXAMPLES = 20
_SKIP_ADVICE = "--on-error skip to leave such rows out"
_BAD_RECORD_BYTES = 2**10  # A bad record counts as this much, so that sampling a file of only bad records ends early.

_BothFeatures = tuple[dict[str, Any], dict[str, Any]]  # Features, and sequence features.


class SampledCell(NamedTuple):
    """A cell of the sample, kept so that a message can point to it."""

    file: DataFile
    place: Place
    value: object


@dataclass
class _Column:
    counts: Counter[str] = field(default_factory=Counter)
    first_of_dtype: dict[str, SampledCell] = field(default_factory=dict)
    first_of_shape: dict[tuple[int, ...], SampledCell] = field(default_factory=dict)
    empty_rank: int = 0

    def add(self, file: DataFile, table: Table, group: CellGroup) -> None:
        if group.dtype == NOTHING:
            self.empty_rank = max(self.empty_rank, len(group.shape))
            return
        self.counts[group.dtype] += group.cells
        if group.dtype == BLANK:
            return
        if group.dtype not in self.first_of_dtype or group.shape not in self.first_of_shape:
            cell = SampledCell(file, table.place(group.row), group.value)
            self.first_of_dtype.setdefault(group.dtype, cell)
            self.first_of_shape.setdefault(group.shape, cell)


class Sample:
    """Takes files one after another, and then gives the fields of a queue's spec."""

    def __init__(self, options: FileOptions) -> None:
        self.nbytes = 0
        self.format: str | None = None
        self._options = options
        self._columns: dict[str, _Column] = {}
        self._examples: list[bytes] = []
        self._damage: BatchfeedError | None = None
        self._file: DataFile | None = None

    def add(self, file: DataFile, max_bytes: int) -> None:
        """Add up to `max_bytes` of the file. Damage only ends its sample, since loading will report it in its place."""
        limit = self.nbytes + max_bytes
        try:
            format = format_of(file)
            self.format = self.format or format
            self._file = self._file or file
            for nbytes in self._add_examples(file) if holds_examples(file, format) else self._add_tables(file, format):
                self.nbytes += nbytes
                if self.nbytes >= limit:
                    return
        except (DataLoss, TooLarge) as error:
            self._damage = self._damage or error

    def _add_examples(self, file: DataFile) -> Iterable[int]:
        check_example_options(file)
        for chunk in () if self._options.has_features else chunks_in(file):
            self._damage = self._damage or chunk.skipped
            self._examples += chunk.values
            yield chunk.offsets[-1] - chunk.offsets[0] + _BAD_RECORD_BYTES

    def _add_tables(self, file: DataFile, format: Any) -> Iterable[int]:
        for table in tables_in(file, format):
            if isinstance(table, BadRecords):
                self._damage = self._damage or table.error
                yield _BAD_RECORD_BYTES
                continue
            wanted = match_columns(file, table.names, table.named, table.sparse) if table.rows else {}
            if len(wanted.keys() | self._columns.keys()) > MAX_COMPONENTS:
                raise file.refusal(f"a queue has at most {MAX_COMPONENTS} components; pass --column NAME for each")
            for name, source in wanted.items():
                # Another file may spell the name otherwise, but within one file x and X are two columns.
                known = find_name(name, [each for each in self._columns if each not in wanted or each == name])
                column = self._columns.setdefault(known or name, _Column())
                for group in table.cells(source).summarize():
                    column.add(file, table, group)
            yield table.nbytes

    def fields(self) -> dict[str, Any]:
        options = self._options
        if options.has_features:
            given = options.features or {}, options.sequence_features or {}
            return self._feature_fields(*self._chosen(given, "--features"))
        if self._examples:
            return self._feature_fields(*self._chosen(self._infer_features(), "the sample's features"))
        assert self._file is not None or self._damage is not None
        components = [made for name, column in self._columns.items() if (made := self._component(name, column))]
        if not components or self._file is None:
            raise self._damage or InvalidArgument(f"{self._file.name!r} has no records to infer components from")  # type: ignore[union-attr]
        check_settings(options, [component.name for component in components])
        return {"components": components}

    def _infer_features(self) -> _BothFeatures:
        assert self._file is not None
        examples = self._examples[:: len(self._examples) // _MAX_EXAMPLES + 1]
        found: _BothFeatures = {}, {}
        errors: list[InvalidArgument] = []
        while len(errors) < _MAX_BAD_EXAMPLES:
            try:
                found = infer_features(examples)
                break
            except InvalidArgument as error:  # Infer without this record. Loading will report it, with its place.
                errors.append(error)
                del examples[error.details["record"]]
        if not any(found):
            raise self._file.refusal(_why_no_features(errors))
        return found

    def _chosen(self, found: _BothFeatures, origin: str) -> _BothFeatures:
        if not self._options.columns:
            return found
        names, chosen = [*found[0], *found[1]], set()
        for column in self._options.columns.values():
            if (name := find_name(column, names)) is None:
                raise InvalidArgument(f"--column {brief(column)} is not among {origin}: {listing(names)}")
            chosen.add(name)
        features, sequence_features = ({name: each[name] for name in each if name in chosen} for each in found)
        return features, sequence_features

    def _feature_fields(self, features: dict[str, Any], sequence_features: dict[str, Any]) -> dict[str, Any]:
        components = [
            Component(made.name, dtype, made.shape, made.pad_value or None)
            if (dtype := setting_for(made.name, self._options.dtypes))
            else made
            for made in components_of(features, sequence_features)
        ]
        check_settings(self._options, [component.name for component in components])
        return {"components": components, "features": features or None, "sequence_features": sequence_features or None}

    def _component(self, name: str, column: _Column) -> Component | None:
        assert self._file is not None
        dtype = setting_for(name, self._options.dtypes)
        if not column.counts and not dtype:
            if not any(other.startswith(f"{name}.") for other in self._columns):
                self._file.note(f"column {brief(name)} shows no value, so it is left out; --dtype {name}=TYPE keeps it")
            return None
        shape = self._shape(name, column, dtype)
        try:
            return Component(component_name(name), dtype or self._dtype(name, column), shape)
        except InvalidArgument as error:
            if error.details:
                raise
            raise self._file.refusal(f"column {brief(name)}: {error}; pass --column NAME=COLUMN to rename it") from None

    def _shape(self, name: str, column: _Column, declared: str | None) -> tuple[int, ...]:
        shapes = list(column.first_of_shape) or [(VARIABLE,) * column.empty_rank]
        others = [shape for shape in shapes if len(shape) != len(shapes[0])]
        if others and declared in STRING_DTYPES:
            return ()
        if others and self._options.on_error == "fail":
            cause = f"has rank {len(others[0])}, where earlier values have rank {len(shapes[0])}"
            raise _ambiguous(column.first_of_shape[others[0]], name, cause, _SKIP_ADVICE)
        alike = [shape for shape in shapes if shape not in others]
        return tuple(sizes[0] if len(set(sizes)) == 1 else VARIABLE for sizes in zip(*alike, strict=True))

    def _dtype(self, name: str, column: _Column) -> str:
        counts = column.counts
        numbers = {dtype: count for dtype, count in counts.items() if "int" in dtype or "float" in dtype}
        if DIGITS in counts:
            file, _, value = column.first_of_dtype[DIGITS]
            if not isinstance(value, str):
                raise _ambiguous(column.first_of_dtype[DIGITS], name, "fits no integer type", f"--dtype {name}=float64")
            file.note(f"column {brief(name)} is text, since {brief(value)} would change as a number")
            return "text"
        if "string" in counts:
            return "string"
        if not numbers:
            kinds = (("text", "text"), ("bool", "bool"), (NON_FINITE, "float64"), (BLANK, "text"))
            return next(dtype for kind, dtype in kinds if kind in counts)
        dtype = _widest(numbers, NON_FINITE in counts, setting_for(name, self._options.fill))
        non_numbers = counts["text"] + counts["bool"]
        if not non_numbers:
            return dtype
        total, odd_cell = sum(numbers.values()), column.first_of_dtype["text" if "text" in counts else "bool"]
        if total > non_numbers and (non_numbers <= 2 or total >= 9 * non_numbers):
            if self._options.on_error == "skip":
                return dtype
            raise _ambiguous(odd_cell, name, "is no number, unlike most of its column", _SKIP_ADVICE)
        if 2 * total >= non_numbers:
            odd_cell.file.note(f"column {brief(name)} is text, since {brief(odd_cell.value)} is no number")
        return "text"


def _why_no_features(errors: Sequence[InvalidArgument]) -> str:
    if of_features := [error for error in errors if "feature" in error.details]:
        advice = "pass --features, and --on-error skip to leave out the records that do not fit them"
        return f"{without_record(of_features[0])}; {advice}"
    why = f" ({without_record(errors[0])})" if errors else ""
    return f"it holds no Examples with features{why}; --reader tfrecord takes raw records"


def _widest(dtypes: Iterable[str], non_finite: bool, fill: Any) -> str:
    kinds = set(dtypes)
    widest = "uint64" if kinds == {"int64", "uint64"} else np.result_type(*kinds).name
    fills_a_float = fill is not None and not str(fill).lstrip("-").isdecimal() and not str(fill).startswith("[")
    return "float64" if "int" in widest and (non_finite or fills_a_float) else widest


def _ambiguous(cell: SampledCell, name: str, cause: str, otherwise: str) -> BatchfeedError:
    file, place, value = cell
    advice = f"pass --dtype {name}=text to keep every value as it is written, or {otherwise}"
    return file.error(InvalidArgument, place, f"column {brief(name)}: {brief(value)} {cause}; {advice}")
