"""Records as lines of JSON, which `put` reads back unchanged."""

from collections.abc import Mapping, Sequence

from batchfeed.cli.terminal import json_line
from batchfeed.records.batch import Record
from batchfeed.schema.dtypes import Array
from batchfeed.wire.json import record_document


def lines_of(columns: Mapping[str, Sequence[Array]]) -> list[bytes]:
    return [_line(dict(zip(columns, row, strict=True))) for row in zip(*columns.values(), strict=True)]


def _line(arrays: dict[str, Array]) -> bytes:
    values = record_document(Record(arrays, 0))["record"]
    for name, array in arrays.items():
        if array.ndim > 1 and not array.size:
            values[name] = {"shape": array.shape, "values": []}  # Nested lists cannot express a shape such as [0, 3].
    return f"{json_line(values)}\n".encode()
