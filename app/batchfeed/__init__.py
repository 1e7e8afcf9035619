"""Shared queues that turn variable-length records into shuffled, padded batches.

The names in `__all__` and the modules `batchfeed.errors` and `batchfeed.torch` are public.
Everything else is private.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from batchfeed import errors

if TYPE_CHECKING:
    from batchfeed.client.clients import AsyncClient, Client
    from batchfeed.client.queues import AsyncQueue, Queue
    from batchfeed.client.streams import AsyncBatchStream, BatchStream
    from batchfeed.client.writers import AsyncWriter, Writer
    from batchfeed.local import FIFOQueue, PaddingFIFOQueue, PriorityQueue, RandomShuffleQueue, delete_local_container
    from batchfeed.records.batch import Batch, Record, SparseTensor
    from batchfeed.schema.component import Component
    from batchfeed.schema.queue import QueueSpec
    from batchfeed.schema.status import QueueInfo

__all__ = [
    "AsyncBatchStream",
    "AsyncClient",
    "AsyncQueue",
    "AsyncWriter",
    "Batch",
    "BatchStream",
    "Client",
    "Component",
    "FIFOQueue",
    "PaddingFIFOQueue",
    "PriorityQueue",
    "Queue",
    "QueueInfo",
    "QueueSpec",
    "RandomShuffleQueue",
    "Record",
    "SparseTensor",
    "Writer",
    "delete_local_container",
    "errors",
]

# Searched in this order, lightest first, so that a name loads little more than it needs.
_MODULES = (
    "schema.component", "schema.queue", "schema.status", "records.batch",
    "client.queues", "client.clients", "local",
)  # fmt: skip


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return import_module("importlib.metadata").version("batchfeed")
    if name in __all__:
        for module in _MODULES:
            if value := getattr(import_module(f"batchfeed.{module}"), name, None):
                globals()[name] = value
                return value
    raise AttributeError(f"module 'batchfeed' has no attribute {name!r}")


def __dir__() -> list[str]:
    return list(__all__)
