"""Races are staged by waiting for a state, never for a time."""

import asyncio
import gc
import inspect
import time
from contextlib import contextmanager

import batchfeed as bf

NUMBER = [bf.Component("x", "int64")]
TOKENS = [bf.Component("tokens", "int32", [-1]), bf.Component("label", "int64")]


def until(condition):
    began = time.monotonic()
    while not (value := condition()):
        # A condition is often a request, and asking 500 times a second through a whole lease would take half a core.
        time.sleep(min(0.002 + (time.monotonic() - began) / 50, 0.03))
    return value


async def until_info(queue, condition):
    while not condition(await queue.info()):
        await asyncio.sleep(0.001)


async def parked(queue, call):
    """Start a call, and give its task once the queue shows it waiting."""
    before = len((await queue.info()).waiters)
    task = asyncio.ensure_future(call)
    await until_info(queue, lambda info: task.done() or len(info.waiters) > before)
    assert not task.done(), task.result()
    return task


async def result(value):
    """The outcome of a call on either kind of client."""
    return await value if inspect.isawaitable(value) else value


def xs(batch):
    return batch["x"].tolist()


async def eventually(condition):
    while not condition():
        await asyncio.sleep(0.002)


@contextmanager
def no_garbage_collection():
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def check_leases(backend):
    """As the timer would, for a test that has moved the clock."""
    backend.loader.loaded.readings[backend.subscription].leases.check()
