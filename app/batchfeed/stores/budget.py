"""The memory that all of a server's queues share."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import psutil

# A queue that has not changed for this long is not expected to make room for a larger one.
IDLE_SECONDS = 60.0


@dataclass(eq=False)
class Share:
    """One queue's part."""

    nbytes: int = 0
    changed_at: float = 0.0


class MemoryBudget:
    def __init__(self, limit: int | None = None) -> None:
        self.limit = limit
        self.used = 0
        self._shares: set[Share] = set()
        self._waiting: set[Callable[[], None]] = set()

    def resize(self, share: Share, nbytes: int, now: float) -> None:
        growth = nbytes - share.nbytes
        if growth:
            self.used += growth
            share.nbytes, share.changed_at = nbytes, now
            (self._shares.add if nbytes else self._shares.discard)(share)
        if growth < 0:
            waiting, self._waiting = self._waiting, set()
            for callback in waiting:
                callback()

    def freeable_beside(self, own: Share, now: float) -> int:
        """The bytes that other queues may yet give up. Of queues that all wait for each other, the largest has none."""
        others = self._shares - {own}
        return sum(each.nbytes for each in others if each.nbytes > own.nbytes or now - each.changed_at < IDLE_SECONDS)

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
