"""Shared queues that turn variable-length records into shuffled, padded batches.

The names in `__all__` and the modules `batchfeed.errors` and `batchfeed.torch` are public.
Everything else is private.
"""

import threading  # noqa: F401 - Only if it is imported before the exit can a writer tell that the exit has begun.
from importlib import import_module
from typing import TYPE_CHECKING, Any

from batchfeed import errors

if TYPE_CHECKING:
    from batchfeed.client.clients import AsyncClient, Client
    from batchfeed.client.consuming.streams import AsyncBatchStream, BatchStream
    from batchfeed.client.producing.writers import AsyncWriter, Writer
    from batchfeed.client.queues import AsyncQueue, Queue
    from batchfeed.client.readers import AsyncReader, Reader
    from batchfeed.client.sources import AsyncSource, Source
    from batchfeed.formats.examples.parsing import (
        parse_example,
        parse_sequence_example,
        parse_single_example,
        parse_single_sequence_example,
    )
    from batchfeed.formats.examples.writing import make_example, make_sequence_example
    from batchfeed.formats.tfrecord.files import TFRecordWriter, read_tfrecords
    from batchfeed.local import FIFOQueue, PaddingFIFOQueue, PriorityQueue, RandomShuffleQueue, delete_local_container
    from batchfeed.local_readers import (
        FixedLengthRecordReader,
        IdentityReader,
        TextLineReader,
        TFRecordReader,
        WholeFileReader,
    )
    from batchfeed.records.batch import Batch, Record, SparseTensor
    from batchfeed.schema.component import Component
    from batchfeed.schema.feature import DecodeImage, DecodeRaw, FixedLenFeature, FixedLenSequenceFeature, VarLenFeature
    from batchfeed.schema.queue import QueueSpec
    from batchfeed.schema.reader import ReaderInfo
    from batchfeed.schema.source import SourceInfo
    from batchfeed.schema.status import QueueInfo
    from batchfeed.transforms.builders import (
        DataAugmentation,
        DataPreprocessing,
        ImageAugmentation,
        ImagePreprocessing,
        SequenceAugmentation,
        SequencePreprocessing,
    )
    from batchfeed.transforms.inputs import Inputs, input_data

__all__ = [
    "AsyncBatchStream",
    "AsyncClient",
    "AsyncQueue",
    "AsyncReader",
    "AsyncSource",
    "AsyncWriter",
    "Batch",
    "BatchStream",
    "Client",
    "Component",
    "DataAugmentation",
    "DataPreprocessing",
    "DecodeImage",
    "DecodeRaw",
    "FIFOQueue",
    "FixedLenFeature",
    "FixedLenSequenceFeature",
    "FixedLengthRecordReader",
    "IdentityReader",
    "ImageAugmentation",
    "ImagePreprocessing",
    "Inputs",
    "PaddingFIFOQueue",
    "PriorityQueue",
    "Queue",
    "QueueInfo",
    "QueueSpec",
    "RandomShuffleQueue",
    "Reader",
    "ReaderInfo",
    "Record",
    "SequenceAugmentation",
    "SequencePreprocessing",
    "Source",
    "SourceInfo",
    "SparseTensor",
    "TFRecordReader",
    "TFRecordWriter",
    "TextLineReader",
    "VarLenFeature",
    "WholeFileReader",
    "Writer",
    "delete_local_container",
    "errors",
    "input_data",
    "make_example",
    "make_sequence_example",
    "parse_example",
    "parse_sequence_example",
    "parse_single_example",
    "parse_single_sequence_example",
    "read_tfrecords",
]

# A module is imported only when one of its names is first used, which keeps `import batchfeed` quick.
_EXPORTS = {
    "client.clients": ["AsyncClient", "Client"],
    "client.consuming.streams": ["AsyncBatchStream", "BatchStream"],
    "client.producing.writers": ["AsyncWriter", "Writer"],
    "client.queues": ["AsyncQueue", "Queue"],
    "client.readers": ["AsyncReader", "Reader"],
    "client.sources": ["AsyncSource", "Source"],
    "formats.examples.parsing": [
        "parse_example",
        "parse_sequence_example",
        "parse_single_example",
        "parse_single_sequence_example",
    ],
    "formats.examples.writing": ["make_example", "make_sequence_example"],
    "formats.tfrecord.files": ["TFRecordWriter", "read_tfrecords"],
    "local": ["FIFOQueue", "PaddingFIFOQueue", "PriorityQueue", "RandomShuffleQueue", "delete_local_container"],
    "local_readers": [
        "FixedLengthRecordReader",
        "IdentityReader",
        "TextLineReader",
        "TFRecordReader",
        "WholeFileReader",
    ],
    "records.batch": ["Batch", "Record", "SparseTensor"],
    "schema.component": ["Component"],
    "schema.feature": ["DecodeImage", "DecodeRaw", "FixedLenFeature", "FixedLenSequenceFeature", "VarLenFeature"],
    "schema.queue": ["QueueSpec"],
    "schema.reader": ["ReaderInfo"],
    "schema.source": ["SourceInfo"],
    "schema.status": ["QueueInfo"],
    "transforms.builders": [
        "DataAugmentation",
        "DataPreprocessing",
        "ImageAugmentation",
        "ImagePreprocessing",
        "SequenceAugmentation",
        "SequencePreprocessing",
    ],
    "transforms.inputs": ["Inputs", "input_data"],
}
_MODULES = {name: module for module, names in _EXPORTS.items() for name in names}


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return import_module("importlib.metadata").version("batchfeed")
    if name not in _MODULES:
        raise AttributeError(f"module 'batchfeed' has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(f"batchfeed.{_MODULES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return list(__all__)
