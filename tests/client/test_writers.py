import asyncio
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import pytest

import batchfeed as bf
from batchfeed.client.producing import send_queue, sender
from batchfeed.errors import DeadlineExceeded, InvalidArgument, OffsetGap, PartlyAccepted, QueueClosed
from tests.support.staging import NUMBER, TOKENS, no_garbage_collection, parked, until, until_info, xs

pytestmark = pytest.mark.every_store


async def test_a_writer_flushes_by_age_and_by_size(make, monkeypatch):
    monkeypatch.setattr(send_queue, "FLUSH_RECORDS", 3)
    queue = await make()
    async with queue.writer() as writer:
        await writer.put([0])
        await until_info(queue, lambda info: info.size == 1)
    async with queue.writer(flush_after=3600) as writer:
        for x in range(1, 5):
            await writer.put([x])
        await until_info(queue, lambda info: info.size == 4)
        assert writer.offset == 4
    assert xs(await queue.dequeue_many(5, timeout=0)) == list(range(5))


def test_put_checks_and_copies_at_once(create):
    queue, scratch = create([bf.Component("x", "int64", [1])]), np.zeros(1, np.int64)
    with queue.writer(flush_after=3600) as writer:
        for scratch[0] in range(2):
            writer.put([scratch])
        with pytest.raises(InvalidArgument, match="record 2, component 'x'"):
            writer.put([[0.5]])
    assert xs(queue.dequeue_many(2)) == [[0], [1]]
    with pytest.raises(InvalidArgument, match="closed"):
        writer.put([scratch])


def test_a_full_queue_holds_the_writer_back_and_a_timeout_loses_nothing(create, monkeypatch):
    monkeypatch.setattr(send_queue, "FLUSH_RECORDS", 2)
    monkeypatch.setattr(send_queue, "IN_FLIGHT", 1)
    queue = create(capacity=1)
    writer = queue.writer("p", flush_after=3600)
    for x in range(4):
        writer.put([x])
    for call in (lambda: writer.put([99], timeout=0.01), lambda: writer.close(timeout=0.01)):
        with pytest.raises(DeadlineExceeded, match="records unconfirmed"):
            call()
    with ThreadPoolExecutor() as pool:
        flushed = pool.submit(writer.close)
        assert [queue.dequeue()["x"] for _ in range(4)] == [0, 1, 2, 3]
        flushed.result()
    assert (writer.offset, writer.pending, queue.size()) == (4, 0, 0)


def test_a_failure_in_the_background_is_raised_and_keeps_the_records(create):
    queue = create()
    queue.close()
    with pytest.raises(QueueClosed) as refused, queue.writer() as writer:
        writer.put([1])
    assert writer.pending == 1
    assert "still has 1 records" in refused.value.__notes__[0]


def test_a_named_producer_resumes_and_its_exception_shows_in_the_trainers_wait(create):
    queue = create(producers=1)
    with pytest.raises(OSError, match="shard"), queue.writer("p3") as writer:
        writer.put([0])
        raise OSError("shard\x1b is gone")
    with pytest.raises(DeadlineExceeded, match=r"producer p3 reported 'OSError: shard\\x1b is gone'"):
        queue.dequeue_many(2, timeout=0)
    with queue.writer("p3") as writer:
        for x in range(writer.offset, 3):
            writer.put([x])
    assert [xs(batch) for batch in queue.batches(9)] == [[0, 1, 2]]


def test_leaving_the_block_finishes_only_where_producers_are_counted(create):
    queue = create()
    for x in range(2):
        with queue.writer("p") as writer:
            writer.put([x])
    assert [(each.next_offset, each.finished) for each in queue.info().producers] == [(2, False)]


def test_a_new_writer_of_a_name_shuts_out_the_old_one_and_skips_nothing(create):
    queue = create(capacity=1)
    old = queue.writer("p")
    old.put([0]), old.put([99])
    until(lambda: queue.size() and queue.info().waiters)
    with queue.writer("p") as new:
        assert (new.offset, queue.dequeue()["x"]) == (1, 0)
        new.put([1])
    for _ in range(2):
        with pytest.raises(OffsetGap, match="taken over by another writer"):
            old.close()
    assert (queue.dequeue()["x"], queue.size()) == (1, 0)


def test_a_plain_caller_that_uses_a_writers_name_is_noticed(create, http):
    writer = create().writer("p")
    http("POST", "q/enqueue?producer=p&offset=0", {"records": [[1]]})
    writer.put([2])
    with pytest.raises(OffsetGap, match="another writer"):
        writer.close()


def test_threads_share_a_queue_and_a_writer(create):
    queue = create(capacity=500)
    with ThreadPoolExecutor(9) as pool:
        trained = pool.submit(lambda: [x for batch in queue.batches(50) for x in xs(batch)])
        with queue.writer("p") as writer:
            list(pool.map(lambda x: writer.put([x]) if x % 20 else queue.enqueue([x]), range(6000)))
        queue.close()
        assert sorted(trained.result()) == list(range(6000))


