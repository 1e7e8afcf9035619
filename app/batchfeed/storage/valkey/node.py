"""One Valkey server: its connections, and what it can promise of a write."""

import asyncio
import math
import re
import ssl
import time
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from functools import partial
from typing import Any, NamedTuple

import libvalkey
from valkey.asyncio.connection import Connection, SSLConnection
from valkey.exceptions import ResponseError

from batchfeed.clock import listening_timeout
from batchfeed.errors import Unavailable
from batchfeed.records.rows import Buffer
from batchfeed.storage.valkey.address import Host, StoreAddress

Arguments = tuple[Any, ...]

_CONNECT_SECONDS = 2.0
# A store that says nothing for this long, and for as long again as its bytes should take, is taken for dead.
_ANSWER_SECONDS = 5.0
_SLOWEST_BYTES_PER_SECOND = 2 * 2**20
_SAFE_MILLISECONDS = 3000
_REPLICA_MILLISECONDS = 1500
_FACTS_SECONDS = 1.0
_MAX_CONNECTIONS = 64
_READ_BYTES = 2**20
_REPLICATION = ("INFO", "replication")
_ONLINE_REPLICA = re.compile(r"(.*),state=online,offset=(\d+)")


class Framed(NamedTuple):
    """A command's last arguments, already in the store's protocol. The packer would take longer than all the rest."""

    arguments: int
    pieces: Sequence[Buffer]


class NotSafe(ConnectionError):
    """A write was made, but has not reached the disk or the replicas."""


class NotSynced(NotSafe):
    """The store does not write its file out, so a resend would only wait as long again."""


class _File(NamedTuple):
    """What the append-only file is worth to a durable write."""

    waits: Sequence[Arguments] = ()  # The commands that return once a write is in it.
    flaw: str | None = None  # Why it does not count, if it does not.


class _Connection(Connection):
    async def disconnect(self, nowait: bool = False) -> None:
        """At once. An orderly close stays open until the store has read all or, under TLS, answered."""
        if self._writer is not None:
            self._writer.transport.abort()
        await super().disconnect(nowait=True)


class _TlsConnection(_Connection, SSLConnection):
    """The certificate must be for one of `names`. A node's connections share that list, and keep the match first."""

    def __init__(self, names: list[str], **options: Any) -> None:
        super().__init__(**options)
        self._names = names
        self._name = names[0]

    def _connection_arguments(self) -> Mapping[str, Any]:
        return {**super()._connection_arguments(), "server_hostname": self._name}

    async def _connect(self) -> None:
        for name in tuple(self._names):
            self._name = name
            try:
                await super()._connect()  # type: ignore[no-untyped-call]
            except ssl.SSLCertVerificationError as error:
                failure = error
            else:
                self._names.sort(key=name.__ne__)
                return
        raise failure


