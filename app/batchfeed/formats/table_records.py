"""Tables as a queue's records: which column is which component, and what becomes of cells that do not fit."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any

import numpy as np

from batchfeed.errors import InvalidArgument
from batchfeed.formats.data_file import BadRecords, DataFile
from batchfeed.formats.tables import BadCells, ColumnRule, Table
from batchfeed.records.records import Column, Records
from batchfeed.records.tensors import to_tensor
from batchfeed.schema.base import brief
from batchfeed.schema.component import Components, ResolvedComponent
from batchfeed.schema.source import FileOptions
from batchfeed.transforms.checks import refusals

_MAX_NAME_LENGTH = 256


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
    for flag, settings in (("--column", options.columns or {}), ("--dtype", options.dtypes), ("--fill", options.fill)):
        for name in settings:
            if find_name(name, components) is None:
                raise InvalidArgument(f"{flag} {brief(name)} names no component; they are {brief(list(components))}")


def match_columns(file: DataFile, names: Sequence[str], named: bool = True, sparse: bool = False) -> dict[str, str]:
    """The column for each component. While components are being inferred, each wanted column stands for one."""
    chosen = file.options.columns or {}
    if file.components is None and not chosen:
        return {name: name for name in names}
    components = list(chosen) if file.components is None else file.components
    found = {component: find_name(setting_for(component, chosen) or component, names) for component in components}
    # TensorFlow's spelling of a queue may leave its components without names.
    named = named and (sparse or any(component != f"c{index}" for index, component in enumerate(components)))
    if not named and not chosen and len(names) == len(components) and None in found.values():
        return dict(zip(components, names, strict=True))
    for component, column in found.items():
        if column is None and not sparse:
            raise file.refusal(
                f"it has no column {brief(setting_for(component, chosen) or component)}, only {listing(names)}; "
                f"pass --column {component}=COLUMN to say which is meant"
            )
    taken = {column for column in found.values() if column}
    unused = [name for name in names if name not in taken and not any(c.startswith(f"{name}.") for c in components)]
    if unused and not chosen:
        fill = ", and give it a --fill" if sparse else ""
        note_left_out(file, unused, f"list it with the other components in --queue-spec{fill}")
    return {component: column or setting_for(component, chosen) or component for component, column in found.items()}


def note_left_out(file: DataFile, names: Sequence[str], how: str) -> None:
    """The note names no file, so that a thousand shards give one note and do not crowd out the others."""
    file.on_note(
        f"the queue has no component for {listing(names)}, so that is left out; to have it in a new queue, {how}"
    )


def listing(names: Sequence[str]) -> str:
    return ", ".join(map(brief, names[:12])) + (f" and {len(names) - 12} more" if len(names) > 12 else "")


def rules_for(components: Components, options: FileOptions) -> list[ColumnRule]:
    check_settings(options, [component.name for component in components])
    rules = []
    for component in components:
        dtype, fill = setting_for(component.name, options.dtypes), setting_for(component.name, options.fill)
        if dtype not in (None, component.dtype_name):
            raise InvalidArgument(
                f"--dtype {component.name}={dtype}, but the queue exists and that component is {component.dtype_name}; "
                "delete the queue, or load into another"
            )
        rules.append(ColumnRule(component, None if fill is None else _read_fill(component, fill), dtype is not None))
    return rules


def _read_fill(component: ResolvedComponent, fill: Any) -> Any:
    """A command line can only give text, so anything else is spelled as JSON."""
    if isinstance(fill, str) and (not component.is_string or (component.shape and fill.startswith("["))):
        with suppress(ValueError, RecursionError):
            fill = json.loads(fill)
    try:
        smallest = tuple(abs(size) for size in component.shape or ())
        to_tensor(component, fill if isinstance(fill, list | dict) else np.full(smallest, fill, object).tolist())
    except InvalidArgument as error:
        raise InvalidArgument(f"--fill {component.name}: {error}") from None
    return fill


def records_of(file: DataFile, table: Table, rules: Sequence[ColumnRule]) -> Iterator[Records | BadRecords]:
    """The records before the first row that does not fit, one fault for all such rows, and the other records."""
    if not table.rows:
        return
    sources = match_columns(file, table.names, table.named, table.sparse)
    good = np.ones(table.rows, bool)
    first: tuple[int, str] | None = None
    converted: list[Column] = []
    kept = []
    for rule in rules:
        name = sources[rule.component.name]
        cells, rows = table.cells(name), np.arange(table.rows)
        while True:
            try:
                column = cells.convert(rule)
                if causes := refusals(column):
                    raise BadCells(list(causes), causes[min(causes)])
                converted.append(column)
                kept.append(rows)
                break
            except BadCells as bad:
                if first is None or rows[bad.rows[0]] < first[0]:
                    first = int(rows[bad.rows[0]]), f"column {brief(name)}: {bad.cause}"
                good[rows[bad.rows]] = False
                rest = np.delete(np.arange(len(rows)), bad.rows)
                cells, rows = cells.take(rest), rows[rest]
    if first is None:
        yield Records(converted)
        return
    columns = [column.take(np.flatnonzero(good[rows])) for column, rows in zip(converted, kept, strict=True)]
    records, (row, cause) = Records(columns), first
    yield records.slice(0, row)
    yield BadRecords(file.error(InvalidArgument, table.place(row), cause), table.rows - len(records))
    yield records.slice(row, len(records))
