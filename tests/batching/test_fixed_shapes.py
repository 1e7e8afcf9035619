"""Buckets and `max_records`, which give a compiler few shapes."""

import asyncio

import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given, settings
from hypothesis import strategies as st

import batchfeed as bf
from batchfeed.errors import InvalidArgument, TooLarge
from tests.support.http import SAFETENSORS
from tests.support.staging import TOKENS

MODES = [
    {"batch_size": 3, "buckets": [2, 5, 9]},
    {"max_tokens": 18, "buckets": [9, 3, 6]},
    {"max_tokens": 18, "batch_size": 4, "buckets": [3, 9], "max_length": 7},
    {"batch_size": 2, "pack_to": 9, "max_records": 2},
    {"batch_size": 3, "pack_to": 9, "max_records": 7},
]


def records(lengths):
    return [[[number + 1] * length, number] for number, length in enumerate(lengths)]


def shapes_of(batch):
    return {name: value.shape for name, value in batch.items()}


async def drain(stream):
    return [batch async for batch in stream]


@settings(max_examples=120)
@given(
    lengths=st.lists(st.integers(0, 11), max_size=60),
    mode=st.sampled_from(MODES),
    world_size=st.integers(1, 3),
    window=st.integers(1, 40),
    last=st.sampled_from([None, "leave"]),
)
def test_all_ranks_of_a_step_have_one_of_the_listed_shapes_and_no_record_is_lost(
    lengths, mode, world_size, window, last
):
    async def run():
        queue = bf.RandomShuffleQueue(TOKENS, seed=1)
        await queue.enqueue_many(records(lengths))
        await queue.close()
        options = mode | {"consumer": "c", "world_size": world_size, "window": window, "last": last}
        streams = [queue.batches(rank=rank, too_long="truncate", **options) for rank in range(world_size)]
        return streams[0].shapes, await asyncio.gather(*map(drain, streams)), await queue.info()

    (shapes, ranks, info), seen, limit = asyncio.run(run()), [], mode.get("max_length", 9)
    for step in zip(*ranks, strict=True):
        assert shapes_of(step[0]) in shapes and any(batch.valid.any() for batch in step)
        for batch in step:
            assert shapes_of(batch) == shapes_of(step[0])
            assert len(batch.ids) == len(batch.lengths["tokens"]) == len(batch["label"])
            assert all(len(bounds) == mode["max_records"] + 1 for bounds in batch.cumulative_lengths.values())
            for number, row in zip(batch.ids.tolist(), batch.rows("tokens"), strict=True):
                assert row.tolist() == ([] if number < 0 else [number + 1] * min(lengths[number], limit))
            seen += batch.ids[batch.valid].tolist()
        if "buckets" in mode:
            longest = max(batch.lengths["tokens"].max() for batch in step)
            assert step[0]["tokens"].shape[1] == min(bucket for bucket in mode["buckets"] if bucket >= longest)
    assert len(set(seen)) == len(seen) == len(lengths) - info.size and (last or not info.size)
    assert info.counters.truncated == sum(lengths[number] > limit for number in seen)


@pytest.mark.parametrize(
    ("options", "least"),
    [
        ({"batch_size": 8, "pack_to": 512, "max_records": 64}, 0.97),
        ({"max_tokens": 4096, "buckets": [64, 128, 256, 512]}, 0.65),
    ],
)
async def test_fixed_shapes_cost_little_padding(options, least):
    lengths = np.random.default_rng(0).lognormal(4.3, 0.8, 3000).astype(int).clip(1, 512)
    queue = bf.FIFOQueue(TOKENS)
    await queue.enqueue_many({"tokens": [np.ones(length, np.int32) for length in lengths], "label": lengths})
    await queue.close()
    batches = await drain(queue.batches(window=1000, **options))
    assert lengths.sum() / sum(batch["tokens"].size for batch in batches) > least


