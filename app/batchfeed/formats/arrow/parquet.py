"""Parquet, a few rows at a time and only the columns that are wanted."""

import io
from typing import IO

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from batchfeed.errors import BatchfeedError
from batchfeed.formats.arrow import int96
from batchfeed.formats.arrow.cells import is_list
from batchfeed.formats.arrow.tables import ERRORS, batch_tables, columns_of, wanted_columns
from batchfeed.formats.data_file import BOMB_RATIO, DataFile, Place
from batchfeed.formats.streams import BLOCK_BYTES
from batchfeed.formats.table_records import is_below
from batchfeed.formats.tables import MAX_TABLE_ROWS, Tables
from batchfeed.schema.base import brief

_WORST_RUN_BYTES = 64 * BLOCK_BYTES

ColumnChunks = list[pq.ColumnChunkMetaData]


def parquet_tables(file: DataFile) -> Tables:
    with file.seekable() as stored:
        place = Place(stored.seek(0, io.SEEK_END))
        try:
            parquet = _open(stored, coerce_int96_timestamp_unit="us")
            names = wanted_columns(file, parquet.schema_arrow)
            # Arrow reads whole top-level fields. Their names may hold dots, so a column's name cannot just be split.
            tops = [top for top in parquet.schema_arrow.names if any(_is_in(name, [top]) for name in names)]
            metadata, done = parquet.metadata, 0
            leaves = [i for i in range(metadata.num_columns) if _is_in(metadata.schema.column(i).path, tops)]
            has_nulls, footer_tells_all = (
                _nulls_by_footer(parquet, leaves) if file.components is None else (set(), False)
            )
            for index in range(metadata.num_row_groups):
                place = place._replace(unit="row", number=done + 1)
                group, chunks = metadata.row_group(index), _chunks(parquet, index, leaves)
                if not (group.num_rows and chunks):
                    continue
                offset = min(chunk.dictionary_page_offset or chunk.data_page_offset for chunk in chunks)
                place, end = Place(offset, "row", done + 1), done + group.num_rows
                rows = _rows_in_a_run(file, stored, metadata, index, chunks, place)
                batches = parquet.iter_batches(rows, [index], tops, use_threads=False)
                if any(chunk.physical_type == "INT96" for chunk in chunks):
                    again = _open(stored, metadata=metadata).iter_batches(rows, [index], tops, use_threads=False)
                    batches = map(_with_int96_as_text, batches, again)
                for batch in batches:
                    batch.validate(full=True)
                    done += batch.num_rows
                    file.fraction_read = done / max(metadata.num_rows, done, 1)
                    yield from batch_tables(file, batch, names, place, has_nulls)
                    if footer_tells_all and not file.options.records and _shows_every_column(batch):
                        return  # A survey would learn nothing from the other rows.
                    place = place._replace(number=done + 1)
                if done != end:
                    raise file.damage(place, f"a row group should end at row {end}")
        except BatchfeedError:
            raise
        except ERRORS as error:
            what = "a row group is damaged" if place.unit else "its footer is damaged or cut off, so no row can be read"
            raise file.damage(place, f"{what}: {brief(str(error))}") from None


def _open(stored: IO[bytes], **options: object) -> pq.ParquetFile:
    return pq.ParquetFile(stored, buffer_size=BLOCK_BYTES, pre_buffer=False, page_checksum_verification=True, **options)


def _is_in(name: str, tops: list[str]) -> bool:
    return name in tops or is_below(name, tops)


def _chunks(parquet: pq.ParquetFile, index: int, leaves: list[int]) -> ColumnChunks:
    # `column` aborts the process if the footer is damaged. Reading zero rows first raises instead.
    next(parquet.reader.iter_batches(0, [index], leaves, False), None)
    return list(map(parquet.metadata.row_group(index).column, leaves))


def _nulls_by_footer(parquet: pq.ParquetFile, leaves: list[int]) -> tuple[set[str], bool]:
    """The columns with nulls, and whether all are known. The footer counts empty lists too, so lists are left out."""
    flat = [leaf for leaf in leaves if not parquet.metadata.schema.column(leaf).max_repetition_level]
    found, is_complete = set(), flat == leaves
    try:
        for index in range(parquet.metadata.num_row_groups if flat else 0):
            for chunk in _chunks(parquet, index, flat):
                if not (chunk.is_stats_set and chunk.statistics.has_null_count):
                    is_complete = False
                elif chunk.statistics.null_count:
                    found.add(chunk.path_in_schema)
    except ERRORS:  # Damage is reported when its row group is reached.
        return found, False
    return found, is_complete


def _shows_every_column(batch: pa.RecordBatch) -> bool:
    return all(cells.null_count < len(cells) for column in batch.columns for _, cells in columns_of("", column))


def _with_int96_as_text(micro: pa.RecordBatch, nano: pa.RecordBatch) -> pa.RecordBatch:
    return pa.record_batch(list(map(int96.as_text, micro.columns, nano.columns)), micro.schema.names)


def _rows_in_a_run(
    file: DataFile, stored: IO[bytes], metadata: pq.FileMetaData, index: int, chunks: ColumnChunks, place: Place
) -> int:
    """How many rows of a group to read at once, judged from the footer so that a bomb is refused before it inflates."""
    rows, limit = metadata.row_group(index).num_rows, file.options.max_record_bytes
    total = 0
    for chunk in chunks:
        size = max(chunk.total_uncompressed_size, 8 * (chunk.num_values - rows))
        file.check_growth(place, f"column {brief(chunk.path_in_schema)}", size, chunk.total_compressed_size)
        total += max(size, 8 * rows)
    if total > limit * rows:
        raise file.oversized(place)
    # In the worst case every value is the longest string of its dictionary, whose size the footer does not give.
    worst = 1
    for chunk in chunks:
        if chunk.physical_type == "BYTE_ARRAY" and chunk.has_dictionary_page:
            longest = _longest_entry(stored, metadata, index, chunk.path_in_schema)
            worst += longest * -(-chunk.num_values // rows)
    if worst > BOMB_RATIO * limit:
        raise file.oversized(place)
    return int(max(1, min(BLOCK_BYTES * rows // total, _WORST_RUN_BYTES // worst, MAX_TABLE_ROWS)))


def _longest_entry(stored: IO[bytes], metadata: pq.FileMetaData, index: int, path: str) -> int:
    parquet = _open(stored, metadata=metadata, read_dictionary=[path])
    for batch in parquet.iter_batches(1, [index], [path], use_threads=False):
        for _, cells in columns_of("", batch.column(0)) if batch.num_columns else ():
            while is_list(cells.type):
                cells = cells.values
            if pa.types.is_dictionary(cells.type):
                return int(pc.max(pc.binary_length(cells.dictionary)).as_py() or 0)
        break
    return 0
