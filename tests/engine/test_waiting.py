import asyncio
import logging
import weakref

import anyio
import pytest

import batchfeed as bf
from batchfeed.client import retry
from batchfeed.engine import waiting
from batchfeed.errors import DeadlineExceeded, NotFound, OutOfRange, PartlyAccepted, Stalled, TooLarge
from batchfeed.protocol import Wait
from tests.support.staging import NUMBER, eventually, no_garbage_collection, parked, until_info, xs

pytestmark = pytest.mark.every_store


async def test_a_timeout_takes_nothing_and_says_what_was_missing(make):
    queue = await make(kind="random_shuffle", min_after_dequeue=10)
    async with queue.writer("p3") as writer:
        for x in range(12):
            await writer.put([x])
    with pytest.raises(
        DeadlineExceeded, match=r"wanted 5 above a floor of 10; 12 ready; last enqueue \d+ s ago from p3"
    ):
        await queue.dequeue_many(5, timeout=0.01)
    assert await queue.size() == 12


async def test_a_timed_out_enqueue_says_how_many_went_in(make):
    queue = await make(capacity=3)
    with pytest.raises(PartlyAccepted, match="3 of 5 records went in.*capacity of 3") as partly:
        await queue.enqueue_many({"x": range(5)}, timeout=0)
    with pytest.raises(DeadlineExceeded) as nothing:
        await queue.enqueue([9], timeout=0)
    assert (partly.value.accepted, nothing.value.accepted) == (3, 0)
    assert xs(await queue.dequeue_many(3)) == [0, 1, 2]
    await queue.enqueue([7])
    assert xs(await queue.dequeue_many(1)) == [7]


async def test_a_call_with_no_wait_does_not_overtake(make):
    queue = await make()
    await queue.enqueue([1])
    first = await parked(queue, queue.dequeue_many(2))
    with pytest.raises(DeadlineExceeded, match="1 earlier call"):
        await queue.dequeue(timeout=0)
    await queue.enqueue([2])
    assert xs(await first) == [1, 2]


async def test_cancelling_the_head_lets_the_next_in(make):
    queue = await make()
    await queue.enqueue([1])
    big, small = await parked(queue, queue.dequeue_many(5)), await parked(queue, queue.dequeue_many(1))
    big.cancel()
    assert xs(await small) == [1]


@pytest.mark.parametrize("cancel_first", [True, False])
async def test_a_cancel_that_races_the_wakeup_leaves_the_record_queued(cancel_first):
    queue = bf.FIFOQueue(NUMBER)
    consumer = asyncio.create_task(queue.dequeue())
    await anyio.wait_all_tasks_blocked()
    if cancel_first:
        consumer.cancel()
    await queue.enqueue([7])
    consumer.cancel()
    await asyncio.wait([consumer])
    assert consumer.cancelled()
    assert await queue.size() == 1


async def test_an_anyio_scope_cancels_a_wait_cleanly():
    queue = bf.FIFOQueue(NUMBER)
    async with anyio.create_task_group() as group:
        group.start_soon(queue.dequeue)
        await anyio.wait_all_tasks_blocked()
        group.cancel_scope.cancel()
    await queue.enqueue([7])
    assert (await queue.dequeue(timeout=0))["x"] == 7


async def test_a_parked_waiter_does_not_poll(monkeypatch):
    queue = bf.FIFOQueue(NUMBER)
    consumer = await parked(queue, queue._context.backend.dequeue_one(Wait()))
    assert all(timer.cancelled() for timer in asyncio.get_running_loop()._scheduled)
    assert not asyncio.get_running_loop()._ready
    await queue.enqueue([7])
    assert (await consumer)["x"] == 7


async def test_busy_producers_do_not_starve_consumers_or_observers():
    queue = bf.FIFOQueue(NUMBER, capacity=2)

    async def repeat(call):
        while True:
            await call()

    calls = [lambda: queue.enqueue([1]), queue.dequeue] * 3
    busy = [asyncio.create_task(repeat(call)) for call in calls]
    await until_info(queue, lambda info: info.counters.acknowledged > 100)
    for task in busy:
        task.cancel()
    await asyncio.wait(busy)
    info = await queue.info()
    assert info.counters.enqueued == info.counters.acknowledged + info.size


