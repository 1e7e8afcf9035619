"""Plain HTTP, with nothing of the client in it."""

import http.client
import json
from contextlib import closing
from typing import NamedTuple

SAFETENSORS = "application/vnd.safetensors"


class Answer(NamedTuple):
    status: int
    headers: http.client.HTTPMessage
    body: bytes

    @property
    def json(self):
        return json.loads(self.body)

    @property
    def problem(self):
        assert self.headers["content-type"] == "application/problem+json"
        assert self.json["status"] == self.status
        return self.status, self.json["code"]


class Http:
    def __init__(self, port, container):
        self.port, self.container = port, container

    def begin(self, method, path, body=None, **headers):
        """Send a request, and give its connection without waiting for the answer."""
        if not path.startswith("/"):
            path = f"/v1/queues/{path}{'&' if '?' in path else '?'}container={self.container}"
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)
        body = json.dumps(body) if isinstance(body, dict | list) else body
        connection.request(method, path, body, {key.replace("_", "-"): value for key, value in headers.items()})
        return connection

    @staticmethod
    def finish(connection):
        with closing(connection), connection.getresponse() as response:
            return Answer(response.status, response.headers, response.read())

    def __call__(self, method, path, body=None, **headers):
        return self.finish(self.begin(method, path, body, **headers))
