"""Wrote `samples/midway-*`, with release 0.1.0 (commit bcfaa41) checked out in RELEASE:

    PYTHONPATH=RELEASE/app python -m tests.promises.write_samples

Each sample's JSON file has what the jobs knew when the server stopped: their saved states, and the steps dealt to them.
An order that follows from a seed is that of a twin, which was given the same calls and was not stopped.
"""

import json
import lzma
import re
import signal
import tarfile
import tempfile
import time
from pathlib import Path

import batchfeed as bf
from tests.promises.midway import (
    COMPONENTS,
    JOB,
    LARGE_SIZES,
    PRIORITIES,
    SOURCES,
    WINDOW,
    digest,
    large_record,
    record,
    save_files,
)
from tests.support.http import Http
from tests.support.server import ServerProcess
from tests.support.staging import until
from tests.support.valkey import ALWAYS_ON_DISK, ValkeyProcess

SAMPLES = Path(__file__).with_name("samples")


class Writer:
    def __init__(self, server, *, snapshots=False, in_valkey=False):
        self.client, self.http = bf.Client(server.url), Http(server.port, "default")
        self.snapshots, self.in_valkey = snapshots, in_valkey

    def create(self, name, **spec):
        """The first record is ballast. To free it makes enough garbage for a folder to write a snapshot."""
        queue = self.client.create_queue(name, components=COMPONENTS, durable=True, seed=5, **spec)
        queue.enqueue(record(-1) | {"word": "x" * 3 * 2**20 * self.snapshots})
        ballast = queue.batches(1, consumer="ballast", ack="manual", prefetch=0)
        next(ballast)

        def free_ballast():
            ballast.commit()
            ballast.close()
            queue.delete_consumer("ballast")

        return queue, free_ballast

    def dealt(self, name):
        info = self.http("GET", f"{name}/consumers/run").json
        path = f"{name}/consumers/run/fetch?generation={info['generation']}"
        return [
            [self.http("POST", f"{path}&step={step}&rank={rank}").json["steps"][0]["batch"]["n"] for rank in (0, 1)]
            for step in range(info["step"], info["next_step"])
        ]

    def job(self, name):
        """Steps 0 and 1 are committed. The state after step 3 is saved, but only rank 0 has committed it."""
        queue, free_ballast = self.create(name, kind="random_shuffle", producers=2)
        with queue.writer(producer="done") as writer:
            for n in range(30):
                writer.put(record(n))
        with queue.writer(producer="busy") as writer:
            for n in range(30, 60):
                writer.put(record(n))
            writer.close()
        ranks = [queue.batches(**JOB, rank=rank) for rank in (0, 1)]
        steps, states = [], []
        for _ in range(5):
            steps.append([next(rank)["n"].tolist() for rank in ranks])
            states.append(ranks[0].state_dict())
        for rank in ranks:
            rank.commit(states[1])
        ranks[0].commit(states[3])
        free_ballast()
        next(ranks[0])
        steps[2:] = self.dealt(name)
        for rank in ranks:
            rank.close()
        return {"steps": steps, "too old": states[0], "committed": states[1], "saved": states[3]}

    def window(self, name):
        queue, free_ballast = self.create(name)
        queue.enqueue_many(map(record, range(50)))
        ranks = [queue.batches(**WINDOW, rank=rank) for rank in (0, 1)]
        first = [next(rank)["n"].tolist() for rank in ranks]
        state = ranks[0].state_dict()
        for rank in ranks:
            rank.commit(state)
            rank.close()
        free_ballast()
        steps, (consumer,) = [first, *self.dealt(name)], queue.info().consumers
        assert len(steps) > 2 and consumer.gathered and queue.size()
        return {"steps": steps, "committed": state}

    def shuffle(self, name):
        queue, free_ballast = self.create(name, kind="random_shuffle")
        queue.enqueue_many(map(record, range(30)))
        taken = queue.dequeue_many(7)["n"].tolist()
        free_ballast()
        return queue, taken

    def priority(self):
        # Valkey also keeps queues that are not durable.
        components = [bf.Component("priority", "int64"), bf.Component("n", "int64")]
        queue = self.client.create_queue("priority", kind="priority", components=components, durable=not self.in_valkey)
        queue.enqueue_many({"priority": PRIORITIES, "n": range(len(PRIORITIES))})
        queue.dequeue()
        with queue.batches(3, consumer="gone", prefetch=0) as stream:
            next(stream)

    def large(self):
        components = [bf.Component("values", "uint8", [-1]), bf.Component("name", "string")]
        queue = self.client.create_queue("large", components=components, durable=True)
        queue.enqueue_many(map(large_record, range(len(LARGE_SIZES))))
        with queue.batches(1, consumer="run", prefetch=0) as stream:
            next(stream)
        queue.close(error="the camera broke")

    def source(self, name):
        """It waits for room."""
        epochs, count = SOURCES[name.removesuffix("-twin")]
        spec = {"capacity": 50, "durable": True}
        options = {"num_epochs": epochs, "shuffle": True, "seed": 3, "parallel": 2, "block_length": 4}
        source = self.client.create_source(name, files="*.jsonl", queue=name, queue_spec=spec, **options)
        queue = self.client.queue(name)
        taken = [x for _ in range(count // 50) for x in queue.dequeue_many(50)["x"].tolist()]
        until(lambda: queue.size() == 50)
        assert source.info().state == "running"
        return queue, taken

    def reader(self):
        work = self.client.create_queue("work", components=[bf.Component("file", "text")], durable=True)
        work.enqueue_many({"file": ["1.jsonl", "0.jsonl"]})
        work.close()
        self.client.create_reader("lines", "text_line", durable=True).read_up_to(work, 5)

    def statistics(self):
        steps = bf.DataPreprocessing()
        steps.add_featurewise_zero_center()
        components = [bf.Component("v", "float32", [2], data_preprocessing=steps)]
        queue = self.client.create_queue("fitted", components=components, fit_records=2, durable=True)
        queue.enqueue_many({"v": [[1, 3], [5, 7], [100, 200]]})
        queue.dequeue_many(2)

    def lease(self):
        """Last of all, so that the lease outlives the server."""
        queue = self.client.create_queue("leased", components=COMPONENTS, durable=True)
        queue.enqueue_many(map(record, range(6)))
        queue.close()
        generation = self.http("PUT", "leased/consumers/dead", {"batch_size": 2, "lease": 2}).json["generation"]
        for step in (0, 1):
            self.http("POST", f"leased/consumers/dead/fetch?generation={generation}&step={step}&ack_before={step}")
        assert queue.info().held == 2

    def write(self):
        known = {name: self.job(name) for name in ("job", "resized-job")}
        known |= {name: self.window(name) for name in ("window", "resized-window")}
        (_, taken), (twin, taken_from_twin) = self.shuffle("shuffle"), self.shuffle("shuffle-twin")
        assert taken == taken_from_twin
        twin.close()
        known["shuffle"] = twin.dequeue_up_to(99)["n"].tolist()
        twin.delete()
        for name in SOURCES:
            (_, taken), (twin, taken_from_twin) = self.source(name), self.source(f"{name}-twin")
            assert taken == taken_from_twin
            known[name] = digest([x for batch in twin.batches(50) for x in batch["x"].tolist()])
            self.client.source(twin.name).delete()
            twin.delete()
        self.priority()
        self.large()
        self.reader()
        self.statistics()
        time.sleep(2)  # The source saves its place each second.
        self.lease()
        self.client.close()
        return known


def commands_that_rebuild(valkey):
    """Plain commands load into any version of Valkey or Redis, which a dump file does not."""
    for key in sorted(valkey("KEYS", "*")):
        match valkey("TYPE", key):
            case b"string":
                yield [b"SET", key, valkey("GET", key)]
            case b"hash":
                yield [b"HSET", key, *valkey("HGETALL", key)]
            case b"zset":
                yield [b"ZADD", key, *reversed(valkey("ZRANGE", key, 0, -1, "WITHSCORES"))]
            case other:
                raise NotImplementedError(other)
        if (left := valkey("PTTL", key)) > 0:
            yield [b"PEXPIRE", key, b"%d" % left]


def backdated(command):
    """The one edit to what the release wrote: deadlines move ten years back, so that they are past on any clock."""
    seconds = 10 * 365 * 86400
    if command[1].endswith(":deadlines"):
        command[2::2] = [str(int(milliseconds) - 1000 * seconds) for milliseconds in command[2::2]]
    if command[1].endswith(":catalog"):
        return [re.sub(r'(?<="lease_until": )\d+', lambda end: str(int(end[0]) - seconds), part) for part in command]
    return command


def save_known(name, known):
    lines = ",\n".join(f"{json.dumps(key)}: {json.dumps(value)}" for key, value in known.items())
    (SAMPLES / f"midway-{name}.json").write_text(f"{{\n{lines}\n}}\n")


def anonymous(member):
    return member.replace(uname="", gname="", deep=False)


def main(scratch):
    root = "--data-root", str(save_files(scratch / "root"))
    for name, how in (("stopped", signal.SIGTERM), ("killed", signal.SIGKILL)):
        server = ServerProcess(scratch / name, *root)
        try:
            save_known(name, Writer(server, snapshots=name == "stopped").write())
        finally:
            server.stop(how)
        with tarfile.open(SAMPLES / f"midway-{name}.tar.xz", "w:xz", preset=9) as archive:
            archive.add(scratch / name, "data", filter=anonymous)
    with ValkeyProcess(scratch, *ALWAYS_ON_DISK) as valkey:
        with ServerProcess(None, "--store", valkey.url, *root) as server:
            save_known("valkey", Writer(server, in_valkey=True).write())
        commands = [[part.decode("latin-1") for part in command] for command in commands_that_rebuild(valkey)]
    (SAMPLES / "midway-valkey.commands.xz").write_bytes(lzma.compress(json.dumps([*map(backdated, commands)]).encode()))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
