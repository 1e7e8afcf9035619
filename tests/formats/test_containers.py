"""Arrow, tar shards, and the kinds of compression."""

import bz2
import datetime
import gzip
import io
import json
import lzma
import struct
import tarfile
import tracemalloc
from contextlib import closing

import numpy as np
import pyarrow as pa
import pytest

import batchfeed as bf
from batchfeed.errors import DataLoss, InvalidArgument, TooLarge
from batchfeed.formats.compression import zstd
from batchfeed.formats.examples.decoding import decode_tensors
from batchfeed.ingest.planning import infer_queue
from batchfeed.ingest.reading import RecordStream
from batchfeed.schema.feature import DecodeImage
from batchfeed.schema.source import FileOptions
from tests.support.files import arrow, file_set, in_small_reads, loader, parquet, plain, tar

COMPRESS = {"gz": gzip.compress, "zst": zstd.compress, "xz": lzma.compress, "bz2": bz2.compress}
ROWS = [{"n": n, "ids": [n] * n, "tag": "ab"[n % 2]} for n in range(5)]
LINES = "".join(json.dumps(row) + "\n" for row in ROWS).encode()
TABLE = pa.Table.from_pylist(ROWS)
TABLE = TABLE.set_column(2, "tag", TABLE["tag"].dictionary_encode())
SHARD = [(f"{n}.{kind}", b"%d" % n) for n in range(4) for kind in ("jpg", "cls")]


@pytest.fixture
def read(tmp_path):
    return loader(tmp_path, "t")


@pytest.mark.parametrize("suffix", COMPRESS)
def test_every_member_of_a_compressed_file_is_read_and_checked(read, suffix):
    first, second = COMPRESS[suffix](LINES), COMPRESS[suffix](LINES)
    assert read(first + second).records == read(first + second + bytes(8), f"t.jsonl.{suffix}").records == ROWS * 2
    for rest in (second[:-1], b"?" + second[1:], second[:12] + bytes(len(second) - 12)):
        loaded = read(first + rest)
        assert (type(loaded.error), loaded.records[:5]) == (DataLoss, ROWS)
    assert read(COMPRESS[suffix](b"a,b\n1,2\n"), f"t.csv.{suffix}").notes == []
    assert read(first, reader="text_line").column("value") == LINES.splitlines()


def test_zstd_may_start_with_a_frame_to_skip_and_text_with_a_mark(read):
    assert read(struct.pack("<II", 0x184D2A50, 1) + b"x" + zstd.compress(LINES)).records == ROWS
    assert read("BZh9 is text\n", "t.txt").column("text") == ["BZh9 is text"]


def test_a_bomb_of_blank_lines_is_refused(read, monkeypatch):
    monkeypatch.setattr("batchfeed.formats.streams._MAX_BOMB_BYTES", 2**21)
    assert "compression bomb" in str(read(zstd.compress(b"\n" * 2**24) * 1000, "t.jsonl").error)


def test_no_tfrecord_file_is_written_that_tensorflow_cannot_read():
    with pytest.raises(InvalidArgument, match="GZIP or ZLIB"):
        bf.TFRecordWriter(io.BytesIO(), "zstd")


@pytest.mark.parametrize("new", [pa.ipc.new_stream, pa.ipc.new_file])
@pytest.mark.parametrize("options", [{}, {"compression": "lz4"}, {"compression": "zstd"}, {"use_legacy_format": True}])
def test_arrow_streams_and_files(read, new, options):
    assert read(arrow(TABLE, new, 2, **options), "t.arrow").records == ROWS


@pytest.mark.parametrize("method", ["write_ipc", "write_ipc_stream"])
def test_what_polars_writes_is_read_back(read, method):
    polars = pytest.importorskip("polars")
    rows = [row | {"words": ["a" * 20] * row["n"], "by": "x"} for row in ROWS]
    getattr(polars.DataFrame(rows).cast({"tag": polars.Categorical}), method)(saved := io.BytesIO())
    assert read(saved.getvalue()).records == rows


def test_a_cut_arrow_stream_gives_its_whole_batches_and_then_an_error(read):
    content = arrow(TABLE, rows=2)
    for size in [*range(4, len(content), 24), len(content) - 1]:
        loaded = read(content[:size])
        assert (type(loaded.error), loaded.records) == (DataLoss, ROWS[: len(loaded.records)])
    assert loaded.records == ROWS
    assert "more follows" in str(read(content * 2).error)
    assert "cut short" in str(read(arrow(TABLE, pa.ipc.new_file)[:-1]).error)


