"""HTTP byte by byte, for what no library would send."""

import http.client
import io
import socket
from types import SimpleNamespace

from tests.support.http import Answer


def connect(server, data=b""):
    connection = socket.create_connection(("127.0.0.1", server.port), timeout=30)
    connection.sendall(data)
    return connection


def answer_on(connection, method="GET"):
    """Reads nothing of the answer after it."""
    reader = SimpleNamespace(makefile=lambda mode: io.BufferedReader(connection.makefile(mode, 0), 1))
    with http.client.HTTPResponse(reader, method=method) as response:
        response.begin()
        return Answer(response.status, response.headers, response.read())
