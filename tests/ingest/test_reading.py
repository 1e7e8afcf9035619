import json
import os
from contextlib import closing
from itertools import islice

import pytest

import batchfeed as bf
from batchfeed.errors import DataLoss
from batchfeed.ingest.reading import RecordStream, file_order
from batchfeed.schema.queue import QueueSpec
from batchfeed.schema.source import FileOptions
from tests.support.files import file_set, in_small_reads, load

QUEUE = QueueSpec(components=[bf.Component("x", "int64")])


def save(folder, *files):
    for number, values in enumerate(files):
        (folder / f"{number}.jsonl").write_text("".join(f'{{"x": {value}}}\n' for value in values))
    return [folder / f"{number}.jsonl" for number in range(len(files))]


def xs(runs):
    return [x for run in runs for x in run.columns[0].elements().tolist()]


def test_files_take_turns_and_the_next_takes_the_place_of_one_that_ends(tmp_path):
    paths = save(tmp_path, [0, 1, 2, 3, 4, 5, 6], [10, 11, 12], [], [30])
    assert load(*paths).column("x") == [0, 1, 2, 3, 4, 5, 6, 10, 11, 12, 30]
    assert load(*paths, parallel=2, block_length=2).column("x") == [0, 1, 10, 11, 2, 3, 12, 30, 4, 5, 6]


def test_the_shuffle_is_pinned_by_seed_and_epoch(tmp_path):
    """A stored position means something only while this order stays the same."""
    orders = [file_order(5, FileOptions(shuffle=True, seed=seed), epoch) for seed, epoch in [(7, 0), (7, 1), (8, 0)]]
    assert orders == [[1, 2, 3, 0, 4], [3, 4, 0, 1, 2], [2, 0, 3, 4, 1]]
    paths = save(tmp_path, *([number] for number in range(5)))
    assert load(*paths, shuffle=True, seed=7, num_epochs=2).column("x") == orders[0] + orders[1]


@pytest.mark.parametrize("parallel", [1, 3])
def test_resuming_at_every_position_gives_the_rest(tmp_path, monkeypatch, parallel):
    paths = save(tmp_path, [0, 1, "?", "null", 2, 3, "?"], [], [10], [20, 21, 22, 23, 24], ["?", 30, 31])
    files = file_set(*paths)
    options = FileOptions(parallel=parallel, block_length=2, num_epochs=2, shuffle=True, on_error="skip")
    with monkeypatch.context() as patched, closing(RecordStream(files, options, QUEUE)) as reading:
        patched.setattr("batchfeed.ingest.reading.RUN_BYTES", 1)
        in_small_reads(patched, 12)
        full, states = [], [reading.state()]
        for run in reading:
            full += xs([run])
            states.append(json.loads(json.dumps(reading.state())))
        end = reading.progress()
    assert (sorted(full), end.skipped) == (sorted([0, 1, 2, 3, 10, 20, 21, 22, 23, 24, 30, 31] * 2), 8)
    assert len(states) > 12
    for position in range(len(full) + 1):
        # The nearest state, and the first: a checkpoint may lag by any number of records.
        for state in (states[0], [state for state in states if state["records"] <= position][-1]):
            with closing(RecordStream(files, options, QUEUE, state, position)) as resumed:
                assert xs(resumed) == full[position:]
                assert resumed.progress() == end


def test_endless_epochs_go_on_unless_there_is_nothing_to_read(tmp_path):
    full, empty = save(tmp_path, [1, 2], [])
    with closing(RecordStream(file_set(full), FileOptions(num_epochs=None), QUEUE)) as reading:
        assert list(islice((x for run in reading for x in xs([run])), 7)) == [1, 2, 1, 2, 1, 2, 1]
    assert load(empty, num_epochs=None, components=QUEUE.components).column("x") == []


def test_a_failure_comes_at_its_place_in_the_order(tmp_path):
    loaded = load(*save(tmp_path, [0, 1, 2, 3], [10, "?"]), parallel=2, block_length=1)
    assert ([record["x"] for record in loaded.records], type(loaded.error)) == ([0, 10, 1], DataLoss)


def test_a_state_saved_just_before_a_failure_fails_again(tmp_path, monkeypatch):
    monkeypatch.setattr("batchfeed.ingest.reading._LINGER_SECONDS", 60)
    files = file_set(*save(tmp_path, [0, 1, "?", 3]))
    with closing(RecordStream(files, FileOptions(), QUEUE)) as reading:
        assert xs([next(reading)]) == [0, 1]
        state = reading.state()
    with closing(RecordStream(files, FileOptions(), QUEUE, state)) as resumed, pytest.raises(DataLoss):
        next(resumed)


def test_a_state_of_version_1_can_be_resumed(tmp_path):
    files = file_set(*save(tmp_path, [0, 1, 2, 3], [10, "?", 11, 12], [20]))
    options = FileOptions(parallel=2, block_length=2, on_error="skip")
    state = {"version": 1, "epoch": 0, "started": 2, "lanes": [[0, 2, 0], [1, 1, 1]], "turn": 1, "taken": 1}
    with closing(RecordStream(files, options, QUEUE, state | {"records": 3, "skipped": 1})) as resumed:
        assert (xs(resumed), resumed.progress().skipped) == ([11, 2, 3, 12, 20], 1)


@pytest.mark.parametrize("values", [[1, 2, 3], [2, 1]])
def test_a_file_that_has_changed_is_not_read_even_when_skipping(tmp_path, values):
    files = file_set(*save(tmp_path, [1, 2]))
    os.utime(save(tmp_path, values)[0], (0, 0))
    with (
        closing(RecordStream(files, FileOptions(on_error="skip"), QUEUE)) as reading,
        pytest.raises(DataLoss, match="changed"),
    ):
        next(reading)


def test_inference_looks_at_several_files(tmp_path):
    (tmp_path / "a.csv").write_text("x\n1\n")
    (tmp_path / "b.jsonl").write_text('{"X": 2.5}\n')
    assert load(tmp_path / "a.csv", tmp_path / "b.jsonl").column("x") == [1, 2.5]


def test_notes_that_are_cut_short_say_so(tmp_path):
    for number in range(30):
        (tmp_path / f"{number}.jsonl").write_text(json.dumps({"x": 1, f"other{number}": 2}))
    notes = load(*tmp_path.iterdir(), components=QUEUE.components).notes
    assert len(notes) == 21 and notes[-1].startswith("there are more notes")
