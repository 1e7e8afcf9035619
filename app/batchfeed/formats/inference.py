"""Infers a queue's components from a sample of some files."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from batchfeed.errors import BatchfeedError, DataLoss, InvalidArgument, TooLarge
from batchfeed.formats.column_types import Ambiguous, SampledColumn
from batchfeed.formats.data_file import BadRecords, ColumnFault, DataFile
from batchfeed.formats.examples.files import check_example_options
from batchfeed.formats.examples.inference import infer_features
from batchfeed.formats.examples.records import without_record
from batchfeed.formats.files import chunks_in, format_of, holds_examples, tables_in
from batchfeed.formats.table_records import (
    check_settings,
    convert_good,
    find_name,
    is_below,
    listing,
    match_columns,
    rules_for,
    setting_for,
    unfit_cells,
)
from batchfeed.formats.tables import PRESENT, Table
from batchfeed.schema.base import brief
from batchfeed.schema.component import Component, ResolvedComponent
from batchfeed.schema.feature import components_of
from batchfeed.schema.queue import MAX_COMPONENTS
from batchfeed.schema.source import FileOptions

_MAX_EXAMPLES = 5000
_MAX_BAD_EXAMPLES = 20
_BAD_RECORD_BYTES = 2**10  # A bad record counts as this much, so that sampling a file of only bad records ends early.

_BothFeatures = tuple[dict[str, Any], dict[str, Any]]  # Features, and sequence features.


class Sample:
    """Takes files one after another, and then gives the fields of a queue's spec."""

    def __init__(self, options: FileOptions) -> None:
        self.nbytes = 0
        self.format: str | None = None
        self._options = options
        self._names: dict[str, None] = {}
        # Each table with its column for each name. They are kept, since a key may be known only from a later one.
        self._tables: list[tuple[DataFile, Table, dict[str, str]]] = []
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
            whole = [name for name, dtype in self._options.dtypes.items() if dtype == "json" and table.sparse]
            sources = {}
            for name, source in wanted.items():
                if parent := next((each for each in whole if is_below(name, [each])), None):
                    name = source = parent
                # Another file may spell the name otherwise, but within one file x and X are two columns.
                known = find_name(name, [each for each in self._names if each not in wanted or each == name])
                sources[known or name] = source
                self._names[known or name] = None
                if len(self._names) > MAX_COMPONENTS:
                    raise _too_many(file)
            if table.rows:
                self._tables.append((file, table, sources))
            yield table.nbytes

    def fields(self) -> dict[str, Any]:
        options = self._options
        if options.has_features:
            given = options.features or {}, options.sequence_features or {}
            return self._feature_fields(*self._chosen(given, "--features"))
        if self._examples:
            return self._feature_fields(*self._chosen(self._infer_features(), "the sample's features"))
        assert self._file is not None or self._damage is not None
        components = self._components()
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

    def _components(self) -> list[Component]:
        components: dict[str, list[Component]] = {}
        faults = []
        for name in self._column_names():
            try:
                components[name] = self._sampled(name, with_absent=True).components(name + PRESENT not in self._names)
            except Ambiguous as ambiguous:
                faults.append(ambiguous.fault)
        if faults:
            raise unfit_cells([*faults, *self._other_faults(components)])
        flat = [component for each in components.values() for component in each]
        if len(flat) > MAX_COMPONENTS:
            raise _too_many(self._tables[0][0])
        return flat

    def _column_names(self) -> list[str]:
        """A name that is an object in some rows gives way to the names below it, unless others have a value there."""
        parents = [name for name in self._names if any(is_below(other, [name]) for other in self._names)]
        empty = [name for name in parents if not self._sampled(name, with_absent=False).has_values]
        whole = [name for name in parents if name not in empty and self._sampled(name, with_absent=True).has_objects]
        return [name for name in self._names if name not in empty and not is_below(name, whole)]

    def _tables_with(self, name: str, with_absent: bool) -> Iterator[tuple[DataFile, Table, str]]:
        for file, table, sources in self._tables:
            if name in sources or (with_absent and table.sparse):
                yield file, table, sources.get(name, name)

    def _sampled(self, name: str, with_absent: bool) -> SampledColumn:
        column = SampledColumn(self._tables[0][0], name)
        for file, table, source in self._tables_with(name, with_absent):
            column.add(file, table, source)
        return column

    def _other_faults(self, components: dict[str, list[Component]]) -> Iterator[ColumnFault]:
        """The cells that would not fit once the unclear columns are settled."""
        for name, its in components.items():
            for file, table, source in self._tables_with(name, with_absent=True) if its else ():
                rule = rules_for(file, [ResolvedComponent(component) for component in its])[0]
                if bad := convert_good(table, source, rule).first_bad:
                    yield ColumnFault(file, table.place(bad[0]), name, bad[1])
                    break


def _too_many(file: DataFile) -> InvalidArgument:
    return file.refusal(f"a queue has at most {MAX_COMPONENTS} components; pass --column NAME for each")


def _why_no_features(errors: Sequence[InvalidArgument]) -> str:
    if of_features := [error for error in errors if "feature" in error.details]:
        advice = "pass --features, and --on-error skip to leave out the records that do not fit them"
        return f"{without_record(of_features[0])}; {advice}"
    why = f" ({without_record(errors[0])})" if errors else ""
    return f"it holds no Examples with features{why}; --reader tfrecord takes raw records"
