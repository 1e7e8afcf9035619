"""Several processes that take the same rank's batches."""

import pytest

import batchfeed as bf
from batchfeed.errors import DeadlineExceeded, InvalidArgument, SpecMismatch
from tests.support.staging import NUMBER, xs

pytestmark = pytest.mark.every_store


async def filled(make, count):
    queue = await make(kind="random_shuffle")
    await queue.enqueue_many({"x": range(count)})
    await queue.close()
    return queue


def job(queue, world_size, replicas, **options):
    """The streams of each rank."""
    options |= {"consumer": "c", "world_size": world_size, "replicas": replicas}
    return [
        [queue.batches(2, rank=rank, replica=each, **options) for each in range(replicas)] for rank in range(world_size)
    ]


async def test_a_replica_that_joins_after_all_others_have_ended_gets_the_same_batches(make):
    queue = await filled(make, 12)
    (first, late), others = job(queue, 2, 2)
    own, second, third = [[xs(batch) async for batch in stream] for stream in (first, *others)]
    info = await queue.info()
    assert (info.held, info.consumers[0].acked) == (12, [3, 0, 3, 3])
    assert [xs(batch) async for batch in late] == own and second == third
    assert sorted(x for batch in own + second for x in batch) == list(range(12))
    assert (await queue.info()).held == 0


async def test_checkpoints_hold_through_a_resize_and_a_going_back(make):
    queue, trained, states = await filled(make, 30), [], []
    # For each run: the world, the replicas, the steps that it trains on, and the checkpoint that it starts from.
    for world_size, replicas, steps, start in [
        (2, 2, 1, None),
        (2, 2, 2, 0),
        (1, 3, 2, 1),
        (3, 1, 1, 1),
        (2, 2, 99, 3),
    ]:
        ranks = job(queue, world_size, replicas, ack="manual", keep_checkpoints=3)
        streams = [stream for rank in ranks for stream in rank]
        state, seen = (None, []) if start is None else (states[start], list(trained[start]))
        for stream in reversed(streams) if state else ():
            await stream.load_state_dict(state)
        for _ in range(steps):
            if None in (step := [await anext(stream, None) for stream in streams]):
                break
            assert all(xs(batch) == xs(step[place - place % replicas]) for place, batch in enumerate(step))
            seen += [x for batch in step[::replicas] for x in batch["x"][batch.valid].tolist()]
        states.append(streams[0].state_dict())
        trained.append(seen)
        for stream in streams:
            assert (await queue.info()).consumers[0].step < states[-1]["step"]
            await stream.commit(states[-1])
        for stream in streams:
            await anext(stream, None)  # This step is lost with the job.
            await stream.close()
    assert sorted(trained[-1]) == list(range(30))


async def test_a_wait_names_the_replica_that_holds_it_up(make):
    queue = await make()
    await queue.enqueue_many({"x": range(2)})
    [[stream, _]] = job(queue, 1, 2, timeout=0.05)
    async with stream:
        await anext(stream)
        with pytest.raises(DeadlineExceeded, match=r"rank 0 \(replica 1\) of consumer 'c' has not acknowledged step 0"):
            await anext(stream)


def test_over_plain_http(create, http):
    create().enqueue_many({"x": range(2)})
    spec, consumer = {"batch_size": 1, "world_size": 2, "replicas": 2}, "q/consumers/c"
    assert http("PUT", f"{consumer}?rank=1&replica=1", spec).json["acked"] == [0] * 4
    for rank, replica in [(1, 1), (0, 1), (1, 0), (0, 0)]:
        assert http("GET", "q").json["counters"]["acknowledged"] == 0
        [step] = http("POST", f"{consumer}/fetch?generation=1&step=0&rank={rank}&replica={replica}").json["steps"]
        assert step["batch"] == {"x": [rank]}
        http("POST", f"{consumer}/ack?generation=1&before=1&rank={rank}&replica={replica}")
    assert http("GET", "q").json["counters"]["acknowledged"] == 2
    shown = http("GET", "q/status").json["consumers"][0]["ranks"]
    assert [(each["rank"], each["replica"], each["acked"]) for each in shown] == [
        (0, 0, 1),
        (0, 1, 1),
        (1, 0, 1),
        (1, 1, 1),
    ]
    for call, query in [("fetch", "step=1&replica=2"), ("ack", "replica=2"), ("ack", "rank=2")]:
        assert http("POST", f"{consumer}/{call}?generation=1&{query}").problem == (400, "invalid_argument")
    assert "replica 2 is not below" in http("PUT", f"{consumer}?replica=2", spec).json["detail"]
    assert http("PUT", consumer, spec | {"replicas": 1}).problem == (409, SpecMismatch.code)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"replicas": 2}, "must be named"),
        ({"consumer": "c", "replica": 1}, "replica 1 is not below replicas=1"),
        ({"consumer": "c", "replicas": 0}, "replicas"),
        ({"consumer": "c", "replicas": 300, "world_size": 300}, "over the limit"),
    ],
)
def test_options_that_make_no_sense_are_refused(options, message):
    with pytest.raises(InvalidArgument, match=message):
        bf.FIFOQueue(NUMBER).batches(2, **options)
