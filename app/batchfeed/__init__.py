"""Shared queues that turn variable-length records into shuffled, padded batches.

The names in `__all__` and the modules `batchfeed.errors` and `batchfeed.torch` are public.
Everything else is private.
"""

import threading  # noqa: F401 - Only if it is imported before the exit can a writer tell that the exit has begun.
from importlib import import_module
from typing import TYPE_CHECKING, Any

from batchfeed import errors as errors

if TYPE_CHECKING:  # Type checkers take `name as name` to be public.
    from batchfeed.client.clients import AsyncClient as AsyncClient
    from batchfeed.client.clients import Client as Client
    from batchfeed.client.consuming.streams import AsyncBatchStream as AsyncBatchStream
    from batchfeed.client.consuming.streams import BatchStream as BatchStream
    from batchfeed.client.mixes import AsyncMix as AsyncMix
    from batchfeed.client.mixes import Mix as Mix
    from batchfeed.client.producing.tickets import AsyncTicket as AsyncTicket
    from batchfeed.client.producing.tickets import Ticket as Ticket
    from batchfeed.client.producing.writers import AsyncWriter as AsyncWriter
    from batchfeed.client.producing.writers import Writer as Writer
    from batchfeed.client.queues import AsyncQueue as AsyncQueue
    from batchfeed.client.queues import Queue as Queue
    from batchfeed.client.readers import AsyncReader as AsyncReader
    from batchfeed.client.readers import Reader as Reader
    from batchfeed.client.sources import AsyncSource as AsyncSource
    from batchfeed.client.sources import Source as Source
    from batchfeed.client.subscriptions import AsyncSubscription as AsyncSubscription
    from batchfeed.client.subscriptions import Subscription as Subscription
    from batchfeed.formats.examples.parsing import parse_example as parse_example
    from batchfeed.formats.examples.parsing import parse_sequence_example as parse_sequence_example
    from batchfeed.formats.examples.parsing import parse_single_example as parse_single_example
    from batchfeed.formats.examples.parsing import parse_single_sequence_example as parse_single_sequence_example
    from batchfeed.formats.examples.writing import make_example as make_example
    from batchfeed.formats.examples.writing import make_sequence_example as make_sequence_example
    from batchfeed.formats.tfrecord.files import TFRecordWriter as TFRecordWriter
    from batchfeed.formats.tfrecord.files import read_tfrecords as read_tfrecords
    from batchfeed.local import FIFOQueue as FIFOQueue
    from batchfeed.local import PaddingFIFOQueue as PaddingFIFOQueue
    from batchfeed.local import PriorityQueue as PriorityQueue
    from batchfeed.local import RandomShuffleQueue as RandomShuffleQueue
    from batchfeed.local import delete_local_container as delete_local_container
    from batchfeed.local_readers import FixedLengthRecordReader as FixedLengthRecordReader
    from batchfeed.local_readers import IdentityReader as IdentityReader
    from batchfeed.local_readers import TextLineReader as TextLineReader
    from batchfeed.local_readers import TFRecordReader as TFRecordReader
    from batchfeed.local_readers import WholeFileReader as WholeFileReader
    from batchfeed.records.batch import Batch as Batch
    from batchfeed.records.batch import Record as Record
    from batchfeed.records.batch import SparseTensor as SparseTensor
    from batchfeed.schema.component import Component as Component
    from batchfeed.schema.feature import DecodeImage as DecodeImage
    from batchfeed.schema.feature import DecodeRaw as DecodeRaw
    from batchfeed.schema.feature import FixedLenFeature as FixedLenFeature
    from batchfeed.schema.feature import FixedLenSequenceFeature as FixedLenSequenceFeature
    from batchfeed.schema.feature import VarLenFeature as VarLenFeature
    from batchfeed.schema.mix import MixInfo as MixInfo
    from batchfeed.schema.queue import QueueSpec as QueueSpec
    from batchfeed.schema.reader import ReaderInfo as ReaderInfo
    from batchfeed.schema.rollouts import Pacing as Pacing
    from batchfeed.schema.rollouts import TicketInfo as TicketInfo
    from batchfeed.schema.source import SourceInfo as SourceInfo
    from batchfeed.schema.status import QueueInfo as QueueInfo
    from batchfeed.transforms.builders import DataAugmentation as DataAugmentation
    from batchfeed.transforms.builders import DataPreprocessing as DataPreprocessing
    from batchfeed.transforms.builders import ImageAugmentation as ImageAugmentation
    from batchfeed.transforms.builders import ImagePreprocessing as ImagePreprocessing
    from batchfeed.transforms.builders import SequenceAugmentation as SequenceAugmentation
    from batchfeed.transforms.builders import SequencePreprocessing as SequencePreprocessing
    from batchfeed.transforms.inputs import Inputs as Inputs
    from batchfeed.transforms.inputs import input_data as input_data

# A module is imported only when one of its names is first used, which keeps `import batchfeed` quick.
_EXPORTS = {
    "client.clients": ["AsyncClient", "Client"],
    "client.consuming.streams": ["AsyncBatchStream", "BatchStream"],
    "client.mixes": ["AsyncMix", "Mix"],
    "client.producing.tickets": ["AsyncTicket", "Ticket"],
    "client.producing.writers": ["AsyncWriter", "Writer"],
    "client.queues": ["AsyncQueue", "Queue"],
    "client.readers": ["AsyncReader", "Reader"],
    "client.sources": ["AsyncSource", "Source"],
    "client.subscriptions": ["AsyncSubscription", "Subscription"],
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
    "schema.mix": ["MixInfo"],
    "schema.queue": ["QueueSpec"],
    "schema.reader": ["ReaderInfo"],
    "schema.rollouts": ["Pacing", "TicketInfo"],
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
if not TYPE_CHECKING:  # Type checkers cannot work out this list, and would take it to be empty.
    __all__ = sorted(["errors", *_MODULES])


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return import_module("importlib.metadata").version("batchfeed")
    if name not in _MODULES:
        raise AttributeError(f"module 'batchfeed' has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(f"batchfeed.{_MODULES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return ["errors", *_MODULES]
