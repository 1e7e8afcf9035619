"""What the HTTP backend needs of an HTTP library."""

import errno
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol
from urllib.parse import urlsplit

from batchfeed.errors import InvalidArgument, Unavailable
from batchfeed.protocol import DEFAULT_PORT
from batchfeed.records.rows import Bytes

CONNECT_SECONDS = 10.0
# Well below the server's keep-alive time.
REUSE_SECONDS = 30.0


@dataclass(frozen=True)
class Address:
    scheme: str
    host: str
    port: int
    prefix: str

    @classmethod
    def parse(cls, url: str) -> "Address":
        try:
            parts = urlsplit(url if "://" in url else f"http://{url}")
            default_port = {"http": 80 if "://" in url else DEFAULT_PORT, "https": 443}[parts.scheme]
            if parts.hostname and not (parts.username or parts.query) and url.isprintable() and " " not in url:
                return cls(parts.scheme, parts.hostname, parts.port or default_port, parts.path.rstrip("/"))
        except (ValueError, KeyError):
            pass
        raise InvalidArgument(f"the server's URL must look like http://127.0.0.1:{DEFAULT_PORT}, with no credentials")

    def __str__(self) -> str:
        return f"{self.scheme}://{f'[{self.host}]' if ':' in self.host else self.host}:{self.port}{self.prefix}"


class Request(NamedTuple):
    method: str
    target: str
    headers: Mapping[str, str]
    body: Sequence[memoryview]
    read_timeout: float


class Response(NamedTuple):
    status: int
    body: Bytes  # Writable, and owned by the caller.


class Transport(Protocol):
    """Sends a request once. It never resends, and every failure to get an answer is `Unavailable`."""

    address: Address

    async def send(self, request: Request) -> Response: ...

    async def close(self) -> None: ...


def unreachable(address: Address, error: BaseException) -> Unavailable:
    hint = "; is `batchfeed serve` running?" if getattr(error, "errno", None) == errno.ECONNREFUSED else ""
    return Unavailable(f"no answer from {address}: {type(error).__name__}: {str(error)!r}{hint}")
