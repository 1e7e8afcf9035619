"""A held-out queue, read whole in every round of evaluation."""

import hashlib
import logging
from collections.abc import Iterator
from typing import Any

from batchfeed.client.consuming.session import LEASE_SECONDS
from batchfeed.client.queues import Queue
from batchfeed.errors import InvalidArgument
from batchfeed.records.batch import Batch
from batchfeed.torch.dataset import QueueDataset
from batchfeed.torch.place import Place

_log = logging.getLogger("batchfeed")


def held_out_queue(dataset: QueueDataset) -> Queue:
    queue = dataset.queue
    if not isinstance(queue, Queue) or not queue.info().spec.keep:
        raise InvalidArgument(
            "every evaluation reads all the held-out records again, so it needs a queue that was created with "
            "keep=True, and not a subscription"
        )
    return queue


def evaluation_batches(dataset: QueueDataset, place: Place) -> Iterator[Batch]:
    """This rank's share of each step, without fillers. So the last batches may have no record."""
    queue = held_out_queue(dataset)
    if not queue.is_closed():
        _log.warning("queue %r is still open, and evaluation will not end until it is closed", queue.name)
    options: dict[str, Any] = dataset.options | {"consumer": "evaluation", "ack": "manual", "last": "pad"}
    options |= Place(0, place.world_size)._asdict() | {"keep_checkpoints": None}
    # Nothing is committed, so every round and every process finds the same steps. Whoever batches alike shares one
    # subscription, because a queue may have fewer subscriptions than a job has ranks.
    name = "evaluation-" + hashlib.sha256(repr(sorted(options.items())).encode()).hexdigest()[:16]
    options["rank"] = place.rank
    with (
        queue.subscribe(name, kind="fifo", lease=LEASE_SECONDS) as subscription,
        subscription.batches(**options) as stream,
    ):
        for batch in stream:
            yield batch.without_fillers()
