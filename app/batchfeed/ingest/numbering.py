"""A queue's refusal of a record, numbered as the rest of a load's messages are."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from batchfeed.errors import BatchfeedError


@contextmanager
def numbered_after(earlier: int) -> Iterator[None]:
    """A queue counts from 0 within one call, which tells nothing to someone who has files."""
    try:
        yield
    except BatchfeedError as error:
        if "record" not in error.details:
            raise
        number = earlier + error.details["record"] + 1
        message = re.sub(r"^record \d+", f"record {number} of the load", str(error))
        raise type(error)(message, **error.details) from None
