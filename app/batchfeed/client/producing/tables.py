"""Data sets, Arrow tables and data frames as runs of records, so that one run at a time is in memory.

None of their libraries is imported to recognise them: a caller who has such an object has imported it already.
"""

import re
import sys
from collections.abc import Callable, Iterator, Sized
from itertools import pairwise
from typing import Any

import numpy as np

from batchfeed.errors import InvalidArgument, TooLarge
from batchfeed.extras import need
from batchfeed.records.convert import from_any
from batchfeed.records.records import Records, check_each_within, joined
from batchfeed.records.rows import offsets_of
from batchfeed.schema.base import brief
from batchfeed.schema.component import Components
from batchfeed.transforms.checks import check_records

RUN_BYTES, RUN_RECORDS = 4 * 2**20, 2**14
# This many rows are read before their size is known, and at a time from a data set that cannot be sliced.
_FIRST_ROWS = 32
_MOST_GROWTH = 8  # Later rows may be larger than the first.

_FRAME = "pandas", "DataFrame"
# Many programs have a `datasets` module of their own, with a `Dataset` in it.
_DATASET, _ITERABLE_DATASET = ("datasets.arrow_dataset", "Dataset"), ("datasets.iterable_dataset", "IterableDataset")
_SPLITS = ("datasets.dataset_dict", "DatasetDict"), ("datasets.dataset_dict", "IterableDatasetDict")

Slicer = Callable[[int, int], Any]  # Gives a table of the rows from a start to a stop.


def is_table(given: object) -> bool:
    if type(given) in (dict, list):
        return False
    return _is_arrow(given) or any(_is_a(given, *kind) for kind in (_FRAME, _DATASET, _ITERABLE_DATASET, *_SPLITS))


def _is_arrow(given: object) -> bool:
    """A table, a record batch or a reader of pyarrow's, or a frame of polars. A single column has no schema."""
    return hasattr(type(given), "__arrow_c_stream__") and hasattr(given, "schema")


def _is_a(given: object, module: str, name: str) -> bool:
    return isinstance(given, getattr(sys.modules.get(module), name, ()))


def runs_of(components: Components, table: Any, max_bytes: int | None) -> Iterator[Records]:
    """A table that has a length is read twice, so that a bad record refuses it before any run is given."""
    if any(_is_a(table, *kind) for kind in _SPLITS):
        first = next(iter(table), "train")
        raise InvalidArgument(f"the data set has the splits {brief(list(table))}; give one, as in dataset[{first!r}]")
    if isinstance(table, Sized):
        count, only = 0, []
        for count, run in enumerate(_Reader(components, max_bytes).runs(table), 1):
            only = [run] if count == 1 else []
        if count <= 1:
            yield from only
            return
    yield from _Reader(components, max_bytes).runs(table)


class _Reader:
    def __init__(self, components: Components, max_bytes: int | None) -> None:
        self._components, self._max_bytes = components, max_bytes
        self._count, self._rows = 0, _FIRST_ROWS

    def runs(self, table: Any) -> Iterator[Records]:
        parts: list[Records] = []
        nbytes = count = 0
        for part in self._parts(table):
            parts.append(part)
            nbytes, count = nbytes + part.nbytes, count + len(part)
            if 2 * nbytes >= RUN_BYTES or count >= RUN_RECORDS:
                yield joined(parts)
                parts, nbytes, count = [], 0, 0
        if parts:
            yield joined(parts)

    def _parts(self, table: Any) -> Iterator[Records]:
        if _is_a(table, *_ITERABLE_DATASET):
            for chunk in table.iter(_FIRST_ROWS):
                yield self._checked(chunk)
        elif isinstance(table, Sized):
            yield from self._slices(len(table), _slicer(table))
        else:
            for batch in _pyarrow().RecordBatchReader.from_stream(table):
                yield from self._slices(len(batch), _slicer(batch))

    def _slices(self, length: int, slicer: Slicer) -> Iterator[Records]:
        start = 0
        while start < length:
            stop = min(start + self._rows, length)
            records = self._checked(slicer(start, stop))
            fitting = RUN_BYTES * len(records) // max(1, records.nbytes)
            start, self._rows = stop, max(1, min(fitting, _MOST_GROWTH * self._rows, RUN_RECORDS))
            yield records

    def _checked(self, chunk: Any) -> Records:
        try:
            records = from_any(self._components, _columns(chunk))
            check_records(records)
            if self._max_bytes is not None:
                check_each_within(records, self._max_bytes, f"max_bytes={self._max_bytes}")
        except (InvalidArgument, TooLarge) as error:
            if "record" not in error.details:
                raise
            record = self._count + error.details["record"]
            cause = re.sub(r"^record \d+", f"record {record}", str(error))
            raise type(error)(cause, **error.details | {"record": record}) from None
        self._count += len(records)
        return records


def _slicer(table: Any) -> Slicer:
    if _is_a(table, *_FRAME):
        return lambda start, stop: table.iloc[start:stop]
    if _is_a(table, *_DATASET):
        table = _as_stored(table)
    return lambda start, stop: table[start:stop]


def _as_stored(dataset: Any) -> Any:
    """Arrow is the quickest format, and the others may round floats. But it neither decodes nor runs a transform."""
    from datasets.features.features import require_decoding

    chosen = dataset.format
    columns = dataset.column_names if chosen["output_all_columns"] else chosen["columns"]
    if chosen["type"] == "custom" or any(require_decoding(dataset.features[name]) for name in columns):
        return dataset
    return dataset.with_format("arrow", columns=columns)


def _pyarrow() -> Any:
    return need("pyarrow", "tables", "reading an Arrow table")


def _columns(chunk: Any) -> dict[str, Any]:
    if not _is_arrow(chunk):
        return {name: _values(chunk[name]) for name in chunk}
    table = _pyarrow().table(chunk)
    if len(set(table.column_names)) < table.num_columns:
        raise InvalidArgument(f"a name is used twice among the columns {brief(table.column_names)}")
    return {name: _from_arrow(table[name]) for name in table.column_names}


def _values(column: Any) -> Any:
    """A column of objects is converted faster as a list. A decoded image becomes its pixels."""
    if str(getattr(column, "dtype", "")) == "object":
        column = list(column)
    if type(column) is list and column and _is_a(column[0], "PIL.Image", "Image"):
        return list(map(np.asarray, column))
    return column


def _from_arrow(column: Any) -> Any:
    cells = column.combine_chunks()
    if hasattr(cells, "to_numpy_ndarray"):  # Arrow's own tensors are stored flat.
        return cells.to_numpy_ndarray()
    numbers = _numbers(getattr(cells, "storage", cells))
    return cells.to_pylist() if numbers is None else numbers


def _numbers(cells: Any) -> Any:
    """Numbers, or lists of them, as an array or a list of views. None for other cells, or if there is a null."""
    types, kind = _pyarrow().types, cells.type
    if cells.null_count or not len(cells):
        return None
    if types.is_integer(kind) or types.is_floating(kind) or types.is_boolean(kind):
        return cells.to_numpy(zero_copy_only=False)
    is_list = types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind)
    if not is_list or (inner := _numbers(cells.flatten())) is None:
        return None
    sizes = cells.value_lengths().to_numpy()
    if isinstance(inner, np.ndarray) and (sizes == sizes[0]).all():
        return inner.reshape(len(cells), -1, *inner.shape[1:])
    return [inner[start:stop] for start, stop in pairwise(offsets_of(sizes.astype(np.int64)).tolist())]
