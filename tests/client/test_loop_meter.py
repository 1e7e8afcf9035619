import gc
import multiprocessing
import threading

import pytest

from batchfeed.client.consuming import loop_meter
from batchfeed.client.consuming.cursor import Cursor
from batchfeed.client.consuming.loop_meter import LoopMeter
from batchfeed.client.consuming.stack_samples import Sample, sample
from batchfeed.protocol import ConsumerRank, Fetch, Steps
from batchfeed.records.records import Records
from tests.support.staging import until


class Loop:
    """A trainer on a clock of its own."""

    def __init__(self):
        self.now = 100.0
        self.cursor = Cursor(ConsumerRank("c", 1), 0, auto_ack=True, prefetch=None)
        self.meter = LoopMeter(self.cursor)
        self.meter.begin(self.now)

    def step(self, waits, works):
        self.cursor.ask(self.now)
        self.now += waits
        self.cursor.received(Fetch(self.cursor.step), Steps(self.cursor.step, [0], Records([]), 0.0, 0))
        self.cursor.hand_out(self.now)
        assert self.meter.report_if_stuck(self.now) is None
        self.now += works
        return self.meter.report(self.now)


def test_a_report_covers_the_last_ten_seconds_and_comes_once_a_second():
    loop = Loop()
    reports = [loop.step(waits=0.1875, works=0.0625) for _ in range(80)]
    assert len(list(filter(None, reports))) == 20
    assert (reports[-1].seconds, reports[-1].steps, reports[-1].data_share) == (10, 40, 0.75)
    assert [loop.step(waits=0, works=0.25) for _ in range(40)][-1].data_share == 0


def test_a_stuck_loop_reports_its_last_step_alone_and_ever_more_rarely():
    loop, times, due = Loop(), [], float("inf")
    for _ in range(20):
        loop.step(waits=0.75, works=0.25)
    for second in range(1, 200):
        if report := loop.meter.report_if_stuck(loop.now + second):
            assert (report.stuck_seconds, report.steps, report.data_share) == (pytest.approx(second, abs=0.3), 0, 0)
            assert second <= due + 1
            times.append(second)
            due = second + report.next_in
    assert (times[:3], times[-1] - times[-2]) == ([2, 4, 6], 30)


def test_long_steps_need_no_request_of_their_own():
    loop = Loop()
    for _ in range(5):
        loop.step(waits=0, works=8)
    assert loop.meter.report_if_stuck(loop.now + 8) is None


@pytest.mark.parametrize(("kind", "cpu", "share"), [("collective", 2, 1), ("backward", 0.5, 0.75), ("own", 0, 0)])
def test_a_backward_pass_is_a_wait_only_while_it_does_not_compute(monkeypatch, kind, cpu, share):
    monkeypatch.setattr(loop_meter.time, "process_time", iter([0, cpu]).__next__)
    loop = Loop()
    loop.meter.add(Sample("here", kind), loop.now + 2)
    report = loop.step(waits=0, works=2)
    assert (report.peer_share, report.cpu_share, report.place, report.place_share) == (share, cpu / 2, "here", 1)


@pytest.mark.parametrize("module", [threading, multiprocessing])
def test_a_sample_tells_a_barrier_from_another_wait(module):
    barrier, lock = module.Barrier(2), threading.Lock()

    def trainer():
        barrier.wait()
        lock.acquire()

    with lock:
        (thread := threading.Thread(target=trainer)).start()
        until(lambda: sample(thread.ident).kind == "collective")
        barrier.wait()
        line = trainer.__code__.co_firstlineno + 2
        until(lambda: sample(thread.ident) == (f"test_loop_meter.py:{line} in trainer", "own"))
    thread.join()
    assert (sample(thread.ident), gc.isenabled()) == (None, True)
