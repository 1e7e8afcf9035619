import json
import re
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

import batchfeed as bf
from batchfeed.server import metrics
from tests.support.http import Http
from tests.support.staging import NUMBER, TOKENS, until

ROOT = Path(__file__).parents[2]


def samples(http, query=""):
    answer = http("GET", f"/metrics{query}")
    assert answer.headers["content-type"].startswith("text/plain")
    return [sample for family in text_string_to_metric_families(answer.body.decode()) for sample in family.samples]


def of_queue(http):
    found = samples(http, f"?container={http.container}")
    return {each.name.removeprefix("batchfeed_"): each.value for each in found if each.labels.get("queue") == "q"}


@pytest.mark.every_store
def test_a_queues_metrics_follow_what_happens(http, create):
    queue = create(TOKENS, capacity=10)
    queue.enqueue_many({"tokens": [[1], [1, 2, 3], [1, 2], [1, 2]], "label": range(4)})
    queue.dequeue_many(2)
    for _ in queue.batches(2):
        break
    expected = {
        "queue_ready_records": 2,
        "queue_bytes": 32,
        "queue_capacity_records": 10,
        "queue_enqueued_records_total": 4,
        "queue_acknowledged_records_total": 2,
        "queue_returned_records_total": 2,
        "delivered_records_total": 4,
        "sampled_real_elements_total": 8,
        "sampled_batch_elements_total": 10,
        "blocked_seconds_total": 0,
    }
    assert of_queue(http).items() >= expected.items()


def test_a_wait_shows_before_it_ends(http, create):
    queue = create()
    waiting = http.begin("POST", "q/dequeue")
    until(lambda: queue.info().waiters)
    first, second = of_queue(http), of_queue(http)
    assert first["waiting_trainers"] == 1
    assert 0 < first["starved_seconds_total"] < second["starved_seconds_total"]
    queue.enqueue([1])
    http.finish(waiting)
    assert of_queue(http)["starved_seconds_total"] == of_queue(http)["starved_seconds_total"]


def test_labels_are_bounded_and_the_overview_is_too(own_server):
    server = own_server()
    http = Http(server.port, "default")
    with bf.Client(server.url) as client:
        for _ in range(metrics.MAX_QUEUES):
            client.create_queue(components=NUMBER)
        client.create_queue("named", components=NUMBER).close(error="broke")
    for method, path in [("GET", "/made-up"), ("PATCH", "named"), ("GET", "absent")]:
        http(method, path)
    found = samples(http)
    requests = {tuple(each.labels.values()): each.value for each in found if each.name.endswith("seconds_count")}
    assert requests == {
        ("PUT", "/v1/queues/{name}", "201"): metrics.MAX_QUEUES + 1,
        ("POST", "/v1/queues/{name}/close", "200"): 1,
        ("GET", "/v1/queues/{name}", "404"): 1,
        ("other", "other", "404"): 1,
        ("other", "other", "405"): 1,
    }
    queues = {each.labels["queue"] for each in found if "queue" in each.labels}
    assert (len(queues), "named" in queues) == (metrics.MAX_QUEUES, True)
    status = http("GET", "/v1/status").json
    assert (len(status["queues"]), status["queue_count"]) == (100, metrics.MAX_QUEUES + 1)
    assert (status["queues"][0]["name"], status["troubled_count"]) == ("named", 1), "by its name it would be the last"
    assert [each["name"] for each in http("GET", "/v1/status?troubled=true").json["queues"]] == ["named"]
    assert [each.labels["queue"] for each in found if each.name.endswith("troubled") and each.value] == ["named"]


@pytest.mark.parametrize(("stated", "floors"), [(None, (0, 5)), (0, (0, None)), (3, (3, None))])
def test_the_default_floor_is_told_from_a_stated_one(http, create, stated, floors):
    create(kind="random_shuffle", capacity=10, min_after_dequeue=stated).enqueue_many({"x": range(10)})
    found = of_queue(http)
    assert (found["queue_floor_records"], found.get("queue_default_floor_records")) == floors


def test_the_dashboard_and_the_manual_name_only_metrics_that_are_served(http, client, create):
    create(kind="random_shuffle", capacity=1, max_bytes=100).subscribe("named")
    pacing = bf.Pacing(groups_per_version=1, max_lag=0)
    paced = client.create_queue("paced", container=http.container, components=NUMBER, pacing=pacing)
    with paced.reserve() as ticket:
        ticket.put({"x": [1]})
    with paced.batches(groups=1, consumer="run") as stream:
        next(stream)
    served = {each.name for each in samples(http, f"?container={http.container}")}
    dashboard = (ROOT / "docker/monitoring/grafana/dashboards/batchfeed.json").read_text()
    queries = [target["expr"] for panel in json.loads(dashboard)["panels"] for target in panel["targets"]]
    assert all(re.search(r"\b(batchfeed|process)_", query) for query in queries)
    assert set(re.findall(r"\b(?:batchfeed|process)_\w+", dashboard)) <= served
    ours = {re.sub("_(bucket|count|sum)$", "", name) for name in served if name.startswith("batchfeed_")}
    assert set(re.findall(r"\bbatchfeed_\w+", (ROOT / "docs/monitoring.md").read_text())) == ours


@pytest.mark.every_store
def test_named_subscriptions_have_series_of_their_own_and_generated_ones_have_none(http, create):
    def series(name):
        found = samples(http, f"?container={http.container}")
        own = [each for each in found if each.name == f"batchfeed_{name}"]
        return {tuple(sorted(each.labels.items() - place)): each.value for each in own}

    queue, place = create(keep=True), {("container", http.container), ("queue", "q")}
    queue.enqueue_many({"x": range(5)})
    queue.close()
    assert (series("queue_ready_records"), series("subscription_epoch")) == ({(): 5}, {})
    run, label = queue.subscribe("run", epochs=2), (("subscription", "run"),)
    run.dequeue_many(5), run.dequeue_many(2), queue.subscribe()
    assert series("queue_ready_records") == {(): 5, label: 3}
    assert series("delivered_records_total") == {(): 0, label: 7}
    assert series("subscription_epoch") == {(): 0, label: 1}
    assert series("subscription_cause") == {(("cause", "none"),): 1, (("cause", "none"), *label): 1}
    assert (series("queue_enqueued_records_total"), series("queue_subscriptions")) == ({(): 5}, {(): 2})
