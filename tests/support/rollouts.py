"""Groups whose records say which group they are of."""

import numpy as np

import batchfeed as bf

ROLLOUT = [bf.Component("tokens", "int32", [-1]), bf.Component("prompt", "int64")]


def group(prompt, *lengths):
    return [{"tokens": np.full(length, prompt, np.int32), "prompt": prompt} for length in lengths or (1, 2, 3)]


def prompts(batch):
    return batch["prompt"][batch.valid].tolist()


async def roll_out(queue, *numbers):
    for prompt in numbers:
        async with queue.reserve(timeout=0) as ticket:
            await ticket.put(group(prompt, 1))
