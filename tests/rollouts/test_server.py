"""What only a server has: plain HTTP, roles, status and metrics, and the blocking client."""

import asyncio
import json
import os
import pickle
import re
from pathlib import Path

import pytest
import safetensors.numpy
from typer.testing import CliRunner

import batchfeed as bf
from batchfeed.cli import app
from batchfeed.client.transport.stream import Streams
from batchfeed.errors import DeadlineExceeded, InvalidArgument, PermissionDenied, TicketExpired
from tests.support.calls import calls_made
from tests.support.http import SAFETENSORS
from tests.support.rollouts import ROLLOUT, group, prompts
from tests.support.staging import until

RECORDS = {"records": [[[1, 2], 0], [[3], 0]]}


@pytest.mark.every_store
def test_a_round_over_plain_http(create, http):
    create(ROLLOUT, pacing=bf.Pacing(1, 0))
    ticket = http("POST", "q/tickets?key=a&worker=w").json
    assert ticket | {"seconds": 0} == http("POST", "q/tickets?key=a&timeout=0").json | {"seconds": 0}
    assert http("POST", "q/tickets?timeout=0").problem == (408, "deadline_exceeded")
    assert http("PUT", "q/tickets/a").status == 204
    for query in ("version=0", "via=raw&version=1"):
        assert http("PUT", f"q/tickets/a?{query}").problem == (400, "invalid_argument")
    for query in (
        "version=0",
        "group=a&producer=p&offset=0",
        "group=a&epoch=1",
        "groups=a:1",
        "groups=a:1,a:1",
        "groups=a:0",
        "groups=a:2&group=a",
    ):
        assert http("POST", f"q/enqueue?{query}", RECORDS).problem == (400, "invalid_argument")
    answers = [http("POST", "q/enqueue?group=a&version=0", RECORDS).json for _ in range(2)]
    assert answers == [{"accepted": 2, "skipped": 0}, {"accepted": 0, "skipped": 2}]
    assert http("POST", "q/tickets?key=a").problem == (400, "invalid_argument")
    fetch = f"q/consumers/c/fetch?step=0&generation={http('PUT', 'q/consumers/c', {'groups': 1}).json['generation']}"
    said = {"update": 0, "ends_update": True, "update_lengths": {"tokens": 3, "prompt": 2}, "keys": ["a", "a"]}
    [step] = http("POST", fetch).json["steps"]
    assert step.items() >= (said | {"groups": [0, 0], "versions": [0, 0]}).items()
    file = http("POST", fetch, Accept=SAFETENSORS).body
    metadata = json.loads(file[8 : 8 + int.from_bytes(file[:8], "little")])["__metadata__"]
    assert {name: json.loads(metadata[name]) for name in said} == said
    assert safetensors.numpy.load(file)[":groups"].tolist() == [0, 0]
    assert http("PUT", "q/version", {"version": 1}).status == 204
    key = http("POST", "q/tickets").json["key"]
    assert [http("DELETE", f"q/tickets/{key}").json["refunded"] for _ in range(2)] == [True, False]
    assert http("PUT", f"q/tickets/{key}").problem == (409, "ticket_expired")


