"""`--records`: a record for each item of a nested list, with the fields of the objects around it."""

from collections.abc import Iterator, Sequence
from typing import Any

from batchfeed.formats.data_file import DataFile
from batchfeed.formats.streams import BLOCK_BYTES
from batchfeed.schema.base import brief

TOP_LEVEL = "."  # As `--records`, it takes each of the file's values for a record, whatever it looks like.


def path_of(file: DataFile) -> list[str]:
    return [] if file.options.records in (None, TOP_LEVEL) else str(file.options.records).split(".")


def items_at(file: DataFile, rows: Sequence[Any], path: Sequence[str]) -> Iterator[tuple[list[Any], list[int], int]]:
    """Runs of records, each with the rows that they are from and its size. Parents' fields count for every item."""
    records: list[Any] = []
    parents: list[int] = []
    size = 0
    for parent, row in enumerate(rows):
        for record in _items(file, row, path):
            records.append(record)
            parents.append(parent)
            if (size := size + size_of(record)) >= BLOCK_BYTES:
                yield records, parents, size
                records, parents, size = [], [], 0
    yield records, parents, size


def size_of(value: Any) -> int:
    try:
        return len(repr(value))
    except (RecursionError, ValueError):  # Its row will be refused, or that part of it is not read.
        return BLOCK_BYTES


def with_parent(fields: dict[str, Any], items: list[Any], level: str) -> Iterator[dict[str, Any]]:
    """Each item after its parent's fields. One whose name the items have too becomes `parent.NAME`."""
    objects = [item if isinstance(item, dict) else {level: item} for item in items]
    taken = {key for each in objects for key in each}
    renamed: dict[str, Any] = {}
    for name, value in reversed(fields.items()):
        while name in taken or name in renamed:
            name = f"parent.{name}"
        renamed[name] = value
    fields = dict(reversed(renamed.items()))
    return (fields | each for each in objects)


def _items(file: DataFile, value: Any, path: Sequence[str]) -> Iterator[Any]:
    if not path:
        yield value
        return
    level, fields = path[0], dict(value) if isinstance(value, dict) else {}
    items = fields.pop(level, None)
    if items is None or items == []:
        file.note(f"what has no items in {brief(level)} gives no record")
        return
    for item in with_parent(fields, items if isinstance(items, list) else [items], level):
        yield from _items(file, item, path[1:])
