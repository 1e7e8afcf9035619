"""The steps of a pipeline, as data. Each works out the shape and dtype that it gives, or refuses those it gets."""

import math
from collections.abc import Callable
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Self

import numpy as np
from pydantic import BeforeValidator, Field, WithJsonSchema, field_validator, model_validator
from pydantic.json_schema import SkipJsonSchema

from batchfeed.errors import InvalidArgument
from batchfeed.schema.base import MAX_RECORDS, Count, Flag, Spec, brief, plain_number
from batchfeed.schema.dtypes import STRING_DTYPES, DType, dtype_name, is_long_integer, json_value
from batchfeed.schema.shapes import VARIABLE, Shape

EPSILON = 1e-8
MAX_ZCA_FEATURES = 4096
# The spec is part of every status document, so it must stay small. Larger statistics are set on the queue instead.
MAX_GIVEN_NUMBERS = 2**15


class Tensor(NamedTuple):
    """The dtype and shape of a record between two steps."""

    dtype: DType
    shape: tuple[int, ...]


def _nested_tuples(value: Any) -> Any:
    return tuple(map(_nested_tuples, value)) if isinstance(value, list) else value


def _long_integers_as_floats(value: Any) -> Any:
    """Steps may round their numbers, as they do a record's."""
    if isinstance(value, list | tuple):
        return list(map(_long_integers_as_floats, value))
    return float(value) if is_long_integer(value) and value.bit_length() < 1024 else value


def finite_numbers(value: Any) -> np.ndarray[Any, Any]:
    try:
        if (array := np.asarray(value)).dtype == object:
            array = np.asarray(_long_integers_as_floats(value))
    except (TypeError, ValueError, RuntimeError):
        array = np.asarray(None)
    if array.dtype.kind not in "iuf" or not array.size or not np.isfinite(array).all():
        raise InvalidArgument(f"expected a finite number or an array of them, got {brief(value)}")
    return array


def _given(value: Any) -> Any:
    if value is None:
        return None
    array = finite_numbers(value)
    if array.size > MAX_GIVEN_NUMBERS:
        raise InvalidArgument(
            f"{array.size} numbers are over a spec's limit of {MAX_GIVEN_NUMBERS}; leave the value out, and pass it "
            "to the queue's set_statistics, or to apply"
        )
    return _nested_tuples(array.astype(np.float64).tolist())


Given = Annotated[Any, BeforeValidator(_given), WithJsonSchema({"type": ["number", "array", "null"]})]
Real = Annotated[float, Field(strict=True, ge=0, allow_inf_nan=False), BeforeValidator(plain_number)]


class Step(Spec):
    library: ClassVar[str | None] = None  # The optional module that the step imports when it runs.
    statistic: ClassVar[str | None] = None  # The name of the field that is fitted unless the user gives it.

    method: str

    def output(self, tensor: Tensor) -> Tensor:
        return tensor

    def working_size(self, tensor: Tensor) -> int:
        """The most elements that the step holds in memory for one record."""
        return abs(math.prod(tensor.shape))

    def fitted_shape(self, tensor: Tensor) -> tuple[int, ...]:
        raise NotImplementedError

    def check_statistic(self, value: Any, tensor: Tensor) -> None:
        raise NotImplementedError


def check_numeric(tensor: Tensor) -> None:
    if tensor.dtype in STRING_DTYPES:
        raise InvalidArgument(f"it needs numbers, not {tensor.dtype}")


class Arithmetic(Step):
    """Gives float32, or float64 for float64."""

    def output(self, tensor: Tensor) -> Tensor:
        check_numeric(tensor)
        if self.statistic and getattr(self, self.statistic) is not None:
            self.check_statistic(getattr(self, self.statistic), tensor)
        return tensor._replace(dtype="float64" if tensor.dtype == "float64" else "float32")


class ImageNormalization(Arithmetic):
    """Divide by 255."""

    method: Literal["image_normalization"] = "image_normalization"


def _channels(shape: tuple[int, ...]) -> tuple[int, ...]:
    """The size of an image's channel axis, as a shape. It is empty for an image of height x width."""
    if len(shape) < 2:
        raise InvalidArgument(f"per_channel is for images, and the shape is {list(shape)}")
    return shape[2:][-1:]


class Samplewise(Arithmetic):
    """Subtract each record's own mean, or divide by its own deviation."""

    method: Literal["samplewise_zero_center", "samplewise_stdnorm"]
    per_channel: Flag = Field(default=False, description="Apart for each channel of an image.")
    per_column: Flag = Field(default=False, description="Along the first axis alone.")

    @model_validator(mode="after")
    def _check_whole(self) -> Self:
        if self.per_channel and self.per_column:
            raise InvalidArgument("give per_channel or per_column, not both")
        return self

    def output(self, tensor: Tensor) -> Tensor:
        if not self.reduced_axes(tensor.shape):
            raise InvalidArgument(f"shape {list(tensor.shape)} has too few axes, so every value would stand alone")
        return super().output(tensor)

    def reduced_axes(self, shape: tuple[int, ...]) -> int:
        """How many of a record's leading axes the mean or deviation is taken over."""
        if self.per_channel:
            return len(shape) - len(_channels(shape))
        return len(shape[:1] if self.per_column else shape)


