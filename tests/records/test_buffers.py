from collections import deque

import numpy as np
import pytest

import batchfeed as bf
from batchfeed.records import buffers
from batchfeed.records.buffers import allocate

MIB = 2**20


@pytest.fixture(autouse=True)
def idle(monkeypatch):
    monkeypatch.setattr(buffers, "_idle", idle := deque())
    return idle


def as_tensor(array):
    return pytest.importorskip("torch").from_numpy(array)


@pytest.mark.parametrize(
    "keep",
    [
        lambda array: array[5:][::2].view(np.int8).T,
        lambda array: np.ndarray((2, 2), np.float32, array[16:]),
        lambda array: np.frombuffer(array[1:].data, np.uint8),
        lambda array: as_tensor(array[:4])[1:],
    ],
    ids=["view", "constructed", "memoryview", "tensor"],
)
def test_a_buffer_is_used_again_once_its_last_view_is_gone(idle, keep):
    array = allocate(2 * MIB)
    address, kept = array.ctypes.data, keep(array)
    del array
    assert not idle
    del kept
    assert (len(idle), allocate(2 * MIB - 1).ctypes.data) == (1, address)


def test_idle_buffers_are_bounded(idle):
    arrays = [allocate(size * MIB) for size in (1, 3, 32, 40) * 9]
    del arrays
    assert 0 < sum(map(len, idle)) <= 128 * MIB


@pytest.mark.parametrize("shape", [[2**18], [-1]])
async def test_a_batch_that_is_kept_never_changes_and_padding_shows_no_earlier_one(make, shape):
    queue = await make([bf.Component("x", "int32", shape)])
    sizes = [2**18 - (shape == [-1]) * (number * 7 % 24) * 1000 for number in range(24)]
    await queue.enqueue_many({"x": [np.full(size, 1 + number, np.int32) for number, size in enumerate(sizes)]})
    await queue.close()
    kept = [(batch.ids, batch["x"][:, ::-1]) async for batch in queue.batches(2, prefetch=1) if batch.step % 3 == 2]
    assert len(kept) == 4
    for ids, rows in kept:
        for number, row in zip(ids, rows[:, ::-1], strict=True):
            assert (row[: sizes[number]] == 1 + number).all()
            assert not row[sizes[number] :].any()
