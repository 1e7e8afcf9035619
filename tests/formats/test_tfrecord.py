import gzip
import io
import os
import random
import tracemalloc
import zlib
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import batchfeed as bf
from batchfeed.errors import DataLoss, InvalidArgument, NotFound, TooLarge
from batchfeed.formats.record_kinds import chunks_of
from batchfeed.formats.streams import open_stream
from batchfeed.formats.tfrecord.frames import frame, header_of
from batchfeed.schema.reader import ReaderSpec
from tests.support.pipes import Pipe

RECORDED = Path(__file__).parents[1] / "conformance/formats"
COMPRESSIONS = ["NONE", "GZIP", "ZLIB"]
BOMB = gzip.compress(bytes(2**22)) * 256


def written(payloads, compression=None):
    file = io.BytesIO()
    with bf.TFRecordWriter(file, compression) as writer:
        for payload in payloads:
            writer.write(payload)
    return file.getvalue()


def until_fault(file):
    payloads = []
    try:
        payloads.extend(bf.read_tfrecords(file))
    except (DataLoss, TooLarge) as error:
        return payloads, error
    return payloads, None


def test_the_writer_gives_the_bytes_that_tensorflow_wrote():
    assert written(bf.read_tfrecords(RECORDED / "plain.tfrecord")) == (RECORDED / "plain.tfrecord").read_bytes()


@given(
    st.lists(st.binary(max_size=300), max_size=8), st.sampled_from(COMPRESSIONS), st.sampled_from([io.BytesIO, Pipe])
)
def test_payloads_come_back_with_the_compression_detected(payloads, compression, opened):
    assert list(bf.read_tfrecords(opened(written(payloads, compression)))) == payloads


@pytest.mark.parametrize(("name", "inflate"), [("a.gz", gzip.decompress), ("a.z", zlib.decompress), ("a.rec", bytes)])
def test_the_name_chooses_the_compression_and_a_flush_makes_records_readable(tmp_path, name, inflate):
    with bf.TFRecordWriter(tmp_path / name) as writer:
        writer.write(b"one")
        writer.flush()
        assert until_fault(tmp_path / name)[0] == [b"one"]
        with pytest.raises(InvalidArgument, match="make_example"):
            writer.write("text")
    assert inflate((tmp_path / name).read_bytes()) == frame(b"one")
    with pytest.raises(InvalidArgument, match="closed"):
        writer.write(b"")


@pytest.mark.parametrize("length", [0x088B1F, 0x9C78, 0x0178])
def test_a_first_length_that_looks_like_compression_is_not_taken_for_it(length):
    assert list(bf.read_tfrecords(io.BytesIO(written([bytes(length)])))) == [bytes(length)]


@pytest.mark.parametrize(
    "text", [b"x^2,y\n1,2\n", b"x^", b"80,3\n", b"H\r\n", b"hCount\n" * 2000, b"\x1f\x8b", b"x"], ids=len
)
def test_text_that_starts_like_compression_is_not_taken_for_it(text):
    with open_stream(io.BytesIO(text)) as stream:
        assert stream.read() == text


@pytest.mark.parametrize("compression", COMPRESSIONS)
def test_records_that_span_blocks_come_back(compression):
    generator = random.Random(0)
    payloads = [generator.randbytes(size) for size in (2**20 - 20, 0, 5, 2**21, *[300] * 4000)]
    assert list(bf.read_tfrecords(io.BytesIO(written(payloads, compression)))) == payloads


@pytest.mark.parametrize("compression", COMPRESSIONS)
@pytest.mark.parametrize("opened", [io.BytesIO, Pipe])
def test_every_cut_is_noticed_after_the_records_before_it(compression, opened):
    payloads = [b"first", b"", b"third" * 9]
    data, starts = written(payloads, compression), [0, 21, 37, 98]
    for size in range(1, len(data)):
        good, error = until_fault(opened(data[:size]))
        assert good == payloads[: len(good)]
        if compression == "NONE":
            assert len(good) == sum(end <= size for end in starts[1:])
        if compression != "NONE" or size not in starts:
            assert (type(error), error.details) == (DataLoss, {"file": "stream", "offset": starts[len(good)]})


@pytest.mark.parametrize(("compression", "checksum"), [("GZIP", -6), ("ZLIB", -2)])
def test_a_bad_checksum_of_the_stream_comes_after_all_the_records(compression, checksum):
    data = bytearray(written([b"a", b"b"], compression))
    data[checksum] ^= 1
    good, error = until_fault(io.BytesIO(data))
    assert good == [b"a", b"b"]
    assert "incorrect data check" in str(error)


def test_zeros_may_follow_a_gzip_stream_but_nothing_else():
    data = written([b"a"], "GZIP")
    assert until_fault(io.BytesIO(data + bytes(500))) == ([b"a"], None)
    assert isinstance(until_fault(io.BytesIO(data + b"junk"))[1], DataLoss)


@pytest.mark.parametrize("compression", COMPRESSIONS)
def test_fuzzed_files_never_give_a_wrong_record(compression):
    generator = random.Random(1)
    payloads = [generator.randbytes(generator.randrange(40)) for _ in range(6)]
    data, faults = written(payloads, compression), 0
    for _ in range(int(os.environ.get("FUZZ_ROUNDS", 500))):
        changed, at = bytearray(data), generator.randrange(len(data))
        changed[at : at + generator.randrange(3)] = generator.randbytes(generator.randrange(3))
        good, error = until_fault(io.BytesIO(changed))
        assert good == (payloads[: len(good)] if error else payloads)
        faults += error is not None
    assert faults > 300


def test_a_damaged_payload_can_be_skipped():
    data = bytearray(written([b"aa", b"bb", b"cc"]))
    data[18 + 12] ^= 1
    chunks = list(chunks_of(ReaderSpec(kind="tfrecord"), open_stream(io.BytesIO(data)), skip_damaged=True))
    assert [(chunk.values, chunk.end) for chunk in chunks] == [([b"aa"], (18, 1)), ([], (36, 2)), ([b"cc"], (54, 3))]
    assert chunks[1].skipped.details["offset"] == 18


@pytest.mark.parametrize(
    ("file", "kind"),
    [
        (io.BytesIO(frame(b"ok") + header_of(2**27) + bytes(99)), DataLoss),
        (io.BytesIO(gzip.compress(frame(b"ok") + header_of(2**62))), DataLoss),
        (Pipe(frame(b"ok") + header_of(2**62), 2**20), TooLarge),
        (Pipe(frame(b"ok") + header_of(2**27), 2**20), DataLoss),
        (io.BytesIO(gzip.compress(frame(b"ok") + header_of(2**29)) + BOMB), TooLarge),
        (io.BytesIO(gzip.compress(frame(b"ok")) + BOMB), DataLoss),
    ],
)
def test_false_lengths_and_bombs_are_refused_in_little_memory(file, kind):
    tracemalloc.start()
    try:
        good, error = until_fault(file)
        assert tracemalloc.get_traced_memory()[1] < 2**23
    finally:
        tracemalloc.stop()
    assert (good, type(error), error.details["offset"]) == ([b"ok"], kind, 18)


def test_what_cannot_be_opened_is_named(tmp_path):
    with pytest.raises(NotFound, match="absent"):
        next(bf.read_tfrecords(tmp_path / "absent"))
    with pytest.raises(InvalidArgument, match="binary mode"):
        next(bf.read_tfrecords(io.StringIO()))
    with pytest.raises(InvalidArgument, match="compression"):
        next(bf.read_tfrecords(io.BytesIO(), "lz4"))
