"""JSON values as rows. Nested objects give columns with dotted names."""

from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from typing import Any

from batchfeed.formats.data_file import Place
from batchfeed.formats.tables import Table
from batchfeed.formats.value_cells import ValueCells
from batchfeed.schema.shapes import MAX_RANK

_MAX_SPARSENESS = 16


def json_table(rows: Sequence[Any], place: Callable[[int], Place], nbytes: int) -> Table:
    if not any(isinstance(row, dict) for row in rows):
        if not any(map(_is_nested, rows)):
            return Table(len(rows), ["value"], lambda _: ValueCells(rows), place, nbytes, named=False)
        rows = [{"value": row} for row in rows]
    records = [row if isinstance(row, dict) else {} for row in rows]
    values = list(chain.from_iterable(map(dict.values, records)))
    if not {dict, list}.isdisjoint(map(type, values)) and any(map(_is_nested, values)):
        records = [_flat(record) for record in records]

    def cells(name: str) -> ValueCells:
        return ValueCells([record[name] if name in record else _absent(record, name) for record in records])

    return Table(len(rows), list(dict.fromkeys(chain.from_iterable(records))), cells, place, nbytes, sparse=True)


def _is_nested(value: Any) -> bool:
    """Whether the value is an object, or a list of them, other than the JSON forms of bytes and tensors."""
    if type(value) is list and value:
        value = value[0]
    return type(value) is dict and "b64" not in value and not ("shape" in value and "values" in value)


def _flat(record: dict[str, Any], depth: int = 0) -> dict[str, Any]:
    """{"a": {"b": 1}} has the column a.b, and so has {"a": [{"b": 1}, {"b": 2}]}, with the value [1, 2]."""
    flat: dict[str, Any] = {}
    for name, value in _columns(record, depth):
        # A column that is both dotted and nested becomes an object. No component takes one, so its row is refused.
        flat[name] = {"both dotted and nested": [flat[name], value]} if name in flat else value
    return flat


def _columns(record: dict[str, Any], depth: int) -> Iterator[tuple[str, Any]]:
    for key, value in record.items():
        if depth == MAX_RANK or not _is_nested(value):
            yield key, value
        elif isinstance(value, dict):
            yield from ((f"{key}.{name}", inner) for name, inner in _flat(value, depth + 1).items())
        else:
            items = [_flat(item, depth + 1) if isinstance(item, dict) else {} for item in value]
            names = dict.fromkeys(chain.from_iterable(items))
            # Items that share few names are not a table, and flattening them would take memory for names x items.
            if len(names) * len(items) > _MAX_SPARSENESS * sum(map(len, items)):
                yield key, value
            else:
                yield from ((f"{key}.{name}", [item.get(name) for item in items]) for name in names)


def _absent(record: dict[str, Any], name: str) -> list[Any] | None:
    """The value of a column that the record lacks: None, or `[]` if the column is inside an empty list of objects."""
    while "." in name:
        name = name.rpartition(".")[0]
        if record.get(name) == []:
            return []
    return None
