"""Large bodies go past ASGI, straight between the socket and the arrays.

Through uvicorn, each byte that comes in is copied five times, and each piece that goes out passes every layer.
"""

import asyncio
from collections.abc import Callable, Sequence

import httptools
from starlette.requests import ClientDisconnect
from starlette.types import Scope
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

_CONNECTION = "batchfeed.connection"


class _Inflow(asyncio.BufferedProtocol):
    """Stands in for a connection's protocol until a buffer is full."""

    def __init__(self, connection: HttpToolsProtocol, buffer: memoryview, on_progress: Callable[[int], None]) -> None:
        self.rest = buffer
        self.ended = asyncio.Event()
        self._connection = connection
        self._on_progress = on_progress

    def get_buffer(self, sizehint: int) -> memoryview:
        return self.rest

    def buffer_updated(self, nbytes: int) -> None:
        self.rest = self.rest[nbytes:]
        if not self.rest:
            self._connection.flow.pause_reading()
            self.ended.set()
        self._on_progress(nbytes)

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
            self.scope["extensions"] = {_CONNECTION: {"of": self}}

    async def read_rest_into(self, buffer: memoryview, on_progress: Callable[[int], None]) -> None:
        """`buffer` is for exactly what is left of the body, after all that ASGI has."""
        inflow = _Inflow(self, buffer, on_progress)
        self.transport.set_protocol(inflow)
        self.flow.resume_reading()
        try:
            await inflow.ended.wait()
            if inflow.rest or self.cycle.disconnected:
                raise ClientDisconnect
        except BaseException:
            self._is_deaf, self.cycle.keep_alive = True, False  # The parser has lost its place.
            raise
        finally:
            inflow.rest = memoryview(b"")  # uvloop holds on to the stand-in, and even an empty slice keeps the body.
            if not self.transport.is_closing():
                self.transport.set_protocol(self)
        self._restart_parser()
        self.on_message_complete()
        self.flow.resume_reading()

    def _restart_parser(self) -> None:
        self.parser = httptools.HttpRequestParser(self)
        self.parser.set_dangerous_leniencies(lenient_data_after_close=True)  # As uvicorn does, to still answer.

    def write_body(self, scope: Scope, pieces: Sequence[memoryview]) -> bool:
        """All of an answer's body, once ASGI has sent its head. False if that has to go through ASGI as well."""
        is_open = not (self.cycle.disconnected or self.transport.is_closing())
        if self.cycle.scope is not scope or not is_open or scope["method"] == "HEAD":
            return False
        self.transport.writelines(pieces)
        self.cycle.expected_content_length = 0
        return True


def direct_connection(scope: Scope) -> DirectConnection | None:
    connection: DirectConnection | None = scope.get("extensions", {}).get(_CONNECTION, {}).get("of")
    return connection
