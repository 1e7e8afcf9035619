"""The records that the benchmarks move."""

from typing import NamedTuple

import numpy as np

import batchfeed as bf


class Workload(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    count: int
    batch_size: int
    chunk: int  # Records in one enqueue.

    @property
    def components(self) -> list[bf.Component]:
        return [bf.Component("values", self.dtype, self.shape), bf.Component("number", "int64")]

    def arrays(self, count: int | None = None) -> list[np.ndarray]:
        random, count = np.random.default_rng(0), count or self.count
        if self.shape[0] > 0:
            lengths = np.full(count, self.shape[0])
        elif len(self.shape) == 1:
            lengths = random.lognormal(4.6, 0.7, count).clip(8, 512).astype(int)
        else:
            lengths = random.integers(200, 1600, count)
        source = random.integers(1, 255, (lengths.max() + 97, *self.shape[1:])).astype(self.dtype)
        return [source[number % 97 :][:length].copy() for number, length in enumerate(lengths)]


WORKLOADS = {
    "tokens": Workload("int32", (-1,), 131_072, 64, 1024),
    "audio": Workload("float32", (-1, 80), 2048, 16, 16),
    "images": Workload("uint8", (224, 224, 3), 4096, 64, 32),
}
