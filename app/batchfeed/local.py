"""Queues in this process, with no server: `AsyncQueue` over an in-process engine."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NoReturn

from batchfeed.client.context import Cleanups, QueueContext
from batchfeed.client.queues import AsyncQueue
from batchfeed.client.retry import Retries
from batchfeed.client.runtime import Tasks, run_blocking
from batchfeed.engine.registry import Service
from batchfeed.errors import InvalidArgument
from batchfeed.protocol import AUTOMATIC_PREFIX, fresh_id
from batchfeed.schema.base import check_container, check_name
from batchfeed.schema.component import Component
from batchfeed.schema.queue import DEFAULT_FIT_RECORDS, QueueSpec
from batchfeed.schema.rollouts import Pacing
from batchfeed.storage.memory import MemoryStorage

_shared = Service(MemoryStorage())
_cleanups = Cleanups()


class _LocalQueue(AsyncQueue):
    _kind: ClassVar[str]

    def __init__(
        self,
        component_types: Sequence[Any] | None = None,
        shapes: Sequence[Sequence[int | None] | None] | None = None,
        *,
        names: Sequence[str] | None = None,
        capacity: int | None = -1,
        min_after_dequeue: int | None = None,
        shuffle_records: int | None = None,
        seed: int = 0,
        seed2: int = 0,
        max_bytes: int | None = None,
        producers: int | None = None,
        subscriptions: Sequence[str] | None = None,
        keep: bool = False,
        pacing: Pacing | Mapping[str, Any] | None = None,
        fit_records: int = DEFAULT_FIT_RECORDS,
        features: Mapping[str, Any] | None = None,
        sequence_features: Mapping[str, Any] | None = None,
        container: str | None = None,
        shared_name: str | None = None,
        name: str | None = None,
    ) -> None:
        """`component_types` holds dtypes, or `Component`s in place of dtypes, shapes and names.

        Queues with the same `container` and `shared_name` are one queue. Without a `shared_name` a queue is private,
        and `name` labels it. Use a queue from one event loop at a time.
        """
        if isinstance(component_types, int | str):
            raise InvalidArgument("the first argument is a list of dtypes, such as ['int32']; capacity is a keyword")
        described = isinstance(component_types, Sequence) and any(isinstance(c, Component) for c in component_types)
        spec = QueueSpec.parse(
            {"kind": self._kind, "components" if described else "component_types": component_types}
            | {"shapes": shapes, "names": names, "capacity": capacity, "min_after_dequeue": min_after_dequeue}
            | {"seed": seed, "seed2": seed2, "max_bytes": max_bytes, "producers": producers}
            | {"subscriptions": subscriptions, "keep": keep, "shuffle_records": shuffle_records, "pacing": pacing}
            | {"fit_records": fit_records, "features": features, "sequence_features": sequence_features}
        )
        service = _shared if shared_name else Service(MemoryStorage())
        container = check_container(container)
        name = check_name(shared_name) if shared_name else str(name or fresh_id(AUTOMATIC_PREFIX))
        backend = run_blocking(service.create_queue(container, name, spec))
        super().__init__(QueueContext(backend, Tasks(), Retries(Tasks(), 0), _cleanups))

    def __reduce__(self) -> NoReturn:
        raise TypeError("an in-process queue cannot be pickled; to share one between processes, use a server")


class FIFOQueue(_LocalQueue):
    """First in, first out."""

    _kind = "fifo"


class PaddingFIFOQueue(_LocalQueue):
    """The same as `FIFOQueue`, since every kind pads."""

    _kind = "padding_fifo"


class RandomShuffleQueue(_LocalQueue):
    """Random order. With TensorFlow's raw `seed` and `seed2`, it is TensorFlow's order."""

    _kind = "random_shuffle"


class PriorityQueue(_LocalQueue):
    """Smallest priority first. An int64 `priority` is put before the dtypes; `Component`s must start with one."""

    _kind = "priority"


async def delete_local_container(container: str) -> None:
    """Drop every shared in-process queue of a container."""
    await _shared.delete_container(check_container(container))
