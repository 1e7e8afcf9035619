"""Damaged safetensors bodies are refused cleanly, or give sound records. FUZZ_SCALE=20 tries 20 times as many."""

import json
import os
import random

import numpy as np
import pytest
import safetensors as official

import batchfeed as bf
from batchfeed.errors import InvalidArgument
from batchfeed.records.convert import from_records
from batchfeed.schema.queue import resolve_components
from batchfeed.wire import binary_records, safetensors

ROUNDS = 1500 * int(os.environ.get("FUZZ_SCALE", "1"))
EDGES = [0, 1, 2, 3, 8, -1, 127, 2**20 + 1, 2**31 - 1, 2**31, 2**32, 2**58, 2**62, 2**63 - 1, -(2**63)]
ODDITIES = [*EDGES, 2**64, 1.0, 1e300, True, None, "", "I64", "U8", "F8_E4M3", [], [[]], [0] * 70, {}]
SAMPLES = {
    "tokens": ("int32", [-1], [[1, 2, 3], [], [4]]),
    "image": ("bfloat16", [-1, 2, -1], [np.ones((2, 2, 3)), np.ones((1, 2, 1))]),
    "flags": ("bool", [2], [[True, False], [False, False]]),
    "any_rank": ("uint8", None, [1, [[1, 2]], [3]]),
    "bytes": ("string", [], [b"ab", b"", b"\xff"]),
    "words": ("text", [-1], [["é", "bc"], ["日本"]]),
    "table": ("text", [-1, -1], [[["a", "b"]], [["c"], ["d"]]]),
}


def joined(pieces):
    return b"".join(pieces)


def with_other_bytes(tensors, chance):
    file = bytearray(joined(safetensors.write(tensors)))
    for _ in range(chance.randint(1, 3)):
        at = chance.randrange(len(file) + 1)
        file[at : at + chance.choice([0, 1, 1, 1, 8, len(file)])] = chance.randbytes(chance.choice([0, 1, 1, 1, 8]))
    return bytes(file)


def with_another_header(tensors, chance):
    file = joined(safetensors.write(tensors))
    end = 8 + int.from_bytes(file[:8], "little")
    header = json.loads(file[8:end]) | {"__metadata__": {"a": "b"}}
    holder = header
    while isinstance(
        holder[key := chance.choice([*holder] if isinstance(holder, dict) else range(len(holder)))], dict | list
    ):
        if not holder[key] or chance.random() < 0.2:
            break
        holder = holder[key]
    holder[key] = chance.choice(ODDITIES)
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + file[end:]


def with_other_tensors(tensors, chance):
    """A well-formed file, whose lengths, sizes, shapes or dtypes lie."""
    tensors = dict(tensors)
    for name in chance.choices([*tensors], k=chance.randint(1, 3)):
        array, change = tensors[name].copy(), chance.randrange(5)
        if change < 2 and array.size:
            array.flat[chance.randrange(array.size)] = np.array(chance.choice(EDGES)).astype(array.dtype)
        elif change == 2:
            array = np.resize(array, [chance.randrange(4) for _ in range(chance.randrange(5))])
        elif change == 3:
            array = np.empty(chance.sample([0, chance.choice(EDGES[:5] + EDGES[6:11]), 2], 3), array.dtype)
        else:
            with np.errstate(all="ignore"):
                array = array.astype(chance.choice([np.uint64, np.int8, np.float32, bool]))
        tensors[name] = array
    return joined(safetensors.write(tensors))


def decode(components, file):
    return binary_records.from_tensors(components, safetensors.read(np.frombuffer(file, np.uint8))[0])


@pytest.mark.parametrize("name", SAMPLES)
def test_a_damaged_body_is_refused_or_sound(name):
    dtype, shape, values = SAMPLES[name]
    components = resolve_components(bf.QueueSpec(components=[bf.Component(name, dtype, shape)]))
    whole = joined(
        safetensors.write(binary_records.to_tensors(from_records(components, [[value] for value in values])))
    )
    tensors, chance, accepted = safetensors.read(np.frombuffer(whole, np.uint8))[0], random.Random(name), 0
    for _ in range(ROUNDS):
        file = chance.choice([with_other_bytes, with_another_header, with_other_tensors])(tensors, chance)
        try:
            records = decode(components, file)
        except InvalidArgument:
            continue
        accepted += 1
        official.deserialize(file)
        assert records.nbytes <= 8 * len(file)
        assert records.sizes().sum() == records.nbytes
        if len(records) < 1000:
            assert len(records.columns[0].arrays()) == len(records)
        again = decode(components, joined(safetensors.write(binary_records.to_tensors(records))))
        assert joined(again.columns[0].values.buffers()) == joined(records.columns[0].values.buffers())
    assert 0 < accepted < ROUNDS / 2
