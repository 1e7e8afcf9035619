"""Cut, mutated and inflating files. FUZZ_RUNS sets how many mutations each format gets."""

import gzip
import io
import json
import os
import random
import struct
import tracemalloc
import zlib

import numpy as np
import pyarrow as pa
import pytest

import batchfeed as bf
from batchfeed.errors import DataLoss, TooLarge
from batchfeed.ingest.reading import RecordStream
from batchfeed.schema.queue import QueueSpec
from batchfeed.schema.source import FileOptions
from tests.support.files import arrow, file_set, loader, npy, npz, parquet, tar, tfrecord

RUNS = int(os.environ.get("FUZZ_RUNS", 30))
RECORDS = [{"n": n, "t": f"é{n}", "v": [0.5] * n, "m": [{"k": "a"}]} for n in range(6)]
SAMPLES = {
    "t.csv": ("Title\n\nn;t;x;v\n" + '1;"a;\nb";1.234,5;[1, 2]\n22;é;-0,5;[]\n' * 3).encode(),
    "t.tsv": ("n\tok\n" + "1\ttrue\n" * 6).encode("utf-16"),
    "t.jsonl": "\n".join(map(json.dumps, RECORDS)).encode(),
    "t.json": json.dumps(RECORDS, indent=1, ensure_ascii=False).encode(),
    "t.txt": "one\r\nzwölf\r\n".encode() * 3,
    "t.npy": npy(np.asfortranarray(np.arange(12.0).reshape(4, 3))),
    "fields.npy": npy(np.array([(1, "ab", "2024-01-02")] * 3, [("n", "i2"), ("t", "U2"), ("d", "M8[D]")])),
    "t.npz": npz(x=np.eye(3), y=np.array(["a", "b", "c"])),
    "t.parquet": parquet(pa.Table.from_pylist(RECORDS), compression="none", row_group_size=3),
    "t.arrow": arrow(pa.Table.from_pylist(RECORDS), rows=2),
    "t.feather": arrow(pa.Table.from_pylist(RECORDS), pa.ipc.new_file, rows=2, compression="zstd"),
    "t.tar": tar([(f"{n}.{kind}", b"%d" % n) for n in range(3) for kind in ("bin", "cls")])[: 14 * 512],
    "keyed.json": json.dumps({f"id{record['n']}": record for record in RECORDS}).encode(),
    "columns.json": json.dumps(pa.Table.from_pylist(RECORDS).to_pydict()).encode(),
    "t.tfrecord": tfrecord([bf.make_example({"n": n, "v": [0.5] * (n + 1)}) for n in range(6)]),
}
PIECES = [
    b'"',
    b"\n",
    b"\r",
    b",",
    b";",
    b"\0",
    b"[",
    b"{",
    b"}",
    b"null",
    b"-",
    b"9" * 25,
    b"e999",
    b"\xff",
    b"\\ud800",
]


def mutated(content, generator):
    data = bytearray(content)
    for _ in range(generator.randint(1, 3)):
        at = generator.randrange(len(data) or 1)
        match generator.randrange(6):
            case 0:
                data[at : at + generator.randint(0, 1)] = generator.choice(PIECES)
            case 1:
                del data[at : at + generator.choice([1, 4, len(data)])]
            case 2:
                data[at:at] = data[generator.randrange(len(data) or 1) :][:9]
            case _:
                data[at : at + 1] = generator.choice([generator.randbytes(1), b"\0", b"1", b"\x7f"])
    return bytes(data)


@pytest.mark.parametrize("name", SAMPLES)
def test_a_mutated_file_loads_or_gets_an_error_of_ours(tmp_path, name):
    read, generator, failures = loader(tmp_path, name), random.Random(name), 0
    whole = read(SAMPLES[name])
    assert whole.error is None
    components = [bf.Component(each, dtype, shape) for each, (dtype, *shape) in whole.components.items()]
    for _ in range(RUNS):
        options = {"on_error": generator.choice(["fail", "skip"]), "components": generator.choice([None, components])}
        error = read(mutated(SAMPLES[name], generator), **options).error
        assert error is None or (error.status < 500 and str(error).isprintable())
        failures += error is not None
    assert failures


