"""The comparison runs, and its checks notice wrong records. Nothing here looks at a time."""

import json
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest

from benchmarks.comparison import chart, report
from benchmarks.comparison.drivers import pad
from benchmarks.comparison.records import Arrivals, WrongRecords
from benchmarks.comparison.systems import SYSTEMS
from benchmarks.cpu_profile import count_samples
from benchmarks.workloads import WORKLOADS

WORK = WORKLOADS["tokens"]._replace(count=192)


def arrive(spoil, thorough):
    records = WORK.arrays()
    orders = np.random.default_rng(0).permutation(WORK.count).reshape(-1, WORK.batch_size)
    batches = [[pad([records[number] for number in numbers]), numbers] for numbers in orders]
    spoil(batches)
    arrivals = Arrivals(WORK, records, thorough)
    for batch in batches:
        arrivals.add(batch)
    arrivals.check()


def lose(batches):
    del batches[0]


def repeat(batches):
    batches[0] = batches[1]


def swap_numbers(batches):
    batches[0][1] = batches[0][1][::-1]


def pad_too_far(batches):
    batches[0][0] = np.pad(batches[0][0], [(0, 0), (0, 1)])


def soil_last_padding(batches):
    batches[-1][0][batches[-1][0] == 0] = 1


def change_one_value(batches):
    batches[0][0][5, 3] += 1


@pytest.mark.parametrize("thorough", [False, True])
@pytest.mark.parametrize("spoil", [lose, repeat, swap_numbers, pad_too_far, soil_last_padding])
def test_every_run_notices(spoil, thorough):
    arrive(lambda batches: None, thorough)
    with pytest.raises(WrongRecords):
        arrive(spoil, thorough)


def test_a_thorough_run_notices_one_wrong_value():
    with pytest.raises(WrongRecords, match="wrong values"):
        arrive(change_one_value, thorough=True)


def test_a_ratio_is_of_medians_and_against_the_best_peer_that_finished():
    rates = {"memory": [1, 60, 70], "slow": [10, 10, 99], "fast": [19, 20, 21], "floor": [500], "broken": [900]}
    kinds = {"memory": "ours", "floor": "floor"}
    case = {"workload": "tokens", "mode": "drain", "cpu_microseconds": {}}
    results = {
        "setting": {"runs": 3},
        "systems": {name: {"label": f"<{name}>", "kind": kinds.get(name, "peer")} for name in rates},
        "left_out": {"broken": "it lost a record"},
        "runs": [{"system": name, "records_per_second": rate, **case} for name in rates for rate in rates[name]],
    }
    tables = report.markdown(results)
    assert "| Best peer | <fast> |\n| <memory> / best peer | 3.00 |" in tables
    assert "Left out: <broken>: it lost a record" in tables
    words = list(ElementTree.fromstring(chart.draw(results)).itertext())
    assert "<fast>" in words and "<broken>" not in words


def test_each_way_of_keeping_a_queue_is_set_against_its_own_redis():
    rates = {"memory": 200, "durable": 30, "valkey": 50, "redis": 100, "redis-always": 20}
    case = {"workload": "tokens", "mode": "stream", "records": 10, "bytes": 10**7, "cpu_microseconds": {"server": 2}}
    results = {
        "setting": {"runs": 1},
        "systems": {name: {"label": name, "kind": SYSTEMS[name].kind} for name in rates},
        "left_out": {},
        "runs": [{"system": name, "records_per_second": rate, **case} for name, rate in rates.items()],
    }
    tables = report.markdown(results)
    assert "| memory / redis | 2.00 |\n| durable / redis-always | 1.50 |\n| valkey / redis | 0.50 |" in tables
    assert "| durable | - / 2.00 / - |" in tables
    assert "| MB a second | `tokens` stream |\n|---|--:|\n| durable | 30.0 |" in tables
    assert "over Redis: in memory 2.00, durable 1.50" in chart.draw(results)


def test_the_comparison_runs_without_a_peer_that_cannot_be_installed(tmp_path):
    (tmp_path / "peers").touch()  # No environment can be made below a file.
    command = [sys.executable, "-m", "benchmarks.throughput", "--runs", "1", "--scale", "0.01", "--workloads", "tokens"]
    command += ["--systems", "durable", "http", "reverb", "socket", "disk"]
    command += ["--peers", tmp_path / "peers", "--output", tmp_path / "results.json"]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "Left out: Reverb: could not be installed" in done.stdout
    runs = json.loads((tmp_path / "results.json").read_text())["runs"]
    assert {(run["system"], run["mode"]) for run in runs} == {
        (system, mode) for system in ("durable", "http", "socket") for mode in ("stream", "drain")
    } | {("disk", "stream")}


def test_the_subscriptions_benchmark_gives_every_figure():
    command = [sys.executable, "-m", "benchmarks.subscriptions", "--runs", "1", "--scale", "0.001"]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    figures = [float(line.split("|")[2].replace(",", "")) for line in done.stdout.splitlines()[2:]]
    assert len(figures) == 9 and min(figures[:6]) > 0


def test_a_profiles_samples_are_counted_by_process_and_part():
    script = """\
   7 ffffffff81 ([kernel.kallsyms])
   7 7f01 (/a folder/lib/libpython3.11.so.1.0)
   7 7f02 (/usr/bin/python3.11)
   7 7f03 (/lib/python3.11/site-packages/batchfeed/kernels/_compiled.abi3.so)
  12 7f04 (/usr/lib/libc.so.6)"""
    assert count_samples(script) == {(7, "system"): 1, (7, "Python"): 2, (7, "compiled"): 1, (12, "compiled"): 1}
