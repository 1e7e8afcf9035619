"""The FastAPI application."""

import logging
import time
from collections import Counter
from functools import cache, lru_cache
from importlib.metadata import version
from types import SimpleNamespace
from typing import Any

from fastapi import FastAPI
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from batchfeed.engine.registry import Service
from batchfeed.errors import BatchfeedError, InvalidArgument, NotFound, Unavailable
from batchfeed.ingest.data_root import DataRoot
from batchfeed.ingest.readers.registry import Readers
from batchfeed.ingest.sources.registry import Sources
from batchfeed.schema.base import brief
from batchfeed.server import (
    delivery_routes,
    dequeue_routes,
    enqueue_routes,
    input_routes,
    metrics,
    page_routes,
    queue_routes,
    reader_routes,
    source_routes,
    status_routes,
)
from batchfeed.server.access import Gate
from batchfeed.server.allowance import BodyAllowance
from batchfeed.server.documents import Health
from batchfeed.server.exchange import json_response, problem_response, send_response
from batchfeed.server.queries import Query
from batchfeed.server.routing import Route, Routes, describe, service_of
from batchfeed.server.tokens import ROLES
from batchfeed.server.workers import Workers

VERSION = version("batchfeed")

_LONGEST_VALID_PATH = 300
_log = logging.getLogger("batchfeed")
_routes = Routes("server")


@_routes.add("GET", "/healthz", {200: [Health]}, role="public")
async def health(request: Request, query: Query) -> Response:
    """Say that the server is up"""
    return json_response(Health(status="ok", version=VERSION))


@_routes.add("GET", "/readyz", {200: [Health]}, role="public")
async def ready(request: Request, query: Query) -> Response:
    """Say whether queues can be served

    Answers 503 while the server is stopping or its store cannot be reached.
    """
    try:
        await service_of(request).check_ready()
    except BatchfeedError:
        # Anyone may ask, and the cause may name the store's address. Calls on queues give it.
        raise Unavailable("the server is stopping, or cannot reach its store") from None
    return json_response(Health(status="ok", version=VERSION))


@_routes.add("GET", "/openapi.json", {200: []}, role=ROLES, checks_containers=True)
async def description(request: Request, query: Query) -> Response:
    """Describe the routes"""
    return json_response(_description())


ROUTES = [
    *enqueue_routes.routes,
    *dequeue_routes.routes,
    *queue_routes.routes,
    *delivery_routes.routes,
    *input_routes.routes,
    *reader_routes.routes,
    *source_routes.routes,
    *status_routes.routes,
    *metrics.routes,
    *page_routes.routes,
    *_routes,
]


@cache
def _description() -> dict[str, Any]:
    summary = "Shared queues that turn variable-length records into shuffled, padded batches."
    return describe(ROUTES, {"title": "batchfeed", "version": VERSION, "description": summary})


async def _no_route(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    began, path = time.perf_counter(), request.scope["path"]
    if error.status_code == 405:
        methods = ", ".join(route.method for route in ROUTES if route.pattern.match(path))
        response = problem_response(InvalidArgument(f"{brief(path)} takes {methods}, not {request.method}"), 405)
        response.headers["allow"] = methods
    else:
        response = problem_response(NotFound(f"there is no route {brief(path)}; /openapi.json lists them"))
    metrics.note_request(None, response.status_code, time.perf_counter() - began)
    return response


def _find(method: str, path: str) -> tuple[Route, dict[str, str]] | None:
    for route in ROUTES:
        if route.method == ("GET" if method == "HEAD" else method) and (match := route.pattern.match(path)):
            return route, match.groupdict()
    return None


_find_again = lru_cache(1024)(_find)


class App(FastAPI):
    """A request for a route goes straight to it, since FastAPI's layers would only add to its cost.

    Its router still gets all others, and tells a wrong path from a wrong method.
    """

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        find = _find_again if len(scope["path"]) <= _LONGEST_VALID_PATH else _find
        if (found := find(scope["method"], scope["path"])) is None:
            await super().__call__(scope, receive, send)
            return
        began, (route, scope["path_params"]), scope["app"] = time.perf_counter(), found, self
        try:
            response = await route.endpoint(Request(scope, receive))
        except Exception:
            _log.exception("%s %s failed", route.method, route.path)
            response = problem_response(BatchfeedError("batchfeed has a bug; the server's log has the details"))
        await send_response(response, scope, send)
        metrics.note_request(route, response.status_code, time.perf_counter() - began)


def create_app(
    service: Service, allowance: BodyAllowance, gate: Gate, workers: Workers, data_root: DataRoot, sources: Sources
) -> FastAPI:
    app = App(
        title="batchfeed",
        openapi_url=None,
        redirect_slashes=False,
        exception_handlers={HTTPException: _no_route},
        telemetry={"tracing": False, "metrics": False, "logs": False},
    )
    # Starlette's own state finds each of these only after a failed lookup.
    app.state = SimpleNamespace(  # type: ignore[assignment]
        service=service,
        limits=service.limits,
        allowance=allowance,
        gate=gate,
        workers=workers,
        waiting=Counter(),
        data_root=data_root,
        readers=Readers(service.catalog, data_root.open, service.limits),
        sources=sources,
    )
    for route in ROUTES:
        app.add_route(route.path, route.endpoint, methods=[route.method])
    return app
