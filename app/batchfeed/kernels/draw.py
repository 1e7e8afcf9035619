"""The draw of a shuffle, and its random samples."""

import numpy as np

from batchfeed.kernels.arrays import Ints
from batchfeed.kernels.dispatch import kernel

SAMPLES_PER_BLOCK = 4
_LOW = 0xFFFFFFFF


@kernel
def philox(seed: int, seed2: int, first: int, samples: Ints, /) -> None:
    """Fill `samples` from block `first` on of Philox-4x32 with ten rounds. NumPy's `Philox` is the 4x64 variant."""
    if len(samples) % SAMPLES_PER_BLOCK or first < 0:
        raise ValueError("samples come in whole blocks, which count from 0")
    block = first + np.arange(len(samples) // SAMPLES_PER_BLOCK, dtype=np.uint64)
    c0, c1 = block & _LOW, block >> 32
    c2, c3 = np.full_like(c0, seed2 & _LOW), np.full_like(c0, (seed2 >> 32) & _LOW)
    k0, k1 = seed & _LOW, (seed >> 32) & _LOW
    for _ in range(10):
        p, q = c0 * 0xD2511F53, c2 * 0xCD9E8D57
        c0, c1, c2, c3 = (q >> 32) ^ c1 ^ k0, q & _LOW, (p >> 32) ^ c3 ^ k1, p & _LOW
        k0, k1 = (k0 + 0x9E3779B9) & _LOW, (k1 + 0xBB67AE85) & _LOW
    samples[:] = np.stack([c0, c1, c2, c3], axis=1).ravel()


@kernel
def draw(slots: Ints, samples: Ints, taken: Ints, /) -> None:
    """Each random sample picks a slot for `taken`, and the last slot moves into its place.

    The caller then drops as many slots from the end as there are samples.
    """
    if len(samples) > len(slots) or len(samples) != len(taken):
        raise ValueError("each sample needs a slot to draw and a place to put it")
    source, drawn = slots.data, taken.data  # Indexing a memoryview is several times faster than indexing an array.
    for turn, sample in enumerate(samples.view("u8").tolist()):
        last = len(source) - 1 - turn
        pick = sample % (last + 1)
        drawn[turn], source[pick] = source[pick], source[last]
