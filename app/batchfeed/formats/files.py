"""Any file as records: which format it has, and which parser reads that."""

import re
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager

from batchfeed.errors import InvalidArgument
from batchfeed.extras import need
from batchfeed.formats.chunks import Chunk
from batchfeed.formats.csv.layout import looks_delimited
from batchfeed.formats.data_file import DataFile, Fault, Place, place_in
from batchfeed.formats.examples.records import ExampleDecoder, without_record
from batchfeed.formats.json.tables import json_tables
from batchfeed.formats.line_tables import raw_table, text_tables
from batchfeed.formats.numpy.tables import NPY_MAGIC, npy_tables, npz_tables
from batchfeed.formats.record_kinds import chunks_of, compression_of
from batchfeed.formats.streams import Opener, open_stream
from batchfeed.formats.table_records import note_left_out, records_of, rules_for
from batchfeed.formats.tables import Tables
from batchfeed.formats.tfrecord.frames import looks_like_tfrecord
from batchfeed.records.records import Records
from batchfeed.schema.feature import component_name
from batchfeed.schema.queue import QueueSpec, resolve_components
from batchfeed.schema.reader import ReaderSpec
from batchfeed.schema.source import FileOptions, Format

_MAGIC: dict[bytes, Format] = {b"PAR1\x15": "parquet", NPY_MAGIC: "npy", b"PK\3\4": "npz", b"PK\5\6": "npz"}
_SUFFIXES: dict[str, Format] = {
    "csv": "csv", "tsv": "tsv", "tab": "tsv", "json": "json", "jsonl": "jsonl", "ndjson": "jsonl", "txt": "text",
    "parquet": "parquet", "pq": "parquet", "npy": "npy", "npz": "npz",
    "tfrecord": "tfrecord", "tfrecords": "tfrecord", "tfrec": "tfrecord",
}  # fmt: skip
_SUFFIX = re.compile(r"\.([a-z]+)(?:-\d+-of-\d+)?(?:\.(?:gz|gzip|z|zz|zlib))?$")
_UNREAD = {
    b"\x28\xb5\x2f\xfd": "compressed with zstd",
    b"\xfd7zXZ": "compressed with xz",
    b"BZh91AY": "compressed with bzip2",
    b"\xd0\xcf\x11\xe0": "an Excel workbook",
    b"ARROW1": "an Arrow file",
    b"\x89HDF": "an HDF5 file",
}
_SNIFFED_BYTES = 2**12
_UTF16_MARKS = (b"\xff\xfe", b"\xfe\xff")


@contextmanager
def open_file(
    opener: Opener, name: str, options: FileOptions, queue: QueueSpec | None, on_note: Callable[[str], None]
) -> Iterator[DataFile]:
    reader = options.reader
    compression = (reader and compression_of(reader)) or options.compression
    components = None if queue is None else [component.name for component in queue.components]
    with opener(name) as stored, open_stream(stored, compression, name=name) as stream:
        yield DataFile(stored, stream, options, components, on_note)


def format_of(file: DataFile) -> Format | None:
    """What the options, the first bytes, the name or the content says, in that order. None with a reader."""
    options = file.options
    if options.reader or options.format or options.has_features:
        return None if options.reader else options.format or "tfrecord"
    start = file.stream.peek(12)
    if looks_like_tfrecord(start):
        return "tfrecord"
    for magic, known in _MAGIC.items():
        if start.startswith(magic):
            return known
    for magic, what in _UNREAD.items():
        if start.startswith(magic):
            raise file.refusal(f"it is {what}, which is not read; unpack it into a pipe, or save it as CSV or Parquet")
    if options.delimiter or options.header_line is not None:
        return "csv"
    if (suffix := _SUFFIX.search(file.name.lower())) and suffix[1] in _SUFFIXES:
        return _SUFFIXES[suffix[1]]
    head = file.stream.peek(_SNIFFED_BYTES)
    if head.startswith(_UTF16_MARKS):
        head = head.decode("utf-16", "replace").encode()
    if b"\0" in head and not options.encoding:
        if "tfrecord" in file.name.lower():
            return "tfrecord"
        raise file.refusal("it is in no known format; pass --format, or --reader whole_file to take its bytes")
    head = head.removeprefix(b"\xef\xbb\xbf")
    if re.match(rb'\s*(\{\s*["}]|\[\s*([]["{]|-?[\d.]+\s*(,|\]\s*([\r\n]|$))))', head):
        return "json"
    guess: Format = "csv" if looks_delimited(head) else "text"
    file.note(f"it is read as {guess}; --format names another")
    return guess


