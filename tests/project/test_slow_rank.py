"""A real DistributedDataParallel job, whose ranks meet in each backward pass."""

import subprocess
import sys
import time
from contextlib import ExitStack

import psutil
import pytest

from tests.support.server import clean_environment
from tests.support.staging import NUMBER

pytest.importorskip("torch", reason="needs PyTorch: run `make torch`")

# Each fault is a consumer of a queue of its own, and lasts until that queue is closed.
TRAINER = """
import sys, time, torch, batchfeed as bf
from batchfeed.torch import QueueDataset

rank, container, rendezvous = int(sys.argv[1]), *sys.argv[2:]
torch.distributed.init_process_group("gloo", f"file://{rendezvous}", rank=rank, world_size=2)
model, client = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1)), bf.Client()

def sleeps(step):
    time.sleep(1 if rank == 1 else 0.05)

def computes(step):
    sum(number * number for number in range(2 * 10**6 * (rank == 0)))

def hangs(step):
    time.sleep(1000 if rank == 1 and step == 3 else 0.01)

for fault in (sleeps, computes, hangs):
    queue = client.queue(fault.__name__, container=container)
    with QueueDataset(queue, 1, consumer="run", ack="manual", distributed=True) as dataset:
        for step, batch in enumerate(dataset):
            fault(step)
            model(batch["x"].float()[:, None]).sum().backward()
            torch.distributed.broadcast(is_over := torch.tensor(rank == 0 and queue.is_closed()), 0)
            if is_over:
                break
"""


@pytest.mark.timeout(300)
def test_the_rank_that_sleeps_computes_or_hangs_is_named(server, client, http, container, tmp_path):
    faults = {
        "sleeps": ("Rank 1 of 'run' is slow", "in sleeps"),
        "computes": ("Rank 0 of 'run' is slow", "in <genexpr>"),
        "hangs": ("Rank 1 of 'run' has been in one step", "in hangs"),
    }
    queues = {name: client.create_queue(name, container=container, components=NUMBER) for name in faults}
    for queue in queues.values():
        queue.enqueue_many({"x": range(10_000)})
    loopback = next(name for name in psutil.net_if_addrs() if name.startswith("lo"))
    environment = clean_environment(BATCHFEED_URL=server.url, GLOO_SOCKET_IFNAME=loopback, OMP_NUM_THREADS="1")
    with ExitStack() as stack:
        commands = ([sys.executable, "-c", TRAINER, rank, container, tmp_path / "rendezvous"] for rank in "01")
        ranks = [stack.enter_context(subprocess.Popen(command, env=environment)) for command in commands]
        for rank in ranks:
            stack.callback(rank.kill)
        for name, (who, where) in faults.items():
            while not (verdict := http("GET", f"{name}/status").json["verdict"]).startswith(who):
                assert [rank.poll() for rank in ranks] == [None, None]
                assert " is slow" not in verdict or verdict.startswith(who[:6]), "the other rank is blamed"
                time.sleep(0.1)
            assert where in verdict
            queues[name].close()
