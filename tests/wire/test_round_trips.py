"""Any records of any components come back as they were, through every layout and wire form."""

from typing import get_args

import numpy as np
import orjson
import safetensors as official
from hypothesis import given, settings
from hypothesis import strategies as st

import batchfeed as bf
from batchfeed.batching.batch_format import Recipe
from batchfeed.batching.collate import finish
from batchfeed.errors import InvalidArgument
from batchfeed.records.convert import from_any
from batchfeed.schema.batch import BatchSpec
from batchfeed.schema.component import Form
from batchfeed.schema.dtypes import DType
from batchfeed.stores.slab import Slab
from batchfeed.wire import binary_batches, binary_records, json, safetensors


@st.composite
def columns(draw):
    shape = draw(st.lists(st.sampled_from([-1, 1, 3]), max_size=3))
    form = Form(bf.Component("a/b.c", draw(st.sampled_from(get_args(DType))), shape))
    arrays = []
    for _ in range(draw(st.integers(0, 4))):
        own = [draw(st.integers(0, 3)) if size == -1 else size for size in shape]
        count = int(np.prod(own))
        if form.is_string:
            strings = st.text(max_size=3) if form.dtype_name == "text" else st.binary(max_size=3)
            flat = np.array(draw(st.lists(strings, min_size=count, max_size=count)), object)
        else:
            nbytes = count * form.dtype.itemsize
            flat = np.frombuffer(draw(st.binary(min_size=nbytes, max_size=nbytes)), np.uint8)
            flat = flat > 127 if form.dtype == bool else flat.view(form.dtype)
        arrays.append(flat.reshape(own))
    return form, arrays


def stored(form, arrays):
    slab = Slab([form])
    return slab.get(slab.put(from_any([form], {form.name: arrays}), np.arange(len(arrays))))


def file_of(pieces):
    data = b"".join(pieces)
    official.deserialize(data)
    return np.frombuffer(data, np.uint8)


def exact(arrays):
    return [(a.dtype, a.shape, a.tolist() if a.dtype == object else a.tobytes()) for a in arrays]


def rows_of(records):
    form = records.columns[0].form
    records.ids = np.arange(len(records))
    return finish(records, Recipe(BatchSpec(batch_size=9, layout="ragged"), [form])).rows("a/b.c")


@settings(max_examples=400)
@given(columns(), st.sampled_from(["padded", "ragged", "sparse"]))
def test_safetensors(column, layout):
    form, arrays = column
    raw = file_of(safetensors.write(binary_records.to_tensors(stored(form, arrays))))
    batch = finish(
        binary_records.from_tensors([form], safetensors.read(raw)[0]),
        Recipe(BatchSpec(batch_size=9, layout=layout), [form]),
    )
    file = file_of(binary_batches.write_batch(batch))
    assert exact(binary_batches.read_batch(Recipe(BatchSpec(layout=layout), [form]), file).rows(form.name)) == exact(
        arrays
    )
    if isinstance(sparse := batch[form.name], bf.SparseTensor):
        padded = finish(stored(form, arrays), Recipe(BatchSpec(batch_size=9), [form]))[form.name]
        assert list(padded.shape) == sparse.dense_shape.tolist()
        assert exact([padded[tuple(sparse.indices.T)]]) == exact([sparse.values])
    else:  # An answer can be enqueued again as it is.
        assert exact(rows_of(binary_records.from_tensors([form], safetensors.read(file)[0]))) == exact(arrays)


@settings(max_examples=200)
@given(columns())
def test_json(column):
    form, arrays = column

    def spelled(records):
        records.ids = np.arange(len(records))
        return json.batch_document(finish(records, Recipe(BatchSpec(batch_size=9, layout="ragged"), [form])))["batch"][
            form.name
        ]

    values = spelled(stored(form, arrays))
    back = json.read_records([form], orjson.dumps({"records": [[value] for value in values]}))
    assert spelled(back) == values
    for before, after in zip(arrays, rows_of(back), strict=True):
        # Every NaN is spelled alike, so only the bits of the other values can come back.
        numbers = np.ones(before.size, bool) if form.is_string else before.ravel() == before.ravel()
        assert exact([before.ravel()[numbers]]) == exact([after.ravel()[numbers]])


@settings(max_examples=600)
@given(columns(), st.data())
def test_a_damaged_file_is_refused_or_is_other_valid_records(column, data):
    form, arrays = column
    file = bytearray(b"".join(safetensors.write(binary_records.to_tensors(stored(form, arrays)))))
    for _ in range(data.draw(st.integers(1, 2))):
        file[data.draw(st.integers(0, len(file) - 1))] = data.draw(st.sampled_from(b"\x00\x01\x7f\xff0129-[]"))
    try:
        records = binary_records.from_tensors([form], safetensors.read(np.frombuffer(file, np.uint8))[0])
    except InvalidArgument:
        return
    assert sum(row.size for row in rows_of(records)) == records.columns[0].element_total
