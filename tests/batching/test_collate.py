import numpy as np
import pytest

import batchfeed as bf
from batchfeed.batching.batch_format import BatchFormat
from batchfeed.batching.collate import batches_of, collate
from batchfeed.batching.too_long import apply_limits
from batchfeed.errors import InvalidArgument, TooLarge
from batchfeed.records.convert import from_any
from batchfeed.schema.batch import ConsumerSpec
from batchfeed.schema.component import ResolvedComponent
from batchfeed.wire import json
from tests.support.staging import TOKENS


async def test_the_three_layouts(make):
    queue = await make([bf.Component("v", "int32", [-1, 2], pad_value=-1), bf.Component("s", "text", [-1], "<pad>")])
    await queue.enqueue_many([[[[1, 2], [3, 4]], ["a"]], [[], []], [[[5, 6]], ["b", ""]]])
    padded, ragged, sparse = [await queue.peek(layout=layout) for layout in ("padded", "ragged", "sparse")]
    assert padded["v"].tolist() == [[[1, 2], [3, 4]], [[-1, -1], [-1, -1]], [[5, 6], [-1, -1]]]
    assert padded["s"].tolist() == [["a", "<pad>"], ["<pad>", "<pad>"], ["b", ""]]
    assert padded.lengths["v"].tolist() == [2, 0, 1]
    assert padded.mask("s").tolist() == [[True, False], [False, False], [True, True]]
    assert ragged["v"].tolist() == [1, 2, 3, 4, 5, 6]
    assert [part.tolist() for part in sparse["s"]] == [[[0, 0], [2, 0], [2, 1]], ["a", "b", ""], [3, 2]]
    assert repr(padded) == "Batch({'v': int32[3, 2, 2], 's': text[3, 2]}, layout='padded', step=None)"


async def test_several_variable_axes(make):
    queue = await make([bf.Component("v", "uint8", [-1, 1, -1])])
    await queue.enqueue_many({"v": [np.ones((1, 1, 2), np.uint8), np.ones((2, 1, 1), np.uint8)]})
    batch = await queue.dequeue_many(2)
    assert batch.lengths["v"].tolist() == [[1, 2], [2, 1]]
    assert batch.mask("v").tolist() == (batch["v"][:, :, 0] == 1).tolist() == [[[1, 1], [0, 0]], [[1, 0], [1, 0]]]


async def test_high_ranks_are_padded(make):
    queue = await make([bf.Component("v", "int8", [-1] * 7)])
    await queue.enqueue_many({"v": [np.ones([1] * 7, np.int8), np.ones([2] * 7, np.int8)]})
    assert (await queue.dequeue_many(2))["v"].reshape(2, -1).sum(axis=1).tolist() == [1, 128]


async def test_negative_zero_is_a_pad_value_of_its_own(make):
    queue = await make([bf.Component("v", "float32", [-1], -0.0)])
    await queue.enqueue_many({"v": [[], [1]]})
    assert np.signbit((await queue.dequeue_many(2))["v"][0, 0])


async def test_a_batch_belongs_to_the_caller(make):
    queue = await make(TOKENS)
    await queue.enqueue_many({"tokens": np.ones((2, 99_999), np.int32), "label": [1, 1]})
    stream = queue.batches(2)
    for batch in (await queue.peek(), await anext(stream)):
        for array in (*batch.values(), batch.ids, batch.lengths["tokens"]):
            array[...] = 0
        assert batch["label"].base is None or batch["label"].base.nbytes == 16
    await stream.close()
    batch = await queue.dequeue_many(2)
    assert (batch["tokens"].all(), batch["label"].tolist(), batch.ids.tolist()) == (True, [1, 1], [0, 1])


async def test_a_batch_that_would_be_mostly_padding_stays_in_the_queue(make):
    queue = await make([bf.Component("v", "float32", [-1, -1])])
    await queue.enqueue_many({"v": [np.ones((100_000, 1)), np.ones((1, 100_000)), np.ones((1, 1))]})
    with pytest.raises(TooLarge, match=r"records \[0, 1\] would be padded to \[2, 100000, 100000\]"):
        await queue.dequeue_many(2)
    assert (await queue.peek(layout="ragged")).ids.tolist() == [0, 1, 2]
    async with queue.batches(2) as stream:
        await queue.close()
        with pytest.raises(TooLarge) as refusal:
            await anext(stream)
        assert str(refusal.value) == (
            "the batch of records [0, 1] would be padded to [2, 100000, 100000] in 'v' and take 80000000048 bytes; "
            "the records have 800000 bytes, and a batch that is made in this process may add at most 2 GiB to that; "
            "ask for fewer records, or shorter ones"
        )
        assert (await anext(stream)).ids.tolist() == [2]


async def test_undeclared_shapes_can_be_peeked_but_not_batched(make):
    queue = await make([bf.Component("v", "text", None)])
    await queue.enqueue_many({"v": ["a", [["b", "c"]]]})
    assert [row.tolist() for row in (await queue.peek()).rows("v")] == ["a", [["b", "c"]]]
    with pytest.raises(InvalidArgument, match="no declared shape"):
        await anext(queue.batches(1))
    assert [(await queue.dequeue())["v"].shape for _ in range(2)] == [(), (1, 2)]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"layout": "sparse"},
        {"layout": "ragged"},
        {"pad_side": "left", "pad_to_multiple_of": 4},
        {"max_length": 3, "too_long": "truncate"},
        {"last": "pad"},
        {"pack_to": 40},
    ],
)
def test_a_batch_cut_from_a_run_is_the_batch_of_its_records_alone(options):
    components = [*map(ResolvedComponent, TOKENS), ResolvedComponent(bf.Component("name", "text"))]
    records = from_any(components, [[[1 + number] * (number * 5 % 7), number, "é" * number] for number in range(11)])
    records.ids, batch_format = np.arange(11), BatchFormat(ConsumerSpec(batch_size=4, **options), components)
    batches = batches_of(apply_limits(records, batch_format)[0], batch_format, [4, 3, 0, 1, 3], [9] * 5, [0] * 5)
    for cut, (start, stop) in zip(batches, [(0, 4), (4, 7), (7, 7), (7, 8), (8, 11)], strict=True):
        alone = collate(records.slice(start, stop), batch_format, 9)
        assert json.batch_document(cut) == json.batch_document(alone)
