"""Parsed tensors as the recordings spell them, which is also a form that compares exactly."""

import base64

from batchfeed.records.batch import SparseTensor
from batchfeed.schema.dtypes import json_value


def spelled(tensor):
    def flat(array):
        values = array.ravel().tolist()
        return [base64.b64encode(v).decode() if isinstance(v, bytes) else json_value(v) for v in values]

    if isinstance(tensor, SparseTensor):
        indices, values, dense_shape = tensor
        return {"indices": indices.tolist(), "values": flat(values), "dense_shape": dense_shape.tolist()}
    return {"shape": list(tensor.shape), "values": flat(tensor)}


def describe(groups, spell=spelled):
    return {group: {name: spell(t) for name, t in tensors.items()} for group, tensors in groups.items() if tensors}
