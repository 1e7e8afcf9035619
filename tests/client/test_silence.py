"""A server that stops reading or answering in the middle of a body."""

import asyncio
import socket
import sys
from types import SimpleNamespace

import pytest

from batchfeed.client.transport import connection
from batchfeed.client.transport.async_transport import AsyncTransport
from batchfeed.client.transport.base import Address, Request
from batchfeed.client.transport.blocking_transport import BlockingTransport
from batchfeed.errors import Unavailable

SIZE = 15 * 2**20


def upload(timeout, pieces=1):
    return Request("POST", "/", {"Content-Length": str(SIZE)}, [memoryview(bytes(SIZE // pieces))] * pieces, timeout)


@pytest.fixture
def deaf():
    """The system accepts its connections, and nothing reads them."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield Address.parse(f"127.0.0.1:{listener.getsockname()[1]}")


@pytest.mark.parametrize("pieces", [1, 1024])
@pytest.mark.parametrize("kind", [BlockingTransport, AsyncTransport])
async def test_an_upload_that_is_not_read_times_out(deaf, kind, pieces):
    transport = kind(deaf)
    with pytest.raises(Unavailable, match="timed out"):
        await transport.send(upload(0.1, pieces))
    await transport.close()


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere Python times each piece itself")
async def test_a_blocking_upload_spends_one_timeout_on_silence_and_not_one_for_each_call(deaf, monkeypatch):
    """The clock here counts the time that the socket's calls were allowed, so the machine's load does not matter."""

    def sendmsg(self, *arguments):
        nonlocal now
        seconds, microseconds = memoryview(self.getsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, 16)).cast("l")
        now += seconds + microseconds / 1e6
        return real(self, *arguments)

    now, real = 0.0, socket.socket.sendmsg
    monkeypatch.setattr(socket.socket, "sendmsg", sendmsg)
    monkeypatch.setattr(connection, "time", SimpleNamespace(monotonic=lambda: now))
    with pytest.raises(Unavailable, match="timed out"):
        await BlockingTransport(deaf).send(upload(1.5))
    assert 1.5 <= now < 2.2


async def test_an_awaited_upload_is_timed_by_its_progress_and_its_answer_apart(monkeypatch):
    """Each piece that the server reads moves the loop's clock on, until far more than the timeout has passed."""

    async def serve(reader, writer):
        nonlocal skipped
        await reader.readuntil(b"\r\n\r\n")
        for number in range(60):
            await reader.readexactly(SIZE // 60)
            skipped += 100 if number < 24 else 0
        writer.write(b"HTTP/1.1 204 No Content\r\n\r\n")
        writer.close()

    loop, skipped = asyncio.get_running_loop(), 0
    clock = loop.time
    monkeypatch.setattr(loop, "time", lambda: clock() + skipped)
    async with await asyncio.start_server(serve, "127.0.0.1", 0) as server:
        transport = AsyncTransport(Address.parse(f"127.0.0.1:{server.sockets[0].getsockname()[1]}"))
        assert (await transport.send(upload(2000))).status == 204
        await transport.close()
