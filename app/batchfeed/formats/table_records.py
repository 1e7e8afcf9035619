"""Tables as a queue's records: which column is which component, and what becomes of cells that do not fit."""

import json
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache, partial
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from batchfeed.errors import InvalidArgument
from batchfeed.formats.data_file import SURVEY_ALL, BadRecords, ColumnFault, DataFile
from batchfeed.formats.tables import BLANK, NOTHING, NULL, PRESENT, BadCells, Cells, ColumnRule, Table, flag
from batchfeed.records.convert import to_column
from batchfeed.records.records import Column, Records, not_like
from batchfeed.records.rows import Ints
from batchfeed.records.tensors import to_tensor
from batchfeed.schema.base import brief
from batchfeed.schema.component import Component, Components, ResolvedComponent
from batchfeed.schema.source import FileOptions
from batchfeed.transforms.checks import refusals

_MAX_NAME_LENGTH = 256
_JSON = ("json", "text", ())  # What `--dtype NAME=json` makes.


@lru_cache(maxsize=2**12)
def normalized_name(name: str) -> str:
    """A name without the differences that people do not mean: case, and spaces against underscores."""
    return re.sub(r"[\s_:-]+", "_", name.strip().lower())


def find_name(wanted: str, names: Sequence[str]) -> str | None:
    if wanted in names:
        return wanted
    key = normalized_name(wanted)
    alike = [name for name in names if len(name) <= _MAX_NAME_LENGTH and normalized_name(name) == key]
    return alike[0] if len(alike) == 1 else None


def setting_for(component: str, settings: dict[str, Any]) -> Any:
    key = find_name(component, list(settings))
    return None if key is None else settings[key]


def check_settings(options: FileOptions, components: Sequence[str]) -> None:
    """A setting for no component is most likely a typo."""
    given: dict[str, dict[str, Any]] = {
        "--column": options.columns or {},
        "--dtype": options.dtypes,
        "--fill": options.fill,
        "--pad": options.pad,
    }
    for option, settings in given.items():
        for name in settings:
            if find_name(name, components) is None:
                raise InvalidArgument(f"{option} {brief(name)} names no component; they are {brief(list(components))}")


def is_below(name: str, parents: Iterable[str]) -> bool:
    return any(name.startswith(f"{parent}.") for parent in parents)


def is_companion(component: str, components: Collection[str], columns: Collection[str] = ()) -> bool:
    """Whether the component says where another has a value. It is an ordinary one if a column has its name."""
    return component.endswith(PRESENT) and component.removesuffix(PRESENT) in components and component not in columns


def match_columns(
    file: DataFile,
    names: Sequence[str],
    named: bool = True,
    sparse: bool = False,
    has_values: Callable[[str], bool] = lambda _: True,
) -> dict[str, str]:
    """The column for each component but companions. Until there are components, each wanted column stands for one."""
    chosen = file.options.columns or {}
    if file.components is None and not chosen:
        return {name: name for name in names}
    wanted = chosen if file.components is None else file.components
    components = [name for name in wanted if not is_companion(name, wanted, names)]
    found = {component: find_name(setting_for(component, chosen) or component, names) for component in components}
    # TensorFlow's spelling of a queue may leave its components without names.
    named = named and (sparse or any(component != f"c{index}" for index, component in enumerate(components)))
    if not named and not chosen and len(names) == len(components) and None in found.values():
        return dict(zip(components, names, strict=True))
    sources = {component: found[component] or setting_for(component, chosen) or component for component in components}
    if not sparse and (lacking := [component for component in components if found[component] is None]):
        advice = " ".join(f"--column {component}=COLUMN" for component in lacking)
        raise file.refusal(
            f"it has no column {listing([sources[component] for component in lacking])}, only {listing(names)}; "
            f"pass {advice} to say which is meant"
        )
    taken = set(sources.values())
    others = (name for name in names if name not in taken and not is_below(name, taken))
    unused = [] if chosen else [name for name in others if not any(is_below(each, [name]) for each in taken)]
    if unused := list(filter(has_values, unused)) if file.inferred else unused:
        top = unused[0].partition(".")[0]
        is_one_object = sparse and all(is_below(name, [top]) for name in unused)
        file.leave_out(listing(unused), SURVEY_ALL + f" or {flag('--dtype', top, 'json')}" * is_one_object)
    return sources


