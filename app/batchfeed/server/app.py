"""The FastAPI application."""

from functools import cache
from importlib.metadata import version
from typing import Any

from fastapi import FastAPI
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from batchfeed.errors import BatchfeedError, InvalidArgument, NotFound
from batchfeed.schema.base import brief
from batchfeed.server import delivery_routes, dequeue_routes, enqueue_routes, queue_routes
from batchfeed.server.allowance import BodyAllowance
from batchfeed.server.documents import Health
from batchfeed.server.exchange import json_response, problem_response
from batchfeed.server.queries import Query
from batchfeed.server.routing import Routes, describe
from batchfeed.service.registry import Service

VERSION = version("batchfeed")

_routes = Routes("server")


@_routes.add("GET", "/healthz", {200: [Health]})
async def health(request: Request, query: Query) -> Response:
    """Say that the server is up"""
    return json_response(Health(status="ok", version=VERSION))


ROUTES = [*enqueue_routes.routes, *dequeue_routes.routes, *queue_routes.routes, *delivery_routes.routes, *_routes]


@cache
def _description() -> dict[str, Any]:
    summary = "Shared queues that turn variable-length records into shuffled, padded batches."
    return describe(ROUTES, {"title": "batchfeed", "version": VERSION, "description": summary})


class _App(FastAPI):
    def openapi(self) -> dict[str, Any]:
        return _description()


async def _no_route(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    path = request.scope["path"]
    if error.status_code != 405:
        return problem_response(NotFound(f"there is no route {brief(path)}; /openapi.json lists them"))
    methods = ", ".join(route.method for route in ROUTES if route.matches(path)) or "GET"
    response = problem_response(InvalidArgument(f"{brief(path)} takes {methods}, not {request.method}"), 405)
    response.headers["allow"] = methods
    return response


async def _unexpected(request: Request, error: Exception) -> Response:
    return problem_response(BatchfeedError("batchfeed has a bug; the server's log has the details"))


def create_app(service: Service, allowance: BodyAllowance) -> FastAPI:
    app = _App(
        title="batchfeed",
        redoc_url=None,
        redirect_slashes=False,
        exception_handlers={HTTPException: _no_route, Exception: _unexpected},
        telemetry={"tracing": False, "metrics": False, "logs": False},
    )
    app.state.service, app.state.allowance = service, allowance
    for route in ROUTES:
        app.add_route(route.path, route.endpoint, methods=[route.method])
    return app
