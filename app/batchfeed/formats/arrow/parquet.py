"""Parquet, a few rows at a time and only the columns that are wanted."""

import io
from collections.abc import Iterator
from typing import IO

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from batchfeed.errors import BatchfeedError
from batchfeed.formats.arrow.cells import ArrowCells, describe, is_list
from batchfeed.formats.data_file import DataFile, Place
from batchfeed.formats.streams import BLOCK_BYTES
from batchfeed.formats.table_records import match_columns
from batchfeed.formats.tables import Table, Tables
from batchfeed.schema.base import brief

_MAX_RUN_ROWS = 2**16
_WORST_RUN_BYTES = 64 * BLOCK_BYTES
_BOMB_RATIO = 1000
_ERRORS = (pa.ArrowException, OSError, ValueError, LookupError)

ColumnChunks = list[pq.ColumnChunkMetaData]


def parquet_tables(file: DataFile) -> Tables:
    with file.seekable() as stored:
        place = Place(stored.seek(0, io.SEEK_END))
        try:
            parquet = _open(stored)
            names = _wanted(file, parquet.schema_arrow)
            # Arrow reads whole top-level fields. Their names may hold dots, so a column's name cannot just be split.
            tops = [top for top in parquet.schema_arrow.names if any(_is_below(name, [top]) for name in names)]
            metadata, done = parquet.metadata, 0
            leaves = [i for i in range(metadata.num_columns) if _is_below(metadata.schema.column(i).path, tops)]
            for index in range(metadata.num_row_groups):
                place = place._replace(unit="row", number=done + 1)
                # `group.column` aborts the process if the footer is damaged. Reading zero rows first raises instead.
                next(parquet.reader.iter_batches(0, [index], leaves, False), None)
                group = metadata.row_group(index)
                chunks = [group.column(leaf) for leaf in leaves]
                if not (group.num_rows and chunks):
                    continue
                offset = min(chunk.dictionary_page_offset or chunk.data_page_offset for chunk in chunks)
                place, end = Place(offset, "row", done + 1), done + group.num_rows
                rows = _rows_in_a_run(file, stored, metadata, index, chunks, place)
                for batch in parquet.iter_batches(rows, [index], tops, use_threads=False):
                    batch.validate(full=True)
                    done += batch.num_rows
                    file.fraction_read = done / max(metadata.num_rows, done, 1)
                    yield _table(batch, names, place)
                    place = place._replace(number=done + 1)
                if done != end:
                    raise file.damage(place, f"a row group should end at row {end}")
        except BatchfeedError:
            raise
        except _ERRORS as error:
            what = "a row group is damaged" if place.unit else "its footer is damaged or cut off, so no row can be read"
            raise file.damage(place, f"{what}: {brief(str(error))}") from None


def _open(stored: IO[bytes], **options: object) -> pq.ParquetFile:
    return pq.ParquetFile(stored, buffer_size=BLOCK_BYTES, pre_buffer=False, page_checksum_verification=True, **options)


def _is_below(name: str, tops: list[str]) -> bool:
    return any(name == top or name.startswith(f"{top}.") for top in tops)


def _columns(name: str, cells: pa.Array) -> Iterator[tuple[str, pa.Array]]:
    """A struct gives a column for each field, and so does a list of structs."""
    if isinstance(cells, pa.FixedShapeTensorArray) and not cells.null_count and _is_row_major(cells.type):
        nested = cells.storage.flatten()
        for size in reversed(cells.type.shape):
            nested = pa.FixedSizeListArray.from_arrays(nested, size)
        yield name, nested
    elif isinstance(cells, pa.ExtensionArray):
        yield from _columns(name, cells.storage)
    elif pa.types.is_struct(cells.type):
        for field, inner in zip(cells.type, cells.flatten(), strict=True):
            yield from _columns(f"{name}.{field.name}", inner)
    elif is_list(cells.type) and describe(cells.type)[0] is None:
        sizes = pc.list_value_length(cells).fill_null(0).cast(pa.int64())
        offsets = pa.concat_arrays([pa.array([0], pa.int64()), pc.cumulative_sum(sizes)])
        for inner_name, inner in _columns(name, cells.flatten()):
            yield inner_name, pa.LargeListArray.from_arrays(offsets, inner, mask=cells.is_null())
    else:
        yield name, cells


def _is_row_major(kind: pa.FixedShapeTensorType) -> bool:
    return all(kind.shape) and (not kind.permutation or kind.permutation == sorted(kind.permutation))


def _wanted(file: DataFile, schema: pa.Schema) -> list[str]:
    kinds = {name: cells.type for field in schema for name, cells in _columns(field.name, pa.nulls(0, field.type))}
    # pandas adds this column for the row numbers of a filtered or shuffled frame. It is read only on request.
    offered = [name for name in kinds if name != "__index_level_0__" or file.options.columns]
    names = list(match_columns(file, offered).values())
    for name in names:
        if describe(kinds[name])[0] is None:
            raise file.refusal(
                f"column {brief(name)} has the type {brief(str(kinds[name]))}, which no component can have; "
                "pass --column NAME for each of the others"
            )
    return names


def _rows_in_a_run(
    file: DataFile, stored: IO[bytes], metadata: pq.FileMetaData, index: int, chunks: ColumnChunks, place: Place
) -> int:
    """How many rows of a group to read at once, judged from the footer so that a bomb is refused before it inflates."""
    rows, limit = metadata.row_group(index).num_rows, file.options.max_record_bytes
    total = 0
    for chunk in chunks:
        size = max(chunk.total_uncompressed_size, 8 * (chunk.num_values - rows))
        if size > limit and size > _BOMB_RATIO * chunk.total_compressed_size:
            raise file.oversized(place, f"column {brief(chunk.path_in_schema)} grows over {_BOMB_RATIO} times, and")
        total += max(size, 8 * rows)
    if total > limit * rows:
        raise file.oversized(place)
    # In the worst case every value is the longest string of its dictionary, whose size the footer does not give.
    worst = 1
    for chunk in chunks:
        if chunk.physical_type == "BYTE_ARRAY" and chunk.has_dictionary_page:
            longest = _longest_entry(stored, metadata, index, chunk.path_in_schema)
            worst += longest * -(-chunk.num_values // rows)
    if worst > _BOMB_RATIO * limit:
        raise file.oversized(place)
    return int(max(1, min(BLOCK_BYTES * rows // total, _WORST_RUN_BYTES // worst, _MAX_RUN_ROWS)))


def _longest_entry(stored: IO[bytes], metadata: pq.FileMetaData, index: int, path: str) -> int:
    parquet = _open(stored, metadata=metadata, read_dictionary=[path])
    for batch in parquet.iter_batches(1, [index], [path], use_threads=False):
        for _, cells in _columns("", batch.column(0)) if batch.num_columns else ():
            while is_list(cells.type):
                cells = cells.values
            if pa.types.is_dictionary(cells.type):
                return int(pc.max(pc.binary_length(cells.dictionary)).as_py() or 0)
        break
    return 0


def _table(batch: pa.RecordBatch, names: list[str], start: Place) -> Table:
    columns = dict(pair for top in zip(batch.schema.names, batch.columns, strict=True) for pair in _columns(*top))
    return Table(
        batch.num_rows,
        list(dict.fromkeys(names)),
        lambda name: ArrowCells(columns[name]),
        lambda row: start._replace(number=start.number + row),
        batch.nbytes,
    )
