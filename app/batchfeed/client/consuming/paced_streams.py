"""This process's running streams of paced queues. Only they can tell what is handed out from what is prefetched."""

import os
from typing import Protocol
from weakref import WeakKeyDictionary

from batchfeed.errors import InvalidArgument


class PacedStream(Protocol):
    @property
    def updates_handed_out(self) -> int | None: ...

    def note_published(self, version: int) -> None: ...


# For each stream, its process and its queue's incarnation. A trainer may publish through any handle of the queue.
_running: WeakKeyDictionary[PacedStream, tuple[int, str]] = WeakKeyDictionary()


def add(stream: PacedStream, incarnation: str) -> None:
    _running[stream] = os.getpid(), incarnation


def remove(stream: PacedStream) -> None:
    _running.pop(stream, None)


def of(incarnation: str) -> list[PacedStream]:
    streams = (reference() for reference in _running.keyrefs())  # A copy, since other threads may add to it.
    return [each for each in streams if each is not None and _running.get(each) == (os.getpid(), incarnation)]


def check_can_publish(streams: list[PacedStream], version: int) -> None:
    counts = [count for each in streams if (count := each.updates_handed_out) is not None]
    if counts and version > max(counts):
        raise InvalidArgument(
            f"version {version} comes of training on update {version - 1}, and the trainer has not had all of update "
            f"{max(counts)} yet; publish batch.update + 1, after the batch with ends_update"
        )
