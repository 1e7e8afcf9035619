"""Fitted statistics as safetensors, with a tensor `COMPONENT:NAME` for each. They are stored in this form too."""

from batchfeed.errors import InvalidArgument
from batchfeed.records.rows import Bytes
from batchfeed.schema.base import brief
from batchfeed.transforms.run import Statistics
from batchfeed.transforms.statistics import Fitted
from batchfeed.wire import safetensors

_VERSION = "1"


def write(statistics: Statistics) -> list[memoryview]:
    tensors = {f"{component}:{name}": value for component, own in statistics.items() for name, value in own.items()}
    return safetensors.write(tensors, {"version": _VERSION})


def read(file: Bytes) -> Fitted:
    tensors, metadata = safetensors.read(file)
    if (version := metadata.get("version", _VERSION)) != _VERSION:
        raise InvalidArgument(f"these statistics are of version {brief(version)}, which needs a newer batchfeed")
    statistics: Fitted = {}
    for key, value in tensors.items():
        component, _, name = key.partition(":")
        statistics.setdefault(component, {})[name] = value
    return statistics
