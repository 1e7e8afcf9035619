"""One tree of errors. Each has the same `code` in Python and in an HTTP problem document."""

from typing import Any, ClassVar

__all__ = [
    "BatchfeedError",
    "ConsumerExpired",
    "DataLoss",
    "DeadlineExceeded",
    "InvalidArgument",
    "NotFound",
    "OffsetGap",
    "OutOfRange",
    "PartlyAccepted",
    "PermissionDenied",
    "ProducerFailed",
    "QueueClosed",
    "ResourceExhausted",
    "SpecMismatch",
    "Stalled",
    "TicketExpired",
    "TooLarge",
    "Unauthenticated",
    "Unavailable",
    "UnsupportedMediaType",
]


class BatchfeedError(Exception):
    """The base of every batchfeed error. `details` holds the facts that a program may act on."""

    code: ClassVar[str] = "internal"
    status: ClassVar[int] = 500

    def __init__(self, message: str, **details: Any) -> None:
        super().__init__(message)
        self.details = details

    @property
    def accepted(self) -> int | None:
        """How many records of a failed enqueue are in the queue; None where that is not known."""
        return self.details.get("accepted")


class InvalidArgument(BatchfeedError, ValueError):
    """The request is wrong, and nothing was changed."""

    code, status = "invalid_argument", 400


class Unauthenticated(BatchfeedError):
    """The server, or a proxy before it, wants credentials."""

    code, status = "unauthenticated", 401


class PermissionDenied(BatchfeedError):
    """The server, or a proxy before it, does not allow the call."""

    code, status = "permission_denied", 403


class NotFound(BatchfeedError):
    """There is no such queue, or it is no longer the one that the caller knew."""

    code, status = "not_found", 404


class DeadlineExceeded(BatchfeedError):
    """The time ran out and nothing was changed, so any retry is safe."""

    code, status = "deadline_exceeded", 408


class PartlyAccepted(BatchfeedError):
    """An enqueue ended after its first `accepted` records went in: its time ran out, or see `cause`."""

    code, status = "partly_accepted", 409


class QueueClosed(BatchfeedError):
    """The queue takes no more records from this caller. The first `accepted` went in."""

    code, status = "queue_closed", 409


class SpecMismatch(BatchfeedError):
    """The name is in use with another spec."""

    code, status = "spec_mismatch", 409


class OffsetGap(BatchfeedError):
    """An enqueue starts beyond the producer's `next_offset`, or another writer has claimed the producer."""

    code, status = "offset_gap", 409


class ConsumerExpired(BatchfeedError):
    """The consumer's lease ran out, or it was deleted or has moved on without this caller."""

    code, status = "consumer_expired", 409


class TicketExpired(BatchfeedError):
    """The ticket's lease or deadline ran out, or it was discarded. Its place has gone to another worker."""

    code, status = "ticket_expired", 409


class Stalled(BatchfeedError):
    """Nothing can end this wait until a setting is changed."""

    code, status = "stalled", 409


class OutOfRange(BatchfeedError):
    """The clean end: the queue is closed and has too few records left."""

    code, status = "out_of_range", 410

    @property
    def remaining(self) -> int:
        """How many records are still in the queue."""
        return int(self.details.get("remaining", 0))


class ProducerFailed(BatchfeedError):
    """The end of a queue that was closed with an error."""

    code, status = "producer_failed", 410


class TooLarge(BatchfeedError):
    """A body, record or batch is over a limit."""

    code, status = "too_large", 413


class UnsupportedMediaType(BatchfeedError):
    """The body is in a format that the route does not read."""

    code, status = "unsupported_media_type", 415


class DataLoss(BatchfeedError):
    """Stored data cannot be read."""

    code, status = "data_loss", 422


class ResourceExhausted(BatchfeedError):
    """The server has no room for the request."""

    code, status = "resource_exhausted", 429


class Unavailable(BatchfeedError):
    """The server cannot be reached, or is stopping."""

    code, status = "unavailable", 503
