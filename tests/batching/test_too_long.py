"""Records that are split over rows, and the count of those that are truncated."""

import asyncio
import re
import sys
from collections import defaultdict

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import batchfeed as bf
from batchfeed.cli import main
from batchfeed.core import commands
from batchfeed.engine.registry import Service
from batchfeed.errors import InvalidArgument, TooLarge
from batchfeed.protocol import ConsumerRank, Fetch, Wait
from batchfeed.records.convert import from_any
from batchfeed.schema.batch import ConsumerSpec, SavedState
from batchfeed.storage.memory import MemoryStorage
from tests.support.folder import killed, started
from tests.support.staging import TOKENS

DOCUMENTS = [
    bf.Component("ids", "int32", [-1]),
    bf.Component("words", "text", [-1], like="ids"),
    bf.Component("n", "int64"),
]
SPLIT = {"too_long": "split", "consumer": "c", "ack": "manual"}
PLANS = st.fixed_dictionaries(
    {
        "batch_size": st.integers(1, 3),
        "pack_to": st.integers(2, 7),
        "world_size": st.integers(1, 3),
        "window": st.integers(1, 12),
        "max_records": st.sampled_from([None, 4]),
        "max_length": st.sampled_from([None, None, 3]),
    }
)


def documents(lengths):
    tokens = [list(range(100 * number, 100 * number + length)) for number, length in enumerate(lengths)]
    return {"ids": tokens, "words": [list(map(str, each)) for each in tokens], "n": range(len(lengths))}


def pieces(batch):
    """Each piece as (epoch, record, tokens)."""
    rows = zip(batch.ids.tolist(), batch["n"], batch.rows("ids"), batch.rows("words"), strict=True)
    for record, number, ids, words in rows:
        if record >= 0:
            assert record == number and list(map(str, ids)) == words.tolist()
            yield batch.epoch, record, ids.tolist()


def check_each_token_once(trained, lengths, epochs=1):
    tokens = defaultdict(list)
    for epoch, record, ids in trained:
        assert ids == list(range(ids[0], ids[-1] + 1)) if ids else (epoch, record) not in tokens and not lengths[record]
        tokens[epoch, record] += ids
    wanted = {(epoch, record): ids for epoch in range(epochs) for record, ids in enumerate(documents(lengths)["ids"])}
    assert tokens == wanted


@settings(max_examples=60)
@given(
    lengths=st.lists(st.integers(0, 40), min_size=1, max_size=12),
    runs=st.lists(st.tuples(PLANS, st.integers(0, 5), st.integers(0, 3)), max_size=4),
    last_plan=PLANS,
    epochs=st.integers(1, 2),
)
def test_each_token_is_trained_on_once_through_resizes_and_going_back(lengths, runs, last_plan, epochs):
    async def run():
        queue = bf.RandomShuffleQueue(DOCUMENTS, seed=1, keep=True)
        await queue.enqueue_many(documents(lengths))
        await queue.close()
        subscription, checkpoints = await queue.subscribe("s", epochs=epochs), [(None, [])]
        for plan, steps, back in [*runs, (last_plan, 10**6, 0)]:
            state, trained = checkpoints[-1]
            streams = [subscription.batches(rank=rank, **plan, **SPLIT) for rank in range(plan["world_size"])]
            checkpoints[0] = checkpoints[0][0] or streams[0].state_dict(), []
            for stream in streams:
                await stream.load_state_dict(state or checkpoints[0][0])
            for _ in range(steps):
                if None in (step := [await anext(stream, None) for stream in streams]):
                    break
                assert {batch["ids"].shape for batch in step} == {(plan["batch_size"], plan["pack_to"])}
                trained = trained + [piece for batch in step for piece in pieces(batch)]
                checkpoints.append((streams[0].state_dict(), trained))
                for stream in streams:
                    await stream.commit()
            for stream in streams:
                await stream.close()
            del checkpoints[max(1, len(checkpoints) - back) :]
        return trained

    check_each_token_once(asyncio.run(run()), lengths, epochs)


@pytest.mark.every_store
def test_a_loop_that_is_left_hands_on_the_rest_of_a_record(create):
    queue, lengths, trained = create(DOCUMENTS), [23, 2, 9], []
    queue.enqueue_many(documents(lengths))
    queue.close()
    while queue.size():
        with queue.batches(1, pack_to=4, too_long="split") as stream:
            trained += pieces(next(stream))
            stream.commit()
    check_each_token_once(trained, lengths)
    assert (queue.info().counters.acknowledged, queue.info().bytes) == (3, 0)


@pytest.mark.parametrize("from_snapshot", [False, True])
async def test_pieces_outlast_a_crash(tmp_path, from_snapshot):
    service, rank = await started(tmp_path / "0"), ConsumerRank("c", 1)
    queue = await service.create_queue("c", "q", bf.QueueSpec(components=DOCUMENTS, durable=True))
    await queue.enqueue(from_any(queue.components, documents([10])), None, Wait(0))
    await queue.close(False, None)

    async def crash(name):
        if from_snapshot:
            await (await queue.loader.owner()).store.checkpoint()
        copy = await killed(service, tmp_path / name)
        await service.aclose()
        return (restarted := await started(copy)), await restarted.queue("c", "q", None)

    async def fetch(rank, step):
        steps = await queue.fetch(rank, Fetch(step, 9), Wait(0))
        return [piece.tolist() for piece in steps.records.columns[0].arrays()]

    spec = ConsumerSpec(batch_size=1, pack_to=3, too_long="split", keep_checkpoints=2)
    info = await queue.open_consumer("c", spec, 0)
    assert await fetch(rank, 0) == [[0, 1, 2], [3, 4, 5], [6, 7, 8], [9]]
    await queue.ack(rank, 1)
    await queue.ack(rank, 2)
    service, queue = await crash("1")
    assert await fetch(rank, 2) == [[6, 7, 8], [9]]
    state = SavedState(incarnation=info.incarnation, consumer="c", generation=1, step=1)
    await queue.resume("c", state, spec.model_copy(update={"pack_to": 5}), 0)
    service, queue = await crash("2")
    assert await fetch(ConsumerRank("c", 2), 1) == [[3, 4, 5, 6, 7], [8, 9]]
    await service.aclose()


