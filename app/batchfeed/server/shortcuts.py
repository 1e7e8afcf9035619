"""Bodies go past ASGI, straight between the socket and the arrays.

Through uvicorn, each byte that comes in is copied five times, and each piece that goes out is a message of its own.
"""

import asyncio
import os
import weakref
from collections.abc import Callable, Sequence

import httptools
from starlette.requests import ClientDisconnect
from starlette.types import Scope
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol

from batchfeed.records.rows import Buffer, Bytes, drop_bytes

Headers = Sequence[tuple[bytes, bytes]]

_CONNECTION = "batchfeed.connection"
_CAN_SCATTER = hasattr(os, "readv")
_BUFFERS_AT_ONCE = 64


class Filling:
    """Buffers that are being filled, one after another."""

    def __init__(self, buffers: Sequence[Bytes]) -> None:
        self._left = [buffer.data for buffer in reversed(buffers) if len(buffer)]

    @property
    def is_full(self) -> bool:
        return not self._left

    @property
    def room(self) -> memoryview:
        return self._left[-1]

    def advance(self, nbytes: int) -> None:
        drop_bytes(self._left, nbytes)

    def write(self, data: memoryview) -> None:
        while data:
            count = min(len(room := self._left[-1]), len(data))
            room[:count], data = data[:count], data[count:]
            self.advance(count)

    def read_waiting(self, descriptor: int) -> int:
        """Take all that a socket has, in one call. An event loop would make one for each buffer."""
        try:
            count = os.readv(descriptor, self._left[: -_BUFFERS_AT_ONCE - 1 : -1])
        except OSError:  # Nothing has come; or the connection is broken, which the event loop finds next.
            return 0
        self.advance(count)
        return count

    def abandon(self) -> None:
        self._left.clear()


class _Inflow(asyncio.BufferedProtocol):
    """Stands in for a connection's protocol until the buffers are full."""

    def __init__(self, connection: HttpToolsProtocol, filling: Filling, on_progress: Callable[[int], None]) -> None:
        self.ended = asyncio.Event()
        self.on_progress = on_progress
        self._filling = filling
        self._connection = connection
        self._descriptor: int = connection.transport.get_extra_info("socket").fileno()

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._filling.room

    def buffer_updated(self, nbytes: int) -> None:
        self._filling.advance(nbytes)
        if _CAN_SCATTER and not self._filling.is_full:
            nbytes += self._filling.read_waiting(self._descriptor)
        if self._filling.is_full:
            self._connection.flow.pause_reading()
            self.ended.set()
        self.on_progress(nbytes)

    def connection_lost(self, exc: Exception | None) -> None:
        self._connection.connection_lost(exc)
        self.ended.set()

    def pause_writing(self) -> None:
        self._connection.pause_writing()

    def resume_writing(self) -> None:
        self._connection.resume_writing()


class DirectConnection(HttpToolsProtocol):
    _is_deaf = False  # All that still comes is dropped.

    def on_message_begin(self) -> None:
        super().on_message_begin()
        if self.scheme == "http":  # Under TLS, the cipher's copies are what counts.
            self.scope["extensions"] = {_CONNECTION: {"of": weakref.ref(self)}}

    def on_body(self, body: bytes) -> None:
        # Added to empty bytes, a piece is not copied. Added to a bytearray it is, twice; but many pieces need one.
        if not (held := self.cycle.body):
            self.cycle.body = b""  # type: ignore[assignment]
        elif isinstance(held, bytes):
            self.cycle.body = bytearray(held)
        super().on_body(body)

    async def read_rest_into(self, filling: Filling, on_progress: Callable[[int], None]) -> None:
        """`filling` has room for exactly what is left of the body, after all that ASGI has."""
        inflow = _Inflow(self, filling, on_progress)
        self.transport.set_protocol(inflow)
        self.flow.resume_reading()
        try:
            await inflow.ended.wait()
            if not filling.is_full or self.cycle.disconnected:
                raise ClientDisconnect
        except BaseException:
            self._is_deaf, self.cycle.keep_alive = True, False  # The parser has lost its place.
            raise
        finally:
            # uvloop holds on to the stand-in, which must not keep the body or its request.
            filling.abandon()
            del inflow.on_progress
            if not self.transport.is_closing():
                self.transport.set_protocol(self)
        self._restart_parser()
        self.on_message_complete()
        self.flow.resume_reading()

    def _restart_parser(self) -> None:
        self.parser = httptools.HttpRequestParser(self)
        self.parser.set_dangerous_leniencies(lenient_data_after_close=True)  # As uvicorn does, to still answer.

    def answer(self, scope: Scope, status: int, headers: Headers, pieces: Sequence[Buffer]) -> bool:
        """Send a whole answer, whose headers give its length. False if the case is not the plain one, and is ASGI's."""
        cycle = self.cycle
        if (
            cycle.scope is not scope
            or cycle.disconnected
            or not cycle.keep_alive
            or self.flow.write_paused
            or self.transport.is_closing()
            or scope["method"] == "HEAD"
        ):
            return False
        lines = [b"%b: %b\r\n" % header for header in (*cycle.default_headers, *headers)]
        self.transport.writelines([b"".join([STATUS_LINE[status], *lines, b"\r\n"]), *pieces])
        cycle.response_started = cycle.response_complete = True
        cycle.waiting_for_100_continue = False
        cycle.message_event.set()
        self.on_response_complete()
        return True


def direct_connection(scope: Scope) -> DirectConnection | None:
    extension = scope.get("extensions", {}).get(_CONNECTION)
    return extension["of"]() if extension else None
