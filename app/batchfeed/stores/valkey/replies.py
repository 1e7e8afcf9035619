"""What the script tells, in the shapes that the core's rules take."""

from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import orjson

from batchfeed.core.consumers import Progress
from batchfeed.core.producers import Producers
from batchfeed.errors import ConsumerExpired
from batchfeed.schema.batch import ConsumerSpec
from batchfeed.schema.queue import QueueSpec

_SHARED_FIELDS = (
    "name", "generation", "acked", "fork_generation", "fork_step", "first_step", "ended", "carried", "skipped", "held",
    "held_bytes",
)  # fmt: skip


@lru_cache(maxsize=1024)
def _consumer_spec(text: str) -> ConsumerSpec:
    return ConsumerSpec.parse(orjson.loads(text))


@dataclass
class SharedConsumer(Progress):
    saved: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def read(cls, saved: dict[str, Any]) -> "SharedConsumer":
        return cls(spec=_consumer_spec(saved["spec"]), saved=saved, **{name: saved[name] for name in _SHARED_FIELDS})

    @property
    def next_step(self) -> int:
        return int(self.saved["next_step"])

    @property
    def gathered(self) -> int:
        return int(self.saved["pool"])

    @property
    def stamp(self) -> tuple[int, int, bool]:
        """Changes when a waiting fetch has something new to see."""
        return self.generation, self.next_step, self.ended

    def check_seen_before(self, step: int, rank: int | None) -> None:
        """After a failover, a step that a rank got earlier may be gone, and its number given to other records."""
        if (seen := self.saved.get("seen")) and step > (latest := min(seen) if rank is None else seen[rank]):
            raise ConsumerExpired(
                f"the store has failed over or restarted, and lost the steps of consumer {self.name!r} from {latest} "
                f"on. Go on from a state at step {latest} or before, or delete the consumer; their records come again"
            )


@dataclass(frozen=True, slots=True)
class Reply:
    spec: QueueSpec
    fields: dict[str, Any]
    blob: bytes

    def __getitem__(self, name: str) -> Any:
        return self.fields.get(name)

    @property
    def state(self) -> dict[str, Any]:
        state: dict[str, Any] = self.fields["state"]
        return state

    @property
    def closed(self) -> bool:
        return bool(self.state["closed"])

    @property
    def error(self) -> str | None:
        return self.state.get("error")

    @property
    def ready(self) -> int:
        return int(self.state["ready"])

    @property
    def count(self) -> int:
        """Ready and held records."""
        return int(self.state["enqueued"] - self.state["acknowledged"])

    @property
    def nbytes(self) -> int:
        return int(self.state["bytes"])

    @property
    def enqueues_waiting(self) -> bool:
        return bool(self.state["offers"])

    @property
    def consumer(self) -> SharedConsumer | None:
        return self["consumer"] and SharedConsumer.read(self["consumer"])

    @property
    def consumers(self) -> list[SharedConsumer]:
        found = (SharedConsumer.read(orjson.loads(saved)) for saved in self["consumers"])
        return sorted(found, key=lambda consumer: consumer.generation)

    def producers(self, asked: str | None) -> Producers:
        """The one that was asked about."""
        producers = Producers(unlisted=self.state["named"])
        if asked is not None and (saved := self["producer"]) != {"offset": 0}:
            producers.restore(
                {
                    "offsets": {asked: saved["offset"]},
                    "writers": {asked: saved["writer"]} if "writer" in saved else {},
                    "finished": [asked] if saved.get("finished") else [],
                    "reports": {},
                }
            )
        return producers
