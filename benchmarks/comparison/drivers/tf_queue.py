"""TensorFlow's PaddingFIFOQueue in a gRPC `tf.distribute.Server`: first in, first out and unacknowledged.

`enqueue_many` takes no ragged rows, so those travel joined in one call, and a loop in the server's graph enqueues them.
The server pads. Tuned, the trainer has two calls under way, each for as many batches as an enqueue holds. Plain, it
takes one batch at a time, as the plain HTTP trainer does.
"""

from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import tensorflow.compat.v1 as tf

from benchmarks.comparison.drivers import Batch, Batches, Job, Send

_CALLS_UNDER_WAY = 2


def serve(port: int) -> object:
    return tf.distribute.Server({"queue": [f"127.0.0.1:{port}"]})


@contextmanager
def _connected(job: Job) -> Iterator[tuple[tf.Session, tf.queue.PaddingFIFOQueue]]:
    with tf.Graph().as_default(), tf.Session(f"grpc://127.0.0.1:{job.port}") as session:
        shape = [None if size < 0 else size for size in job.work.shape]
        yield session, tf.queue.PaddingFIFOQueue(-1, [job.work.dtype, "int64"], [shape, []], shared_name=job.name)


@contextmanager
def producer(job: Job) -> Iterator[Send]:
    work = job.work
    with _connected(job) as (session, queue):
        values = tf.placeholder(work.dtype, [None, *work.shape[1:]] if work.is_ragged else [None, *work.shape])
        labels, ends = tf.placeholder("int64", [None]), tf.placeholder("int64", [None])

        def enqueue_row(row: tf.Tensor) -> tf.Tensor:
            with tf.control_dependencies([queue.enqueue([values[ends[row] : ends[row + 1]], labels[row]])]):
                return row + 1

        if work.is_ragged:
            enqueue, join = tf.while_loop(lambda row: row < tf.size(labels), enqueue_row, [0]), np.concatenate
        else:
            enqueue, join = queue.enqueue_many([values, labels]), np.stack
        call = session.make_callable(enqueue, [values, labels, ends])
        call(np.zeros([0, *values.shape[1:]], work.dtype), [], [0])  # The first call sets the graph up.
        yield lambda arrays, numbers: call(join(arrays), numbers, np.cumsum([0, *map(len, arrays)]))


def _ahead(call: Callable[[], list[Batch]], calls: int) -> Batches:
    with ThreadPoolExecutor(_CALLS_UNDER_WAY) as threads:
        pending = deque()
        while calls or pending:
            while calls and len(pending) < _CALLS_UNDER_WAY:
                pending.append(threads.submit(call))
                calls -= 1
            yield from pending.popleft().result()


@contextmanager
def trainer(job: Job) -> Iterator[Batches]:
    work, tuned = job.work, job.options["tuned"]
    with _connected(job) as (session, queue):
        size, batches = tf.placeholder("int32", []), work.round // work.batch_size if tuned else 1
        dequeue = session.make_callable([queue.dequeue_many(size) for _ in range(batches)], [size])
        dequeue(0)  # The first call sets the graph up.
        if tuned:
            yield _ahead(lambda: dequeue(work.batch_size), work.count // work.round)
        else:
            yield iter(lambda: dequeue(work.batch_size)[0], None)
