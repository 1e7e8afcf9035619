"""TensorFlow's random stream, from any position."""

import numpy as np

from batchfeed.kernels.draw import SAMPLES_PER_BLOCK, philox
from batchfeed.records.rows import Ints

# Samples are made ahead, since the NumPy reference takes nearly as long for one block as for this many.
_BLOCKS_AT_ONCE = 1024


class Philox:
    """A stream of 32-bit samples. `position` counts those used, and is all the state there is."""

    def __init__(self, seed: int, seed2: int, position: int = 0) -> None:
        self._seeds = np.array([seed % 2**64, seed2 % 2**64], np.uint64).view(np.int64).tolist()
        self.position = position
        self._ahead: Ints = np.empty(0, np.int64)

    def take(self, count: int) -> Ints:
        if len(self._ahead) < count:
            first, used = divmod(self.position, SAMPLES_PER_BLOCK)
            made = np.empty(SAMPLES_PER_BLOCK * (_BLOCKS_AT_ONCE + count // SAMPLES_PER_BLOCK), np.int64)
            philox(self._seeds[0], self._seeds[1], first, made)
            self._ahead = made[used:]
        samples, self._ahead = self._ahead[:count], self._ahead[count:]
        self.position += count
        return samples
