"""Runs the application on uvicorn, and stops it promptly."""

import asyncio
import logging
import signal
import socket
import ssl
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import platformdirs
import uvicorn

from batchfeed.engine.registry import Service
from batchfeed.errors import InvalidArgument
from batchfeed.extras import need
from batchfeed.ingest.data_root import DataRoot
from batchfeed.ingest.mixes.registry import Mixes
from batchfeed.ingest.readers.registry import Readers
from batchfeed.ingest.sources.registry import Sources
from batchfeed.schema.limits import Limits
from batchfeed.server.app import create_app
from batchfeed.server.auth.origins import OriginGuard
from batchfeed.server.auth.tokens import Tokens
from batchfeed.server.bodies.budget import SMALLEST_BODY_BUDGET, BodyBudget
from batchfeed.server.bodies.workers import Workers
from batchfeed.server.connections import GuardedConnection, IdleConnections
from batchfeed.server.default_folder import listen_and_choose
from batchfeed.server.garbage import FullCollections
from batchfeed.server.listener import Binding, allow_many_files, load_certificate
from batchfeed.server.resources import Resources
from batchfeed.server.stream.connection import StreamConnection
from batchfeed.storage.allocator import keep_freed_memory
from batchfeed.storage.budget import Budget, available_memory
from batchfeed.storage.folder.storage import FolderStorage

_log = logging.getLogger("batchfeed")

# Above the 600 s for which some load balancers reuse a connection, so that a request does not race its closing.
KEEP_ALIVE_SECONDS = 650
# At shutdown, a connection still sending or receiving after this long is cut.
_GRACE_SECONDS = 0.7
# Connections may take this share of the open files. The rest is for journals, sources and the store.
_CONNECTIONS_SHARE = 0.9
_LEAST_WORKER_BYTES = 2**29


@dataclass(frozen=True)
class Settings:
    host: str
    port: int
    data_dir: Path | None = None
    max_memory: int | None = None
    max_disk: int | None = None
    allow_anonymous: bool = False
    allow_hosts: Sequence[str] = ()
    token: str | None = field(default=None, repr=False)
    token_file: Path | None = None
    tls_cert: Path | None = None
    tls_key: Path | None = None
    data_root: Path | None = None
    data_urls: Sequence[str] = ()
    store: str | None = field(default=None, repr=False)
    keep_alive: int = KEEP_ALIVE_SECONDS
    limits: Limits = field(default_factory=Limits)


