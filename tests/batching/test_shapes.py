import numpy as np
import pytest
import safetensors.numpy

import batchfeed as bf
from batchfeed.errors import InvalidArgument, TooLarge
from tests.support.http import SAFETENSORS
from tests.support.staging import TOKENS

SPEECH = [
    bf.Component("audio & co", "float32", [2, -1]),
    bf.Component("words", "text", [-1], "_"),
    bf.Component("n", "int8"),
]
CLIPS = [[[[1, 2, 3], [4, 5, 6]], ["a"], 0], [[[7], [8]], ["b", "c", "d"], 1]]


async def test_each_component_has_its_own_options(make):
    queue = await make(SPEECH)
    await queue.enqueue_many(CLIPS)
    batch = await queue.dequeue_many(
        2,
        pad_to_multiple_of={"audio & co": 4},
        pad_side={"audio & co": "left"},
        pad_to={"words": 2},
        too_long="truncate",
        truncate_side="left",
    )
    assert batch["audio & co"].tolist() == [[[0, 1, 2, 3], [0, 4, 5, 6]], [[0, 0, 0, 7], [0, 0, 0, 8]]]
    assert batch.mask("audio & co").tolist() == [[0, 1, 1, 1], [0, 0, 0, 1]]
    assert [row.tolist() for row in batch.rows("audio & co")] == [CLIPS[0][0], CLIPS[1][0]]
    assert (batch["words"].tolist(), batch.lengths["words"].tolist()) == ([["a", "_"], ["c", "d"]], [1, 2])


async def test_truncation_along_an_inner_axis_and_without_padding(make):
    queue = await make(SPEECH)
    await queue.enqueue_many(CLIPS)
    batch = await queue.dequeue_many(2, layout="ragged", max_length={"audio & co": 2}, too_long="truncate")
    assert batch["audio & co"].tolist() == [1, 2, 4, 5, 7, 8]


async def test_a_plain_dequeue_leaves_a_record_that_is_too_long_or_says_that_it_skipped_it(make):
    queue = await make(TOKENS)
    await queue.enqueue_many([[[1], 0], [[1, 2, 3], 1]])
    with pytest.raises(TooLarge, match="record 1 has length 3 in 'tokens', and a batch allows 2"):
        await queue.dequeue_many(2, pad_to=2)
    batch = await queue.dequeue_many(2, pad_to=2, too_long="skip")
    assert (batch["tokens"].tolist(), batch.ids.tolist(), batch.skipped.tolist()) == ([[1, 0]], [0], [1])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"pack_to": 4}, "'audio & co' must vary in its first axis alone"),
        ({"pad_to": {"n": 4}}, "not one of the variable components"),
        ({"group_by": "nope"}, "not one of the variable components"),
        ({"pad_to": {"words": -1}}, "pad_to"),
        ({"pad_too": 4}, "pad_too: is not a known field"),
        ({"pad_to": {"words": 6}, "pad_to_multiple_of": {"words": 4}}, "not a multiple"),
        ({"pad_to": {"words": 6}, "max_tokens": {"words": 4}}, "below the length of one padded row"),
        ({"pad_side": "left", "layout": "sparse"}, "does not apply"),
        ({"truncate_side": "left"}, "too_long='truncate'"),
        ({"pack_to": {"audio & co": 8}}, "first axis alone"),
        ({"pack_to": {"words": 8}, "group_by": "words"}, "cannot go with"),
        ({"pack_to": {"words": 2**30}}, "would take over"),
        ({"batch_size": None}, "or max_tokens"),
    ],
)
def test_options_that_make_no_sense_are_refused_by_client_and_server(create, http, options, message):
    with pytest.raises(InvalidArgument, match=message):
        create(SPEECH).batches(**{"batch_size": 2, **options})
    assert message in http("PUT", "q/consumers/c", {"batch_size": 2, **options}).json["detail"]


def test_shapes_and_packing_over_plain_http(create, http):
    queue = create(TOKENS)
    queue.enqueue_many([[[1, 2, 3], 0], [[4], 1], [[5, 6], 2], [[7, 8, 9], 3], [[10], 4]])
    queue.close()
    answer = http("POST", "q/dequeue?n=2&pad_to=tokens:2&pad_side=left&too_long=truncate").json
    assert (answer["batch"]["tokens"], answer["shapes"]["tokens"]) == ([[1, 2], [0, 4]], [2, 2])
    assert http("POST", "q/dequeue?pad_to=2").problem == (400, "invalid_argument")
    assert "once" in http("POST", "q/dequeue?n=1&pad_to=2&pad_to=3").json["detail"]
    http("PUT", "q/consumers/c", {"batch_size": 2, "pack_to": 4})
    [step] = http("POST", "q/consumers/c/fetch?generation=1&step=0").json["steps"]
    assert step["batch"] == {"tokens": [[7, 8, 9, 10], [5, 6, 0, 0]], "label": [3, 4, 2]}
    assert step["segment_ids"] == {"tokens": [[1, 1, 1, 2], [3, 3, 0, 0]]}
    assert step["positions"] == {"tokens": [[0, 1, 2, 0], [0, 1, 0, 0]]}
    assert step["cumulative_lengths"] == {"tokens": [0, 3, 4, 6]}
    tensors = safetensors.numpy.load(http("POST", "q/consumers/c/fetch?generation=1&step=0", Accept=SAFETENSORS).body)
    assert np.array_equal(tensors["tokens:segment_ids"], step["segment_ids"]["tokens"])
