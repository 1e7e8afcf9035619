"""A job dies at every point there is, and must end up having trained on each record once."""

import json
from itertools import permutations, product

import pytest

from batchfeed.errors import ConsumerExpired, InvalidArgument, SpecMismatch
from tests.support.staging import xs

pytestmark = pytest.mark.every_store

RECORDS = 22


class Died(Exception):
    pass


async def run_job(queue, disk, world_size, order, die_at=None):
    """Ranks in lockstep, with a checkpoint every second step. Nothing but `disk` outlives a death."""
    points = iter(range(10**6))

    def point():
        if next(points) == die_at:
            raise Died

    streams = [
        queue.batches(2, consumer="run", rank=rank, world_size=world_size, ack="manual") for rank in range(world_size)
    ]
    saved = json.loads(disk["checkpoint"]) if disk else {"model": [], "state": None}
    model = saved["model"]
    try:
        for rank in order if saved["state"] else ():
            await streams[rank].load_state_dict(saved["state"])
            point()
        while batches := [batch for stream in streams if (batch := await anext(stream, None)) is not None]:
            assert len(batches) == world_size
            model += [x for batch in batches for x in batch["x"][batch.valid].tolist()]
            point()
            if batches[0].step % 2:
                state = streams[0].state_dict()
                disk["checkpoint"] = json.dumps({"model": model, "state": state})
                for rank in order:
                    point()
                    await streams[rank].commit(state)
        return model
    finally:
        for stream in streams:
            await stream.close()


async def filled(make):
    queue = await make(kind="random_shuffle")
    await queue.enqueue_many({"x": range(RECORDS)})
    await queue.close()
    return queue


@pytest.mark.parametrize("order", [(0,), *permutations(range(2)), (2, 0, 1)], ids=str)
async def test_a_death_at_any_point(make, order):
    for die_at in range(99):
        queue, disk = await filled(make), {}
        try:
            await run_job(queue, disk, len(order), order, die_at)
            break
        except Died:
            assert sorted(await run_job(queue, disk, len(order), order[::-1])) == list(range(RECORDS))
    assert 10 <= die_at < 98


@pytest.mark.parametrize(("second", "third"), [(1, 3), (3, 3), (3, 2)])
async def test_two_deaths_with_a_new_world_size_after_each(make, second, third):
    for first_death, second_death in product(range(2, 9), range(3)):
        queue, disk = await filled(make), {}
        for world_size, die_at in ((2, first_death), (second, second_death)):
            with pytest.raises(Died):
                await run_job(queue, disk, world_size, range(world_size), die_at)
        assert sorted(await run_job(queue, disk, third, range(third)[::-1])) == list(range(RECORDS))


def test_a_loop_that_reads_ahead_saves_the_step_it_has_trained_on(create):
    queue = create()
    queue.enqueue_many({"x": range(8)})
    with queue.batches(2, consumer="run", ack="manual") as stream:
        start = stream.state_dict()
        trained, _ = next(stream), next(stream)
        state = stream.state_dict(step=trained.step)
        with pytest.raises(InvalidArgument, match="not been handed out"):
            stream.state_dict(step=2)
        with pytest.raises(InvalidArgument, match="did not make that state"):
            stream.commit(state | {"step": 3})
    with queue.batches(3, consumer="run", ack="manual") as stream:
        with pytest.raises(SpecMismatch, match="resume from a saved state"):
            next(stream)
        stream.load_state_dict(state)
        stream.commit(state)
        assert xs(next(stream)) == [2, 3, 4]
        with pytest.raises(InvalidArgument, match="records are gone"):
            stream.load_state_dict(start)


def test_a_named_stream_goes_on_where_a_loop_left_it_and_can_commit_after_the_end(create):
    queue = create()
    queue.enqueue_many({"x": range(6)})
    queue.close()
    stream = queue.batches(2, consumer="run", ack="manual")
    assert xs(next(iter(stream))) == [0, 1]
    assert [xs(batch) for batch in stream] == [[2, 3], [4, 5]]
    assert queue.info().held == 6
    stream.commit()
    assert queue.info().held == 0


def test_a_stream_from_before_a_resize_fails_and_frees_nothing(create):
    queue = create()
    queue.enqueue_many({"x": range(12)})
    with queue.batches(2, consumer="run", ack="manual", prefetch=0) as old:
        next(old)
        state = old.state_dict()
        next(old)
        with queue.batches(2, consumer="run", ack="manual", world_size=2) as new:
            new.load_state_dict(state)
            for call in (old.commit, lambda: next(old)):
                with pytest.raises(ConsumerExpired):
                    call()
            assert xs(next(new)) == [2, 3]


def test_asking_for_a_state_does_not_fix_the_consumer(create):
    queue = create()
    queue.enqueue_many({"x": range(12)})
    unused = queue.batches(5, consumer="run", ack="manual")
    start = unused.state_dict()
    unused.commit(start)
    assert queue.info().consumers == []
    with queue.batches(2, consumer="run", ack="manual") as stream:
        next(stream)
    with queue.batches(3, consumer="run", ack="manual") as stream:
        stream.load_state_dict(start)
        assert xs(next(stream)) == [0, 1, 2]
        stream.commit()
    # A stream that has yet to join gives the place at which it would start.
    state = queue.batches(7, consumer="run", ack="manual").state_dict()
    with queue.batches(4, consumer="run", ack="manual") as stream:
        with pytest.raises(InvalidArgument, match="records are gone"):
            stream.load_state_dict(start)
        stream.load_state_dict(state)
        assert xs(next(stream)) == [3, 4, 5, 6]


async def test_an_async_stream_has_a_state_before_it_joins(make):
    queue, other = await make(), await make()
    await queue.enqueue_many({"x": range(12)})
    state = queue.batches(9, consumer="run", ack="manual").state_dict()
    async with queue.batches(2, consumer="run", ack="manual") as stream:
        for foreign in other.batches(2, consumer="run"), queue.batches(2, consumer="another"):
            with pytest.raises(InvalidArgument, match="another history"):
                await stream.load_state_dict(foreign.state_dict())
    await queue.delete_consumer("run")
    for size, expected in (2, [0, 1]), (3, [2, 3, 4]):
        stream = queue.batches(size, consumer="run", ack="manual")
        assert stream.state_dict().keys() == state.keys()
        await stream.load_state_dict(state)
        assert xs(await anext(stream)) == expected
        state = stream.state_dict()
        await stream.close()
