import asyncio
import json
import os
import re
import select
import signal
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import psutil
import pytest

import batchfeed as bf
from batchfeed.errors import InvalidArgument, ResourceExhausted, TooLarge, Unavailable
from batchfeed.schema.limits import Limits
from batchfeed.server.bodies.workers import Workers
from batchfeed.wire import json as wire_json
from tests.support.http import Http
from tests.support.server import ServerProcess
from tests.support.sockets import answer_on, connect
from tests.support.staging import NUMBER, TOKENS, until

BLOB = [bf.Component("x", "uint8", [-1])]
HEAD = b"GET /healthz HTTP/1.1\r\nHost: localhost\r\n"
UPLOAD = b"POST /v1/queues/q/enqueue HTTP/1.1\r\nHost: localhost\r\n"


def serve(tmp_path_factory, limits):
    server = ServerProcess(tmp_path_factory.mktemp("limited"), "--limit", limits)
    yield server
    server.stop()


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    yield from serve(
        tmp_path_factory,
        "body_bytes=20kB chunked_body_bytes=1kB document_bytes=2kB record_bytes=5kB header_bytes=2kB json_depth=6 "
        "components=2 rank=2 queues=3 waiters=2 batch_records=10000",
    )


@pytest.fixture(scope="module")
def impatient(tmp_path_factory):
    yield from serve(tmp_path_factory, "header_seconds=0.3 silence_seconds=0.3 unread_seconds=0.1")


def trickle(connection):
    while not select.select([connection], [], [], 0.02)[0]:
        connection.sendall(b" ")


def test_each_limit_is_documented_with_its_default():
    page = (Path(__file__).parents[2] / "docs/server.md").read_text(encoding="utf-8")
    rows = re.findall(r"^\| `([a-z_]+)` \| (\d[\d,]* ?\w*) \|", page, re.M)
    documented = Limits.from_settings(f"{name}={re.sub('[, ]', '', value)}" for name, value in rows)
    assert (documented.model_fields_set, documented.model_dump()) == ({*Limits.model_fields}, Limits().model_dump())


@pytest.mark.parametrize(
    "setting", ["bodybytes=1", "queues", "queues=0", "rank=33", "body_bytes=lots", "unread_seconds=nan"]
)
def test_a_wrong_setting_is_named(setting):
    with pytest.raises(InvalidArgument, match=f"--limit '?{setting.partition('=')[0]}"):
        Limits.from_settings([setting])


def test_each_refusal_names_its_limit_and_changes_nothing(http, create):
    queue = create(BLOB)
    scalars = [{"name": name, "dtype": "bool"} for name in "abc"]
    for limit, method, path, body, headers in [
        ("body_bytes", "POST", "q/enqueue", None, {"Content-Length": str(10**15)}),
        ("chunked_body_bytes", "POST", "q/enqueue", iter([b" " * 1001]), {}),
        ("document_bytes", "POST", "q/close", b" " * 2001, {}),
        ("document_bytes", "POST", "q/close", iter([b" " * 2001]), {}),
        ("record_bytes", "POST", "q/enqueue", {"records": [[[1]], [[0] * 5001]]}, {}),
        ("json_depth", "POST", "q/enqueue", {"records": [[[[[[1]]]]]]}, {}),
        ("json_depth", "POST", "q/enqueue", b"[[1]]\n" + b"[" * 7 + b"]" * 7, {"Content-Type": "application/x-ndjson"}),
        ("json_depth", "PUT", "other", b"[" * 7 + b"]" * 7, {}),
        ("json_depth", "POST", "q/enqueue", b"[" * 9000, {}),
        ("batch_records", "POST", "q/dequeue?n=10001", None, {}),
        ("batch_records", "GET", "q/peek?n=10001", None, {}),
        ("components", "PUT", "other", {"components": scalars}, {}),
        ("rank", "PUT", "other", {"components": [scalars[0] | {"shape": [1, 1, 1]}]}, {}),
    ]:
        answer = http(method, path, body, **headers)
        assert answer.problem == (413, "too_large"), limit
        assert f"--limit {limit}=" in answer.json["detail"]
    assert (queue.size(), queue.info().closed, http("GET", "other").status) == (0, False, 404)
    assert http("POST", "q/enqueue", json.dumps({"records": [[[0] * 5000]]}).ljust(20_000)).status == 200


def test_a_rank_that_no_server_allows_is_an_invalid_argument(http):
    answer = http("PUT", "other", {"components": [{"name": "x", "dtype": "bool", "shape": [1] * 33}]})
    assert answer.problem == (400, "invalid_argument")
    assert answer.json["detail"] == "components[0]: shape: 33 axes are over the limit of 32"


def test_brackets_in_strings_are_not_nesting():
    limits, awkward = Limits(json_depth=2), ["[[[{{{", "\\", '"[[[[', '\\"]]]', "\\\\"]
    assert wire_json.parse(json.dumps([awkward, awkward]).encode(), limits) == [awkward, awkward]
    with pytest.raises(TooLarge, match="nesting is 3"):
        wire_json.parse(json.dumps([*awkward, [[]]]).encode(), limits)


def test_queues_are_counted_but_attaching_is_free(client, container):
    queues = [client.create_queue(name, container=container, components=NUMBER) for name in "abc"]
    with pytest.raises(ResourceExhausted, match="queues=3"):
        client.create_queue("d", container=container, components=NUMBER)
    client.create_queue("a", container=container, components=NUMBER)
    queues[0].delete()
    client.create_queue("d", container=container, components=NUMBER)


