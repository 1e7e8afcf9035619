import json
import re
import struct

import ml_dtypes
import numpy as np
import pytest
import safetensors
import safetensors.numpy

import batchfeed as bf
from batchfeed.server.app import ROUTES
from tests.support.http import SAFETENSORS
from tests.support.staging import TOKENS, until

SPEC = {"components": [component.model_dump() for component in TOKENS]}
RECORDS = {"records": [{"tokens": [5, 6, 7], "label": 1}, [[8], 0]]}
PADDED = {"tokens": [[5, 6, 7], [8, 0, 0]], "label": [1, 0]}


@pytest.fixture
def queue(create):
    return create(TOKENS)


def test_create_attach_and_mismatch(http):
    created, attached = http("PUT", "q", SPEC), http("PUT", "q", SPEC)
    assert (created.status, attached.status, attached.json) == (201, 200, created.json)
    seeds = {key: created.json["spec"][key] for key in ("seed", "seed2")}
    assert seeds["seed"] != 0
    assert http("PUT", "q", SPEC | seeds).status == http("PUT", "q", created.json["spec"]).status == 200
    mismatch = http("PUT", "q", SPEC | {"capacity": 5, "seed": -1, "seed2": seeds["seed2"]})
    assert (mismatch.problem, mismatch.json["fields"]) == ((409, "spec_mismatch"), ["capacity", "seed"])


def test_post_names_the_queue_in_the_body_and_containers_keep_queues_apart(http, container):
    body = {"component_types": ["int32"], "shapes": [[-1]], "container": container}
    names = [http("POST", "/v1/queues", body | {"shared_name": name}).json["name"] for name in ("", "", "q", "q")]
    listed = http("GET", f"/v1/queues?container={container}").json["queues"]
    assert [queue["name"] for queue in listed] == sorted(set(names))
    assert len(listed) == 3
    assert http("DELETE", f"/v1/containers/{container}x").status == 204
    assert http("GET", "q").status == 200
    assert http("DELETE", f"/v1/containers/{container}").status == 204
    assert http("GET", "q").problem == (404, "not_found")


def test_json_layouts(http, queue):
    assert http("POST", "q/enqueue", RECORDS, Content_Type="application/x-www-form-urlencoded").json == {"accepted": 2}
    assert http("GET", "q/peek?layout=ragged").json["batch"] == {"tokens": [[5, 6, 7], [8]], "label": [1, 0]}
    assert http("GET", "q/peek?layout=sparse").json["batch"]["tokens"] == {
        "indices": [[0, 0], [0, 1], [0, 2], [1, 0]],
        "values": [5, 6, 7, 8],
        "dense_shape": [2, 3],
    }
    assert http("POST", "q/dequeue?n=2&up_to=&layout=").json == {
        "count": 2,
        "ids": [0, 1],
        "batch": PADDED,
        "lengths": {"tokens": [3, 1]},
        "shapes": {"tokens": [2, 3], "label": [2]},
    }


def test_values_that_json_has_no_word_for(http, create):
    create([bf.Component("f", "float32", [-1]), bf.Component("s", "string"), bf.Component("u", "uint64")])
    record = {"f": ["nan", "inf", "-inf", 0.5], "s": {"b64": "/wA="}, "u": 2**64 - 1}
    http("POST", "q/enqueue", {"records": [record]})
    assert http("POST", "q/dequeue").json == {"id": 0, "record": record, "shapes": {"f": [4], "s": [], "u": []}}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_ndjson_as_editors_save_it(http, queue, encoding):
    lines = '{"tokens": [5, 6, 7], "label": 1}\r\n\r\n[[8], 0]'.encode(encoding)
    assert http("POST", "q/enqueue", lines, Content_Type="application/x-ndjson").json == {"accepted": 2}
    assert http("POST", "q/dequeue?n=2").json["batch"] == PADDED


def test_a_body_of_unknown_length(http, queue):
    lines = (b"[[%d], 0]\n" % number for number in range(3))
    assert http("POST", "q/enqueue", lines, Content_Type="application/x-ndjson").json == {"accepted": 3}


