"""Collated batches and single records as safetensors."""

from collections.abc import Mapping

import numpy as np
import orjson

from batchfeed.batching.batch_format import BatchFormat
from batchfeed.records.batch import Batch, Packing, Record, SparseTensor
from batchfeed.records.records import string_array
from batchfeed.records.rows import Bytes, Rows, detached
from batchfeed.schema.component import Components, ResolvedComponent
from batchfeed.schema.dtypes import Array
from batchfeed.wire import safetensors
from batchfeed.wire.binary_records import IDS, LENGTHS, SIZES

SKIPPED = ":skipped"
INDICES = ":indices"
DENSE_SHAPE = ":dense_shape"


def write_batch(batch: Batch) -> list[memoryview]:
    tensors: dict[str, Array] = {IDS: batch.ids}
    for name, value in batch.items():
        if isinstance(value, SparseTensor):
            tensors[name + INDICES], value, tensors[name + DENSE_SHAPE] = value
        tensors |= _tensors_of(name, value)
    tensors |= {name + LENGTHS: lengths for name, lengths in batch.lengths.items()}
    for field in Packing._fields:
        tensors |= {f"{name}:{field}": array for name, array in getattr(batch, field).items()}
    if len(batch.skipped):
        tensors[SKIPPED] = batch.skipped
    metadata = {"layout": batch.layout} | ({} if batch.step is None else {"step": str(batch.step)})
    if batch.update is not None:
        tensors |= {":groups": batch.groups, ":versions": batch.versions}
        fields = "update", "ends_update", "update_lengths", "keys"
        metadata |= {field: orjson.dumps(getattr(batch, field)).decode() for field in fields}
    return safetensors.write(tensors, metadata | _epoch_metadata(batch))


def read_batch(batch_format: BatchFormat, file: Bytes) -> Batch:
    """Read the answer to a plain dequeue or a peek."""
    components, (tensors, metadata) = batch_format.components, safetensors.read(file)
    arrays: dict[str, Array | SparseTensor] = {}
    for name, component in components.items():
        values = arrays[name] = _array_of(component, tensors)
        if name + INDICES in tensors:
            arrays[name] = SparseTensor(tensors[name + INDICES], values, tensors[name + DENSE_SHAPE])
    lengths = {name: tensors[name + LENGTHS].copy() for name in components if components[name].variable_axes}
    skipped = tensors.get(SKIPPED, tensors[IDS][:0]).copy()
    ids, layout, epoch = tensors[IDS].copy(), batch_format.spec.layout, int(metadata.get("epoch", 0))
    return Batch(components, arrays, lengths, ids, layout, None, skipped, {}, batch_format.padded_left, epoch)


def write_record(record: Record) -> list[memoryview]:
    tensors: dict[str, Array] = {IDS: np.array([record.id], np.int64)}
    for name, value in record.items():
        tensors |= _tensors_of(name, value)
    return safetensors.write(tensors, _epoch_metadata(record))


def read_record(components: Components, file: Bytes) -> Record:
    tensors, metadata = safetensors.read(file)
    arrays = {component.name: _array_of(component, tensors) for component in components}
    return Record(arrays, int(tensors[IDS][0]), int(metadata.get("epoch", 0)))


def _epoch_metadata(answer: Batch | Record) -> dict[str, str]:
    return {"epoch": str(answer.epoch)} if answer.epoch else {}


def _tensors_of(name: str, array: Array) -> dict[str, Array]:
    if array.dtype != object:
        return {name: array}
    strings = Rows.of([item.encode() if isinstance(item, str) else item for item in array.ravel()])
    return {name: strings.packed(), name + SIZES: strings.sizes.reshape(array.shape)}


def _array_of(component: ResolvedComponent, tensors: Mapping[str, Array]) -> Array:
    if not component.is_string:
        return detached(tensors[component.name])
    sizes = tensors[component.name + SIZES]
    return string_array(component, sizes.ravel(), tensors[component.name]).reshape(sizes.shape)
