"""One call of a stream, from its message to its answer."""

import asyncio
import logging
import time
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import orjson

from batchfeed.engine.queue import QueueService
from batchfeed.engine.waiting import CallerLeft
from batchfeed.errors import BatchfeedError, InvalidArgument, Unavailable
from batchfeed.schema.base import Count, Flag, Name, Spec
from batchfeed.server import calls, metrics
from batchfeed.server.auth.access import authenticate
from batchfeed.server.dependencies import QUEUE, AnyQuery, QueueCall
from batchfeed.server.error_handlers import BUG
from batchfeed.server.resources import Resources
from batchfeed.server.responses import BinaryResponse
from batchfeed.server.stream.body import StreamBody
from batchfeed.wire import problems, safetensors
from batchfeed.wire.websocket import BAD_MESSAGE, PATH, Closing, WebSocket

_log = logging.getLogger("batchfeed")

# A call is timed under the route that it stands for.
_ROUTES = {
    "enqueue": f"{QUEUE}/enqueue",
    "reserve": f"{QUEUE}/tickets",
    "reserve_many": f"{QUEUE}/tickets",
    "fetch": f"{QUEUE}/consumers/{{id}}/fetch",
    "ack": f"{QUEUE}/consumers/{{id}}/ack",
}
_LARGEST_NUMBER = 2**53 - 1  # Every JSON library can repeat this exactly.
_AFTER_FAILURE = "the call that this one follows has failed"

Answer = tuple[bytes, Sequence[memoryview]]


class Message(Spec):
    id: Count
    call: Literal["enqueue", "reserve", "reserve_many", "fetch", "ack"]
    queue: Name
    consumer: Name | None = None
    query: dict[str, Any] = {}  # noqa: RUF012 (pydantic copies it.)
    bytes: Count = 0
    follows: Flag = False


def _framing_of(text: bytes) -> dict[str, Any]:
    """The message, if it can be answered and its body found. Any other fault only has its call refused."""
    try:
        fields = orjson.loads(text)
    except orjson.JSONDecodeError:
        fields = None
    if isinstance(fields, dict):
        numbers = fields.get("id"), fields.get("bytes", 0)
        if all(type(number) is int and 0 <= number <= _LARGEST_NUMBER for number in numbers):
            return fields
    raise Closing(BAD_MESSAGE, "a call is a JSON object whose id and bytes are integers from 0 to 2^53 - 1")


class Progress:
    """How a call stands, for the call that follows it. It refers to no call, and so keeps none in memory."""

    def __init__(self) -> None:
        self.has_ended, self.is_abandoned = asyncio.Event(), asyncio.Event()
        self.has_failed = False
        self.next_step: int | None = None
        self.follower: Progress | None = None

    async def until_abandoned(self) -> None:
        await self.is_abandoned.wait()

    def end(self, has_failed: bool) -> None:
        self.has_failed = has_failed
        self.has_ended.set()
        if has_failed and self.follower is not None:
            self.follower.is_abandoned.set()
        self.follower = None


class Call:
    """`headers` are those of the stream's handshake, and `before` is of the call that was sent before this one."""

    def __init__(
        self,
        resources: Resources,
        headers: Mapping[bytes, bytes],
        socket: WebSocket,
        text: bytes,
        before: Progress | None,
    ) -> None:
        self._resources, self._headers, self._fields = resources, headers, _framing_of(text)
        self.progress = Progress()
        self.body = StreamBody(socket, self._fields.get("bytes", 0), resources.limits, self.progress.until_abandoned)
        self._before = before if self._fields.get("follows") else None
        if self._before is not None:
            self._before.follower = self.progress
        self._route, self._began = PATH, time.perf_counter()

    async def answer(self) -> Answer:
        try:
            fields, pieces = await self._make(Message.parse(self._fields))
        except BatchfeedError as error:
            return self.refusal(error)
        except Exception:
            _log.exception("STREAM %s failed", self._route)
            return self.refusal(BatchfeedError(BUG))
        return self._end(200 if fields else 204, fields), pieces

    def refusal(self, error: BatchfeedError) -> Answer:
        if isinstance(error, CallerLeft) and self._before_has_failed:
            error = Unavailable(_AFTER_FAILURE, **error.details)  # The queue only knows that it was abandoned.
        return self._end(error.status, {"error": problems.document(error)}), ()

    def _end(self, status: int, fields: dict[str, Any]) -> bytes:
        self.progress.end(has_failed="error" in fields)
        metrics.note_request("STREAM", self._route, status, time.perf_counter() - self._began)
        return orjson.dumps({"id": self._fields["id"], **fields})

    @property
    def _before_has_failed(self) -> bool:
        return self._before is not None and self._before.has_failed

    async def _make(self, message: Message) -> tuple[dict[str, Any], Sequence[memoryview]]:
        self._route = _ROUTES[message.call]
        if message.follows and self._before is None:
            raise InvalidArgument("the first call of a stream has none to follow")
        if message.call == "enqueue":
            return {"result": await self._enqueue(message)}, ()
        if message.call in ("reserve", "reserve_many"):
            return {"result": await self._reserve(message)}, ()
        if message.bytes or message.consumer is None:
            raise InvalidArgument(f"{message.call} needs a consumer, and takes no body")
        if self._before is not None:
            await self._before.has_ended.wait()
        if message.call == "fetch":
            pieces = await self._fetch(message, message.consumer)
            return {"bytes": sum(map(len, pieces))}, pieces
        queue, query = await self._open(calls.ACK, message.queue, message.query)
        await calls.ack(queue, message.consumer, query)
        return {}, ()

    async def _open(
        self, kind: QueueCall[AnyQuery], name: str, fields: dict[str, Any]
    ) -> tuple[QueueService, AnyQuery]:
        grant = authenticate(self._resources, self._headers)  # For each call, since the token may have been revoked.
        if self._before_has_failed:
            raise Unavailable(_AFTER_FAILURE)
        return await kind.open(self._resources, grant, name, fields, is_json=True)

    async def _enqueue(self, message: Message) -> dict[str, Any]:
        queue, query = await self._open(calls.ENQUEUE, message.queue, message.query)
        if message.consumer is not None:
            raise InvalidArgument("enqueue takes no consumer")
        if message.follows and query.producer is None:
            raise InvalidArgument("an enqueue that follows another needs producer and offset")
        self.body.check_size()
        abandoned = self.progress.until_abandoned
        return await calls.enqueue(self._resources, queue, query, self.body, safetensors.MEDIA_TYPE, abandoned)

    async def _reserve(self, message: Message) -> dict[str, Any]:
        if message.bytes or message.consumer is not None or message.follows:
            raise InvalidArgument(f"{message.call} takes no consumer and no body, and follows no call")
        if message.call == "reserve_many":
            return await calls.reserve_many(*await self._open(calls.RESERVE_MANY, message.queue, message.query))
        queue, query = await self._open(calls.RESERVE, message.queue, message.query)
        return await calls.reserve(self._resources, queue, query, self.progress.until_abandoned)

    async def _fetch(self, message: Message, consumer: str) -> Sequence[memoryview]:
        fields = message.query
        if self._before is not None and self._before.next_step is not None:
            fields = {"step": self._before.next_step} | fields
        queue, query = await self._open(calls.FETCH, message.queue, fields)
        answer, count = await calls.fetch(self._resources, queue, consumer, query, True, self.progress.until_abandoned)
        self.progress.next_step = query.step + count
        assert isinstance(answer, BinaryResponse)
        return answer.pieces
