"""Lets the tasks of an event loop that make the same small call at the same moment share one request."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from batchfeed.errors import BatchfeedError

_MOST_CALLS = 64

Call = TypeVar("Call")
Result = TypeVar("Result")


@dataclass
class _Round(Generic[Call, Result]):
    calls: list[Call] = field(default_factory=list)
    results: Sequence[Result] = ()
    has_ended: asyncio.Event = field(default_factory=asyncio.Event)


class Combiner(Generic[Call, Result]):
    """A shared request never waits, and reports no error. So each call must be safe to make again by itself."""

    def __init__(self) -> None:
        self._gathering: dict[asyncio.AbstractEventLoop, _Round[Call, Result]] = {}

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), ()

    async def share(self, call: Call, send: Callable[[list[Call]], Awaitable[Sequence[Result]]]) -> Result | None:
        """None if the caller is to make its call by itself. `send` gives the results of the first few calls."""
        loop = asyncio.get_running_loop()
        own = self._gathering.setdefault(loop, _Round())
        place = len(own.calls)
        own.calls.append(call)
        if len(own.calls) == _MOST_CALLS:
            del self._gathering[loop]
        if place:
            await own.has_ended.wait()
        else:
            try:
                await self._gather(loop, own)
                with suppress(BatchfeedError):
                    own.results = await send(own.calls) if len(own.calls) > 1 else ()
            finally:
                own.has_ended.set()
        return own.results[place] if place < len(own.results) else None

    async def _gather(self, loop: asyncio.AbstractEventLoop, own: _Round[Call, Result]) -> None:
        try:
            await asyncio.sleep(0)  # The other tasks that are ready to run add their calls.
        finally:
            if self._gathering.get(loop) is own:
                del self._gathering[loop]
