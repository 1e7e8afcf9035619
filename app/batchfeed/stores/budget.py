"""The memory that all of a server's queues share."""

from collections.abc import Callable
from pathlib import Path

import psutil


class MemoryBudget:
    def __init__(self, limit: int | None = None) -> None:
        self.limit = limit
        self.used = 0
        self._waiting: set[Callable[[], None]] = set()

    def change(self, nbytes: int) -> None:
        self.used += nbytes
        if nbytes < 0:
            waiting, self._waiting = self._waiting, set()
            for callback in waiting:
                callback()

    def when_freed(self, callback: Callable[[], None]) -> None:
        self._waiting.add(callback)


def available_memory(root: Path = Path("/")) -> int:
    """The machine's memory, or less if a cgroup around this process says so."""
    limits = [psutil.virtual_memory().total]
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        mount, file = ("memory", "memory.limit_in_bytes") if controllers else ("", "memory.max")
        own = Path(group.lstrip("/"))
        texts = (_read(root / "sys/fs/cgroup" / mount / folder / file).strip() for folder in (own, *own.parents))
        limits += [int(text) for text in texts if text.isdigit()]
    return min(limits)


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
