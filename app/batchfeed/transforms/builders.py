"""TFLearn's preprocessing and augmentation classes, as builders of one list of steps."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, Literal, Self

import numpy as np
from pydantic import TypeAdapter, ValidationError

from batchfeed.errors import InvalidArgument
from batchfeed.schema import image_steps, steps
from batchfeed.schema.base import brief, describe
from batchfeed.schema.dtypes import Array
from batchfeed.schema.pipeline import AugmentationStep, PreprocessingStep
from batchfeed.schema.steps import EPSILON, Custom, Step
from batchfeed.transforms.custom import OnBatch, OnRecord
from batchfeed.transforms.offline import apply_steps, fit_steps

RecordShape = Sequence[int | None]
End = Literal["pre", "post"]


def _custom(call: OnBatch | OnRecord, name: str = "", shape: RecordShape | None = None, dtype: Any = None) -> Custom:
    if not callable(call.function):
        raise InvalidArgument(f"expected a function, got {brief(call.function)}")
    function = getattr(call.function, "func", call.function)  # A partial has no name of its own.
    name = name or getattr(function, "__name__", type(function).__name__)
    return Custom.parse({"name": name, "shape": shape, "dtype": dtype, "function": call})


class _Builder:
    _step_type: ClassVar[Any]

    def __init__(self, steps: Iterable[Any] = ()) -> None:
        """`steps` may be those of a component, or their JSON form."""
        try:
            given = TypeAdapter(list[self._step_type]).validate_python(steps) if steps else []  # type: ignore[name-defined]
        except ValidationError as error:
            raise InvalidArgument(describe(error)) from None
        # Subclasses written for TFLearn append a function to `methods` and its arguments to `args`.
        self.methods: list[Step | Callable[..., Any]] = given
        self.args: list[Sequence[Any] | None] = [None] * len(given)

    def _add(self, step: Step) -> Self:
        self.methods.append(step)
        self.args.append(None)
        return self

    def __iter__(self) -> Iterator[Step]:
        if len(self.methods) != len(self.args):
            raise InvalidArgument("each of `methods` needs an entry in `args`: a list of arguments, or None")
        for method, arguments in zip(self.methods, self.args, strict=True):
            yield method if isinstance(method, Step) else _custom(OnBatch(method, tuple(arguments or ())))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({[step.model_dump() for step in self]})"


class DataPreprocessing(_Builder):
    """Steps that every delivered record goes through, in the order added. Each `add_` method returns the builder."""

    _step_type = PreprocessingStep

    def add_custom_preprocessing(
        self, func: Callable[[Array], Any], *, shape: RecordShape | None = None, dtype: Any = None, name: str = ""
    ) -> Self:
        """`func(batch)` gets records of one shape along a first axis. Declare a `shape` or `dtype` that it changes."""
        return self._add(_custom(OnBatch(func), name, shape, dtype))

    def add_samplewise_zero_center(self) -> Self:
        """Subtract the mean along the record's first axis."""
        return self._add(steps.Samplewise(method="samplewise_zero_center", per_column=True))

    def add_samplewise_stdnorm(self) -> Self:
        """Divide by the deviation along the record's first axis."""
        return self._add(steps.Samplewise(method="samplewise_stdnorm", per_column=True))

    def add_featurewise_zero_center(self, mean: Any = None, *, per_feature: bool = False) -> Self:
        """Subtract `mean`, or else a fitted scalar; with `per_feature`, one for each index of the last axis."""
        return self._add(steps.FeaturewiseZeroCenter(mean=mean, per_feature=per_feature))

    def add_featurewise_stdnorm(self, std: Any = None, *, per_feature: bool = False) -> Self:
        """Divide by `std`, or else by a fitted deviation."""
        return self._add(steps.FeaturewiseStdnorm(std=std, per_feature=per_feature))

    def add_zca_whitening(self, pc: Any = None, *, epsilon: float = EPSILON) -> Self:
        """Multiply the flat record by the matrix `pc`, or else by a fitted one. Centre first."""
        return self._add(steps.ZcaWhitening(pc=pc, epsilon=epsilon))

    def fit(self, records: Any) -> dict[str, Array]:
        """The statistics that were not given, over an array of records or a list of them. The builder is unchanged."""
        return fit_steps(list(self), records)

    def apply(self, records: Any, statistics: Mapping[str, Any] | None = None) -> Array:
        """A batch of the records, with no queue. `statistics` come from `fit`, or are a queue's for one component."""
        return apply_steps(records, preprocessing=list(self), statistics=statistics)


