"""The public clients. They differ in their transport and runtime, and share the rest."""

import os
from collections.abc import Mapping, Sequence
from types import TracebackType
from typing import Any, Self, TypedDict, Unpack

from batchfeed.client.context import Cleanups, QueueContext
from batchfeed.client.mixes import AsyncMix, Mix, MixFields, RemoteMixes, Weights
from batchfeed.client.queues import AsyncQueue, Queue
from batchfeed.client.readers import AsyncReader, Reader
from batchfeed.client.retry import Retries
from batchfeed.client.runtime import Runtime, Tasks, Threads, run_blocking
from batchfeed.client.sources import AsyncSource, Files, RemoteSources, Source, SourceFields
from batchfeed.client.transport.base import Address, Transport
from batchfeed.client.transport.blocking_transport import BlockingTransport
from batchfeed.client.transport.http import HEARTBEAT_ANSWER_SECONDS, HttpBackend, HttpQueue
from batchfeed.client.transport.http_readers import ReaderOptions, list_readers, open_reader
from batchfeed.errors import InvalidArgument
from batchfeed.protocol import AUTOMATIC_PREFIX, DEFAULT_PORT, fresh_id
from batchfeed.schema.base import check_container, check_name
from batchfeed.schema.component import Component
from batchfeed.schema.mix import MixInfo
from batchfeed.schema.queue import QueueSpec
from batchfeed.schema.reader import ReaderInfo
from batchfeed.schema.rollouts import Pacing
from batchfeed.schema.source import SourceInfo
from batchfeed.schema.status import QueueInfo


class QueueFields(TypedDict, total=False):
    kind: str
    components: Sequence[Component | Mapping[str, Any]]
    component_types: Sequence[Any]
    shapes: Sequence[Sequence[int | None] | None] | None
    names: Sequence[str] | None
    features: Mapping[str, Any] | None
    sequence_features: Mapping[str, Any] | None
    capacity: int | None
    min_after_dequeue: int | None
    seed: int
    seed2: int
    max_bytes: int | None
    producers: int | None
    durable: bool | None
    shuffle_records: int | None
    fit_records: int
    subscriptions: Sequence[str] | None
    keep: bool
    pacing: Pacing | Mapping[str, Any] | None


class _Client:
    def __init__(
        self,
        url: str | None = None,
        *,
        token: str | None = None,
        ca_file: str | os.PathLike[str] | None = None,
        retry_for: float | None = None,
    ) -> None:
        """`url`, `token` and `ca_file` default to BATCHFEED_URL, BATCHFEED_TOKEN and BATCHFEED_CA_FILE.

        `ca_file` holds the PEM certificates to trust for an https URL, in place of the system's.

        A call that gets no answer is repeated for `retry_for` seconds: by default 60, or 5 if the server has never
        answered this client.
        """
        address = Address.parse(
            url or os.environ.get("BATCHFEED_URL") or f"http://127.0.0.1:{DEFAULT_PORT}",
            ca_file or os.environ.get("BATCHFEED_CA_FILE"),
        )
        token = (token or os.environ.get("BATCHFEED_TOKEN", "")).strip()
        if not (token.isascii() and token.isprintable()):
            raise InvalidArgument("the token must be printable ASCII")
        transport, self._runtime = self._io(address)
        self._server = HttpBackend(transport, token)
        self._heartbeats = HttpBackend(BlockingTransport(address), token, HEARTBEAT_ANSWER_SECONDS)
        self._retries = Retries(self._runtime, retry_for)
        self._cleanups = Cleanups()
        self._sources = RemoteSources(self._server, self._runtime, self._retries)
        self._mixes = RemoteMixes(self._server, self._retries)

    @staticmethod
    def _io(address: Address) -> tuple[Transport, Runtime]:
        raise NotImplementedError

    @property
    def url(self) -> str:
        return str(self._server.transport.address)

    async def _create(self, name: str | None, container: str | None, fields: QueueFields) -> QueueContext:
        # A generated name is made here, so that the request is safe to resend.
        place = check_container(container), check_name(name or fresh_id(AUTOMATIC_PREFIX))
        spec = QueueSpec.parse(fields)
        return self._context(await self._retries.run(lambda: self._server.create_queue(*place, spec)))

    async def _attach(self, name: str, container: str | None) -> QueueContext:
        place = check_container(container), check_name(name)
        return self._context(await self._retries.run(lambda: self._server.queue(*place)))

    def _context(self, queue: HttpQueue) -> QueueContext:
        return QueueContext(
            queue, self._runtime, self._retries, self._cleanups, HttpQueue(self._heartbeats, queue.identity)
        )

    async def _list(self, container: str | None) -> list[QueueInfo]:
        return await self._retries.run(lambda: self._server.list_queues(check_container(container)))

    async def _delete_container(self, container: str) -> None:
        await self._retries.run(lambda: self._server.delete_container(check_container(container)))

    async def _close(self) -> None:
        await self._cleanups.finish()
        await self._server.transport.close()
        await self._heartbeats.transport.close()

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.url!r})"