@pytest.mark.parametrize(
    "tokens",
    [np.array([5, 6, 7, 8], np.int32), np.array([[5, 6, 7, 9], [8, 9, 9, 9]], np.int32)],
    ids=["ragged", "padded"],
)
def test_the_official_safetensors_package_writes_and_reads_our_bodies(http, queue, tokens):
    body = safetensors.numpy.save({"tokens": tokens, "tokens:lengths": np.int32([3, 1]), "label": np.int64([1, 0])})
    assert http("POST", "q/enqueue", body, Content_Type=SAFETENSORS).json == {"accepted": 2}
    answer = http("POST", "q/dequeue?n=2", Accept=SAFETENSORS)
    assert answer.headers["content-type"] == SAFETENSORS
    tensors = {name: tensor.tolist() for name, tensor in safetensors.numpy.load(answer.body).items()}
    assert tensors == PADDED | {"tokens:lengths": [3, 1], ":ids": [0, 1]}


def test_bfloat16_and_strings_as_the_official_package_sees_them(http, create):
    create([bf.Component("b", "bfloat16"), bf.Component("s", "text")]).enqueue_many({"b": [1.5, -2], "s": ["é", "abc"]})
    tensors = dict(safetensors.deserialize(http("POST", "q/dequeue?n=2", Accept=SAFETENSORS).body))
    assert tensors["b"]["dtype"] == "BF16"
    assert np.frombuffer(tensors["b"]["data"], ml_dtypes.bfloat16).tolist() == [1.5, -2]
    assert (tensors["s"]["data"], tensors["s:sizes"]["data"]) == ("éabc".encode(), struct.pack("<2q", 2, 3))


def tensors(**changes):
    good = {"tokens": np.int32([5, 6]), "tokens:lengths": np.int64([2]), "label": np.int64([1])}
    changed = good | {name.replace("_", ":"): value for name, value in changes.items()}
    return safetensors.numpy.save({name: value for name, value in changed.items() if value is not None})


def header(entries, data=b""):
    text = json.dumps(entries).encode()
    return struct.pack("<Q", len(text)) + text + data


