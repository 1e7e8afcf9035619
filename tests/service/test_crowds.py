"""What keeps a large enqueue, or many waiting trainers, from holding up the server."""

import asyncio
import threading

import numpy as np
import pytest

import batchfeed as bf
from batchfeed.client import patience
from batchfeed.errors import PartlyAccepted
from batchfeed.protocol import Origin, Wait
from batchfeed.records.convert import from_any
from batchfeed.service.registry import Service
from batchfeed.stores.memory import MemoryStores
from tests.support.proxy import Proxy
from tests.support.staging import NUMBER, until


async def test_a_large_enqueue_lets_other_queues_move_and_stays_in_one_run():
    service, count = Service(MemoryStores()), 50_000
    large, other = [await service.create_queue("c", name, bf.QueueSpec(components=NUMBER)) for name in "ab"]
    one = from_any(large.forms, {"x": [-1]})
    storing = asyncio.create_task(large.enqueue(from_any(large.forms, {"x": np.arange(count)}), None, Wait(0)))
    await asyncio.sleep(0)
    await other.enqueue(one, None, Wait(0))
    assert not storing.done()
    await large.enqueue(one, None, Wait(0))
    assert (await storing).accepted == count
    assert (await large._store.peek(count + 1)).columns[0].elements().tolist() == [*range(count), -1]


async def test_a_large_enqueue_that_is_sent_again_skips_what_went_in():
    queue = await Service(MemoryStores()).create_queue("c", "q", bf.QueueSpec(components=NUMBER, capacity=40_000))
    records = from_any(queue.forms, {"x": np.arange(50_000)})
    await queue.enqueue(records.slice(0, 20_000), Origin("p", 0), Wait(0))
    with pytest.raises(PartlyAccepted) as partly:
        await queue.enqueue(records, Origin("p", 0), Wait(0))
    assert partly.value.details == {"accepted": 20_000, "skipped": 20_000, "next_offset": 40_000}


def test_a_starved_trainer_polls_lazily_and_sends_no_heartbeat_while_it_is_parked(
    server, create, container, monkeypatch
):
    monkeypatch.setattr(patience, "POLL_SECONDS", 0.05)
    queue, requests = create(), []

    def note(direction, data):
        requests.extend([data.partition(b"\r\n")[0]] * (direction == "request"))
        return len(data)

    def count(text):
        return sum(text in line for line in requests)

    with (
        Proxy(server.port, note) as proxy,
        bf.Client(proxy.url) as client,
        client.queue("q", container=container).batches(1, lease=0.4) as stream,
    ):
        waiting = threading.Thread(target=next, args=[stream])
        waiting.start()
        until(lambda: count(b"timeout=0.2750") >= 3)
        assert count(b"/ack?") <= count(b"/fetch?")  # Otherwise, nearly three for each.
        queue.enqueue([1])
        waiting.join()
        before = count(b"/ack?")
        until(lambda: count(b"/ack?") >= before + 2)
