"""Reads any file as records: detects its format, and calls that format's parser."""

import re
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from functools import partial

from batchfeed.extras import need
from batchfeed.formats.arrow.messages import CONTINUATION, FILE_MAGIC
from batchfeed.formats.chunks import Chunk
from batchfeed.formats.csv.layout import looks_delimited
from batchfeed.formats.data_file import BadRecords, DataFile, Place, place_in
from batchfeed.formats.json.tables import json_tables
from batchfeed.formats.labels import check_label_pads
from batchfeed.formats.line_tables import text_tables
from batchfeed.formats.numpy.tables import NPY_MAGIC, npy_tables, npz_tables
from batchfeed.formats.record_kinds import chunks_of, compression_of, key_of
from batchfeed.formats.streams import Opener, open_stream
from batchfeed.formats.table_records import check_pads, check_settings, records_of, rules_for
from batchfeed.formats.tables import Table, Tables
from batchfeed.formats.tar.members import is_tar
from batchfeed.formats.tar.tables import tar_tables
from batchfeed.formats.tfrecord.frames import looks_like_tfrecord
from batchfeed.formats.value_cells import ValueCells
from batchfeed.records.records import Records
from batchfeed.schema.base import printable
from batchfeed.schema.queue import QueueSpec, resolve_components
from batchfeed.schema.reader import ReaderSpec
from batchfeed.schema.source import FileOptions, Format

_MAGIC: dict[bytes, Format] = {
    b"PAR1\x15": "parquet", FILE_MAGIC + b"\0\0": "arrow", CONTINUATION: "arrow",
    NPY_MAGIC: "npy", b"PK\3\4": "npz", b"PK\5\6": "npz",
}  # fmt: skip
_SUFFIXES: dict[str, Format] = {
    "csv": "csv", "tsv": "tsv", "tab": "tsv", "json": "json", "jsonl": "jsonl", "ndjson": "jsonl", "txt": "text",
    "parquet": "parquet", "pq": "parquet", "arrow": "arrow", "arrows": "arrow", "feather": "arrow",
    "npy": "npy", "npz": "npz", "tar": "tar", "tgz": "tar",
    "tfrecord": "tfrecord", "tfrecords": "tfrecord", "tfrec": "tfrecord",
}  # fmt: skip
# It may be followed by a shard's number, a compression's suffix and a URL's query.
_SUFFIX = re.compile(r"\.([a-z]+)(?:-\d+-of-\d+)?(?:\.(?:gz|gzip|z|zz|zlib|zst|zstd|xz|bz2))?(?:\?.*)?$")
_UNSUPPORTED = {b"\xd0\xcf\x11\xe0": "an Excel workbook", b"FEA1": "a Feather 1 file", b"\x89HDF": "an HDF5 file"}
_READ_BY_ARROW = {"csv": "CSV", "tsv": "CSV", "parquet": "Parquet", "arrow": "Arrow"}
_SNIFFED_BYTES = 2**12
_UTF16_MARKS = (b"\xff\xfe", b"\xfe\xff")


@contextmanager
def open_file(
    opener: Opener,
    name: str,
    options: FileOptions,
    queue: QueueSpec | None,
    on_note: Callable[[str], None],
    on_departure: Callable[[str], None] = lambda _: None,
    inferred: bool = False,
) -> Iterator[DataFile]:
    reader = options.reader
    compression = (reader and compression_of(reader)) or options.compression
    components = None if queue is None else {component.name: component.shape for component in queue.components}
    with opener(name) as stored, open_stream(stored, compression, name=name) as stream:
        reopen = partial(open_file, opener, name, options, queue, on_note)
        yield DataFile(stored, stream, options, components, on_note, on_departure, reopen, inferred)


def format_of(file: DataFile) -> Format | None:
    """The format, judged by the options, the first bytes, the name and then the content. None if a reader is given."""
    options = file.options
    if options.reader or options.format or options.has_features:
        return None if options.reader else options.format or "tfrecord"
    start = file.stream.peek(12)
    if looks_like_tfrecord(start):
        return "tfrecord"
    for magic, known in _MAGIC.items():
        if start.startswith(magic):
            return known
    for magic, what in _UNSUPPORTED.items():
        if start.startswith(magic):
            raise file.refusal(f"it is {what}, which is not read; save it as CSV or Parquet")
    if options.delimiter or options.header_line is not None:
        return "csv"
    if (suffix := _SUFFIX.search(file.name.lower())) and suffix[1] in _SUFFIXES:
        return _SUFFIXES[suffix[1]]
    if is_tar(head := file.stream.peek(_SNIFFED_BYTES)):
        return "tar"
    if head.startswith(_UTF16_MARKS):
        head = head.decode("utf-16", "replace").encode()
    if b"\0" in head and not options.encoding:
        if "tfrecord" in file.name.lower():
            return "tfrecord"
        raise file.refusal(
            "it is in no known format; pass --reader whole_file to take its bytes, or its --format or --encoding"
        )
    head = head.removeprefix(b"\xef\xbb\xbf")
    if re.match(rb'\s*(\{\s*["}]|\[\s*([]["{]|-?[\d.]+\s*(,|\]\s*([\r\n]|$))))', head):
        return "json"
    guess: Format = "csv" if looks_delimited(head) else "text"
    file.note(f"it is read as {guess}; --format names another")
    return guess


