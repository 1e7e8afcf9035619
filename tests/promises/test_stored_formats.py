"""Every release opens what an earlier one stored. The folder is never made again: a new format adds another.

It has a queue of each kind, with every dtype, a snapshot, and every command after it. `expected.json` is what
`observe` saw on the server that wrote them, had it not been stopped.
"""

import json
import shutil
from pathlib import Path

from tests.support.http import Http


def observe(http, name):
    """All that the queue holds, in the order it gives it. Only fields that are named here may not change."""
    info = http("GET", name).json
    seen = {field: info[field] for field in ("incarnation", "size", "held", "bytes", "closed", "error")}
    seen["counters"] = [info["counters"][field] for field in ("enqueued", "acknowledged", "returned", "skipped")]
    seen["producers"] = [[each["id"], each["next_offset"], each["finished"]] for each in info["producers"]]
    seen["old writer"] = http("POST", f"{name}/enqueue?producer=p&offset=0&writer=old", {"records": []}).status
    for consumer in info["consumers"]:
        path = f"{name}/consumers/{consumer['id']}"
        seen[path] = [consumer[field] for field in ("generation", "step", "next_step", "acked", "ended", "gathered")]
        for step in range(consumer["step"], consumer["next_step"]):
            for rank in range(consumer["spec"]["world_size"]):
                query = f"generation={consumer['generation']}&step={step}&rank={rank}&layout=raw"
                seen[path].append(http("POST", f"{path}/fetch?{query}").json["steps"][0]["ids"])
        http("DELETE", path)
    http("POST", f"{name}/close")
    rest = http("POST", f"{name}/dequeue?n=999&up_to").json
    return seen | {"ids": rest["ids"], "batch": rest["batch"]}


def test_a_stored_folder_opens_whole(own_server, tmp_path):
    folder = shutil.copytree(Path(__file__).parent / "samples/format-1", tmp_path / "data")
    http = Http(own_server().port, "stored")
    expected = json.loads((folder / "expected.json").read_text(encoding="utf-8"))
    assert {name: observe(http, name) for name in ("fifo", "random_shuffle", "priority")} == expected