def test_a_full_line_of_trainers_leaves_room_for_producers(http, create):
    queue = create()
    parked = [http.begin("POST", "q/dequeue") for _ in range(2)]
    until(lambda: len(queue.info().waiters) == 2)
    assert http("POST", "q/dequeue").problem == (429, "resource_exhausted")
    queue.enqueue_many({"x": [1, 2, 3]})
    assert [http.finish(each).status for each in parked] + [http("POST", "q/dequeue").status] == [200] * 3


@pytest.mark.parametrize(
    "data",
    [
        HEAD + b"X: " + b"a" * 2000 + b"\r\n\r\n",
        HEAD + b"X: " + b"a" * 2**20,
        HEAD + b"X: a\r\n" * 500 + b"\r\n",
        b"GET /" + b"a" * 2001,
        UPLOAD + b"Transfer-Encoding: chunked\r\n\r\n0\r\nX: " + b"a" * 2**20,
    ],
    ids=["long", "endless", "many", "url", "trailer"],
)
def test_large_headers_are_refused_without_waiting_for_their_end(server, client, data):
    queue = client.create_queue("q", components=NUMBER)
    with connect(server, data) as connection:
        answer = answer_on(connection)
        assert (answer.problem, answer.json["limit"]) == ((431, "too_large"), "header_bytes")
        assert connection.recv(1) == b""
    queue.delete()


def test_many_requests_on_one_connection_do_not_add_up(server):
    with connect(server) as connection:
        for _ in range(5):
            connection.sendall(HEAD + b"X: " + b"a" * 1500 + b"\r\n\r\n")
            assert answer_on(connection).status == 200
        connection.sendall(b"nonsense\r\n\r\n")
        assert answer_on(connection).problem == (400, "invalid_argument")


def test_dawdlers_are_sent_away_and_waiters_are_not(impatient):
    http = Http(impatient.port, "default")
    with bf.Client(impatient.url) as client, ExitStack() as stack:
        queue = client.create_queue("q", components=NUMBER)
        waiter = http.begin("POST", "q/dequeue")
        mute, blank, kept, unread = (
            stack.enter_context(connect(impatient, data))
            for data in (b"", HEAD + b"\r\n", HEAD + b"\r\n", HEAD + b"Content-Length: 99\r\n\r\n")
        )
        assert [answer_on(each).status for each in (blank, kept, unread)] == [200] * 3
        blank.sendall(b"\r\n")
        unread.sendall(b" ")
        body = UPLOAD + b"Content-Length: 99999\r\n\r\n"
        for start, limit in ((HEAD + b"X: ", "header_seconds"), (body, "upload_bytes_per_second")):
            with connect(impatient, start) as connection:
                trickle(connection)
                answer = answer_on(connection)
                assert answer.problem == (408, "deadline_exceeded")
                # A busy machine can turn the trickle into silence.
                assert re.search(f"--limit ({limit}|silence_seconds)=", answer.json["detail"])
        assert [each.recv(1) for each in (mute, blank, unread)] == [b""] * 3
        kept.sendall(HEAD + b"\r\n")
        assert answer_on(kept).status == 200
        queue.enqueue([7])
        assert http.finish(waiter).json["record"] == {"x": 7}


def test_an_answer_that_is_never_read_is_dropped(impatient):
    with bf.Client(impatient.url) as client:
        client.create_queue("blob", components=BLOB).enqueue([np.zeros(2**24, np.uint8)])
    request = b"GET /v1/queues/blob/peek HTTP/1.1\r\nAccept: application/vnd.safetensors\r\n\r\n"
    with connect(impatient, request) as connection:
        assert connection.recv(12) == b"HTTP/1.1 200"
        process, port = psutil.Process(impatient.process.pid), connection.getsockname()[1]
        until(lambda: all(each.raddr[1:] != (port,) for each in process.net_connections()))


def test_connections_are_counted(own_server):
    server = own_server("--limit", "connections=1")
    with connect(server, HEAD) as first:
        with connect(server, HEAD + b"\r\n") as second:
            assert answer_on(second).problem == (503, "unavailable")
        first.sendall(b"\r\n")
        assert answer_on(first).status == 200


def test_large_json_is_parsed_by_a_child_that_ends_with_the_server(own_server):
    server = own_server()
    http, process = Http(server.port, "default"), psutil.Process(server.process.pid)
    records = [[[number] * 50, number] for number in range(1000)]
    with bf.Client(server.url) as client:
        queue = client.create_queue("q", components=TOKENS)
        wrong = http("POST", "q/enqueue", {"records": [*records, [[0.5], 0]]})
        assert (wrong.status, wrong.json["record"]) == (400, 1000)
        (worker,) = process.children()
        worker.suspend()
        held = http.begin("POST", "q/enqueue", {"records": records})
        queue.enqueue([[1], -1])
        worker.resume()
        assert http.finish(held).json == {"accepted": 1000}
        batch = queue.dequeue_many(1001)
        assert (batch["label"].tolist(), batch["tokens"][1:].tolist()) == ([-1, *range(1000)], [x for x, _ in records])
    server.stop()
    assert not worker.is_running()


async def test_a_worker_that_runs_out_of_memory_or_dies_costs_one_call():
    workers = Workers(2**27)
    with pytest.raises(ResourceExhausted, match="out of memory"):
        await workers.run(exec, "import signal; large = b'x' * 2**27; signal.pause()", {})
    with pytest.raises(ResourceExhausted, match="out of memory"):
        await workers.run(os._exit, 9)
    assert await workers.run(os.getppid) == os.getpid()
    running = asyncio.ensure_future(workers.run(signal.pause))
    await asyncio.sleep(0)
    workers.stop()
    with pytest.raises(Unavailable):
        await running


def test_the_first_record_that_is_too_large_is_named(http, create):
    create([bf.Component("x", "int64", [-1])])
    assert http("POST", "q/enqueue", {"records": [[[1]], [[0] * 700], [[0] * 800]]}).json["record"] == 1
