"""What `write_samples.py` put into the `midway` samples, and so what `test_stored_midway.py` must find there."""

import json
import os
from hashlib import sha256

import numpy as np

import batchfeed as bf

COMPONENTS = [bf.Component("n", "int64"), bf.Component("tokens", "int32", [-1]), bf.Component("word", "text")]
JOB = {"batch_size": 3, "consumer": "run", "world_size": 2, "ack": "manual", "prefetch": 0}
WINDOW = {"max_tokens": 24, "window": 32, "consumer": "run", "world_size": 2, "ack": "manual", "prefetch": 0}
PRIORITIES = [5, -1, 2**63 - 1, 5, 0, -(2**63), 2**53 + 1, 2**53, -1, 5, -(2**63), -7, 0, 2**32]
# In bytes, on both sides of the sizes at which the stores cut records into chunks.
LARGE_SIZES = [2**20 + 1, 0, 9 * 2**20 + 3, 600, 3 * 2**19, 33]
# Epochs, and records taken. The short source has saved no place yet; the long one has, and its queue is ahead of it.
SOURCES = {"short-source": (3, 100), "long-source": (300, 9000)}


def digest(numbers):
    return sha256(json.dumps(numbers).encode()).hexdigest()


def record(n):
    return {"n": n, "tokens": [n] * (1 + n * 7 % 11), "word": "é" * (n % 3)}


def large_record(n):
    """It compresses well, and still no part of it can stand in for another."""
    places = np.arange(LARGE_SIZES[n])
    return {"values": ((places % 251 + places // 60_000 + n) % 256).astype(np.uint8), "name": b"\xff\0" * 20_000 * n}


def save_files(root):
    """A source goes on only if its files have the size and time that it stored, and git keeps no time."""
    root.mkdir()
    for shard in range(3):
        lines = [f'{{"x": {100 * shard + x}}}\n' for x in range(20 + shard)]
        (path := root / f"{shard}.jsonl").write_bytes("".join(lines).encode())
        os.utime(path, (1_700_000_000, 1_700_000_000))
    return root
