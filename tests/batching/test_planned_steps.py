import asyncio
from itertools import chain

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import batchfeed as bf
from batchfeed.errors import DeadlineExceeded, Stalled, TooLarge
from benchmarks import padding
from tests.support.public_data import BANKING77_TRAIN, needs_banking77
from tests.support.staging import parked

pytestmark = pytest.mark.every_store

PAIR = [bf.Component("a", "int32", [-1]), bf.Component("b", "int8", [-1]), bf.Component("id", "int64")]
MODES = [
    {"batch_size": 3, "group_by": "a"},
    {"batch_size": 2, "pad_to": {"a": 9}},
    {"max_tokens": {"a": 20}, "pad_to_multiple_of": {"a": 3}},
    {"max_tokens": {"a": 11, "b": 8}, "batch_size": 4},
    {"max_tokens": {"a": 30}, "group_by": "b"},
    {"batch_size": 2, "pack_to": {"a": 10}},
    {"batch_size": 1, "pack_to": {"a": 12, "b": 6}},
]
GROUPED, FIXED, BUDGET, PACKED = MODES[0], MODES[1], {"max_tokens": {"a": 9}}, {"batch_size": 1, "pack_to": {"a": 9}}


def records(lengths, start=0):
    return [[[number + 1] * a, [1] * (a * 7 % 5), number] for number, a in enumerate(lengths, start)]


async def drain(stream):
    """Each step's ids, or the error that names them."""
    steps = []
    async with stream:
        while True:
            try:
                steps.append(await anext(stream))
            except TooLarge as error:
                steps.append(error)
            except StopAsyncIteration:
                return steps


@settings(max_examples=400)
@given(
    lengths=st.lists(st.integers(0, 13), max_size=60),
    mode=st.sampled_from(MODES),
    world_size=st.integers(1, 3),
    window=st.integers(1, 40),
    too_long=st.sampled_from(["error", "truncate", "skip"]),
    last=st.sampled_from(["partial", "pad", "leave"]),
)
def test_every_record_is_accounted_for_and_every_batch_keeps_its_promises(
    lengths, mode, world_size, window, too_long, last
):
    async def run():
        queue = bf.RandomShuffleQueue(PAIR, seed=1)
        await queue.enqueue_many(records(lengths))
        await queue.close()
        options = mode | {
            "consumer": "c",
            "world_size": world_size,
            "window": window,
            "too_long": too_long,
            "last": last,
        }
        ranks = await asyncio.gather(*(drain(queue.batches(rank=rank, **options)) for rank in range(world_size)))
        return ranks, await queue.info()

    ranks, info = asyncio.run(run())
    trained, named = [], []
    for step in zip(*ranks, strict=True):
        if isinstance(step[0], TooLarge):
            assert all(error.details == step[0].details for error in step)
            named += step[0].details["ids"]
            continue
        assert any(batch.valid.any() for batch in step)
        for batch in step:
            ids = batch.ids[batch.valid].tolist()
            trained += ids
            assert batch["id"][batch.valid].tolist() == ids
            for number, row in zip(ids, batch.rows("a"), strict=False):
                assert row.tolist() == [number + 1] * len(row)
                assert len(row) == lengths[number] or (too_long == "truncate" and 9 <= len(row) < lengths[number])
            assert all(batch[name].size <= budget for name, budget in mode.get("max_tokens", {}).items())
            assert len(batch["a"]) <= mode.get("batch_size", 99)
            for name, width in mode.get("pack_to", {}).items():
                assert batch[name].shape == (mode["batch_size"], width)
            if "pack_to" in mode:
                assert (batch["a"] == np.append(0, batch.ids + 1)[batch.segment_ids["a"]]).all()
            elif last == "pad":
                assert len(batch["a"]) == mode["batch_size"] if "max_tokens" not in mode else len(batch["a"]) > 0
    assert len(set(trained + named)) == len(trained + named) == len(lengths) - info.counters.skipped - info.size
    assert info.held == 0
    assert info.size == 0 or last == "leave"
    assert all(lengths[number] > 9 for number in named)
    assert not named or too_long == "error"
    assert not info.counters.skipped or too_long == "skip"


