"""A server's resident memory against `--max-memory`, in the cases that are hardest on an allocator.

Each case has a server of its own, fills it until enqueues would wait, and at last drains it. The figures are what the
server has beyond its size after a few first calls. The peak is the kernel's own mark, so this needs Linux.
"""

import argparse
import re
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

import batchfeed as bf
from batchfeed.errors import DeadlineExceeded, PartlyAccepted
from tests.support.http import SAFETENSORS, Http
from tests.support.server import ServerProcess

MIB = 2**20
# Requests are this small, so that their own buffers hide nothing.
MOST_RECORDS, MOST_BYTES = 8192, MIB
NUMBER = [bf.Component("x", "int64")]
BYTES = [bf.Component("x", "uint8", [-1])]


class Rig:
    def __init__(self, server: ServerProcess, client: bf.Client) -> None:
        self.http, self.client, self.queues = Http(server.port, "default"), client, []

    def queue(self, components: list[bf.Component], kind: str = "random_shuffle", durable: bool = False) -> bf.Queue:
        name = f"q{len(self.queues)}"
        self.queues.append(self.client.create_queue(name, components=components, kind=kind, durable=durable))
        return self.queues[-1]


class Memory(NamedTuple):
    peak: int
    drained: int


def some(size: int | None) -> dict[str, np.ndarray]:
    """Records of `size` bytes, or else numbers."""
    if size is None:
        return {"x": np.random.default_rng(0).integers(0, 2**40, MOST_RECORDS)}
    return {"x": np.ones((min(MOST_RECORDS, max(1, MOST_BYTES // size)), size), np.uint8)}


def fill(queue: bf.Queue, size: int | None = None) -> None:
    records = some(size)
    try:
        while True:
            queue.enqueue_many(records, timeout=0)
    except (PartlyAccepted, DeadlineExceeded) as error:
        assert "--max-memory" in str(error), error


def drain(queue: bf.Queue, to: float = 0) -> None:
    """Leave this part of the records."""
    info = queue.info()
    at_once = min(MOST_RECORDS, max(1, MOST_BYTES * info.size // max(1, info.bytes)))
    for left in range(info.size - int(info.size * to), 0, -at_once):
        queue.dequeue_many(min(left, at_once), layout="ragged")


def changing_sizes(first: int, second: int) -> Callable[[Rig], None]:
    def case(rig: Rig) -> None:
        fill(queue := rig.queue(BYTES), first)
        drain(queue, to=0.1)
        fill(queue, second)

    return case


def priority(rig: Rig) -> None:
    fill(rig.queue(NUMBER, "priority"))


def in_turn(components: list[bf.Component], size: int | None) -> Callable[[Rig], None]:
    def case(rig: Rig) -> None:
        for kind in ("random_shuffle", "fifo", "random_shuffle"):
            fill(queue := rig.queue(components, kind), size)
            drain(queue, to=0.15)

    return case


def held_steps(rig: Rig) -> None:
    fill(queue := rig.queue(NUMBER))
    path, count = f"{queue.name}/consumers/holder", queue.size()
    generation = rig.http("PUT", path, {"n": 1}).json["generation"]
    while (step := count - queue.size()) < count:
        query = f"generation={generation}&step={step}&max_steps={MOST_RECORDS}&layout=raw"
        assert rig.http("POST", f"{path}/fetch?{query}", Accept=SAFETENSORS).status == 200
    rig.http("DELETE", path)


def durable_index(rig: Rig) -> None:
    fill(queue := rig.queue(NUMBER, "fifo", durable=True))
    drain(queue, to=0.3)  # Its log is now long enough for a snapshot.
    fill(queue)


CASES = {
    "200 bytes, then 64 KiB": changing_sizes(200, 2**16),
    "64 KiB, then 200 bytes": changing_sizes(2**16, 200),
    "200 bytes, then 16 KiB": changing_sizes(200, 2**14),
    "40 KiB, then 1 MiB": changing_sizes(40 * 2**10, MIB),
    "priority queue of numbers": priority,
    "three queues of numbers in turn": in_turn(NUMBER, None),
    "three queues of 500 bytes in turn": in_turn(BYTES, 500),
    "all held, in batches of one": held_steps,
    "durable queue of numbers": durable_index,
}


def measure(case: Callable[[Rig], None], max_memory: int) -> Memory:
    with (
        tempfile.TemporaryDirectory() as folder,
        ServerProcess(folder, "--max-memory", str(max_memory), fork=False) as server,
        bf.Client(server.url) as client,
    ):

        def resident(field: str) -> int:
            return 1024 * int(
                re.search(rf"{field}:\s*(\d+)", Path(f"/proc/{server.process.pid}/status").read_text())[1]
            )

        rig = Rig(server, client)
        rig.queue(BYTES).enqueue_many(some(200))
        drain(rig.queues[0])
        idle = resident("VmRSS")
        case(rig)
        for queue in rig.queues:
            drain(queue)
        return Memory(resident("VmHWM") - idle, resident("VmRSS") - idle)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--max-memory", type=int, default=256, help="in MiB")
    parser.add_argument("--cases", default="", help="only those whose name has this in it")
    arguments = parser.parse_args()
    limit = arguments.max_memory * MIB
    print(
        "| Case | Peak, MiB | Peak / `--max-memory` | Drained, MiB | Drained / `--max-memory` |\n|---|--:|--:|--:|--:|"
    )
    for name, case in CASES.items():
        if arguments.cases in name:
            figures = (f"{nbytes / MIB:.0f} | {nbytes / limit:.2f}" for nbytes in measure(case, limit))
            print("|", " | ".join([name, *figures]), "|", flush=True)


if __name__ == "__main__":
    main()
