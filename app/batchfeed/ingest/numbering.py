"""Renumbers the record in a queue's error, to count from the start of the load."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from batchfeed.errors import BatchfeedError


@contextmanager
def numbered_after(earlier: int) -> Iterator[None]:
    """A queue counts records from 0 within one enqueue, which would not help a user to find one in the files."""
    try:
        yield
    except BatchfeedError as error:
        if "record" not in error.details:
            raise
        number = earlier + error.details["record"] + 1
        message = re.sub(r"^record \d+", f"record {number} of the load", str(error))
        raise type(error)(message, **error.details) from None
