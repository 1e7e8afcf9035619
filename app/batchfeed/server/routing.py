"""Declares routes, and describes them in OpenAPI.

Handlers read their own query and body. That halves the cost of a request against typed FastAPI parameters, and lets a
body from `curl -d` be read as JSON; the description is built from the same models.
"""

import inspect
import re
from collections import Counter
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, TypeVar, get_type_hints

from pydantic import BaseModel
from pydantic.json_schema import JsonSchemaMode, models_json_schema
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import compile_path

from batchfeed.engine.queue import QueueService
from batchfeed.engine.registry import Service
from batchfeed.errors import BatchfeedError
from batchfeed.schema.base import NAME_PATTERN, check_name
from batchfeed.server import access
from batchfeed.server.documents import EnqueueRequest, Problem
from batchfeed.server.exchange import TFRECORD_MEDIA_TYPE, limits_of, problem_response
from batchfeed.server.queries import Query, QueueQuery, WaitingQuery
from batchfeed.server.tokens import Role
from batchfeed.wire import json, problems, safetensors

Model = type[BaseModel]
Handler = TypeVar("Handler", bound=Callable[[Request, Any], Awaitable[Response]])

_SCHEMAS = "#/components/schemas/{model}"
_FILE = {"schema": {"type": "string", "format": "binary"}}
_BINARY, _TFRECORD = {safetensors.MEDIA_TYPE: _FILE}, {TFRECORD_MEDIA_TYPE: _FILE}


def service_of(request: Request) -> Service:
    service: Service = request.app.state.service
    return service


async def queue_of(request: Request, query: QueueQuery) -> QueueService:
    return await service_of(request).queue(query.container, request.path_params["name"], query.incarnation)


@dataclass(frozen=True)
class Route:
    method: str
    path: str
    tag: str
    handler: Callable[[Request, Any], Awaitable[Response]]
    query: type[Query]
    body: Model | None
    answers: Mapping[int, Sequence[Model]]
    binary: bool
    roles: tuple[Role, ...]  # Any one will do. With none, the route is public.
    checks_containers: bool

    @cached_property
    def pattern(self) -> re.Pattern[str]:
        return compile_path(self.path)[0]

    async def endpoint(self, request: Request) -> Response:
        try:
            request.app.state.gate.admit(request, self.roles)
            for what, name in request.path_params.items():
                check_name(name, what)
            query = self.query.read(request.scope["query_string"])
            if self.roles and (not self.checks_containers or "container" in query.model_fields_set):
                access.require(request, query.container)
            if n := query.__dict__.get("n"):
                limits_of(request).check_size("batch_records", n, "n")
            if isinstance(query, WaitingQuery):
                return await self._as_waiter(request, query)
            return await self.handler(request, query)
        except BatchfeedError as error:
            return problem_response(error)

    async def _as_waiter(self, request: Request, query: WaitingQuery) -> Response:
        """Each route of each queue has its own count, so that no crowd of trainers can lock out a producer."""
        waiting: Counter[object] = request.app.state.waiting
        line = self.path, query.container, request.path_params.get("name")
        limits_of(request).check_room("waiters", waiting[line])
        waiting[line] += 1
        try:
            return await self.handler(request, query)
        finally:
            waiting[line] -= 1
            if not waiting[line]:
                del waiting[line]


class Routes(list[Route]):
    def __init__(self, tag: str) -> None:
        self._tag = tag

    def add(
        self,
        method: str,
        path: str,
        answers: Mapping[int, Sequence[Model]],
        body: Model | None = None,
        binary: bool = False,
        role: Role | tuple[Role, ...] | Literal["public"] = "admin",
        checks_containers: bool = False,
    ) -> Callable[[Handler], Handler]:
        """`binary` says that the tensors, in the body if there is one and else in the answer, may be safetensors.

        A token needs `role`, or one of several, and the query's container. With `checks_containers` the handler works
        on other containers than that, and must put each through `access.require` or `access.may_see`.
        """
        roles = () if role == "public" else (role,) if isinstance(role, str) else role

        def register(handler: Handler) -> Handler:
            query = get_type_hints(handler)["query"]
            self.append(Route(method, path, self._tag, handler, query, body, answers, binary, roles, checks_containers))
            return handler

        return register


def describe(routes: Sequence[Route], info: dict[str, str]) -> dict[str, Any]:
    answers = [model for route in routes for models in route.answers.values() for model in models]
    models: list[Model] = [Problem, *answers, *(route.body for route in routes if route.body)]
    mode: JsonSchemaMode = "validation"
    _, schemas = models_json_schema([(model, mode) for model in models], ref_template=_SCHEMAS)
    paths: dict[str, dict[str, Any]] = {}
    for route in routes:
        paths.setdefault(route.path, {})[route.method.lower()] = _operation(route)
    components = {"schemas": schemas["$defs"], "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}}}
    return {"openapi": "3.1.0", "info": info, "paths": paths, "components": components}


def _operation(route: Route) -> dict[str, Any]:
    summary, _, description = (inspect.getdoc(route.handler) or "").partition("\n\n")
    responses: dict[str, Any] = {}
    for status, models in route.answers.items():
        responses[str(status)] = {"description": "Created" if status == 201 else "Done"}
        if models:
            responses[str(status)]["content"] = _content(models) | (_BINARY if route.binary and not route.body else {})
    for statuses in ("4XX", "503"):
        responses[statuses] = {"description": "A problem", "content": _content([Problem], problems.MEDIA_TYPE)}
    operation = {
        "operationId": route.handler.__name__,
        "tags": [route.tag],
        "summary": summary,
        "description": description,
        "parameters": _parameters(route),
        "responses": responses,
        # The empty choice is for a server that has no tokens.
        "security": [*({"token": [role]} for role in route.roles), {}] if route.roles else [],
    }
    if route.body:
        lines = {json.LINES_MEDIA_TYPE: {"schema": {"type": "string"}, "example": '{"tokens": [5, 6], "label": 1}\n'}}
        others = (_BINARY if route.binary else {}) | (lines | _TFRECORD if route.body is EnqueueRequest else {})
        operation["requestBody"] = {"content": _content([route.body]) | others}
    return operation


def _content(models: Sequence[Model], media_type: str = json.MEDIA_TYPE) -> dict[str, Any]:
    references = [{"$ref": _SCHEMAS.format(model=model.__name__)} for model in models]
    return {media_type: {"schema": references[0] if len(references) == 1 else {"anyOf": references}}}


def _parameters(route: Route) -> list[dict[str, Any]]:
    name_schema = {"type": "string", "pattern": f"^{NAME_PATTERN}$"}
    parameters: list[dict[str, Any]] = [
        {"name": name, "in": "path", "required": True, "schema": name_schema}
        for name in re.findall(r"{(\w+)}", route.path)
    ]
    query = route.query.model_json_schema()
    for name, schema in query["properties"].items():
        # In a query, an optional value is left out; it is never null.
        schema |= schema.pop("anyOf", [{}])[0]
        description = schema.pop("description", "")
        schema = {key: value for key, value in schema.items() if value is not None}
        required = name in query.get("required", ())
        parameters.append(
            {"name": name, "in": "query", "required": required, "description": description, "schema": schema}
        )
    return parameters
