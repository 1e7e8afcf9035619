"""TensorFlow's PaddingFIFOQueue in a gRPC `tf.distribute.Server`: first in, first out and unacknowledged.

`enqueue_many` takes no ragged rows, so those travel joined in one call, and the server's graph splits them and has an
enqueue for each, which costs less than a loop. The server pads. Tuned, the trainer has two calls under way, each for as
many batches as an enqueue holds. Plain, it takes one batch at a time, as the plain HTTP trainer does.
"""

from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from itertools import chain

import numpy as np
import tensorflow.compat.v1 as tf

from benchmarks.comparison.drivers import Batch, Batches, Job, Send
from benchmarks.workloads import Workload

_CALLS_UNDER_WAY = 2


def serve(port: int) -> object:
    return tf.distribute.Server({"queue": [f"127.0.0.1:{port}"]})


@contextmanager
def _graph(port: int, work: Workload) -> Iterator[tuple[tf.Session, tf.queue.PaddingFIFOQueue]]:
    """Graphs are slow to set up, so all jobs of a workload share theirs, and the queue, which each leaves empty."""
    config = tf.ConfigProto()
    config.graph_options.rewrite_options.disable_meta_optimizer = True  # It is slow, and these graphs need none.
    with tf.Graph().as_default():
        shapes = [[None if size < 0 else size for size in work.shape], []]
        queue = tf.queue.PaddingFIFOQueue(-1, [work.dtype, "int64"], shapes, shared_name=work.dtype)
        yield tf.Session(f"grpc://127.0.0.1:{port}", config=config), queue


@cache
def _sender(port: int, work: Workload) -> Send:
    with _graph(port, work) as (session, queue):
        values = tf.placeholder(work.dtype, [None, *work.shape[1:]] if work.is_ragged else [None, *work.shape])
        labels, lengths = tf.placeholder("int64", [None]), tf.placeholder("int64", [work.chunk])
        if work.is_ragged:
            join, before = np.concatenate, []
            for record in zip(tf.split(values, lengths), tf.unstack(labels, work.chunk), strict=True):
                with tf.control_dependencies(before):
                    before = [enqueue := queue.enqueue(record)]
        else:
            join, enqueue = np.stack, queue.enqueue_many([values, labels])
        call, take_back = session.make_callable(enqueue, [values, labels, lengths]), queue.dequeue_many(work.chunk)

    def send(arrays: list[np.ndarray], numbers: np.ndarray) -> None:
        call(join(arrays), numbers, np.fromiter(map(len, arrays), np.int64))

    send(work.arrays(work.chunk), np.arange(work.chunk))  # The first call sets the graph up.
    session.run(take_back)
    return send


@cache
def _taker(port: int, work: Workload, batches: int) -> Callable[[], list[Batch]]:
    with _graph(port, work) as (session, queue):
        size = tf.placeholder("int32", [])
        call = session.make_callable([queue.dequeue_many(size) for _ in range(batches)], [size])
    call(0)  # The first call sets the graph up.
    return lambda: call(work.batch_size)


@contextmanager
def producer(job: Job) -> Iterator[Send]:
    yield _sender(job.port, job.work)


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
    work = job.work
    if job.options["tuned"]:
        yield _ahead(_taker(job.port, work, work.round // work.batch_size), work.count // work.round)
    else:
        yield chain.from_iterable(iter(_taker(job.port, work, 1), None))
