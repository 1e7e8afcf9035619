"""Work that would stall the event loop goes to a few threads of its own. NumPy lets go of the interpreter's lock."""

import asyncio
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import TypeVar

from batchfeed.batching.batch_format import BatchFormat
from batchfeed.batching.sizes import finished_bytes
from batchfeed.records.records import Records

Result = TypeVar("Result")

# Costs are in bytes copied. Below this, a few milliseconds, a thread would only add delay.
_LOOP_COST = 4 * 2**20
_OBJECT_COST = 512  # Of a value that is handled alone, in Python.
_JSON_COST = 32  # Of a byte that is spelled as text, or given an index.


@cache
def _threads(process: int) -> ThreadPoolExecutor:
    """One pool for each process, since threads do not survive a fork. Its size bounds the batches being built."""
    return ThreadPoolExecutor(max(2, min(8, os.cpu_count() or 1)), "batchfeed-finish")


def off_loop(work: Callable[[], Result]) -> asyncio.Future[Result]:
    return asyncio.get_running_loop().run_in_executor(_threads(os.getpid()), work)


def is_heavy(records: Records, batch_format: BatchFormat, as_json: bool = False, batches: int = 1) -> bool:
    """Whether finishing the records, as that many batches, is too much for the event loop."""
    if batch_format.transforms:
        return True
    objects = sum(
        column.element_total if column.component.is_string else len(records) if column.component.variable_axes else 0
        for column in records.columns
    )
    slow = as_json or batch_format.spec.layout == "sparse"
    size = finished_bytes(records, batch_format) * (batches if batch_format.packed else 1)
    return size * (_JSON_COST if slow else 1) + objects * _OBJECT_COST > _LOOP_COST


async def run(work: Callable[[], Result], heavy: bool) -> Result:
    return await off_loop(work) if heavy else work()
