"""Durable queues in a real server that has less memory than they take, or little disk."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pytest

import batchfeed as bf
from batchfeed.errors import PartlyAccepted, ResourceExhausted, Stalled
from tests.storage.test_durable_server import small_disk  # noqa: F401
from tests.support.segments import COMPONENTS, blobs
from tests.support.staging import until, xs

MIB = 2**20


def enqueue(queue, numbers, size, **options):
    return queue.enqueue_many({"x": numbers, "blob": blobs(numbers, size)}, **options)


def checked(batch, size):
    assert np.array_equal(batch["blob"], blobs(batch["x"], size))
    return xs(batch)


def test_every_kind_of_queue_holds_ten_times_the_memory_ready_held_and_uncommitted(own_server):
    server, size, count = own_server("--max-memory", str(MIB)), 10_000, 1100
    components = [COMPONENTS[0], bf.Component("blob", "uint8", [size])]
    with bf.Client(server.url) as client:
        kinds = ["fifo", "padding_fifo", "random_shuffle", "priority"]
        queues = [client.create_queue(kind, kind=kind, components=components, durable=True) for kind in kinds]
        for queue in queues:
            enqueue(queue, range(count), size, timeout=0)
            queue.close()
        streams = [queue.batches(100, consumer="trainer", prefetch=0, ack="manual") for queue in queues]
        firsts = [[checked(next(stream), size) for _ in range(10)] for stream in streams]
        assert [queue.info().held for queue in queues] == [1000] * 4
        server.kill_and_restart()
        for queue, first, stream in zip(queues, firsts, streams, strict=True):
            with queue.batches(100, consumer="trainer", prefetch=0) as again:
                seen = [checked(batch, size) for batch in again]
            assert seen[:10] == first and sorted(np.ravel(seen)) == list(range(count))
            stream.close()


def test_resident_memory_is_bounded_and_comes_back_after_a_drain(own_server, tmp_path):
    server, size = own_server("--max-memory", str(160 * MIB), fork=False), 2**17
    process, blob = psutil.Process(server.process.pid), np.ones((16, size), np.uint8)
    with bf.Client(server.url) as client:
        queue = client.create_queue("q", kind="random_shuffle", components=COMPONENTS, durable=True)
        idle, peak = process.memory_info().rss, 0
        for _ in range(200):
            queue.enqueue_many({"x": range(16), "blob": blob})
            peak = max(peak, process.memory_info().rss - idle)
        for _ in range(200):
            queue.dequeue_many(16)
            peak = max(peak, process.memory_info().rss - idle)
        assert 140 * MIB < peak < (1.25 * 160 + 32) * MIB
        until(lambda: process.memory_info().rss - idle < 64 * MIB and not list(tmp_path.rglob("*.segment")))


def test_at_max_disk_enqueues_wait_and_a_trainer_that_cannot_go_on_is_told(own_server):
    with bf.Client(own_server("--max-disk", "1MB").url) as client, ThreadPoolExecutor(1) as pool:
        queue = client.create_queue("q", kind="padding_fifo", components=COMPONENTS, durable=True)
        with pytest.raises(PartlyAccepted, match="--max-disk=1000000") as refusal:
            enqueue(queue, range(150), 10_000, timeout=0)
        assert refusal.value.accepted == 98
        scratch = client.create_queue("scratch", kind="padding_fifo", components=COMPONENTS, durable=False)
        enqueue(scratch, range(150), 10_000, timeout=0)
        rest = pool.submit(enqueue, queue, range(98, 150), 10_000)
        assert "--max-disk=1000000" in until(lambda: queue.info().waiters)[0].reason
        with pytest.raises(Stalled, match="--max-disk=1000000"):
            queue.dequeue_many(120)
        assert xs(queue.dequeue_many(60)) == list(range(60))
        rest.result()
        assert checked(queue.dequeue_many(90), 10_000) == list(range(60, 150))


@pytest.mark.parametrize(("max_disk", "drained"), [("100MB", 0.5), ("100GB", 0.9)])
def test_a_shuffle_that_has_filled_the_disk_recovers_before_it_is_empty(own_server, small_disk, max_disk, drained):  # noqa: F811
    with bf.Client(own_server("--max-disk", max_disk, prefix=small_disk).url) as client:
        queue = client.create_queue("q", kind="random_shuffle", components=COMPONENTS, durable=True)
        with pytest.raises(ResourceExhausted, match="disk is full") as refusal:
            for start in range(0, 10_000, 50):
                enqueue(queue, range(start, start + 50), 10_000)
        stored = start + refusal.value.accepted
        seen = checked(queue.dequeue_many(int(stored * drained)), 10_000)

        def takes_records():
            try:
                return enqueue(queue, range(stored, stored + 50), 10_000)
            except ResourceExhausted:
                return False

        until(takes_records)
        seen += checked(queue.dequeue_many(queue.size()), 10_000)
        assert sorted(seen) == list(range(stored + 50))


@pytest.mark.skipif(not hasattr(os, "posix_fadvise"), reason="needs posix_fadvise")
def test_the_benchmark_runs(tmp_path):
    command = [sys.executable, "-m", "benchmarks.larger_than_memory", "--scale", "0.01", "--folder", tmp_path]
    command += ["--workloads", "tokens", "--kinds", "shuffle"]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "| tokens | shuffle | cold |" in done.stdout and "\n| 100,000 |" in done.stdout
