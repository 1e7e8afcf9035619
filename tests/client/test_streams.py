import asyncio
import subprocess
import sys
import threading
import weakref
from contextlib import suppress
from itertools import islice
from unittest.mock import Mock

import anyio
import pytest

import batchfeed as bf
from batchfeed.errors import DeadlineExceeded, InvalidArgument, NotFound, ProducerFailed, Stalled
from tests.support.staging import eventually, no_garbage_collection, parked, until, until_info, xs


def filled(create, count, close=True, **spec):
    queue = create(**spec)
    queue.enqueue_many({"x": range(count)})
    if close:
        queue.close()
    return queue


@pytest.mark.parametrize(
    ("last", "ending", "left"),
    [(None, [[4]], 0), ("pad", [[4, 0]], 0), ("leave", [], 1)],
    ids=["partial", "pad", "leave"],
)
async def test_the_last_batch(make, last, ending, left):
    queue = await make()
    await queue.enqueue_many({"x": range(5)})
    await queue.close()
    batches = [batch async for batch in queue.batches(2, last=last)]
    assert [xs(batch) for batch in batches] == [[0, 1], [2, 3], *ending]
    assert [batch.step for batch in batches] == list(range(len(batches)))
    assert batches[-1].valid.tolist() == [True, False][: batches[-1].count] or last == "leave"
    info = await queue.info()
    assert (info.size, info.held, info.consumers) == (left, 0, [])


def test_breaking_out_returns_the_batch_in_hand_and_all_that_was_prefetched(create):
    queue = filled(create, 20)
    stream = queue.batches(2, prefetch=4)
    for batch in stream:
        if batch.step == 1:
            until(lambda: queue.info().held >= 6)
            break
    assert xs(queue.dequeue_up_to(99)) == list(range(2, 20))


async def test_breaking_out_of_an_async_loop_is_settled_before_the_next_call(make):
    queue = await make()
    await queue.enqueue_many({"x": range(20)})
    async for batch in queue.batches(2):
        if batch.step == 1:
            break
    assert xs(await queue.dequeue_many(18, timeout=0)) == list(range(2, 20))


def test_a_with_block_keeps_one_stream_over_several_loops(create):
    queue = filled(create, 8, close=False)
    with queue.batches(2) as stream:
        assert [[xs(batch) for batch in islice(stream, 2)] for _ in range(2)] == [[[0, 1], [2, 3]], [[4, 5], [6, 7]]]
        until(lambda: queue.info().waiters)
        stream.commit()
    info = queue.info()
    assert (info.size, info.held, info.waiters) == (0, 0, [])
    until(lambda: not any(thread.name == "batchfeed" for thread in threading.enumerate()))


def test_a_dropped_stream_leaves(create):
    queue = filled(create, 8)
    next(queue.batches(2))
    assert queue.size() == 8


@pytest.mark.parametrize(("prefetch", "held"), [(0, 2), (3, 8)])
def test_prefetched_batches_never_count_as_trained(create, prefetch, held):
    queue = filled(create, 99)
    with queue.batches(2, prefetch=prefetch) as stream:
        next(stream)
        info = queue.info()
        assert (info.held, info.counters.acknowledged) == (held, 0)
        next(stream)
        until(lambda: queue.info().counters.acknowledged == 2)


async def test_trainers_at_the_end_do_not_wait_on_each_other_for_good(make):
    queue = await make()
    await queue.enqueue_many({"x": range(3)})
    await queue.close()
    streams = [queue.batches(1, prefetch=0) for _ in range(2)] + [queue.batches(1)]
    assert [xs(await anext(stream)) for stream in streams] == [[0], [1], [2]]
    await until_info(queue, lambda info: info.waiters)
    assert await asyncio.gather(*(anext(stream, "end") for stream in streams)) == ["end"] * 3


async def test_a_trainer_at_the_end_gets_what_another_gives_back(make):
    queue = await make()
    await queue.enqueue([7])
    await queue.close()
    async with queue.batches(1) as quitter, queue.batches(1) as stayer:
        await anext(quitter)
        waiting = await parked(queue, anext(stayer))
        await quitter.close()
        assert xs(await waiting) == [7]


