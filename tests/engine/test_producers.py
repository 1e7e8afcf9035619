import pytest

import batchfeed as bf
from batchfeed.core import producers
from batchfeed.errors import OffsetGap, OutOfRange, QueueClosed, ResourceExhausted
from batchfeed.protocol import ProducerOffset, Wait
from batchfeed.records.convert import from_any
from tests.support.staging import NUMBER, parked, xs

pytestmark = pytest.mark.every_store


async def send(queue, values, offset, producer="p"):
    backend = queue._context.backend
    answer = await backend.enqueue(
        from_any(backend.components, {"x": values}), ProducerOffset(producer, offset), Wait(30)
    )
    return answer.accepted, answer.skipped, answer.next_offset


async def test_what_the_queue_has_is_skipped_even_after_a_close(make):
    queue = await make()
    assert await send(queue, [0, 1], 0) == (2, 0, 2)
    assert await send(queue, [1, 2, 3], 1) == (2, 1, 4)
    await queue.close()
    assert await send(queue, [0, 1, 2], 0) == (0, 3, 4)
    with pytest.raises(QueueClosed):
        await send(queue, [3, 4], 3)
    assert xs(await queue.dequeue_up_to(9)) == [0, 1, 2, 3]


async def test_a_gap_is_refused(make):
    queue = await make()
    await send(queue, [0], 0)
    with pytest.raises(OffsetGap, match="sent offset 2, but its next is 1") as gap:
        await send(queue, [2], 2)
    assert (gap.value.details["next_offset"], await queue.size()) == (1, 1)


async def test_a_resend_behind_its_waiting_original_is_skipped_at_insertion(make):
    queue = await make(capacity=2)
    original, resend = await parked(queue, send(queue, [0, 1, 2], 0)), await parked(queue, send(queue, [0, 1, 2], 0))
    assert await send(queue, [0, 1], 0) == (0, 2, 2)
    assert xs(await queue.dequeue_many(2)) == [0, 1]
    assert (await original, await resend) == ((3, 0, 3), (0, 3, 3))
    assert await queue.size() == 1


async def test_the_queue_closes_when_enough_distinct_names_have_finished(make):
    queue = await make(producers=2)
    await send(queue, [0], 0, "a")
    for _ in range(2):
        await queue.writer("a").finish()
    assert not await queue.is_closed()
    assert await send(queue, [0], 0, "a") == (0, 1, 1)
    with pytest.raises(QueueClosed, match="'a' has finished"):
        await send(queue, [1], 1, "a")
    trainer = await parked(queue, queue.dequeue_many(2))
    assert "1 of 2 producers has finished" in (await queue.info()).waiters[0].reason
    await queue.writer("b").finish()
    with pytest.raises(OutOfRange) as end:
        await trainer
    assert end.value.remaining == 1


async def test_a_client_whose_automatic_id_was_forgotten_takes_another(monkeypatch, container):
    monkeypatch.setattr(producers, "MAX_AUTOMATIC", 2)
    handles = [bf.FIFOQueue(NUMBER, container=container, shared_name="q") for _ in range(4)]
    for x in range(12):
        await handles[x % 4].enqueue([x])
    assert xs(await handles[0].dequeue_many(12)) == list(range(12))


async def test_only_the_latest_automatic_producers_are_remembered(monkeypatch):
    monkeypatch.setattr(producers, "MAX_AUTOMATIC", 2)
    queue, names = bf.FIFOQueue(NUMBER), [f"auto.{number}" for number in range(4)]
    for name in names:
        await send(queue, [0], 0, name)
    assert [(await queue._context.backend.producer(name)).next_offset for name in names] == [0, 0, 1, 1]


async def test_named_producers_are_bounded_and_never_forgotten(monkeypatch):
    monkeypatch.setattr(producers, "MAX_NAMED", 1)
    queue = bf.FIFOQueue(NUMBER)
    await send(queue, [0], 0, "a")
    with pytest.raises(ResourceExhausted, match="1 named producers"):
        await send(queue, [0], 0, "b")
    assert await send(queue, [0, 1], 0, "a") == (1, 1, 2)


async def test_an_empty_enqueue_waits_for_its_producers_earlier_ones(make):
    queue = await make(capacity=1)
    earlier = await parked(queue, send(queue, [0, 1], 0))
    empty = await parked(queue, send(queue, [], 2))
    await queue.dequeue()
    assert (await earlier, await empty) == ((2, 0, 2), (0, 0, 2))