class Client(_Client):
    """A connection to a server. It pickles, survives a fork, and may be shared by threads."""

    @staticmethod
    def _io(address: Address) -> tuple[Transport, Runtime]:
        return BlockingTransport(address), Threads()

    def create_queue(
        self, name: str | None = None, *, container: str | None = None, **spec: Unpack[QueueFields]
    ) -> Queue:
        """Create a queue, or attach to one with an equal spec. Without a name it gets a fresh, generated one."""
        return Queue(run_blocking(self._create(name, container, spec)))

    def queue(self, name: str, *, container: str | None = None) -> Queue:
        """Attach to a queue that exists."""
        return Queue(run_blocking(self._attach(name, container)))

    def list_queues(self, *, container: str | None = None) -> list[QueueInfo]:
        return run_blocking(self._list(container))

    def create_reader(
        self, name: str, kind: str, *, container: str | None = None, **options: Unpack[ReaderOptions]
    ) -> Reader:
        """Create a reader, or attach to an equal one: identity, text_line, whole_file, fixed_length or tfrecord."""
        return Reader(
            run_blocking(open_reader(self._server, self._retries, name, container, {"kind": kind, **options}))
        )

    def reader(self, name: str, *, container: str | None = None) -> Reader:
        """Attach to a reader that exists."""
        return Reader(run_blocking(open_reader(self._server, self._retries, name, container)))

    def list_readers(self, *, container: str | None = None) -> list[ReaderInfo]:
        return run_blocking(list_readers(self._server, self._retries, container))

    def create_source(
        self, name: str, *, files: Files, queue: str, container: str | None = None, **spec: Unpack[SourceFields]
    ) -> Source:
        """Have the server read files below its data root into a queue, or attach to a source with an equal spec."""
        return Source(run_blocking(self._sources.create(name, container, files, queue, spec)))

    def source(self, name: str, *, container: str | None = None) -> Source:
        """Attach to a source that exists."""
        return Source(run_blocking(self._sources.attach(name, container)))

    def list_sources(self, *, container: str | None = None) -> list[SourceInfo]:
        return run_blocking(self._sources.infos(container))

    def create_mix(
        self, name: str, weights: Weights, *, container: str | None = None, **spec: Unpack[MixFields]
    ) -> Mix:
        """Have the server merge queues or subscriptions into a new queue, or attach to a mix with an equal spec."""
        run_blocking(self._mixes.create(name, container, weights, spec))
        return Mix(run_blocking(self._attach(name, container)), self._mixes)

    def mix(self, name: str, *, container: str | None = None) -> Mix:
        """Attach to a mix that exists."""
        run_blocking(self._mixes.info(name, container))
        return Mix(run_blocking(self._attach(name, container)), self._mixes)

    def list_mixes(self, *, container: str | None = None) -> list[MixInfo]:
        return run_blocking(self._mixes.infos(container))

    def delete_container(self, container: str) -> None:
        """Drop every queue, reader, source and mix of a container."""
        run_blocking(self._delete_container(container))

    def close(self) -> None:
        """Close idle connections. The client opens new ones if it is used again."""
        run_blocking(self._close())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        self.close()


class AsyncClient(_Client):
    """The twin of `Client`, whose methods are awaited."""

    @staticmethod
    def _io(address: Address) -> tuple[Transport, Runtime]:
        from batchfeed.client.transport.async_transport import AsyncTransport  # aiohttp is slow to import.

        return AsyncTransport(address), Tasks()

    async def create_queue(
        self, name: str | None = None, *, container: str | None = None, **spec: Unpack[QueueFields]
    ) -> AsyncQueue:
        return AsyncQueue(await self._create(name, container, spec))

    async def queue(self, name: str, *, container: str | None = None) -> AsyncQueue:
        return AsyncQueue(await self._attach(name, container))

    async def list_queues(self, *, container: str | None = None) -> list[QueueInfo]:
        return await self._list(container)

    async def create_reader(
        self, name: str, kind: str, *, container: str | None = None, **options: Unpack[ReaderOptions]
    ) -> AsyncReader:
        return AsyncReader(await open_reader(self._server, self._retries, name, container, {"kind": kind, **options}))

    async def reader(self, name: str, *, container: str | None = None) -> AsyncReader:
        return AsyncReader(await open_reader(self._server, self._retries, name, container))

    async def list_readers(self, *, container: str | None = None) -> list[ReaderInfo]:
        return await list_readers(self._server, self._retries, container)

    async def create_source(
        self, name: str, *, files: Files, queue: str, container: str | None = None, **spec: Unpack[SourceFields]
    ) -> AsyncSource:
        return await self._sources.create(name, container, files, queue, spec)

    async def source(self, name: str, *, container: str | None = None) -> AsyncSource:
        return await self._sources.attach(name, container)

    async def list_sources(self, *, container: str | None = None) -> list[SourceInfo]:
        return await self._sources.infos(container)

    async def create_mix(
        self, name: str, weights: Weights, *, container: str | None = None, **spec: Unpack[MixFields]
    ) -> AsyncMix:
        await self._mixes.create(name, container, weights, spec)
        return AsyncMix(await self._attach(name, container), self._mixes)

    async def mix(self, name: str, *, container: str | None = None) -> AsyncMix:
        await self._mixes.info(name, container)
        return AsyncMix(await self._attach(name, container), self._mixes)

    async def list_mixes(self, *, container: str | None = None) -> list[MixInfo]:
        return await self._mixes.infos(container)

    async def delete_container(self, container: str) -> None:
        await self._delete_container(container)

    async def close(self) -> None:
        await self._close()

    aclose = close

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        await self.close()
