"""A workload's records in one file, made once and mapped by every process, and the checks against them."""

import mmap
import os
from functools import lru_cache
from itertools import pairwise
from pathlib import Path

import numpy as np

from benchmarks.comparison.drivers import Batch
from benchmarks.workloads import Workload


class WrongRecords(Exception):
    pass


def save(work: Workload, path: Path) -> None:
    with path.open("wb") as file:
        file.writelines(work.arrays())
        file.flush()
        os.fsync(file.fileno())  # Or the system would write it out during a measurement.


@lru_cache(maxsize=1)
def load(work: Workload, path: Path) -> list[np.ndarray]:
    with path.open("rb") as file:
        data = np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), np.uint8)
    data[:: mmap.PAGESIZE].sum()  # Takes the page faults now.
    values = data.view(work.dtype).reshape(-1, *work.shape[1:])
    return [values[start:end] for start, end in pairwise([0, *work.lengths().cumsum().tolist()])]


class Arrivals:
    """What a trainer got.

    Comparing every byte takes about as long as moving it, and keeping every batch would time the system's page faults.
    So only a thorough run, which is not timed, compares all. Any other notes each batch's shape and each record's
    number and first value, and keeps the last batch.
    """

    def __init__(self, work: Workload, records: list[np.ndarray], thorough: bool) -> None:
        self._work, self._records, self._thorough = work, records, thorough
        self._firsts = (slice(None), *[0] * len(work.shape))
        self._seen: list[tuple[tuple[int, ...], np.ndarray, np.ndarray]] = []
        self.count = 0

    def add(self, batch: Batch) -> None:
        self._last = values, numbers = batch
        self._seen.append((values.shape, values[self._firsts].copy(), numbers.copy()))
        self.count += len(numbers)
        if self._thorough:
            self._compare(values, numbers)

    def check(self) -> None:
        work = self._work
        shapes, firsts, numbers = zip(*self._seen, strict=True)
        order = np.concatenate(numbers)
        if not np.array_equal(np.sort(order), np.arange(work.count)):
            missing = np.setdiff1d(np.arange(work.count), order)
            raise WrongRecords(f"{len(order)} records arrived for {work.count}, and {len(missing)} are missing")
        lengths = work.lengths()
        for shape, batch in zip(shapes, numbers, strict=True):
            if shape != (wanted := (work.batch_size, int(lengths[batch].max()), *work.shape[1:])):
                raise WrongRecords(f"a batch has the shape {shape}, not {wanted}")
        wrong = np.concatenate(firsts) != np.array([record.flat[0] for record in self._records])[order]
        if wrong.any():
            raise WrongRecords(f"record {order[wrong][0]} has wrong values")
        self._compare(*self._last)

    def _compare(self, values: np.ndarray, numbers: np.ndarray) -> None:
        if not isinstance(values, np.ndarray) or values.dtype != self._work.dtype:
            raise WrongRecords(f"a batch is not a NumPy array of {self._work.dtype}")
        for row, number in zip(values, numbers.tolist(), strict=True):
            record = self._records[number].tobytes()
            if row.tobytes() != record.ljust(row.nbytes, b"\0"):
                raise WrongRecords(f"record {number} has wrong values or padding")
