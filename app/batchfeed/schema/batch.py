"""The batch spec, which plain dequeues and consumers share, and the consumer's own spec and saved state."""

from typing import Annotated, Literal, Self, TypedDict, TypeVar

from pydantic import AfterValidator, AliasChoices, BeforeValidator, Discriminator, Field, Tag, model_validator

from batchfeed.errors import InvalidArgument
from batchfeed.schema.base import MAX_RECORDS, Count, Flag, Name, Positive, Spec, counted_as, is_absent, plain_number

Layout = Literal["padded", "ragged", "sparse", "raw"]
Last = Literal["partial", "pad", "leave"]
Side = Literal["left", "right"]
TransformOn = Literal["client", "server"]
TooLong = Literal["error", "truncate", "skip", "split"]
Size = Annotated[Count, Field(le=MAX_RECORDS)]
PositiveSize = Annotated[Positive, Field(le=MAX_RECORDS)]

Value = TypeVar("Value")
PerComponent = Annotated[
    Annotated[Value, Tag("value")] | Annotated[dict[str, Value], Tag("component")],
    Discriminator(lambda given: "component" if isinstance(given, dict) else "value"),
]

MAX_WORLD_SIZE = 65_536
MAX_LEASE = 365 * 86_400.0
MAX_CHECKPOINTS = 1000
DEFAULT_WINDOW = 8192
MAX_WINDOW = 2**20
MAX_UPDATE_GROUPS = 65_536
MAX_BUCKETS = 256

Buckets = Annotated[
    tuple[PositiveSize, ...],
    Field(min_length=1, max_length=MAX_BUCKETS),
    counted_as("buckets"),
    AfterValidator(lambda lengths: tuple(sorted(set(lengths)))),
]


class ShapeOptions(TypedDict, total=False):
    """The fields of `BatchSpec` that say what a batch looks like, as keyword arguments."""

    layout: Layout
    training: bool | None
    pad_to: int | dict[str, int] | None
    pad_to_multiple_of: int | dict[str, int] | None
    pad_side: Side | dict[str, Side] | None
    max_length: int | dict[str, int] | None
    too_long: TooLong
    truncate_side: Side | dict[str, Side] | None


class BatchSpec(Spec):
    """How records become a batch. A component's length is that of its first variable axis."""

    batch_size: Size | None = Field(
        default=None,
        validation_alias=AliasChoices("batch_size", "n"),
        description="Rows in a batch; with `max_tokens`, the most. `n` is another spelling.",
    )
    layout: Layout = "padded"
    training: Flag | None = Field(
        default=None,
        exclude_if=lambda training: training is None,
        description="Required where the queue has augmentation. false gives preprocessing alone, and fits nothing.",
    )
    last: Last | None = Field(
        default=None,
        description="What becomes of a closed queue's last few records: a short batch (the default for one rank), "
        "a batch filled up (the default for several), or none.",
    )
    pad_to: PerComponent[Size] | None = Field(default=None, description="Pad to exactly this length.")
    pad_to_multiple_of: PerComponent[PositiveSize] | None = None
    pad_side: PerComponent[Side] | None = Field(default=None, description="Where padding goes; right by default.")
    max_length: PerComponent[Size] | None = Field(default=None, description="The greatest length of a record.")
    too_long: TooLong = Field(default="error", description="What becomes of a record that cannot fit any batch.")
    truncate_side: PerComponent[Side] | None = Field(default=None, description="Which end is cut; right by default.")

    @property
    def ending(self) -> Last:
        return self.last or "partial"


