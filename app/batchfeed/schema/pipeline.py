"""A component's steps as a whole: whether they fit it and its records, and what comes out of them."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Annotated, NamedTuple

import numpy as np
from pydantic import Field

from batchfeed.errors import InvalidArgument
from batchfeed.schema import image_steps, steps
from batchfeed.schema.dtypes import Array, DType, cast_array, is_float, numpy_dtype
from batchfeed.schema.shapes import VARIABLE
from batchfeed.schema.steps import Custom, RandomReverse, SequencePadding, Step, Tensor, ZcaWhitening

MAX_STEPS = 64
MAX_WORKING_SIZE = 2**26
_MAX_CACHED = 4096

PreprocessingStep = Annotated[
    steps.Samplewise | steps.FeaturewiseZeroCenter | steps.FeaturewiseStdnorm | ZcaWhitening | steps.ImageNormalization
    | image_steps.CropCenter | image_steps.Resize | image_steps.Blur | SequencePadding | Custom,
    Field(discriminator="method"),
]  # fmt: skip
AugmentationStep = Annotated[
    image_steps.RandomCrop | image_steps.RandomFlip | image_steps.RandomQuarterTurns | image_steps.RandomRotation
    | image_steps.RandomBlur | RandomReverse | Custom,
    Field(discriminator="method"),
]  # fmt: skip


class Stage(NamedTuple):
    step: Step
    number: int  # The step's index in the training pipeline, which is part of the seed of its random choices.
    statistic: str | None  # The name of the statistic that is fitted for the step, if one is.
    given: Array | None  # The statistic's value, if the user gave it.


class Outcome(NamedTuple):
    tensor: Tensor
    working_size: int


def converted(values: Array, dtype: DType) -> Array:
    """Convert as `pad_sequences` does, cutting floats toward zero, but refuse a value that is out of range."""
    target = numpy_dtype(dtype)
    cut = is_float(values.dtype) and not is_float(target)
    return cast_array(np.trunc(values.astype(np.float64)) if cut else values, target)


class Pipeline:
    """Training runs augmentation and then preprocessing; anything else runs preprocessing alone."""

    def __init__(self, stored: Tensor, augmentation: Sequence[Step], preprocessing: Sequence[Step]) -> None:
        self.stored = stored
        self.augments = bool(augmentation)
        self._stages = list(_stages([*augmentation, *preprocessing]))
        self._first_preprocessing = len(augmentation)
        self._outcomes: dict[tuple[bool, tuple[int, ...] | None], Outcome] = {}
        self.fitted = [stage for stage in self._stages if stage.statistic]
        self.padding = next((step for step in preprocessing if isinstance(step, SequencePadding)), None)

    def stages(self, training: bool) -> list[Stage]:
        return self._stages[0 if training else self._first_preprocessing :]

    def custom(self, training: bool) -> list[Custom]:
        return [stage.step for stage in self.stages(training) if isinstance(stage.step, Custom)]

    @property
    def before_fitted(self) -> list[Stage]:
        """The stages that fitting has to run."""
        return self._stages[: self.fitted[-1].number] if self.fitted else []

    @property
    def fits_after_custom(self) -> bool:
        return any(isinstance(stage.step, Custom) for stage in self.before_fitted)

    def fitted_shape(self, stage: Stage) -> tuple[int, ...]:
        return stage.step.fitted_shape(self.outcome(True, before=stage).tensor)

    def lengths_are_known(self, training: bool) -> bool:
        """Whether a record's length after the steps can be worked out without running them."""
        return not any(step.shape is not None for step in self.custom(training))

    def outcome(self, training: bool, shape: tuple[int, ...] | None = None, before: Stage | None = None) -> Outcome:
        """The result for a record of `shape` (by default the declared one), at the end or just `before` a stage."""
        if before is not None:
            return self._follow(training, shape, before)
        if (outcome := self._outcomes.get((training, shape))) is None:
            outcome = self._follow(training, shape, None)
            if len(self._outcomes) < _MAX_CACHED:
                self._outcomes[training, shape] = outcome
        return outcome

    def _follow(self, training: bool, shape: tuple[int, ...] | None, before: Stage | None) -> Outcome:
        tensor, largest = self.stored if shape is None else Tensor(self.stored.dtype, shape), 0
        for stage in self.stages(training):
            if stage is before:
                break
            try:
                following = stage.step.output(tensor)
                largest = max(largest, stage.step.working_size(tensor), Step.working_size(stage.step, following))
                if largest > MAX_WORKING_SIZE:
                    raise InvalidArgument(f"a record would take {largest} values, over the limit of {MAX_WORKING_SIZE}")
            except InvalidArgument as error:
                when = "" if training or not self.augments else " without augmentation"
                raise InvalidArgument(f"{stage.step.method}{when}: {error}") from None
            tensor = following
        return Outcome(tensor, largest)

    def check(self) -> None:
        """Refuse steps that no record of the component could get through."""
        self.check_shape(self.stored.shape)
        for stage in self.fitted:
            fitted, met = (self.outcome(training, before=stage).tensor for training in (True, False))
            is_whole = isinstance(stage.step, ZcaWhitening)
            if fitted.shape != met.shape and (is_whole or self.fitted_shape(stage) != stage.step.fitted_shape(met)):
                raise InvalidArgument(
                    f"{stage.step.method} would be fitted on shape {list(fitted.shape)}, and meet {list(met.shape)} "
                    "without augmentation; crop or resize before it"
                )
        if self.padding is not None:
            self._check_padding(self.padding)

    def _check_padding(self, padding: SequencePadding) -> None:
        stage, *others = (stage for stage in self._stages if isinstance(stage.step, SequencePadding))
        if others:
            raise InvalidArgument("sequence_padding can be used once")
        for training in (True, False):
            for tensor, _ in (self.outcome(training, before=stage), self.outcome(training)):
                if tensor.shape[:1] != (VARIABLE,):
                    raise InvalidArgument(f"sequence_padding needs a variable first axis, not {list(tensor.shape)}")
        # An enqueue checks the conversion on the stored values, so no step before it may change them.
        if padding.dtype and not all(isinstance(each.step, RandomReverse) for each in self._stages[: stage.number]):
            raise InvalidArgument("sequence_padding with a dtype must come before every step but random_reverse")

    def check_shape(self, shape: tuple[int, ...]) -> None:
        self.outcome(True, shape)
        if self.augments:
            self.outcome(False, shape)

    @property
    def converts(self) -> bool:
        return self.padding is not None and self.padding.dtype not in (None, self.stored.dtype)

    def check_values(self, elements: Array) -> None:
        if self.converts:
            assert self.padding is not None and self.padding.dtype is not None
            try:
                converted(elements, self.padding.dtype)
            except InvalidArgument as error:
                raise InvalidArgument(f"sequence_padding: {error}") from None


def _stages(chain: Sequence[Step]) -> Iterator[Stage]:
    uses: Counter[str] = Counter()
    for number, step in enumerate(chain):
        given = getattr(step, step.statistic) if step.statistic else None
        name = step.statistic if given is None else None
        if name is not None:
            uses[name] += 1
            name += f"_{uses[name]}" if uses[name] > 1 else ""
        yield Stage(step, number, name, None if given is None else np.array(given))
