"""What servers send each other, as bytes: JSON, followed by the arrays that it refers to.

Only the types that are listed here can be read, so whoever can write to the store cannot run code in a server.
"""

import io
from collections.abc import Awaitable, Callable
from dataclasses import fields
from typing import Any

import numpy as np
import orjson
from pydantic import BaseModel

from batchfeed import errors
from batchfeed.engine.state.subscription import DealtSteps
from batchfeed.engine.waiting import CallerLeft
from batchfeed.errors import BatchfeedError
from batchfeed.protocol import ConsumerRank, Fetch, GroupLabel, Passing, ProducerOffset, Wait
from batchfeed.records.groups import Group, UpdateStep
from batchfeed.schema.activity import QueueStatus, QueueSummary
from batchfeed.schema.batch import BatchSpec, ConsumerSpec, SavedState
from batchfeed.schema.loop import LoopReport
from batchfeed.schema.rollouts import TicketInfo, TicketList, TicketRequest
from batchfeed.schema.status import ConsumerInfo, Enqueued, ProducerInfo, QueueInfo
from batchfeed.schema.subscription import SubscriptionSpec
from batchfeed.storage.log.base import NotOwner, Undone

Function = Callable[..., Awaitable[Any]]

_DOCUMENTS = (
    BatchSpec, ConsumerSpec, SavedState, ConsumerInfo, Enqueued, ProducerInfo, QueueInfo, QueueStatus, QueueSummary,
    SubscriptionSpec, TicketInfo, TicketList, TicketRequest, LoopReport,
)  # fmt: skip
_ERRORS = (*(getattr(errors, name) for name in errors.__all__), CallerLeft, NotOwner, Undone)
_TYPES: dict[str, Any] = {
    kind.__name__: kind
    for kind in (
        *_DOCUMENTS,
        *_ERRORS,
        ConsumerRank,
        DealtSteps,
        Fetch,
        Group,
        GroupLabel,
        Passing,
        UpdateStep,
        ProducerOffset,
        Wait,
    )
}
_LENGTH_BYTES = 4
_MAX_HEADER_BYTES = 2**17  # An array's header names every field of an entry.


def encode(message: Any, number_of: Callable[[Function], int]) -> bytes:
    """A function stays with the sender, and goes as the number by which the receiver can call it."""
    arrays = io.BytesIO()

    def plain(value: Any) -> Any:
        """JSON's own values stand for themselves, and any other is an object with the name of its type."""
        if isinstance(value, np.ndarray):
            np.save(arrays, value, allow_pickle=False)
            return {"array": None}
        if isinstance(value, BaseModel):
            return {type(value).__name__: value.model_dump()}
        if isinstance(value, BatchfeedError):
            known = next(kind for kind in type(value).__mro__ if kind in _ERRORS)
            return {known.__name__: [str(value), value.details]}
        if isinstance(value, Wait):
            return {"Wait": [plain(getattr(value, field.name)) for field in fields(value)]}
        if isinstance(value, tuple | list):
            items = list(map(plain, value))
            return items if type(value) in (tuple, list) else {type(value).__name__: items}
        return {"function": number_of(value)} if callable(value) else value

    document = orjson.dumps(plain(message))
    return len(document).to_bytes(_LENGTH_BYTES) + document + arrays.getvalue()


def decode(data: bytes, function_of: Callable[[int], Function]) -> Any:
    stream = io.BytesIO(data)

    def typed(value: Any) -> Any:
        if not isinstance(value, dict):
            return list(map(typed, value)) if isinstance(value, list) else value
        [(name, content)] = value.items()
        if name == "array":
            return np.load(stream, allow_pickle=False, max_header_size=_MAX_HEADER_BYTES)
        if name == "function":
            return function_of(content)
        if (kind := _TYPES[name]) in _DOCUMENTS:
            return kind.model_validate(content)
        return kind(content[0], **content[1]) if kind in _ERRORS else kind(*map(typed, content))

    return typed(orjson.loads(stream.read(int.from_bytes(stream.read(_LENGTH_BYTES)))))
