"""JSON values as rows. Nested objects give columns with dotted names."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain
from typing import Any

from batchfeed.formats.data_file import DataFile, Place
from batchfeed.formats.json.levels import items_at
from batchfeed.formats.table_records import is_companion
from batchfeed.formats.tables import Table, flag
from batchfeed.formats.value_cells import Unreadable, ValueCells, is_object
from batchfeed.schema.base import brief
from batchfeed.schema.shapes import MAX_RANK

_MAX_SPARSENESS = 16


def row_tables(
    file: DataFile, rows: Sequence[Any], place: Callable[[int], Place], nbytes: int, path: Sequence[str]
) -> Iterator[Table]:
    """The rows, or their items at the level that `path` names."""
    if not path:
        yield _table(file, rows, place, nbytes)
        return
    for items, parents, size in items_at(file, rows, path):
        yield _table(file, items, lambda item, parents=parents: place(parents[item]), size)  # type: ignore[misc]


def _table(file: DataFile, rows: Sequence[Any], place: Callable[[int], Place], nbytes: int) -> Table:
    named = True
    if not any(isinstance(row, dict) for row in rows):
        if _are_table_rows(file, rows):
            rows, named = [{f"c{index}": cell for index, cell in enumerate(row)} for row in rows], False
        elif any(map(_is_nested, rows)):
            rows = [{"value": row} for row in rows]
        else:
            return Table(len(rows), ["value"], lambda _: ValueCells(rows), place, nbytes, named=False)
    records = [row if isinstance(row, dict) else _NotAnObject(row) for row in rows]

    def cells(name: str) -> ValueCells:
        if "." in name:
            read = _reader(name)
            return ValueCells(
                [record.get(name) if type(record) is _NotAnObject else read(record) for record in records]
            )
        return ValueCells([record.get(name) for record in records])

    return Table(len(rows), list(dict.fromkeys(_names(records))), cells, place, nbytes, named, sparse=True)


class _NotAnObject(dict[str, Any]):
    """A stray value among the records. It is a bad record, and not one whose keys are all absent."""

    def __init__(self, value: Any) -> None:
        self._cell = Unreadable(f"the record is {brief(value)}, where the others are objects")

    def get(self, *_: Any) -> Any:
        return self._cell


def _are_table_rows(file: DataFile, rows: Sequence[Any]) -> bool:
    """Whether arrays are rows of cells, as pandas writes them with orient="values", and not one tensor each."""
    if set(map(type, rows)) != {list}:
        return False
    if file.components is not None:
        return "value" not in file.components and sum(not is_companion(c, file.components) for c in file.components) > 1
    has_text_and_numbers = (len({type(cell) is str for cell in row if cell is not None}) > 1 for row in rows)
    return len(set(map(len, rows))) == 1 and any(has_text_and_numbers)


def _is_nested(value: Any) -> bool:
    """Whether the value is an object, or a list that starts with one."""
    return is_object(value[0] if type(value) is list and value else value)


def _names(objects: Iterable[dict[str, Any]], depth: int = 0) -> Iterator[str]:
    """{"a": {"b": 1}} has the column a.b, and so has {"a": [{"b": 1}, {"b": 2}]}, with the value [1, 2]."""
    columns: dict[str, list[Any]] = defaultdict(list)
    for each in objects:
        for key, value in each.items():
            columns[key].append(value)
    for key, values in columns.items():
        if depth < MAX_RANK and (inner := _objects_in(values)) is not None:
            yield from (f"{key}.{name}" for name in _names(inner, depth + 1))
        else:
            yield key


def _objects_in(values: list[Any]) -> list[dict[str, Any]] | None:
    """The objects among a key's values. None if they do not make columns, so that the values are taken whole."""
    if {dict, list}.isdisjoint(map(type, values)) or not any(map(_is_nested, values)):
        return None
    items = chain.from_iterable(value if type(value) is list else [value] for value in values)
    objects = [item for item in items if item is not None and item != {}]
    if not all(map(is_object, objects)):
        return None
    # Objects that share few keys are maps, whose keys are data.
    is_sparse = len(set(chain.from_iterable(objects))) * len(objects) > _MAX_SPARSENESS * sum(map(len, objects))
    return None if is_sparse else objects


def _reader(column: str) -> Callable[[Any], Any]:
    """A function that gives a record's value in a dotted column: a list for each list of objects on the way."""
    dots = [at for at, character in enumerate(column) if character == "."]
    # A key may itself hold dots, so from each place in the name there is a key up to every later dot.
    steps = {
        start: [(column[start:end], end + 1) for end in dots if end >= start] for start in [0, *(d + 1 for d in dots)]
    }

    def read(value: Any, start: int = 0) -> Any:
        if type(value) is dict:
            found = value.get(column[start:])
            for key, rest in steps[start]:
                if (inner := value.get(key)) is None or (found is not None and type(inner) not in (dict, list)):
                    continue
                inner = [read(item, rest) for item in inner] if type(inner) is list else read(inner, rest)
                if found is not None and inner is not None:
                    return Unreadable(f"it is both dotted and nested, as {brief(found)} and {brief(inner)}")
                found = inner if found is None else found
            return found
        if value is None:
            return None
        keep = flag("--dtype", column[: start - 1], "json")
        return Unreadable(f"{brief(value)} is no object, unlike earlier values; pass {keep} for a new queue")

    return read
