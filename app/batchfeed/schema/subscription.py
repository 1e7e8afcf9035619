"""The spec of a subscription: one reading of a queue's records, with its own order and consumers."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from batchfeed.errors import InvalidArgument
from batchfeed.schema.base import Count, Positive32, Spec, plain_number
from batchfeed.schema.batch import MAX_LEASE
from batchfeed.schema.queue import Kind, QueueSpec, Seed, record_limit

DEFAULT_SUBSCRIPTION = ""  # That of a queue which declares none.
MAX_SENT_EPOCH = 2**30  # A subscription's own epoch is added to it, and the sum has 32 bits.


class SubscriptionSpec(Spec):
    """What it leaves out is as in the queue's spec. It never changes."""

    kind: Kind | None = Field(default=None, description="The order in which it gives the records.")
    min_after_dequeue: Count | None = Field(
        default=None, description="Its floor. The queue's applies only to the same `kind`."
    )
    seed: Seed = Field(default=0, description="If both seeds are 0, the queue's are used.")
    seed2: Seed = 0
    epochs: Positive32 | None = Field(
        default=1,
        description="How often it gives every record; null for ever. More than once needs a queue with `keep`.",
    )
    start: Literal["oldest", "new"] | None = Field(
        default=None,
        description="With the oldest record still stored, or with the next to come. Required once any record is gone.",
    )
    lease: Annotated[float, Field(strict=True, gt=0, le=MAX_LEASE), BeforeValidator(plain_number)] | None = Field(
        default=None, description="Seconds without a call after which it is deleted. null: never."
    )

    def applied_to(self, queue: QueueSpec) -> QueueSpec:
        """The queue's spec, with this subscription's order, floor and seeds."""
        kind, floor = self.kind or queue.kind, self.min_after_dequeue
        changes = {"kind": kind, "min_after_dequeue": queue.min_after_dequeue if kind == queue.kind else None}
        if floor is not None or (kind != "random_shuffle" and changes["min_after_dequeue"] is None):
            changes["min_after_dequeue"] = floor or 0
        if self.seed or self.seed2:
            changes |= {"seed": self.seed, "seed2": self.seed2}
        return queue.model_copy(update=changes)

    def check_suits(self, queue: QueueSpec) -> None:
        if queue.pacing is not None:
            raise InvalidArgument("a queue with pacing trains one model, so it has no subscriptions")
        if self.epochs != 1 and not queue.keep:
            raise InvalidArgument("epochs needs a queue that was created with keep=True, so that its records stay")
        if self.kind == "priority" and queue.kind != "priority":
            raise InvalidArgument("only a subscription of a priority queue can have kind='priority'")
        if (self.seed or self.seed2) and self.kind is None and queue.kind != "random_shuffle":
            raise InvalidArgument(
                f"a seed does not shuffle a {queue.kind} queue; add kind='random_shuffle' for a new order in each "
                f"epoch, or kind={queue.kind!r} if the seed is only for length-aware batches"
            )
        if (self.min_after_dequeue or 0) >= (limit := record_limit(queue)):
            raise InvalidArgument(f"min_after_dequeue ({self.min_after_dequeue}) must be below capacity ({limit})")

    def differences_in(self, queue: QueueSpec, wanted: "SubscriptionSpec") -> dict[str, str]:
        """What keeps a caller from attaching. Where it began no longer matters."""

        def settled(spec: SubscriptionSpec) -> SubscriptionSpec:
            order = spec.applied_to(queue).model_dump(include={"kind", "min_after_dequeue", "seed", "seed2"})
            return spec.model_copy(update=order | {"start": None})

        return settled(self).differences(settled(wanted))