class Featurewise(Arithmetic):
    per_channel: Flag = Field(default=False, description="Fit one value for each channel of an image.")
    per_feature: Flag = Field(default=False, description="Fit one value for each index of the last axis.")

    @model_validator(mode="after")
    def _check_whole(self) -> Self:
        if self.per_channel and self.per_feature:
            raise InvalidArgument("give per_channel or per_feature, not both")
        return self

    def output(self, tensor: Tensor) -> Tensor:
        if VARIABLE in self.fitted_shape(tensor) or (self.per_feature and not tensor.shape):
            option = "per_feature" if self.per_feature else "per_channel"
            raise InvalidArgument(f"{option} needs a last axis of fixed size, and the shape is {list(tensor.shape)}")
        return super().output(tensor)

    def fitted_shape(self, tensor: Tensor) -> tuple[int, ...]:
        return _channels(tensor.shape) if self.per_channel else tensor.shape[-1:] if self.per_feature else ()

    def check_statistic(self, value: Any, tensor: Tensor) -> None:
        shape = np.shape(value)
        pairs = zip(reversed(shape), reversed(tensor.shape), strict=False)
        if len(shape) > len(tensor.shape) or any(size not in (1, axis) for size, axis in pairs):
            raise InvalidArgument(f"a {self.statistic} of shape {list(shape)} does not fit {list(tensor.shape)}")
        if self.statistic == "std" and np.min(value) < 0:
            raise InvalidArgument("a std cannot be negative")


class FeaturewiseZeroCenter(Featurewise):
    """Subtract the mean of all records' values."""

    statistic = "mean"

    method: Literal["featurewise_zero_center"] = "featurewise_zero_center"
    mean: Given = Field(default=None, description="Broadcast over a record. Fitted if absent.")


class FeaturewiseStdnorm(Featurewise):
    """Divide by the deviation of all records' values."""

    statistic = "std"

    method: Literal["featurewise_stdnorm"] = "featurewise_stdnorm"
    std: Given = Field(default=None, description="Broadcast over a record. Fitted if absent.")


class ZcaWhitening(Arithmetic):
    """Multiply the flat record by a matrix that decorrelates its values. It does not centre."""

    statistic = "pc"

    method: Literal["zca_whitening"] = "zca_whitening"
    pc: Given = Field(default=None, description="The square matrix. Fitted if absent.")
    epsilon: Annotated[Real, Field(ge=1e-30)] = Field(default=EPSILON, description="Added to each eigenvalue.")

    def output(self, tensor: Tensor) -> Tensor:
        if VARIABLE in tensor.shape:
            raise InvalidArgument(f"it needs a fixed shape, not {list(tensor.shape)}; crop or resize first")
        if (features := math.prod(tensor.shape)) > MAX_ZCA_FEATURES:
            raise InvalidArgument(
                f"shape {list(tensor.shape)} needs a {features} x {features} matrix, over the limit of "
                f"{MAX_ZCA_FEATURES} values in a record; crop or resize first"
            )
        return super().output(tensor)

    def fitted_shape(self, tensor: Tensor) -> tuple[int, ...]:
        return (math.prod(tensor.shape),) * 2

    def check_statistic(self, value: Any, tensor: Tensor) -> None:
        if np.shape(value) != (wanted := self.fitted_shape(tensor)):
            raise InvalidArgument(
                f"a pc of shape {list(np.shape(value))} does not fit {list(tensor.shape)}, which needs {list(wanted)}"
            )


class RandomReverse(Step):
    """Reverse the first axis of half the records."""

    method: Literal["random_reverse"] = "random_reverse"

    def output(self, tensor: Tensor) -> Tensor:
        if not tensor.shape:
            raise InvalidArgument("a scalar has no axis to reverse")
        return tensor


class SequencePadding(Step):
    """Cut each record to `maxlen`, and say how its batch is padded. Later steps do not see the padding."""

    method: Literal["sequence_padding"] = "sequence_padding"
    maxlen: Annotated[Count, Field(le=MAX_RECORDS)] | None = Field(default=None, description="By default the longest.")
    dtype: Annotated[DType | None, BeforeValidator(dtype_name)] = Field(
        default=None, description="Convert to this; floats are cut toward zero for an integer dtype."
    )
    padding: Literal["pre", "post"] = "post"
    truncating: Literal["pre", "post"] = "post"
    value: Any = Field(default=None, description="By default the component's `pad_value`.")

    @field_validator("value")
    @classmethod
    def _spell_as_json(cls, value: Any) -> Any:
        return json_value(_long_integers_as_floats(plain_number(value)))

    def output(self, tensor: Tensor) -> Tensor:
        if self.dtype not in (None, tensor.dtype) and {self.dtype, tensor.dtype} & {*STRING_DTYPES, "bool"}:
            raise InvalidArgument(f"{tensor.dtype} cannot be converted to {self.dtype}")
        shape = tensor.shape
        if shape and self.maxlen is not None:
            shape = (min(shape[0], self.maxlen), *shape[1:])
        return Tensor(self.dtype or tensor.dtype, shape)

    def working_size(self, tensor: Tensor) -> int:
        return max(super().working_size(tensor), (self.maxlen or 0) * abs(math.prod(tensor.shape[1:])))


class Custom(Step):
    """A Python function. Only its name travels, so it runs in the clients that have it and never on a server."""

    method: Literal["custom"] = "custom"
    name: str = Field(strict=True, min_length=1, max_length=128)
    shape: Shape | None = Field(default=None, description="Of each record that it gives; unchanged by default.")
    dtype: Annotated[DType | None, BeforeValidator(dtype_name)] = Field(default=None, description="Likewise.")
    function: SkipJsonSchema[Callable[..., Any] | None] = Field(default=None, exclude=True, repr=False)

    def output(self, tensor: Tensor) -> Tensor:
        return Tensor(self.dtype or tensor.dtype, tensor.shape if self.shape is None else self.shape)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Custom) and self.model_dump() == other.model_dump()

    def __hash__(self) -> int:
        return hash((self.name, self.shape, self.dtype))
