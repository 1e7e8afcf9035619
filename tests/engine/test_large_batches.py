"""A large plain dequeue is built in a thread, while its records are held and the line moves on."""

import asyncio
import json
import threading
from types import SimpleNamespace

import numpy as np
import orjson
import pytest

import batchfeed as bf
from batchfeed.batching.batch_format import dequeue_batch_format
from batchfeed.engine.dequeues import Order
from batchfeed.errors import NotFound, TooLarge, Unavailable
from batchfeed.protocol import Wait
from batchfeed.stores.base import Undone
from batchfeed.wire.json_arrays import nested
from tests.support.http import Http
from tests.support.staging import parked, until_info

LARGE = {"pad_to": 2**21}


@pytest.fixture
async def building():
    """A queue whose first two records are being built into a large answer, until `go` is set."""
    queue, go, gone = bf.FIFOQueue([bf.Component("x", "int32", [-1])]), threading.Event(), asyncio.Event()
    await queue.enqueue_many({"x": [[0], [1], [2]]})
    service = queue._context.backend
    order = Order(
        dequeue_batch_format(service.components, 2, False, LARGE), lambda records: go.wait() and records.ids.tolist()
    )
    task = asyncio.create_task(service.deliver(order, Wait(abandoned=gone.wait)))
    await until_info(queue, lambda info: info.held == 2)
    yield SimpleNamespace(queue=queue, service=service, task=task, go=go, gone=gone)
    go.set()


async def test_others_are_served_meanwhile(building):
    await building.queue.enqueue([[3]])
    assert (await building.queue.dequeue_many(2)).ids.tolist() == [2, 3]
    building.go.set()
    assert await building.task == [0, 1]
    assert (await building.queue.info()).counters.acknowledged == 4


@pytest.mark.parametrize("how", ["cancelled", "disconnected"])
async def test_the_records_of_a_caller_who_leaves_go_back_even_at_the_end(building, how):
    await building.queue.close()
    last = await parked(building.queue, building.queue.dequeue_many(3))
    building.task.cancel() if how == "cancelled" else building.gone.set()
    with pytest.raises((asyncio.CancelledError, Unavailable)):
        await building.task
    assert (await last).ids.tolist() == [0, 1, 2]


async def test_a_deletion_meanwhile_is_not_found(building):
    await building.queue.delete()
    building.go.set()
    with pytest.raises(NotFound):
        await building.task


async def test_no_answer_is_given_for_a_draw_that_was_undone_meanwhile(building):
    building.service._store.listeners.undone("the disk failed")
    building.go.set()
    with pytest.raises(Undone, match="the disk failed"):
        await building.task
    assert (await building.queue.info()).counters.acknowledged == 0


@pytest.mark.parametrize(
    ("options", "as_json", "stays"),
    [({}, True, True), ({"pad_to": 2**16}, False, True), ({"pad_to": 2**16}, True, False), (LARGE, False, False)],
)
async def test_only_small_answers_are_built_on_the_loop(options, as_json, stays):
    queue = bf.FIFOQueue([bf.Component("x", "int32", [-1])])
    await queue.enqueue([[0]])
    service = queue._context.backend
    order = Order(
        dequeue_batch_format(service.components, 1, False, options), lambda _: threading.current_thread(), as_json
    )
    assert (await service.deliver(order, Wait()) is threading.current_thread()) == stays


async def test_the_bound_is_on_all_components_together(make):
    queue = await make([bf.Component(name, "uint8", [-1]) for name in "abc"])
    await queue.enqueue([[1]] * 3)
    with pytest.raises(TooLarge, match="ask for fewer records"):
        await queue.dequeue_many(1, pad_to=dict.fromkeys("abc", 2**30))
    assert (await queue.dequeue_many(1)).ids.tolist() == [0]


def test_the_limits_on_consumers(own_server):
    http = Http(own_server("--limit", "consumers=1,batch_records=8").port, "default")
    http("PUT", "q", {"component_types": ["int8"], "shapes": [[]]})
    assert http("PUT", "q/consumers/a", {"n": 9}).problem == (413, "too_large")
    created, attached = (http("PUT", "q/consumers/a", {"n": 8}) for _ in range(2))
    assert (created.status, attached.status) == (201, 200)
    assert http("PUT", "q/consumers/b", {"n": 8}).problem == (429, "resource_exhausted")
    state = {"incarnation": created.json["incarnation"], "consumer": "a", "generation": 1, "step": 0}
    assert http("POST", "q/consumers/a/resume", {"state": state, "n": 9}).problem == (413, "too_large")


@pytest.mark.parametrize("shape", [(40_000,), (3, 20_000), (700, 7, 5), (20_000, 0), (0, 20_000)])
def test_json_made_in_pieces_is_the_same_json(shape):
    array = np.arange(np.prod(shape), dtype=np.float32).reshape(shape)
    array.flat[-1:] = np.inf
    expected = json.loads(json.dumps([array.tolist(), 2.0]).replace("Infinity", '"inf"'))
    assert orjson.loads(orjson.dumps(nested([array, np.array(2.0)]))) == expected
