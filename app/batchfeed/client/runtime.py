"""The two ways to run the client's logic, which is written once, as coroutines.

Under asyncio they are awaited as usual. With threads every `await` ends in a blocking call, so a coroutine never
suspends, and `run_blocking` takes it to its end in one step.
"""

import asyncio
import threading
import time
from collections.abc import Callable, Coroutine, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import Any, Protocol, TypeVar

Result = TypeVar("Result")
Work = Callable[[], Coroutine[Any, Any, None]]
Lock = AbstractContextManager[Any]


def run_blocking(coroutine: Coroutine[Any, Any, Result]) -> Result:
    try:
        coroutine.send(None)
    except StopIteration as stop:
        result: Result = stop.value
        return result
    coroutine.close()
    raise RuntimeError("a blocking call needed an event loop")


class Condition(Protocol):
    """Both methods are called with the lock held."""

    async def wait(self, timeout: float | None = None) -> None: ...

    def notify(self) -> None: ...


class Job(Protocol):
    """Background work. Once cancelled, it gets `CancelledError` where it sleeps, waits or does I/O.

    Its owner keeps it first and starts it afterwards, so that Ctrl-C cannot leave one running that nobody can cancel.
    """

    def start(self) -> None:
        """Does nothing once it has succeeded, so it may be called again after Ctrl-C."""

    def cancel(self) -> None: ...

    async def join(self) -> None: ...


class Runtime(Protocol):
    def lock(self) -> Lock: ...

    def condition(self, lock: Lock) -> Condition: ...

    def job(self, work: Work) -> Job: ...

    async def sleep(self, seconds: float) -> None: ...

    async def compute(self, work: Callable[[], Result]) -> Result:
        """Do long work where it blocks no event loop."""


class _TaskCondition:
    def __init__(self) -> None:
        self._waiters: list[asyncio.Future[None]] = []

    async def wait(self, timeout: float | None = None) -> None:
        waiter = asyncio.get_running_loop().create_future()
        self._waiters.append(waiter)
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(timeout):
                    await waiter
        finally:
            self._waiters.remove(waiter)

    def notify(self) -> None:
        for waiter in self._waiters:
            if not waiter.done():
                waiter.set_result(None)


class _TaskJob:
    def __init__(self, work: Work) -> None:
        self._work: Work | None = work
        self._task: asyncio.Task[None] | None = None

    def start(self) -> None:
        if self._work is not None:
            self._task, self._work = asyncio.create_task(self._work()), None

    def cancel(self) -> None:
        self._work = None
        if self._task and not self._task.done() and self._task is not asyncio.current_task():
            self._task.cancel()

    async def join(self) -> None:
        if self._task and not self._task.done() and self._task is not asyncio.current_task():
            await asyncio.wait([self._task])


class Tasks:
    def lock(self) -> Lock:
        return nullcontext()

    def condition(self, lock: Lock) -> Condition:
        return _TaskCondition()

    def job(self, work: Work) -> Job:
        return _TaskJob(work)

    async def sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)

    async def compute(self, work: Callable[[], Result]) -> Result:
        return await asyncio.to_thread(work)


class _ThreadJob:
    def __init__(self, work: Work) -> None:
        self._unclaimed = [work]  # An interrupted start may be repeated, and only one thread can pop this.
        self._is_started = False
        self._thread: threading.Thread | None = None
        self.cancelled = threading.Event()
        self.interrupt: Callable[[], None] | None = None

    def start(self) -> None:
        if not self._is_started:
            threading.Thread(target=self._run, name="batchfeed", daemon=True).start()
            self._is_started = True

    def _run(self) -> None:
        try:
            work = self._unclaimed.pop()
        except IndexError:
            return
        _this_thread.job, self._thread = self, threading.current_thread()
        with suppress(asyncio.CancelledError):
            if not self.cancelled.is_set():
                run_blocking(work())

    def cancel(self) -> None:
        self._unclaimed.clear()
        self.cancelled.set()
        if (interrupt := self.interrupt) is not None:
            interrupt()

    async def join(self) -> None:
        if self._thread is not None and self._thread is not threading.current_thread():
            # Bounded, since a thread that is still connecting cannot be interrupted. It then does nothing more.
            self._thread.join(1.0)


class _ThisThread(threading.local):
    job: _ThreadJob | None = None


_this_thread = _ThisThread()


def clean_up(work: Work) -> None:
    """Run a finalizer. The collector may call it on the very job that it has to wait for."""
    if _this_thread.job is not None:
        threading.Thread(target=lambda: run_blocking(work()), name="batchfeed", daemon=False).start()
    else:
        run_blocking(work())


@contextmanager
def interruptible(interrupt: Callable[[], None]) -> Iterator[None]:
    """Mark a blocking call that `interrupt` can cut short, for when the job of this thread is cancelled."""
    if (job := _this_thread.job) is None:
        yield
        return
    job.interrupt = interrupt
    try:
        if job.cancelled.is_set():
            raise asyncio.CancelledError
        yield
    finally:
        job.interrupt = None
        if job.cancelled.is_set():
            raise asyncio.CancelledError


class _ThreadCondition:
    def __init__(self, lock: Any) -> None:
        self._condition = threading.Condition(lock)
        self._is_awaited = False

    async def wait(self, timeout: float | None = None) -> None:
        self._is_awaited = True
        with interruptible(self._interrupt):
            self._condition.wait(timeout)

    def notify(self) -> None:
        if self._is_awaited:
            self._condition.notify_all()
            self._is_awaited = False

    def _interrupt(self) -> None:
        with self._condition:
            self.notify()


class Threads:
    def lock(self) -> Lock:
        return threading.RLock()

    def condition(self, lock: Lock) -> Condition:
        return _ThreadCondition(lock)

    def job(self, work: Work) -> Job:
        return _ThreadJob(work)

    async def sleep(self, seconds: float) -> None:
        if (job := _this_thread.job) is None:
            time.sleep(seconds)
        elif job.cancelled.wait(seconds):
            raise asyncio.CancelledError

    async def compute(self, work: Callable[[], Result]) -> Result:
        return work()
