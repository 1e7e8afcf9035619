import jsonschema
import openapi_spec_validator
import pytest

from batchfeed.server.app import ROUTES


@pytest.fixture
def description(http):
    return http("GET", "/openapi.json").json


def check(description, schema, document):
    jsonschema.validate(document, schema | {"components": description["components"]})


def test_the_description_is_valid_and_has_every_route(description):
    openapi_spec_validator.validate(description)
    described = {(method.upper(), path) for path, methods in description["paths"].items() for method in methods}
    assert described == {(route.method, route.path) for route in ROUTES}


def test_examples_fit_their_schemas(description):
    schemas = [schema for schema in description["components"]["schemas"].values() if "examples" in schema]
    assert len(schemas) >= 8
    for schema in schemas:
        check(description, schema, schema["examples"][0])


def test_the_examples_work_and_the_answers_fit_their_schemas(http, description):
    for method, route, query in [
        ("put", "", ""), ("post", "/enqueue", ""), ("get", "/peek", ""), ("post", "/dequeue", ""),
        ("put", "/consumers/{id}", ""), ("get", "/producers/{id}", ""), ("post", "/close", ""),
        ("post", "/consumers/{id}/fetch", "?generation=1&step=0"), ("get", "", ""),
    ]:  # fmt: skip
        operation, body = description["paths"]["/v1/queues/{name}" + route][method], None
        if "requestBody" in operation:
            name = operation["requestBody"]["content"]["application/json"]["schema"]["$ref"].rpartition("/")[2]
            body = description["components"]["schemas"][name]["examples"][0]
        answer = http(method.upper(), "q" + route.format(id="c") + query, body)
        check(
            description,
            operation["responses"][str(answer.status)]["content"]["application/json"]["schema"],
            answer.json,
        )
