"""TensorFlow's random stream: Philox-4x32 with ten rounds. NumPy's `Philox` is the 4x64 variant."""

import numpy as np
from numpy.typing import NDArray

_LOW = 0xFFFFFFFF
_SAMPLES_PER_BLOCK = 4
# The ten rounds take nearly as long for thousands of blocks as for one.
_BLOCKS_AT_ONCE = 4096


class Philox:
    """A stream of 32-bit samples. `position` counts those used, and is all the state there is."""

    def __init__(self, seed: int, seed2: int, position: int = 0) -> None:
        self._seed = seed % 2**64
        self._seed2 = seed2 % 2**64
        self.position = position
        self._ahead: NDArray[np.int64] = np.empty(0, np.int64)

    def take(self, count: int) -> NDArray[np.int64]:
        if len(self._ahead) < count:
            first, used = divmod(self.position, _SAMPLES_PER_BLOCK)
            self._ahead = self._blocks(first, _BLOCKS_AT_ONCE + count // _SAMPLES_PER_BLOCK)[used:]
        samples, self._ahead = self._ahead[:count], self._ahead[count:]
        self.position += count
        return samples

    def _blocks(self, first: int, count: int) -> NDArray[np.int64]:
        block = np.arange(first, first + count, dtype=np.uint64)
        c0, c1 = block & _LOW, block >> 32
        c2, c3 = np.full_like(c0, self._seed2 & _LOW), np.full_like(c0, self._seed2 >> 32)
        k0, k1 = self._seed & _LOW, self._seed >> 32
        for _ in range(10):
            p, q = c0 * 0xD2511F53, c2 * 0xCD9E8D57
            c0, c1, c2, c3 = (q >> 32) ^ c1 ^ k0, q & _LOW, (p >> 32) ^ c3 ^ k1, p & _LOW
            k0, k1 = (k0 + 0x9E3779B9) & _LOW, (k1 + 0xBB67AE85) & _LOW
        return np.stack([c0, c1, c2, c3], axis=1).ravel().astype(np.int64)