def test_a_killed_trainers_records_come_back(create, server, container):
    queue = filled(create, 6)
    code = f"""
import batchfeed as bf, time

pytestmark = pytest.mark.every_store
for batch in bf.Client({server.url!r}).queue("q", container={container!r}).batches(2, lease=0.5):
    print("training", flush=True)
    time.sleep(600)"""
    with subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE) as trainer:
        trainer.stdout.readline()
        trainer.kill()
    assert sorted(x for batch in queue.batches(2) for x in xs(batch)) == list(range(6))


async def test_a_heartbeat_outlasts_a_step_that_blocks_the_event_loop(create, http, server, container):
    witness = filled(create, 4)
    async with (
        bf.AsyncClient(server.url) as client,
        (await client.queue("q", container=container)).batches(2, lease=1) as stream,
    ):
        await anext(stream)
        # A consumer with a longer lease and no heartbeat shows when the stream's own would have run out.
        http("PUT", "q/consumers/clock", {"batch_size": 2, "lease": 1.5})
        assert "clock" in [consumer.id for consumer in witness.info().consumers]
        until(lambda: "clock" not in [consumer.id for consumer in witness.info().consumers])
        assert witness.info().counters.returned == 0
        assert xs(await anext(stream)) == [2, 3]


def test_a_trainer_that_lost_its_lease_goes_on(create, caplog):
    queue = filled(create, 4)
    with queue.batches(2, prefetch=0) as stream:
        next(stream)
        queue.delete_consumer(stream.state_dict()["consumer"])
        assert [xs(batch) for batch in stream] == [[0, 1], [2, 3]]
    assert "may come again" in caplog.text


@pytest.mark.parametrize("timeout", [0, 0.02])
async def test_a_timeout_says_why_and_the_stream_can_go_on(make, timeout):
    queue = await make()
    await queue.enqueue_many({"x": range(3)})
    async with queue.batches(2, timeout=timeout) as stream:
        await anext(stream)
        with pytest.raises(DeadlineExceeded, match="wanted 2; 1 ready"):
            await anext(stream)
        await queue.enqueue([3])
        assert xs(await anext(stream)) == [2, 3]


async def test_prefetching_into_a_tight_byte_limit_is_no_stall(make):
    queue = await make(max_bytes=24)

    async def produce():
        await queue.enqueue_many({"x": range(40)})
        await queue.close()

    producer = asyncio.create_task(produce())
    assert [x async for batch in queue.batches(2) for x in xs(batch)] == list(range(40))
    await producer


async def test_uncommitted_steps_warn_and_then_stall_until_a_commit(make, caplog):
    queue = await make(max_bytes=64)
    producer = await parked(queue, queue.enqueue_many({"x": range(10)}))
    async with queue.batches(2, consumer="run", ack="manual", prefetch=0) as stream:
        for step in range(4):
            await anext(stream)
            assert ("has not committed take 50%" in caplog.text) == (step >= 1)
        with pytest.raises(Stalled, match="commit more often"):
            await anext(stream)
        await stream.commit()
        assert xs(await anext(stream)) == [8, 9]
    await producer


def test_a_failure_comes_after_the_stored_records(create):
    queue = create()
    with queue.writer() as writer:
        writer.put([1])
        writer.fail("shard 3 is corrupt")
    stream = iter(queue.batches(2))
    assert xs(next(stream)) == [1]
    with pytest.raises(ProducerFailed, match="shard 3 is corrupt"):
        next(stream)
    assert (queue.info().held, queue.size()) == (0, 0)


def test_a_drained_queue_is_warned_of(create, caplog):
    queue = filled(create, 1)
    assert len(list(queue.batches(2))) == 1
    assert not caplog.text
    assert not list(queue.batches(2))
    assert "already closed and drained" in caplog.text


