"""Records per second from one producer to one trainer: batchfeed in memory, batchfeed on disk, and a Redis list.

The Redis list needs redis-server and `pip install 'redis[hiredis]'`.
"""

import argparse
import multiprocessing
import socket
import statistics
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing.connection import Connection

import numpy as np

import batchfeed as bf
from benchmarks.workloads import WORKLOADS, Workload
from tests.support.server import ServerProcess

Batches = Iterator[tuple[np.ndarray, np.ndarray]]


class Batchfeed:
    """The public client with its defaults: shuffled, validated and acknowledged."""

    def __init__(self, work: Workload, durable: bool) -> None:
        self.work, self.durable = work, durable

    @contextmanager
    def serving(self) -> Iterator[None]:
        with tempfile.TemporaryDirectory() as folder:
            server = ServerProcess(folder)
            try:
                self.queue = bf.Client(server.url).create_queue(
                    kind="random_shuffle", components=self.work.components, durable=self.durable
                )
                yield
            finally:
                server.stop()

    def connect(self) -> None:
        self.queue.size()

    def send(self, arrays: list[np.ndarray], numbers: range) -> None:
        self.queue.enqueue_many({"values": arrays, "number": numbers})

    def batches(self) -> Batches:
        return ((batch["values"], batch["number"]) for batch in self.queue.batches(self.work.batch_size))


class RedisList:
    """Raw records in a list: first in, first out, unchecked, unacknowledged and not persisted."""

    def __init__(self, work: Workload) -> None:
        self.work = work

    @contextmanager
    def serving(self) -> Iterator[None]:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        command = ["redis-server", "--bind", "127.0.0.1", "--port", str(self.port), "--save", ""]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
            try:
                next(line for line in server.stdout or () if "Ready to accept" in line)
                yield
            finally:
                server.kill()

    def connect(self) -> None:
        import redis

        self.redis = redis.Redis("127.0.0.1", self.port, socket_read_size=2**20)
        self.redis.ping()

    def send(self, arrays: list[np.ndarray], numbers: range) -> None:
        self.redis.rpush("q", *[array.tobytes() + n.to_bytes(8) for array, n in zip(arrays, numbers, strict=True)])

    def batches(self) -> Batches:
        while True:
            _, items = self.redis.blmpop(0, 1, "q", direction="LEFT", count=self.work.batch_size)
            rows = [np.frombuffer(memoryview(item)[:-8], self.work.dtype).reshape(self.work.shape) for item in items]
            padded = np.zeros((len(rows), max(map(len, rows)), *self.work.shape[1:]), self.work.dtype)
            for index, row in enumerate(rows):
                padded[index, : len(row)] = row
            yield padded, np.array([int.from_bytes(item[-8:]) for item in items])


System = Batchfeed | RedisList
SYSTEMS = {
    "memory": lambda work: Batchfeed(work, durable=False),
    "durable": lambda work: Batchfeed(work, durable=True),
    "redis": RedisList,
}


def produce(system: System, parent: Connection) -> None:
    work, arrays = system.work, system.work.arrays()
    system.connect()
    parent.send("ready")
    parent.recv()
    for start in range(0, work.count, work.chunk):
        system.send(arrays[start : start + work.chunk], range(start, start + work.chunk))
    parent.send("done")
    parent.recv()


def train(system: System, parent: Connection) -> None:
    seen, left = [], system.work.count
    system.connect()
    parent.send("ready")
    parent.recv()
    batches = system.batches()
    while left > 0:
        values, numbers = next(batches)
        seen.append(numbers)
        left -= len(numbers)
    parent.send("done")
    arrays = system.work.arrays()
    assert sorted(np.concatenate(seen)) == list(range(system.work.count))
    for row, number in zip(values, numbers, strict=True):
        assert np.array_equal(row[: len(arrays[number])], arrays[number])
        assert not row[len(arrays[number]) :].any()
    parent.send("checked")


def measure(system: System, mode: str) -> float:
    context = multiprocessing.get_context("spawn")
    with system.serving():
        pipes, processes = [], []
        for role in (produce, train):
            ours, theirs = context.Pipe()
            processes.append(context.Process(target=role, args=(system, theirs), daemon=True))
            processes[-1].start()
            theirs.close()
            ours.recv()
            pipes.append(ours)
        producer, trainer = pipes
        began = time.perf_counter()
        producer.send("go")
        if mode == "drain":
            producer.recv()
            began = time.perf_counter()
        trainer.send("go")
        trainer.recv()
        seconds = time.perf_counter() - began
        trainer.recv()
        producer.send("stop")
        for process in processes:
            process.join()
    return system.work.count / seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--systems", nargs="+", choices=SYSTEMS, default=list(SYSTEMS))
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--modes", nargs="+", choices=["stream", "drain"], default=["stream", "drain"])
    arguments = parser.parse_args()
    for name in arguments.workloads:
        for mode in arguments.modes:
            rates: dict[str, list[float]] = {system: [] for system in arguments.systems}
            for _ in range(arguments.runs):
                for system, measured in rates.items():
                    measured.append(measure(SYSTEMS[system](WORKLOADS[name]), mode))
            print(
                name, mode, *(f"{system}={statistics.median(each):,.0f}" for system, each in rates.items()), flush=True
            )


if __name__ == "__main__":
    main()
