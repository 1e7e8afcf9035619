"""A writer's enqueues in flight, and a trainer's fetches on credit."""

import random
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import batchfeed as bf
from batchfeed.client import retry
from batchfeed.client.consuming.cursor import Cursor
from batchfeed.client.producing import send_queue
from batchfeed.core import producers
from batchfeed.errors import DataLoss, DeadlineExceeded, OffsetGap, TooLarge
from batchfeed.protocol import ConsumerRank, Steps
from batchfeed.records.records import Records
from tests.support.proxy import Proxy
from tests.support.staging import NUMBER, result, until, xs

each_client = pytest.mark.parametrize("kind", [bf.Client, bf.AsyncClient])


@pytest.fixture(autouse=True)
def small_buffers(monkeypatch):
    """A buffer is full at two records, and a writer always waits for the next to fill."""
    monkeypatch.setattr(send_queue, "FLUSH_RECORDS", 2)
    monkeypatch.setattr(send_queue, "_QUICKLY_SECONDS", 60)


def test_a_writer_has_a_few_enqueues_in_flight_and_they_hold_up_no_fetch_of_its_process(create):
    queue, count = create(capacity=1), 2 * send_queue.IN_FLIGHT + 2
    with queue.writer(flush_after=3600) as writer:
        for x in range(count):
            writer.put([x])
        until(lambda: len(queue.info().waiters) == send_queue.IN_FLIGHT)
        with pytest.raises(DeadlineExceeded, match=f"{count} records unconfirmed"):
            writer.put([-1], timeout=0.01)
        with ThreadPoolExecutor() as pool, queue.batches(1) as stream:
            flushed = pool.submit(writer.flush)
            assert [xs(next(stream))[0] for _ in range(count)] == list(range(count))
            flushed.result()


@each_client
@pytest.mark.parametrize("producer", [None, "p"])
async def test_timeouts_and_cuts_with_enqueues_in_flight_store_each_record_once_and_in_order(
    create, server, container, monkeypatch, kind, producer
):
    def keep(direction, data):
        sent.append(data)
        return chance.randrange(len(data)) if chance.random() < 0.05 and b"HTTP/1.1" not in data else len(data)

    def train():
        for _ in range(40):
            polls = len(sent)
            got.extend(xs(queue.dequeue_many(5)))
            until(lambda: len(sent) > polls + 6 or is_done or queue.size() < 5)  # noqa: B023

    monkeypatch.setattr(retry, "POLL_SECONDS", 0.005)
    queue, chance, sent, got, is_done = create(capacity=7, durable=False), random.Random(3), [], [], False
    with Proxy(server.port, keep) as proxy, ThreadPoolExecutor() as pool:
        trained, client = pool.submit(train), kind(proxy.url)
        writer = (await result(client.queue("q", container=container))).writer(producer)
        for x in range(200):
            await result(writer.put([x]))
        await result(writer.close())
        await result(client.close())
        is_done = True
        trained.result()
    assert (got, queue.size(), min(proxy.cuts.values()) > 0) == (list(range(200)), 0, True)
    assert b'"follows":true' in b"".join(sent)


def test_all_enqueues_in_flight_may_be_stored_with_no_answer_heard(create, server, container):
    def keep(direction, data):
        if b'"accepted"' not in data or proxy.cuts["reply"]:
            return len(data)
        until(lambda: queue.size() == 8)
        return 0

    queue = create()
    with (
        Proxy(server.port, keep) as proxy,
        bf.Client(proxy.url) as client,
        client.queue("q", container=container).writer("p", flush_after=3600) as writer,
    ):
        for x in range(9):
            writer.put([x])
    assert xs(queue.peek()) == list(range(9))


@pytest.mark.parametrize(("producer", "expected"), [(None, [0, 1, 2, 4, 5, 6, 7]), ("p", [0, 1, 2])])
def test_a_refused_record_takes_no_enqueue_in_flight_with_it(own_server, producer, expected):
    with bf.Client(own_server("--limit", "record_bytes=100").url) as client:
        queue = client.create_queue("q", components=[bf.Component("x", "uint8", [-1])])
        with pytest.raises(TooLarge, match="record 3"), queue.writer(producer, flush_after=3600) as writer:
            for x in range(8):
                writer.put([np.full(200 if x == 3 else 1, x, np.uint8)])
        assert [row[0] for row in xs(queue.peek())] == expected


