"""Work that would stall the event loop goes to a few threads, where NumPy releases the GIL."""

import asyncio
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import TypeVar

from batchfeed.batching.batch_format import BatchFormat
from batchfeed.batching.sizes import collated_bytes
from batchfeed.records.records import Records

Result = TypeVar("Result")

# Costs are in bytes copied. Work below this cost takes a few milliseconds, and a thread would only delay it.
_LOOP_COST = 4 * 2**20
_OBJECT_COST = 512  # For each value that Python handles on its own.
_JSON_COST = 32  # For each byte that is written as text, or given an index in a sparse batch.


@cache
def _threads(process: int) -> ThreadPoolExecutor:
    """One pool for each process, since threads do not survive a fork. Its size bounds the batches being built.

    anyio's `to_thread` would not keep that bound: a cancelled caller gives up its slot while its thread runs on.
    Its idle threads also keep a program from exiting after Ctrl-C in `run_until_complete`.
    """
    return ThreadPoolExecutor(max(2, min(8, os.cpu_count() or 1)), "batchfeed-collate")


def off_loop(work: Callable[[], Result]) -> asyncio.Future[Result]:
    return asyncio.get_running_loop().run_in_executor(_threads(os.getpid()), work)


def is_heavy(records: Records, batch_format: BatchFormat, as_json: bool = False, batches: int = 1) -> bool:
    """Whether collating the records, as that many batches, is too much for the event loop."""
    if batch_format.transforms:
        return True
    objects = sum(
        column.element_total if column.component.is_string else len(records) if column.component.variable_axes else 0
        for column in records.columns
    )
    slow = as_json or batch_format.spec.layout == "sparse"
    size = collated_bytes(records, batch_format) * (batches if batch_format.packed else 1)
    if batch_format.buckets:  # A batch of few records is filled up to the rows of its bucket.
        size *= max(1, batches * batch_format.rows_in(batch_format.buckets[0]) // max(1, len(records)))
    return size * (_JSON_COST if slow else 1) + objects * _OBJECT_COST > _LOOP_COST


async def run(work: Callable[[], Result], heavy: bool) -> Result:
    return await off_loop(work) if heavy else work()
