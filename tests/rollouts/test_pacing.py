"""Tickets, versions and the bound on staleness, through the awaited client."""

import asyncio
from collections import Counter
from contextlib import suppress

import numpy as np
import pytest

import batchfeed as bf
from batchfeed.errors import DeadlineExceeded, InvalidArgument, NotFound, QueueClosed, Stalled, TicketExpired
from tests.support.inputs import drain
from tests.support.rollouts import ROLLOUT, group, prompts, roll_out
from tests.support.staging import parked, until_info

pytestmark = pytest.mark.every_store


async def pacing_of(queue):
    return (await queue.info()).pacing


async def test_a_worker_waits_for_the_version_that_it_names(make):
    queue = await make(ROLLOUT, pacing=bf.Pacing(groups_per_version=2, max_lag=0))
    await roll_out(queue, 0, 1)
    with pytest.raises(DeadlineExceeded, match="needs version 1; version 0 is published"):
        await queue.reserve(timeout=0)
    workers = [await parked(queue, queue.reserve(worker=f"w{number}")) for number in range(3)]
    waiters = (await queue.info()).waiters
    assert [(each.operation, each.id, each.reason.split(";")[0][-1]) for each in waiters] == [
        ("reserve", "w0", "1"), ("reserve", "w1", "1"), ("reserve", "w2", "2"),
    ]  # fmt: skip
    async with queue.batches(groups=2, timeout=0.05) as stream:
        assert prompts(await anext(stream)) == [0, 1]
        with pytest.raises(DeadlineExceeded, match=r"update 1 has 0 of its 2 groups, .* until version 1 is published"):
            await anext(stream)
        for version in (1, 0, 1):
            await queue.publish(version)
        first, second = await workers[0], await workers[1]
        assert (first.version, second.version, workers[2].done()) == (1, 1, False)
        await first.discard()
        assert (await workers[2]).version == 1
    last = await parked(queue, queue.reserve())
    await queue.delete()
    with pytest.raises(NotFound):
        await last


async def test_an_update_waits_for_a_straggler_and_names_it(make):
    queue = await make(ROLLOUT, pacing=bf.Pacing(1, max_lag=1))
    slow = await queue.reserve(worker="slow")
    await roll_out(queue, 0)
    async with queue.batches(groups=1, prefetch=0) as stream:
        await anext(stream)
        await queue.publish(1)
        await roll_out(queue, 2)
        update = await parked(queue, anext(stream))
        [waiter] = (await queue.info()).waiters
        assert waiter.reason.startswith("update 1 waits for a group")
        assert f"ticket '{slow.key}' (version 0, worker 'slow', open for " in waiter.reason
        await slow.put(group(1, 1))
        assert (prompts(await update), prompts(await anext(stream))) == ([1], [2])
        assert (await pacing_of(queue)).lags == [1, 2]


async def test_only_an_idle_trainer_gives_a_straggler_up_and_its_place_is_refunded(make):
    queue = await make(ROLLOUT, pacing=bf.Pacing(1, max_lag=1, too_stale="drop"))
    slow = await queue.reserve()
    await roll_out(queue, 0)
    async with queue.batches(groups=1) as stream:
        await anext(stream)
        await queue.publish(1)
        await roll_out(queue, 1)
        assert prompts(await anext(stream)) == [1]
        await slow.put(group(9))
        await until_info(queue, lambda info: info.pacing.dropped)
        await roll_out(queue, 2)
        assert prompts(await anext(stream)) == [2]
    info = await queue.info()
    assert (info.pacing.stored, info.pacing.dropped, info.counters.skipped) == (4, 1, 0)


@pytest.mark.parametrize("too_stale", ["wait", "drop"])
async def test_long_tailed_workers_and_a_deep_prefetch(make, too_stale):
    queue = await make(ROLLOUT, kind="random_shuffle", pacing=bf.Pacing(4, max_lag=2, too_stale=too_stale))
    random, stored, trained = np.random.default_rng(0), [], []

    async def work():
        with suppress(QueueClosed):
            while True:
                async with queue.reserve() as ticket:
                    # It is slow until the trainer has got this far, or else has to wait for it.
                    for _ in range(int(random.pareto(0.7) * 2) % 40):
                        if (await pacing_of(queue)).published > ticket.version + 2:
                            break
                    await ticket.put(group(len(stored), 1, 2))
                    stored.append(ticket.key)

    async with asyncio.TaskGroup() as workers:
        for _ in range(10):
            workers.create_task(work())
        async for batch in queue.batches(groups=4, prefetch=50):
            assert set(batch.update - batch.versions) <= {0, 1, 2}
            trained += batch.keys
            await queue.publish(batch.update + 1)
            if batch.update == 10:
                await queue.close()
    pacing = await pacing_of(queue)
    assert set(Counter(trained).values()) == {2}
    assert len(trained) // 2 + pacing.dropped == len(stored) == pacing.stored
    assert pacing.dropped == 0 or too_stale == "drop"