@pytest.mark.parametrize(
    ("options", "tokens"),
    [
        ({"max_tokens": 8, "buckets": [4, 2]}, [(4, 2), (2, 4)]),
        ({"batch_size": 2, "pack_to": 4, "max_records": 5}, [(2, 4)]),
        ({"batch_size": 2, "pad_to": 4, "last": "pad"}, [(2, 4)]),
        ({"batch_size": 2, "pad_to": 4}, None),
        ({"batch_size": 2, "last": "pad"}, None),
        ({"batch_size": 2, "pack_to": 4}, None),
        ({"max_tokens": 8, "pad_to": 4, "last": "pad"}, None),
    ],
)
def test_shapes_are_listed_only_where_they_are_certain(options, tokens):
    shapes = bf.FIFOQueue(TOKENS).batches(**options).shapes
    assert tokens == (shapes and [each["tokens"] for each in shapes])


@pytest.mark.every_store
@pytest.mark.parametrize("transform_on", ["client", "server"])
def test_buckets_with_a_pipeline_and_a_component_that_has_its_own_length(create, transform_on):
    steps = bf.DataPreprocessing().add_samplewise_zero_center()
    queue = create([bf.input_data([None, None], data_preprocessing=steps, name="x"), bf.Component("y", "text", [-1])])
    queue.enqueue_many({"x": [[1, 3], [1, 2, 3], [1] * 5], "y": [["a"], ["b"], ["c"]]})
    queue.close()
    with queue.batches(max_tokens=8, buckets=[2, 4], pad_to={"y": 1}, transform_on=transform_on) as stream:
        assert stream.shapes == [{"x": (4, 2), "y": (4, 1)}, {"x": (2, 4), "y": (2, 1)}]
        assert next(stream)["x"].tolist() == [[-1, 0, 1, 0], [-1, 1, 0, 0]]
        with pytest.raises(TooLarge, match="record 2 has length 5 in 'x', and a batch allows 4"):
            next(stream)


def test_over_plain_http(create, http):
    queue = create(TOKENS, subscriptions=["buckets", "packed"])
    queue.enqueue_many(records([3, 1]))
    queue.close()
    http("PUT", "q/consumers/c?subscription=buckets", {"max_tokens": 8, "buckets": [2, 4], "world_size": 2})
    fetch = "q/consumers/c/fetch?generation=1&step=0&subscription="
    steps = [http("POST", f"{fetch}buckets&rank={rank}").json["steps"][0] for rank in range(2)]
    assert sorted(step["batch"]["tokens"] for step in steps) == [[[1, 1, 1, 0], [0] * 4], [[2, 0, 0, 0], [0] * 4]]
    assert http("GET", "q/status?subscription=buckets").json["this_server"]["padding_efficiency"] == 4 / 16
    assert safetensors.numpy.load(http("POST", fetch + "buckets", Accept=SAFETENSORS).body)["tokens"].shape == (2, 4)
    http("PUT", "q/consumers/c?subscription=packed", {"batch_size": 1, "pack_to": 5, "max_records": 3})
    [step] = http("POST", fetch + "packed").json["steps"]
    assert (step["batch"], step["ids"]) == ({"tokens": [[1, 1, 1, 2, 0]], "label": [0, 1, 0]}, [0, 1, -1])
    assert step["cumulative_lengths"] == {"tokens": [0, 3, 4, 4]}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"buckets": []}, "buckets"),
        ({"buckets": [0]}, "buckets"),
        ({"buckets": [4], "last": "partial"}, "fixed number of rows"),
        ({"buckets": [4], "pack_to": 4}, "nor with buckets"),
        ({"buckets": [4], "pad_to": 4}, "no pad_to"),
        ({"buckets": [4], "layout": "ragged"}, "does not apply"),
        ({"buckets": [4, 6], "pad_to_multiple_of": 4}, "not a multiple"),
        ({"buckets": [4, 16], "max_tokens": 8}, "below the length of one padded row"),
        ({"max_records": 4}, "needs pack_to"),
        ({"max_records": 1, "pack_to": 4}, "at least batch_size"),
    ],
)
def test_options_that_make_no_sense_are_refused(options, message):
    with pytest.raises(InvalidArgument, match=message):
        bf.FIFOQueue(TOKENS).batches(2, **options)