async def test_an_abandoned_enqueue_never_makes_the_next_skip(make):
    queue = await make(capacity=2)
    abandoned = await parked(queue, queue.enqueue_many({"x": [0, 1, 2]}))
    abandoned.cancel()
    await until_info(queue, lambda info: not info.waiters)
    await queue.dequeue_many(2)
    await queue.enqueue_many({"x": [8, 9]})
    assert xs(await queue.dequeue_many(2, timeout=0)) == [8, 9]


async def test_a_large_enqueue_is_split_and_still_counts_as_one(make, monkeypatch):
    monkeypatch.setattr(sender, "REQUEST_BYTES", 16)
    queue = await make(capacity=4)
    with pytest.raises(PartlyAccepted, match="4 of 7 records") as partly:
        await queue.enqueue_many({"x": range(7)}, timeout=0)
    assert (partly.value.accepted, xs(await queue.dequeue_many(4))) == (4, [0, 1, 2, 3])


@pytest.mark.parametrize(
    "code",
    [
        "writer = bf.Client(URL).queue('q', container=CONTAINER).writer(flush_after=3600); writer.put([5])",
        "async def main():\n"
        "    global writer\n"
        "    writer = (await bf.AsyncClient(URL).queue('q', container=CONTAINER)).writer(flush_after=3600)\n"
        "    await writer.put([5])\n"
        "asyncio.run(main())",
    ],
    ids=["blocking", "async"],
)
def test_a_writer_left_open_is_flushed_at_exit(create, server, container, code):
    queue = create()
    program = f"import asyncio, batchfeed as bf\nURL, CONTAINER = {server.url!r}, {container!r}\n{code}"
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, check=True).stderr == b""
    assert queue.size() == 1


def test_a_writer_that_was_taken_over_cannot_end_the_queue(create):
    queue = create(producers=1)
    old, _ = queue.writer("p"), queue.writer("p")
    for call in (old.finish, lambda: old.fail("no")):
        with pytest.raises(OffsetGap, match="taken over"):
            call()
    assert not queue.is_closed()


async def test_a_cancelled_put_has_not_taken_its_record():
    async with bf.FIFOQueue(NUMBER).writer(flush_after=0) as writer:

        async def put_two():
            await writer.put([0])
            asyncio.current_task().cancel()
            await writer.put([1])

        await asyncio.wait([task := asyncio.create_task(put_two())])
        assert (task.cancelled(), writer.offset) == (True, 1)


def test_a_writer_that_is_collected_on_its_own_sender_still_sends(create, monkeypatch):
    queue, send = create(), sender.Sender.send

    async def drop_and_send(self, deadline):
        writers.clear()
        await send(self, deadline)

    monkeypatch.setattr(sender.Sender, "send", drop_and_send)
    writers = [queue.writer(flush_after=3600)]
    writers[0].put([1])
    state = writers[0]._session
    with state._queue.lock:
        state._queue.make_due()
        state._wake()
    until(lambda: queue.size() == 1)


def test_a_close_that_timed_out_says_why_and_the_block_still_sends_the_rest(create):
    queue = create(capacity=1)
    with ThreadPoolExecutor() as pool:
        with queue.writer() as writer:
            writer.put([0]), writer.put([1])
            until(lambda: queue.info().waiters)
            with pytest.raises(DeadlineExceeded, match="capacity of 1"):
                writer.close(timeout=0)
            trained = pool.submit(lambda: [queue.dequeue()["x"] for _ in range(2)])
        assert trained.result() == [0, 1]


async def test_an_enqueue_in_several_parts_outlasts_a_close(make, monkeypatch):
    monkeypatch.setattr(sender, "REQUEST_BYTES", 16)
    queue = await make(capacity=1)
    producer = await parked(queue, queue.enqueue_many({"x": range(7)}))
    await queue.close()
    assert [x async for batch in queue.batches(1) for x in xs(batch)] == list(range(7))
    assert await producer == 7


def test_a_writers_failure_keeps_nothing_of_its_caller_in_memory(create):
    def produce():
        data = np.arange(3)
        seen.append(weakref.ref(data))
        writer.put({"x": data[0]})
        writer.flush()

    seen, queue = [], create()
    writer = queue.writer()
    queue.close()
    with no_garbage_collection():
        with suppress(QueueClosed):
            produce()
        assert writer.pending == 1
        assert seen[0]() is None
    writer.fail("given up")


async def test_put_many_copies_keeps_the_order_and_takes_all_or_nothing(make):
    queue = await make(TOKENS, max_bytes=1000)
    tokens, labels = np.array([[1, 2], [3, 4]], np.int32), np.array([1, 2])
    async with queue.writer("p") as writer:
        await writer.put([[0], 0])
        assert await writer.put_many({"tokens": tokens, "label": labels}) == 2
        tokens[:], labels[:] = 9, 9
        with pytest.raises(bf.errors.InvalidArgument, match="record 1"):
            await writer.put_many([[[5], 3], [[5.5], 4]])
        with pytest.raises(bf.errors.TooLarge, match="max_bytes"):
            await writer.put_many([[[5], 3], [[5] * 300, 4]])
        assert await writer.put_many([]) == 0
        await writer.put([[5], 3])
        assert writer.offset == 4
    batch = await queue.dequeue_many(4)
    assert (batch["tokens"].tolist(), batch["label"].tolist()) == ([[0, 0], [1, 2], [3, 4], [5, 0]], [0, 1, 2, 3])
