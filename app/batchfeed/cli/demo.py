"""`batchfeed demo`: a server, two producers and two trainers, each in a process of its own."""

import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from multiprocessing.connection import Connection, wait
from typing import Any

import numpy as np
from rich.progress import BarColumn, MofNCompleteColumn, Progress

from batchfeed.cli.terminal import exit_on_signals
from batchfeed.client.clients import Client
from batchfeed.client.queues import Queue
from batchfeed.errors import BatchfeedError, DataLoss, Unavailable
from batchfeed.schema.component import Component

PRODUCERS = TRAINERS = 2
BATCH_SIZE = 64
CHUNK = 1024


def run_demo(records: int) -> None:
    with exit_on_signals(), _server() as url, Client(url) as client, ExitStack() as stack:
        queue = client.create_queue(
            "demo",
            kind="random_shuffle",
            capacity=50_000,
            min_after_dequeue=10_000,
            components=[Component("tokens", "int32", [-1]), Component("number", "int64")],
        )
        print(
            f"Serving on {url}: {PRODUCERS} producers, {TRAINERS} trainers, shuffled, padded batches of {BATCH_SIZE}."
        )
        shares = [range(index, records, PRODUCERS) for index in range(PRODUCERS)]
        producers = [stack.enter_context(_worker(_produce, queue, share)) for share in shares]
        trainers = [stack.enter_context(_worker(_train, queue)) for _ in range(TRAINERS)]
        for worker in producers + trainers:
            _receive(worker)
        began = time.perf_counter()
        for worker in producers + trainers:
            worker.send("go")
        with Progress("{task.description}", BarColumn(), MofNCompleteColumn()) as progress:
            bars = progress.add_task("produced", total=records), progress.add_task("trained", total=records)

            def show() -> None:
                counters = queue.info().counters
                progress.update(bars[0], completed=counters.enqueued)
                progress.update(bars[1], completed=counters.acknowledged)

            _gather(producers, trainers, show)
            queue.close()
            seen = np.concatenate(_gather(trainers, [], show))
            seconds = time.perf_counter() - began
    print(f"{records:,} records in {seconds:.2f} s: {records / seconds:,.0f} records/s")
    times = np.bincount(seen, minlength=records)
    if (times != 1).any():
        raise DataLoss(f"{(times == 0).sum()} records never arrived, and {(times > 1).sum()} arrived more than once")
    print("Every record arrived exactly once.")


def _produce(queue: Queue, numbers: range) -> None:
    random = np.random.default_rng(numbers.start)
    words = random.integers(1, 30_000, 512, np.int32)
    sentences = [words[:length] for length in random.lognormal(4.6, 0.7, CHUNK).clip(8, 512).astype(int)]
    for start in range(0, len(numbers), CHUNK):
        chunk = numbers[start : start + CHUNK]
        queue.enqueue_many({"tokens": sentences[: len(chunk)], "number": chunk})


def _train(queue: Queue) -> Any:
    return np.concatenate([np.empty(0, np.int64), *(batch["number"] for batch in queue.batches(BATCH_SIZE))])


@contextmanager
def _server() -> Iterator[str]:
    with tempfile.TemporaryDirectory() as folder:
        flags = ["--host", "127.0.0.1", "--port", "0", "--data-dir", folder]
        command = [sys.executable, "-m", "batchfeed", "serve", *flags]
        # The user's own settings, such as a token file or a store, are not for this server.
        environment = {name: value for name, value in os.environ.items() if not name.startswith("BATCHFEED_")}
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment) as server:
            try:
                assert server.stderr is not None
                line = ""
                for line in server.stderr:
                    if "serving on " in line:
                        yield line.split()[-1]
                        return
                raise Unavailable(f"the server did not start: {line.strip()}")
            finally:
                server.terminate()


@contextmanager
def _worker(work: Callable[..., Any], *arguments: Any) -> Iterator[Connection]:
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=_work_when_told, args=(theirs, work, *arguments), daemon=True)
    process.start()
    theirs.close()
    try:
        yield ours
    finally:
        process.terminate()
        process.join()
        ours.close()


def _work_when_told(parent: Connection, work: Callable[..., Any], *arguments: Any) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # On Ctrl-C the parent stops everyone.
    parent.send("ready")
    parent.recv()
    parent.send(work(*arguments))


def _receive(worker: Connection) -> Any:
    try:
        return worker.recv()
    except EOFError:
        raise BatchfeedError("a process of the demo died") from None


def _gather(workers: list[Connection], others: list[Connection], show: Callable[[], None]) -> list[Any]:
    """The workers' results. The others are watched too, since their death would leave the workers waiting."""
    results: dict[Connection, Any] = {}
    while len(results) < len(workers):
        watched = [worker for worker in workers + others if worker not in results]
        ready = wait(watched, 0.1)
        results |= {worker: _receive(worker) for worker in watched if worker in ready}
        show()
    return list(results.values())
