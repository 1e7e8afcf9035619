import gzip

import batchfeed as bf
from batchfeed.formats.tfrecord.frames import frame

TFRECORD = {"Content_Type": "application/x-tfrecord"}
FEATURES = {
    "ids": {"kind": "VarLenFeature", "dtype": "int64"},
    "y": {"kind": "FixedLenFeature", "dtype": "int64", "shape": [], "default_value": -1},
}


def body(*examples):
    return b"".join(frame(bf.make_example(example)) for example in examples)


def test_examples_go_in_and_come_out_padded_or_sparse(http):
    assert [http("PUT", "q", {"features": FEATURES}).status for _ in range(2)] == [201, 200]
    data = body({"ids": [5, 6], "y": 1}, {"ids": [7]})
    for sent in (data, gzip.compress(data)):
        assert http("POST", "q/enqueue", sent, **TFRECORD).json == {"accepted": 2}
    assert http("POST", "q/enqueue", b"", **TFRECORD).json == {"accepted": 0}
    assert http("POST", "q/dequeue?n=2").json["batch"] == {"ids": [[5, 6], [7, 0]], "y": [1, -1]}
    sparse = http("POST", "q/dequeue?n=2&layout=sparse").json["batch"]["ids"]
    assert sparse == {"indices": [[0, 0], [0, 1], [1, 0]], "values": [5, 6, 7], "dense_shape": [2, 2]}


def test_a_large_body_keeps_its_order_and_a_fault_in_it_refuses_it_all(http, client, container):
    features = {"y": bf.FixedLenFeature([], "int64"), "text": bf.VarLenFeature("string")}
    queue = client.create_queue("q", container=container, features=features)
    data = body(*({"y": n, "text": ["x" * 5000, str(n)]} for n in range(500)))
    wrong = http("POST", "q/enqueue", data + body({"y": "one"}), **TFRECORD)
    assert (wrong.problem, wrong.json["record"], wrong.json["offset"]) == ((400, "invalid_argument"), 500, len(data))
    cut = http("POST", "q/enqueue", data + data[:5], **TFRECORD)
    assert (cut.problem, cut.json["offset"], queue.size()) == ((422, "data_loss"), len(data), 0)
    http("POST", "q/enqueue", data, **TFRECORD)
    batch = queue.dequeue_many(500)
    assert batch["y"].tolist() == list(map(int, batch["text"][:, 1])) == list(range(500))


def test_a_bomb_of_sound_records_is_refused(http):
    http("PUT", "q", {"features": FEATURES})
    bomb = gzip.compress(body({"unused": bytes(2**22)})) * 200
    assert http("POST", "q/enqueue", bomb, **TFRECORD).problem == (413, "too_large")


def test_empty_examples_cannot_fill_a_wide_queue_with_nothing(http):
    http("PUT", "q", {"features": {f"f{n}": FEATURES["ids"] for n in range(500)}})
    assert http("POST", "q/enqueue", frame(b"") * 50_000, **TFRECORD).problem == (413, "too_large")