@pytest.mark.parametrize(
    ("content_type", "body", "message"),
    [
        (None, b"", "not valid JSON"),
        (None, b"\xff", "not valid JSON"),
        (None, b'{"records": [[[NaN], 0]]}', '"nan"'),
        (None, b"[[[1], 0]]", '{"records": [...]}'),
        (None, b'{"records": [[[1], 0], [[1.5], 0]]}', "record 1, component 'tokens': 1.5 does not fit int32"),
        (None, b'{"records": [[[1], -9223372036854775809]]}', "does not fit int64"),
        (None, b'{"records": [[{"shape": [2], "values": [1]}, 0]]}', "1 values do not fill"),
        (None, b'{"records": [[%s, 0]]}' % (b"[" * 40 + b"]" * 40), "nested deeper"),
        ("application/x-ndjson", b"[[1], 0]\n\n{", "line 3"),
        ("application/x-ndjson", b"[[1], 0]\n\n[[1], 0.5]", "0.5 does not fit int64 (line 3)"),
        ("application/x-ndjson", b"[\n[[1], 0]\n]", "each line must be a whole record"),
        (None, b"[[1], 0]\n[[1], 0]", "application/x-ndjson"),
        (SAFETENSORS, b"", "not a safetensors file"),
        (SAFETENSORS, b"\xff" * 9, "not a safetensors file"),
        (SAFETENSORS, tensors()[:-1], "does not fit bytes"),
        (SAFETENSORS, tensors() + b"\0", "follow its last tensor"),
        (SAFETENSORS, header([]), "not an object"),
        (SAFETENSORS, header({"a": {"dtype": "C64", "shape": [0], "data_offsets": [0, 0]}}), "unsupported dtype"),
        (SAFETENSORS, header({"a": {"dtype": "U8", "shape": [0, 2**62, 9], "data_offsets": [0, 0]}}), "impossible"),
        (
            SAFETENSORS,
            header({"tokens": {"dtype": "I32", "shape": [2**40, 0], "data_offsets": [0, 0]}}),
            "empty records",
        ),
        (SAFETENSORS, tensors(label=None), "'label' is missing"),
        (SAFETENSORS, tensors(other=np.int8([1])), "'other' is unknown"),
        (SAFETENSORS, tensors(tokens=np.int64([5, 6])), "component 'tokens': dtype is int64, not int32"),
        (SAFETENSORS, tensors(tokens_lengths=None), "flat with 'tokens:lengths'"),
        (SAFETENSORS, tensors(tokens_lengths=np.int64([3])), "call for 3"),
        (SAFETENSORS, tensors(tokens_lengths=np.int64([3, -1])), "record 1, component 'tokens'"),
        (SAFETENSORS, tensors(tokens_lengths=np.float32([2])), "must be integers"),
        (SAFETENSORS, tensors(tokens=np.int32([[5]])), "exceed the shape"),
        (SAFETENSORS, tensors(label=np.int64([1, 2])), "has 2 records"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_body_names_its_cause_and_changes_nothing(http, queue, content_type, body, message):
    answer = http("POST", "q/enqueue", body, **({"Content_Type": content_type} if content_type else {}))
    assert answer.problem == (400, "invalid_argument")
    assert message in answer.json["detail"]
    assert queue.info().counters.enqueued == 0


def test_binary_text_must_be_utf8_in_each_element(http, create):
    create([bf.Component("s", "text")])
    body = safetensors.numpy.save({"s": np.frombuffer("aé".encode(), np.uint8), "s:sizes": np.int64([2, 1])})
    assert "valid UTF-8" in http("POST", "q/enqueue", body, Content_Type=SAFETENSORS).json["detail"]


@pytest.mark.parametrize(
    ("request_line", "headers", "problem"),
    [
        ("POST /v1/queues/q/dequeue?container", {}, (400, "invalid_argument")),
        ("POST q/dequeue?n=-1", {}, (400, "invalid_argument")),
        ("POST q/dequeue?n=1&timeout=nan", {}, (400, "invalid_argument")),
        ("POST q/dequeue?n=1&timeout=301", {}, (400, "invalid_argument")),
        ("POST q/dequeue?n=1&upto=1", {}, (400, "invalid_argument")),
        ("POST q/dequeue?%ff=%ff&self=1", {}, (400, "invalid_argument")),
        ("POST q/dequeue?n=9&timeout=0", {}, (408, "deadline_exceeded")),
        ("POST q/dequeue?incarnation=old", {}, (404, "not_found")),
        ("POST q/enqueue?producer=p", {}, (400, "invalid_argument")),
        ("POST q/enqueue", {"Content_Type": "text/csv"}, (415, "unsupported_media_type")),
        ("POST q/enqueue", {"Content_Encoding": "gzip"}, (415, "unsupported_media_type")),
        ("POST q/enqueue", {"Content_Length": str(2**40)}, (413, "too_large")),
        ("GET q/dequeue", {}, (405, "invalid_argument")),
        ("GET _q", {}, (400, "invalid_argument")),
        ("GET q%0A", {}, (400, "invalid_argument")),
        ("GET q/consumers/nobody", {}, (404, "not_found")),
        ("GET /v1/queues?container=a/b", {}, (400, "invalid_argument")),
        ("GET /v2/%1b", {}, (404, "not_found")),
    ],
)
def test_a_bad_request_is_a_problem_document(http, queue, request_line, headers, problem):
    queue.enqueue([[1], 0])
    assert http(*request_line.split(), **headers).problem == problem
    assert queue.size() == 1


def test_a_wrong_method_is_told_the_right_ones(http, queue):
    answer = http("PATCH", "q")
    assert (answer.problem, answer.headers["allow"]) == ((405, "invalid_argument"), "PUT, GET, DELETE")
    assert (http("HEAD", "q").status, http("HEAD", "q/dequeue").status) == (200, 405)


def test_every_route_refuses_an_unknown_parameter(http):
    for route in ROUTES:
        answer = http(route.method, re.sub(r"{\w+}", "q", route.path) + "?contianer=a")
        assert (answer.problem, "contianer" in answer.json["detail"]) == ((400, "invalid_argument"), True), route.path


def test_options_in_a_dequeues_body_are_not_ignored(http, queue):
    queue.enqueue([[1], 0])
    assert "in the query" in http("POST", "q/dequeue", {"n": 5}).json["detail"]


def test_records_stay_when_their_answer_cannot_be_built(http, create):
    queue = create([bf.Component("v", "int8", [-1, -1])])
    queue.enqueue([np.zeros((2**29, 0), np.int8)])
    assert http("POST", "q/dequeue").problem == (413, "too_large")
    assert queue.dequeue()["v"].shape == (2**29, 0)


def test_peek_leaves_the_random_stream_alone(http, client, container):
    orders = []
    for name in ("peeked", "left"):
        queue = client.create_queue(name, container=container, kind="random_shuffle", seed=3, components=TOKENS)
        queue.enqueue_many([[[1], label] for label in range(50)])
        if name == "peeked":
            assert http("GET", "peeked/peek?n=20").json["count"] == 20
        orders.append(queue.dequeue_many(50).ids.tolist())
    assert orders[0] == orders[1] != sorted(orders[0])


@pytest.mark.parametrize("body", [None, b"{}" + b" " * 200_000])
def test_a_caller_that_disconnects_while_waiting_takes_nothing(http, queue, body):
    connection = http.begin("POST", "q/dequeue?n=2", body)
    until(lambda: queue.info().waiters)
    connection.close()
    until(lambda: not queue.info().waiters)
    http("POST", "q/enqueue", RECORDS)
    assert queue.size() == 2


def test_a_producer_that_disconnects_while_waiting_adds_no_more(http, create):
    queue = create(TOKENS, capacity=1)
    connection = http.begin("POST", "q/enqueue", RECORDS)
    until(lambda: queue.info().waiters)
    connection.close()
    until(lambda: not queue.info().waiters)
    queue.dequeue()
    assert queue.size() == 0


def test_partial_enqueues_and_the_end_carry_their_counts(http, create):
    create(TOKENS, capacity=1)
    partly = http("POST", "q/enqueue?timeout=0&producer=p&offset=0", RECORDS)
    assert (partly.problem, partly.json["accepted"], partly.json["next_offset"]) == ((409, "partly_accepted"), 1, 1)
    assert http("POST", "q/close").json["closed"]
    assert http("POST", "q/enqueue", RECORDS).json["accepted"] == 0
    end = http("POST", "q/dequeue?n=2")
    assert (end.problem, end.json["remaining"]) == ((410, "out_of_range"), 1)
    http("POST", "q/close", {"error": "bad\x1b[2Jshard"})
    assert http("POST", "q/dequeue?n=2&up_to").json["count"] == 1
    failed = http("POST", "q/dequeue")
    assert (failed.problem, failed.json["error"]) == ((410, "producer_failed"), "bad\x1b[2Jshard")
    assert "\x1b" not in failed.json["detail"]


def test_a_consumer_over_plain_http(http, queue):
    queue.enqueue_many([[[label] * label, label] for label in range(1, 6)])
    queue.close()
    consumer = http("PUT", "q/consumers/c", {"n": 2, "world_size": 2}).json
    seat = f"generation={consumer['generation']}&rank=1"
    first = safetensors.numpy.load(http("POST", f"q/consumers/c/fetch?{seat}&step=0", Accept=SAFETENSORS).body)
    assert first["tokens"].tolist() == [[3, 3, 3, 0], [4, 4, 4, 4]]
    [last] = http("POST", f"q/consumers/c/fetch?{seat}&step=1&ack_before=1").json["steps"]
    assert (last["step"], last["ids"], last["batch"]["tokens"]) == (1, [-1, -1], [[0], [0]])
    state = {"incarnation": consumer["incarnation"], "consumer": "c", "generation": consumer["generation"], "step": 1}
    resumed = http("POST", "q/consumers/c/resume", {"state": state, "world_size": 1}).json
    assert http("POST", f"q/consumers/c/ack?{seat}").problem == (409, "consumer_expired")
    [step] = http("POST", f"q/consumers/c/fetch?generation={resumed['generation']}&step=1").json["steps"]
    assert step["batch"]["label"] == [5]
    assert http("DELETE", "q/consumers/c").status == 204
    assert queue.size() == 1


def test_ids_in_an_enqueue_are_ignored(http, create):
    create(TOKENS, capacity=1)
    body = tensors(tokens_lengths=np.int64([1, 1]), label=np.int64([1, 2]), _ids=np.array(7))
    assert http("POST", "q/enqueue?timeout=0", body, Content_Type=SAFETENSORS).problem == (409, "partly_accepted")
    assert http("POST", "q/dequeue").json["id"] == 0


def test_a_last_batch_is_not_filled_up_without_bound(http, create):
    queue = create([bf.Component("x", "float32", [1024])])
    queue.enqueue([np.zeros(1024)])
    queue.close()
    assert http("PUT", "q/consumers/c", {"batch_size": 2**20, "last": "pad", "layout": "ragged"}).status == 201
    assert http("POST", "q/consumers/c/fetch?generation=1&step=0").problem == (413, "too_large")


def test_strings_of_the_highest_rank(create):
    queue = create([bf.Component("s", "text", [1] * 32)])
    queue.enqueue([np.full([1] * 32, "a")])
    assert queue.peek()["s"].item() == "a"
