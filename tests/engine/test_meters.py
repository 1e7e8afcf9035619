import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import batchfeed as bf
from batchfeed.batching.batch_format import BatchFormat
from batchfeed.batching.collate import collate
from batchfeed.core.entries import EntryFormat
from batchfeed.engine.monitoring import meters as meters_module
from batchfeed.engine.monitoring.efficiency import count_elements
from batchfeed.engine.monitoring.meters import Meters
from batchfeed.engine.monitoring.rolling_sums import HISTORY_SECONDS, RollingSum, WaitClock
from batchfeed.records.convert import from_any
from batchfeed.records.records import Records
from batchfeed.schema.batch import BatchSpec
from batchfeed.schema.queue import QueueSpec

FORMAT = EntryFormat(QueueSpec(components=[bf.Component("x", "int8", [-1, 2, -1])]), np.dtype(np.int64))
COMPONENTS = FORMAT.components


def ones(shapes):
    columns = from_any(COMPONENTS, {"x": [np.ones((rows, 2, columns), np.int8) for rows, columns in shapes]}).columns
    return Records(columns, np.arange(len(shapes)))


def test_waits_count_while_they_go_on():
    waits = WaitClock()
    waits.start(100.5)
    waits.start(101.5)
    assert waits.caller_seconds(102.0) == 2.0
    waits.stop(102.5)
    waits.stop(103.25)
    assert waits.caller_seconds(105.0) == 3.75
    assert waits.occupied(105.0).seconds(105.0, 7) == [0, 0.5, 1, 1, 0.25, 0, 0]


def test_a_wait_of_years_is_summed_at_once():
    waits = WaitClock()
    waits.start(0.0)
    assert waits.caller_seconds(1e12) == 1e12
    assert waits.occupied(1e12).seconds(1e12 - 1, HISTORY_SECONDS) == [1.0] * HISTORY_SECONDS


def test_a_tally_forgets_old_seconds_and_keeps_their_sum():
    tally = RollingSum()
    for second in range(1000):
        tally.add(second, 2)
    assert tally.total == 2000
    assert tally.seconds(999, HISTORY_SECONDS + 2) == [0] + [2] * (HISTORY_SECONDS + 1)


@given(
    st.lists(st.lists(st.tuples(st.integers(1, 9), st.integers(1, 3)), min_size=1, max_size=4), min_size=1, max_size=3),
    st.sampled_from(
        [
            {},
            {"pad_to": 12},
            {"pad_to_multiple_of": 4},
            {"last": "pad"},
            {"max_length": 5, "too_long": "truncate"},
            {"max_length": 5, "too_long": "skip"},
        ]
    ),
)
def test_the_count_from_lengths_is_that_of_the_finished_batches(steps, options):
    batch_format = BatchFormat(BatchSpec(batch_size=4, **options), COMPONENTS)
    batches = [collate(ones(step), batch_format)["x"] for step in steps]
    records = ones([shape for step in steps for shape in step])
    expected = sum(int(batch.sum()) for batch in batches), sum(batch.size for batch in batches)
    lengths = {column.component.name: column.lengths for column in records.columns}
    assert count_elements(COMPONENTS, lengths, list(map(len, steps)), batch_format) == expected


class Clock:
    now = 1000.0

    def __call__(self):
        return self.now


def entries(shapes):
    return FORMAT.of(ones(shapes))


@pytest.fixture
def meters():
    return Meters(FORMAT, WaitClock(), WaitClock(), Clock())


def test_a_flood_is_counted_in_full_and_only_sampled_for_the_rest(meters):
    records = entries([(1, 1), (3, 1)])
    for producer in range(3000):
        meters.enqueued(len(records), f"p{producer}")
        meters.dequeued(records, BatchSpec(batch_size=2))
    assert (meters.incoming.total, meters.outgoing.total) == (6000, 6000)
    assert meters.batch_elements.total == 12 * meters_module.SAMPLES_PER_SECOND
    assert len(meters.producers) < 3000


def test_efficiency_follows_recent_batches_and_outlasts_a_pause(meters):
    meters.dequeued(entries([(1, 1), (4, 1)]), BatchSpec(batch_size=2))
    meters.clock.now += 500
    assert meters.padding_efficiency(meters.clock.now) == 5 / 8
    meters.dequeued(entries([(4, 1), (4, 1)]), BatchSpec(batch_size=2))
    assert meters.padding_efficiency(meters.clock.now) == 1
