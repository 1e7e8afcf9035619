"""Blocking HTTP, with a pool of connections that survives a fork.

No library reads an answer straight into the array that batches are cut from, and lets another thread end a long poll.
"""

import os
import time
import weakref
from collections import deque
from contextlib import suppress

from batchfeed.client.runtime import interruptible
from batchfeed.client.transport.base import REUSE_SECONDS, Address, Request, Response, unreachable
from batchfeed.client.transport.connection import Connection

Idle = deque[tuple[Connection, int, float]]

_JUST_USED_SECONDS = 0.02


class BlockingTransport:
    def __init__(self, address: Address) -> None:
        self.address = address
        self._idle: Idle = deque()
        # Not at exit: streams and writers that were left open still need connections then.
        weakref.finalize(self, _close_all, self._idle).atexit = False

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self.address,)

    async def send(self, request: Request) -> Response:
        try:
            connection = self._take(request) or Connection(self.address)
            try:
                with interruptible(connection.shut_down):
                    response = connection.exchange(request)
            except BaseException:
                connection.socket.close()
                raise
        except OSError as error:
            raise unreachable(self.address, error) from None
        if connection.is_reusable:
            self._idle.append((connection, os.getpid(), time.monotonic()))
        else:
            connection.socket.close()
        return response

    async def close(self) -> None:
        _close_all(self._idle)

    def _take(self, request: Request) -> Connection | None:
        with suppress(IndexError):
            while True:
                connection, owner, since = self._idle.pop()
                idle = time.monotonic() - since
                # Checking the socket releases the GIL, and a busy trainer would then delay the fetch by milliseconds.
                is_trusted = request.is_repeatable and idle < _JUST_USED_SECONDS
                # After a fork the connection is the parent's; closing only drops this process's copy.
                if owner == os.getpid() and idle < REUSE_SECONDS and (is_trusted or connection.is_quiet):
                    return connection
                connection.socket.close()
        return None


def _close_all(idle: Idle) -> None:
    with suppress(IndexError):
        while True:
            idle.pop()[0].socket.close()
