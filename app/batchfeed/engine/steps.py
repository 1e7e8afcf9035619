"""Finishes the steps of a fetch. One that cannot be finished must not take the steps before it along."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import TypeVar

from batchfeed.batching.batch_format import BatchFormat
from batchfeed.batching.collate import transformed
from batchfeed.batching.sizes import finished_bytes
from batchfeed.errors import TooLarge
from batchfeed.protocol import Steps
from batchfeed.records.records import Records, joined
from batchfeed.schema.limits import Limits
from batchfeed.transforms.run import Constants

# A fetch gets later steps only while those before them come to less than this.
_ANSWER_BYTES = 16 * 2**20

Result = TypeVar("Result")


def collate_steps(
    steps: Steps,
    batch_format: BatchFormat,
    constants: Constants,
    limits: Limits | None,
    build: Callable[[Records, int], Result],
) -> Iterator[Result]:
    """What `build` makes of each step's transformed records, for the first step and as many more as is sensible."""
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
        if (nbytes := nbytes + finished_bytes(records, batch_format)) >= _ANSWER_BYTES:
            return


def transform_steps(steps: Steps, batch_format: BatchFormat, constants: Constants, limits: Limits | None) -> Steps:
    """If the first step is too large the steps come back as they were, for the caller's client to meet the error."""
    try:
        parts = list(collate_steps(steps, batch_format, constants, limits, lambda records, step: records))
    except TooLarge:
        return steps
    return replace(steps, counts=steps.counts[: len(parts)], records=joined(parts))