def test_arrow_bombs_are_refused_before_they_inflate(read):
    zeros = {"x": pa.ListArray.from_arrays([0, 2**20], np.zeros(2**20))}
    nulls = {"x": pa.LargeListArray.from_arrays([0, 2**40], pa.Array.from_buffers(pa.null(), 2**40, [None]))}
    for content in (
        arrow(zeros, compression="zstd"),
        arrow(zeros, pa.ipc.new_file, compression="zstd"),
        arrow(nulls, allow_64bit=True),
    ):
        assert "a batch grows over 1000 times" in str(read(content, max_record_bytes=2**21).error)


def test_maps_are_lists_of_keys_and_values(read):
    kind = pa.map_(pa.string(), pa.struct([("at", pa.int8())]))
    table = {"m": pa.array([[("a", {"at": 1}), ("b", {"at": 2})], [], [("c", {"at": 3})]], kind)}
    for content in (parquet(table), arrow(table, rows=2)):
        assert (read(content).column("m.key"), read(content).column("m.value.at")) == (
            [["a", "b"], [], ["c"]],
            [[1, 2], [], [3]],
        )


def test_int96_timestamps_keep_their_year_and_their_nanoseconds(read):
    far = [datetime.datetime(9999, 12, 31, 23, 59, 59, 999999), datetime.datetime(1, 1, 1), None]
    table = {
        "far": far,
        "fine": pa.array([1, -1, 10**9], pa.timestamp("ns")),
        "inside": [[{"t": far[1]}], [], [{"t": far[0]}]],
    }
    loaded = read(parquet(table, use_deprecated_int96_timestamps=True, store_schema=False))
    assert loaded.column("far") == ["9999-12-31 23:59:59.999999", "0001-01-01 00:00:00", ""]
    assert loaded.column("fine") == [
        "1970-01-01 00:00:00.000000001",
        "1969-12-31 23:59:59.999999999",
        "1970-01-01 00:00:01",
    ]
    assert loaded.column("inside.t") == [["0001-01-01 00:00:00"], [], ["9999-12-31 23:59:59.999999"]]


@pytest.mark.parametrize("format", [tarfile.PAX_FORMAT, tarfile.GNU_FORMAT])
def test_the_members_of_a_sample_are_its_columns(read, format):
    folder = tarfile.TarInfo("./v1.0")
    folder.type, long = tarfile.DIRTYPE, "é" * 90
    members = [(folder, b""), ("./v1.0/a.JPG", b"\xff"), ("./v1.0/._a.JPG", b"x"), ("./v1.0/a.en.txt", b"nan")]
    members += [("README", b"x"), (f"{long}.jpg", b""), (f"{long}.json", b'{"a": 1}')]
    assert read(gzip.compress(tar(members, format))).records == [
        {"key": "v1.0/a", "jpg": b"\xff", "en.txt": "nan", "en.txt.present": True, "json": "", "json.present": False},
        {"key": long, "jpg": b"", "en.txt": "", "en.txt.present": False, "json": '{"a": 1}', "json.present": True},
    ]


def special(kind):
    info = tarfile.TarInfo("x.jpg")
    info.type, info.linkname = kind, "0.jpg"
    return info


@pytest.mark.parametrize(
    ("members", "cause"),
    [
        ([("../x.jpg", b"")], "leads out"),
        ([("/tmp/x.jpg", b"")], "leads out"),
        *(([(special(kind), b"")], "is a link") for kind in (tarfile.SYMTYPE, tarfile.LNKTYPE, tarfile.FIFOTYPE)),
        ([("x.jpg", b""), ("x.jpg", b"")], "second 'jpg'"),
        ([("x.cls", b"\xe9")], "--encoding"),
    ],
)
def test_an_odd_member_is_refused_or_skipped(read, members, cause):
    content = tar([*SHARD[:2], *members, *SHARD[2:]])
    assert (len(read(content).records), cause in str(read(content).error)) == (1, True)
    assert read(content, on_error="skip").column("cls") == ["0", "1", "2", "3"]