async def test_deleting_wakes_both_lines(make):
    full, empty = await make(capacity=1), await make()
    waiters = [await parked(full, full.enqueue_many({"x": [1, 2]})), await parked(empty, empty.dequeue())]
    for queue, waiter in zip((full, empty), waiters, strict=True):
        await queue.delete()
        with pytest.raises(NotFound, match="deleted"):
            await waiter
        with pytest.raises(NotFound):
            await queue.size()


async def test_a_long_wait_logs_why_and_outlasts_a_close(make, monkeypatch, caplog):
    monkeypatch.setattr(retry, "POLL_SECONDS", 0.005)
    caplog.set_level(logging.WARNING)
    queue = await make(capacity=1, min_after_dequeue=0)
    producer = await parked(queue, queue.enqueue_many({"x": [1, 2, 3]}))
    await queue.close()
    logged = len(caplog.records)
    await until_info(queue, lambda info: len(caplog.records) > logged + 1)
    assert "wanted room for 2 records" in caplog.records[-1].message
    assert [(await queue.dequeue())["x"] for _ in range(3)] == [1, 2, 3]
    assert await producer == 3


async def test_a_returning_waiter_gets_its_place_back(make):
    queue = await make()
    backend = queue._context.backend
    with pytest.raises(DeadlineExceeded):
        await backend.dequeue_one(Wait(0, "early", keep_place=True))
    later = await parked(queue, queue.dequeue())
    early = await parked(queue, backend.dequeue_one(Wait(30, "early")))
    await queue.enqueue_many({"x": [1, 2]})
    assert [(await early)["x"], (await later)["x"]] == [1, 2]


async def test_a_kept_place_holds_back_the_end_only_for_a_while(monkeypatch):
    monkeypatch.setattr(waiting, "KEEP_PLACE_SECONDS", 0.01)
    queue = bf.FIFOQueue(NUMBER, capacity=1)
    await queue.enqueue([1])
    backend = queue._context.backend
    with pytest.raises(DeadlineExceeded):
        await backend.enqueue(await backend.sample(1), None, Wait(0, "gone", keep_place=True))
    await queue.close()
    await queue.dequeue()
    with pytest.raises(OutOfRange):
        await queue.dequeue()


async def test_max_bytes_applies_backpressure(make):
    queue = await make(max_bytes=24)
    producer = await parked(queue, queue.enqueue_many({"x": range(5)}))
    info = await queue.info()
    assert (info.size, info.bytes) == (3, 24)
    assert "max_bytes=24" in info.waiters[0].reason
    assert xs(await queue.dequeue_many(3)) == [0, 1, 2]
    assert await producer == 5


async def test_a_record_that_can_never_fit_is_refused(make):
    queue = await make([bf.Component("x", "int64", [-1])], max_bytes=16)
    with pytest.raises(TooLarge, match="record 1 has 24 bytes.*max_bytes=16"):
        await queue.enqueue_many({"x": [[1], [1, 2, 3]]})
    assert await queue.size() == 0


@pytest.mark.parametrize("trainer_first", [True, False])
async def test_a_byte_limit_below_the_floor_is_stalled(make, trainer_first):
    queue = await make(kind="random_shuffle", min_after_dequeue=5, max_bytes=28)
    trainer = await parked(queue, queue.dequeue()) if trainer_first else None
    producer = asyncio.create_task(queue.enqueue_many({"x": range(9)}))
    await until_info(queue, lambda info: info.size == 3)
    with pytest.raises(Stalled, match="max_bytes=28 is reached with 3 records ready.*min_after_dequeue"):
        await (trainer or queue.dequeue())
    producer.cancel()
    assert await queue.size() == 3


async def test_a_large_record_whose_sender_gave_up_is_no_stall(make):
    queue = await make([bf.Component("x", "uint8", [-1])], max_bytes=10)
    await queue.enqueue([[0] * 3])
    with pytest.raises(DeadlineExceeded):
        await queue.enqueue([[0] * 9], timeout=0)
    trainer = await parked(queue, queue.dequeue_many(2))
    await queue.enqueue([[0]])
    assert (await trainer).count == 2


async def test_a_call_that_has_waited_is_freed_with_no_garbage_collection():
    async def never():
        watched.set()
        await asyncio.Event().wait()

    queue, watched = bf.FIFOQueue(NUMBER), asyncio.Event()
    with no_garbage_collection():
        call = asyncio.create_task(queue._context.backend.dequeue_one(Wait(30, abandoned=never)))
        request, never = weakref.ref(never), None
        await watched.wait()
        await queue.enqueue([1])
        assert (await call)["x"] == 1
        await eventually(lambda: request() is None)
