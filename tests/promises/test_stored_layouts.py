"""Every release must read what an earlier one stored. The sample is never made again; its values are Latin-1."""

import json
from pathlib import Path

import pytest

import batchfeed as bf
from tests.support.server import ServerProcess
from tests.support.valkey import ValkeyProcess

COMPONENTS = [bf.Component("rank", "int64"), bf.Component("tokens", "int32", [-1]), bf.Component("word", "text")]
# Records 0 to 7 went in, record n with the rank -n. The job has acknowledged step 0, and holds step 1.
STEPS = {
    "fifo": [[2, 3], [4, 5], [6, 7]],
    "priority": [[5, 4], [3, 2], [1, 0]],
    "random_shuffle": [[1, 0], [6, 2], [3, 7]],  # From the release's in-process queue, with the same seed.
}


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    sample = json.loads((Path(__file__).parent / "samples/layout-1.json").read_text())
    with ValkeyProcess(tmp_path_factory.mktemp("valkey")) as valkey:
        for key, (command, *values) in sample.items():
            valkey(command, key, *(value.encode("latin-1") for value in values))
        with ServerProcess(None, "--store", valkey.url) as server, bf.Client(server.url) as client:
            yield client


@pytest.mark.parametrize("kind", STEPS)
def test_layout_1(client, kind):
    queue = client.create_queue(kind, container="c", components=COMPONENTS, kind=kind, seed=5, producers=1)
    info = queue.info()
    assert (info.size, info.held, info.closed, info.producers[0].next_offset) == (4, 2, True, 8)
    for step, (batch, ids) in enumerate(zip(queue.batches(2, consumer="job"), STEPS[kind], strict=True), 1):
        assert (batch.step, batch.ids.tolist()) == (step, ids)
        assert batch["rank"].tolist() == [-n for n in ids]
        assert [row.tolist() for row in batch.rows("tokens")] == [[n] * (n % 3) for n in ids]
        assert batch["word"].tolist() == ["é" * n for n in ids]
