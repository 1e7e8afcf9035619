"""Sends what writers still hold when their process ends, and makes the process fail if that cannot be done."""

import atexit
import os
import signal
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from multiprocessing import current_process, parent_process, util
from typing import Protocol


class Flushable(Protocol):
    def flush_at_exit(self, is_normal: bool) -> bool:
        """False if records are lost, and the program has not been told so."""


_writers: dict[Flushable, None] = {}
_flushing = threading.RLock()
_is_hooked = _hears_terminate = False
# A later exit handler may still put records. It may even import this module, and then `atexit` takes no more handlers.
has_begun = threading.current_thread() is threading.main_thread() and not threading.main_thread().is_alive()


def register(writer: Flushable) -> None:
    global _is_hooked, _hears_terminate
    _writers[writer] = None
    if not _is_hooked and parent_process() is not None:
        _is_hooked = True
        _hook_child()
    if may_end_unnoticed() and os.name == "posix" and threading.current_thread() is threading.main_thread():
        _hears_terminate = True
        _hook_terminate()


def may_end_unnoticed() -> bool:
    """Whether this process can be terminated with no flush. Only its main thread can set a signal's handler."""
    return current_process().daemon and not _hears_terminate


def unregister(writer: Flushable) -> None:
    _writers.pop(writer, None)


def flush_all(is_normal: bool = True) -> None:
    """`is_normal` is False where an exception has ended the program, which should then not linger."""
    global has_begun
    has_begun, is_whole = True, False
    is_normal &= not hasattr(sys, "last_value")  # Python keeps an uncaught exception there.
    try:
        with _flushing:
            outcomes = [writer.flush_at_exit(is_normal) for writer in [*_writers]]
        is_whole = all(outcomes)
    finally:
        if not is_whole:
            _fail_exit()


def _hook_child() -> None:
    """A forked child of multiprocessing skips `atexit`, and runs only that module's own finalizers."""
    if util.is_exiting():
        _on_child_exit()
    else:
        util.Finalize(None, _on_child_exit, exitpriority=0)


def _on_child_exit() -> None:
    is_normal = not isinstance(sys.exception(), Exception | KeyboardInterrupt)
    if threading.main_thread().is_alive():
        # Some versions of Python run these finalizers before they wait for threads, which may put more records.
        threading.Thread(target=_flush_after_threads, args=[is_normal], name="batchfeed", daemon=False).start()
    else:
        flush_all(is_normal)


def _flush_after_threads(is_normal: bool) -> None:
    while others := [
        thread
        for thread in threading.enumerate()
        if thread.is_alive() and not thread.daemon and thread is not threading.current_thread()
    ]:
        others[0].join()
    flush_all(is_normal)


def _hook_terminate() -> None:
    """Daemonic children are terminated as a matter of course: leaving `with Pool()` does it to workers that are done.

    A thread hears of the signal through a pipe, since no Python handler runs while the main thread is stuck in C.
    """
    if signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        return
    read_end, write_end = os.pipe()
    os.set_blocking(write_end, False)

    def on_terminate(*_: object) -> None:
        os.write(write_end, bytes([signal.SIGTERM]))

    def watch() -> None:
        while os.read(read_end, 1)[0] != signal.SIGTERM or signal.getsignal(signal.SIGTERM) is not on_terminate:
            pass
        flush_all()
        os._exit(128 + signal.SIGTERM)

    def unhook() -> None:
        if signal.getsignal(signal.SIGTERM) is on_terminate:
            signal.set_wakeup_fd(earlier)
            signal.signal(signal.SIGTERM, signal.SIG_DFL)

    if (earlier := signal.set_wakeup_fd(write_end)) != -1:
        signal.set_wakeup_fd(earlier)  # An event loop needs it. The handler then writes to the pipe.
    threading.Thread(target=watch, name="batchfeed", daemon=True).start()
    signal.signal(signal.SIGTERM, on_terminate)
    os.register_at_fork(after_in_child=unhook)


class _ExitWhenFreed:
    def __del__(self, exit_now: Callable[[int], object] = os._exit) -> None:
        exit_now(1)


def _fail_exit() -> None:
    """An exit handler cannot set the status, and leaving at once would skip other handlers and lose unflushed files.

    So the process leaves when Python clears `sys`, which it does last. A child of multiprocessing may never do that.
    """
    if parent_process() is not None:
        for stream in (sys.stdout, sys.stderr):
            with suppress(AttributeError, OSError, ValueError):
                stream.flush()
        os._exit(1)
    if "_batchfeed_exit" not in vars(sys):
        vars(sys)["_batchfeed_exit"] = _ExitWhenFreed()


def _forget_parent() -> None:
    global _flushing, _is_hooked, _hears_terminate, has_begun
    _writers.clear()
    _flushing = threading.RLock()
    _is_hooked = _hears_terminate = has_begun = False


atexit.register(flush_all)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_parent)
