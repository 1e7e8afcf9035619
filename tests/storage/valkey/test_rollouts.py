"""Tickets and groups through a server that does not own their queue, and through a change of owner."""

import asyncio

import pytest

import batchfeed as bf
from batchfeed.errors import TicketExpired
from tests.support.rollouts import ROLLOUT, group, prompts
from tests.support.staging import parked


async def test_every_call_is_passed_on_and_the_gate_outlives_its_owner(store, serve):
    servers = [await serve(store.url) for _ in range(2)]
    owner, other = [await each.queue(components=ROLLOUT, pacing=bf.Pacing(2, 0)) for each in servers]
    discarded, first = await other.reserve(), await owner.reserve(worker="w")
    waiting = await parked(owner, other.reserve())
    await discarded.discard()
    second = await waiting
    with pytest.raises(TicketExpired):
        await other.enqueue_group(group(0), key=discarded.key)
    assert [each.worker for each in await other.tickets()] == ["w", None]
    # Both write their payloads to the store at once, and only one may go in.
    stored = await asyncio.gather(*(each.enqueue_group(group(0, 1), key=first.key) for each in (owner, other)))
    assert sorted(stored) == [False, True]
    await second.put(group(1, 2))
    async with other.batches(groups=2, consumer="job", prefetch=0) as stream:
        batch = await anext(stream)
        assert (prompts(batch), batch.keys, batch.update_lengths["tokens"]) == ([0, 1], [first.key, second.key], 3)
        await other.publish(1)
        open_ticket, _ = await other.reserve(), await other.reserve()
        await servers[0].service.aclose()
        await open_ticket.put(group(2))
        pacing = (await other.info()).pacing
    assert (pacing.published, pacing.open_tickets, pacing.ready, pacing.stored) == (1, 1, 1, 3)
