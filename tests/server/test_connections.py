"""Requests as they come over a socket: in pieces, cut, several at once, and with headers that other clients add."""

import os

import numpy as np
import psutil
import pytest
import safetensors.numpy

import batchfeed as bf
from tests.support.http import SAFETENSORS
from tests.support.sockets import answer_on, connect
from tests.support.staging import until

SIZE = 2**20
DATA = np.random.default_rng(0).integers(0, 256, (1, SIZE), np.uint8)
BODY = safetensors.numpy.save({"x": DATA})
HEALTH = b"GET /healthz HTTP/1.1\r\n\r\n"
UPGRADE = "Connection: Upgrade, HTTP2-Settings", "Upgrade: h2c", "HTTP2-Settings: AAMAAABk"


@pytest.fixture
def queue(create):
    return create([bf.Component("x", "uint8", [SIZE])])


@pytest.fixture
def head(container):
    def head(method, route, *headers):
        lines = f"{method} /v1/queues/q/{route}?container={container} HTTP/1.1", f"Accept: {SAFETENSORS}", *headers
        return "\r\n".join([*lines, "\r\n"]).encode()

    return head


@pytest.fixture
def upload(head):
    return lambda *headers: head("POST", "enqueue", f"Content-Type: {SAFETENSORS}", *headers)


def chunked(data):
    return b"".join(b"%x\r\n%s\r\n" % (len(part), part) for part in (data[:7], data[7:], b""))


def holds_data(answer):
    return (safetensors.numpy.load(answer.body)["x"] == DATA).all()


@pytest.mark.parametrize("extra", [(), UPGRADE])
def test_requests_sent_back_to_back_are_answered_in_order(server, queue, head, upload, extra):
    sized = upload(f"Content-Length: {len(BODY)}", *extra) + BODY
    unsized = upload("Transfer-Encoding: chunked", *extra) + chunked(BODY)
    requests = sized, sized, unsized, head("GET", "peek", *extra), head("POST", "dequeue", *extra), HEALTH
    with connect(server, b"".join(requests)) as connection:
        answers = [answer_on(connection) for _ in requests]
    assert [answer.status for answer in answers] == [200] * 6
    assert (holds_data(answers[3]), holds_data(answers[4]), queue.size()) == (True, True, 2)


def test_a_body_may_wait_to_be_asked_for_and_come_in_pieces(server, queue, upload):
    with connect(server, upload(f"Content-Length: {len(BODY)}", "Expect: 100-continue")) as connection:
        assert connection.recv(100) == b"HTTP/1.1 100 Continue\r\n\r\n"
        for piece in (BODY[:1], BODY[1:-1], BODY[-1:] + HEALTH):
            assert queue.size() == 0
            connection.sendall(piece)
        assert [answer_on(connection).status for _ in range(2)] == [200, 200]
    assert (queue.dequeue()["x"] == DATA[0]).all()


@pytest.mark.parametrize("sent", [0, 1, len(BODY) - 1])
def test_a_cut_body_adds_nothing_and_holds_up_no_close(server, queue, upload, sent):
    with connect(server, upload(f"Content-Length: {len(BODY)}", "Expect: 100-continue")) as connection:
        connection.recv(100)
        connection.sendall(BODY[:sent])
        queue.close()
    with pytest.raises(bf.errors.OutOfRange):
        queue.dequeue(timeout=10)


def test_a_caller_who_leaves_with_a_second_request_in_line_takes_no_record(server, queue, head):
    with connect(server, head("POST", "dequeue") + HEALTH):
        until(lambda: queue.info().waiters)
    until(lambda: not queue.info().waiters)
    queue.enqueue_many({"x": DATA})
    assert queue.size() == 1


def test_head_gets_no_body(server, queue, head):
    queue.enqueue_many({"x": DATA})
    with connect(server, head("HEAD", "peek") + HEALTH) as connection:
        assert int(answer_on(connection, "HEAD").headers["content-length"]) > SIZE
        assert answer_on(connection).json["status"] == "ok"


def test_a_refused_request_gets_no_second_answer(own_server, head, container):
    server = own_server()  # Stopping it checks its log.
    with bf.Client(server.url) as client:
        queue = client.create_queue("q", container=container, components=[bf.Component("x", "uint8", [SIZE])])
        queue.enqueue_many({"x": DATA})
    for request in (head("GET", "peek", "Transfer-Encoding: chunked") + b"no chunk", b"CONNECT a:1 HTTP/1.1\r\n\r\n"):
        with connect(server, request) as connection:
            assert answer_on(connection).problem == (400, "invalid_argument")
            assert connection.recv(1) == b""


def test_a_stop_in_the_middle_of_a_body_is_clean(own_server, upload, container):
    server = own_server()
    with bf.Client(server.url) as client:
        queue = client.create_queue("q", container=container, components=[bf.Component("x", "uint8", [SIZE])])
        with connect(server, upload(f"Content-Length: {len(BODY)}") + BODY[:-1]):
            assert queue.size() == 0
            server.stop()
    assert "ERROR" not in "".join(server.log)


def test_a_body_is_freed_with_its_request_and_needs_no_garbage_collection(own_server, tmp_path, head, container):
    (tmp_path / "sitecustomize.py").write_text("import gc; gc.disable()")
    server = own_server(env={"PYTHONPATH": os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")])})
    body = safetensors.numpy.save({"x": np.ones((1, 40 * SIZE), np.uint8)})  # Too large for the allocator to keep.
    process = psutil.Process(server.process.pid)

    def send(media_type):
        return connect(
            server, head("POST", "enqueue", f"Content-Type: {media_type}", f"Content-Length: {len(body)}") + body
        )

    with bf.Client(server.url) as client:
        queue = client.create_queue("q", container=container, components=[bf.Component("x", "uint8", [-1])], capacity=1)
        queue.enqueue_many({"x": DATA})
        most = process.memory_info().rss + len(body) // 2
        with send(SAFETENSORS):
            until(lambda: queue.info().waiters)
        until(lambda: process.memory_info().rss < most)
        with send("application/json") as kept_open:
            assert answer_on(kept_open).status == 400
            until(lambda: process.memory_info().rss < most)


def test_a_bug_gets_a_problem_document_and_a_log_entry_and_the_connection_goes_on(own_server, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("from batchfeed.engine.registry import Service; del Service.check_ready")
    server = own_server(env={"PYTHONPATH": os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")])})
    with connect(server, b"GET /readyz HTTP/1.1\r\n\r\n" + HEALTH) as connection:
        assert (answer_on(connection).problem, answer_on(connection).status) == ((500, "internal"), 200)
    until(lambda: "no attribute 'check_ready'" in "".join(server.log))
    assert "GET /readyz failed" in "".join(server.log)
    server.log.clear()  # Stopping would take it for a fault of the test.
