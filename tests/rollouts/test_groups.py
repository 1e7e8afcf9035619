"""A group is stored, shuffled, dealt and returned whole."""

import asyncio
from collections import Counter

import numpy as np
import pytest

import batchfeed as bf
from batchfeed.errors import DeadlineExceeded, InvalidArgument, QueueClosed, Stalled, TooLarge
from tests.support.inputs import drain
from tests.support.rollouts import ROLLOUT, group, prompts
from tests.support.staging import parked

pytestmark = pytest.mark.every_store


async def filled(make, count, seed=0, **spec):
    """A closed queue of groups of 1 to 6 records, and their lengths."""
    queue, random = await make(ROLLOUT, **spec), np.random.default_rng(seed)
    lengths = [random.integers(1, 40, random.integers(1, 7)).tolist() for _ in range(count)]
    for prompt, own in enumerate(lengths):
        await queue.enqueue_group(group(prompt, *own), key=f"p{prompt}", version=prompt // 2)
    await queue.close()
    return queue, lengths


async def test_a_batch_says_each_records_group_and_is_still_a_mapping(make):
    queue = await make(ROLLOUT)
    assert await queue.enqueue_group(group(7, 2, 1), key="a", version=3)
    assert not await queue.enqueue_group(group(9), key="a")
    assert await queue.enqueue_group(group(8, 4))
    await queue.close()
    [batch] = await drain(queue.batches(groups=2))
    assert (prompts(batch), batch.groups.tolist(), batch.versions.tolist()) == ([7, 7, 8], [0, 0, 1], [3, 3, 0])
    assert (batch.keys[:2], batch.keys[2][:5]) == (["a", "a"], "auto.")
    assert (batch.update, batch.ends_update, batch.update_lengths) == (0, True, {"tokens": 7, "prompt": 3})
    assert list(batch.keys()) == list(dict(batch)) == list({**batch}) == ["tokens", "prompt"]
    assert not await queue.enqueue_group(group(7), key="a")  # Even now that its group is gone, and the queue closed.
    with pytest.raises(QueueClosed):
        await queue.enqueue_group(group(7), key="b")


@pytest.mark.parametrize(
    "shape",
    [
        {},
        {"max_tokens": 80},
        {"batch_size": 2, "pack_to": 48},
        {"batch_size": 3},
        {"max_tokens": 80, "buckets": [20, 40]},
        {"batch_size": 2, "pack_to": 48, "max_records": 3},
    ],
    ids=lambda each: "+".join(each),
)
async def test_ranks_get_whole_groups_in_equally_many_steps_up_to_the_last(make, shape):
    queue, lengths = await filled(make, 14, kind="random_shuffle", seed=1)
    options = {"groups": 6, "consumer": "job", "world_size": 3, **shape}
    ranks = await asyncio.gather(*(drain(queue.batches(rank=rank, **options)) for rank in range(3)))
    steps = [[(batch.update, batch.ends_update) for batch in batches] for batches in ranks]
    assert steps[0] == steps[1] == steps[2]
    assert [update for update, ends in steps[0] if ends] == [0, 1, 2]
    assert [ends for _, ends in steps[0]] == [
        a[0] != b[0] for a, b in zip(steps[0], [*steps[0][1:], (3,)], strict=True)
    ]
    places, tokens = Counter(), Counter()
    stream_shapes = queue.batches(**options).shapes
    for rank, batches in enumerate(ranks):
        for batch in batches:
            assert batch["tokens"].size <= shape.get("max_tokens", batch["tokens"].size)
            assert stream_shapes is None or {name: each.shape for name, each in batch.items()} in stream_shapes
            assert batch.groups.tolist() == np.where(batch.valid, batch["prompt"], -1).tolist()
            assert batch.keys == [f"p{number}" if number >= 0 else "" for number in batch.groups]
            places.update((prompt, batch.update, rank) for prompt in prompts(batch))
            tokens[batch.update] += batch.lengths["tokens"].sum()
    assert sorted((prompt, count) for (prompt, *_), count in places.items()) == list(enumerate(map(len, lengths)))
    assert Counter(update for _, update, _ in places) == {0: 6, 1: 6, 2: 2}
    assert all(batch.update_lengths["tokens"] == tokens[batch.update] for batches in ranks for batch in batches)
    assert sorted(prompt for prompt, update, _ in places if update == 0) != list(range(6))


async def test_a_rank_without_a_group_in_the_last_update_gets_a_filler(make):
    queue, _ = await filled(make, 1)
    ranks = [queue.batches(groups=2, consumer="job", world_size=2, rank=rank) for rank in range(2)]
    _, [batch] = await asyncio.gather(*map(drain, ranks))
    assert (batch.groups.tolist(), batch.versions.tolist(), batch.keys, batch.ends_update) == ([-1], [-1], [""], True)
    real = batch.without_fillers()
    assert (len(real.groups), len(real.versions), real.keys) == (0, 0, [])


async def test_last_leave_leaves_whole_groups(make):
    queue, lengths = await filled(make, 5)
    assert len(await drain(queue.batches(groups=2, last="leave"))) == 2
    assert await queue.size() == len(lengths[4])


async def test_a_priority_queue_goes_by_each_groups_first_record(make):
    queue = await make([bf.Component("priority", "int64")], kind="priority")
    for priorities in ([5, 0], [3, 9, 1], [4], [1, 8]):
        await queue.enqueue_group({"priority": priorities})
    await queue.close()
    assert [each["priority"].tolist() for each in await drain(queue.batches(groups=1))] == [
        [1, 8],
        [3, 9, 1],
        [4],
        [5, 0],
    ]


@pytest.mark.parametrize(("limit", "cause"), [({"capacity": 5}, "goes in whole"), ({"max_bytes": 80}, "max_bytes")])
async def test_a_group_waits_for_room_as_a_whole_and_one_that_never_fits_is_refused(make, limit, cause):
    queue = await make(ROLLOUT, **limit)
    with pytest.raises(TooLarge, match=r"a group of 6 records .*can never fit"):
        await queue.enqueue_group(group(0, *[2] * 6))
    await queue.enqueue_group(group(0))
    with pytest.raises(DeadlineExceeded, match=cause):
        await queue.enqueue_group(group(1), timeout=0.01)
    assert await queue.size() == 3
    waiting = await parked(queue, queue.enqueue_group(group(1)))
    with pytest.raises(Stalled, match=next(iter(limit))):
        await drain(queue.batches(groups=2))
    await queue.close()
    assert list(map(prompts, await drain(queue.batches(groups=1)))) == [[0] * 3, [1] * 3]
    assert await waiting


async def test_a_floor_is_left_and_a_timeout_takes_nothing(make):
    queue = await make(ROLLOUT, kind="random_shuffle", min_after_dequeue=4)
    for prompt in range(2):
        await queue.enqueue_group(group(prompt))
    with pytest.raises(DeadlineExceeded, match="wanted 1 whole group above a floor of 4; 6 ready"):
        await drain(queue.batches(groups=1, timeout=0.01))
    await queue.enqueue_group(group(2))
    async with queue.batches(groups=1) as stream:
        assert len(set(prompts(await anext(stream)))) == 1
        assert await queue.size() == 6


async def test_calls_that_could_split_a_group_are_refused(make):
    queue, plain = await make(ROLLOUT), await make(ROLLOUT)
    early = await parked(queue, drain(queue.batches(2)))
    await queue.enqueue_group(group(0))
    await plain.enqueue_many(group(0))
    for call in (early, queue.dequeue(), queue.dequeue_many(2), drain(queue.batches(2))):
        with pytest.raises(InvalidArgument, match=r"read it with batches\(groups"):
            await call
    for call in (queue.enqueue_many(group(1)), plain.enqueue_group(group(1)), drain(plain.batches(groups=1))):
        with pytest.raises(InvalidArgument, match=r"in no(ne| group)"):
            await call
    with pytest.raises(InvalidArgument, match="at least one record"):
        await queue.enqueue_group([])
    with pytest.raises(InvalidArgument, match="up to 128"):
        await queue.enqueue_group(group(1), key="k" * 129)
    with pytest.raises(InvalidArgument, match="would split a group"):
        queue.batches(groups=1, max_length=1, too_long="skip")
    with pytest.raises(InvalidArgument, match="ranks without a group"):
        queue.batches(groups=1, consumer="job", world_size=2)
    assert (await queue.size(), await plain.size()) == (3, 3)


async def test_a_record_that_is_too_long_holds_its_update_back_until_it_may_be_cut(make):
    queue = await make(ROLLOUT)
    await queue.enqueue_group(group(0, 2, 9), key="long")
    await queue.close()
    with pytest.raises(TooLarge, match=r"records \[1\] of groups \['long'\]"):
        await drain(queue.batches(groups=1, max_tokens=8))
    batches = await drain(queue.batches(groups=1, max_tokens=8, too_long="truncate"))
    assert [(each.lengths["tokens"].tolist(), each.update_lengths["tokens"]) for each in batches] == [
        ([8], 10),
        ([2], 10),
    ]


async def test_half_an_update_is_neither_acknowledged_nor_saved(make):
    queue = await make(ROLLOUT)
    for prompt in range(4):
        await queue.enqueue_group(group(prompt, 1, 1))
    await queue.close()
    async with queue.batches(1, groups=2) as stream:
        assert [(await anext(stream)).update for _ in range(7)] == [0] * 4 + [1] * 3
    assert await queue.size() == 4
    async with queue.batches(1, groups=1, consumer="job", ack="manual") as stream:
        for _ in range(3):
            await anext(stream)
        assert [stream.state_dict(step)["step"] for step in (0, 1, 2, None)] == [0, 2, 2, 2]
        await stream.commit()
        state = stream.state_dict()
    resumed = queue.batches(groups=1, consumer="job", ack="manual")
    with pytest.raises(InvalidArgument, match="inside update 1"):
        await resumed.load_state_dict(state | {"step": 3})
    await resumed.load_state_dict(state)
    assert [(batch.update, prompts(batch)) for batch in await drain(resumed)] == [(1, [3, 3])]


async def test_each_subscription_and_epoch_has_every_group_and_going_back_repeats_them(make):
    queue, lengths = await filled(make, 7, keep=True, subscriptions=["plain"])
    assert [batch.keys[0] for batch in await drain(queue.subscription("plain").batches(groups=3))] == ["p0", "p3", "p6"]
    run = await queue.subscribe("run", epochs=2, kind="random_shuffle", seed=5)
    async with run.batches(groups=3, consumer="job", ack="manual") as stream:
        batches = [await anext(stream)]
        state = stream.state_dict()
        batches += [batch async for batch in stream]
        await stream.commit()
        await stream.load_state_dict(state)
        again = [batch async for batch in stream]
    assert [(batch.update, batch.epoch) for batch in batches] == list(enumerate([0, 0, 0, 1, 1, 1]))
    epochs = [[prompt for batch in batches[start : start + 3] for prompt in prompts(batch)] for start in (0, 3)]
    assert Counter(epochs[0]) == Counter(epochs[1]) == dict(enumerate(map(len, lengths)))
    assert epochs[0] != epochs[1]
    assert [(each.update, prompts(each)) for each in again] == [(each.update, prompts(each)) for each in batches[1:]]
