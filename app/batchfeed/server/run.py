"""Runs the application on uvicorn, and stops it promptly."""

import asyncio
import ipaddress
import logging
import os
import socket
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

import platformdirs
import uvicorn

from batchfeed.errors import InvalidArgument, Unavailable
from batchfeed.server.allowance import SMALLEST_ALLOWANCE, BodyAllowance
from batchfeed.server.app import create_app
from batchfeed.service.registry import Service
from batchfeed.stores.budget import MemoryBudget, available_memory
from batchfeed.stores.folder import FolderStores

_log = logging.getLogger("batchfeed")

# Far above the time for which clients reuse a connection, so that a request does not race its closing.
_KEEP_ALIVE_SECONDS = 120
# At shutdown, a connection still sending or receiving after this long is cut.
_GRACE_SECONDS = 0.7


@dataclass(frozen=True)
class Settings:
    host: str
    port: int
    data_dir: Path | None = None
    max_memory: int | None = None
    allow_anonymous: bool = False


class Server(uvicorn.Server):
    def __init__(self, settings: Settings) -> None:
        max_memory = settings.max_memory or available_memory() // 2
        folder = settings.data_dir or platformdirs.user_state_path("batchfeed")
        self.service = Service(FolderStores(folder, MemoryBudget(max_memory), settings.data_dir is not None))
        self.allowance = BodyAllowance(max(SMALLEST_ALLOWANCE, max_memory // 4))
        self._settings = settings
        super().__init__(
            uvicorn.Config(
                create_app(self.service, self.allowance),
                loop="uvloop" if find_spec("uvloop") else "asyncio",
                http="httptools" if find_spec("httptools") else "h11",
                ws="none",
                workers=1,
                lifespan="off",
                log_config=None,
                log_level="warning",
                access_log=False,
                proxy_headers=False,
                server_header=False,
                timeout_keep_alive=_KEEP_ALIVE_SECONDS,
                timeout_graceful_shutdown=1,
            )
        )

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        try:
            family, address = _resolve(self._settings)
            await self.service.start()
            listener = _listen(family, address, self.config.backlog)
        except BaseException:
            await self.service.aclose()
            raise
        await super().startup([listener])
        host, port = listener.getsockname()[:2]
        self.url = f"http://[{host}]:{port}" if family == socket.AF_INET6 else f"http://{host}:{port}"
        _log.info("serving on %s", self.url)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        # uvicorn waits for open requests before anything else, so the parked ones must be woken first.
        self.service.stop()
        self.allowance.stop()
        cutting = asyncio.get_running_loop().call_later(_GRACE_SECONDS, self._cut_connections)
        await super().shutdown(sockets)
        cutting.cancel()
        await self.service.aclose()

    def _cut_connections(self) -> None:
        for connection in list(self.server_state.connections):
            connection.transport.abort()


def _resolve(settings: Settings) -> tuple[socket.AddressFamily, tuple[str, int]]:
    try:
        found = socket.getaddrinfo(settings.host, settings.port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise InvalidArgument(f"--host {settings.host!r} is not an address: {error}") from None
    family, _, _, _, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
    if not ipaddress.ip_address(address[0]).is_loopback and not settings.allow_anonymous:
        raise InvalidArgument(
            f"on {settings.host!r}, anyone who can reach this machine could read and delete every queue; "
            "add --allow-anonymous if its network is trusted"
        )
    return family, (str(address[0]), settings.port)


def _listen(family: socket.AddressFamily, address: tuple[str, int], backlog: int) -> socket.socket:
    try:
        listener = socket.create_server(address, family=family, backlog=backlog)
    except OSError as error:
        raise Unavailable(
            f"cannot listen on port {address[1]} of {address[0]}: {os.strerror(error.errno or 0)}"
        ) from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
