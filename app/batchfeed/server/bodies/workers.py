"""Child processes for work that holds the GIL, such as parsing a large JSON body.

In a thread, such work would stall every other caller just the same. Here a thread only moves bytes through a pipe.
The pickles pass between this process and its own child; no caller's bytes are ever unpickled.
`anyio.to_process` does not fit: it pickles on the event loop, and cannot bound a child's memory or end an idle one.
"""

import asyncio
import gc
import os
import pickle
import subprocess
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import anyio
import psutil

from batchfeed.errors import BatchfeedError, ResourceExhausted, Unavailable

# At least two, so that one huge body does not hold up all the others.
MAX_WORKERS = max(2, min(8, (os.cpu_count() or 1) // 2))
IDLE_SECONDS = 60.0
_WATCH_SECONDS = 0.1
_DIED = object()

Result = TypeVar("Result")


class _Worker:
    def __init__(self) -> None:
        environment = {name: value for name, value in os.environ.items() if not name.startswith("BATCHFEED_")}
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=environment | {"PYTHONPATH": os.pathsep.join(sys.path), "OPENBLAS_NUM_THREADS": "1"},
            process_group=0,  # Ctrl-C is for the server. A child ends when its input does.
        )

    def call(self, function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
        """The function's result or error. If the process dies, `_DIED`."""
        assert self.process.stdin is not None and self.process.stdout is not None
        try:
            pickle.dump((function, arguments), self.process.stdin, 5)
            self.process.stdin.flush()
            return pickle.load(self.process.stdout)
        except (OSError, EOFError, pickle.UnpicklingError):
            self.end()
            return _DIED

    async def keep_within(self, memory: int) -> None:
        """Kill the process if it takes more. A resource limit will not do: orjson hangs when an allocation fails."""
        with suppress(psutil.Error):
            while True:
                await anyio.sleep(_WATCH_SECONDS)
                if psutil.Process(self.process.pid).memory_info().rss > memory:
                    self.process.kill()

    def end(self) -> None:
        self.process.kill()
        with suppress(OSError), self.process:
            pass


class Workers:
    """Started when needed, and ended when idle or when one takes more than `memory` bytes."""

    def __init__(self, memory: int) -> None:
        self._memory = memory
        self._limiter = anyio.CapacityLimiter(MAX_WORKERS)
        self._idle: dict[_Worker, asyncio.TimerHandle] = {}
        self._busy: set[_Worker] = set()
        self._stopped = False

    async def run(self, function: Callable[..., Result], *arguments: Any) -> Result:
        """`function` must be importable by name, and change nothing."""
        async with self._limiter:
            if self._stopped:
                raise self._failure()
            worker = self._take()
            self._busy.add(worker)
            try:
                async with anyio.create_task_group() as tasks:
                    tasks.start_soon(worker.keep_within, self._memory)
                    outcome: Result | Exception = await anyio.to_thread.run_sync(worker.call, function, arguments)
                    tasks.cancel_scope.cancel()
            except BaseException:
                worker.process.kill()
                raise
            finally:
                self._busy.remove(worker)
            if outcome is _DIED:
                raise self._failure()
            self._idle[worker] = asyncio.get_running_loop().call_later(IDLE_SECONDS, self._retire, worker)
        if isinstance(outcome, Exception):
            try:
                raise outcome
            finally:
                del outcome  # Its traceback holds this frame, and that cycle would keep the arguments in memory.
        return outcome

    def stop(self) -> None:
        self._stopped = True
        for worker in self._busy:
            worker.process.kill()
        for worker in list(self._idle):
            self._retire(worker)

    def _take(self) -> _Worker:
        while self._idle:
            worker, timer = self._idle.popitem()
            timer.cancel()
            if worker.process.poll() is None:
                return worker
            worker.end()
        try:
            return _Worker()
        except OSError as error:
            raise ResourceExhausted(f"the server cannot start a process for this JSON: {error.strerror}") from None

    def _retire(self, worker: _Worker) -> None:
        self._idle.pop(worker).cancel()
        asyncio.get_running_loop().run_in_executor(None, worker.end)

    def _failure(self) -> BatchfeedError:
        return Unavailable("the server is shutting down") if self._stopped else _out_of_memory()


def _out_of_memory() -> ResourceExhausted:
    return ResourceExhausted("the server ran out of memory for this JSON; use smaller parts, or safetensors")


def _outcome(function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    gc.disable()  # Parsing makes millions of containers, and no cycles.
    try:
        return function(*arguments)
    except BatchfeedError as error:
        return error.with_traceback(None)
    except MemoryError:
        return _out_of_memory()
    except Exception:
        return RuntimeError(f"a worker failed: {traceback.format_exc()}")
    finally:
        gc.enable()


def _serve() -> None:
    if hasattr(os, "nice"):
        os.nice(5)  # Where cores are few, the event loop goes first.
    # If memory runs out, the system is to end this process, and not the one with the queues.
    with suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")
    with suppress(EOFError, BrokenPipeError, pickle.UnpicklingError):
        while True:
            pickle.dump(_outcome(*pickle.load(sys.stdin.buffer)), sys.stdout.buffer, 5)
            sys.stdout.buffer.flush()
    os._exit(0)  # An ordinary exit would flush to the broken pipe again, and complain.


if __name__ == "__main__":
    _serve()
