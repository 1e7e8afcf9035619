"""Real tokens over padded size for each way of batching, and what planning costs."""

import argparse
import asyncio
import csv
import timeit
from pathlib import Path
from typing import Any

import numpy as np

import batchfeed as bf
from batchfeed.batching.batch_format import BatchFormat
from batchfeed.batching.plan import Window, plan
from batchfeed.schema.batch import DEFAULT_WINDOW, ConsumerSpec
from batchfeed.schema.component import ResolvedComponent
from benchmarks.workloads import WORKLOADS

TOKENS = bf.Component("tokens", "int32", [-1])
MODES: dict[str, dict[str, Any]] = {
    "plain": {"batch_size": 64},
    "group_by": {"batch_size": 64, "group_by": "tokens"},
    "max_tokens": {"max_tokens": 8192},
    "pack_to": {"batch_size": 8, "pack_to": 2048},
}


def token_lengths() -> list[int]:
    return list(map(len, WORKLOADS["tokens"].arrays()))


def sentence_lengths(path: Path) -> list[int]:
    with path.open(encoding="utf-8", newline="") as file:
        return [len(row["text"].split()) for row in csv.DictReader(file)]


async def efficiency(lengths: list[int], options: dict[str, Any]) -> float:
    """From a filled, closed shuffle queue, with the last step left out."""
    queue = bf.RandomShuffleQueue([TOKENS], seed=1)
    await queue.enqueue_many({"tokens": [np.ones(length, np.int32) for length in lengths]})
    await queue.close()
    steps = np.array([(batch["tokens"].sum(), batch["tokens"].size) async for batch in queue.batches(**options)])
    assert steps[:, 0].sum() == sum(lengths)
    real, padded = steps[:-1].sum(axis=0)
    return real / padded


def planning_microseconds(lengths: list[int], options: dict[str, Any]) -> float:
    spec, random = ConsumerSpec(**options), np.random.default_rng(0)
    window = Window(DEFAULT_WINDOW, {"tokens": random.choice(lengths, DEFAULT_WINDOW)})
    seconds = timeit.repeat(
        lambda: plan(BatchFormat(spec, [ResolvedComponent(TOKENS)]), spec, window, random), number=1, repeat=21
    )
    return float(np.median(seconds)) * 1e6 / DEFAULT_WINDOW


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--csv", type=Path, help="take the lengths from the words in its `text` column")
    path = parser.parse_args().csv
    lengths = sentence_lengths(path) if path else token_lengths()
    for name, options in MODES.items():
        cost = "" if name == "plain" else f", planning {planning_microseconds(lengths, options):.2f} us a record"
        print(f"{name}: {asyncio.run(efficiency(lengths, options)):.4f}{cost}")


if __name__ == "__main__":
    main()
