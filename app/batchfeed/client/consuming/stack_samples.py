"""Looks at where a trainer's thread is. Only that tells a rank which waits for others from one that they wait for.

CPU time does not: a slow step may sleep or wait for a GPU, and a waiting rank may spin.
"""

import gc
import operator
import os
import sys
from types import FrameType
from typing import Literal, NamedTuple

from batchfeed.schema.base import printable
from batchfeed.schema.loop import MAX_PLACE_LENGTH

# A thread whose innermost Python frame is in one of these modules is in a collective call.
_COLLECTIVES = {"torch.distributed.distributed_c10d", "torch.nn.parallel.distributed"}
_BACKWARD = "torch.autograd.graph"
# The barriers of `threading` and `multiprocessing` wait up to this many frames below `Barrier.wait`.
_BARRIER_DEPTH = 4


class Sample(NamedTuple):
    place: str
    # A backward pass computes, and under DistributedDataParallel also waits for the other ranks' gradients.
    kind: Literal["collective", "backward", "own"]


def sample(thread: int) -> Sample | None:
    """None if the thread has ended."""
    if (frame := _frames().get(thread)) is None:
        return None
    code, module = frame.f_code, frame.f_globals.get("__name__")
    place = printable(f"{os.path.basename(code.co_filename)}:{frame.f_lineno} in {code.co_name}")[:MAX_PLACE_LENGTH]
    if module in _COLLECTIVES or _is_in_barrier(frame):
        return Sample(place, "collective")
    return Sample(place, "backward" if module == _BACKWARD else "own")


def _is_in_barrier(frame: FrameType | None, depth: int = _BARRIER_DEPTH) -> bool:
    if frame is None or not depth:
        return False
    return frame.f_code.co_qualname == "Barrier.wait" or _is_in_barrier(frame.f_back, depth - 1)


def _frames() -> dict[int, FrameType]:
    if sys.version_info >= (3, 12) or not gc.isenabled():
        return sys._current_frames()
    # Python 3.11 can deadlock if it collects garbage in this call. No other thread runs in the middle of one `map`,
    # so none finds the collector turned off.
    _, frames, _ = map(operator.call, (gc.disable, sys._current_frames, gc.enable))
    assert frames is not None
    return frames