def test_the_status_the_metrics_and_show_have_the_version_tickets_lags_and_drops(create, http, server, container):
    def command(*words):
        return CliRunner().invoke(app, [*words, "--container", container, "--url", server.url]).output

    queue = create(ROLLOUT, pacing=bf.Pacing(1, 1))
    slow = queue.reserve(worker="slow")
    queue.reserve().put(group(0))
    with queue.batches(groups=1) as stream:
        next(stream)
        queue.publish(1)
        queue.reserve().put(group(1))
        waiting = http.begin("POST", f"q/consumers/{stream.state_dict()['consumer']}/fetch?step=1&generation=1")
        status = until(lambda: (status := http("GET", "q/status").json)["cause"] == "straggler" and status)
        metrics = http("GET", "/metrics").body.decode()
        shown, listed = command("show", "q"), command("tickets", "q")
        assert [command("discard", "q", slow.key).split()[0] for _ in range(2)] == ["refunded", "ticket"]
        assert (slow.key in listed, command("tickets", "q")) == (True, "no ticket is open\n")
        waiting.close()
    assert slow.key in status["verdict"]
    assert status["pacing"].items() >= {"published": 1, "open_tickets": 1, "lags": [1, 0], "dropped": 0}.items()
    for name, value in [("published_version", 1), ("open_tickets", 1), ("dropped_groups_total", 0)]:
        assert f'batchfeed_queue_{name}{{container="{container}",queue="q"}} {value}.0' in metrics
    assert f'batchfeed_queue_dealt_groups_total{{container="{container}",lag="0",queue="q"}} 1.0' in metrics
    manual = (Path(__file__).parents[2] / "docs/rollouts.md").read_text()
    assert all(f'{name}{{container="{container}"' in metrics for name in re.findall(r"batchfeed_queue_\w+", manual))
    assert all(text in shown for text in ("1 published", "1 open", "1 at 0", "0 dropped", slow.key))


def test_the_verdict_names_a_second_stage_once_the_workers_have_done_their_part(create, client, container, http):
    def status_with(cause):
        return until(lambda: (status := http("GET", "q/status").json)["cause"] == cause and status)

    queue = create(ROLLOUT, pacing=bf.Pacing(2, 1))
    raw = client.create_queue("raw", container=container, components=ROLLOUT)
    slow, *others = [queue.reserve() for _ in range(3)]
    generation = http("PUT", "q/consumers/c", {"groups": 2}).json["generation"]
    waiting = http.begin("POST", f"q/consumers/c/fetch?step=0&generation={generation}")
    others[0].put(group(0), via=raw)
    assert re.search(f"{slow.key}.*if its worker hangs, discard it", status_with("producers")["verdict"])
    others[1].put(group(1), via=raw)
    status = status_with("second_stage")
    waiting.close()
    assert status["headline"] == "Waiting for stage 'raw'"
    assert f"the second stage has 2 groups, and the oldest is ticket '{others[0].key}'" in status["verdict"]


def test_reserving_needs_the_role_to_produce_and_publishing_that_to_consume(own_server, tmp_path):
    tokens = {role: f"a-secret-of-some-length-{role}" for role in ("admin", "produce", "consume")}
    entries = (
        f'[[tokens]]\ntoken = "{each}"\nroles = ["{role}"]\ncontainers = ["*"]\n' for role, each in tokens.items()
    )
    (tmp_path / "tokens.toml").write_text("".join(entries))
    server = own_server("--token-file", str(tmp_path / "tokens.toml"))
    admin, worker, trainer = (bf.Client(server.url, token=token) for token in tokens.values())
    with admin, worker, trainer:
        admin.create_queue("q", components=ROLLOUT, pacing=bf.Pacing(1, 0))
        with pytest.raises(PermissionDenied, match="needs the role produce"):
            trainer.queue("q").reserve()
        with pytest.raises(PermissionDenied, match="needs the role consume"):
            worker.queue("q").publish(0)
        worker.queue("q").reserve().discard()
        trainer.queue("q").publish(0)


def test_the_client_does_without_a_stream(create, monkeypatch):
    async def no_stream(*_):
        return None

    monkeypatch.setattr(Streams, "take", no_stream)
    queue = create(ROLLOUT, pacing=bf.Pacing(1, 0))
    with queue.reserve(deadline=50, worker="w") as ticket:
        ticket.put(group(5))
    with queue.batches(groups=1) as stream:
        assert next(stream).keys == [ticket.key] * 3


