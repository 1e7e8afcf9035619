"""The peers' side of `benchmarks.examples`. It runs in their own Python, which need not have batchfeed.

For each line of JSON that it is sent, it makes one pass over a file and answers with a line. Each peer needs its own
process, since both register TensorFlow's protobuf messages.
"""

import json
import sys
import time
from collections.abc import Iterator
from typing import Any

Totals = tuple[int, int]  # How many records and values were parsed.


def tensorflow(path: str, dtype: str, batch_size: int, tuned: bool = False) -> Iterator[Totals]:
    import tensorflow as tf

    features = {"values": tf.io.VarLenFeature(dtype), "number": tf.io.FixedLenFeature([], "int64")}
    batches = tf.data.TFRecordDataset(path, buffer_size=2**20).batch(batch_size)
    parsed = batches.map(lambda batch: tf.io.parse_example(batch, features), tf.data.AUTOTUNE if tuned else None)
    for batch in parsed.prefetch(tf.data.AUTOTUNE) if tuned else parsed:
        yield len(batch["number"].numpy()), len(batch["values"].values.numpy())


def tensorflow_tuned(path: str, dtype: str, batch_size: int) -> Iterator[Totals]:
    return tensorflow(path, dtype, batch_size, tuned=True)


def package(path: str, dtype: str, batch_size: int) -> Iterator[Totals]:
    """It gives single records, and checks no checksum."""
    import tfrecord

    description = {"values": {"int64": "int", "float32": "float"}[dtype], "number": "int"}
    for record in tfrecord.tfrecord_loader(path, None, description):
        yield 1, len(record["values"])


def run(reader: str, **options: Any) -> dict[str, Any]:
    began, cpu_began = time.perf_counter(), time.process_time()
    records = values = 0
    for count, size in globals()[reader](**options):
        records, values = records + count, values + size
    return {"seconds": time.perf_counter() - began, "cpu": time.process_time() - cpu_began, "totals": [records, values]}


if __name__ == "__main__":
    for line in sys.stdin:
        print(json.dumps(run(**json.loads(line))), flush=True)
