"""What becomes of a writer's records when its process ends."""

import os
import subprocess
import sys
from textwrap import dedent

import pytest

from tests.support.staging import until, xs

pytestmark = pytest.mark.skipif(not hasattr(os, "fork"), reason="this platform has no fork")

START = """
import asyncio, atexit, multiprocessing, os, sys, threading
late = []
atexit.register(lambda: [work() for work in late])

import batchfeed as bf
from batchfeed.client.producing import writer_session

queue = bf.Client(sys.argv[1]).queue("q", container=sys.argv[2])
writer, fork = queue.writer(flush_after=3600), multiprocessing.get_context("fork")

def put(x):
    writer.put([x])

def put_all():
    for x in range(1000):
        put(x)

def in_child(work, method="fork"):
    child = multiprocessing.get_context(method).Process(target=work)
    child.start()
    child.join()
    sys.exit(child.exitcode)

async def put_all_awaited():
    global kept
    kept = (await bf.AsyncClient(sys.argv[1]).queue("q", container=sys.argv[2])).writer(flush_after=3600)
    for x in range(1000):
        await kept.put([x])

if __name__ == "__main__":
"""
ENDINGS = {
    "fork": "in_child(put_all)",
    "forkserver": "in_child(put_all, 'forkserver')",
    "parent and child": "put(0); in_child(lambda: [put(x) for x in range(1, 1000)])",
    "thread of a child": """
        after_main = lambda: (threading.main_thread().join(), [put(x) for x in range(1, 1000)])
        in_child(lambda: (put(0), threading.Thread(target=after_main).start()))
    """,
    "first put in such a thread": """
        in_child(lambda: threading.Thread(target=lambda: (threading.main_thread().join(), put_all())).start())
    """,
    "pool": "pool = fork.Pool(2); pool.map(put, range(1000)); pool.close(); pool.join()",
    "pool block": "with fork.Pool(2) as pool: pool.map(put, range(1000))",
    "threads in a pool block": """
        from concurrent.futures import ThreadPoolExecutor
        def task(start):
            with ThreadPoolExecutor(10) as threads: list(threads.map(put, range(start, start + 250)))
        with fork.Pool(2) as pool: pool.map(task, range(0, 1000, 250))
    """,
    "executor": """
        from concurrent.futures import ProcessPoolExecutor
        with ProcessPoolExecutor(2, fork) as pool: list(pool.map(put, range(1000), chunksize=50))
    """,
    "terminated while stuck in C": """
        import ctypes
        def stuck():
            put_all()
            mutex, libc = ctypes.create_string_buffer(64), ctypes.CDLL(None)
            libc.pthread_mutex_lock(mutex), ready.set(), libc.pthread_mutex_lock(mutex)
        ready, child = fork.Event(), fork.Process(target=stuck, daemon=True)
        child.start(), ready.wait(), child.terminate(), child.join()
    """,
    "later exit handler": "[put(x) for x in range(990)]; late.append(lambda: [put(x) for x in range(990, 1000)])",
    "loop left running": "asyncio.new_event_loop().run_until_complete(put_all_awaited())",
}


@pytest.fixture
def start(server, container, tmp_path):
    def start(code):
        (program := tmp_path / "producer.py").write_text(
            START + "".join(f"    {line}\n" for line in dedent(code).splitlines())
        )
        command = [sys.executable, program, server.url, container]
        return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, cwd=tmp_path)

    return start


@pytest.mark.parametrize("ending", ENDINGS)
def test_a_normal_end_flushes(create, start, ending):
    queue, process = create(), start(ENDINGS[ending])
    errors = process.communicate()[1]
    assert (process.returncode, sorted(xs(queue.peek(2000)))) == (0, list(range(1000))), errors


@pytest.mark.parametrize(
    "ending",
    [
        "put_all()",
        "with writer: put_all(); sys.exit(0)",
        "put_all(); del writer",
        "asyncio.run(put_all_awaited())",
    ],
)
def test_an_end_outlasts_the_last_try_while_the_queue_is_full(create, start, ending):
    queue, process = create(capacity=600), start(f"writer_session.LAST_TRY_SECONDS = 0\n{ending}")
    until(lambda: queue.info().waiters and queue.size() == 600)
    assert [x for _ in range(2) for x in xs(queue.dequeue_many(500))] == list(range(1000))
    process.communicate()
    assert process.returncode == 0


@pytest.mark.parametrize(
    ("ending", "unsent"),
    [
        ("queue.close(); put_all()", 1000),
        ("queue.close(); in_child(put_all)", 1000),
        ("queue.close(); put_all(); del writer", 1000),
        ("queue.close(); asyncio.run(put_all_awaited())", 1000),
        ("writer_session.EXIT_SECONDS = 0.01; put_all()", 990),
        (
            "writer_session.LAST_TRY_SECONDS = 0.01; put_all()\ntry: writer.flush(timeout=0)\nexcept Exception: pass",
            990,
        ),
    ],
)
def test_a_process_that_cannot_flush_fails_after_its_other_work(create, start, tmp_path, ending, unsent):
    create(capacity=10)
    process = start(f"log = open('log', 'w'); late.append(lambda: log.write('whole'))\n{ending}")
    assert f"{unsent} records may not have reached queue 'q'" in process.communicate()[1]
    assert (process.returncode, (tmp_path / "log").read_text()) == (1, "whole")


def test_a_writer_that_an_exit_handler_makes_is_flushed(create, server, container):
    queue = create()
    program = f"""
        import atexit
        import batchfeed as bf
        @atexit.register
        def produce():
            global writer
            writer = bf.Client({server.url!r}).queue("q", container={container!r}).writer(flush_after=3600)
            writer.put([1]), writer.put([2])
    """
    assert subprocess.run([sys.executable, "-c", dedent(program)], capture_output=True, check=True).stderr == b""
    assert xs(queue.peek()) == [1, 2]


def test_a_producer_that_stops_when_told_of_the_close_succeeds(create, start):
    create().close()
    process = start("from batchfeed.errors import QueueClosed\ntry:\n  while True: put(0)\nexcept QueueClosed: pass")
    process.communicate()
    assert process.returncode == 0
