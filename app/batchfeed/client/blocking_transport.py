"""Blocking HTTP on the standard library.

`http.client` reads an answer straight into the array that batches are cut from, and its socket can be shut down from
another thread to end a long poll. urllib3 offers neither.
"""

import http.client
import os
import selectors
import socket
import ssl
import time
import weakref
from collections import deque
from contextlib import suppress
from functools import partial

import numpy as np

from batchfeed.client.runtime import interruptible
from batchfeed.client.transport import CONNECT_SECONDS, REUSE_SECONDS, Address, Request, Response, unreachable

Idle = deque[tuple[http.client.HTTPConnection, int, float]]
_Selector = getattr(selectors, "PollSelector", selectors.SelectSelector)


class BlockingTransport:
    def __init__(self, address: Address) -> None:
        self.address = address
        self._idle: Idle = deque()
        # Not at exit: streams and writers that were left open still need connections then.
        weakref.finalize(self, _close_all, self._idle).atexit = False

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self.address,)

    async def send(self, request: Request) -> Response:
        connection = self._take()
        try:
            if connection.sock is None:
                connection.connect()
            with interruptible(partial(_shut_down, connection.sock)):
                response = self._exchange(connection, request)
        except BaseException as error:
            connection.close()
            if isinstance(error, OSError | http.client.HTTPException):
                raise unreachable(self.address, error) from None
            raise
        if connection.sock is not None:
            self._idle.append((connection, os.getpid(), time.monotonic()))
        return response

    async def close(self) -> None:
        _close_all(self._idle)

    def _exchange(self, connection: http.client.HTTPConnection, request: Request) -> Response:
        connection.sock.settimeout(request.read_timeout)
        # A server or proxy may refuse a request and hang up before its body is through. Its answer is still there.
        with suppress(ConnectionError, ssl.SSLEOFError):
            connection.request(
                request.method, self.address.prefix + request.target, request.body or None, request.headers
            )
        with connection.getresponse() as answer:
            # http.client takes an answer that is cut within its headers for one that has no more headers.
            if answer.length is None and not answer.chunked and not answer.peek(1):
                raise ConnectionResetError("the answer was cut short")
            if not answer.length:
                return Response(answer.status, np.frombuffer(bytearray(answer.read()), np.uint8))
            body = np.empty(answer.length, np.uint8)
            if answer.readinto(body.data) < len(body):
                raise ConnectionResetError("the answer was cut short")
            return Response(answer.status, body)

    def _take(self) -> http.client.HTTPConnection:
        with suppress(IndexError):
            while True:
                connection, owner, since = self._idle.pop()
                # After a fork the connection is the parent's; closing only drops this process's copy.
                if (
                    owner == os.getpid()
                    and time.monotonic() - since < REUSE_SECONDS
                    and not _was_closed(connection.sock)
                ):
                    return connection
                connection.close()
        host, port, tls = self.address.host, self.address.port, self.address.tls
        if tls is None:
            return http.client.HTTPConnection(host, port, timeout=CONNECT_SECONDS)
        return http.client.HTTPSConnection(host, port, timeout=CONNECT_SECONDS, context=tls)


def _was_closed(idle: socket.socket) -> bool:
    with _Selector() as selector:
        selector.register(idle, selectors.EVENT_READ)
        return bool(selector.select(0))


def _shut_down(connected: socket.socket) -> None:
    with suppress(OSError):
        # The plain socket's method: a TLS socket's own would drop its TLS state under the thread that is using it.
        socket.socket.shutdown(connected, socket.SHUT_RDWR)


def _close_all(idle: Idle) -> None:
    with suppress(IndexError):
        while True:
            idle.pop()[0].close()
