"""Random choices that are a function of the record's id, so they are the same in any process and in any batch."""

import hashlib
from functools import lru_cache

import numpy as np

from batchfeed.records.rows import Ints
from batchfeed.schema import image_steps
from batchfeed.schema.dtypes import Array
from batchfeed.schema.steps import Custom, Step

_GOLDEN = 0x9E3779B97F4A7C15
_STRIDE = np.uint64(2 * _GOLDEN % 2**64)
_ROUNDS = [(np.uint64(30), np.uint64(0xBF58476D1CE4E5B9)), (np.uint64(27), np.uint64(0x94D049BB133111EB))]


@lru_cache(maxsize=1024)
def _start(key: str) -> Array:
    digest = hashlib.blake2b(key.encode(errors="backslashreplace"), digest_size=8).digest()
    start = int.from_bytes(digest, "little")
    return np.array([[start], [(start + _GOLDEN) % 2**64]], np.uint64)


def random_bits(key: str, ids: Ints) -> Array:
    """Two independent 64-bit words for each id, taken at that index of the SplitMix64 stream which `key` seeds."""
    bits: Array = _start(key) + ids.astype(np.uint64) * _STRIDE
    for shift, factor in _ROUNDS:
        bits ^= bits >> shift
        bits *= factor
    bits ^= bits >> 31
    return bits.T


def choose(step: Step, key: str, ids: Ints) -> Array | None:
    """Each record's random choice, or None if the step is not random. NaN means that the record stays unchanged."""
    if not step.method.startswith(("random_", "custom")):
        return None
    bits = random_bits(key, ids)
    if isinstance(step, Custom):
        return bits
    uniform: Array = (bits >> 11) * 2.0**-53
    if isinstance(step, image_steps.RandomCrop):
        return uniform  # Fractions of the margins, since the margins themselves depend on the image's size.
    applies, amount = uniform[:, 0] < 0.5, uniform[:, 1]
    match step:
        case image_steps.RandomQuarterTurns():
            return np.array(step.rotations).take((amount * len(step.rotations)).astype(np.int64))
        case image_steps.RandomRotation():
            return np.where(applies, (2 * amount - 1) * step.max_angle, np.nan)
        case image_steps.RandomBlur():
            return np.where(applies, amount * step.sigma_max, np.nan)
    return applies