class Server(uvicorn.Server):
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._tokens = Tokens(settings.token, settings.token_file)
        self._tls = _tls_context(settings)
        self._binding = Binding.resolve(settings.host, settings.port)
        self._check_exposure()
        self._listener: socket.socket | None = None
        if not settings.store and not settings.data_dir:
            self._listener, folder = listen_and_choose(platformdirs.user_state_path("batchfeed"), self._binding)
            self._settings = settings = replace(settings, data_dir=folder)
        origins = OriginGuard(settings.host, settings.allow_hosts)
        limits = _within_file_limit(settings.limits)
        max_memory = settings.max_memory or available_memory() // 2
        self.service = _service(settings, max_memory, limits)
        data_root = DataRoot(settings.data_root, settings.data_urls)
        self.resources = Resources(
            service=self.service,
            limits=limits,
            tokens=self._tokens,
            origins=origins,
            body_budget=BodyBudget(max(SMALLEST_BODY_BUDGET, max_memory // 4)),
            workers=Workers(max(_LEAST_WORKER_BYTES, available_memory() // 4)),
            data_root=data_root,
            readers=Readers(self.service.catalog, data_root.open, limits),
            sources=Sources(self.service, data_root),
            mixes=Mixes(self.service),
        )
        idle = IdleConnections()
        super().__init__(
            uvicorn.Config(
                create_app(self.resources),
                loop="uvloop" if find_spec("uvloop") else "asyncio",
                http=partial(GuardedConnection, limits, idle),  # type: ignore[arg-type]
                ws=partial(StreamConnection, self.resources, idle),  # type: ignore[arg-type]
                workers=1,
                lifespan="off",
                log_config=None,
                log_level="warning",
                access_log=False,
                proxy_headers=False,
                server_header=False,
                timeout_keep_alive=settings.keep_alive,
                timeout_graceful_shutdown=1,
            )
        )
        # uvicorn warns of each malformed request, with which anyone could fill the log.
        logging.getLogger("uvicorn.error").setLevel(logging.ERROR)

    def _check_exposure(self) -> None:
        if self._binding.is_loopback:
            return
        if not self._tokens and not self._settings.allow_anonymous:
            raise InvalidArgument(
                f"on {self._settings.host!r}, anyone who can reach this machine could read and delete every queue; "
                "set BATCHFEED_TOKEN or --token-file, or add --allow-anonymous if its network is trusted"
            )
        if self._tokens and self._tls is None:
            _log.warning("tokens cross the network unencrypted; add --tls-cert, unless a proxy in front has TLS")

    def run(self, sockets: list[socket.socket] | None = None) -> None:
        keep_freed_memory()
        super().run(sockets)

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        if hasattr(signal, "SIGHUP"):
            asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, self._reload)
        try:
            await self.service.start()
            listener = self._listener or self._binding.listen(self.config.backlog)
            if self.service.peers is not None:
                await self.service.peers.announce(f"{socket.gethostname()} {listener.getsockname()[:2]}")
        except BaseException:
            await self.service.aclose()
            raise
        if not self._settings.store:
            _log.info("keeping durable queues in %s", self._settings.data_dir)
        self.config.ssl = self._tls
        await super().startup([listener])
        self._collections = FullCollections()
        host, port = listener.getsockname()[:2]
        self.url = f"{'https' if self._tls else 'http'}://{f'[{host}]' if ':' in host else host}:{port}"
        _log.info("serving on %s", self.url)

    async def main_loop(self) -> None:
        async with self.resources.sources.running(), self.resources.mixes.running():
            await super().main_loop()

    async def on_tick(self, counter: int) -> bool:
        self._collections.collect_if_grown(len(self.server_state.connections))
        return await super().on_tick(counter)

    def _reload(self) -> None:
        """A restart would lose the queues that are in memory, so tokens and certificates change without one."""
        if not self._settings.token_file and not self._tls:
            _log.info("ignored SIGHUP: there is no token file or certificate to read again")
        if self._settings.token_file:
            self._tokens.reload()
        if self._tls and self._settings.tls_cert:
            try:
                load_certificate(self._tls, self._settings.tls_cert, self._settings.tls_key)
            except InvalidArgument as error:
                _log.error("%s; the earlier certificate stays in use", error)
            else:
                _log.info("read the certificate again")

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        # uvicorn waits for open requests before anything else, so the waiting ones must be woken first.
        self.service.stop()
        self.resources.body_budget.stop()
        self.resources.workers.stop()
        cutting = asyncio.get_running_loop().call_later(_GRACE_SECONDS, self._cut_connections)
        await super().shutdown(sockets)
        cutting.cancel()
        for (container, name), count in self.service.records_in_memory().items():
            _log.warning(
                "dropping the %d records of queue %r in container %r, which is not durable", count, name, container
            )
        await self.service.aclose()

    def _cut_connections(self) -> None:
        for connection in list(self.server_state.connections):
            connection.transport.abort()


def _service(settings: Settings, max_memory: int, limits: Limits) -> Service:
    if settings.store:
        need("valkey", "valkey", "--store")
        need("libvalkey", "valkey", "--store")
        from batchfeed.cluster.peers import ValkeyPeers
        from batchfeed.storage.valkey.storage import ValkeyStorage

        storage = ValkeyStorage(settings.store, Budget(max_memory))
        return Service(storage, limits, ValkeyPeers(storage))
    assert settings.data_dir is not None
    return Service(FolderStorage(settings.data_dir, Budget(max_memory), max_disk=settings.max_disk), limits)


def _tls_context(settings: Settings) -> ssl.SSLContext | None:
    if settings.tls_cert is None:
        if settings.tls_key is not None:
            raise InvalidArgument("--tls-key needs --tls-cert")
        return None
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    load_certificate(context, settings.tls_cert, settings.tls_key)
    return context


def _within_file_limit(limits: Limits) -> Limits:
    files = allow_many_files()
    if files is None or (most := int(files * _CONNECTIONS_SHARE)) >= limits.connections:
        return limits
    if "connections" in limits.model_fields_set:
        _log.warning("the system allows %d open files, so the limit on connections is %d", files, most)
    return limits.model_copy(update={"connections": most})
