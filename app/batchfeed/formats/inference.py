"""Infers a queue's components from a survey of its files. Only a summary of each column is kept."""

from collections import Counter
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from itertools import islice
from typing import TYPE_CHECKING, Any

from batchfeed.errors import BatchfeedError, InvalidArgument
from batchfeed.formats.chunks import Chunk
from batchfeed.formats.column_types import Ambiguous, SurveyedColumn
from batchfeed.formats.data_file import BadRecords, ColumnFault, DataFile
from batchfeed.formats.files import chunks_in, format_of, holds_examples, tables_in
from batchfeed.formats.json.levels import TOP_LEVEL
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
from batchfeed.schema.feature import component_name, components_of
from batchfeed.schema.queue import MAX_COMPONENTS
from batchfeed.schema.source import FileOptions

if TYPE_CHECKING:
    from batchfeed.formats.examples.inference import FeatureSurvey

_TABLES_FOR_OTHER_FAULTS = 16

Part = Table | Chunk | BadRecords | None
Parts = Generator[tuple[DataFile, Part], None, None]


def parts_in(file: DataFile) -> Generator[Part, None, None]:
    """What a survey looks at: tables, or runs of Examples. Each is followed by None, as in `records_in`."""
    if not holds_examples(file, format := format_of(file)):
        for table in tables_in(file, format):
            yield table
            if isinstance(table, Table):
                file.parsed_bytes += table.nbytes
                yield None
        return
    from batchfeed.formats.examples.files import check_example_options  # protobuf is slow to import.

    check_example_options(file)
    for chunk in () if file.options.has_features else chunks_in(file):
        file.parsed_bytes = chunk.offsets[-1]
        yield from [BadRecords(chunk.skipped)] if chunk.skipped else [chunk, None]


