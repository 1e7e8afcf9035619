import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from batchfeed.kernels.slots import claim_slots, count_below, sum_at
from tests.support.kernels import EXTREMES, ints, run_both, spoiled


@given(st.integers(0, 300), st.sampled_from([0, 0.5, 0.97, 1]), st.integers(0, 300), st.data())
def test_the_first_free_slots_are_claimed(size, fullness, wanted, data):
    is_used, start = np.random.default_rng(wanted).random(size) < fullness, data.draw(st.integers(0, size))
    expected = [slot for slot in range(start, size) if not is_used[slot]][:wanted]
    before, slots = is_used.copy(), np.zeros(wanted, np.int64)
    count = run_both(claim_slots, is_used, start, slots)
    assert slots[:count].tolist() == np.flatnonzero(is_used != before).tolist() == expected


@pytest.mark.parametrize("start", [-1, 9, 2**63 - 1, -(2**63)])
def test_a_search_from_outside_is_refused(start):
    assert isinstance(run_both(claim_slots, np.zeros(8, bool), start, ints([0])), ValueError)


@given(st.lists(st.integers(0, 99) | EXTREMES, min_size=1, max_size=6), st.data())
def test_a_sum_is_of_slots_that_exist(values, data):
    slots = spoiled(data, data.draw(st.lists(st.integers(0, len(values) - 1), max_size=6)))
    result = run_both(sum_at, ints(values), slots)
    if all(0 <= slot < len(values) for slot in slots):
        assert (result - sum(values[slot] for slot in slots)) % 2**64 == 0
    else:
        assert isinstance(result, ValueError)


@given(st.lists(st.integers(0, 9) | EXTREMES), st.lists(st.integers(0, 9) | EXTREMES), st.integers(0, 1))
def test_bounds_at_or_below_each_value_are_counted(bounds, values, spare):
    counts = np.zeros(len(values) + spare, np.int64)
    result = run_both(count_below, ints(sorted(bounds)), ints(values), counts)
    assert isinstance(result, ValueError) == bool(spare)
    assert spare or counts.tolist() == [sum(bound <= value for bound in bounds) for value in values]
