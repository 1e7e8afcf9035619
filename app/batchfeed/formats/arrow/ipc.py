"""Arrow's own formats: the stream, which `datasets` saves, and the file, which is also called Feather."""

import pyarrow as pa
import pyarrow.compute as pc

from batchfeed.errors import BatchfeedError
from batchfeed.formats.arrow.cells import is_list
from batchfeed.formats.arrow.messages import Messages
from batchfeed.formats.arrow.tables import ERRORS, batch_tables, columns_of, wanted_columns
from batchfeed.formats.data_file import DataFile, Place
from batchfeed.formats.streams import BLOCK_BYTES
from batchfeed.formats.tables import Tables
from batchfeed.schema.base import brief

_MAX_RUN_ROWS = 2**16


def arrow_tables(file: DataFile) -> Tables:
    messages, done = Messages(file), 0
    try:
        reader = pa.ipc.open_stream(messages, options=pa.ipc.IpcReadOptions(use_threads=False))
        names = wanted_columns(file, reader.schema)
        for batch in reader:
            batch.validate(full=True)
            row_bytes = max(_plain_bytes(batch) // max(batch.num_rows, 1), 1)
            if row_bytes > file.options.max_record_bytes:
                raise file.oversized(Place(messages.place.offset, "row", done + 1))
            rows = max(1, min(BLOCK_BYTES // row_bytes, _MAX_RUN_ROWS))
            for start in range(0, batch.num_rows, rows):
                place = Place(messages.place.offset, "row", done + start + 1)
                yield from batch_tables(file, batch.slice(start, rows), names, place)
            done += batch.num_rows
    except BatchfeedError:
        raise
    except ERRORS as error:
        raise file.damage(messages.place, f"it is damaged, or is no Arrow stream: {brief(str(error))}") from None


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