@pytest.mark.parametrize("mode", [GROUPED, BUDGET, PACKED], ids=["grouped", "budget", "packed"])
async def test_a_slow_producer_and_a_small_capacity_do_not_leave_trainers_waiting(make, mode):
    queue = await make(PAIR, capacity=2)
    async with queue.batches(**mode) as stream:
        trainer = await parked(queue, anext(stream))
        await queue.enqueue_many(records([3, 3, 3]))
        assert sorted((await trainer).ids) == [0, 1, 2]


async def test_a_window_is_planned_without_lingering_when_it_is_full_or_bytes_run_out_or_the_queue_closes(monkeypatch):
    monkeypatch.setattr("batchfeed.engine.fetches.LINGER_SECONDS", 3600)
    monkeypatch.setattr("batchfeed.client.retry.POLL_SECONDS", 3600)
    for spec, window, close in [({}, 6, False), ({"max_bytes": 6 * 14}, 99, False), ({}, 99, True)]:
        queue = bf.FIFOQueue(PAIR, **spec)
        async with queue.batches(**GROUPED, window=window) as stream:
            await queue.enqueue_many(records([1] * 5))
            trainer = await parked(queue, anext(stream))
            await (queue.close() if close else queue.enqueue_many(records([1], 5)))
            assert (await trainer).count == 3


@pytest.mark.parametrize("mode", [GROUPED, {"max_tokens": {"a": 18}}, PACKED], ids=["grouped", "budget", "packed"])
async def test_leftovers_go_first_next_time(mode):
    queue, lengths = bf.FIFOQueue(PAIR), np.random.default_rng(0).integers(1, 10, 2000).tolist()
    await queue.enqueue_many(records(lengths))
    await queue.close()
    order = np.concatenate([batch.ids async for batch in queue.batches(**mode, window=20)])
    assert np.abs(order - np.arange(2000)).max() < 40


async def test_steps_are_shuffled_and_their_batches_cost_alike():
    queue = bf.FIFOQueue(PAIR, seed=1)
    await queue.enqueue_many(records(np.random.default_rng(0).integers(50, 200, 1200).tolist()))
    await queue.close()
    ranks = [await drain(queue.batches(**GROUPED, consumer="c", rank=rank, world_size=2)) for rank in range(2)]
    widths = np.array([[batch["a"].shape[1] for batch in rank] for rank in ranks])
    assert np.ptp(widths, axis=0).max() <= 3
    assert abs(np.corrcoef(widths[0], np.arange(200))[0, 1]) < 0.3
    assert {-1, 1} <= set(np.sign(widths[0] - widths[1]))


@pytest.mark.parametrize("mode", [FIXED, BUDGET, PACKED], ids=["fixed", "budget", "packed"])
async def test_a_record_that_can_never_fit(make, mode, caplog):
    outcomes = {}
    for too_long in ("error", "truncate", "skip"):
        queue = await make(PAIR)
        await queue.enqueue_many(records([2, 10, 3]))
        await queue.close()
        stream = queue.batches(**mode, too_long=too_long)
        steps = await drain(stream)
        errors = [str(step) for step in steps if isinstance(step, TooLarge)]
        lengths = sorted(chain.from_iterable(step.lengths["a"] for step in steps if isinstance(step, bf.Batch)))
        outcomes[too_long] = (
            lengths,
            [error[:29] for error in errors],
            stream.skipped,
            (await queue.info()).counters.skipped,
        )
    assert outcomes == {
        "error": ([2, 3], ["record 1 has length 10 in 'a'"], 0, 0),
        "truncate": ([2, 3, 9], [], 0, 0),
        "skip": ([2, 3], [], 1, 1),
    }
    assert "1 records of queue" in caplog.text


@pytest.mark.parametrize("last", ["partial", "leave"])
async def test_a_trainer_at_the_end_does_not_wait_for_records_that_another_has_only_gathered(make, last):
    queue = await make(PAIR)
    await queue.enqueue_many(records([1] * 4))
    async with queue.batches(**GROUPED, prefetch=0, last=last) as first, queue.batches(**GROUPED, last=last) as second:
        await anext(first)
        waiting = await parked(queue, drain(second))
        behind = await parked(queue, drain(first))
        await queue.close()
        counts = [batch.count for batch in await waiting + await behind]
    assert (counts, await queue.size()) == (([1], 0) if last == "partial" else ([], 1))