class Node:
    def __init__(self, address: StoreAddress, host: Host) -> None:
        self.host = host
        self._address = address
        self._idle: list[Connection] = []
        self._busy: set[Connection] = set()
        self._is_closed = False
        self._turns = asyncio.Semaphore(_MAX_CONNECTIONS)
        self._tls_names = address.names_for(host)
        self._file, self._file_until = _File(), 0.0
        self._has_replicas = False
        self._replicas_expected = 0
        self._expected_until: float | None = None
        # Replicas that have missed a wait, each with the offsets that it must pass to be waited for again.
        self._lagging: dict[str, range] = {}

    def connection(self) -> Connection:
        make = partial(_TlsConnection, self._tls_names) if self._address.tls else _Connection
        return make(
            host=self.host.name,
            port=self.host.port,
            socket_timeout=None,
            socket_connect_timeout=_CONNECT_SECONDS,
            socket_read_size=_READ_BYTES,
            **self._address.options,
        )

    async def ask(self, *arguments: Any) -> Any:
        [reply] = await self.send([arguments])
        if isinstance(reply, ResponseError):
            raise reply
        return reply

    async def info(self, *sections: str) -> dict[str, str]:
        return _parse_info(await self.ask("INFO", *sections))

    async def send(
        self, commands: Sequence[Arguments], *, safe: bool | None = False, reply_bytes: int = 0
    ) -> list[Any]:
        """One pipeline. The error of a command stands in place of its reply.

        `safe` is a queue's `durable`. With True the writes reach the file and every replica, or `NotSafe` is raised.
        With None they reach every replica that keeps up. With False nothing is waited for.
        """
        file = await self.check_can_be_durable() if safe else _File()
        async with self._borrow() as connection:
            if safe is False:
                return await _exchange(connection, commands, reply_bytes)
            # Asked after the writes and each time, so that a replica that has only just connected is not missed.
            replies = await _exchange(connection, [*commands, _REPLICATION, *file.waits], reply_bytes)
            replication, *synced = replies[len(commands) :]
            is_replicated = await self._wait_for_replicas(connection, _parse_info(replication), strict=bool(safe))
        if not all(isinstance(reply, list) and reply[0] for reply in synced):
            self._file_until = 0.0
            raise NotSynced(f"a write to {self.host} did not reach its disk in time; is its appendfsync set to no?")
        if safe and (not is_replicated or (file.flaw and not self._has_replicas)):
            raise NotSafe(f"a write to {self.host} did not reach its replicas in time")
        return replies[: len(commands)]

    async def _wait_for_replicas(self, connection: Connection, info: dict[str, str], strict: bool) -> bool:
        """Whether they all have the connection's writes. Unless `strict`, one that is known to lag is left out."""
        replicas = _replicas(info)
        self._has_replicas = bool(replicas)
        self._lagging = {name: gap for name, gap in self._lagging.items() if replicas.get(name, -1) in gap}
        if not (wanted := len(replicas) + (0 if strict else self._just_gone(len(replicas)) - len(self._lagging))):
            return True
        milliseconds = _SAFE_MILLISECONDS if strict else _REPLICA_MILLISECONDS
        [reached] = await _exchange(connection, [("WAIT", wanted, milliseconds)])
        if isinstance(reached, int) and reached >= wanted:
            return True
        [later] = await _exchange(connection, [_REPLICATION])
        written = int(info["master_repl_offset"])
        self._lagging = {name: range(offset, written) for name, offset in _replicas(_parse_info(later)).items()}
        return False

    def _just_gone(self, connected: int) -> int:
        """How many replicas have only just disconnected. They may be back at once, or be about to take over."""
        if connected >= self._replicas_expected or time.monotonic() > (self._expected_until or math.inf):
            self._replicas_expected, self._expected_until = connected, None
        elif self._expected_until is None:
            self._expected_until = time.monotonic() + _REPLICA_MILLISECONDS / 1000
        return self._replicas_expected - connected

    @asynccontextmanager
    async def _borrow(self) -> AsyncIterator[Connection]:
        async with self._turns:
            if self._is_closed:
                raise Unavailable("the server is shutting down")
            connection = self._idle.pop() if self._idle else self.connection()
            self._busy.add(connection)
            try:
                yield connection
            except BaseException as error:
                await connection.disconnect()
                if isinstance(error, Exception):
                    await self._drop_idle()  # The idle ones have most likely met the same fate.
                raise
            else:
                self._idle.append(connection)
            finally:
                self._busy.discard(connection)

    async def check_can_be_durable(self) -> _File:
        """Raise `NotSafe` unless there is a replica, or a file that counts."""
        if time.monotonic() > self._file_until or (self._file.flaw and not self._has_replicas):
            info = await self.info()
            self._file, self._has_replicas = await self._look_at_file(info), bool(_replicas(info))
            self._file_until = time.monotonic() + _FACTS_SECONDS
        if self._file.flaw and not self._has_replicas:
            raise NotSafe(
                "a durable queue needs a store with a replica, or with appendonly yes and appendfsync always; "
                f"{self.host} has {self._file.flaw}"
            )
        return self._file

    async def _look_at_file(self, info: dict[str, str]) -> _File:
        if info.get("aof_enabled") != "1":
            return _File(flaw="neither")
        [reply] = await self.send([("CONFIG", "GET", "appendfsync")])
        setting = reply[1].decode() if isinstance(reply, list) and reply else None  # Hosted stores disable CONFIG.
        if version_of(info) >= (7, 2) and setting != "no":
            return _File(waits=[("WAITAOF", 1, 0, _SAFE_MILLISECONDS)])
        if setting is None:
            return _File(
                flaw="no replica, and a file whose appendfsync cannot be read: allow CONFIG GET, or use version 7.2"
            )
        return _File(flaw=None if setting == "always" else f"no replica, and appendfsync {setting}")

    async def aclose(self) -> None:
        """Let the requests under way end, each within its own time limit."""
        self._is_closed = True
        while self._busy:
            await asyncio.sleep(0.001)
        await self._drop_idle()

    async def _drop_idle(self) -> None:
        self._file_until = 0.0
        while self._idle:
            await self._idle.pop().disconnect()


def version_of(info: dict[str, str]) -> tuple[int, ...]:
    return tuple(int(part) for part in info["redis_version"].split(".")[:2])


def _parse_info(reply: bytes | ResponseError) -> dict[str, str]:
    if isinstance(reply, ResponseError):
        raise reply
    return dict(line.partition(":")[::2] for line in reply.decode(errors="replace").splitlines())


def _replicas(info: dict[str, str]) -> dict[str, int]:
    """The offset that each connected replica has confirmed."""
    found = (_ONLINE_REPLICA.match(value) for key, value in info.items() if key.startswith("slave"))
    return {match[1]: int(match[2]) for match in found if match}


async def _exchange(connection: Connection, commands: Sequence[Arguments], reply_bytes: int = 0) -> list[Any]:
    packed = [piece for command in commands for piece in _pack(command)]
    async with listening_timeout(_ANSWER_SECONDS + (sum(map(len, packed)) + reply_bytes) / _SLOWEST_BYTES_PER_SECOND):
        await connection.send_packed_command(packed, check_health=False)
        return [await _read(connection) for _ in commands]


def _pack(command: Arguments) -> list[Any]:
    if not isinstance(rest := command[-1], Framed):
        return [libvalkey.pack_command(command)]
    _, _, first = libvalkey.pack_command(command[:-1]).partition(b"\r\n")
    return [b"*%d\r\n%b" % (len(command) - 1 + rest.arguments, first), *rest.pieces]


async def _read(connection: Connection) -> Any:
    try:
        return await connection.read_response()
    except ResponseError as error:
        return error