def holds_examples(file: DataFile, format: Format | None) -> bool:
    return format == "tfrecord" or file.options.has_features


def check_example_options(file: DataFile) -> None:
    if file.options.fill or any(name != column for name, column in (file.options.columns or {}).items()):
        raise file.refusal("features cannot be renamed or filled; give --features, with a default_value if need be")


def chunks_in(file: DataFile) -> Iterator[Chunk]:
    """The raw records of a TFRecord file, or of the options' reader."""
    reader = file.options.reader or ReaderSpec.parse({"kind": "tfrecord"})
    limit = file.options.max_record_bytes
    if reader.max_record_bytes == ReaderSpec.model_fields["max_record_bytes"].default:
        reader = reader.model_copy(update={"max_record_bytes": limit})
    for chunk in chunks_of(reader, file.stream, skip_damaged=True):
        if chunk.skipped:
            # A reader counts from 0, and a place from 1, so the next record's index is this one's number.
            place = Place(chunk.skipped.details["offset"], "record", chunk.first)
            chunk.skipped = file.damage(place, "it fails its checksum")
        yield chunk


def tables_in(file: DataFile, format: Format | None) -> Tables:
    if reader := file.options.reader:
        return (Fault(chunk.skipped) if chunk.skipped else raw_table(file, reader, chunk) for chunk in chunks_in(file))
    if format in ("csv", "tsv"):
        need("pyarrow", "tables", "reading CSV")
        from batchfeed.formats.csv.tables import csv_tables

        return csv_tables(file, "\t" if format == "tsv" else ",")
    if format == "parquet":
        need("pyarrow", "tables", "reading Parquet")
        from batchfeed.formats.arrow.parquet import parquet_tables

        return parquet_tables(file)
    if format in ("json", "jsonl"):
        return json_tables(file, lines=format == "jsonl")
    return npy_tables(file) if format == "npy" else npz_tables(file) if format == "npz" else text_tables(file)


def records_in(file: DataFile, queue: QueueSpec) -> Generator[Records | Fault | None, None, None]:
    """Damage that nothing can be read beyond is raised. None comes between runs, even where they have no record."""
    format = format_of(file)
    rules = rules_for(resolve_components(queue), file.options)
    if holds_examples(file, format):
        yield from _examples(file, queue)
        return
    for table in tables_in(file, format):
        if isinstance(table, Fault):
            yield table
        else:
            yield from records_of(file, table, rules)
            file.parsed_bytes += table.nbytes
            yield None


def _examples(file: DataFile, queue: QueueSpec) -> Iterator[Records | Fault | None]:
    options = file.options
    check_example_options(file)
    given = options if options.has_features else queue
    features = [given.features or {}, given.sequence_features or {}]
    if options.columns:
        taken = {component.name for component in queue.components}
        features = [{name: each[name] for name in each if component_name(name) in taken} for each in features]
    decoder = ExampleDecoder(queue.components, features[0], features[1])
    for chunk in chunks_in(file):
        file.parsed_bytes = chunk.offsets[0]
        yield None
        if chunk.skipped:
            yield Fault(chunk.skipped)
            continue
        faults: dict[int, InvalidArgument] = {}
        others = None if options.has_features or options.columns else set[bytes]()
        try:
            records = decoder.decode(chunk.values, others)
        except InvalidArgument as error:
            if "record" not in error.details:
                raise file.refusal(str(error)) from None
            if options.on_error == "skip":
                records, faults = decoder.sift(chunk.values, others)
            else:
                faults = {error.details["record"]: error}
                records = decoder.decode(chunk.values[: error.details["record"]], others)
        if others:
            names = sorted(name.decode(errors="backslashreplace") for name in others)
            note_left_out(file, names, "list it with the other --features")
        if not faults:
            yield records
            continue
        first = min(faults)
        cause = without_record(faults[first])
        if "feature" in faults[first].details:
            cause += "; pass --features for a new queue, or --on-error skip to leave such records out"
        yield records.slice(0, first)
        yield Fault(file.error(InvalidArgument, place_in(chunk, first), cause), len(faults))
        yield records.slice(first, len(records))