@pytest.mark.parametrize("name", SAMPLES)
def test_a_cut_gzip_file_gives_data_loss_after_a_prefix_of_its_records(tmp_path, name):
    read, content = loader(tmp_path, f"{name}.gz"), gzip.compress(SAMPLES[name], compresslevel=0)
    whole = read(content)
    components = [bf.Component(each, dtype, shape) for each, (dtype, *shape) in whole.components.items()]
    for size in [*range(3, len(content), len(content) // 12), len(content) - 1]:
        loaded = read(content[:size], components=components)
        assert isinstance(loaded.error, DataLoss), size
        assert loaded.error.details.keys() >= {"file", "offset"}
        assert loaded.records == whole.records[: len(loaded.records)]
    assert len(loaded.records) >= len(whole.records) - 1 or name in (
        "t.npz",
        "t.parquet",
        "t.feather",
        "keyed.json",
        "columns.json",
    )


def inflating(start, filler):
    """A GiB, in about a MiB of gzip members."""
    return gzip.compress(start) + gzip.compress(filler * 2**22) * 2**8


def npy_header(shape, fortran_order=False):
    np.lib.format.write_array_header_1_0(
        header := io.BytesIO(), {"descr": "|u1", "fortran_order": fortran_order, "shape": shape}
    )
    return header.getvalue()


@pytest.mark.parametrize(
    ("name", "start", "filler"),
    [
        ("t.txt", b"", b"a"),
        ("t.csv", b"", b"a"),
        ("t.csv", b'a,b\n1,2\n3,4\n5,6\n7,"', b"\n"),
        ("t.csv", b'a,b\n1,2\n3,4\n5,6\n7,"', b'""'),
        ("t.jsonl", b'{"a": 1}\n{"a": "', b"a"),
        ("t.json", b'[{"a": "', b"a"),
        ("t.json", b'{"data": [{"a": "', b"a"),
        ("t.tar", tar([("a.bin", b"")])[:512], b"\0"),
        ("t.npy", npy_header((1, 2**30)), b"\0"),
        ("t.npy", npy_header((2**20, 2**10), True), b"\0"),
        ("t.parquet", b"PAR1\x15", b"\0"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bomb_is_refused_in_bounded_memory(tmp_path, monkeypatch, name, start, filler):
    monkeypatch.setattr("batchfeed.formats.data_file._MAX_ARCHIVE_RATIO", 10)
    content = inflating(start, filler)
    tracemalloc.start()
    try:
        error = loader(tmp_path, name)(content, max_record_bytes=2**20).error
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert isinstance(error, TooLarge), error
    assert peak < 64 * 2**20


def test_a_false_length_is_refused_before_it_is_read(tmp_path):
    read = loader(tmp_path, "t.npy")
    assert isinstance(read(npy_header((2**60, 4)) + b"12345").error, DataLoss)
    assert isinstance(read(b"\x93NUMPY\2\0" + struct.pack("<I", 2**32 - 1)).error, DataLoss)
    assert "no values" in str(read(npy_header((2**60, 0))).error)
    assert isinstance(read(zlib.compress(npy_header((1, 2**40)))).error, TooLarge)


def test_parquet_that_repeats_a_large_value_is_read_in_small_runs(tmp_path):
    repeated = pa.DictionaryArray.from_arrays(np.zeros(50_000, np.int32), [os.urandom(2**21)])
    (tmp_path / "t").write_bytes(parquet({"x": repeated}, store_schema=False, dictionary_pagesize_limit=2**23))
    reading = RecordStream(file_set(tmp_path / "t"), FileOptions(), QueueSpec(components=[bf.Component("x", "string")]))
    try:
        assert 0 < next(reading).nbytes <= 2**26
    finally:
        reading.close()


def test_a_parquet_bomb_is_refused_by_its_footer(tmp_path):
    zeros = pa.ListArray.from_arrays([0, 2**21], np.zeros(2**21, np.int8))
    assert isinstance(loader(tmp_path, "t")(parquet({"x": zeros}), max_record_bytes=2**20).error, TooLarge)


def test_a_parquet_footer_that_contradicts_itself_does_not_end_the_process(tmp_path):
    optional, required = b"\x25\x02\x18\x01x", b"\x25\x00\x18\x01x"
    content = parquet({"x": ["a", None]}, store_schema=False)
    assert content.count(optional) == 1
    assert isinstance(loader(tmp_path, "t")(content.replace(optional, required)).error, DataLoss)
