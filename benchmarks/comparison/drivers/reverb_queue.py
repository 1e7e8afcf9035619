"""DeepMind's Reverb as a first-in, first-out queue, with one item for each record and no acknowledgement.

The producer streams, with a whole enqueue under way. The trainer is Reverb's own dataset with several batches under
way, padded and prefetched by tf.data. Reverb compresses every record, and has no setting against that.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import reverb
import tensorflow as tf

from benchmarks.comparison.drivers import Batches, Job, Send

_TABLE = "queue"


def serve(port: int) -> object:
    return reverb.Server([reverb.Table.queue(_TABLE, 2**30)], port=port)


@contextmanager
def producer(job: Job) -> Iterator[Send]:
    client = reverb.Client(f"127.0.0.1:{job.port}")
    client.server_info()
    with client.writer(max_sequence_length=1, max_in_flight_items=job.work.chunk) as writer:

        def send(arrays: list[np.ndarray], numbers: np.ndarray) -> None:
            for record in zip(arrays, numbers, strict=True):
                writer.append(record)
                writer.create_item(_TABLE, 1, 1.0)
            if numbers[-1] == job.work.count - 1:
                writer.flush()

        yield send


@contextmanager
def trainer(job: Job) -> Iterator[Batches]:
    work = job.work
    samples = reverb.TimestepDataset(
        f"127.0.0.1:{job.port}",
        _TABLE,
        (tf.as_dtype(work.dtype), tf.int64),
        (tf.TensorShape([None if size < 0 else size for size in work.shape]), tf.TensorShape([])),
        max_in_flight_samples_per_worker=max(work.chunk, 4 * work.batch_size),
        num_workers_per_iterator=1,
        max_samples=work.count,
    )
    # Mapping whole batches costs far less than mapping records.
    padded = samples.padded_batch(work.batch_size).map(lambda batch: batch.data).prefetch(2)

    def batches() -> Batches:
        yield from padded.as_numpy_iterator()

    yield batches()
