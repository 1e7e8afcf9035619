"""tf.data service, with the dispatcher and one worker in one process, and no compression.

Nothing can be pushed into it, so it only drains. Its worker holds no queue of records: it makes each padded batch with
one vectorised gather from the workload's pool, which is small enough to stay in the processor's cache. The
start of its job is timed, since the worker would otherwise run ahead.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import tensorflow as tf

from benchmarks.comparison.drivers import Batches, Job
from benchmarks.workloads import OFFSETS

service = tf.data.experimental.service


def serve(port: int) -> object:
    dispatcher = service.DispatchServer(service.DispatcherConfig(port=port))
    config = service.WorkerConfig(f"127.0.0.1:{port}", worker_address="127.0.0.1:%port%", heartbeat_interval_ms=1000)
    return dispatcher, service.WorkerServer(config)


@contextmanager
def trainer(job: Job) -> Iterator[Batches]:
    work, address = job.work, f"grpc://127.0.0.1:{job.port}"
    pool = work.pool()
    rows = tf.constant(np.concatenate([pool, np.zeros_like(pool[:1])]))

    def gather(lengths: tf.Tensor, numbers: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        places = tf.range(tf.reduce_max(lengths))
        starts = tf.cast(numbers[:, None] % OFFSETS, tf.int32)
        return tf.gather(rows, tf.where(places < lengths[:, None], starts + places, len(pool))), numbers

    columns = work.lengths().astype(np.int32), np.arange(work.count)
    plans = tf.data.Dataset.from_tensor_slices(tuple(column.reshape(-1, work.batch_size) for column in columns))
    made = plans.map(gather, num_parallel_calls=tf.data.AUTOTUNE).prefetch(tf.data.AUTOTUNE)
    identifier = service.register_dataset(address, made, compression=None)
    fetched = service.from_dataset_id("parallel_epochs", address, identifier, made.element_spec).prefetch(4)

    def batches() -> Batches:
        yield from fetched.as_numpy_iterator()

    yield batches()
