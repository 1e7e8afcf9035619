"""Ctrl-C at each point of a call. Python raises it as a function is entered, which a tracer can do as well."""

import sys
import threading
from itertools import count

import pytest

from tests.support.staging import until, xs

# An interrupt between making a coroutine or a socket and using it is harmless, but warned of.
pytestmark = pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning", "ignore:coroutine")


def interrupted(work, at, exception=KeyboardInterrupt):
    """Run `work` with an interrupt at its call number `at`. False if it makes fewer calls."""
    calls, fired = count(), []

    def trace(frame, event, _):
        file = frame.f_code.co_filename
        is_start = frame.f_lasti <= 8  # Not a generator that is resumed in order to be closed.
        ours = "batchfeed/client" in file or (frame.f_code.co_name == "wait" and frame.f_back.f_code.co_name == "start")
        if ours and is_start and next(calls) == at:
            fired.append(frame.f_code.co_qualname)
            raise exception

    sys.settrace(trace)
    try:
        work()
    except exception:
        return True
    finally:
        sys.settrace(None)
    assert not fired, f"swallowed in {fired[0]}"
    return False


def our_threads():
    return {thread for thread in threading.enumerate() if thread.name == "batchfeed"}


@pytest.mark.parametrize("exception", [KeyboardInterrupt, SystemExit])
def test_an_interrupt_of_an_enqueue_is_never_swallowed(create, exception):
    queue = create()
    for at in count():
        if not interrupted(lambda: queue.enqueue([at]), at, exception):  # noqa: B023
            break
    stored = xs(queue.peek(1000))
    assert (at > 20, stored[-1], len(set(stored))) == (True, at, len(stored))


@pytest.mark.parametrize("go_on", [False, True])
def test_an_interrupt_as_a_stream_starts_leaves_no_thread(create, go_on):
    queue, before = create(), our_threads()
    queue.enqueue_many({"x": range(1000)})
    for at in count():
        stream = queue.batches(1, prefetch=0, timeout=30)
        was_interrupted = interrupted(stream.__next__, at)
        if go_on:
            assert next(stream).count == 1
        stream.close()
        until(lambda: our_threads() <= before)
        if not was_interrupted:
            break
    assert at > 40


def test_an_interrupt_as_a_writer_starts_loses_no_later_record_and_leaves_no_thread(create):
    queue, before = create(), our_threads()
    for at in count():
        with queue.writer() as writer:
            was_interrupted = interrupted(lambda: writer.put([-1]), at)
            writer.put([at])
        until(lambda: our_threads() <= before)
        if not was_interrupted:
            break
    assert [x for x in xs(queue.peek(1000)) if x >= 0] == list(range(at + 1))