async def test_wrong_calls_get_a_clear_error_and_change_nothing(make):
    queue, plain = await make(ROLLOUT, pacing=bf.Pacing(2, 1)), await make(ROLLOUT)
    used, ticket = await queue.reserve(), await queue.reserve()
    await used.put(group(0))
    before = await pacing_of(queue)
    refusals = [
        (queue.enqueue_many(group(1)), "takes only groups, each with a ticket"),
        (queue.enqueue_group(group(1)), "needs the key of a ticket"),
        (queue.enqueue_group(group(1), key="typo"), "has no ticket 'typo'"),
        (queue.discard("typo"), "has no ticket 'typo'"),
        (ticket.put(group(1), version=1), "version 1 was never published"),
        (ticket.put([{"tokens": [0.5], "prompt": 1}]), "record 0"),
        (ticket.put(group(1), via=queue), "without pacing"),
        (ticket.put(group(1), via=plain, version=1), "version 1 was never published"),
        (ticket.put(group(1), via="raw"), "via takes a queue"),
        (used.put(group(1)), "has been used"),
        (used.discard(), "has been used"),
        (queue.enqueue_group(group(1), key=used.key), "has been used"),
        (queue.discard(used.key), "has been used"),
        (queue.publish(1), "the next update to be dealt is 0"),
        (queue.publish(-1), "version"),
        (queue.reserve(lease=0), "lease"),
        (queue.dequeue(), "holds groups"),
        (queue.subscribe("other"), "no subscriptions"),
        (drain(queue.batches(groups=4)), "must be the queue's groups_per_version, 2"),
        (plain.reserve(), "without pacing"),
        (plain.publish(0), "without pacing"),
    ]
    for call, cause in refusals:
        with pytest.raises(InvalidArgument, match=cause):
            await call
    assert not await queue.enqueue_group(group(0), key=used.key)  # A resend.
    assert await plain.size() == 0
    after = await pacing_of(queue)
    assert after.model_dump(exclude={"oldest_tickets"}) == before.model_dump(exclude={"oldest_tickets"})
    async with queue.batches(groups=2, consumer="job"):
        with pytest.raises(InvalidArgument, match="has the consumer 'job'"):
            await drain(queue.batches(groups=2))


async def test_a_heartbeat_keeps_a_ticket_until_its_deadline(make):
    queue = await make(ROLLOUT, pacing=bf.Pacing(3, 0))
    kept, hung = await queue.reserve(lease=2), await queue.reserve(deadline=2.2)
    await queue.reserve(lease=0.01)  # Nobody keeps this one, as if its worker had died.
    await until_info(queue, lambda info: info.pacing.expired == 2 or not info.pacing.open_tickets)
    await kept.put(group(0))
    with pytest.raises(TicketExpired, match="its deadline has passed"):
        await hung.put(group(1))
    await roll_out(queue, 1, 2)


async def test_a_block_that_puts_nothing_discards_its_ticket_and_a_close_waits_for_the_others(make):
    queue = await make(ROLLOUT, pacing=bf.Pacing(2, 0))
    with suppress(ZeroDivisionError):
        async with queue.reserve():
            raise ZeroDivisionError
    late, discarded = await queue.reserve(timeout=0), await queue.reserve(timeout=0)
    worker = await parked(queue, queue.reserve())
    await queue.close()
    with pytest.raises(QueueClosed):
        await worker
    trainer = await parked(queue, drain(queue.batches(groups=2)))
    await late.put(group(0, 1))
    await queue.close(cancel_pending_enqueues=True)
    assert list(map(prompts, await trainer)) == [[0]]
    with pytest.raises(TicketExpired, match="was discarded"):
        await discarded.put(group(1))


async def test_a_second_stage_settles_each_ticket_once(make):
    queue, raw = await make(ROLLOUT, pacing=bf.Pacing(3, 0)), await make(ROLLOUT)
    for prompt in range(3):
        async with queue.reserve(lease=20, deadline=20) as ticket:
            await ticket.put(group(prompt), via=raw)
    await raw.close()
    tickets = await queue.tickets()
    assert [(each.via, each.lease, each.deadline) for each in tickets] == [(raw.name, None, None)] * 3
    keys = [batch.keys[0] for batch in await drain(raw.batches(groups=1))]
    assert keys == [each.key for each in tickets]
    assert await queue.enqueue_group(group(10), key=keys[0])
    assert await queue.discard(keys[1])
    with pytest.raises(DeadlineExceeded, match=f"{keys[2]}.*passed on to queue '{raw.name}'"):
        await drain(queue.batches(groups=3, timeout=0))
    await queue.discard(keys[2])
    for key in keys:  # The stage was killed, and this time its scores differ.
        assert not await queue.enqueue_group(group(11), key=key)
        assert not await queue.discard(key)
    pacing = await pacing_of(queue)
    assert (pacing.stored, pacing.discarded, pacing.open_tickets) == (1, 2, 0)


