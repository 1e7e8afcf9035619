"""Requests that schemathesis makes of the OpenAPI description, valid and not. FUZZ_SCALE=20 runs 20 times as many."""

import os

import pytest
import schemathesis
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi.checks import (
    content_type_conformance,
    response_schema_conformance,
    status_code_conformance,
)

import batchfeed as bf
from batchfeed.server.app import ROUTES
from tests.support.http import Http
from tests.support.server import ServerProcess
from tests.support.staging import TOKENS

DESCRIBED = [route for route in ROUTES if route.include_in_schema]
EXAMPLES = 8 * int(os.environ.get("FUZZ_SCALE", "1"))
CHECKS = [not_a_server_error, status_code_conformance, content_type_conformance, response_schema_conformance]
REQUEST = {"timeout": 30, "proxies": {"http": ""}}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    server = ServerProcess(tmp_path_factory.mktemp("data"), "--data-root", tmp_path_factory.mktemp("empty"))
    yield server
    server.stop()  # Fails if anything was logged with a traceback.


@pytest.fixture(scope="module")
def description(server):
    return schemathesis.openapi.from_dict(Http(server.port, None)("GET", "/openapi.json").json)


@pytest.fixture
def things(client, container, create, http):
    """One of everything, so that requests get further than `not_found`."""
    create(TOKENS).enqueue_many({"tokens": [[1] * (number % 5) for number in range(500)], "label": range(500)})
    client.create_queue("work", container=container, components=[bf.Component("x", "string")]).enqueue([b"item"])
    client.create_reader("q", "identity", container=container)
    assert http("PUT", "q/consumers/q", {"n": 2}).status == 201


def aim(case, container):
    case.path_parameters = dict.fromkeys(case.path_parameters or (), "q")
    query = {name: value for name, value in case.query.items() if "incarnation" not in name}
    known = {"container": container, "generation": 1, "rank": 0, "queue": "work"}
    case.query = query | {name: value for name, value in known.items() if name in query or name == "container"}


@pytest.mark.parametrize("route", DESCRIBED, ids=lambda route: f"{route.method} {route.path}")
def test_no_request_breaks_the_server_or_its_description(server, description, things, container, route):
    operation = description[route.path][route.method]
    modes = schemathesis.GenerationMode

    @settings(max_examples=EXAMPLES, phases=[Phase.generate])
    @given(st.one_of([operation.as_strategy(generation_mode=mode) for mode in modes]), st.integers(0, 3))
    def send(case, aimless):
        case.query = dict(case.query or {})
        if aimless < 3:
            aim(case, container)
        if "timeout" in route.query:
            case.query["timeout"] = 0
        case.call_and_validate(server.url, checks=CHECKS, **REQUEST)

    send()
