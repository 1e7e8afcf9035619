"""Errors as RFC 9457 problem documents, and back."""

from typing import Any

import orjson

from batchfeed.errors import BatchfeedError, Unavailable
from batchfeed.records.rows import Buffer
from batchfeed.schema.base import brief

MEDIA_TYPE = "application/problem+json"

_BY_CODE = {kind.code: kind for kind in BatchfeedError.__subclasses__()}
# What a proxy's own answer means, since it has no code.
_BY_STATUS = {kind.status: kind for kind in _BY_CODE.values() if kind.status in (401, 403, 404, 413, 429)}
_BY_STATUS |= dict.fromkeys((408, 502, 503, 504), Unavailable)
_STANDARD_FIELDS = ("type", "title", "status", "detail", "code")


def document(error: BatchfeedError, status: int | None = None) -> dict[str, Any]:
    return {
        "type": f"urn:batchfeed:error:{error.code}",
        "title": error.code.replace("_", " ").capitalize(),
        "status": status or error.status,
        "code": error.code,
        "detail": str(error),
        **error.details,
    }


def read(status: int, body: Buffer) -> BatchfeedError:
    try:
        problem = orjson.loads(bytes(body))
        kind, detail = _BY_CODE.get(problem["code"], BatchfeedError), problem["detail"]
    except (ValueError, LookupError, TypeError):
        return _BY_STATUS.get(status, BatchfeedError)(f"HTTP {status}, not from batchfeed: {brief(bytes(body[:200]))}")
    error = kind(detail)
    error.details = {key: value for key, value in problem.items() if key not in _STANDARD_FIELDS}
    return error
