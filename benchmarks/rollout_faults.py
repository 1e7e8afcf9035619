"""Kills the workers, the reward stage, the ranks and the server of a paced queue at random, and counts the harm.

Workers take long-tailed times. Half their groups go through a reward stage, which discards some. The "model" is the
list of the records that were trained on, saved with the stream's state every few updates. As under torchrun, one
rank's death ends the job. It starts again with one to three ranks, now and then from the checkpoint before the last.
With --valkey, two servers share the queues, and each process picks one.
"""

import argparse
import json
import logging
import multiprocessing
import random
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import ExitStack, suppress
from multiprocessing.synchronize import Barrier
from pathlib import Path

import numpy as np

import batchfeed as bf
from batchfeed.errors import QueueClosed, TicketExpired
from tests.support.server import ServerProcess
from tests.support.valkey import ValkeyProcess

COMPONENTS = [bf.Component("tokens", "int32", [-1]), bf.Component("place", "int64"), bf.Component("size", "int64")]
GROUPS, MAX_LAG, WORKERS, SAVE_EVERY = 6, 2, 5, 3
LEASE_SECONDS, POLL_SECONDS, PATIENCE_SECONDS = 1.0, 0.01, 90
VICTIMS = ("worker", "rank", "reward", "server")
WORLD_SIZES = (2, 3, 3, 1, 2, 2, 1, 1)  # Of the job's starts, in turn.
HARMS = ("split", "too_stale", "trained_twice", "lost", "short_updates", "uneven_steps")

_processes = multiprocessing.get_context("forkserver")
_processes.set_forkserver_preload(["batchfeed.client.clients", "benchmarks.ownership"])


def attach(url: str, name: str) -> bf.Queue:
    logging.getLogger("batchfeed").setLevel(logging.ERROR)
    return bf.Client(url, retry_for=60).queue(name)


def note_stored(folder: Path, key: str) -> None:
    with (folder / "stored").open("a") as file:
        file.write(f"{key}\n")


def work(url: str, folder: Path) -> None:
    queue, raw = attach(url, "paced"), attach(url, "raw")
    with suppress(QueueClosed):
        while True:
            with queue.reserve(lease=LEASE_SECONDS) as ticket, suppress(TicketExpired):
                time.sleep(min(0.3, 0.004 * random.paretovariate(1)))
                size, via = random.randint(1, 5), random.choice([None, raw])
                ticket.put([[np.ones(random.randint(1, 30), np.int32), place, size] for place in range(size)], via=via)
                if via is None:
                    note_stored(folder, ticket.key)


def reward(url: str, folder: Path) -> None:
    queue = attach(url, "paced")
    for batch in attach(url, "raw").batches(groups=1, consumer="reward"):
        records = {"tokens": batch.rows("tokens"), "place": batch["place"], "size": batch["size"]}
        if random.random() < 0.1:
            queue.discard(batch.keys[0])
        elif queue.enqueue_group(records, key=batch.keys[0]):
            note_stored(folder, batch.keys[0])


def train(url: str, folder: Path, rank: int, world_size: int, barrier: Barrier) -> None:
    queue, rows, path = attach(url, "paced"), [], folder / "checkpoints"
    checkpoints = json.loads(path.read_text())
    options = {"consumer": "job", "rank": rank, "world_size": world_size, "ack": "manual", "keep_checkpoints": 2}
    stream = queue.batches(groups=GROUPS, max_tokens=120, prefetch=20, **options)

    def save() -> None:
        (folder / f"rank{rank}").write_text(json.dumps(rows))
        rows.clear()
        barrier.wait()
        if rank == 0 and stream.state_dict() != checkpoints[-1]["state"]:
            new = [row for each in range(world_size) for row in json.loads((folder / f"rank{each}").read_text())]
            checkpoints[:] = checkpoints[-1], {"state": stream.state_dict(), "rows": checkpoints[-1]["rows"] + new}
            (folder / "draft").write_text(json.dumps(checkpoints))
            (folder / "draft").replace(path)
        barrier.wait()
        stream.commit()

    with stream:
        if checkpoints[-1]["state"]:
            stream.load_state_dict(checkpoints[-1]["state"])
        for batch in stream:
            columns = batch.keys, batch.versions.tolist(), batch["place"].tolist(), batch["size"].tolist()
            rows.append([batch.update, rank, [row for row in zip(*columns, strict=True) if row[0]]])
            if batch.ends_update:
                barrier.wait()
                queue.publish(batch.update + 1)
                if batch.update % SAVE_EVERY == 0:
                    save()
        save()