def _has_values(table: Table, name: str) -> bool:
    return any(group.dtype not in (NULL, NOTHING, BLANK) for group in table.cells(name).summarize())


def listing(names: Sequence[str]) -> str:
    return ", ".join(map(brief, names[:12])) + (f" and {len(names) - 12} more" if len(names) > 12 else "")


def rules_for(file: DataFile, components: Components) -> list[ColumnRule]:
    options, rules = file.options, []
    by_name = {component.name: component for component in components}
    for name, component in by_name.items():
        dtype, fill = setting_for(name, options.dtypes), setting_for(name, options.fill)
        if dtype not in (None, component.dtype_name) and (dtype, component.dtype_name, component.shape) != _JSON:
            raise _exists(f"--dtype {name}={dtype}", f"is {component.dtype_name} {list(component.shape or ())}")
        if fill is not None:
            fill = read_value("--fill", component, fill)
            if component.shape or "." in name:
                file.departs_from_release(f"--fill {name} fills lists and objects by other rules", in_skipping=True)
        companion = by_name.get(name + PRESENT)
        on_json_text = partial(_kept_as_json, file, name)
        rules.append(ColumnRule(component, fill, dtype is not None, companion, on_json_text, dtype == "json"))
    return rules


def json_note(name: str) -> str:
    return f"column {brief(name)} is no tensor, so it is kept whole, as JSON text; a string stays as it is"


def _kept_as_json(file: DataFile, name: str) -> None:
    file.departs_from_release(f"values of {brief(name)} that are no text now load", in_skipping=True)
    file.on_note(json_note(name))


def padded(component: Component, options: FileOptions) -> Component:
    """The component with the value of its `--pad`, if it has one."""
    if (value := setting_for(component.name, options.pad)) is None:
        return component
    value = read_value("--pad", ResolvedComponent(Component(component.name, component.dtype)), value)
    return Component.parse(component.model_dump() | {"pad_value": value})


def check_pads(components: Sequence[Component], options: FileOptions) -> None:
    for component in components:
        if (wanted := padded(component, options)) != component:
            raise _exists(f"--pad {component.name}={wanted.pad_value}", f"pads with {brief(component.pad_value)}")


def _exists(option: str, how: str) -> InvalidArgument:
    advice = "delete the queue, or load into another"
    return InvalidArgument(f"{option}, but the queue exists and that component {how}; {advice}")


def read_value(option: str, component: ResolvedComponent, fill: Any) -> Any:
    """A command line can only give text, so anything else is spelled as JSON."""
    if isinstance(fill, str) and (not component.is_string or (component.shape and fill.startswith("["))):
        with suppress(ValueError, RecursionError):
            fill = json.loads(fill)
    try:
        smallest = tuple(abs(size) for size in component.shape or ())
        to_tensor(component, fill if isinstance(fill, list | dict) else np.full(smallest, fill, object).tolist())
    except InvalidArgument as error:
        raise InvalidArgument(f"{option} {component.name}: {error}") from None
    return fill


class Converted(NamedTuple):
    column: Column
    cells: Cells  # Those that fit.
    rows: Ints  # Their rows.
    first_bad: tuple[int, str] | None  # The row and the cause.


def convert_good(table: Table, name: str, rule: ColumnRule) -> Converted:
    cells, rows, first = table.cells(name), np.arange(table.rows), None
    while True:
        try:
            column = cells.convert(rule)
            if causes := refusals(column):
                raise BadCells(list(causes), causes[min(causes)])
            return Converted(column, cells, rows, first)
        except BadCells as bad:
            if first is None or rows[bad.rows[0]] < first[0]:
                first = int(rows[bad.rows[0]]), bad.cause
            rest = np.delete(np.arange(len(rows)), bad.rows)
            cells, rows = cells.take(rest), rows[rest]