@pytest.mark.parametrize("kind", [tarfile.REGTYPE, tarfile.XHDTYPE, tarfile.GNUTYPE_LONGNAME, tarfile.GNUTYPE_SPARSE])
@pytest.mark.parametrize("size", [2**60, 2**30, -512, -1])
def test_a_false_size_is_refused_before_it_is_read(read, kind, size):
    info = special(kind)
    info.size = size
    error = read(tar(SHARD)[:2048] + info.tobuf(tarfile.GNU_FORMAT) + bytes(2048)).error
    assert isinstance(error, DataLoss | TooLarge)


def test_an_archive_that_is_cut_damaged_joined_or_in_no_order_says_so(read):
    content = tar(SHARD)
    for size in range(512, 16 * 512 + 1, 256):
        loaded = read(content[:size])
        assert isinstance(loaded.error, DataLoss) and all(record["cls"] for record in loaded.records)
    assert "damaged" in str(read(content[:4096] + b"?" + content[4097:]).error)
    assert "more follows" in str(read(content * 2).error)
    assert "not neighbours" in str(read(tar(SHARD[::2] + SHARD[1::2])).error)


def documents(rows):
    """A file of each new kind."""
    table = pa.Table.from_pylist(rows)
    return {
        "t.arrow": lambda: arrow(table, rows=len(rows[0]["tag"]) // 20 + 2),
        "t.tar": lambda: tar([(f"{row['n']}.txt", row["tag"].encode()) for row in rows]),
        "t.jsonl.zst": lambda: zstd.compress("".join(json.dumps(row) + "\n" for row in rows).encode()),
        "keyed.json": lambda: json.dumps({f"id{row['n']}": row for row in rows}).encode(),
        "columns.json": lambda: json.dumps(table.to_pydict()).encode(),
        "envelope.json": lambda: json.dumps({"data": [{"title": "a", "items": [row, row]} for row in rows]}).encode(),
    }


def prepared(path, rows):
    path.write_bytes(documents(rows)[path.name]())
    files, options = file_set(path), FileOptions(records="items" if path.name == "envelope.json" else None)
    return files, options


@pytest.mark.parametrize("name", documents(ROWS))
def test_reading_resumes_at_every_record(tmp_path, monkeypatch, name):
    files, options = prepared(tmp_path / name, ROWS)
    queue = infer_queue(files, options, {}, print)

    def rest(**position):
        with closing(RecordStream(files, options, queue, run_bytes=1, **position)) as stream:
            return [(plain(run), stream.state()) for run in stream]

    whole = [record for run, _ in rest() for record in run]
    in_small_reads(monkeypatch, 11)
    states = [state for _, state in rest()]
    assert len(whole) >= len(ROWS) and len(states) > 2
    for position in [*({"start": start} for start in range(len(whole) + 1)), *({"state": state} for state in states)]:
        done = position["state"]["records"] if "state" in position else position["start"]
        assert [record for run, _ in rest(**position) for record in run] == whole[done:]


@pytest.mark.parametrize("name", documents(ROWS))
def test_memory_does_not_grow_with_the_file(tmp_path, monkeypatch, name):
    in_small_reads(monkeypatch, 2**14)
    monkeypatch.setattr("batchfeed.formats.json.documents._COPY_IN_MEMORY_BYTES", 1)
    monkeypatch.setattr("batchfeed.formats.tar.tables._WATCHED_KEYS", 1)
    monkeypatch.setattr("batchfeed.formats.json.layouts.MAX_COMPONENTS", 10)
    monkeypatch.setattr("batchfeed.formats.json.documents.MAX_COMPONENTS", 10)
    peaks, queue = [], None
    for count in (60, 600):
        files, options = prepared(tmp_path / name, [{"n": n, "tag": f"{n:04}" * 500} for n in range(count)])
        queue = queue or infer_queue(files, options, {}, print)
        tracemalloc.start()
        with closing(RecordStream(files, options, queue, run_bytes=1)) as stream:
            assert sum(map(len, stream)) >= count
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < peaks[0] + 2**19


def test_a_png_with_large_metadata_is_decoded():
    from PIL import Image, PngImagePlugin

    metadata, pixels = PngImagePlugin.PngInfo(), np.arange(18, dtype=np.uint8).reshape(2, 3, 3)
    metadata.add_text("workflow", "x" * 2**21, zip=True)
    metadata.add_itxt("XML:com.adobe.xmp", "y" * 2**21, zip=True)
    Image.fromarray(pixels).save(png := io.BytesIO(), "PNG", pnginfo=metadata, icc_profile=bytes(2**21))
    [decoded] = decode_tensors("x", DecodeImage(), [png.getvalue()])
    assert (decoded == pixels).all()
