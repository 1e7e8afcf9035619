import asyncio
import pickle
import subprocess
import sys

import pytest

import batchfeed as bf
from batchfeed.errors import NotFound, SpecMismatch
from tests.support.staging import NUMBER, xs


async def test_a_shared_name_is_one_queue_in_each_container(container):
    first, second = (bf.FIFOQueue(NUMBER, shared_name="q", container=container) for _ in range(2))
    elsewhere = bf.FIFOQueue(NUMBER, shared_name="q", container=container + "x")
    for queue in (first, elsewhere):
        await queue.enqueue([1])
    assert await second.size() == 1
    with pytest.raises(SpecMismatch, match="capacity is -1, not 5"):
        bf.FIFOQueue(NUMBER, shared_name="q", container=container, capacity=5)
    await bf.delete_local_container(container)
    with pytest.raises(NotFound):
        await first.size()
    assert await bf.FIFOQueue(NUMBER, shared_name="q", container=container, capacity=5).size() == 0
    assert await elsewhere.size() == 1


async def test_a_queue_without_a_shared_name_is_private():
    first, second = bf.FIFOQueue(["int32"], name="q"), bf.FIFOQueue(["int32"], name="q")
    await first.enqueue([1])
    assert (first.name, await second.size()) == ("q", 0)
    with pytest.raises(TypeError, match="use a server"):
        pickle.dumps(first)


def test_a_queue_outlives_its_event_loop_and_gets_back_what_a_stream_held():
    queue = bf.FIFOQueue(NUMBER)
    asyncio.run(queue.enqueue_many({"x": range(9)}))
    stream = queue.batches(2)

    async def take_two():
        return [xs(await anext(stream)), xs(await anext(stream))]

    assert asyncio.run(take_two()) == [[0, 1], [2, 3]]
    assert xs(asyncio.run(queue.dequeue_many(7, timeout=0))) == list(range(2, 9))


def test_every_public_name_loads_and_importing_loads_none():
    assert all(getattr(bf, name) for name in bf.__all__)
    code = "import batchfeed, sys; print('numpy' in sys.modules); batchfeed.Client; print('fastapi' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == ["False", "False"]
