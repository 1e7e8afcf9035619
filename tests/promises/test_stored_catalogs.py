"""The part of a stored folder that `test_stored_formats` leaves out: statistics, a source and a reader, each midway.

This folder is never made again either. `expected.json` is what `observe` saw on a server that was given the same
calls, and was not stopped.
"""

import json
import os
import shutil
from pathlib import Path

import pytest

import batchfeed as bf

CONTAINER = "stored"


def save_files(root):
    """A source goes on only if its files have the size and time that it stored, and git keeps no time."""
    root.mkdir()
    for shard in range(3):
        lines = [f'{{"x": {100 * shard + x}, "v": [{x}, {shard}], "unused": 0}}\n' for x in range(4 + shard)]
        lines.insert(shard, "damaged\n")
        (path := root / f"{shard}.jsonl").write_bytes("".join(lines).encode())
        os.utime(path, (1_700_000_000, 1_700_000_000))
    return root


def observe(client):
    """Only fields that are named here may not change."""
    queue, work = (client.queue(name, container=CONTAINER) for name in ("fed", "work"))
    source, reader = client.source("shards", container=CONTAINER), client.reader("lines", container=CONTAINER)
    seen = {"statistics": {name: value.tolist() for name, value in queue.statistics()["v"].items()}}
    seen["state"] = source.info().state
    batches = list(queue.batches(8, training=True))
    seen["x"] = [x for batch in batches for x in batch["x"].tolist()]
    seen["first v"] = batches[0]["v"].tolist()
    counts = {"state", "records", "epoch", "files", "files_read", "bytes_read", "skipped", "first_skipped"}
    seen["source"] = source.wait().model_dump(include=counts)
    seen["lines"] = []
    with pytest.raises(bf.errors.OutOfRange):
        while True:
            seen["lines"].append([part.decode() for part in reader.read(work)])
    return seen | {"reader": [reader.num_records_produced(), reader.num_work_units_completed()]}


def test_stored_statistics_sources_and_readers_go_on(own_server, tmp_path):
    folder = shutil.copytree(Path(__file__).parent / "samples/format-1-catalog", tmp_path / "data")
    with bf.Client(own_server("--data-root", str(save_files(tmp_path / "root"))).url) as client:
        assert observe(client) == json.loads((folder / "expected.json").read_text(encoding="utf-8"))
