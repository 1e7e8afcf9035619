"""Plain ASGI middleware. Starlette's `BaseHTTPMiddleware` is slow, and hides disconnects."""

import logging
import time
from dataclasses import dataclass

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from batchfeed.errors import BatchfeedError
from batchfeed.server import metrics
from batchfeed.server.error_handlers import BUG, problem_response

_log = logging.getLogger("batchfeed")


@dataclass
class HeadAsGet:
    """FastAPI's GET routes do not take HEAD. uvicorn still sees the true method, and leaves out the body."""

    app: ASGIApp

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self.app({**scope, "method": "GET"} if scope.get("method") == "HEAD" else scope, receive, send)


@dataclass
class JsonByDefault:
    """Labels a body as JSON if it has no type, or the form type that `curl -d` gives to whatever it sends."""

    app: ASGIApp

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        given = dict(scope["headers"]).get(b"content-type", b"").partition(b";")[0].strip().lower()
        if given in (b"", b"application/x-www-form-urlencoded"):
            others = [header for header in scope["headers"] if header[0] != b"content-type"]
            scope["headers"] = [*others, (b"content-type", b"application/json")]
        await self.app(scope, receive, send)


@dataclass
class RecordOutcome:
    """Times each request, and logs and answers a bug. After a handler for `Exception`, uvicorn would hang up."""

    app: ASGIApp

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        began, status = time.perf_counter(), 0

        async def note_status(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            await self.app(scope, receive, note_status)
        except Exception:
            if status:
                raise
            _log.exception("%s %s failed", *_route_of(scope))
            await problem_response(BatchfeedError(BUG))(scope, receive, note_status)
        metrics.note_request(*_route_of(scope), status, time.perf_counter() - began)


def _route_of(scope: Scope) -> tuple[str, str]:
    """The method and path as the route declares them. What callers send would make labels without bound."""
    route = scope.get("route")
    return (route.method, route.path) if route and route.method == scope["method"] else ("other", "other")
