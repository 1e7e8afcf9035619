"""Every release must read what an earlier one stored. The sample is never made again; its values are Latin-1."""

import json
from pathlib import Path

import pytest

import batchfeed as bf

COMPONENTS = [bf.Component("rank", "int64"), bf.Component("tokens", "int32", [-1]), bf.Component("word", "text")]


@pytest.mark.parametrize("kind", ["fifo", "priority", "random_shuffle"])
async def test_layout_1(store, serve, kind):
    for key, (command, *values) in json.loads(Path(__file__).with_name("layout-1.json").read_text()).items():
        store(command, key, *(value.encode("latin-1") for value in values))
    queue = await (await serve(store.url)).queue(kind, COMPONENTS, kind=kind, seed=5, producers=1)
    info = await queue.info()
    assert (info.size, info.held, info.closed, info.producers[0].next_offset) == (4, 2, True, 8)

    twin = {"fifo": bf.FIFOQueue, "priority": bf.PriorityQueue, "random_shuffle": bf.RandomShuffleQueue}[kind]
    twin = twin(COMPONENTS, seed=5)
    await twin.enqueue_many([[-n, [n] * (n % 3), "é" * n] for n in range(8)])
    await twin.dequeue_many(2)
    steps = []
    async for batch in queue.batches(2, consumer="job"):
        expected = await twin.dequeue_many(2)
        assert {name: batch[name].tolist() for name in batch} == {name: expected[name].tolist() for name in batch}
        steps.append(batch.step)
    assert steps == [1, 2, 3]
