"""Tells batchfeed's answers from those of a proxy before it.

A proxy may answer in the server's place either before or after passing a request on, so its answer says nothing of
what the queue did.
"""

import time
from contextlib import suppress
from email.utils import mktime_tz, parsedate_tz
from typing import TypeVar

from pydantic import BaseModel, ValidationError

from batchfeed.client.transport.base import Response
from batchfeed.errors import BatchfeedError, PermissionDenied, TooLarge, Unauthenticated, Unavailable
from batchfeed.records.rows import Bytes
from batchfeed.schema.base import brief
from batchfeed.wire import problems

# Sending the same request again cannot mend these. Any other answer of a proxy counts as no answer, and is retried.
_REFUSALS = {401: Unauthenticated, 403: PermissionDenied, 413: TooLarge}

Model = TypeVar("Model", bound=BaseModel)


def check_success(response: Response) -> Response:
    if response.status >= 300:
        raise problems.read(response.body) or _not_from_batchfeed(response)
    return response


def document(model: type[Model], response: Response) -> Model:
    try:
        return model.model_validate_json(response.body.tobytes())
    except ValidationError:
        raise _not_from_batchfeed(response) from None


def tensors(response: Response) -> Bytes:
    """A safetensors file, whose JSON header follows an 8-byte length that is far below 2**32."""
    if response.body[4:9].tobytes() != b"\0\0\0\0{":
        raise _not_from_batchfeed(response)
    return response.body


def no_content(response: Response) -> None:
    if response.status != 204:
        raise _not_from_batchfeed(response)


def _not_from_batchfeed(response: Response) -> BatchfeedError:
    location = response.headers.get("location")
    said = f"it redirects to {location[:500]!r}" if location else brief(bytes(response.body[:200]))
    error = _REFUSALS.get(response.status, Unavailable)(
        f"HTTP {response.status}, not from batchfeed: {said}", http_status=response.status
    )
    if seconds := _seconds_until(response.headers.get("retry-after", "").strip()):
        error.details["retry_after"] = seconds
    return error


def says_what_happened(error: BatchfeedError) -> bool:
    """Whether the server itself refused the request, so that it had no effect beyond what the error states."""
    return not (type(error) in (BatchfeedError, Unavailable) or "http_status" in error.details)


def _seconds_until(retry_after: str) -> float:
    """The header holds either seconds or a date."""
    if retry_after.isdecimal():
        return float(retry_after)
    with suppress(ValueError, OverflowError):
        if date := parsedate_tz(retry_after):
            return max(0.0, mktime_tz(date) - time.time())
    return 0.0
