"""A reader's keys and values. In binary they travel as records with the two components `keys` and `values`."""

from typing import Any, NamedTuple, Self

import numpy as np

from batchfeed.records.records import Column, Records
from batchfeed.records.rows import Bytes, Rows, as_bytes
from batchfeed.schema.component import Component, ResolvedComponent
from batchfeed.schema.dtypes import json_value
from batchfeed.wire import binary_records, safetensors

_COMPONENTS = [ResolvedComponent(Component(name, "string")) for name in ("keys", "values")]


class Reading(NamedTuple):
    keys: list[bytes]
    values: list[bytes]

    def document(self) -> dict[str, Any]:
        return {"keys": list(map(json_value, self.keys)), "values": list(map(json_value, self.values))}

    def write(self) -> list[memoryview]:
        lengths, size_bytes = np.empty((len(self.keys), 0), np.int64), np.full(len(self.keys), 8)
        columns = [
            Column(component, lengths, rows, Rows(size_bytes, as_bytes(rows.sizes)))
            for component, rows in zip(_COMPONENTS, map(Rows.of, self), strict=True)
        ]
        return safetensors.write(binary_records.to_tensors(Records(columns)))

    @classmethod
    def read(cls, file: Bytes) -> Self:
        keys, values = binary_records.from_tensors(_COMPONENTS, safetensors.read(file)[0]).columns
        return cls(keys.values.copies(), values.values.copies())
