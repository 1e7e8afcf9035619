"""Arrow's record batches as tables. Structs and maps give columns with dotted names."""

from collections.abc import Collection, Iterator

import pyarrow as pa
import pyarrow.compute as pc

from batchfeed.formats.arrow.cells import ArrowCells, describe, is_list, plain_type
from batchfeed.formats.data_file import DataFile, Place
from batchfeed.formats.json.levels import path_of
from batchfeed.formats.json.rows import row_tables
from batchfeed.formats.table_records import listing, match_columns
from batchfeed.formats.tables import Table
from batchfeed.schema.base import brief

ERRORS = (pa.ArrowException, OSError, ValueError, LookupError)


def columns_of(name: str, cells: pa.Array) -> Iterator[tuple[str, pa.Array]]:
    """A struct gives a column for each field, and so does a list of structs. A map is a list of `key` and `value`."""
    if isinstance(cells, pa.FixedShapeTensorArray) and not cells.null_count and _is_row_major(cells.type):
        nested = cells.storage.flatten()
        for size in reversed(cells.type.shape):
            nested = pa.FixedSizeListArray.from_arrays(nested, size)
        yield name, nested
    elif isinstance(cells, pa.ExtensionArray):
        yield from columns_of(name, cells.storage)
    elif pa.types.is_map(cells.type):
        entry = pa.struct([("key", cells.type.key_type), ("value", cells.type.item_type)])
        yield from columns_of(name, cells.cast(pa.list_(entry)))
    elif pa.types.is_struct(cells.type):
        for field, inner in zip(cells.type, cells.flatten(), strict=True):
            yield from columns_of(f"{name}.{field.name}", inner)
    elif is_list(cells.type) and describe(cells.type)[0] is None:
        for inner_name, inner in columns_of(name, cells.flatten()):
            yield inner_name, with_items(cells, inner)
    else:
        yield name, cells


def with_items(lists: pa.Array, items: pa.Array) -> pa.Array:
    """Lists of the same sizes, with these items in place of their own."""
    sizes = pc.list_value_length(lists).fill_null(0).cast(pa.int64())
    offsets = pa.concat_arrays([pa.array([0], pa.int64()), pc.cumulative_sum(sizes)])
    return pa.LargeListArray.from_arrays(offsets, items, mask=lists.is_null())


def _is_row_major(kind: pa.FixedShapeTensorType) -> bool:
    return all(kind.shape) and (not kind.permutation or kind.permutation == sorted(kind.permutation))


def wanted_columns(file: DataFile, schema: pa.Schema) -> list[str]:
    kinds = {name: cells.type for field in schema for name, cells in columns_of(field.name, pa.nulls(0, field.type))}
    # pandas adds this column for the row numbers of a filtered or shuffled frame. It is read only on request.
    offered = [name for name in kinds if name != "__index_level_0__" or file.options.columns]
    reads_all = path_of(file) or (file.inferred and not file.options.columns)
    names = offered if reads_all else list(dict.fromkeys(match_columns(file, offered).values()))
    if unusable := [name for name in names if describe(kinds[name])[0] is None]:
        raise file.refusal(
            f"no component can have the type of {listing(unusable)}, such as {brief(str(kinds[unusable[0]]))}; "
            "pass --column NAME for each of the others"
        )
    return names


def batch_tables(
    file: DataFile,
    batch: pa.RecordBatch,
    names: list[str],
    start: Place,
    has_nulls: Collection[str] = (),
) -> Iterator[Table]:
    if path := path_of(file):
        rows = batch.cast(pa.schema([(field.name, plain_type(field.type)) for field in batch.schema])).to_pylist()
        yield from row_tables(file, rows, start.after, batch.nbytes, path)
        return
    columns = dict(pair for top in zip(batch.schema.names, batch.columns, strict=True) for pair in columns_of(*top))
    yield Table(
        batch.num_rows, names, lambda name: ArrowCells(columns[name]), start.after, batch.nbytes, has_nulls=has_nulls
    )
