"""The backend over HTTP: one request for each call, on either transport."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from importlib.metadata import version
from typing import Any
from urllib.parse import quote

import orjson

from batchfeed.batching.batch_format import BatchFormat, single_batch_format
from batchfeed.client.transport.answers import Model, check_success, document, no_content, tensors
from batchfeed.client.transport.base import Request, Response, Transport
from batchfeed.protocol import MAX_TIMEOUT, ConsumerRank, Fetch, Identity, ProducerOffset, Steps, Wait
from batchfeed.records.batch import Batch, Record
from batchfeed.records.records import Records
from batchfeed.records.rows import Bytes
from batchfeed.schema.batch import ConsumerSpec, SavedState
from batchfeed.schema.component import ResolvedComponent
from batchfeed.schema.queue import QueueSpec, resolve_components
from batchfeed.schema.status import ConsumerInfo, Enqueued, ProducerInfo, QueueInfo, QueueList
from batchfeed.transforms.run import Statistics
from batchfeed.transforms.statistics import checked
from batchfeed.wire import binary_batches, binary_records, json, safetensors, statistics

# How long a server may be silent, beyond the wait that it was asked for, before it is taken for dead.
ANSWER_SECONDS = 30.0
HEARTBEAT_ANSWER_SECONDS = 5.0  # One dead connection must not use up a lease.

_HEADERS = {
    "Accept": safetensors.MEDIA_TYPE,
    "Accept-Encoding": "identity",
    "User-Agent": f"batchfeed/{version('batchfeed')}",
}

Body = Mapping[str, Any] | Sequence[memoryview] | None


def _pairs(query: Mapping[str, object]) -> Iterator[str]:
    for key, value in query.items():
        if isinstance(value, dict):
            yield from (f"{key}={quote(component, safe='')}:{each}" for component, each in value.items())
        elif value is not None and value is not False:
            yield f"{key}={value}"


def _training(batch_format: BatchFormat) -> dict[str, Any]:
    """Spelled out, since a flag that is False is left out of a query."""
    return {} if batch_format.spec.training is None else {"training": str(batch_format.spec.training).lower()}


class HttpBackend:
    def __init__(self, transport: Transport, token: str | None, answer_seconds: float = ANSWER_SECONDS) -> None:
        self._answer_seconds = answer_seconds
        self.transport = transport
        self.token = token

    async def call(
        self,
        method: str,
        path: str,
        query: Mapping[str, object],
        body: Body = None,
        wait: Wait | None = None,
        is_repeatable: bool = False,
    ) -> Response:
        """Names are checked before they get here, so nothing in a path needs escaping."""
        headers = {**_HEADERS}
        if self.token:
            headers["Authorization"] = f"Bearer {self.token}"
        if body is not None:
            headers["Content-Type"] = json.MEDIA_TYPE if isinstance(body, Mapping) else safetensors.MEDIA_TYPE
        pieces = [memoryview(orjson.dumps(body))] if isinstance(body, Mapping) else body or []
        headers["Content-Length"] = str(sum(map(len, pieces)))
        seconds = 0.0
        if wait is not None:
            seconds = MAX_TIMEOUT if wait.timeout is None else wait.timeout
            place = {"waiter": wait.waiter, "keep_place": wait.keep_place, "more": wait.more}
            query = {**query, "timeout": f"{seconds:.4f}", **place}
        pairs = "&".join(_pairs(query))
        response = await self.transport.send(
            Request(method, f"{path}?{pairs}", headers, pieces, seconds + self._answer_seconds, is_repeatable)
        )
        return check_success(response)

    async def call_for(
        self, model: type[Model], method: str, path: str, query: Mapping[str, object], body: Body = None
    ) -> Model:
        return document(model, await self.call(method, path, query, body))

    async def create_queue(self, container: str, name: str, spec: QueueSpec) -> "HttpQueue":
        answer = await self.call("PUT", f"/v1/queues/{name}", {"container": container}, spec.model_dump())
        identity = self._attach(answer).identity
        # The components are equal, but only the caller's have the functions of their custom steps.
        return HttpQueue(self, replace(identity, spec=identity.spec.model_copy(update={"components": spec.components})))

    async def queue(self, container: str, name: str) -> "HttpQueue":
        return self._attach(await self.call("GET", f"/v1/queues/{name}", {"container": container}))

    async def list_queues(self, container: str) -> list[QueueInfo]:
        return (await self.call_for(QueueList, "GET", "/v1/queues", {"container": container})).queues

    async def delete_container(self, container: str) -> None:
        no_content(await self.call("DELETE", f"/v1/containers/{container}", {}))

    def _attach(self, answer: Response) -> "HttpQueue":
        info = document(QueueInfo, answer)
        return HttpQueue(self, Identity(info.container, info.name, info.incarnation, info.spec))


class HttpQueue:
    def __init__(self, server: HttpBackend, identity: Identity) -> None:
        self.identity = identity
        self.components: Sequence[ResolvedComponent] = resolve_components(identity.spec)
        self._server = server

    async def _call(
        self,
        method: str,
        route: str,
        body: Body = None,
        wait: Wait | None = None,
        is_repeatable: bool = False,
        **query: object,
    ) -> Response:
        query |= {"container": self.identity.container, "incarnation": self.identity.incarnation}
        return await self._server.call(
            method, f"/v1/queues/{self.identity.name}{route}", query, body, wait, is_repeatable
        )

    async def info(self) -> QueueInfo:
        return document(QueueInfo, await self._call("GET", ""))

    async def enqueue(self, records: Records, position: ProducerOffset | None, wait: Wait) -> Enqueued:
        body = safetensors.write(binary_records.to_tensors(records))
        query = position._asdict() if position else {}
        return document(Enqueued, await self._call("POST", "/enqueue", body, wait, **query))

    async def dequeue_one(self, wait: Wait, batch_format: BatchFormat | None = None) -> Record:
        batch_format = batch_format or single_batch_format(self.components, "raw", None)
        file = await self._call(
            "POST", "/dequeue", wait=wait, layout=batch_format.spec.layout, **_training(batch_format)
        )
        return binary_batches.read_record(list(batch_format.components.values()), tensors(file))

    async def dequeue(self, batch_format: BatchFormat, wait: Wait) -> Batch:
        # The server collates these, so that a batch which cannot be collated stays in the queue.
        spec = batch_format.spec
        options = spec.model_dump(exclude={"batch_size", "last"}, exclude_defaults=True)
        options |= {"n": spec.batch_size, "up_to": spec.last == "partial", **_training(batch_format)}
        file = await self._call("POST", "/dequeue", wait=wait, **options)
        return binary_batches.read_batch(batch_format, tensors(file))

    async def peek(self, batch_format: BatchFormat) -> Batch:
        file = await self._call("GET", "/peek", n=batch_format.spec.batch_size, layout=batch_format.spec.layout)
        return binary_batches.read_batch(batch_format, tensors(file))

    async def statistics(self) -> Statistics | None:
        answer = await self._call("GET", "/statistics")
        return None if answer.status == 204 else statistics.read(tensors(answer))

    async def set_statistics(self, given: Any) -> None:
        no_content(await self._call("PUT", "/statistics", statistics.write(checked(self.components, given))))

    async def fit(self, wait: Wait) -> Statistics:
        return statistics.read(tensors(await self._call("POST", "/statistics/fit", wait=wait)))

    async def fit_sample(self, wait: Wait) -> Records:
        sample, _ = safetensors.read(tensors(await self._call("POST", "/statistics/sample", wait=wait)))
        return binary_records.from_tensors(self.components, sample)

    async def close(self, cancel_pending_enqueues: bool, error: str | None) -> None:
        answer = await self._call("POST", "/close", {"error": error}, cancel_pending_enqueues=cancel_pending_enqueues)
        document(QueueInfo, answer)

    async def delete(self) -> None:
        no_content(await self._call("DELETE", ""))

    async def claim_producer(self, producer: str, writer: str) -> ProducerInfo:
        return document(ProducerInfo, await self._call("POST", f"/producers/{producer}/claim", writer=writer))

    async def finish_producer(self, producer: str) -> ProducerInfo:
        return document(ProducerInfo, await self._call("POST", f"/producers/{producer}/finish"))

    async def report_error(self, producer: str, error: str) -> None:
        no_content(await self._call("POST", f"/producers/{producer}/report", {"error": error}))

    async def open_consumer(self, consumer: str, spec: ConsumerSpec, rank: int | None) -> ConsumerInfo:
        answer = await self._call("PUT", f"/consumers/{consumer}", spec.model_dump(), rank=rank)
        return document(ConsumerInfo, answer)

    async def fetch(self, rank: ConsumerRank, fetch: Fetch, wait: Wait) -> Steps:
        return Steps.read(self.components, await self._fetch(rank, fetch, wait, "raw"))

    async def fetch_transformed(self, rank: ConsumerRank, fetch: Fetch, wait: Wait, batch_format: BatchFormat) -> Steps:
        return Steps.read(self.components, await self._fetch(rank, fetch, wait, "transformed"), batch_format)

    async def _fetch(self, rank: ConsumerRank, fetch: Fetch, wait: Wait, layout: str) -> Bytes:
        query: dict[str, Any] = {"generation": rank.generation, "rank": rank.rank, "layout": layout, **fetch._asdict()}
        route = f"/consumers/{rank.consumer}/fetch"
        return tensors(await self._call("POST", route, wait=wait, is_repeatable=True, **query))

    async def ack(self, rank: ConsumerRank, before: int | None) -> None:
        route = f"/consumers/{rank.consumer}/ack"
        no_content(await self._call("POST", route, generation=rank.generation, rank=rank.rank, before=before))

    async def resume(self, consumer: str, state: SavedState, spec: ConsumerSpec, rank: int | None) -> ConsumerInfo:
        body = {"state": state.model_dump(), **spec.model_dump(), "training": spec.training}
        return document(ConsumerInfo, await self._call("POST", f"/consumers/{consumer}/resume", body, rank=rank))

    async def delete_consumer(self, consumer: str) -> None:
        no_content(await self._call("DELETE", f"/consumers/{consumer}"))