class Survey:
    """`read` gives the parts of the files, from their start each time that it is called."""

    def __init__(self, options: FileOptions, read: Callable[[FileOptions], Parts]) -> None:
        self._options, self._read = options, read
        self._columns: dict[str, SurveyedColumn] = {}
        self._features: FeatureSurvey | None = None
        self._damage: BatchfeedError | None = None  # Loading will report it in its place, if there are records.
        self._file: DataFile | None = None
        self._layouts = Counter[tuple[str, ...]]()  # How many bytes are in JSON objects that have these layouts.
        first_tables = self._read_all()
        # A key that comes late is absent from the tables before it, and only they can show at which level.
        for index, (file, table) in enumerate(self._tables(max(first_tables.values(), default=0))):
            for name in first_tables if table.sparse else ():
                if index < first_tables[name]:
                    self._columns[name].add(file, table, name)

    def _read_all(self) -> dict[str, int]:
        """For each column that follows a sparse table which lacks it, the number of the table where it starts."""
        first_tables, index, any_sparse = dict[str, int](), 0, False
        with closing(self._read(self._options)) as parts:
            for file, part in parts:
                self._file = self._file or file
                if isinstance(part, BadRecords):
                    self._damage = self._damage or part.error
                elif isinstance(part, Chunk) and part.values:
                    from batchfeed.formats.examples.inference import FeatureSurvey

                    self._features = self._features or FeatureSurvey()
                    self._features.add(part.values)
                elif isinstance(part, Table) and part.rows:
                    known = len(self._columns)
                    for name, source in self._sources(file, part).items():
                        self._columns[name].add(file, part, source)
                    if any_sparse:
                        first_tables |= dict.fromkeys(list(self._columns)[known:], index)
                    if file.layouts:
                        self._layouts[file.layouts] += part.nbytes
                    index, any_sparse = index + 1, any_sparse or part.sparse
        return first_tables

    def _tables(self, count: int) -> Iterator[tuple[DataFile, Table]]:
        with closing(self._read(self._options)) as parts:
            yield from islice(((file, part) for file, part in parts if isinstance(part, Table) and part.rows), count)

    def _sources(self, file: DataFile, table: Table) -> dict[str, str]:
        """The table's column for each of the survey's, to which its new ones are added."""
        wanted = match_columns(file, table.names, table.named, table.sparse)
        whole = [name for name, dtype in self._options.dtypes.items() if dtype == "json" and table.sparse]
        sources = {name: name for name in self._columns if table.sparse}
        for name, source in wanted.items():
            if parent := next((each for each in whole if is_below(name, [each])), None):
                name = source = parent
            if name not in self._columns:
                # Another file may spell the name otherwise, but within one file x and X are two columns.
                name = find_name(name, [each for each in self._columns if each not in wanted]) or name
                self._columns.setdefault(name, SurveyedColumn(file, name))
            sources[name] = source
            if len(self._columns) > MAX_COMPONENTS:
                raise _too_many(file)
        return sources

    def agreed_options(self) -> FileOptions | None:
        """If JSON objects were read in several layouts: options for the commonest of those that all of them fit."""
        sizes = Counter[str]()
        for layouts, nbytes in self._layouts.items():
            sizes[layouts[0]] += nbytes
        if len(sizes) < 2:
            return None
        fitting = (layout for layout, _ in sizes.most_common() if all(layout in each for each in self._layouts))
        layout = next(fitting, "record")
        return self._options.model_copy(update={"records": TOP_LEVEL} if layout == "record" else {"layout": layout})

    def may_hold_ignored(self, name: str) -> bool:
        """False if that component surely has no list with -100. Examples are not searched for it."""
        return not self._columns or any(
            column.has_ignored and component_name(own) == name for own, column in self._columns.items()
        )

    def fields(self) -> dict[str, Any]:
        """The fields of a queue's spec."""
        options = self._options
        if options.has_features:
            return _feature_fields(options, options.features or {}, options.sequence_features or {}, "--features")
        if self._features and self._file:
            if failure := self._features.failure():
                raise self._file.refusal(failure)
            return _feature_fields(options, *self._features.features(), "the files' features")
        if not (components := self._components()):
            name = repr(self._file.name) if self._file else "the input"
            raise self._damage or InvalidArgument(f"{name} has no records to infer components from")
        check_settings(options, [component.name for component in components])
        return {"components": components}

    def _components(self) -> list[Component]:
        components: dict[str, list[Component]] = {}
        faults = []
        for name in self._column_names():
            try:
                components[name] = self._columns[name].components(name + PRESENT not in self._columns)
            except Ambiguous as ambiguous:
                faults.append(ambiguous.fault)
        if faults:
            raise unfit_cells([*faults, *self._other_faults(components)])
        flat = [component for each in components.values() for component in each]
        if self._file and len(flat) > MAX_COMPONENTS:
            raise _too_many(self._file)
        return flat

    def _column_names(self) -> list[str]:
        """A name that is an object in some rows gives way to the names below it, unless others have a value there."""
        columns = self._columns
        parents = [name for name in columns if any(is_below(other, [name]) for other in columns)]
        empty = [name for name in parents if not columns[name].has_own_values]
        whole = [name for name in parents if name not in empty and columns[name].has_objects]
        return [name for name in columns if name not in empty and not is_below(name, whole)]

    def _other_faults(self, components: dict[str, list[Component]]) -> Iterator[ColumnFault]:
        """The first cells that would not fit once the unclear columns are settled."""
        for file, table in self._tables(_TABLES_FOR_OTHER_FAULTS):
            for name, source in self._sources(file, table).items():
                if its := components.get(name):
                    rule = rules_for(file, [ResolvedComponent(component) for component in its])[0]
                    if bad := convert_good(table, source, rule).first_bad:
                        yield ColumnFault(file, table.place(bad[0]), name, bad[1])


def _feature_fields(
    options: FileOptions, features: dict[str, Any], sequence_features: dict[str, Any], origin: str
) -> dict[str, Any]:
    if options.columns:
        names, chosen = [*features, *sequence_features], set()
        for column in options.columns.values():
            if (name := find_name(column, names)) is None:
                raise InvalidArgument(f"--column {brief(column)} is not among {origin}: {listing(names)}")
            chosen.add(name)
        features, sequence_features = (
            {name: each[name] for name in each if name in chosen} for each in (features, sequence_features)
        )
    components = [
        Component(made.name, dtype, made.shape, made.pad_value or None)
        if (dtype := setting_for(made.name, options.dtypes))
        else made
        for made in components_of(features, sequence_features)
    ]
    check_settings(options, [component.name for component in components])
    return {"components": components, "features": features or None, "sequence_features": sequence_features or None}


def _too_many(file: DataFile) -> InvalidArgument:
    return file.refusal(f"a queue has at most {MAX_COMPONENTS} components; pass --column NAME for each")