async def test_leaving_returns_the_whole_window(make):
    queue = await make(PAIR)
    await queue.enqueue_many(records(range(10)))
    async for _ in queue.batches(**GROUPED):
        break
    assert (await queue.dequeue_many(10, timeout=0)).ids.tolist() == list(range(10))


async def test_a_step_that_the_byte_limit_cannot_hold_is_stalled(make):
    queue = await make(PAIR, max_bytes=28)
    await queue.enqueue_many(records([1, 1]))
    async with queue.batches(**GROUPED) as stream:
        with pytest.raises(Stalled, match="max_bytes=28"):
            await anext(stream)


async def test_a_timeout_names_the_rank_that_is_behind(make):
    queue = await make(PAIR)
    await queue.enqueue_many(records([1] * 10))
    async with queue.batches(**GROUPED, consumer="c", world_size=3, timeout=0) as stream:
        await anext(stream)
        with pytest.raises(DeadlineExceeded, match="1 gathered.*rank 1 of consumer 'c' has not acknowledged step 0"):
            await anext(stream)


@pytest.mark.parametrize("mode", [GROUPED, BUDGET, PACKED], ids=["grouped", "budget", "packed"])
async def test_a_job_resumes_at_another_world_size(make, mode):
    queue = await make(PAIR, kind="random_shuffle")
    await queue.enqueue_many(records([1 + number % 9 for number in range(100)]))
    await queue.close()
    options = mode | {"consumer": "c", "ack": "manual", "window": 31, "last": "partial"}
    async with queue.batches(**options, world_size=2) as zero, queue.batches(**options, world_size=2, rank=1) as one:
        trained = [await anext(stream) for stream in (zero, one) * 2]
        state = zero.state_dict()
        await anext(zero)
    streams = [queue.batches(**options, world_size=3, rank=rank) for rank in range(3)]
    for stream in streams:
        await stream.load_state_dict(state)
        trained += await drain(stream)
    assert sorted(np.concatenate([batch.ids for batch in trained])) == list(range(100))


def check_efficiency(lengths):
    efficiency = {name: asyncio.run(padding.efficiency(lengths, options)) for name, options in padding.MODES.items()}
    assert efficiency["plain"] < 0.5
    assert efficiency["max_tokens"] > 2 * efficiency["plain"]
    assert efficiency["group_by"] >= 0.95
    assert efficiency["pack_to"] >= 0.99


def test_little_is_padding():
    check_efficiency(padding.token_lengths()[:32_768])


@needs_banking77
def test_little_of_banking77_is_padding():
    check_efficiency(padding.sentence_lengths(BANKING77_TRAIN))


@pytest.mark.parametrize(
    "mode", [{"max_tokens": {"a": 30}}, {"batch_size": 1, "pack_to": {"a": 30}}], ids=["budget", "packed"]
)
async def test_a_window_too_small_for_one_step_grows(make, mode):
    queue = await make(PAIR)
    await queue.enqueue_many(records([3] * 100))
    async with queue.batches(**mode, consumer="c", world_size=4, rank=3, window=7) as stream:
        assert (await anext(stream)).count == 10


async def test_a_byte_limit_below_the_token_budget_gives_short_batches(make):
    queue = await make(PAIR, max_bytes=28)
    producer = await parked(queue, queue.enqueue_many(records([1] * 6)))
    async with queue.batches(max_tokens={"a": 99}) as stream:
        assert [(await anext(stream)).count for _ in range(3)] == [2, 2, 2]
    await producer


async def test_a_windows_good_steps_come_before_its_error(make):
    queue = await make(PAIR)
    await queue.enqueue_many(records([99, 2, 2]))
    await queue.close()
    assert [type(step) for step in await drain(queue.batches(**BUDGET))] == [bf.Batch, TooLarge]


async def test_a_timeout_names_a_rank_that_never_came_and_how_much_is_wanted(make):
    queue = await make(PAIR)
    async with queue.batches(**PACKED, consumer="c", world_size=2, ack="manual", timeout=0) as stream:
        with pytest.raises(
            DeadlineExceeded, match="enough to fill 2 rows of .*9.*rank 1 is behind: it has not fetched"
        ):
            await anext(stream)
