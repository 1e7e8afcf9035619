"""What the libraries behind fsspec raise, as our errors."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from batchfeed.errors import BatchfeedError, InvalidArgument, NotFound, PermissionDenied, Unavailable
from batchfeed.schema.base import brief, printable

# The statuses of HTTP that say that the same request may work later.
_PASSING = (408, 429)
# These libraries' errors share no base class with Python's own.
_DENIALS = ("NoCredentialsError", "PartialCredentialsError", "RefreshError", "DefaultCredentialsError")


@contextmanager
def translated(name: str) -> Iterator[None]:
    """A failure of the network is `Unavailable`, and never `DataLoss`, which `--on-error skip` would read past."""
    try:
        yield
    except BatchfeedError:
        raise
    except Exception as error:
        # fsspec reports every failure over HTTP as a missing file, with the real one as its cause.
        cause = error.__cause__ if error.args and type(error) is FileNotFoundError and _is_web(error) else error
        if isinstance(cause, BatchfeedError):
            raise cause from None
        raise _ours(name, cause or error) from None


def _is_web(error: Exception) -> bool:
    return str(error.args[0]).startswith(("http://", "https://"))


def _ours(name: str, error: BaseException) -> BatchfeedError:
    status = getattr(error, "status", None) or getattr(getattr(error, "response", None), "status_code", None)
    status = status or getattr(error, "code", None)
    kind: type[BatchfeedError] = Unavailable
    if isinstance(error, FileNotFoundError) or status in (404, 410):
        return NotFound(f"there is no file {name!r}", file=printable(name))
    if isinstance(error, PermissionError) or status in (401, 403) or type(error).__name__ in _DENIALS:
        kind = PermissionDenied
    elif isinstance(error, ValueError) or (isinstance(status, int) and 400 <= status < 500 and status not in _PASSING):
        kind = InvalidArgument
    # A library's message may hold a whole URL, with its signature.
    text = re.sub(r"\S*://\S*", "", str(error)).strip(" ,")
    return kind(f"cannot read {name!r}: {type(error).__name__} {brief(text)}")
