"""Collates the steps of a fetch. If one is too large for that, the steps before it are still delivered."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import TypeVar

from batchfeed.batching.batch_format import BatchFormat
from batchfeed.batching.collate import transformed
from batchfeed.batching.sizes import collated_bytes
from batchfeed.errors import TooLarge
from batchfeed.protocol import Steps
from batchfeed.records.records import Records, joined
from batchfeed.schema.limits import Limits
from batchfeed.transforms.run import Constants

# A fetch gets later steps only while those before them come to less than this.
_ANSWER_BYTES = 16 * 2**20

Result = TypeVar("Result")
Build = Callable[[Records, int], Result]  # Takes the records of a step, and its number.


def collate_steps(
    steps: Steps, batch_format: BatchFormat, constants: Constants, limits: Limits | None, build: Build[Result]
) -> Iterator[Result]:
    """What `build` makes of each step's transformed records, until the answer is large enough."""
    nbytes = 0
    for step, stored in steps:
        try:
            records = transformed(stored, batch_format, constants, limits)
            result = build(records, step)
        except TooLarge:
            if step == steps.first:
                raise
            return
        yield result
        if (nbytes := nbytes + collated_bytes(records, steps.format_of(step, batch_format))) >= _ANSWER_BYTES:
            return


def transform_steps(steps: Steps, batch_format: BatchFormat, constants: Constants, limits: Limits | None) -> Steps:
    """If the first step is too large, the steps are returned untransformed, and the client meets the error itself."""
    try:
        parts = list(collate_steps(steps, batch_format, constants, limits, lambda records, step: records))
    except TooLarge:
        return steps
    for_each_step = {name: getattr(steps, name)[: len(parts)] for name in ("counts", "epochs", "updates", "buckets")}
    return replace(steps, records=joined(parts), **for_each_step)
