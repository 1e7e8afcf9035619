from itertools import islice

import pytest

from batchfeed.core.philox import Philox
from tests.support.model import philox


@pytest.mark.parametrize(
    ("seeds", "samples"),
    [
        ((42, 0), [2632642643, 2012563771, 314527917, 1463989207]),
        ((87654321, 5), [3568415791, 2798973839, 2476249224, 2816106479]),
        ((-1, -(2**63)), [3473235423, 3512557845, 3485953942, 3112560363]),
    ],
)
def test_the_first_block_is_tensorflows(seeds, samples):
    assert Philox(*seeds).take(4).tolist() == samples == list(islice(philox(*seeds), 4))


def test_the_stream_does_not_depend_on_how_it_is_taken_or_where_it_is_resumed():
    stream, counts = Philox(7, 9), [1, 16382, 3, 20001, 2]
    expected = list(islice(philox(7, 9), sum(counts) + 5))
    assert [sample for count in counts for sample in stream.take(count).tolist()] == expected[:-5]
    assert Philox(7, 9, stream.position).take(5).tolist() == expected[-5:]