def count_harm(batches: list, confirmed: set[str], stored: int, dropped: int) -> dict[str, int]:
    """Each batch is an update, a rank, and its records' keys, versions, places in their group and sizes of it."""
    places, homes, sizes, lags = defaultdict(list), defaultdict(set), {}, {}
    steps: dict[int, Counter[int]] = defaultdict(Counter)
    for update, rank, records in batches:
        steps[update][rank] += 1
        for key, version, place, size in records:
            places[key].append(place)
            homes[key].add((update, rank))
            sizes[key], lags[key] = size, update - version
    groups = Counter(update for each in homes.values() for update, _ in each)
    return {
        "split": sum(len(homes[key]) > 1 or set(places[key]) != set(range(sizes[key])) for key in places),
        "too_stale": sum(not 0 <= lag <= MAX_LAG for lag in lags.values()),
        "trained_twice": sum(len(each) > len(set(each)) for each in places.values()),
        "lost": abs(stored - dropped - len(places)) + max(0, len(confirmed - places.keys()) - dropped),
        "short_updates": sum(groups[update] != GROUPS for update in range(max(groups))),
        "uneven_steps": sum(len(set(each.values())) > 1 for each in steps.values()),
    }


class Job:
    def __init__(self, folder: Path, urls: list[str], chance: random.Random) -> None:
        self._folder, self._urls, self._chance = folder, urls, chance
        self.world_sizes: list[int] = []
        (folder / "checkpoints").write_text(json.dumps([{"state": None, "rows": []}]))
        self.workers, self.reward = [self._start(work) for _ in range(WORKERS)], self._start(reward)
        self._start_ranks()

    @property
    def processes(self) -> list[multiprocessing.Process]:
        return [*self.workers, self.reward, *self.ranks]

    def _start(self, target: Callable[..., None], *arguments: object) -> multiprocessing.Process:
        process = _processes.Process(target=target, args=(self._chance.choice(self._urls), self._folder, *arguments))
        process.start()
        return process

    def _start_ranks(self) -> None:
        self.world_sizes.append(size := WORLD_SIZES[len(self.world_sizes) % len(WORLD_SIZES)])
        self._barrier = _processes.Barrier(size)
        self.ranks = [self._start(train, rank, size, self._barrier) for rank in range(size)]

    def kill(self, victim: str) -> None:
        if victim == "worker":
            end(self.workers.pop(self._chance.randrange(WORKERS)))
            self.workers.append(self._start(work))
        elif victim == "reward":
            end(self.reward)
            self.reward = self._start(reward)
        else:
            for rank in self._chance.sample(self.ranks, len(self.ranks)):
                end(rank)
            checkpoints = json.loads((path := self._folder / "checkpoints").read_text())
            if checkpoints[0]["state"] and self._chance.random() < 0.3:
                path.write_text(json.dumps(checkpoints[:1]))
            self._start_ranks()

    def wait_until(self, condition: Callable[[], object], queue: bf.Queue) -> None:
        give_up = time.monotonic() + PATIENCE_SECONDS
        while not condition():
            if any(process.exitcode for process in self.processes):
                raise RuntimeError("a process has failed")
            if time.monotonic() > give_up:
                raise RuntimeError(f"no progress: {queue.info().waiters}")
            time.sleep(POLL_SECONDS)


def end(process: multiprocessing.Process) -> None:
    process.kill()
    process.join()


def run(folder: Path, kills: int, too_stale: str, seed: int, valkey: bool = False) -> dict[str, int]:
    chance = random.Random(seed)
    with ExitStack() as stack:
        if valkey:
            store = stack.enter_context(ValkeyProcess(folder))
            servers = [stack.enter_context(ServerProcess(None, "--store", store.url)) for _ in range(2)]
        else:
            servers = [stack.enter_context(ServerProcess(folder / "data"))]
        client = stack.enter_context(bf.Client(servers[0].url, retry_for=60))
        queue = client.create_queue("paced", components=COMPONENTS, pacing=bf.Pacing(GROUPS, MAX_LAG, too_stale))
        raw = client.create_queue("raw", components=COMPONENTS)
        job = Job(folder, [server.url for server in servers], chance)
        stack.callback(lambda: list(map(end, job.processes)))
        for victim in chance.sample([VICTIMS[number % len(VICTIMS)] for number in range(kills)], kills):
            goal = queue.info().pacing.stored + chance.randint(1, 4 * GROUPS)
            job.wait_until(lambda goal=goal: queue.info().pacing.stored >= goal, queue)
            chance.choice(servers).kill_and_restart() if victim == "server" else job.kill(victim)
        queue.close()
        job.wait_until(lambda: not any(worker.is_alive() for worker in job.workers), queue)
        raw.close()
        job.wait_until(lambda: all(process.exitcode == 0 for process in job.processes), queue)
        pacing = queue.info().pacing
    batches = json.loads((folder / "checkpoints").read_text())[-1]["rows"]
    harm = count_harm(batches, set((folder / "stored").read_text().split()), pacing.stored, pacing.dropped)
    counts = pacing.model_dump(include={"stored", "dropped", "expired", "discarded", "next_update"})
    return harm | counts | {"kills": kills, "resizes": int(np.count_nonzero(np.diff(job.world_sizes)))}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--too-stale", choices=["wait", "drop"], default="wait")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--valkey", action="store_true")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        outcome = run(Path(folder), options.kills, options.too_stale, options.seed, options.valkey)
    print(json.dumps(outcome))
    raise SystemExit(any(outcome[harm] for harm in HARMS))


if __name__ == "__main__":
    main()
