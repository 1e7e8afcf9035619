"""Reading and parsing variable-length Examples, beside TensorFlow and the `tfrecord` package.

All read the same cached, uncompressed file. Their passes alternate, and each one's median is shown.
"""

import argparse
import json
import os
import subprocess
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from itertools import islice
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np

import batchfeed as bf

# The dtype of the values, the median length, and how many records.
WORKLOADS = {"sentences": ("int64", 12, 60_000), "tokens": ("int64", 100, 50_000), "floats": ("float32", 400, 25_000)}
PEERS = {
    "tensorflow": "TFRecordDataset, batch, parse_example",
    "tensorflow_tuned": "The same, with AUTOTUNE and prefetch",
    "package": "`tfrecord` package",
}
Pass = dict[str, Any]


def write_file(path: str, dtype: str, length: int, count: int) -> list[int]:
    random = np.random.default_rng(0)
    lengths = random.lognormal(np.log(length), 0.7, count).clip(1, 5 * length).astype(int)
    pool = random.integers(0, 50_000, 2**20).astype(dtype)
    with bf.TFRecordWriter(path) as writer:
        for number, size in enumerate(lengths.tolist()):
            writer.write(bf.make_example({"values": pool[number * 7919 % 10**6 :][:size], "number": number}))
    return [count, int(lengths.sum())]


def ours(path: str, dtype: str, batch_size: int) -> Pass:
    features = {"values": bf.VarLenFeature(dtype), "number": bf.FixedLenFeature([], "int64")}
    began, cpu_began = time.perf_counter(), time.process_time()
    records = values = 0
    payloads = bf.read_tfrecords(path)
    while batch := list(islice(payloads, batch_size)):
        parsed = bf.parse_example(batch, features)
        records, values = records + len(parsed["number"]), values + len(parsed["values"].values)
    return {"seconds": time.perf_counter() - began, "cpu": time.process_time() - cpu_began, "totals": [records, values]}


def start_peer(python: str) -> "subprocess.Popen[str]":
    command = [python, str(Path(__file__).with_name("examples_peers.py"))]
    environment = os.environ | {"TF_CPP_MIN_LOG_LEVEL": "3"}
    return subprocess.Popen(command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def ask(peer: "subprocess.Popen[str]", reader: str, **options: Any) -> Pass:
    print(json.dumps({"reader": reader, **options}), file=peer.stdin, flush=True)
    return json.loads(peer.stdout.readline())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", metavar="PYTHON", help="a Python that has tensorflow and tfrecord installed")
    parser.add_argument("--batch-size", type=int, default=512)
    parser.add_argument("--passes", type=int, default=3)
    options = parser.parse_args()
    readers: dict[str, Callable[..., Pass]] = {"batchfeed": ours}
    with ExitStack() as stack:
        path = os.path.join(stack.enter_context(tempfile.TemporaryDirectory()), "examples.tfrecord")
        for reader, label in PEERS.items() if options.peers else ():
            readers[label] = partial(ask, stack.enter_context(start_peer(options.peers)), reader)
        write_file(path, "int64", 10, 1000)
        for read in readers.values():  # So that no import is timed.
            read(path=path, dtype="int64", batch_size=options.batch_size)
        print("| Examples | Reader | Records/s | CPU µs a record |\n|---|---|--:|--:|")
        for name, (dtype, length, count) in WORKLOADS.items():
            totals = write_file(path, dtype, length, count)
            passes = [
                {label: read(path=path, dtype=dtype, batch_size=options.batch_size) for label, read in readers.items()}
                for _ in range(options.passes)
            ]
            for label in readers:
                assert all(each[label]["totals"] == totals for each in passes), label
                seconds, cpu = (median(each[label][key] for each in passes) for key in ("seconds", "cpu"))
                what = f"{name}: {totals[1] / count:.0f} {dtype} on average"
                print(f"| {what} | {label} | {count / seconds:,.0f} | {cpu / count * 1e6:.2f} |", flush=True)


if __name__ == "__main__":
    main()
