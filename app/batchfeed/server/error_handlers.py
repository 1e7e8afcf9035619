"""Every refusal is a problem document."""

from collections.abc import Mapping, Sequence
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError

from batchfeed.errors import BatchfeedError, InvalidArgument, NotFound
from batchfeed.schema.base import brief
from batchfeed.server.responses import JsonResponse
from batchfeed.server.route import Route
from batchfeed.wire import problems

BUG = "batchfeed has a bug; the server's log has the details"


def problem_response(error: BatchfeedError, status: int | None = None, **headers: str) -> Response:
    if error.status == 401:
        headers["www-authenticate"] = 'Bearer realm="batchfeed"'
    return JsonResponse(problems.document(error, status), status or error.status, headers, problems.MEDIA_TYPE)


def add_error_handlers(app: FastAPI, routes: Sequence[Route]) -> None:
    @app.exception_handler(BatchfeedError)
    async def refused(request: Request, error: BatchfeedError) -> Response:
        return problem_response(error)

    @app.exception_handler(RequestValidationError)
    async def invalid(request: Request, error: RequestValidationError) -> Response:
        causes = dict.fromkeys(map(_describe, error.errors()[:5]))  # Two dependencies may read one parameter.
        return problem_response(InvalidArgument("; ".join(causes)))

    @app.exception_handler(404)
    async def no_route(request: Request, error: Exception) -> Response:
        path = brief(request.scope["path"])
        return problem_response(NotFound(f"there is no route {path}; /openapi.json lists them"))

    @app.exception_handler(405)
    async def wrong_method(request: Request, error: Exception) -> Response:
        path = request.scope["path"]
        methods = ", ".join(route.method for route in routes if route.path_regex.match(path))
        refusal = InvalidArgument(f"{brief(path)} takes {methods}, not {request.method}")
        return problem_response(refusal, 405, allow=methods)


def _describe(error: Mapping[str, Any]) -> str:
    """FastAPI's own answer repeats the input, which may be huge or not valid in JSON."""
    place, *field = error["loc"]
    cause: str = error["msg"].removeprefix("Value error, ")
    if place == "query":
        return f"in the query, {field[0]}: {cause}" if field else f"in the query, {cause}"
    return cause
