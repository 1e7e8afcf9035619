"""Bodies and records that are too large for the server, or for a proxy before it."""

import numpy as np
import pytest

import batchfeed as bf
from batchfeed.errors import TooLarge
from tests.support.gateway import Fault, Gateway
from tests.support.server import ServerProcess

BLOB = [bf.Component("x", "uint8", [-1])]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    server = ServerProcess(tmp_path_factory.mktemp("small"), "--limit", "body_bytes=10kB,record_bytes=5kB")
    yield server
    server.stop()


def record(number, size=100):
    return [np.full(size, number % 256, np.uint8)]


def stored(queue):
    return [int(row[0]) for row in queue.peek(10_000).rows("x")]


def test_an_enqueue_is_split_to_fit(create):
    queue = create(BLOB)
    assert queue.enqueue_many([record(number, 1 + number % 7 * 700) for number in range(200)]) == 200
    assert stored(queue) == list(range(200))
    # These have no data, but their lengths take room.
    assert queue.enqueue_many([record(0, 0)] * 5000) == 5000
    assert queue.size() == 5200


@pytest.mark.parametrize("size", [6000, 2**23], ids=["record", "body"])
def test_an_enqueue_says_which_record_can_never_fit_and_how_many_went_in(create, size):
    queue = create(BLOB)
    with pytest.raises(TooLarge, match="--limit") as refusal:
        queue.enqueue_many([*map(record, range(150)), record(0, size), record(1)])
    assert refusal.value.details["record"] == 150
    assert stored(queue) == list(range(refusal.value.accepted))


@pytest.mark.parametrize("producer", [None, "p"])
def test_a_writer_reports_each_record_that_can_never_fit_and_goes_on(create, producer):
    queue, sizes = create(BLOB), {0: 6000, 3: 20_000, 4: 6000, 9: 6000}
    with queue.writer(producer=producer, flush_after=60) as writer:
        for number in range(10):
            writer.put(record(number, sizes.get(number, 100)))
        for number in (0, 2, 2, 6):
            with pytest.raises(TooLarge) as refusal:
                writer.flush()
            assert refusal.value.details["record"] == number == queue.size()
        writer.put(record(10))
        assert writer.offset == 7
    assert stored(queue) == [1, 2, 5, 6, 7, 8, 10]


@pytest.mark.parametrize(("producer", "expected"), [(None, [0, 2, 4]), ("p", [0])])
def test_a_named_writer_that_a_refusal_ends_resumes_at_that_record(create, caplog, producer, expected):
    queue = create(BLOB)
    with pytest.raises(TooLarge, match="record 1 has 6000"), queue.writer(producer=producer, flush_after=60) as writer:
        for number in range(5):
            writer.put(record(number, 6000 if number % 2 else 100))
    assert stored(queue) == expected
    assert ("3 records that follow a refused one were not sent" if producer else "refused a record") in caplog.text
    if producer:
        with queue.writer(producer=producer) as writer:
            assert writer.offset == 1


async def test_an_awaited_writer_does_the_same(server, container):
    async with bf.AsyncClient(server.url) as client:
        queue = await client.create_queue(container=container, components=BLOB)
        async with queue.writer(flush_after=60) as writer:
            for number in range(300):
                await writer.put(record(number, 2**20 if number == 200 else 100))
            with pytest.raises(TooLarge):
                await writer.flush()
        assert await queue.size() == 299


@pytest.fixture
def strict_proxy(server):
    """Like many proxies, it refuses a large body in HTML, and hangs up without reading it."""
    refusal = Fault(413)
    with Gateway(server.port, lambda request: int(request.headers["content-length"]) > 3000 and refusal) as proxy:
        yield proxy.url


def test_a_proxys_limit_is_found_by_halving(create, container, strict_proxy):
    queue = create(BLOB)
    with bf.Client(strict_proxy) as client:
        proxied = client.queue("q", container=container)
        assert proxied.enqueue_many([*map(record, range(100))]) == 100
        with pytest.raises(TooLarge, match="not from batchfeed"):
            proxied.enqueue(record(0, 2**24))
    assert stored(queue) == list(range(100))
