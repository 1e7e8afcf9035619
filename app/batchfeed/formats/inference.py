"""The components that fit a sample of some files."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from batchfeed.errors import BatchfeedError, DataLoss, InvalidArgument, TooLarge
from batchfeed.formats.data_file import DataFile, Fault, Place
from batchfeed.formats.examples.inference import infer_features
from batchfeed.formats.examples.records import without_record
from batchfeed.formats.files import check_example_options, chunks_in, format_of, holds_examples, tables_in
from batchfeed.formats.table_records import check_settings, find_name, listing, match_columns, setting_for
from batchfeed.formats.tables import BLANK, DIGITS, NON_FINITE, NOTHING, Finding, Table
from batchfeed.schema.base import brief
from batchfeed.schema.component import VARIABLE, Component
from batchfeed.schema.dtypes import STRING_DTYPES
from batchfeed.schema.feature import component_name, components_of
from batchfeed.schema.queue import MAX_COMPONENTS
from batchfeed.schema.source import FileOptions

_MAX_EXAMPLES = 5000
_MAX_ODD_EXAMPLES = 20
_FAULT_BYTES = 2**10  # What a fault counts for, so that a file of nothing else is not read to its end.

_BothFeatures = tuple[dict[str, Any], dict[str, Any]]  # Features, and sequence features.


class Sighting(NamedTuple):
    file: DataFile
    place: Place
    value: object


@dataclass
class _Column:
    counts: Counter[str] = field(default_factory=Counter)
    first_of_dtype: dict[str, Sighting] = field(default_factory=dict)
    first_of_shape: dict[tuple[int, ...], Sighting] = field(default_factory=dict)
    empty_rank: int = 0

    def add(self, file: DataFile, table: Table, finding: Finding) -> None:
        if finding.dtype == NOTHING:
            self.empty_rank = max(self.empty_rank, len(finding.shape))
            return
        self.counts[finding.dtype] += finding.cells
        if finding.dtype == BLANK:
            return
        if finding.dtype not in self.first_of_dtype or finding.shape not in self.first_of_shape:
            sighting = Sighting(file, table.place(finding.row), finding.value)
            self.first_of_dtype.setdefault(finding.dtype, sighting)
            self.first_of_shape.setdefault(finding.shape, sighting)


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
        """Damage only ends the file's part in the sample. Loading reports it, after the good records."""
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
            yield chunk.offsets[-1] - chunk.offsets[0] + _FAULT_BYTES

    def _add_tables(self, file: DataFile, format: Any) -> Iterable[int]:
        for table in tables_in(file, format):
            if isinstance(table, Fault):
                self._damage = self._damage or table.error
                yield _FAULT_BYTES
                continue
            wanted = match_columns(file, table.names, table.named, table.sparse) if table.rows else {}
            if len(wanted.keys() | self._columns.keys()) > MAX_COMPONENTS:
                raise file.refusal(f"a queue has at most {MAX_COMPONENTS} components; pass --column NAME for each")
            for name, source in wanted.items():
                # Another file may spell the name otherwise, but within one file x and X are two columns.
                known = find_name(name, [each for each in self._columns if each not in wanted or each == name])
                column = self._columns.setdefault(known or name, _Column())
                for finding in table.cells(source).survey():
                    column.add(file, table, finding)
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
        faults: list[InvalidArgument] = []
        while len(faults) < _MAX_ODD_EXAMPLES:
            try:
                found = infer_features(examples)
                break
            except InvalidArgument as error:  # Loading will report it, with its place.
                faults.append(error)
                del examples[error.details["record"]]
        if not any(found):
            raise self._file.refusal(_why_no_features(faults))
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
            raise _doubt(column.first_of_shape[others[0]], name, cause, "--on-error skip to leave such rows out")
        alike = [shape for shape in shapes if shape not in others]
        return tuple(sizes[0] if len(set(sizes)) == 1 else VARIABLE for sizes in zip(*alike, strict=True))

    def _dtype(self, name: str, column: _Column) -> str:
        counts = column.counts
        numbers = {dtype: count for dtype, count in counts.items() if "int" in dtype or "float" in dtype}
        if DIGITS in counts:
            file, _, value = column.first_of_dtype[DIGITS]
            if not isinstance(value, str):
                raise _doubt(column.first_of_dtype[DIGITS], name, "fits no integer type", f"--dtype {name}=float64")
            file.note(f"column {brief(name)} is text, since {brief(value)} would change as a number")
            return "text"
        if "string" in counts:
            return "string"
        if not numbers:
            kinds = (("text", "text"), ("bool", "bool"), (NON_FINITE, "float64"), (BLANK, "text"))
            return next(dtype for kind, dtype in kinds if kind in counts)
        dtype = _widest(numbers, NON_FINITE in counts, setting_for(name, self._options.fill))
        strays = counts["text"] + counts["bool"]
        if not strays:
            return dtype
        total, stray = sum(numbers.values()), column.first_of_dtype["text" if "text" in counts else "bool"]
        if total > strays and (strays <= 2 or total >= 9 * strays):
            if self._options.on_error == "skip":
                return dtype
            raise _doubt(
                stray, name, "is no number, unlike most of its column", "--on-error skip to leave such rows out"
            )
        if 2 * total >= strays:
            stray.file.note(f"column {brief(name)} is text, since {brief(stray.value)} is no number")
        return "text"


def _why_no_features(faults: Sequence[InvalidArgument]) -> str:
    if blamed := [fault for fault in faults if "feature" in fault.details]:
        advice = "pass --features, and --on-error skip to leave out the records that do not fit them"
        return f"{without_record(blamed[0])}; {advice}"
    why = f" ({without_record(faults[0])})" if faults else ""
    return f"it holds no Examples with features{why}; --reader tfrecord takes raw records"


def _widest(dtypes: Iterable[str], non_finite: bool, fill: Any) -> str:
    kinds = set(dtypes)
    widest = "uint64" if kinds == {"int64", "uint64"} else np.result_type(*kinds).name
    fills_a_float = fill is not None and not str(fill).lstrip("-").isdecimal() and not str(fill).startswith("[")
    return "float64" if "int" in widest and (non_finite or fills_a_float) else widest


def _doubt(sighting: Sighting, name: str, cause: str, otherwise: str) -> BatchfeedError:
    file, place, value = sighting
    advice = f"pass --dtype {name}=text to keep every value as it is written, or {otherwise}"
    return file.error(InvalidArgument, place, f"column {brief(name)}: {brief(value)} {cause}; {advice}")
