"""What is compared. Each driver's docstring gives its set-up."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

MODES = ("stream", "drain")


@dataclass(frozen=True)
class System:
    label: str
    kind: Literal["ours", "peer", "floor"]
    driver: str
    server: Literal["batchfeed", "batchfeed on Valkey", "redis", "driver"] = "driver"
    environment: str | None = None  # None for the project's own.
    options: Mapping[str, Any] = field(default_factory=dict)
    modes: tuple[str, ...] = MODES


SYSTEMS = {
    "batchfeed": System("batchfeed", "ours", "client", "batchfeed"),
    "http": System("batchfeed, plain HTTP", "ours", "plain_http", "batchfeed"),
    "durable": System("batchfeed, durable", "ours", "client", "batchfeed", options={"durable": True}),
    "valkey": System("batchfeed on Valkey", "ours", "client", "batchfeed on Valkey"),
    "redis": System("Redis list, tuned", "peer", "redis_list", "redis", "redis", {"tuned": True}),
    "redis-plain": System("Redis list, plain", "peer", "redis_list", "redis", "redis", {"tuned": False}),
    "tf-queue": System("TF queue, tuned", "peer", "tf_queue", "driver", "tensorflow", {"tuned": True}),
    "tf-queue-plain": System("TF queue, plain", "peer", "tf_queue", "driver", "tensorflow", {"tuned": False}),
    "tf-data": System("tf.data service", "peer", "tf_data_service", "driver", "tensorflow", modes=("drain",)),
    "reverb": System("Reverb", "peer", "reverb_queue", "driver", "reverb"),
    "socket": System("Bare socket", "floor", "bare_socket"),
}

# The part of a workload that a slow system runs on, so that each of its runs still takes about a second or more.
SHARES = {
    "tokens": {"http": 1 / 2, "valkey": 1 / 2, "tf-queue-plain": 1 / 2, "tf-data": 1 / 2, "reverb": 1 / 8},
    "audio": dict.fromkeys(("durable", "valkey", "redis-plain", "tf-queue", "tf-queue-plain", "reverb"), 1 / 2),
    "images": dict.fromkeys(("durable", "valkey", "redis-plain", "tf-queue", "tf-queue-plain", "reverb"), 1 / 2),
}