@pytest.mark.parametrize(("world_size", "committed"), [(1, 1), (2, 1), (1, 3)], ids=["same", "resized", "going back"])
async def test_loading_a_state_rewinds_the_version_and_keeps_every_rollout(make, world_size, committed):
    queue, states = await make(ROLLOUT, pacing=bf.Pacing(2, 1)), []
    options = {"groups": 2, "consumer": "job", "ack": "manual", "keep_checkpoints": 3}
    await roll_out(queue, 0, 1)
    async with queue.batches(**options) as stream:
        for update in range(3):
            await roll_out(queue, 2 * update + 2, 2 * update + 3)
            await anext(stream)
            await queue.publish(update + 1)
            states.append(stream.state_dict())
            if update < committed:
                await stream.commit()
    ranks = [queue.batches(**options, rank=rank, world_size=world_size) for rank in range(world_size)]
    for stream in reversed(ranks):
        await stream.load_state_dict(states[0])
    assert (await pacing_of(queue)).published == 1
    with pytest.raises(DeadlineExceeded, match="needs version 3"):
        await queue.reserve(timeout=0)
    for update in (1, 2, 3):
        batches = [await anext(stream) for stream in ranks]
        assert sorted(prompt for batch in batches for prompt in prompts(batch)) == [2 * update, 2 * update + 1]
        assert {(batch.update, *set(batch.versions)) for batch in batches} == {(update, update - 1)}
    for stream in ranks:
        await stream.close()


async def test_a_state_that_was_saved_before_its_version_was_published_publishes_it(make):
    queue = await make(ROLLOUT, pacing=bf.Pacing(1, 0))
    await roll_out(queue, 0)
    async with queue.batches(groups=1, consumer="job", ack="manual") as stream:
        await anext(stream)
        await stream.load_state_dict(stream.state_dict())
        async with queue.reserve(timeout=0) as ticket:
            with pytest.raises(InvalidArgument, match="for version 1 or later"):
                await ticket.put(group(1), version=0)


@pytest.mark.parametrize("consumer", [None, "job"])
async def test_a_new_trainer_goes_on_after_the_last_update_that_was_published(make, consumer):
    queue = await make(ROLLOUT, pacing=bf.Pacing(1, 2))
    await roll_out(queue, 0, 1, 2)
    await queue.close()
    async with queue.batches(groups=1, consumer=consumer) as stream:
        await queue.publish((await anext(stream)).update + 1)
    async with queue.batches(groups=1, consumer=consumer) as stream:
        assert (await anext(stream)).update == (await pacing_of(queue)).published == 1
    rest = await drain(queue.batches(groups=1, consumer=consumer))
    assert [(batch.update, prompts(batch)) for batch in rest] == [(1, [1]), (2, [2])]


async def test_an_update_that_is_only_prefetched_cannot_be_published(make):
    queue = await make(ROLLOUT, pacing=bf.Pacing(2, 2))
    await roll_out(queue, *range(6))
    async with queue.batches(1, groups=2, prefetch=6) as stream:
        for handed in (0, 1, 1, 2):
            await anext(stream)
            await until_info(queue, lambda info: info.pacing.next_update == 3)
            with pytest.raises(InvalidArgument, match=f"has not had all of update {handed} yet"):
                await queue.publish(handed + 1)
            await queue.publish(handed)
            assert (await pacing_of(queue)).published == handed


async def test_a_ticket_carries_its_groups_version_through_a_second_stage(make):
    queue, raw = await make(ROLLOUT, pacing=bf.Pacing(1, 1, "drop")), await make(ROLLOUT)
    ticket = await queue.reserve()
    async with queue.batches(groups=1, timeout=5) as stream:
        for prompt in range(3):  # From the third on, the old ticket has no place.
            await roll_out(queue, prompt)
            await queue.publish((await anext(stream)).update + 1)
        assert [(each.version, each.has_place) for each in await queue.tickets()] == [(0, False)]
        await ticket.put(group(9), version=3, via=raw)
        assert [(each.version, each.has_place) for each in await queue.tickets()] == [(3, True)]
        await queue.enqueue_group(group(9, 1), key=ticket.key)
        assert (await anext(stream)).versions.tolist() == [3]


async def test_a_closed_second_stage_is_not_taken_for_the_end_of_the_run(make):
    queue, raw = await make(ROLLOUT, pacing=bf.Pacing(1, 0)), await make(ROLLOUT)
    ticket = await queue.reserve()
    await raw.close()
    with pytest.raises(InvalidArgument, match=f"via queue '{raw.name}' is closed, while queue '{queue.name}' is open"):
        await ticket.put(group(0), via=raw)
    await queue.close()
    with pytest.raises(QueueClosed, match=f"via queue '{raw.name}' did not take"):
        await ticket.put(group(0), via=raw)


async def test_a_stall_speaks_of_groups(make):
    queue = await make(ROLLOUT, pacing=bf.Pacing(2, 1), max_bytes=80)
    await queue.enqueue_group(group(0), key=(await queue.reserve()).key)
    ticket = await queue.reserve()
    waiting = await parked(queue, ticket.put(group(1)))
    with pytest.raises(Stalled, match=r"cannot get its groups=2 whole groups; .* lower groups_per_version or max_lag"):
        await drain(queue.batches(groups=2))
    waiting.cancel()
