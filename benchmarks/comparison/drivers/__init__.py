"""One module for each system. It runs in that system's environment, and has:

- `producer(job)`, a context manager that gives a `Send`;
- `trainer(job)`, a context manager that gives `Batches`, and must take nothing until the first is asked for;
- `serve(port)`, unless the server is a program of its own. What it returns is kept alive.

Entering and leaving are not timed. The producer enters first and leaves first.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from benchmarks.workloads import Workload

Send = Callable[[list[np.ndarray], np.ndarray], object]  # The records of one request, and their numbers.
Batch = tuple[np.ndarray, np.ndarray]  # Padded values, and their numbers.
Batches = Iterator[Batch]


class Job(NamedTuple):
    work: Workload
    port: int
    name: str  # For the queue; no two jobs share one.
    options: dict[str, Any]


def pad(rows: Sequence[np.ndarray]) -> np.ndarray:
    padded = np.empty((len(rows), max(map(len, rows)), *rows[0].shape[1:]), rows[0].dtype)
    for target, row in zip(padded, rows, strict=True):
        target[: len(row)] = row
        target[len(row) :] = 0
    return padded