@pytest.mark.every_store
async def test_tasks_share_requests_and_each_still_gets_its_own_outcome(create, server, container):
    create(ROLLOUT, pacing=bf.Pacing(70, 0))
    async with bf.AsyncClient(server.url) as client:
        queue = await client.queue("q", container=container)
        before = [calls_made(server, "STREAM", call) for call in ("tickets", "enqueue")]
        reserving = (queue.reserve(worker=f"w{number}", timeout=0) for number in range(71))
        outcomes = await asyncio.gather(*reserving, return_exceptions=True)
        tickets = [each for each in outcomes if not isinstance(each, DeadlineExceeded)]
        assert {each.key: each.worker for each in await queue.tickets()} == {
            each.key: f"w{outcomes.index(each)}" for each in tickets
        }
        await asyncio.gather(*(each.put(group(number, 1, number)) for number, each in enumerate(tickets[:66])))
        after = [calls_made(server, "STREAM", call) for call in ("tickets", "enqueue")]
        assert (len(tickets), after[0] - before[0], after[1] - before[1]) == (70, 3, 2)
        assert not await queue.enqueue_group(group(5, 1, 5), key=tickets[5].key)  # By itself it has the same checksum.
        await queue.discard(tickets[66].key)
        puts = [asyncio.create_task(each.put(group(66 + number, 1))) for number, each in enumerate(tickets[66:])]
        outcomes = await asyncio.gather(*puts, return_exceptions=True)
        assert list(map(type, outcomes)) == [TicketExpired, *[type(None)] * 3]
        await queue.close()
        [batch] = [batch async for batch in queue.batches(groups=70)]
    assert [tickets[prompt].key for prompt in prompts(batch)] == batch.keys
    assert batch.count == 2 * 66 + 3


async def test_cancelling_the_task_that_sends_for_others_costs_them_nothing(create, server, container):
    create(ROLLOUT, pacing=bf.Pacing(3, 0))
    async with bf.AsyncClient(server.url) as client:
        queue = await client.queue("q", container=container)
        first, *others = [asyncio.ensure_future(queue.reserve()) for _ in range(3)]
        await asyncio.sleep(0)
        first.cancel()
        tickets = await asyncio.gather(*others)
        await asyncio.wait([first])
        assert {each.key for each in await queue.tickets()} == {each.key for each in tickets}


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_queue_with_an_open_ticket_pickles_and_forks(create):
    queue = create(ROLLOUT, pacing=bf.Pacing(3, 0))
    with queue.reserve() as ticket:
        pickle.loads(pickle.dumps(queue)).reserve().put(group(0, 1))
        if not (child := os.fork()):
            try:
                ticket.__exit__(None, None, None)
                queue.reserve().put(group(1, 1))
            finally:
                os._exit(0)
        os.waitpid(child, 0)
        ticket.put(group(2, 1))
    with queue.batches(groups=3, timeout=0) as stream:
        batch = pickle.loads(pickle.dumps(next(stream)))
    assert (prompts(batch), batch.keys[2]) == ([0, 1, 2], ticket.key)


def test_a_mix_neither_takes_nor_gives_groups(create, client, container):
    create(ROLLOUT).enqueue_group(group(0))
    client.create_queue("plain", container=container, components=ROLLOUT)
    with pytest.raises(InvalidArgument, match="holds groups"):
        client.create_mix("mix", {"q": 1}, container=container)
    with pytest.raises(InvalidArgument, match="cannot have pacing"):
        client.create_mix("mix", {"plain": 1}, container=container, pacing=bf.Pacing(1, 0))
    assert (client.list_mixes(container=container), len(client.list_queues(container=container))) == ([], 2)


def test_a_source_or_a_load_is_refused_and_leaves_a_queue_of_groups_open(own_server, tmp_path):
    (root := tmp_path / "root").mkdir()
    (root / "a.jsonl").write_text('{"tokens": [1], "prompt": 1}\n')
    with bf.Client(own_server("--data-root", str(root)).url) as client:
        grouped, paced = client.create_queue("q", components=ROLLOUT), {"groups_per_version": 1, "max_lag": 0}
        grouped.enqueue_group(group(0))
        for queue, spec in (("q", {}), ("new", {"queue_spec": {"pacing": paced}})):
            with pytest.raises(InvalidArgument, match="takes only groups"):
                client.create_source("s", files="a.jsonl", queue=queue, **spec)
        loaded = CliRunner().invoke(app, ["load", "q", str(root / "a.jsonl"), "--close", "--url", client.url])
        assert "holds groups" in str(loaded.exception)
        assert [(each.name, each.closed, each.size) for each in client.list_queues()] == [("q", False, 3)]
