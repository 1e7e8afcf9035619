"""Replays the scenarios in queues.json, which were recorded from TensorFlow 2.22's raw queue ops.

A step with `start` runs in the background until the `join` with its id, and must be blocked until then.
"""

import asyncio
import json
from pathlib import Path

import pytest

from tests.conformance.departures import DEPARTURES
from tests.conformance.drivers import JsonDriver, PythonDriver, outcome

pytestmark = pytest.mark.every_store

HERE = Path(__file__).parent
RECORDED = json.loads((HERE / "queues.json").read_text(encoding="utf-8"))["scenarios"]
each_scenario = pytest.mark.parametrize("scenario", RECORDED, ids=lambda scenario: scenario["name"])


async def replay(driver, scenario, can_express=lambda step: True):
    recorded = {"error": scenario["create_error"]} if "create_error" in scenario else scenario["steps"]
    steps = DEPARTURES.get(scenario["name"], recorded)
    created = await outcome(driver.create(dict(scenario["queue"])))
    assert created == (steps if isinstance(steps, dict) else None)
    started = {}
    for step in filter(can_express, [] if created else steps):
        if step["op"] == "join":
            assert await started.pop(step["id"]) == step["expect"], step
            continue
        assert not any(task.done() for task in started.values()), step
        assert await driver.waiting() == len(started), step
        if "start" not in step:
            assert await outcome(driver.run(step)) == step["expect"], step
            continue
        task = started[step["start"]] = asyncio.create_task(outcome(driver.run(step)))
        before = len(started) - 1
        # A started step may release earlier ones, whose joins then come next.
        while not task.done() and await driver.waiting() == before and not any(t.done() for t in started.values()):
            await asyncio.sleep(0)
    assert not started


def test_exactly_the_listed_scenarios_depart():
    assert len(RECORDED) == 83
    assert DEPARTURES.keys() == json.loads((HERE / "departures.json").read_text()).keys()


@each_scenario
async def test_through_the_python_api(make, scenario):
    await replay(PythonDriver(make), scenario)


@each_scenario
async def test_as_json_over_http(http, scenario):
    await replay(JsonDriver(http), scenario, JsonDriver.can_express)