def unfit_cells(faults: Iterable[ColumnFault], can_skip: bool = True) -> InvalidArgument:
    """One error for all the columns at fault, so that one more run can settle them all. It is placed at the first."""
    by_column: dict[str, ColumnFault] = {}
    for fault in faults:
        by_column.setdefault(fault.column, fault)
    first, *others = by_column.values()
    text = f"column {brief(first.column)}: {first.cause}"
    for file, place, column, cause in others:
        where = f"{place.unit} {place.number}" + ("" if file.name == first.file.name else f" of {file.name!r}")
        text += f". Also column {brief(column)}, {where}: {cause}"
    if can_skip and first.file.options.on_error == "fail":
        joint = ". Or pass" if others else ", or" if "; pass --" in first.cause else "; pass"
        text += f"{joint} --on-error skip to leave such rows out"
    return first.file.error(InvalidArgument, first.place, text)


def records_of(file: DataFile, table: Table, rules: Sequence[ColumnRule]) -> Iterator[Records | BadRecords]:
    """The records before the first row that does not fit, one fault for all such rows, and the other records."""
    if not table.rows:
        return
    sources = match_columns(file, table.names, table.named, table.sparse, partial(_has_values, table))
    converted: dict[str, tuple[Column, Ints]] = {}
    bad: list[tuple[int, str, str]] = []
    for rule in rules:
        if (name := rule.component.name) not in sources:
            continue
        if name + PRESENT in sources:
            rule = replace(rule, companion=None)
        column, cells, rows, first_bad = convert_good(table, sources[name], rule)
        converted[name] = column, rows
        if rule.companion:
            converted[rule.companion.name] = _companion(file, rule.companion, cells.present(rule)), rows
        if first_bad:
            bad.append((first_bad[0], sources[name], first_bad[1]))
    for name, (column, rows) in converted.items():
        if (like := column.component.like) and (causes := _unlike(column, rows, *converted[like])):
            kept = np.delete(np.arange(len(rows)), list(causes))
            converted[name] = column.take(kept), rows[kept]
            bad.append((rows.item(min(causes)), sources.get(name, name), causes[min(causes)]))
    columns = [converted[rule.component.name] for rule in rules]
    if not bad:
        yield Records([column for column, _ in columns])
        return
    good = np.bincount(np.concatenate([rows for _, rows in columns]), minlength=table.rows) == len(columns)
    records = Records([column.take(np.flatnonzero(good[rows])) for column, rows in columns])
    bad.sort(key=itemgetter(0))
    faults = tuple(ColumnFault(file, table.place(row), column, cause) for row, column, cause in bad)
    error = unfit_cells(faults, can_skip=bool(len(records) or file.parsed_bytes))
    yield records.slice(0, bad[0][0])
    yield BadRecords(error, table.rows - len(records), faults)
    yield records.slice(bad[0][0], len(records))


def _unlike(column: Column, rows: Ints, other: Column, other_rows: Ints) -> dict[int, str]:
    """The column's records that differ in length from the other's of the same row, each with the cause."""
    _, places, other_places = np.intersect1d(rows, other_rows, assume_unique=True, return_indices=True)
    own, wanted = column.lengths[places, 0], other.lengths[other_places, 0]
    return {
        places.item(at): not_like(column.component, own[at], wanted[at])
        for at in np.flatnonzero(own != wanted).tolist()
    }


def _companion(file: DataFile, companion: ResolvedComponent, present: Any) -> Column:
    try:
        return to_column(companion, present)
    except InvalidArgument:
        wanted = f"must be bool, with the shape [] or that of {brief(companion.name.removesuffix(PRESENT))}"
        raise file.refusal(f"it has no column {brief(companion.name)}, so that component {wanted}") from None
