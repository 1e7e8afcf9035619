"""Which subscription speaks for a queue."""

import asyncio

import batchfeed as bf
from tests.support.staging import NUMBER, parked


async def headline(queue):
    summary = await queue._context.backend.summary()
    return summary.subscription, summary.cause, summary.verdict


async def test_a_default_subscription_that_nobody_reads_does_not_speak_for_a_queue_that_keeps():
    queue = bf.FIFOQueue(NUMBER, keep=True)
    run = await queue.subscribe("run", epochs=2)
    await queue.enqueue_many({"x": range(4)})
    waiting = await parked(run, run.dequeue_many(5))
    assert (await headline(queue))[:2] == ("run", "producers")
    await queue.enqueue([4])
    await waiting
    await queue.close()
    between = "For subscription 'run': closed, with 0 records left, and more epochs to come."
    assert await headline(queue) == ("run", "none", between)
    await run.dequeue_many(5)
    assert (await headline(queue))[:2] == ("run", "finished")
    await queue.dequeue()
    assert await headline(queue) == ("", "none", "For the default subscription: closed, with 4 records left.")


async def test_waiting_producers_name_the_slowest_and_a_queue_has_finished_only_when_all_have():
    queue = bf.FIFOQueue(NUMBER, subscriptions=["fast", "slow"], capacity=2)
    fast, slow = queue.subscription("fast"), queue.subscription("slow")
    producer = await parked(queue, queue.enqueue_many({"x": range(3)}))
    await fast.dequeue_many(2)
    starved = await parked(fast, fast.dequeue())
    blocked = (
        "Producers wait because the queue is full: subscription 'slow' has 2 records to go, and nobody has read it yet."
    )
    assert await headline(queue) == ("slow", "no_trainer", blocked)
    await slow.dequeue_many(2)
    await producer, await starved, await queue.close()
    assert (await headline(fast))[1] == "finished"
    assert await headline(queue) == ("slow", "none", "For subscription 'slow': closed, with 1 record left.")
    await slow.dequeue()
    assert (await headline(queue))[1:] == ("finished", "Closed, and all 2 subscriptions have finished.")


async def test_a_job_that_has_committed_all_has_finished_though_it_can_go_back():
    queue = bf.FIFOQueue(NUMBER, keep=True, subscriptions=["run"])
    await queue.enqueue_many({"x": range(4)})
    await queue.close()
    async with queue.subscription("run").batches(2, consumer="job", ack="manual") as stream:
        assert len([batch async for batch in stream]) == 2
        assert "4 records left" in (await headline(queue))[2]
        await stream.commit()
    _, cause, sentence = await headline(queue)
    assert (cause, "4 committed ones are kept for going back" in sentence) == ("finished", True)
    summary = await queue._context.backend.summary()
    assert (summary.held, summary.kept, summary.counters.acknowledged) == (0, 4, 4)


async def test_a_queue_is_troubled_while_one_subscription_waits_for_a_slower_one():
    queue = bf.FIFOQueue(NUMBER, subscriptions=["fast", "slow"], capacity=2)
    fast, slow = queue.subscription("fast"), queue.subscription("slow")
    producer = await parked(queue, queue.enqueue_many({"x": range(4)}))
    await slow.dequeue(), await fast.dequeue_many(2), await fast.dequeue()
    starved = await parked(fast, fast.dequeue())
    while (await fast._context.backend.summary()).tone != "warn":  # Until the wait is a notable one.
        await asyncio.sleep(0.01)
    summary = await queue._context.backend.summary()
    assert (summary.subscription, summary.tone, "'slow' has 2 records" in summary.verdict) == ("fast", "warn", True)
    await slow.dequeue(), await producer, await starved
