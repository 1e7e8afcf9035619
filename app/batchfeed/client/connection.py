"""One blocking HTTP/1.1 connection, on which a body costs one system call and no copy.

A socket with a timeout gives the GIL up and takes it back for every piece, and while a training step runs, each taking
costs milliseconds. So where the system can, it does the waiting, and moves a whole body at once.
"""

import selectors
import socket
import ssl
import struct
import sys
from collections.abc import Sequence
from contextlib import suppress

import httptools

from batchfeed.client.transport import CONNECT_SECONDS, Address, Request, Response
from batchfeed.records.buffers import allocate
from batchfeed.records.rows import Bytes, drop_bytes

_HEAD_BYTES = 16 * 1024
_LONGEST_HEAD = 2**20
_PIECES_AT_ONCE = 512  # Within every system's limit.
_WAKE_BYTES = 2**19  # Waking for each packet of a large answer costs both sides.
_Selector = getattr(selectors, "PollSelector", selectors.SelectSelector)


class _Surplus(Exception):
    """More follows the answer."""


class _Answer:
    """The parser calls the `on_` methods."""

    def __init__(self) -> None:
        self.parser = httptools.HttpResponseParser(self)
        self.status = 0
        self.length: int | None = None
        self.pieces: list[bytes] = []
        self.is_chunked = self.is_complete = self.keep_alive = False

    def feed(self, data: bytes) -> None:
        try:
            self.parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            if not self.is_complete:
                raise ConnectionError("the answer is not HTTP") from None
            self.keep_alive = False

    def on_message_begin(self) -> None:
        if self.is_complete:
            raise _Surplus

    def on_header(self, name: bytes, value: bytes) -> None:
        if (name := name.lower()) == b"content-length":
            self.length = int(value)
        self.is_chunked |= name == b"transfer-encoding"

    def on_headers_complete(self) -> None:
        if (status := self.parser.get_status_code()) >= 200:
            self.status, self.keep_alive = status, self.parser.should_keep_alive()

    def on_body(self, body: bytes) -> None:
        self.pieces.append(body)

    def on_message_complete(self) -> None:
        self.is_complete, self.length = bool(self.status), None


class Connection:
    def __init__(self, address: Address) -> None:
        self._address = address
        tls = address.tls  # This may fail, and must then leave no socket open.
        self.socket = socket.create_connection((address.host, address.port), CONNECT_SECONDS)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if tls is not None:
            self.socket = tls.wrap_socket(self.socket, server_hostname=address.host)
        self._is_direct = tls is None and sys.platform == "linux" and sys.maxsize > 2**32
        self._timeout: float | None = None
        self.is_reusable = False

    @property
    def is_quiet(self) -> bool:
        """Whether an idle connection has been neither closed nor written to."""
        with _Selector() as selector:
            selector.register(self.socket, selectors.EVENT_READ)
            return not selector.select(0)

    def exchange(self, request: Request) -> Response:
        self.is_reusable = False
        if request.read_timeout != self._timeout:
            self._set_timeout(request.read_timeout)
        lines = [
            f"{request.method} {self._address.prefix}{request.target} HTTP/1.1",
            f"Host: {self._address.authority}",
        ]
        head = "\r\n".join([*lines, *map(": ".join, request.headers.items()), "\r\n"])
        try:
            # A server or proxy may refuse a request and hang up before its body is through. Its answer is still there.
            with suppress(ConnectionError, ssl.SSLEOFError):
                self._send([memoryview(head.encode()), *request.body])
            return self._receive()
        except BlockingIOError:
            raise TimeoutError("timed out") from None

    def _set_timeout(self, seconds: float) -> None:
        self._timeout = seconds
        if not self._is_direct:
            self.socket.settimeout(seconds)
            return
        if self.socket.gettimeout() is not None:
            self.socket.settimeout(None)
        interval = struct.pack("ll", *divmod(round(seconds * 1e6), 10**6))
        for option in (socket.SO_SNDTIMEO, socket.SO_RCVTIMEO):
            self.socket.setsockopt(socket.SOL_SOCKET, option, interval)

    def _send(self, pieces: Sequence[memoryview]) -> None:
        left = [*filter(len, reversed(pieces))]
        while left:
            sent = (
                self.socket.sendmsg(left[: -_PIECES_AT_ONCE - 1 : -1])
                if self._is_direct
                else self.socket.send(left[-1])
            )
            drop_bytes(left, sent)

    def _receive(self) -> Response:
        answer, received = _Answer(), 0
        try:
            while not (answer.is_complete or (answer.status and answer.length)):
                if data := self.socket.recv(_HEAD_BYTES):
                    answer.feed(data)
                elif not answer.is_chunked and (answer.pieces or answer.status >= 300):
                    break  # With neither a length nor chunks, a body ends with its connection.
                else:
                    raise ConnectionResetError(
                        "the answer was cut short" if received else "closed connection without response"
                    )
                if (received := received + len(data)) > _LONGEST_HEAD and not answer.status:
                    raise ConnectionError("the answer's headers do not end")
        finally:
            del answer.parser  # The two refer to each other.
        start = b"".join(answer.pieces)
        body = allocate(answer.length or len(start))
        body.data[: len(start)] = start
        self._fill(body[len(start) :])
        self.is_reusable = answer.keep_alive
        return Response(answer.status, body)

    def _fill(self, rest: Bytes) -> None:
        if self._is_direct and len(rest) > 4 * _WAKE_BYTES:
            # The last bytes are left out of this, so that enough to wake this thread is always still to come.
            self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, _WAKE_BYTES)
            self._receive_into(rest[:-_WAKE_BYTES])
            self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, 1)
            rest = rest[-_WAKE_BYTES:]
        self._receive_into(rest)

    def _receive_into(self, rest: Bytes) -> None:
        while len(rest):
            if not (count := self.socket.recv_into(rest.data, 0, socket.MSG_WAITALL if self._is_direct else 0)):
                raise ConnectionResetError("the answer was cut short")
            rest = rest[count:]

    def shut_down(self) -> None:
        """End a wait from another thread."""
        with suppress(OSError):
            # The plain socket's method: a TLS socket's own would drop its TLS state under the thread that is using it.
            socket.socket.shutdown(self.socket, socket.SHUT_RDWR)