class ConsumerSpec(BatchSpec):
    """A cursor that deals numbered steps, each of `world_size` disjoint batches."""

    groups: Annotated[Positive, Field(le=MAX_UPDATE_GROUPS)] | None = Field(
        default=None,
        exclude_if=is_absent,
        description="Deal updates of this many whole groups. With a size or a budget, an update is several steps.",
    )
    group_by: str | None = Field(
        default=None, strict=True, description="Batch records of like length in this component."
    )
    max_tokens: PerComponent[PositiveSize] | None = Field(default=None, description="The most rows x padded length.")
    pack_to: PerComponent[PositiveSize] | None = Field(
        default=None, description="Fill rows of this length with records."
    )
    buckets: Buckets | None = Field(
        default=None,
        exclude_if=is_absent,
        description="Batch records of like length, and pad them to one of these lengths, each with its fixed rows.",
    )
    max_records: PositiveSize | None = Field(
        default=None,
        exclude_if=is_absent,
        description="With `pack_to`: the most records in a batch. Fillers bring every batch up to it.",
    )
    window: Annotated[Positive, Field(le=MAX_WINDOW)] = Field(
        default=DEFAULT_WINDOW, description="The most records that are planned together."
    )
    world_size: Annotated[Positive, Field(le=MAX_WORLD_SIZE)] = 1
    replicas: Annotated[Positive, Field(le=MAX_WORLD_SIZE)] = Field(
        default=1,
        exclude_if=lambda count: count == 1,
        description="How many processes take each rank's batches. A step is held until all have acknowledged it.",
    )
    lease: Annotated[float, Field(strict=True, gt=0, le=MAX_LEASE), BeforeValidator(plain_number)] | None = Field(
        default=None, description="Seconds without a call after which held records return to the queue. null: never."
    )
    keep_checkpoints: Annotated[Positive, Field(le=MAX_CHECKPOINTS)] | None = Field(
        default=1,
        exclude_if=lambda count: count == 1,
        description="Hold the records since this many commits back, so that it can resume from any state since then. "
        "null, on a queue with `keep`: since its first step.",
    )
    default_floor: Flag = Field(
        default=True,
        exclude_if=bool,
        description="false draws as a plain dequeue does: a shuffle queue with no `min_after_dequeue` keeps none back.",
    )

    @model_validator(mode="after")
    def _check_whole(self) -> Self:
        if self.batch_size == 0 or (self.batch_size is None and not (self.max_tokens or self.groups)):
            raise InvalidArgument("give a batch_size of at least 1, or max_tokens, or groups")
        if self.groups:
            self._check_groups(self.groups)
        if self.pack_to and (self.max_tokens or self.group_by or self.buckets):
            raise InvalidArgument(
                "pack_to gives batches of one shape, so it cannot go with max_tokens or group_by, nor with buckets"
            )
        if self.max_records and not (self.pack_to and self.max_records >= (self.batch_size or 0)):
            raise InvalidArgument("max_records needs pack_to, and must be at least batch_size")
        if self.buckets and self.last == "partial":
            raise InvalidArgument("a bucket has a fixed number of rows, so last is 'pad' or 'leave'")
        if self.processes > MAX_WORLD_SIZE:
            raise InvalidArgument(f"world_size x replicas is over the limit of {MAX_WORLD_SIZE}")
        if self.lease is not None and self.processes > 1:
            raise InvalidArgument("a consumer with several ranks or replicas must be named, and cannot have a lease")
        if self.lease is not None and self.keep_checkpoints != 1:
            raise InvalidArgument("a consumer that keeps checkpoints must be named, and cannot have a lease")
        return self

    @property
    def processes(self) -> int:
        return self.world_size * self.replicas

    def process_number(self, rank: int, replica: int) -> int:
        """The replicas of a rank have consecutive numbers. Without replicas, a process's number is its rank."""
        if not 0 <= rank < self.world_size:
            raise InvalidArgument(f"rank {rank} is not in a world of size {self.world_size}")
        if not 0 <= replica < self.replicas:
            raise InvalidArgument(f"replica {replica} is not below replicas={self.replicas}")
        return rank * self.replicas + replica

    def rank_of(self, process: int) -> str:
        """What follows the word "rank" in a message about the process."""
        return str(process) if self.replicas == 1 else "{} (replica {})".format(*divmod(process, self.replicas))

    def _check_groups(self, groups: int) -> None:
        if groups < self.world_size:
            raise InvalidArgument(f"groups={groups} would leave some of the {self.world_size} ranks without a group")
        if self.too_long == "skip":
            raise InvalidArgument("too_long='skip' would split a group; use 'truncate', or allow longer records")
        if self.too_long == "split":
            raise InvalidArgument("too_long='split' does not go with groups; use 'truncate', or a larger pack_to")
        if self.buckets and not (self.batch_size or self.max_tokens):
            raise InvalidArgument("buckets needs a batch_size or max_tokens, which gives each bucket its rows")
        if self.pack_to and self.batch_size is None:
            raise InvalidArgument("pack_to needs a batch_size, which is the number of rows in a batch")

    @property
    def is_length_aware(self) -> bool:
        return bool(self.group_by or self.max_tokens or self.pack_to or self.buckets or self.groups)

    @property
    def step_size(self) -> int:
        """The number of records in a step, or the least number if `max_tokens` makes it vary."""
        return self.world_size * (1 if self.max_tokens else self.batch_size or 1)

    @property
    def least_draw(self) -> int:
        """How many records must be ready at once. A window is gathered in parts, so it may exceed the capacity."""
        return self.groups or (1 if self.is_length_aware else self.step_size)

    @property
    def ending(self) -> Last:
        return self.last or ("partial" if self.world_size == 1 and not self.buckets else "pad")

    def differences(self, wanted: Self) -> dict[str, str]:
        ours, theirs = (spec.model_copy(update={"last": spec.ending}) for spec in (self, wanted))
        return Spec.differences(ours, theirs)


class SavedState(Spec):
    """A place in a consumer's history: every step before `step` has been trained on."""

    incarnation: Name
    consumer: Name
    generation: Count
    step: Count
