"""Files read as `batchfeed load` reads them, into plain values."""

import io
import tarfile
from contextlib import closing
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from batchfeed.errors import BatchfeedError
from batchfeed.formats.tfrecord.files import TFRecordWriter
from batchfeed.ingest.file_sets import FileSet
from batchfeed.ingest.planning import infer_queue
from batchfeed.ingest.reading import RecordStream
from batchfeed.schema.queue import QueueSpec
from batchfeed.schema.source import FileOptions, Progress


class Loaded(NamedTuple):
    components: dict
    records: list
    error: BatchfeedError | None
    progress: Progress | None
    notes: list

    def column(self, name):
        assert self.error is None, self.error
        return [record[name] for record in self.records]


def file_set(*paths):
    return FileSet.of(lambda name: open(name, "rb"), map(str, paths))


def plain(records):
    names = [column.component.name for column in records.columns]
    rows = zip(*(column.arrays() for column in records.columns), strict=True)
    return [{name: value.tolist() for name, value in zip(names, row, strict=True)} for row in rows]


def load(*paths, components=None, **options):
    options, files, notes, records, error = FileOptions(**options), file_set(*paths), [], [], None
    try:
        queue = QueueSpec(components=components) if components else infer_queue(files, options, {}, notes.append)
    except BatchfeedError as refusal:
        return Loaded({}, [], refusal, None, notes)
    with closing(RecordStream(files, options, queue, inferred=not components)) as reading:
        try:
            for run in reading:
                records += plain(run)
        except BatchfeedError as failure:
            error = failure
        found = {component.name: (component.dtype, *(component.shape or ())) for component in queue.components}
        return Loaded(found, records, error, reading.progress(), notes + reading.progress().notes)


def loader(folder, default_name):
    """Saves bytes or text, and loads it."""

    def save_and_load(content, name=default_name, **options):
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return load(folder / name, **options)

    return save_and_load


def in_small_reads(monkeypatch, size):
    """Puts the edges of blocks everywhere."""
    monkeypatch.setattr("batchfeed.formats.text.BLOCK_BYTES", size)
    monkeypatch.setattr("batchfeed.formats.numpy.tables.BLOCK_BYTES", size)
    for module in ("json.tables", "json.documents", "json.levels", "arrow.ipc", "tar.tables"):
        monkeypatch.setattr(f"batchfeed.formats.{module}.BLOCK_BYTES", size)
    monkeypatch.setattr("batchfeed.formats.json.scanner._READ_BYTES", size)


def _saved(write):
    write(file := io.BytesIO())
    return file.getvalue()


def npy(array):
    return _saved(lambda file: np.save(file, array))


def npz(**arrays):
    return _saved(lambda file: np.savez_compressed(file, **arrays))


def parquet(table, **options):
    return _saved(lambda file: pq.write_table(pa.table(table), file, **options))


def arrow(table, new=pa.ipc.new_stream, rows=None, **options):
    def write(file):
        with new(file, pa.table(table).schema, options=pa.ipc.IpcWriteOptions(**options)) as writer:
            writer.write_table(pa.table(table), rows)

    return _saved(write)


def tar(members, format=tarfile.PAX_FORMAT):
    """Each member is its path or its `TarInfo`, and its content."""

    def write(file):
        with tarfile.open(fileobj=file, mode="w", format=format) as archive:
            for path, content in members:
                info = tarfile.TarInfo(path) if isinstance(path, str) else path
                info.size = len(content)
                archive.addfile(info, io.BytesIO(content))

    return _saved(write)


def tfrecord(payloads):
    def write(file):
        with TFRecordWriter(file) as writer:
            for payload in payloads:
                writer.write(payload)

    return _saved(write)
