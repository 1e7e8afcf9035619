"""Answers that a proxy gives in the server's place."""

import email.utils
import time
from collections import Counter

import pytest

import batchfeed as bf
from batchfeed.client.runtime import Threads
from batchfeed.client.transport import base
from batchfeed.errors import BatchfeedError, Unavailable
from tests.support.gateway import Fault, Gateway
from tests.support.staging import NUMBER, result, xs

PASSING = [
    *map(Fault, (200, 302, 400, 404, 408, 409, 410, 429, 500, 502, 503, 504, 520, 524)),
    Fault(200, b'{"status": "maintenance"}'),
    Fault(200, b""),
    Fault(410, b'{"type": "about:blank", "code": "out_of_range", "detail": "gone"}'),
]
each_passing = pytest.mark.parametrize("fault", PASSING, ids=lambda fault: f"{fault.status}-{len(fault.body)}")
each_client = pytest.mark.parametrize("kind", [bf.Client, bf.AsyncClient])


def once(route, fault):
    left = [fault]
    return lambda request: route in request.path and left and left.pop()


@pytest.mark.parametrize("fault", [*PASSING, Fault(401), Fault(403)], ids=lambda fault: str(fault.status))
def test_an_enqueue_does_not_take_a_proxys_word_that_nothing_went_in(create, server, container, fault):
    queue = create()
    with Gateway(server.port, once("/enqueue", fault._replace(forward=True))) as proxy:
        remote = bf.Client(proxy.url, retry_for=0).queue("q", container=container)
        with pytest.raises(BatchfeedError, match=f"HTTP {fault.status}, not from batchfeed") as unknown:
            remote.enqueue_many({"x": [1, 2]})
    assert (unknown.value.accepted, queue.size(), "\x1b" in str(unknown.value)) == (None, 2, False)


@pytest.mark.parametrize("status", [413, 500, 520, 524])
@pytest.mark.parametrize("count", [1, 3])
def test_records_that_went_in_behind_a_proxys_error_are_stored_once(create, server, container, status, count):
    queue = create()
    with Gateway(server.port, once("/enqueue", Fault(status, forward=True))) as proxy:
        remote = bf.Client(proxy.url).queue("q", container=container)
        with remote.writer(flush_after=3600) as writer:
            for x in range(count):
                writer.put([x])
            writer.flush()
            writer.put([count])
    assert xs(queue.peek()) == list(range(count + 1))


@each_passing
@pytest.mark.parametrize("forward", [False, True])
def test_a_job_rides_out_one_such_answer_on_every_route(server, container, client, fault, forward):
    seen = Counter()

    def first_of_each(request):
        seen[route := (request.command, request.path.partition("?")[0])] += 1
        return seen[route] == 1 and fault._replace(forward=forward)

    with Gateway(server.port, first_of_each) as proxy:
        queue = bf.Client(proxy.url).create_queue("q", container=container, components=NUMBER)
        queue.enqueue_many({"x": range(6)})
        queue.close()
        with queue.batches(2, consumer="job", ack="manual") as stream:
            assert [xs(batch) for batch in stream] == [[0, 1], [2, 3], [4, 5]]
            stream.commit()
        assert client.queue("q", container=container).info().held == 0
        queue.delete()
    assert client.list_queues(container=container) == []


@pytest.mark.parametrize("status", [404, 429, 500, 520, 524])
async def test_an_awaited_stream_rides_it_out_too(create, server, container, status):
    create().enqueue_many({"x": range(2)})
    with Gateway(server.port, once("/fetch", Fault(status))) as proxy:
        async with bf.AsyncClient(proxy.url) as client:
            queue = await client.queue("q", container=container)
            await queue.close()
            assert [xs(batch) async for batch in queue.batches(1)] == [[0], [1]]


@pytest.mark.parametrize("as_date", [False, True])
def test_retry_after_is_waited_out_even_beyond_the_default_time(server, container, monkeypatch, as_date):
    async def sleep(_, seconds):
        pauses.append(seconds)

    pauses, after = [], email.utils.formatdate(time.time() + 100, usegmt=True) if as_date else "100"
    monkeypatch.setattr(Threads, "sleep", sleep)
    with Gateway(server.port, once("/", Fault(429, headers=[("Retry-After", after)]))) as proxy:
        assert bf.Client(proxy.url).list_queues(container=container) == []
    assert pauses == [pytest.approx(100, abs=10 if as_date else 0.1)]


@each_client
async def test_a_retry_after_beyond_the_callers_limit_ends_the_call_at_once(server, kind):
    with Gateway(server.port, once("/", Fault(503, headers=[("Retry-After", "7200")]))) as proxy:
        client = kind(proxy.url, retry_for=3600)
        with pytest.raises(Unavailable, match="a wait of 7200 s"):
            await result(client.list_queues())
        await result(client.close())


@each_client
async def test_a_redirect_is_not_followed_and_says_where_it_leads(server, kind):
    moved = Fault(308, headers=[("Location", f"{server.url}/v1/queues")])
    with Gateway(server.port, lambda request: agents.append(request.headers["user-agent"]) or moved) as proxy:
        agents, client = [], kind(proxy.url, retry_for=0)
        with pytest.raises(Unavailable, match=f"HTTP 308.*redirects to '{server.url}/v1/queues'"):
            await result(client.list_queues())
        await result(client.close())
    assert agents == [f"batchfeed/{bf.__version__}"]


@each_client
async def test_proxy_variables_are_not_used_and_a_failure_says_so(server, container, monkeypatch, kind):
    with Gateway(server.port, lambda request: Fault(403)) as proxy:
        monkeypatch.setenv("http_proxy", proxy.url)
        monkeypatch.delenv("HTTP_PROXY", raising=False)
        client = kind(server.url)
        assert await result(client.list_queues(container=container)) == []
        await result(client.close())
    assert "does not use http_proxy" in str(base.unreachable(base.Address.parse(server.url), TimeoutError()))
