"""The backend over HTTP: enqueues, fetches and acknowledgements on a stream, and a request for any other call."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from importlib.metadata import version
from typing import Any, TypeVar
from urllib.parse import quote

import orjson

from batchfeed.batching.batch_format import BatchFormat, single_batch_format
from batchfeed.client.transport.answers import Model, check_success, document, no_content, tensors
from batchfeed.client.transport.base import Request, Response, Transport
from batchfeed.client.transport.stream import Call, Pipeline, Streams
from batchfeed.errors import Unavailable
from batchfeed.protocol import (
    MAX_TIMEOUT,
    ConsumerRank,
    Fetch,
    GroupLabel,
    Identity,
    Passing,
    ProducerOffset,
    Steps,
    Wait,
)
from batchfeed.records.batch import Batch, Record
from batchfeed.records.records import Records
from batchfeed.records.rows import Bytes
from batchfeed.schema.base import check_name
from batchfeed.schema.batch import ConsumerSpec, SavedState
from batchfeed.schema.component import ResolvedComponent
from batchfeed.schema.loop import LoopReport
from batchfeed.schema.queue import QueueSpec, resolve_components
from batchfeed.schema.rollouts import Discarded, TicketInfo, TicketList, TicketRequest
from batchfeed.schema.status import ConsumerInfo, Enqueued, ProducerInfo, QueueInfo, QueueList
from batchfeed.schema.subscription import DEFAULT_SUBSCRIPTION, SubscriptionSpec
from batchfeed.transforms.run import Statistics
from batchfeed.transforms.statistics import checked
from batchfeed.wire import binary_batches, binary_records, json, safetensors, statistics

# How long a server may be silent, beyond the wait that it was asked for, before it is taken for dead.
ANSWER_SECONDS = 30.0
HEARTBEAT_ANSWER_SECONDS = 5.0  # One dead connection must not use up a lease.

_USER_AGENT = f"batchfeed/{version('batchfeed')}"
_ACCEPTED = {"Accept": safetensors.MEDIA_TYPE, "Accept-Encoding": "identity"}
_ROUTES = {"enqueue": "/enqueue", "reserve": "/tickets"}

Body = Mapping[str, Any] | Sequence[memoryview] | None
Result = TypeVar("Result")


def _pairs(query: Mapping[str, object]) -> Iterator[str]:
    for key, value in _given(query).items():
        if isinstance(value, dict):
            yield from (f"{key}={quote(component, safe='')}:{each}" for component, each in value.items())
        else:
            yield f"{key}={quote(str(value))}"


def _wait_query(wait: Wait) -> dict[str, Any]:
    seconds = MAX_TIMEOUT if wait.timeout is None else round(wait.timeout, 4)
    return {"timeout": seconds, "waiter": wait.waiter, "keep_place": wait.keep_place, "more": wait.more}


def _given(query: Mapping[str, object]) -> dict[str, object]:
    return {key: value for key, value in query.items() if value is not None and value is not False}


def _rank_query(rank: ConsumerRank) -> dict[str, Any]:
    return {"generation": rank.generation, "rank": rank.rank, "replica": rank.replica or None}


def _training(batch_format: BatchFormat) -> dict[str, Any]:
    """Spelled out, since a flag that is False is left out of a query."""
    return {} if batch_format.spec.training is None else {"training": str(batch_format.spec.training).lower()}


class HttpBackend:
    def __init__(self, transport: Transport, token: str | None, answer_seconds: float = ANSWER_SECONDS) -> None:
        self.answer_seconds = answer_seconds
        self.transport = transport
        self._headers = {"User-Agent": _USER_AGENT} | ({"Authorization": f"Bearer {token}"} if token else {})
        self.streams = Streams(transport, self._headers)

    async def call(
        self,
        method: str,
        path: str,
        query: Mapping[str, Any],
        body: Body = None,
        wait: Wait | None = None,
        is_repeatable: bool = False,
    ) -> Response:
        """Names are checked before they get here, so nothing in a path needs escaping."""
        headers = self._headers | _ACCEPTED
        if body is not None:
            headers["Content-Type"] = json.MEDIA_TYPE if isinstance(body, Mapping) else safetensors.MEDIA_TYPE
        pieces = [memoryview(orjson.dumps(body))] if isinstance(body, Mapping) else body or []
        headers["Content-Length"] = str(sum(map(len, pieces)))
        query = {**query, **_wait_query(wait)} if wait else query
        pairs, timeout = "&".join(_pairs(query)), query.get("timeout", 0.0) + self.answer_seconds
        response = await self.transport.send(
            Request(method, f"{path}?{pairs}", headers, pieces, timeout, is_repeatable)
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
    def __init__(self, server: HttpBackend, identity: Identity, subscription: str = DEFAULT_SUBSCRIPTION) -> None:
        self.identity, self.subscription = identity, subscription
        self.components: Sequence[ResolvedComponent] = resolve_components(identity.spec)
        self._server = server
        self._address = _given(
            {"container": identity.container, "incarnation": identity.incarnation, "subscription": subscription or None}
        )

    def at(self, subscription: str) -> "HttpQueue":
        """The routes of producers, `close` and `delete` refuse a subscription."""
        return HttpQueue(self._server, self.identity, subscription)

    async def _call(
        self,
        method: str,
        route: str,
        body: Body = None,
        wait: Wait | None = None,
        is_repeatable: bool = False,
        **query: object,
    ) -> Response:
        query = self._address | query
        return await self._server.call(
            method, f"/v1/queues/{self.identity.name}{route}", query, body, wait, is_repeatable
        )

    def pipeline(self) -> Pipeline:
        """For a caller who sends the results of `enqueue_call` or `fetch_call` without waiting for each answer."""
        return Pipeline(self._server.streams, self._server.answer_seconds)

    def _stream_call(
        self,
        message: dict[str, Any],
        query: dict[str, Any],
        read: Callable[[Any, Bytes], Result],
        body: Sequence[memoryview] = (),
    ) -> Call[Result]:
        timeout, query = query.get("timeout", 0.0) + self._server.answer_seconds, _given(query) | self._address
        return Call(message | {"queue": self.identity.name, "query": query}, body, timeout, read)

    async def _make(self, call: Call[Result], read_response: Callable[[Response], Result]) -> Result:
        """On a stream, or else as the request that the call stands for."""
        with self.pipeline() as pipeline:
            if pending := await pipeline.send(call):
                return await pending.result()
        kind, consumer = call.message["call"], call.message.get("consumer")
        route = f"/consumers/{consumer}/{kind}" if consumer else _ROUTES[kind]
        try:
            answer = await self._call("POST", route, call.body or None, None, kind == "fetch", **call.message["query"])
        except Unavailable:
            self._server.streams.try_again()
            raise
        return read_response(answer)

    async def subscribe(self, spec: SubscriptionSpec) -> QueueInfo:
        answer = await self._call("PUT", f"/subscriptions/{self.subscription}", spec.model_dump(), subscription=None)
        return document(QueueInfo, answer)

    async def unsubscribe(self) -> None:
        no_content(await self._call("DELETE", f"/subscriptions/{self.subscription}", subscription=None))

    async def info(self) -> QueueInfo:
        return document(QueueInfo, await self._call("GET", ""))

    async def enqueue(self, records: Records, position: ProducerOffset | None, wait: Wait) -> Enqueued:
        return await self._make(self.enqueue_call(records, position, wait), partial(document, Enqueued))

    def enqueue_call(self, records: Records, position: ProducerOffset | None, wait: Wait) -> Call[Enqueued]:
        query = _wait_query(wait) | (position._asdict() if position else {}) | {"epoch": records.epoch or None}
        return self._enqueue_call(records, query)

    def _enqueue_call(self, records: Records, query: dict[str, Any]) -> Call[Enqueued]:
        body = safetensors.write(binary_records.to_tensors(records))
        return self._stream_call({"call": "enqueue"}, query, lambda result, _: Enqueued.model_validate(result), body)

    async def enqueue_groups(self, records: Records, labels: Sequence[GroupLabel], wait: Wait) -> Enqueued:
        listed = ",".join(":".join(str(field) for field in label if field is not None) for label in labels)
        call = self._enqueue_call(records, _wait_query(wait) | {"groups": listed})
        return await self._make(call, partial(document, Enqueued))

    async def reserve(self, request: TicketRequest, wait: Wait) -> TicketInfo:
        query = _wait_query(wait) | request.model_dump()
        call = self._stream_call({"call": "reserve"}, query, lambda result, _: TicketInfo.model_validate(result))
        return await self._make(call, partial(document, TicketInfo))

    async def reserve_many(self, requests: Sequence[TicketRequest]) -> list[TicketInfo]:
        """Tickets for as many of the first requests as need not wait, and none if there is no stream."""
        query = {"tickets": [request.model_dump(exclude_defaults=True) for request in requests]}
        call = self._stream_call({"call": "reserve_many"}, query, lambda result, _: TicketList.model_validate(result))
        with self.pipeline() as pipeline:
            return (await pending.result()).tickets if (pending := await pipeline.send(call)) else []

    async def renew_ticket(self, key: str, passing: Passing | None) -> None:
        if passing is not None:
            check_name(passing.via, "via")  # The name of a private in-process queue may be any text.
        no_content(await self._call("PUT", f"/tickets/{key}", **(passing._asdict() if passing else {})))

    async def discard_ticket(self, key: str) -> bool:
        return document(Discarded, await self._call("DELETE", f"/tickets/{key}")).refunded

    async def tickets(self) -> TicketList:
        return document(TicketList, await self._call("GET", "/tickets"))

    async def publish(self, version: int) -> None:
        no_content(await self._call("PUT", "/version", {"version": version}))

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

    async def open_consumer(
        self, consumer: str, spec: ConsumerSpec, rank: int | None, replica: int = 0
    ) -> ConsumerInfo:
        answer = await self._call(
            "PUT", f"/consumers/{consumer}", spec.model_dump(), rank=rank, replica=replica or None
        )
        return document(ConsumerInfo, answer)

    async def consumer(self, consumer: str) -> ConsumerInfo:
        return document(ConsumerInfo, await self._call("GET", f"/consumers/{consumer}"))

    async def fetch(
        self, rank: ConsumerRank, fetch: Fetch, wait: Wait, batch_format: BatchFormat | None = None
    ) -> Steps:
        call = self.fetch_call(rank, fetch, wait, batch_format)
        return await self._make(call, lambda response: call.read(None, tensors(response)))

    fetch_transformed = fetch

    def fetch_call(
        self, rank: ConsumerRank, fetch: Fetch, wait: Wait, batch_format: BatchFormat | None, follows: bool = False
    ) -> Call[Steps]:
        """With a batch format, the server transforms. If it `follows`, it starts where the fetch before it ends."""
        query = {**_rank_query(rank), **fetch._asdict(), **_wait_query(wait)}
        query |= {"layout": "transformed" if batch_format else "raw", "step": None if follows else fetch.step}
        query["report"] = fetch.report and fetch.report.model_dump_json()
        message = {"call": "fetch", "consumer": rank.consumer}
        return self._stream_call(message, query, lambda _, file: Steps.read(self.components, file, batch_format))

    async def ack(self, rank: ConsumerRank, before: int | None, report: LoopReport | None = None) -> None:
        query: dict[str, Any] = {**_rank_query(rank), "before": before}
        query["report"] = report and report.model_dump_json()
        call = self._stream_call({"call": "ack", "consumer": rank.consumer}, query, lambda *_: None)
        await self._make(call, no_content)

    async def resume(
        self, consumer: str, state: SavedState, spec: ConsumerSpec, rank: int | None, replica: int = 0
    ) -> ConsumerInfo:
        # A dump leaves some defaults out, and here an absent field would mean that it does not change.
        body = {"state": state.model_dump(), **dict(spec)}
        answer = await self._call("POST", f"/consumers/{consumer}/resume", body, rank=rank, replica=replica or None)
        return document(ConsumerInfo, answer)

    async def delete_consumer(self, consumer: str) -> None:
        no_content(await self._call("DELETE", f"/consumers/{consumer}"))