def test_a_plain_caller_that_uses_the_name_is_noticed_with_enqueues_in_flight(create, http):
    writer = create().writer("p", flush_after=3600)
    http("POST", "q/enqueue?producer=p&offset=0", {"records": [[9], [9]]})
    for x in range(6):
        writer.put([x])
    with pytest.raises(OffsetGap, match="another writer"):
        writer.close()


async def test_confirmed_records_that_the_store_has_lost_are_reported_once(monkeypatch):
    def lose_three(table, position, count):
        monkeypatch.undo()
        table.advance(position.producer, -3)
        return table.already_stored(position, count)

    queue = bf.FIFOQueue(NUMBER)
    async with queue.writer() as writer:
        for x in range(5):
            await writer.put([x])
        await writer.flush()
        monkeypatch.setattr(producers.Producers, "already_stored", lose_three)
        await writer.put([5])
        with pytest.raises(DataLoss, match="lost the last 3 records") as loss:
            await writer.flush()
        assert (loss.value.details["lost"], writer.pending) == (3, 1)
    assert xs(await queue.peek()) == list(range(6))


def test_a_loss_that_nobody_was_told_of_fails_the_exit(create, server, container):
    program = f"""
import time, batchfeed as bf
writer = bf.Client({server.url!r}).queue("q", container={container!r}).writer(flush_after=0)
writer._session._queue.producer.offset = 3  # As if three had been confirmed.
writer.put([1])
while not writer._session._queue.failure:
    time.sleep(0.002)
"""
    queue, run = create(), subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=False)
    assert (run.returncode, "lost the last 3 records" in run.stderr, queue.size()) == (1, True, 1), run.stderr


def test_only_an_unknown_automatic_id_of_a_full_table_counts_as_forgotten(monkeypatch):
    def is_forgotten(name):
        with pytest.raises(OffsetGap) as gap:
            table.already_stored(bf.protocol.ProducerOffset(name, 9), 1)
        return gap.value.details["forgotten"]

    monkeypatch.setattr(producers, "MAX_AUTOMATIC", 2)
    table = producers.Producers()
    table.advance("auto.a", 1)
    assert not is_forgotten("auto.b")
    table.advance("auto.b", 1), table.advance("auto.c", 1)
    assert [*map(is_forgotten, ("auto.a", "auto.b", "named"))] == [True, False, False]


@each_client
@pytest.mark.parametrize("chance_of_cut", [0, 0.1])
async def test_steps_come_on_credit_in_order_and_never_beyond_the_prefetch(
    create, server, container, kind, chance_of_cut
):
    def keep(direction, data):
        sent.append(data)
        is_cut = chance.random() < chance_of_cut and b"HTTP/1.1" not in data
        return chance.randrange(len(data)) if is_cut else len(data)

    queue, chance, sent, got = create(durable=False), random.Random(0), [], []
    queue.enqueue_many({"x": range(300)})
    queue.close()
    with Proxy(server.port, keep) as proxy:
        client = kind(proxy.url)
        batches = (await result(client.queue("q", container=container))).batches(1, prefetch=12)

        def note(batch):
            got.extend(xs(batch))
            assert 300 - queue.size() - len(got) <= 12

        if kind is bf.Client:
            [*map(note, batches)]
        else:
            async for batch in batches:
                note(batch)
        await result(client.close())
    assert (got, queue.info().held) == (list(range(300)), 0)
    assert kind is bf.Client or re.search(rb'"fetch".*?"follows":true', b"".join(sent))


def test_credit_is_given_only_while_answers_are_full():
    def receive(fetch, steps):
        cursor.received(fetch, Steps(fetch.step, [0] * steps, Records([]), 0.0, 0))
        for _ in range(steps):
            cursor.hand_out(0)

    cursor = Cursor(ConsumerRank("c", 1), 0, auto_ack=True, prefetch=12)
    assert cursor.next_credit(0) is None
    receive(cursor.next_fetch(), 12)
    assert [credit and credit.max_steps for credit in map(cursor.next_credit, (0, 4, 10, 11))] == [4, 4, 2, None]
    receive(cursor.next_credit(0), 3)
    assert cursor.next_credit(0) is None
