"""The query parameters of each route."""

import re
from collections.abc import Hashable
from operator import attrgetter
from typing import Annotated, Any, Literal, Self
from urllib.parse import unquote_plus

from pydantic import AfterValidator, Field, model_validator

from batchfeed.errors import InvalidArgument
from batchfeed.protocol import MAX_TIMEOUT, ProducerOffset
from batchfeed.schema.base import DEFAULT_CONTAINER, MAX_INT64, MAX_RECORDS, Name, Spec, brief, check_container
from batchfeed.schema.batch import Layout, TooLong

Number = Annotated[int, Field(ge=0, le=MAX_INT64)]
RecordCount = Annotated[int, Field(ge=0, le=MAX_RECORDS)]
Container = Annotated[str, AfterValidator(check_container)]


_PER_COMPONENT = ("pad_to", "pad_to_multiple_of", "pad_side", "max_length", "truncate_side")
_FLAGS = (bool, bool | None)
_SPELLING = "A value, or COMPONENT:VALUE, which may be repeated."


class Query(Spec):
    container: Container = Field(default=DEFAULT_CONTAINER, description="The namespace of the queue.")

    @classmethod
    def read(cls, query_string: bytes) -> Self:
        """An empty value is an absent one, and a name alone is a flag that is set."""
        fields: dict[str, Any] = {}
        is_escaped = b"%" in query_string or b"+" in query_string
        for pair in filter(None, query_string.decode("latin-1").split("&")):
            name, equals, value = pair.partition("=")
            if not equals and getattr(cls.model_fields.get(name), "annotation", None) not in _FLAGS:
                raise InvalidArgument(f"in the query, {brief(name)} needs a value")
            if value or not equals:
                if is_escaped:
                    name, value = unquote_plus(name), unquote_plus(value)
                fields[name] = [*fields.get(name, ()), value] if name in _PER_COMPONENT else value or "true"
        try:
            return cls(**fields)
        except InvalidArgument as error:
            raise InvalidArgument(f"in the query, {error}") from None


class QueueQuery(Query):
    incarnation: Name | None = Field(None, description="Answer `not_found` unless the queue is this incarnation.")


class WaitingQuery(QueueQuery):
    timeout: float = Field(30.0, ge=0, le=MAX_TIMEOUT, allow_inf_nan=False, description="Seconds to wait; 0 for none.")
    waiter: Name | None = Field(None, description="A key that the calls of one long wait share.")
    keep_place: bool = Field(False, description="On a timeout, keep the place in line for this `waiter`'s next call.")


class EnqueueQuery(WaitingQuery):
    producer: Name | None = Field(None, description="With `offset`, makes the request safe to resend.")
    offset: Number | None = Field(None, description="How many of the producer's records come before these.")
    more: bool = Field(False, description="Another part follows from this `waiter`; keep its place, as for a timeout.")
    writer: Name | None = Field(None, description="Refuse the request unless this key is the last to claim `producer`.")

    @model_validator(mode="after")
    def _check_pair(self) -> Self:
        if (self.producer is None) != (self.offset is None):
            raise InvalidArgument("give both producer and offset, or neither")
        if self.writer is not None and self.producer is None:
            raise InvalidArgument("writer needs producer and offset")
        return self

    @property
    def position(self) -> ProducerOffset | None:
        return (
            None
            if self.producer is None or self.offset is None
            else ProducerOffset(self.producer, self.offset, self.writer)
        )


class ClaimQuery(QueueQuery):
    writer: Name = Field(description="A fresh key, to be sent with each enqueue.")


class DequeueQuery(WaitingQuery):
    n: RecordCount | None = Field(None, description="Records in the batch. Without it: one record, with no batch axis.")
    up_to: bool = Field(False, description="Take fewer than `n` once the queue is closed.")
    layout: Layout = "padded"
    training: bool | None = Field(
        None,
        description="Required where the queue has augmentation. false gives preprocessing alone, and fits nothing.",
    )
    pad_to: tuple[str, ...] = Field((), description=f"Pad to exactly this length. {_SPELLING}")
    pad_to_multiple_of: tuple[str, ...] = Field((), description=_SPELLING)
    pad_side: tuple[str, ...] = Field((), description=f"left or right. {_SPELLING}")
    max_length: tuple[str, ...] = Field((), description=f"The greatest length of a record. {_SPELLING}")
    too_long: TooLong = Field("error", description="With `error`, the records stay in the queue.")
    truncate_side: tuple[str, ...] = Field((), description=f"left or right. {_SPELLING}")

    @model_validator(mode="after")
    def _check_single_record(self) -> Self:
        if self.n is None and (self.layout == "sparse" or any(getattr(self, name) for name in _PER_COMPONENT)):
            raise InvalidArgument("a single record comes as it is; the sparse layout and the shape options need n")
        return self

    @property
    def batch_key(self) -> Hashable:
        """All that says what the batch is like."""
        return _batch_fields(self)

    def shape_options(self) -> dict[str, Any]:
        options: dict[str, Any] = {"layout": self.layout, "training": self.training, "too_long": self.too_long}
        for name in _PER_COMPONENT:
            pairs = [given.rpartition(":")[::2] for given in getattr(self, name)]
            values = {key: int(text) if re.fullmatch("[0-9]{1,19}", text) else text for key, text in pairs}
            if len(values) < len(pairs) or ("" in values and len(values) > 1):
                raise InvalidArgument(f"in the query, give {name} once, or once for each component")
            options[name] = values[""] if values.keys() == {""} else values or None
        return options


_batch_fields = attrgetter(*(name for name in DequeueQuery.model_fields if name not in WaitingQuery.model_fields))


class PeekQuery(QueueQuery):
    n: RecordCount = Field(10, description="The most records to show.")
    layout: Layout | None = Field(None, description="By default padded, or ragged if a shape is not declared.")


class CloseQuery(QueueQuery):
    cancel_pending_enqueues: bool = Field(False, description="Also refuse the enqueues that are already waiting.")


class RankQuery(QueueQuery):
    rank: Number | None = Field(None, description="The caller's rank, which then starts at the answer's `step`.")


class SeatQuery(QueueQuery):
    generation: Number = Field(description="As the consumer's creation, attachment or resumption answered it.")
    rank: Number = 0


class AckQuery(SeatQuery):
    before: Number | None = Field(None, description="Acknowledge all steps before this. Without it: a heartbeat.")


class FetchQuery(SeatQuery, WaitingQuery):
    step: Number
    max_steps: Annotated[RecordCount, Field(ge=1)] = Field(1, description="Also give later steps that are ready now.")
    ack_before: Number | None = Field(None, description="First acknowledge all steps before this.")
    layout: Literal["raw", "transformed"] | None = Field(
        None, description="Give the records unpadded, for the caller to finish: as stored, or out of their pipelines."
    )
    prefetch: bool = Field(False, description="The trainer is still busy, and may yet acknowledge more.")
