"""Kills a primary of a Valkey Cluster under a producer and a trainer, and counts what its failover does.

The primary is the one with the queue's state, or one with payloads alone. Its replica is cut off half a second
earlier, which is the bad case: on loopback it would otherwise have every write.
"""

import argparse
import logging
import signal
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

import batchfeed as bf
from batchfeed.errors import DataLoss
from tests.support.server import ServerProcess
from tests.support.staging import until
from tests.support.valkey import Cluster, ValkeyProcess

PER_REQUEST = 100
CUT_OFF_SECONDS = 0.5


def produce(queue: bf.Queue, records: int) -> None:
    for start in range(0, records, PER_REQUEST):
        queue.enqueue_many({"number": range(start, start + PER_REQUEST)})
    queue.close()


def train(queue: bf.Queue) -> tuple[list[int], int, float]:
    """The numbers trained on, how many records were reported lost, and the longest wait for a batch."""
    numbers, reported, times = [], 0, []
    with queue.batches(64, lease=10) as stream:
        while True:
            try:
                for batch in stream:
                    numbers += batch["number"].tolist()
                    times.append(time.monotonic())
                return numbers, reported, float(np.diff(times).max())
            except DataLoss as loss:
                reported += len(loss.details["ids"])


def fail_over(primary: ValkeyProcess, replica: ValkeyProcess) -> None:
    replica.process.send_signal(signal.SIGSTOP)
    primary("CLIENT", "KILL", "TYPE", "replica")
    time.sleep(CUT_OFF_SECONDS)
    primary.stop()
    replica.process.send_signal(signal.SIGCONT)
    until(lambda: replica.info()["role"] == "master")
    primary.start()  # It comes back as the replica.


def run(folder: Path, records: int, durable: bool, has_state: bool) -> list[object]:
    with (
        Cluster(folder, replicas=True) as cluster,
        ServerProcess(None, "--store", cluster.url) as server,
        bf.Client(server.url) as client,
        ThreadPoolExecutor() as threads,
    ):
        components = [bf.Component("number", "int64")]
        queue = client.create_queue(
            kind="random_shuffle", min_after_dequeue=2000, durable=durable, components=components
        )
        shard = (cluster.primaries.index(cluster.primary_of(f"{{{queue.incarnation}}}")) + (not has_state)) % 3
        producer, trainer = threads.submit(produce, queue, records), threads.submit(train, queue)
        until(lambda: queue.info().counters.acknowledged > records // 5)
        fail_over(cluster.primaries[shard], cluster.replicas[shard])
        producer.result()
        numbers, reported, pause = trainer.result()
        times = np.bincount(numbers, minlength=records)
        return [f"{pause:.1f} s", int((times == 0).sum()), reported, int((times > 1).sum())]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--records", type=int, default=60_000)
    records = parser.parse_args().records
    logging.getLogger("batchfeed").setLevel(logging.ERROR)
    print("| Queue | Primary killed | Longest wait | Never trained on | Reported as `data_loss` | Trained on twice |")
    print("|---|---|--:|--:|--:|--:|")
    for durable in (False, True):
        for has_state in (True, False):
            with tempfile.TemporaryDirectory() as folder:
                row = run(Path(folder), records, durable, has_state)
            names = "durable" if durable else "plain", "the queue's state" if has_state else "payloads alone"
            print("|", " | ".join(map(str, [*names, *row])), "|", flush=True)


if __name__ == "__main__":
    main()
