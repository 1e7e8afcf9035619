"""A stream's own thread. It renews the lease, samples where the loop is, and reports a loop that is stuck."""

import math
import random
import time
from contextlib import suppress

from batchfeed.client.consuming.cursor import Cursor
from batchfeed.client.consuming.loop_meter import REPORT_SECONDS, LoopMeter
from batchfeed.client.consuming.stack_samples import sample
from batchfeed.client.runtime import Threads
from batchfeed.errors import BatchfeedError
from batchfeed.protocol import QueueBackend
from batchfeed.schema.batch import ConsumerSpec

# The time between samples varies, so that they do not keep meeting the same part of a step.
_SAMPLE_SECONDS = 0.02, 0.08
_jitter = random.SystemRandom()


async def beat(backend: QueueBackend, cursor: Cursor, meter: LoopMeter, spec: ConsumerSpec) -> None:
    """It runs until it is cancelled."""
    renew_every, sent_at = (spec.lease or math.inf) / 4, time.monotonic()
    while True:
        # A lone rank has no other to be compared with, and so is not sampled.
        thread = meter.thread if spec.processes > 1 else None
        pause = _jitter.uniform(*_SAMPLE_SECONDS) if thread else REPORT_SECONDS
        await Threads().sleep(max(0.0, min(pause, sent_at + renew_every - time.monotonic())))
        now = time.monotonic()
        if thread and (found := sample(thread)):
            meter.add(found, now)
        if now < cursor.parked_until:
            sent_at = now
        elif (report := meter.report_if_stuck(now)) or now >= sent_at + renew_every:
            with suppress(BatchfeedError):
                await backend.ack(cursor.consumer_rank, None, report)
            sent_at = time.monotonic()