async def test_an_open_queue_gives_a_record_that_is_longer_than_a_step():
    queue = bf.FIFOQueue(DOCUMENTS)
    await queue.enqueue_many(documents([11]))
    async with queue.batches(2, pack_to=4, too_long="split", timeout=5) as stream:
        batches = [await anext(stream), await anext(stream)]
    assert [batch["ids"].tolist() for batch in batches] == [[[0, 1, 2, 3], [4, 5, 6, 7]], [[8, 9, 10, 0], [0] * 4]]


async def test_a_record_of_very_many_pieces_is_an_error_that_the_stream_outlives():
    queue = bf.FIFOQueue(TOKENS)
    await queue.enqueue_many([[np.ones(2**17 + 1, np.int32), 0], [[7], 1]])
    async with queue.batches(1, pack_to=1, too_long="split") as stream:
        with pytest.raises(TooLarge, match="record 0 has length 131073 .* in at most 131072 pieces"):
            await anext(stream)
        assert (await anext(stream))["tokens"].tolist() == [[7]]


async def test_the_pieces_of_a_lost_record_leave_their_steps():
    queue = await Service(MemoryStorage()).create_queue("c", "q", bf.QueueSpec(components=DOCUMENTS))
    await queue.enqueue(from_any(queue.components, documents([9, 6])), None, Wait(0))
    await queue.close(False, None)
    await queue.open_consumer("c", ConsumerSpec(batch_size=2, pack_to=3, too_long="split"), 0)
    before = await queue.fetch(ConsumerRank("c", 1), Fetch(0, 9), Wait(0))
    (await queue.loader.owner()).store.apply(commands.Drop([0]))
    after = await queue.fetch(ConsumerRank("c", 1), Fetch(0, 9), Wait(0))
    assert len(after.counts) == len(before.counts) == 3
    assert after.records.columns[0].elements().tolist() == list(range(100, 106))


def test_splitting_over_plain_http(create, http):
    queue = create(TOKENS)
    queue.enqueue_many([[[1, 2, 3, 4, 5], 7], [[6], 8]])
    queue.close()
    http("PUT", "q/consumers/c", {"batch_size": 2, "pack_to": 3, "too_long": "split"})
    [step] = http("POST", "q/consumers/c/fetch?generation=1&step=0").json["steps"]
    assert (step["batch"], step["ids"]) == ({"tokens": [[1, 2, 3], [4, 5, 6]], "label": [7, 7, 8]}, [0, 0, 1])
    assert step["positions"] == {"tokens": [[0, 1, 2], [0, 1, 0]]}
    assert http("GET", "q/status").json["this_server"]["padding_efficiency"] == 1
    assert "needs pack_to" in http("POST", "q/dequeue?n=1&pad_to=2&too_long=split").json["detail"]


CENTRED = bf.input_data([None, None], data_preprocessing=bf.DataPreprocessing().add_samplewise_zero_center())


@pytest.mark.parametrize(
    ("components", "options", "message"),
    [
        ([TOKENS[0], DOCUMENTS[0]], {"pack_to": 4}, "must be tied"),
        ([TOKENS[0], DOCUMENTS[0]], {"pack_to": {"ids": 4}, "pad_to": {"tokens": 4}}, "must be tied"),
        (TOKENS, {"pack_to": 4, "max_length": 0}, "at least 1"),
        ([CENTRED], {"pack_to": 4}, "meant for whole records"),
    ],
)
def test_what_cannot_be_split_is_refused(components, options, message):
    with pytest.raises(InvalidArgument, match=message):
        bf.FIFOQueue(components).batches(2, too_long="split", **options)


@pytest.mark.every_store
def test_a_truncated_record_is_counted_once_wherever_users_look(create, http, server, container, capsys, monkeypatch):
    queue, options = create(TOKENS), {"max_length": 2, "too_long": "truncate"}
    queue.enqueue_many([[[1] * length, 0] for length in [3, 2, 5, 1, 4, 9]])
    queue.close()
    queue.dequeue_many(2, **options)
    for _ in queue.batches(2, **options):
        break
    assert queue.info().counters.truncated == 1
    assert len(list(queue.batches(2, consumer="c", **options))) == 2
    assert queue.info().consumers[0].truncated == 3
    assert http("GET", "q/status").json["counters"]["truncated"] == 4
    metrics = http("GET", f"/metrics?container={container}").body.decode()
    assert re.search(r'^batchfeed_queue_truncated_records_total{.*queue="q".*} 4', metrics, re.MULTILINE)
    monkeypatch.setattr(sys, "argv", ["batchfeed", "show", "q", "--url", server.url, "--container", container])
    with pytest.raises(SystemExit):
        main()
    assert "4 truncated, 0 skipped" in capsys.readouterr().out
