"""Arrow's own formats: the stream, which `datasets` saves, and the file, which is also called Feather."""

from collections.abc import Generator

import pyarrow as pa
import pyarrow.compute as pc

from batchfeed.errors import BatchfeedError
from batchfeed.formats.arrow.cells import is_list
from batchfeed.formats.arrow.messages import FILE_MAGIC, CheckedStream, blocks_of, check_block
from batchfeed.formats.arrow.tables import ERRORS, batch_tables, columns_of, wanted_columns
from batchfeed.formats.data_file import DataFile, Place
from batchfeed.formats.streams import BLOCK_BYTES
from batchfeed.formats.tables import MAX_TABLE_ROWS, Tables
from batchfeed.schema.base import brief

_OPTIONS = pa.ipc.IpcReadOptions(use_threads=False)

Batches = Generator[tuple[int, pa.RecordBatch], None, None]  # Each with its offset.


def arrow_tables(file: DataFile) -> Tables:
    batches = _file_batches(file) if file.stream.peek(len(FILE_MAGIC)) == FILE_MAGIC else _stream_batches(file)
    place, names = Place(0, "row", 1), None
    try:
        for offset, batch in batches:
            place = place._replace(offset=offset)
            batch.validate(full=True)
            batch = _without_views(batch)
            names = names or wanted_columns(file, batch.schema)
            row_bytes = max(_plain_bytes(batch) // max(batch.num_rows, 1), 1)
            if row_bytes > file.options.max_record_bytes:
                raise file.oversized(place)
            rows = max(1, min(BLOCK_BYTES // row_bytes, MAX_TABLE_ROWS))
            for start in range(0, batch.num_rows, rows):
                yield from batch_tables(file, batch.slice(start, rows), names, place.after(start))
            place = place.after(batch.num_rows)
    except BatchfeedError:
        raise
    except ERRORS as error:
        raise file.damage(place, f"it is damaged or cut short, or is not Arrow: {brief(str(error))}") from None
    finally:
        batches.close()


def _stream_batches(file: DataFile) -> Batches:
    stream = CheckedStream(file)
    for batch in pa.ipc.open_stream(stream, options=_OPTIONS):
        yield stream.place.offset, batch


def _file_batches(file: DataFile) -> Batches:
    with file.seekable() as stored:
        reader = pa.ipc.open_file(stored, options=_OPTIONS)
        dictionaries, batches = blocks_of(stored)
        for block in dictionaries:
            check_block(file, stored, block)
        for index, block in enumerate(batches):
            check_block(file, stored, block)
            file.fraction_read = (index + 1) / len(batches)
            yield block.offset, reader.get_batch(index)


def _without_views(batch: pa.RecordBatch) -> pa.RecordBatch:
    """Polars writes strings as views, of which Arrow can neither take rows nor decode a dictionary."""
    schema = pa.schema([(field.name, _unviewed(field.type)) for field in batch.schema])
    return batch.cast(schema) if "_view" in str(batch.schema.types) else batch


def _unviewed(kind: pa.DataType) -> pa.DataType:
    if "_view" not in str(kind):
        return kind
    if pa.types.is_dictionary(kind):
        return pa.dictionary(kind.index_type, _unviewed(kind.value_type))
    if pa.types.is_struct(kind):
        return pa.struct([(field.name, _unviewed(field.type)) for field in kind])
    if is_list(kind):
        return pa.large_list(_unviewed(kind.value_type))
    return {pa.string_view(): pa.large_string(), pa.binary_view(): pa.large_binary()}.get(kind, kind)


def _plain_bytes(batch: pa.RecordBatch) -> int:
    """The batch's size once each index into a dictionary of strings has become its string."""
    total = batch.nbytes
    for column in batch.columns:
        for _, cells in columns_of("", column):
            while is_list(cells.type):
                cells = cells.flatten()
            if pa.types.is_dictionary(cells.type) and not pa.types.is_primitive(cells.type.value_type):
                sizes = pc.binary_length(cells.dictionary.cast(pa.large_binary()))
                total += pc.sum(sizes.take(cells.indices)).as_py() or 0
    return int(total)
