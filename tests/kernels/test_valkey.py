import libvalkey
import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from batchfeed.kernels.valkey import join_pairs
from tests.support.kernels import ints, run_both, spoiled

ROWS = st.lists(st.binary(max_size=12) | st.sampled_from([b"a" * 99, b"b" * 100, b"c" * 1000]), max_size=6)


def arguments_for(rows):
    fields = b"".join(b"$2\r\n%02d\r\n" % number for number in range(len(rows)))
    return [np.frombuffer(fields, np.uint8), ints([*map(len, rows)]), np.frombuffer(b"".join(rows), np.uint8)]


@given(ROWS)
def test_pairs_are_framed_as_the_stores_own_packer_does(rows):
    pairs = [each for number, row in enumerate(rows) for each in (b"%02d" % number, row)]
    _, _, expected = libvalkey.pack_command((b"HSET", *pairs)).partition(b"HSET\r\n")
    assert run_both(join_pairs, *arguments_for(rows)) == expected


@given(ROWS, st.data())
def test_sizes_that_do_not_match_are_refused(rows, data):
    fields, sizes, joined = arguments_for(rows)
    sizes = spoiled(data, sizes.tolist())
    is_right = len(sizes) == len(rows) and (sizes >= 0).all() and sum(sizes.tolist()) == len(joined)
    assert isinstance(run_both(join_pairs, fields, sizes, joined), ValueError) != is_right
