"""What a bound on staleness costs a trainer, and how many tickets a durable queue gives.

`busy`: simulated workers take a time in proportion to the length of their group, which is log-normal. On average that
is as long as an update, for which the trainer sleeps. Its busy share is that sleep over the whole time, leaving out the
first updates, for which the workers all start at once.

`tickets`: 256 workers in one process reserve a ticket and put a group of four records at once, again and again, while
a trainer in another takes the updates and publishes. The server is a third process. Workers that have one queue
object share requests; with one each, every call is a request of its own, as it is from separate processes.
"""

import argparse
import asyncio
import logging
import multiprocessing
import statistics
import tempfile
import time
from concurrent.futures import Executor, ProcessPoolExecutor
from contextlib import suppress

import numpy as np

import batchfeed as bf
from batchfeed.errors import QueueClosed
from tests.support.server import ServerProcess

COMPONENTS = [bf.Component("tokens", "int32", [-1]), bf.Component("reward", "float32")]
GROUP_RECORDS = 4
LAGS = (0, 1, 2, 4)
GROUPS, WORKERS, WARM_UP = 16, 64, 5
MEDIAN_LENGTH, SIGMA, LONGEST = 200, 1.0, 4096
TICKET_WORKERS, TICKET_PACING, TICKET_LENGTH = 256, bf.Pacing(groups_per_version=256, max_lag=2), 128


def group_of(length: int) -> dict[str, np.ndarray]:
    return {"tokens": np.ones((GROUP_RECORDS, length), np.int32), "reward": np.zeros(GROUP_RECORDS, np.float32)}


def draw_lengths(random: np.random.Generator, count: int) -> np.ndarray:
    return random.lognormal(np.log(MEDIAN_LENGTH), SIGMA, count).clip(1, LONGEST).astype(int)


async def busy_share(
    url: str, pacing: bf.Pacing, updates: int, step_seconds: float
) -> tuple[float, float, float, float]:
    """The busy share, the mean lengths of what was trained on and of what was made, and the share that was dropped."""
    random, made, trained, busy = np.random.default_rng(0), [], [], 0.0
    token_seconds = step_seconds / draw_lengths(random, 10**5).mean()

    async def work() -> None:
        with suppress(QueueClosed):
            while True:
                async with queue.reserve() as ticket:
                    made.append(length := draw_lengths(random, 1).item())
                    await asyncio.sleep(length * token_seconds)
                    await ticket.put(group_of(length))

    async with bf.AsyncClient(url) as client:
        queue = await client.create_queue(components=COMPONENTS, pacing=pacing)
        async with asyncio.TaskGroup() as workers:
            for _ in range(WORKERS):
                workers.create_task(work())
            async for batch in queue.batches(groups=GROUPS):
                if (batch.update - batch.versions).max() > pacing.max_lag:
                    raise RuntimeError(f"update {batch.update} has the versions {set(batch.versions)}")
                trained += batch.lengths["tokens"][::GROUP_RECORDS].tolist()
                if batch.update == WARM_UP:
                    began = time.perf_counter()
                if batch.update < WARM_UP + updates:  # Later ones only drain the queue, so that all is counted.
                    await asyncio.sleep(step_seconds)
                    busy += step_seconds * (batch.update >= WARM_UP)
                if batch.update == WARM_UP + updates - 1:
                    share = busy / (time.perf_counter() - began)
                    await queue.close()
                await queue.publish(batch.update + 1)
        dropped = (await queue.info()).pacing.dropped
        await queue.delete()
    if len(trained) + dropped != len(made):
        raise RuntimeError(f"{len(made)} groups were made, {len(trained)} trained on and {dropped} dropped")
    return share, statistics.mean(trained), statistics.mean(made), dropped / len(made)


def train(queue: bf.Queue) -> int:
    keys = set()
    for batch in queue.batches(groups=TICKET_PACING.groups_per_version):
        keys.update(batch.keys)
        queue.publish(batch.update + 1)
    return len(keys)


async def ticket_rate(url: str, pool: Executor, seconds: float, is_shared: bool) -> float:
    group, stored = group_of(TICKET_LENGTH), 0

    async def work(queue: bf.AsyncQueue) -> None:
        nonlocal stored
        with suppress(QueueClosed):
            while True:
                async with queue.reserve() as ticket:
                    await ticket.put(group)
                stored += 1

    async with bf.AsyncClient(url) as client:
        queue = await client.create_queue(components=COMPONENTS, pacing=TICKET_PACING)
        with bf.Client(url) as blocking:
            trainer = asyncio.wrap_future(pool.submit(train, blocking.queue(queue.name)))
        async with asyncio.TaskGroup() as workers:
            for own in [queue if is_shared else await client.queue(queue.name) for _ in range(TICKET_WORKERS)]:
                workers.create_task(work(own))
            while not (await queue.info()).pacing.published and not trainer.done():
                await asyncio.sleep(0.05)
            before, began = stored, time.perf_counter()
            await asyncio.sleep(seconds)
            rate = (stored - before) / (time.perf_counter() - began)
            await queue.close()
        trained = await trainer
        await queue.delete()
    if trained != stored:
        raise RuntimeError(f"{stored} groups were stored, and {trained} trained on")
    return rate


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", choices=["busy", "tickets"])
    parser.add_argument("--updates", type=int, default=100, help="that are timed, for each row of `busy`")
    parser.add_argument("--step-seconds", type=float, default=0.1, help="the trainer's time for an update")
    parser.add_argument("--seconds", type=float, default=10, help="for each run of `tickets`")
    parser.add_argument("--runs", type=int, default=3, help="of `tickets`")
    options = parser.parse_args()
    logging.getLogger("batchfeed").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as folder, ServerProcess(folder) as server:
        if options.only != "tickets":
            print("| `max_lag` | `too_stale` | Trainer busy | Mean length trained on | Mean length made | Dropped |")
            print("|---|---|---|---|---|---|")
            for pacing in (bf.Pacing(GROUPS, lag, too_stale) for lag in LAGS for too_stale in ("wait", "drop")):
                busy, trained, made, dropped = asyncio.run(
                    busy_share(server.url, pacing, options.updates, options.step_seconds)
                )
                cells = (
                    pacing.max_lag,
                    pacing.too_stale,
                    f"{busy:.0%}",
                    f"{trained:.0f}",
                    f"{made:.0f}",
                    f"{dropped:.1%}",
                )
                print("|", " | ".join(map(str, cells)), "|", flush=True)
        if options.only != "busy":
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                for is_shared, how in ((True, "with one queue object"), (False, "with one each")):
                    runs = (ticket_rate(server.url, pool, options.seconds, is_shared) for _ in range(options.runs))
                    rates = list(map(asyncio.run, runs))
                    rate = f"{statistics.median(rates):,.0f} tickets a second ({min(rates):,.0f} to {max(rates):,.0f})"
                    print(f"{rate} from {TICKET_WORKERS} workers {how}", flush=True)


if __name__ == "__main__":
    main()
