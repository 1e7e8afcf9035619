from itertools import islice

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from batchfeed.kernels.draw import draw, philox
from tests.support import model
from tests.support.kernels import EXTREMES, ints, run_both


@given(st.lists(st.integers(0, 2**32 - 1), max_size=40), st.integers(0, 40), st.sampled_from([1, 2, -1]))
def test_a_draw_is_the_models(samples, spare, stride):
    items = list(range(100, 100 + len(samples) + spare))
    slots = np.empty(len(items) * abs(stride), np.int64)[::stride]
    slots[:], taken = items, np.zeros(len(samples), np.int64)
    assert run_both(draw, slots, ints(samples), taken) is None
    assert taken.tolist() == model.draw(items, iter(samples), len(samples))
    assert slots[:spare].tolist() == items


@given(st.lists(EXTREMES, max_size=8))
def test_any_sample_picks_a_slot_that_exists(samples):
    slots, taken = np.arange(8), np.zeros(len(samples), np.int64)
    run_both(draw, slots, ints(samples), taken)
    assert sorted([*taken, *slots[: 8 - len(samples)]]) == list(range(8))


@pytest.mark.parametrize("sizes", [(0, 1, 1), (2, 3, 3), (5, 3, 2), (5, 3, 4)])
def test_arrays_that_do_not_match_are_refused(sizes):
    assert isinstance(run_both(draw, *map(np.arange, sizes)), ValueError)


@given(EXTREMES, EXTREMES, st.integers(0, 3), st.integers(0, 3))
def test_samples_are_the_models(seed, seed2, first, blocks):
    samples = np.zeros(4 * blocks, np.int64)
    assert run_both(philox, seed, seed2, first, samples) is None
    assert samples.tolist() == list(islice(model.philox(seed, seed2), 4 * first, 4 * (first + blocks)))


@given(EXTREMES, st.integers(0, 9))
def test_samples_come_from_any_block_but_only_in_whole_ones(first, count):
    result = run_both(philox, 1, 2, first, np.zeros(count, np.int64))
    assert isinstance(result, ValueError) == (first < 0 or count % 4 > 0)
