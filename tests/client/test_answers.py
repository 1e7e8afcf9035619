"""The blocking client's own HTTP, against answers as proxies frame them."""

import random
import signal
import socket
import threading
from contextlib import contextmanager, suppress

import pytest

from batchfeed.client.runtime import run_blocking
from batchfeed.client.transport.base import Address, Request
from batchfeed.client.transport.blocking_transport import BlockingTransport
from batchfeed.errors import Unavailable

OK = b"HTTP/1.1 200 OK\r\n"
SIZED = OK + b"Content-Length: 5\r\n\r\nhello"
CHUNKED = OK + b"Transfer-Encoding: chunked\r\n\r\n2\r\nhe\r\n3;x=y\r\nllo\r\n"


@contextmanager
def answering(answer, then=lambda connection: None, body=b"", timeout=30):
    """Gives a call to a server that answers once, without reading the request's body."""

    def serve():
        with listener.accept()[0] as connection, suppress(ConnectionError):
            connection.recv(1000)
            connection.sendall(answer)
            then(connection)

    def call():
        response = run_blocking(transport.send(Request("POST", "/", {}, [memoryview(body)], timeout)))
        return response.status, response.body.tobytes()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        transport = BlockingTransport(Address.parse(f"127.0.0.1:{listener.getsockname()[1]}"))
        (thread := threading.Thread(target=serve)).start()
        try:
            yield call
        finally:
            run_blocking(transport.close())
            thread.join()


def stay(connection):
    connection.recv(1)


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        (SIZED, (200, b"hello")),
        (CHUNKED + b"0\r\nTrailer: 1\r\n\r\n", (200, b"hello")),
        (b"HTTP/1.1 100 Continue\r\n\r\n" + SIZED, (200, b"hello")),
        (b"HTTP/1.1 103 Early Hints\r\nContent-Length: 0\r\n\r\n" + CHUNKED + b"0\r\n\r\n", (200, b"hello")),
        (b"HTTP/1.1 204 No Content\r\nContent-Length: 9\r\n\r\n", (204, b"")),
        (SIZED + b"HTTP/1.1 408 Timeout\r\nContent-Length: 1\r\n\r\nx", (200, b"hello")),
        (SIZED + b"garbage", (200, b"hello")),
    ],
)
def test_an_answer_ends_where_its_framing_says(answer, expected):
    with answering(answer, stay) as call:
        assert call() == expected


@pytest.mark.parametrize(("status", "body"), [(200, b"hello" * 9999), (413, b"")], ids=["body", "none"])
def test_an_answer_may_end_with_its_connection(status, body):
    with answering(b"HTTP/1.0 %d X\r\n\r\n%s" % (status, body)) as call:
        assert call() == (status, body)


def test_a_refusal_is_read_though_the_upload_was_cut():
    with answering(b"HTTP/1.1 413 Large\r\nContent-Length: 2\r\n\r\nno", body=bytes(2**25)) as call:
        assert call() == (413, b"no")


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        (SIZED[:-1], "cut short"),
        (CHUNKED, "cut short"),
        (OK + b"\r\n", "cut short"),
        (b"SSH-2.0\r\n", "not HTTP"),
        (b"HTTP/1.1 101 Switching\r\nConnection: upgrade\r\nUpgrade: h2c\r\n\r\n", "not HTTP"),
        (OK + b"X: " + b"x" * 2**21, "do not end"),
    ],
    ids=range(6),
)
def test_a_broken_answer_is_no_answer(answer, cause):
    with answering(answer) as call, pytest.raises(Unavailable, match=cause):
        call()


@pytest.mark.parametrize("answer", [b"", SIZED[:-1]])
def test_silence_times_out(answer):
    with answering(answer, stay, timeout=0.02) as call, pytest.raises(Unavailable, match="timed out"):
        call()


@pytest.mark.skipif(not hasattr(signal, "pthread_kill"), reason="this platform cannot signal a thread")
@pytest.mark.parametrize("answer", [b"", SIZED[:-1]])
def test_ctrl_c_ends_a_wait_and_hangs_up(answer):
    def interrupt(connection):
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        stay(connection)

    with answering(answer, interrupt, timeout=2) as call, pytest.raises(KeyboardInterrupt):
        call()


def test_a_connection_that_a_proxy_has_written_to_while_idle_is_not_used_again():
    answered, written = threading.Event(), threading.Event()

    def write_unasked(connection):
        answered.wait()
        connection.sendall(b"HTTP/1.1 408 Request Timeout\r\nContent-Length: 0\r\n\r\n")
        written.set()
        stay(connection)

    with answering(SIZED, write_unasked, timeout=2) as call:
        assert call() == (200, b"hello")
        answered.set()
        written.wait()
        with pytest.raises(Unavailable, match="timed out"):  # On a new connection, which nobody answers.
            call()


def large(size):
    body = random.Random(size).randbytes(size)
    return OK + b"Content-Length: %d\r\n\r\n" % size + body, body


@pytest.mark.parametrize("last_piece", [1, 2**19 - 1, 2**19 + 1])
def test_the_end_of_a_large_answer_and_a_small_one_after_it_wake_the_reader(last_piece):
    """A reader that is not woken gets them only at its timeout, which is longer than a test may take."""
    answer, body = large(3 * 2**20)

    def go_on(connection):
        connection.sendall(answer[-last_piece:])
        connection.recv(1000)
        connection.sendall(SIZED)
        stay(connection)

    with answering(answer[:-last_piece], go_on, timeout=3600) as call:
        assert (call() == (200, body), call()) == (True, (200, b"hello"))


@pytest.mark.parametrize("missing", [1, 2**20])
@pytest.mark.parametrize(
    ("then", "timeout", "cause"), [(lambda connection: None, 3600, "cut short"), (stay, 0.05, "timed out")]
)
def test_a_large_answer_that_stops_is_no_answer(missing, then, timeout, cause):
    answer, _ = large(3 * 2**20)
    with answering(answer[:-missing], then, timeout=timeout) as call, pytest.raises(Unavailable, match=cause):
        call()
