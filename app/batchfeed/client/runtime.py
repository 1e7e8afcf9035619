"""The two ways to run the client's logic, which is written once, as coroutines.

Under asyncio they are awaited as usual. With threads every `await` ends in a blocking call, so a coroutine never
suspends, and `run_blocking` takes it to its end in one step.
"""

import asyncio
import threading
import time
from collections.abc import Callable, Coroutine, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import Any, Protocol, TypeVar

import anyio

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

    async def join(self) -> None:
        """Wait until a cancelled job has ended."""


class Runtime(Protocol):
    def lock(self) -> Lock: ...

    def condition(self, lock: Lock) -> Condition: ...

    def job(self, *works: Work, on_loop_end: Work | None = None) -> Job:
        """The works run side by side. `on_loop_end` is awaited if their event loop ends before they are cancelled."""

    def shield(self) -> AbstractContextManager[Any]:
        """Lets a clean-up run inside a caller's cancelled scope."""

    async def sleep(self, seconds: float) -> None: ...

    async def compute(self, work: Callable[[], Result]) -> Result:
        """Do long work where it blocks no event loop."""


class _TaskCondition:
    def __init__(self) -> None:
        self._event: anyio.Event | None = None

    async def wait(self, timeout: float | None = None) -> None:
        self._event = self._event or anyio.Event()
        with anyio.move_on_after(timeout):
            await self._event.wait()

    def notify(self) -> None:
        if self._event is not None:
            self._event.set()
            self._event = None


class _TaskJob:
    """Plain tasks, since a stream or a writer may outlive any block that could own a task group.

    A cancelled group also leaves a reference cycle, which would keep a stream's prefetched batches in memory.
    """

    def __init__(self, works: Sequence[Work], on_loop_end: Work | None) -> None:
        self._unstarted, self._on_loop_end = [*works], on_loop_end
        self._tasks: list[asyncio.Task[None]] = []

    def start(self) -> None:
        while self._unstarted:
            self._tasks.append(asyncio.create_task(self._run(self._unstarted.pop(0))))

    async def _run(self, work: Work) -> None:
        try:
            await work()
        except asyncio.CancelledError:
            on_loop_end, self._on_loop_end = self._on_loop_end, None
            if on_loop_end is not None:
                await on_loop_end()
            raise

    def cancel(self) -> None:
        self._unstarted, self._on_loop_end = [], None
        self._tasks = [task for task in self._tasks if not task.done() and task is not asyncio.current_task()]
        for task in self._tasks:
            task.cancel()

    async def join(self) -> None:
        tasks, self._tasks = self._tasks, []
        if tasks:
            await asyncio.wait(tasks)


class Tasks:
    def lock(self) -> Lock:
        return nullcontext()

    def condition(self, lock: Lock) -> Condition:
        return _TaskCondition()

    def job(self, *works: Work, on_loop_end: Work | None = None) -> Job:
        return _TaskJob(works, on_loop_end)

    def shield(self) -> AbstractContextManager[Any]:
        return anyio.CancelScope(shield=True)

    async def sleep(self, seconds: float) -> None:
        await anyio.sleep(seconds)

    async def compute(self, work: Callable[[], Result]) -> Result:
        # anyio's idle worker would keep a program from exiting after Ctrl-C in `run_until_complete`.
        return await asyncio.to_thread(work)


class _ThreadJob:
    def __init__(self, works: Sequence[Work]) -> None:
        self._unclaimed = [*works]  # An interrupted start may be repeated, and each work goes to one thread only.
        self._threads_due = len(works)
        self._threads: list[threading.Thread] = []
        self.cancelled = threading.Event()
        self.interrupts: set[Callable[[], None]] = set()

    def start(self) -> None:
        while self._threads_due:
            threading.Thread(target=self._run, name="batchfeed", daemon=True).start()
            self._threads_due -= 1

    def _run(self) -> None:
        try:
            work = self._unclaimed.pop()
        except IndexError:
            return
        _this_thread.job = self
        self._threads.append(threading.current_thread())
        with suppress(asyncio.CancelledError):
            if not self.cancelled.is_set():
                run_blocking(work())

    def cancel(self) -> None:
        self._unclaimed.clear()
        self.cancelled.set()
        for interrupt in self.interrupts.copy():
            interrupt()

    async def join(self) -> None:
        for thread in {*self._threads} - {threading.current_thread()}:
            # Bounded, since a thread that is still connecting cannot be interrupted. It then does nothing more.
            thread.join(1.0)


class _ThisThread(threading.local):
    job: _ThreadJob | None = None


_this_thread = _ThisThread()


def clean_up(work: Work) -> None:
    """Run a finalizer. The garbage collector may call it on a job's own thread, which could not wait for that job."""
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
    job.interrupts.add(interrupt)
    try:
        if job.cancelled.is_set():
            raise asyncio.CancelledError
        yield
    finally:
        job.interrupts.discard(interrupt)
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

    def job(self, *works: Work, on_loop_end: Work | None = None) -> Job:
        return _ThreadJob(works)

    def shield(self) -> AbstractContextManager[Any]:
        return nullcontext()

    async def sleep(self, seconds: float) -> None:
        if (job := _this_thread.job) is None:
            time.sleep(seconds)
        elif job.cancelled.wait(seconds):
            raise asyncio.CancelledError

    async def compute(self, work: Callable[[], Result]) -> Result:
        return work()
