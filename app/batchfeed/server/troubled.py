"""Which queues are troubled, for a listing that puts them first."""

import time
from collections.abc import Sequence
from contextlib import suppress

from anyio import lowlevel

from batchfeed.engine.registry import Service
from batchfeed.errors import BatchfeedError
from batchfeed.schema.activity import TROUBLED

Place = tuple[str, str]  # A container and a queue's name.

# Every open page asks each second. Where there are more queues, a judgement is kept for a time in proportion.
_FEW_QUEUES, _SECONDS_PER_QUEUE = 200, 0.005


class TroubledQueues:
    def __init__(self) -> None:
        self._judged: dict[Place, tuple[bool, float]] = {}  # With the time until which that stands.

    async def among(self, service: Service, places: Sequence[Place]) -> set[Place]:
        now, troubled = time.monotonic(), set()
        self._judged = {place: judged for place, judged in self._judged.items() if judged[1] > now}
        for place in places:
            if (judged := self._judged.get(place)) is None:
                lasts = max(0, len(places) - _FEW_QUEUES) * _SECONDS_PER_QUEUE
                judged = self._judged[place] = await _is_troubled(service, place), time.monotonic() + lasts
            if judged[0]:
                troubled.add(place)
        return troubled


async def _is_troubled(service: Service, place: Place) -> bool:
    await lowlevel.checkpoint()  # A long listing must not hold up trainers.
    with suppress(BatchfeedError):  # One that cannot be read must not fail a listing that would leave it out.
        return (await (await service.queue(*place)).summary()).tone in TROUBLED
    return False
