"""What the API's description says beyond the routes' signatures."""

import inspect
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from pydantic import BaseModel, BeforeValidator

from batchfeed import errors
from batchfeed.errors import BatchfeedError
from batchfeed.schema.base import NAME_SCHEMA
from batchfeed.server import examples
from batchfeed.server.documents import Problem
from batchfeed.server.route import Route
from batchfeed.wire import json, problems, safetensors

Responses = dict[int | str, dict[str, Any]]

FILE = {"schema": {"type": "string", "format": "binary"}}
OR_SAFETENSORS: Responses = {200: {"content": {safetensors.MEDIA_TYPE: FILE}}}

_ERRORS = sorted((getattr(errors, name) for name in errors.__all__), key=lambda kind: kind.status)
_PROBLEM = {problems.MEDIA_TYPE: {"schema": {"$ref": "#/components/schemas/Problem"}}}
_TAGS = {
    "queues": "First create a queue.",
    "records": "Then enqueue records, and dequeue them as batches.",
    "inputs": "Preprocessing, augmentation, and the statistics that they need.",
    "producers": "A named producer may resend an enqueue, and go on after a restart.",
    "consumers": "A consumer fetches numbered steps and acknowledges them, so that no record is lost.",
    "subscriptions": "Each subscription gets every record. Read through one with `?subscription=`.",
    "rollouts": "A paced queue gives a ticket for each group, and so bounds how stale a group can be.",
    "readers": "A reader turns a queue of work items, such as file names, into records.",
    "sources": "A source fills a queue from files on the server.",
    "mixes": "A mix merges queues by weight into a new queue.",
    "status": "Health and monitoring.",
}
TAGS = [{"name": name, "description": description} for name, description in _TAGS.items()]


def _meaning(kind: type[BatchfeedError]) -> str:
    text = "A bug, or a refusal by the store." if kind is BatchfeedError else inspect.getdoc(kind) or ""
    return " ".join(text.split())


INTRODUCTION = """Shared queues that turn variable-length records into shuffled, padded batches.

The examples work from top to bottom: run each of a route's examples, and leave the deletions for last, in reverse.
`resume` needs your queue's incarnation, and a source needs `--data-root`. An unknown query parameter is refused.

Tensors come as JSON, where bytes that are not text are `{"b64": "..."}`, or as safetensors with
`Accept: application/vnd.safetensors`. The manual's page "Wire format" describes both.

Errors are RFC 9457 problem documents, and programs should look at their `code`. Two are part of every training loop:
after **408**, call again; at **410** no more data comes, and `code` tells the clean end from a producer's failure.
A wrong method gets `invalid_argument` with 405, and headers that are too large get `too_large` with 431.

| Status | `code` | Means |
|---|---|---|
""" + "\n".join(f"| {kind.status} | `{kind.code}` | {_meaning(kind)} |" for kind in _ERRORS)


def raises(*kinds: type[BatchfeedError]) -> Responses:
    """For a route's `responses`."""
    meanings = defaultdict(list)
    for kind in kinds:
        meanings[kind.status].append(f"`{kind.code}`: {_meaning(kind)}")
    return {status: {"description": "\n\n".join(each), "content": _PROBLEM} for status, each in meanings.items()}


COMMON_PROBLEMS = raises(errors.Unavailable, BatchfeedError) | {
    "4XX": {"description": "Any other code of the table at the top.", "content": _PROBLEM}
}
END_OR_TIMEOUT = raises(errors.DeadlineExceeded, errors.OutOfRange, errors.ProducerFailed)


def or_created(model: type[BaseModel]) -> Responses:
    """For a route that creates a thing, or attaches to an equal one."""
    created = {"description": "Created", "model": model}
    return {200: {"description": "Attached"}, 201: created, **raises(errors.SpecMismatch)}


def described_as(model: Any) -> BeforeValidator:
    """For a body whose own type does not show all that it takes."""
    return BeforeValidator(lambda body: body, json_schema_input_type=model)


def raw_body(model: type[BaseModel], others: dict[str, Any]) -> dict[str, Any]:
    """The `openapi_extra` of a route that reads its body itself: as the model in JSON, or in other media types."""
    content = {json.MEDIA_TYPE: {"schema": model.model_json_schema()}, **others}
    return {"requestBody": {"required": True, "content": content}}


def _parameters(route: Route, query: dict[str, Any]) -> list[dict[str, Any]]:
    """Those of a `QueueCall`, which FastAPI does not see."""
    in_path = [{"name": name, "in": "path", "required": True, "schema": NAME_SCHEMA} for name in route.param_convertors]
    return in_path + [
        {"name": name, "in": "query", "required": route.query[name].is_required(), "schema": schema}
        | {"description": schema.pop("description", "")}
        for name, schema in query["properties"].items()
    ]


def complete(description: dict[str, Any], routes: Sequence[Route]) -> dict[str, Any]:
    """Add roles and examples to FastAPI's description, and put it in the order in which the routes are used."""
    paths, schemas = description["paths"], description["components"]["schemas"]
    schemas["Problem"] = Problem.model_json_schema()
    for route in routes:
        if not route.include_in_schema:
            continue
        operation = paths[route.path][route.method.lower()]
        operation["summary"], _, text = route.description.partition("\n\n")
        roles = ", ".join(f"`{role}`" for role in dict.fromkeys((*route.roles, "admin")))
        operation["description"] = f"{text}\n\n{f'Roles: {roles}.' if route.roles else 'Needs no token.'}".strip()
        # Any one entry will do. The empty one is for a server that has no tokens.
        operation["security"] = [*({"token": [role]} for role in route.roles), {}] if route.roles else []
        if route.query_model:
            operation["parameters"] = _parameters(route, route.query_model.model_json_schema())
        for parameter in operation.get("parameters", ()):
            schema = parameter["schema"].pop("anyOf", [{}])[0] | parameter["schema"]  # A query cannot spell null.
            parameter["schema"] = {key: value for key, value in schema.items() if value is not None}
        examples.add_to(operation)
    tag_of = {route.path: route.tags[0] for route in routes if route.tags}
    description["paths"] = {path: paths[path] for tag in _TAGS for path in paths if tag_of[path] == tag}
    _mend_schemas(description)
    return description


def _mend_schemas(node: Any) -> None:
    """Spell what pydantic and FastAPI leave in a form that client generators misread."""
    if isinstance(node, dict):
        if "array" in node.get("type", ()):
            node.setdefault("items", {})
        for given, bound in (("ge", "minimum"), ("le", "maximum")):
            if (value := node.pop(given, node.get(bound))) is not None and float(value).is_integer():
                # FastAPI makes a bound a float, which rounds the greatest 64-bit integers up.
                node[bound] = int(value) - (value in (2**63, 2**64))
    for child in node.values() if isinstance(node, dict) else node if isinstance(node, list) else ():
        _mend_schemas(child)
