"""Producers' offsets, which make an enqueue safe to resend."""

from collections import OrderedDict
from typing import Any

from batchfeed.errors import InvalidArgument, OffsetGap, ResourceExhausted
from batchfeed.protocol import AUTOMATIC_PREFIX, MIX_PRODUCER, ProducerOffset
from batchfeed.schema.status import ProducerInfo

MAX_NAMED = 100_000
MAX_AUTOMATIC = 10_000
MAX_REPORTS = 4
ONLY_ITS_MIX = (
    "the queue is that of a running mix, and other records would count towards no share; send them to one of the "
    "mix's inputs"
)


class Producers:
    """Named producers are kept for good. Of the automatic ones, only those that enqueued most recently are."""

    def __init__(self) -> None:
        self.named: dict[str, int] = {}
        self._automatic: OrderedDict[str, int] = OrderedDict()
        self._writers: dict[str, str] = {}
        self.finished: set[str] = set()
        self.reports: dict[str, str] = {}
        self._mix: str | None = None  # The producer of the mix whose queue this is.

    def _offsets(self, producer: str) -> dict[str, int]:
        return self._automatic if producer.startswith(AUTOMATIC_PREFIX) else self.named

    def offset(self, producer: str) -> int:
        return self._offsets(producer).get(producer, 0)

    def info(self, producer: str) -> ProducerInfo:
        finished, writer = producer in self.finished, self._writers.get(producer)
        return ProducerInfo(id=producer, next_offset=self.offset(producer), finished=finished, writer=writer)

    def already_stored(self, position: ProducerOffset, count: int) -> int:
        """How many of `count` records, starting at `position`, the queue has had before."""
        if position.writer not in (None, self._writers.get(position.producer)):
            raise OffsetGap(f"producer {position.producer!r} has been taken over by another writer")
        expected = self.offset(position.producer)
        if position.offset > expected:
            raise OffsetGap(
                f"producer {position.producer!r} sent offset {position.offset}, but its next is {expected}; "
                "send the records in between first",
                next_offset=expected,
                forgotten=self._may_have_forgotten(position.producer),
            )
        return min(count, expected - position.offset)

    def _may_have_forgotten(self, producer: str) -> bool:
        """Ids are dropped only from a full table, and it then stays full."""
        is_unknown = producer.startswith(AUTOMATIC_PREFIX) and producer not in self._automatic
        return is_unknown and len(self._automatic) >= MAX_AUTOMATIC

    def check_named(self, producer: str) -> None:
        if self._offsets(producer) is not self.named:
            raise InvalidArgument(f"this needs a named producer, and ids that start with {AUTOMATIC_PREFIX!r} are not")
        self.check_room_for(producer)

    def check_room_for(self, producer: str) -> None:
        is_new = self._offsets(producer) is self.named and producer not in self.named
        if is_new and len(self.named) >= MAX_NAMED:
            raise ResourceExhausted(
                f"the queue already has {MAX_NAMED} named producers; reuse a name, or start the id with "
                f"{AUTOMATIC_PREFIX!r} so that it may be forgotten"
            )

    def check_not_beside_mix(self, producer: str | None) -> None:
        if self._mix not in (None, producer) and self._mix not in self.finished:
            raise InvalidArgument(ONLY_ITS_MIX)

    def advance(self, producer: str, count: int) -> None:
        offsets = self._offsets(producer)
        offsets[producer] = offsets.pop(producer, 0) + count
        self.reports.pop(producer, None)
        if len(self._automatic) > MAX_AUTOMATIC:
            self._automatic.popitem(last=False)

    def claim(self, producer: str, writer: str) -> None:
        self.named.setdefault(producer, 0)
        self._writers[producer] = writer
        if MIX_PRODUCER.match(producer):
            self._mix = producer

    def finish(self, producer: str) -> None:
        self.advance(producer, 0)
        self.finished.add(producer)

    def report(self, producer: str, error: str) -> None:
        self.reports = dict([*self.reports.items(), (producer, error)][-MAX_REPORTS:])

    def snapshot(self) -> dict[str, Any]:
        return {
            "offsets": self.named | self._automatic,
            "writers": {**self._writers},
            "finished": sorted(self.finished),
            "reports": {**self.reports},
        }

    def restore(self, snapshot: dict[str, Any]) -> None:
        for producer, offset in snapshot["offsets"].items():
            self.advance(producer, offset)
        for producer, writer in snapshot["writers"].items():
            self.claim(producer, writer)
        self.finished, self.reports = set(snapshot["finished"]), snapshot["reports"]
