"""The fault test, the benchmark and the example of rollouts, each at a small scale."""

import asyncio
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import batchfeed as bf
from benchmarks import rollout_faults, rollouts
from tests.support.server import clean_environment


@pytest.mark.parametrize("too_stale", ["wait", "drop"])
def test_kills_do_the_checkpointed_model_no_harm(tmp_path, too_stale):
    outcome = rollout_faults.run(tmp_path, kills=8 if too_stale == "wait" else 4, too_stale=too_stale, seed=1)
    assert [harm for harm in rollout_faults.HARMS if outcome[harm]] == []
    assert outcome["resizes"] > 0
    assert outcome["dropped"] == 0 or too_stale == "drop"


def test_each_kind_of_harm_is_counted():
    halves, stale, twice = [("a", 0, 0, 2), ("a", 0, 1, 2)], ("b", 0, 0, 1), ("c", 3, 0, 1)
    batches = [(0, 0, halves[:1]), (0, 1, halves[1:]), (0, 1, []), (3, 0, [stale, twice, twice])]
    assert rollout_faults.count_harm(batches, {"a", "d"}, stored=4, dropped=0) == {
        "split": 1, "too_stale": 1, "trained_twice": 1, "lost": 2, "short_updates": 3, "uneven_steps": 1,
    }  # fmt: skip


def test_the_benchmark_trains_on_all_that_is_made(server):
    busy, trained, made, dropped = asyncio.run(rollouts.busy_share(server.url, bf.Pacing(16, 1), 2, 0.002))
    assert (0 < busy < 1, trained, dropped) == (True, made, 0)
    with ThreadPoolExecutor(1) as pool:
        asyncio.run(rollouts.ticket_rate(server.url, pool, 0.01, is_shared=True))  # It checks the counts itself.


def test_the_reward_of_the_grpo_example_rises(server):
    command = [sys.executable, Path(__file__).parents[2] / "examples/grpo.py"]
    output = subprocess.check_output(command, env=clean_environment(BATCHFEED_URL=server.url), text=True)
    rewards = list(map(float, re.findall(r"mean reward (\S+), greatest lag [012]\n", output)))
    assert (len(rewards), rewards[0] < 0.2, rewards[-1] > 0.8) == (7, True, True)
    assert re.search(r"(\d+) groups were stored, \1 trained on, and 0 dropped", output)