def test_a_remade_queue_is_not_taken_for_the_old_one(create):
    old = filled(create, 9)
    with old.batches(2, prefetch=0) as stream:
        next(stream)
        old.delete()
        new = filled(create, 9, close=False)
        for call in (lambda: next(stream), lambda: old.enqueue([1]), old.dequeue, old.close):
            with pytest.raises(NotFound, match="not the one that this caller attached to"):
                call()
    old.delete()
    assert new.size() == 9


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch_size": 0}, "at least 1"),
        ({"batch_size": 5}, "can never fill"),
        ({"ack": "manual"}, "named consumer"),
        ({"world_size": 2}, "must be named"),
        ({"consumer": "c", "rank": 1}, "rank 1"),
        ({"consumer": "c", "lease": 5}, "no lease"),
        ({"consumer": "a/b"}, "not allowed"),
        ({"timeout": -1}, "timeout"),
        ({"layout": "dense"}, "layout"),
    ],
)
def test_options_that_cannot_work_are_refused(create, options, message):
    with pytest.raises(InvalidArgument, match=message):
        next(create(capacity=4).batches(**{"batch_size": 2, **options}))


async def test_the_warning_allows_for_the_floor(make, caplog):
    queue = await make(max_bytes=80, min_after_dequeue=6)
    await queue.enqueue_many({"x": range(10)})
    async with queue.batches(2, consumer="run", ack="manual", prefetch=0) as stream:
        await anext(stream)
    assert "take 50%" in caplog.text


def test_a_batch_that_ctrl_c_cuts_off_is_not_counted(create, monkeypatch):
    with filled(create, 8).batches(2, prefetch=4) as stream:
        for step in range(4):  # They come in one answer, so it is cut off at its start, in its middle and at its end.
            with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
                patch.setattr("batchfeed.batching.collate.Batch", Mock(side_effect=KeyboardInterrupt))
                next(stream)
            assert (stream.state_dict()["step"], xs(next(stream))) == (step, [2 * step, 2 * step + 1])


async def test_a_stream_has_one_reader_at_a_time_and_a_close_is_final(make):
    queue = await make()
    stream = queue.batches(1)
    reader = await parked(queue, anext(stream))
    with pytest.raises(InvalidArgument, match="its own batches"):
        await anext(stream)
    await queue.enqueue_many({"x": range(3)})
    await reader
    await stream.close()
    assert ([batch async for batch in stream], await queue.size()) == ([], 3)


def test_a_wait_at_the_end_names_the_stream_that_holds_it_up(create):
    queue = filled(create, 1)
    with queue.batches(1) as forgotten:
        next(forgotten)
        with pytest.raises(DeadlineExceeded, match=f"from consumer '{forgotten.state_dict()['consumer']}'"):
            next(queue.batches(1, timeout=0))


def test_what_a_dropped_stream_had_fetched_is_freed_with_no_garbage_collection(create):
    with no_garbage_collection():
        with filled(create, 4).batches(1, prefetch=3) as stream:
            next(stream)
            fetched = weakref.ref(until(lambda: stream._session._cursor._ready)[0].records.ids)
        stream = None
        until(lambda: fetched() is None)


@pytest.mark.parametrize("end_was_seen", [False, True])
async def test_a_dropped_asyncio_stream_is_freed_with_no_garbage_collection(make, end_was_seen):
    queue = await make()
    await queue.enqueue_many({"x": range(4)})
    if end_was_seen:
        await queue.close()
    with no_garbage_collection():
        async with queue.batches(1, prefetch=8) as stream:
            await anext(stream)
            cursor = weakref.ref(stream._session._cursor)
            await eventually(lambda: cursor()._ready and (cursor().failure or not end_was_seen))
        stream = None
        await eventually(lambda: cursor() is None)


def test_a_failed_loops_last_batch_is_freed_with_no_garbage_collection(create):
    def train():
        for batch in filled(create, 1, close=False).batches(1, timeout=0):
            seen.append(weakref.ref(batch["x"]))

    seen = []
    with no_garbage_collection():
        with suppress(DeadlineExceeded):
            train()
        until(lambda: seen[0]() is None)


async def test_a_cancelled_anyio_scope_still_gives_back_a_streams_records_and_sends_a_writers(make):
    queue = await make()
    await queue.enqueue_many({"x": range(3)})
    with anyio.CancelScope() as scope:
        async with queue.batches(1) as stream, queue.writer(flush_after=3600) as writer:
            await anext(stream)
            await writer.put([3])
            scope.cancel()
            await anyio.sleep_forever()
    info = await queue.info()
    assert (info.size, info.held, info.consumers) == (4, 0, [])