class ImagePreprocessing(DataPreprocessing):
    """Preprocessing for records of height x width x channels, or height x width."""

    def add_samplewise_zero_center(self, per_channel: bool = False) -> Self:
        """Subtract the mean of the whole image, or of each channel."""
        return self._add(steps.Samplewise(method="samplewise_zero_center", per_channel=per_channel))

    def add_samplewise_stdnorm(self, per_channel: bool = False) -> Self:
        """Divide by the deviation of the whole image, or of each channel."""
        return self._add(steps.Samplewise(method="samplewise_stdnorm", per_channel=per_channel))

    def add_featurewise_zero_center(
        self, mean: Any = None, per_channel: bool = False, *, per_feature: bool = False
    ) -> Self:
        """Subtract `mean`, or else a fitted one: of all values, or of each channel."""
        return self._add(steps.FeaturewiseZeroCenter(mean=mean, per_channel=per_channel, per_feature=per_feature))

    def add_featurewise_stdnorm(self, std: Any = None, per_channel: bool = False, *, per_feature: bool = False) -> Self:
        """Divide by `std`, or else by a fitted deviation: of all values, or of each channel."""
        return self._add(steps.FeaturewiseStdnorm(std=std, per_channel=per_channel, per_feature=per_feature))

    def add_image_normalization(self) -> Self:
        """Divide by 255."""
        return self._add(steps.ImageNormalization())

    def add_crop_center(self, shape: Sequence[int]) -> Self:
        """Keep the middle (height, width)."""
        return self._add(image_steps.CropCenter.parse({"shape": shape}))

    def add_resize(
        self, shape: Sequence[int], interpolation: Literal["nearest", "bilinear", "bicubic"] = "bilinear"
    ) -> Self:
        """Stretch to (height, width)."""
        return self._add(image_steps.Resize.parse({"shape": shape, "interpolation": interpolation}))

    def add_blur(self, sigma: float = 1.0) -> Self:
        """A Gaussian blur over height and width."""
        return self._add(image_steps.Blur(sigma=sigma))

    def resize(self, height: int, width: int) -> Self:
        return self.add_resize((height, width))

    blur = add_blur


class SequencePreprocessing(DataPreprocessing):
    """Preprocessing for records whose first axis varies."""

    def add_sequence_padding(
        self,
        maxlen: int | None = None,
        dtype: Any = None,
        padding: End = "post",
        truncating: End = "post",
        value: Any = None,
    ) -> Self:
        """Cut and pad as `pad_sequences` does. A batch's `lengths` and `mask` still tell the real values."""
        step = steps.SequencePadding(maxlen=maxlen, dtype=dtype, padding=padding, truncating=truncating, value=value)
        return self._add(step)

    sequence_padding = add_sequence_padding


class DataAugmentation(_Builder):
    """Random steps for training, which come before preprocessing. Each `add_` method returns the builder."""

    _step_type = AugmentationStep

    def add_custom_augmentation(
        self,
        func: Callable[[Array, np.random.Generator], Any],
        *,
        shape: RecordShape | None = None,
        dtype: Any = None,
        name: str = "",
    ) -> Self:
        """`func(record, random)` gets one record, and a generator that is seeded for it."""
        return self._add(_custom(OnRecord(func), name, shape, dtype))

    def apply(self, records: Any, seed: int | None = None) -> Array:
        """A batch of the records, with no queue. Without a `seed`, every call makes other choices."""
        return apply_steps(records, augmentation=list(self), seed=seed)


class ImageAugmentation(DataAugmentation):
    """Augmentation for records of height x width x channels, or height x width."""

    def add_random_crop(self, crop_shape: Sequence[int], padding: int | None = None) -> Self:
        """Put `padding` zeros on every side, and crop (height, width) at a uniformly chosen place."""
        return self._add(image_steps.RandomCrop.parse({"crop_shape": crop_shape, "padding": padding or 0}))

    def add_random_flip_leftright(self) -> Self:
        return self._add(image_steps.RandomFlip(method="random_flip_leftright"))

    def add_random_flip_updown(self) -> Self:
        return self._add(image_steps.RandomFlip(method="random_flip_updown"))

    def add_random_90degrees_rotation(self, rotations: Sequence[int] = (0, 1, 2, 3)) -> Self:
        """Turn counter-clockwise by one of these numbers of quarters."""
        return self._add(image_steps.RandomQuarterTurns.parse({"rotations": rotations}))

    def add_random_rotation(self, max_angle: float = 20.0) -> Self:
        """Rotate half the images, by up to `max_angle` degrees either way."""
        return self._add(image_steps.RandomRotation(max_angle=max_angle))

    def add_random_blur(self, sigma_max: float = 5.0) -> Self:
        """Blur half the images, with a sigma of up to `sigma_max`."""
        return self._add(image_steps.RandomBlur(sigma_max=sigma_max))


class SequenceAugmentation(DataAugmentation):
    """Augmentation for sequences."""

    def add_random_reverse(self) -> Self:
        """Reverse half the records along their first axis."""
        return self._add(steps.RandomReverse())

    random_reverse = add_random_reverse
