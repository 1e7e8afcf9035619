import json
import pickle
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import batchfeed as bf
from batchfeed import errors
from tests.support.mixes import STRIDE, labels_of, length_of, model, records_of
from tests.support.server import clean_environment
from tests.support.staging import NUMBER, TOKENS, until

WEIGHTS = {"web": 0.7, "code": 0.2, "math": 0.1}


def filled(client, container, counts, close=True, **spec):
    queues = [client.create_queue(name, container=container, components=TOKENS, **spec) for name in WEIGHTS]
    for index, (queue, count) in enumerate(zip(queues, counts, strict=True)):
        if count:
            queue.enqueue_many(records_of(labels_of(index, count)))
        if close:
            queue.close()
    return queues


def lists(counts):
    return [labels_of(index, count) for index, count in enumerate(counts)]


def drain(queue):
    labels = []
    for batch in queue.batches(50, layout="raw"):
        labels += (own := [int(each) for each in batch["label"]])
        assert batch["tokens"].tolist() == [label for label in own for _ in range(length_of(label))]
    return labels


def take(queue, count):
    return queue.dequeue_many(count)["label"].tolist()


def consumers(queues):
    return [each for queue in queues for each in queue.info().consumers]


@pytest.mark.every_store
def test_shares_hold_through_a_change_of_weights_and_the_rest_stays_in_the_inputs(client, container):
    queues, left = filled(client, container, [900] * 3), lists([900] * 3)
    mix = client.create_mix("train", WEIGHTS, container=container, by="tokens", capacity=100)
    got = take(mix, 100)
    until(lambda: mix.size() == 100)
    changed = mix.set_weights({"math": 1, "web": 5, queues[1]: 4})
    assert (changed.since, [each.share for each in changed.inputs]) == (200, [0.5, 0.4, 0.1])
    got += drain(mix)
    assert got == model(left, [0.7, 0.2, 0.1], 200) + model(left, [5, 4, 1])
    assert consumers(queues) == [] and [drain(queue) for queue in queues] == left
    info = pickle.loads(pickle.dumps(mix)).mix_info()
    assert (info.state, info.records, info.inputs[0].ended) == ("finished", len(got), True)
    assert info.inputs[1].amount == sum(length_of(label) for label in got if label // STRIDE == 1)
    with pytest.raises(errors.InvalidArgument, match="has ended"):
        mix.set_weights(WEIGHTS)


async def test_until_all_goes_on_with_the_rest_in_their_shares(server, client, container):
    filled(client, container, [7, 100, 50])
    async with bf.AsyncClient(server.url) as other:
        mix = await other.create_mix("train", WEIGHTS, container=container, until="all", tag="input")
        tags = np.concatenate([batch["input"] async for batch in mix.batches(64)])
        assert [each.state for each in await other.list_mixes(container=container)] == ["finished"]
        assert (await (await other.mix("train", container=container)).mix_info()).records == 157
    assert np.bincount(tags).tolist() == [7, 100, 50]
    assert np.bincount(tags[20:140]).tolist() == [0, 80, 40]


def test_a_small_input_repeats_and_packed_rows_hold_all_inputs_but_no_copies(client, container):
    web = client.create_queue("web", container=container, components=TOKENS)
    math = client.create_queue("math", container=container, components=TOKENS, keep=True)
    for queue, labels in [(web, labels_of(0, 400)), (math, labels_of(1, 40))]:
        queue.enqueue_many(records_of(labels))
        queue.close()
    mix = client.create_mix("train", {web: 1, math.subscribe("m", epochs=None): 1}, container=container, tag="input")
    until(mix.is_closed)
    batches = list(mix.batches(1, pack_to=128))
    for batch in batches:
        labels = batch["label"].tolist()
        assert len(set(labels)) == len(labels)
        assert batch["input"].tolist() == [label // STRIDE for label in labels]
    assert any(len(set(batch["input"].tolist())) == 2 for batch in batches)
    assert sorted(label for batch in batches for label in batch["label"]) == sorted(
        labels_of(0, 400) + 10 * labels_of(1, 40)
    )
    assert {batch.epoch for batch in batches} == set(range(10))
    assert [each.epoch for each in mix.mix_info().inputs] == [0, 9]


def test_strings_and_undeclared_shapes_pass_whole(client, container):
    components = [bf.Component("words", "text", [-1]), bf.Component("any", "float32", None)]
    sent = {"a": [(["é", ""], [[1.0], [2.0]]), ([], 3.0)], "b": [(["xyz"], [4.0]), (["q", "r", "s"], [[[5.0]]])]}
    for name, records in sent.items():
        queue = client.create_queue(name, container=container, components=components)
        queue.enqueue_many([{"words": words, "any": values} for words, values in records])
    mix = client.create_mix("train", {"a": 1, "b": 1}, container=container)
    got = [(record["words"].tolist(), record["any"].tolist()) for record in (mix.dequeue() for _ in range(4))]
    assert got == [sent["a"][0], sent["b"][0], sent["a"][1], sent["b"][1]]


@pytest.mark.every_store
def test_an_empty_input_is_waited_for_and_named_until_it_gives_or_loses_its_weight(client, container, http):
    queues = filled(client, container, [50, 0, 0], close=False)
    mix = client.create_mix("train", {"web": 1, "code": 1, "math": 0}, container=container)
    assert take(mix, 1) == [0]
    until(lambda: mix.mix_info().inputs[1].awaited)
    named = "the mix waits for its input 'code'"
    until(lambda: named in http("POST", "train/dequeue?timeout=0").json["detail"])
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(take, mix, 2)
        until(lambda: named in json.dumps(http("GET", "train/status").json) and mix.info().waiters)
        queues[1].enqueue_many(records_of([STRIDE]))
        assert waiting.result() == [STRIDE, 1]
    mix.set_weights({"web": 1, "code": 0, "math": 0})
    assert take(mix, 48) == labels_of(0, 50, start=2)
    mix.close()
    until(lambda: mix.mix_info().state == "stopped")
    assert consumers(queues) == []


@pytest.mark.parametrize(
    ("spoil", "cause"), [(lambda queue: queue.close(error="no disk"), "no disk"), (bf.Queue.delete, "deleted")]
)
def test_an_input_that_fails_ends_the_mix_with_its_name(client, container, spoil, cause):
    web, code, math = filled(client, container, [50, 2, 50], close=False)
    mix = client.create_mix("train", {"web": 1, "code": 1, "math": 1}, container=container, until="all")
    assert len(take(mix, 7)) == 7
    spoil(code)
    with pytest.raises(errors.ProducerFailed, match=f"input 'code'.*{cause}"):
        mix.dequeue()
    assert (mix.mix_info().state, web.size(), math.size(), consumers([web, math])) == ("failed", 47, 48, [])


@pytest.mark.every_store
@pytest.mark.parametrize("route", ["mixes", "queues"])
def test_deleting_returns_what_was_held(client, container, http, route):
    queues, left = filled(client, container, [200] * 3), lists([200] * 3)
    mix = client.create_mix("train", WEIGHTS, container=container, by="tokens", capacity=30)
    until(lambda: mix.size() == 30)
    assert http("DELETE", f"/v1/{route}/train?container={container}").status == 204
    model(left, [0.7, 0.2, 0.1], 30)
    assert consumers(queues) == [] and [drain(queue) for queue in queues] == left
    assert (len(client.list_queues(container=container)), client.list_mixes(container=container)) == (3, [])


def test_an_endless_input_is_taken_no_further_than_the_default_capacity(client, container):
    web = client.create_queue("web", container=container, components=NUMBER, keep=True)
    web.enqueue_many({"x": np.arange(10_000)})
    web.close()
    mix = client.create_mix("train", {web.subscribe("m", epochs=None): 1}, container=container)
    until(lambda: mix.info().waiters)
    assert until(lambda: mix.size() == 2**15) and mix.mix_info().records == 2**15


def test_a_refusal_names_its_cause_and_changes_nothing(client, container):
    queues = filled(client, container, [3, 3, 3], close=False)
    create = lambda name, **spec: client.create_queue(name, container=container, **spec)  # noqa: E731
    queues += [
        create("wide", components=[bf.Component("tokens", "int64", [-1]), TOKENS[1]]),
        create("other", components=[TOKENS[0], *NUMBER]),
        create("used", components=TOKENS, capacity=2**15),
    ]
    queues[-1].enqueue_many(records_of([0]))
    declared = create("declared", components=TOKENS, subscriptions=["s"])
    for name, weights, spec, cause in [
        ("m", {"web": 1, "wide": 1}, {}, "input 'wide' differ from 'web'.*'tokens', dtype is 'int64', not 'int32'"),
        ("m", {"web": 1, "other": 1}, {}, r"lacks \['label'\], and it also has \['x'\]"),
        ("m", {"web": 1, "nope": 1}, {}, "input 'nope': there is no queue"),
        ("m", {"web/nope": 1}, {}, "input 'web'.*no subscription 'nope'"),
        ("m", {"web": 1, "declared": 1}, {}, "input 'declared'.*through a subscription"),
        ("m", {declared.subscribe("brief", lease=60): 1}, {}, "has a lease"),
        ("m", {"web": 1, queues[0]: 1}, {}, "given 2 times"),
        ("m", {}, {}, "weight above 0"),
        ("m", {"web": 0}, {}, "weight above 0"),
        *[("m", {"web": bad}, {}, "weight") for bad in (-1, float("nan"), float("inf"), "1", True, None)],
        ("m", ["web"], {}, "a weight for each input"),
        ("m", {f"q{number}": 1 for number in range(65)}, {}, "65 inputs are over the limit of 64"),
        ("m", WEIGHTS, {"by": "label"}, r"by='label' is not.*\['tokens'\]"),
        ("m", WEIGHTS, {"until": "last"}, "until"),
        ("m", WEIGHTS, {"tag": "label"}, "tag='label'"),
        ("m", WEIGHTS, {"producers": 2}, "producers cannot be given"),
        ("m", WEIGHTS, {"capacty": 2}, "capacty: is not a known field"),
        ("web", WEIGHTS, {}, "would feed itself: web <- web"),
        ("wide", WEIGHTS, {}, "queue 'wide' exists"),
        ("used", WEIGHTS, {}, "queue 'used' exists, and is not a mix"),
    ]:
        with pytest.raises(errors.BatchfeedError, match=cause):
            client.create_mix(name, weights, container=container, **spec)
    assert (consumers(queues), len(client.list_queues(container=container))) == ([], 7)
    assert client.list_mixes(container=container) == []

    mix = client.create_mix("m", {"web": 1, "code": 1}, container=container)
    with pytest.raises(errors.InvalidArgument, match="web <- m <- web"):
        client.create_mix("web", {mix: 1}, container=container)
    with pytest.raises(errors.InvalidArgument, match=r"each of the inputs \['web', 'code'\]"):
        mix.set_weights({"web": 1})
    mix.set_weights({"web": 2, "code": 1})
    for weights in ({"web": 1, "code": 1}, {"web": 2, "code": 1}):
        assert client.create_mix("m", weights, container=container).mix_info().inputs[0].weight == 2
    with pytest.raises(errors.SpecMismatch, match="until is 'first', not 'all'"):
        client.create_mix("m", {"web": 1, "code": 1}, container=container, until="all")


def test_roles_the_limit_and_a_kill(own_server, tmp_path):
    tokens = {role: role * 8 for role in ("produce", "consume", "admin")}
    tables = [f'[[tokens]]\ntoken = "{key}"\nroles = ["{role}"]\ncontainers = ["*"]\n' for role, key in tokens.items()]
    (tmp_path / "tokens.toml").write_text("".join(tables))
    server = own_server("--token-file", str(tmp_path / "tokens.toml"), "--limit", "mixes=1")
    producer, trainer = (bf.Client(server.url, token=tokens[role]) for role in ("produce", "consume"))
    with producer, trainer:
        filled(producer, None, [300] * 3)
        with pytest.raises(errors.PermissionDenied, match="needs the role consume"):
            producer.create_mix("train", WEIGHTS)
        producer.create_queue("theirs", components=TOKENS, capacity=2**15)
        with pytest.raises(errors.SpecMismatch, match="is not a mix"):
            trainer.create_mix("theirs", WEIGHTS)
        mix = trainer.create_mix("train", WEIGHTS, by="tokens", capacity=60)
        with pytest.raises(errors.ResourceExhausted, match="mixes=1"):
            trainer.create_mix("second", WEIGHTS)
        for call in (mix.delete, lambda: producer.mix("train").set_weights(WEIGHTS)):
            with pytest.raises(errors.PermissionDenied):
                call()
        got = take(mix, 50)
        server.kill_and_restart()
        assert got + drain(mix) == model(lists([300] * 3), [0.7, 0.2, 0.1])


def test_another_server_goes_on_when_the_one_that_runs_it_is_killed(own_server, valkey, container):
    first, second = (own_server("--store", valkey.url, data_dir=None) for _ in range(2))
    with bf.Client(first.url) as one, bf.Client(second.url) as other:
        filled(other, container, [300] * 3)
        with ThreadPoolExecutor() as pool:  # As ranks do.
            create = lambda client: client.create_mix("train", WEIGHTS, container=container, by="tokens", capacity=60)  # noqa: E731
            mixes = list(pool.map(create, [one, other]))
        until(lambda: mixes[1].size() == 60)
        assert len(consumers([other.queue("web", container=container)])) == 1
        mixes[1].delete()
        create(one)
        got = take(mix := other.mix("train", container=container), 50)
        until(lambda: mix.size() == 60)
        first.stop(signal.SIGKILL)
        mix.set_weights({"web": 1, "code": 1, "math": 1})
        model(left := lists([300] * 3), [0.7, 0.2, 0.1], 60)
        assert got + drain(mix) == model(left, [0.7, 0.2, 0.1], 110) + model(left, [1, 1, 1])
        other.delete_container(container)


def test_the_commands(server, client, container):
    def run(*arguments):
        environment = clean_environment(BATCHFEED_URL=server.url, BATCHFEED_CONTAINER=container)
        command = [sys.executable, "-m", "batchfeed", "mix", *arguments]
        done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
        return done.stdout + done.stderr

    filled(client, container, [5, 0, 0], close=False)
    assert "'web' is not INPUT=WEIGHT" in run("create", "m", "web")
    mix = client.create_mix("m", {"web": 1, "code": 1}, container=container)
    until(lambda: mix.mix_info().inputs[1].awaited)
    assert run("show", "m").splitlines()[-1].split() == ["code", "1", "50.0%", "0.0%", "0", "0", "1", "waited", "for"]
    assert json.loads(run("weights", "m", "web=3", "code=1", "--json"))["inputs"][0]["share"] == 0.75
    for name in "ab":
        (queue := client.create_queue(name, container=container, components=NUMBER)).enqueue_many({"x": range(6)})
        queue.close()
    list(client.create_mix("done", {"a": 3, "b": 1}, container=container).batches(8))
    rows = [line.split()[:4] for line in run("show", "done").splitlines()[2:]]
    assert rows == [["a", "3", "-", "75.0%"], ["b", "1", "-", "25.0%"]]


def test_a_plain_queue_of_its_name_and_a_bad_weight_are_named(client, container):
    filled(client, container, [0, 0, 0])
    with pytest.raises(errors.SpecMismatch, match="'math' exists, and is not a mix"):
        client.create_mix("math", {"web": 1, "code": 1}, container=container)
    with pytest.raises(errors.InvalidArgument, match="equal to 0, for the input 'code'"):
        client.create_mix("m", {"web": 1, "code": -1}, container=container)


def test_an_in_process_queue_is_not_taken_for_the_servers_queue_of_its_name(client, container):
    filled(client, container, [3, 0, 0])
    local = bf.FIFOQueue(TOKENS, container=container, shared_name="web")
    with pytest.raises(errors.InvalidArgument, match="lives in this process"):
        client.create_mix("m", {local: 1}, container=container)
    assert client.list_mixes(container=container) == []


def test_the_benchmark_runs():
    command = [sys.executable, "-m", "benchmarks.mixes", "--runs", "1", "--scale", "0.05"]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert (done.returncode, len(done.stdout.splitlines())) == (0, 4), done.stderr
