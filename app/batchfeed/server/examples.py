"""The examples of the API's description. A test runs them in the order in which they are shown."""

from typing import Any

_WORDS = [{"name": "tokens", "dtype": "int32", "shape": [-1]}, {"name": "label", "dtype": "int64"}]
_PIXELS = {"name": "image", "dtype": "float32", "shape": [2, 2]}
_CENTRED = _PIXELS | {"data_preprocessing": [{"method": "featurewise_zero_center"}]}
_SENTENCES = [{"tokens": [5, 6, 7], "label": 1}, {"tokens": [8], "label": 0}, [[9, 9], 1], [[4], 0]]
_STATE = {"incarnation": "the-consumers-incarnation", "consumer": "run-7", "generation": 1, "step": 1}

# By tag, the value of each parameter that has an example.
_PARAMETERS: dict[str, dict[str, Any]] = {
    "queues": {"name": "sentences"},
    "records": {"name": "sentences", "n": 2},
    "inputs": {"name": "images"},
    "producers": {"name": "sentences", "id": "shard-1", "writer": "first-try"},
    "consumers": {"name": "sentences", "id": "run-7", "generation": 1, "step": 0, "before": 1},
    "subscriptions": {"name": "held-out", "id": "round-1"},
    "rollouts": {"name": "rollouts", "key": "prompt-1"},
    "readers": {"name": "next-file", "queue": "files"},
    "sources": {"name": "corpus"},
    "mixes": {"name": "blend"},
    "status": {"name": "sentences"},
}
# By route, its bodies. Where there are several, each is for the queue of that name.
_BODIES: dict[str, dict[str, Any]] = {
    "put_queue": {
        "sentences": {"kind": "random_shuffle", "capacity": 50000, "components": _WORDS},
        "images": {"components": [_CENTRED]},
        "files": {"component_types": ["string"], "shapes": [[]]},
        "rollouts": {"components": _WORDS, "pacing": {"groups_per_version": 2, "max_lag": 1}},
    },
    "post_queue": {"example": {"shared_name": "held-out", "components": _WORDS}},
    "enqueue": {"sentences": {"records": _SENTENCES}, "files": {"records": [["part-1.txt"]]}},
    "put_statistics": {"example": {"statistics": {"image": {"mean": 0.5}}}},
    "report_error": {"example": {"error": "OSError: no such file"}},
    "close": {"example": {}},
    "put_consumer": {"example": {"batch_size": 2}},
    "resume": {"example": {"state": _STATE}},
    "put_subscription": {"example": {"kind": "random_shuffle", "seed": 1}},
    "publish": {"example": {"version": 0}},
    "put_reader": {"example": {"kind": "identity"}},
    "restore_reader": {"example": {"spec": {"kind": "identity"}, "num_records_produced": 1}},
    "put_source": {"example": {"files": ["*.jsonl"], "queue": "loaded"}},
    "put_mix": {"example": {"inputs": [{"queue": "held-out", "weight": 1}], "by": "tokens"}},
    "put_weights": {"example": {"weights": {"held-out": 2}}},
}


def add_to(operation: dict[str, Any]) -> None:
    values, bodies = _PARAMETERS.get(operation["tags"][0], {}), _BODIES.get(operation["operationId"], {})
    for parameter in operation.get("parameters", ()):
        if parameter["name"] == "name" and len(bodies) > 1:
            parameter["examples"] = {name: {"value": name} for name in bodies}
        elif parameter["name"] in values:
            parameter["example"] = values[parameter["name"]]
    if bodies:
        named = {name: {"value": body} for name, body in bodies.items()}
        operation["requestBody"]["content"]["application/json"]["examples"] = named
