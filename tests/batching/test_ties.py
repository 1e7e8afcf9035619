"""Components that are tied by `like`, and options that name no component."""

import json

import pytest

import batchfeed as bf
from batchfeed.errors import InvalidArgument, SpecMismatch
from batchfeed.formats.examples.writing import make_example
from tests.support.files import load, tfrecord

IDS = bf.Component("ids", "int32", [-1])
LABELS = bf.Component("labels", "int64", [-1], -100, like="ids")
TIED = [IDS, LABELS, bf.Component("tags", "int8", [-1])]
RECORDS = [[[1, 2, 3, 4], [5, 6, 7, 8], [1]], [[9], [10], [1, 2, 3]]]
GOOD, BAD = RECORDS[1], [[1, 2], [3], []]
CAUSE = "component 'labels': its length is 1, but it is like 'ids', whose length is 2"


@pytest.mark.parametrize("named", ["ids", "labels"])
async def test_naming_one_cuts_and_pads_both_and_no_other(make, named):
    queue = await make(TIED)
    await queue.enqueue_many(RECORDS)
    left = {named: "left"}
    batch = await queue.dequeue_many(2, pad_to={named: 2}, pad_side=left, too_long="truncate", truncate_side=left)
    assert batch["ids"].tolist() == [[3, 4], [0, 9]]
    assert batch["labels"].tolist() == [[7, 8], [-100, 10]]
    assert batch["tags"].tolist() == [[1, 0, 0], [1, 2, 3]]


def test_naming_one_packs_both(create):
    queue = create(TIED)
    queue.enqueue_many(RECORDS)
    queue.close()
    with pytest.raises(InvalidArgument, match="pack_to differs for 'ids' and 'labels'"):
        queue.batches(1, pack_to={"ids": 6, "labels": 7})
    [batch] = queue.batches(1, pack_to={"ids": 6})
    assert (batch["ids"].tolist(), batch["labels"].tolist()) == ([[1, 2, 3, 4, 9, 0]], [[5, 6, 7, 8, 10, -100]])
    assert batch["tags"].shape == (2, 3)


@pytest.mark.parametrize(
    ("options", "shape"),
    [({"pad_to": 5}, (2, 5)), ({"pack_to": 9}, (2, 9)), ({"max_length": 2, "too_long": "truncate"}, (2, 2))],
)
def test_a_bare_value_is_for_every_variable_component(create, options, shape):
    queue = create(TIED)
    queue.enqueue_many(RECORDS)
    queue.close()
    [batch] = queue.batches(2, **options)
    assert {value.shape for value in batch.values()} == {shape}


async def test_unequal_lengths_are_refused_by_the_clients(make):
    queue = await make(TIED)
    with pytest.raises(InvalidArgument, match=f"record 1, {CAUSE}"):
        await queue.enqueue_many([GOOD, BAD])
    async with queue.writer() as writer:
        with pytest.raises(InvalidArgument, match=f"record 0, {CAUSE}"):
            await writer.put(BAD)
        with pytest.raises(InvalidArgument, match=f"record 1, {CAUSE}"):
            await writer.put_many([GOOD, BAD])
        await writer.put(GOOD)
    assert await queue.size() == 1


def test_unequal_lengths_are_refused_by_the_server(create, http):
    queue = create(TIED)
    assert http("POST", "q/enqueue", {"records": [GOOD, BAD]}).json["detail"] == f"record 1, {CAUSE}"
    assert queue.size() == 0


FILES = {
    "a.jsonl": (lambda rows: "".join(json.dumps(row) + "\n" for row in rows).encode(), "line 2"),
    "a.tfrecord": (lambda rows: tfrecord([make_example(row) for row in rows]), "record 2"),
}


@pytest.mark.parametrize("name", FILES)
def test_in_a_file_it_is_a_bad_record_like_any_other(tmp_path, name):
    write, place = FILES[name]
    rows = [{"ids": [1], "labels": [2]}, {"ids": [1, 2], "labels": [3]}, {"ids": [4], "labels": [5]}]
    (tmp_path / name).write_bytes(write(rows))
    failed = load(tmp_path / name, components=[IDS, LABELS])
    assert failed.records == rows[:1]
    assert place in str(failed.error) and "it is like 'ids'" in str(failed.error)
    assert load(tmp_path / name, components=[IDS, LABELS], on_error="skip").records == rows[::2]


PADDING = bf.SequencePreprocessing().add_sequence_padding(maxlen=3)


@pytest.mark.parametrize(
    ("components", "message"),
    [
        ([LABELS], "not one of the others"),
        ([bf.Component("ids", "int32", [-1], like="ids")], "not one of the others"),
        ([IDS, LABELS, bf.Component("mask", "bool", [-1], like="labels")], "itself like 'ids'"),
        ([bf.Component("ids", "int32", [4]), LABELS], "'ids' needs a declared shape with a variable axis"),
        ([IDS, bf.Component("labels", "int32", None, like="ids")], "'labels' needs a declared shape"),
        ([bf.input_data(placeholder=IDS, data_preprocessing=PADDING), LABELS], "no step of 'ids'"),
        ([IDS, bf.input_data(placeholder=LABELS, data_preprocessing=PADDING)], "no step of 'labels'"),
    ],
)
def test_a_tie_that_cannot_hold_is_refused(components, message):
    with pytest.raises(InvalidArgument, match=message):
        bf.QueueSpec(components=components)


@pytest.mark.every_store
def test_a_tie_is_part_of_the_spec_and_shows_only_where_it_is_made(create, http):
    create(TIED)
    assert create(TIED).components[1].like == "ids"
    assert ["like" in each for each in http("GET", "q").json["spec"]["components"]] == [False, True, False]
    with pytest.raises(SpecMismatch, match="'like': 'ids'"):
        create([IDS, LABELS.model_copy(update={"like": None}), TIED[2]])