def holds_examples(file: DataFile, format: Format | None) -> bool:
    return format == "tfrecord" or file.options.has_features


def chunks_in(file: DataFile) -> Iterator[Chunk]:
    """The raw records of a TFRecord file, or of the options' reader."""
    reader = file.options.reader or ReaderSpec.parse({"kind": "tfrecord"})
    limit = file.options.max_record_bytes
    if reader.max_record_bytes == ReaderSpec.model_fields["max_record_bytes"].default:
        reader = reader.model_copy(update={"max_record_bytes": limit})
    for chunk in chunks_of(reader, file.stream, skip_damaged=True):
        if chunk.skipped:
            # `first` is the next record's index, from 0, and so also the damaged record's number, from 1.
            place = Place(chunk.skipped.details["offset"], "record", chunk.first)
            chunk.skipped = file.damage(place, "it fails its checksum")
        yield chunk


def tables_in(file: DataFile, format: Format | None) -> Tables:
    if file.options.records and format not in ("json", "jsonl", "parquet", "arrow"):
        raise file.refusal(
            "--records is for the nested lists of JSON, Parquet and Arrow, and this file is none of them"
        )
    if reader := file.options.reader:
        chunks = chunks_in(file)
        return (BadRecords(each.skipped) if each.skipped else _raw_table(file, reader, each) for each in chunks)
    if format in _READ_BY_ARROW:
        need("pyarrow", "tables", f"reading {_READ_BY_ARROW[format]}")
    if format in ("csv", "tsv"):
        from batchfeed.formats.csv.tables import csv_tables

        return csv_tables(file, "\t" if format == "tsv" else ",")
    if format == "parquet":
        from batchfeed.formats.arrow.parquet import parquet_tables

        return parquet_tables(file)
    if format == "arrow":
        from batchfeed.formats.arrow.ipc import arrow_tables

        return arrow_tables(file)
    if format == "tar":
        return tar_tables(file)
    if format in ("json", "jsonl"):
        return json_tables(file, lines=format == "jsonl")
    return npy_tables(file) if format == "npy" else npz_tables(file) if format == "npz" else text_tables(file)


def _raw_table(file: DataFile, reader: ReaderSpec, chunk: Chunk) -> Table:
    """A reader's records, as the columns `key` and `value`. A queue with one component gets the values alone."""
    count = len(chunk.values)

    def cells(name: str) -> ValueCells:
        if name == "value":
            return ValueCells(chunk.values)
        return ValueCells([key_of(reader, printable(file.name), chunk, row) for row in range(count)])

    alone = file.components is not None and len(file.components) == 1 and not file.options.columns
    names = ["value"] if alone and "key" not in (file.components or ()) else ["key", "value"]
    nbytes = sum(map(len, chunk.values)) + count
    return Table(count, names, cells, lambda row: place_in(chunk, row), nbytes, named=False)


def records_in(file: DataFile, queue: QueueSpec) -> Generator[Records | BadRecords | None, None, None]:
    """Raises damage that ends the file. It yields None between runs, so the caller gets control even with no record."""
    for item in _items_in(file, queue):
        if isinstance(item, Records):
            check_label_pads(file, queue.components, item)
        yield item


def _items_in(file: DataFile, queue: QueueSpec) -> Iterator[Records | BadRecords | None]:
    format = format_of(file)
    check_settings(file.options, [component.name for component in queue.components])
    check_pads(queue.components, file.options)
    rules = rules_for(file, resolve_components(queue))
    if holds_examples(file, format):
        from batchfeed.formats.examples.files import example_records  # protobuf is slow to import.

        yield from example_records(file, queue, chunks_in(file))
        return
    for table in tables_in(file, format):
        if isinstance(table, BadRecords):
            yield table
        else:
            yield from records_of(file, table, rules)
            file.parsed_bytes += table.nbytes
            yield None
