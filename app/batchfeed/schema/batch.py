"""The batch spec, which plain dequeues and consumers share, and the consumer's own spec and saved state."""

from typing import Annotated, Literal, Self

from pydantic import AliasChoices, BeforeValidator, Field, model_validator

from batchfeed.errors import InvalidArgument
from batchfeed.schema.base import MAX_RECORDS, Count, Name, Positive, Spec, plain_number

Layout = Literal["padded", "ragged", "sparse", "raw"]
Last = Literal["partial", "pad", "leave"]

MAX_WORLD_SIZE = 65_536
MAX_LEASE = 365 * 86_400.0


class BatchSpec(Spec):
    """How records become a batch."""

    batch_size: Annotated[Count, Field(le=MAX_RECORDS)] = Field(
        validation_alias=AliasChoices("batch_size", "n"), description="Records in a batch. `n` is another spelling."
    )
    layout: Layout = "padded"
    last: Last | None = Field(
        default=None,
        description="What becomes of a closed queue's last few records: a short batch (the default for one rank), "
        "a batch filled up (the default for several), or none.",
    )


class ConsumerSpec(BatchSpec):
    """A cursor that deals numbered steps, each of `world_size` disjoint batches."""

    world_size: Annotated[Positive, Field(le=MAX_WORLD_SIZE)] = 1
    lease: Annotated[float, Field(strict=True, gt=0, le=MAX_LEASE), BeforeValidator(plain_number)] | None = Field(
        default=None, description="Seconds without a call after which held records return to the queue. null: never."
    )

    @model_validator(mode="after")
    def _check_whole(self) -> Self:
        if self.batch_size == 0:
            raise InvalidArgument("batch_size must be at least 1")
        if self.lease is not None and self.world_size > 1:
            raise InvalidArgument("a consumer with several ranks must be named, and cannot have a lease")
        return self

    @property
    def step_size(self) -> int:
        return self.batch_size * self.world_size

    @property
    def ending(self) -> Last:
        return self.last or ("partial" if self.world_size == 1 else "pad")

    def differences(self, wanted: Self) -> dict[str, str]:
        ours, theirs = (spec.model_copy(update={"last": spec.ending}) for spec in (self, wanted))
        return Spec.differences(ours, theirs)


class SavedState(Spec):
    """A place in a consumer's history: every step before `step` has been trained on."""

    incarnation: Name
    consumer: Name
    generation: Count
    step: Count


def check_rank(spec: ConsumerSpec, rank: int | None) -> None:
    if rank is not None and not 0 <= rank < spec.world_size:
        raise InvalidArgument(f"rank {rank} is not in a world of size {spec.world_size}")
