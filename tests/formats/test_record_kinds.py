import gzip
import io

import pytest
from hypothesis import given
from hypothesis import strategies as st

from batchfeed.errors import DataLoss, TooLarge
from batchfeed.formats.chunks import START, Position
from batchfeed.formats.record_kinds import chunks_of, compression_of
from batchfeed.formats.streams import open_stream
from batchfeed.formats.tfrecord.frames import frame
from batchfeed.schema.reader import ReaderSpec
from tests.support.pipes import Pipe

OPENERS = st.sampled_from([io.BytesIO, lambda data: Pipe(data, 3), lambda data: io.BytesIO(gzip.compress(data))])


def read_chunks(spec, file, start=START):
    return chunks_of(spec, open_stream(file, compression_of(spec)), start)


def records(spec, file, start=START):
    """Each value, with the position after it."""
    chunks = read_chunks(spec, file, start)
    return [(value, chunk.position(index)) for chunk in chunks for index, value in enumerate(chunk.values, 1)]


def check(spec, opened, data, expected):
    whole = records(spec, opened(data))
    assert [value for value, _ in whole] == expected
    for done, (_, position) in enumerate(whole, 1):
        assert records(spec, opened(data), position) == whole[done:]


@given(st.text("ab\r\n\0", max_size=20), st.integers(0, 3), OPENERS)
def test_lines_resume_from_every_record(text, skipped, opened):
    lines = [line.removesuffix(b"\n").removesuffix(b"\r") for line in io.BytesIO(text.encode()) if line != b"\r"]
    check(ReaderSpec(kind="text_line", skip_header_lines=skipped), opened, text.encode(), lines[skipped:])


@given(st.integers(0, 20), st.integers(1, 5), st.integers(0, 4), st.integers(0, 4), st.integers(0, 7), OPENERS)
def test_fixed_lengths_resume_from_every_record(body, size, header, footer, hop, opened):
    spec = ReaderSpec(kind="fixed_length", record_bytes=size, header_bytes=header, footer_bytes=footer, hop_bytes=hop)
    data = bytes(range(header + body))
    check(
        spec, opened, data, [data[at : at + size] for at in range(header, len(data) - footer - size + 1, hop or size)]
    )


@given(st.lists(st.binary(max_size=9), max_size=5), OPENERS)
def test_tfrecords_resume_from_every_record(payloads, opened):
    check(ReaderSpec(kind="tfrecord"), opened, b"".join(map(frame, payloads)), payloads)


def test_a_whole_file_is_given_as_stored():
    data = gzip.compress(b"inside")
    check(ReaderSpec(kind="whole_file"), io.BytesIO, data, [data])


@pytest.mark.parametrize("opened", [io.BytesIO, Pipe])
def test_a_record_over_the_limit_is_refused_after_those_before_it(opened):
    chunks = read_chunks(ReaderSpec(kind="text_line", max_record_bytes=4), opened(b"four\nfive!\n"))
    assert next(chunks).values == [b"four"]
    with pytest.raises(TooLarge, match="offset 5: line 2 is over max_record_bytes=4"):
        next(chunks)
    with pytest.raises(TooLarge):
        records(ReaderSpec(kind="whole_file", max_record_bytes=4), opened(b"five!"))


def test_a_line_that_a_cut_leaves_unfinished_is_not_given():
    chunks = read_chunks(ReaderSpec(kind="text_line"), io.BytesIO(gzip.compress(b"one\ntwo\n", 0)[:-10]))
    assert next(chunks).values == [b"one"]
    with pytest.raises(DataLoss, match="cut short"):
        next(chunks)


def test_a_file_that_has_shrunk_does_not_pass_for_finished():
    with pytest.raises(DataLoss, match="shrunk"):
        records(ReaderSpec(kind="text_line"), io.BytesIO(b"a\n"), Position(9, 3))
