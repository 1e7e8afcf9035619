"""A component: one named tensor of every record."""

import math
from collections.abc import Iterable, Sequence
from operator import not_
from typing import Annotated, Any, Self

import numpy as np
from pydantic import BeforeValidator, Field, ValidationInfo, field_validator, model_validator

from batchfeed.errors import InvalidArgument
from batchfeed.schema import dtypes
from batchfeed.schema.base import ABSENT, Spec, brief, counted_as, is_absent
from batchfeed.schema.pipeline import MAX_STEPS, AugmentationStep, Pipeline, PreprocessingStep
from batchfeed.schema.shapes import MAX_ELEMENTS, MAX_RANK, VARIABLE, Shape
from batchfeed.schema.steps import Tensor

DEFAULT_INPUT_NAME = "InputData"


class Component(Spec):
    """One named tensor of every record."""

    name: str = Field(strict=True, description="Up to 128 printable characters; no ':'.")
    dtype: Annotated[dtypes.DType, BeforeValidator(dtypes.dtype_name)]
    shape: Shape | None = Field(
        (), description="A record's shape. -1, 0 or null marks a variable dimension; a null shape allows any rank."
    )
    pad_value: Any = Field(None, validate_default=True, description='What padding holds: 0, false or "" by default.')
    like: str | None = Field(
        None,
        strict=True,
        exclude_if=is_absent,
        description="It is always as long as that component, and is cut, padded and packed with it.",
    )
    data_preprocessing: Annotated[tuple[PreprocessingStep, ...], Field(max_length=MAX_STEPS), counted_as("steps")] = (
        Field((), exclude_if=not_, description="Steps that every delivered record goes through.")
    )
    data_augmentation: Annotated[tuple[AugmentationStep, ...], Field(max_length=MAX_STEPS), counted_as("steps")] = (
        Field((), exclude_if=not_, description="Random steps that come first, for training only.")
    )

    def __init__(
        self,
        /,
        name: str = ABSENT,
        dtype: str | type | np.dtype[Any] = ABSENT,
        shape: Sequence[int | None] | None = (),
        pad_value: Any = None,
        *,
        like: str | None = None,
        data_preprocessing: Iterable[Any] | None = None,
        data_augmentation: Iterable[Any] | None = None,
        **unknown: Any,
    ) -> None:
        pipelines = {"data_preprocessing": data_preprocessing, "data_augmentation": data_augmentation}
        given = {key: steps for key, steps in pipelines.items() if steps is not None}
        super().__init__(name=name, dtype=dtype, shape=shape, pad_value=pad_value, like=like, **unknown, **given)

    def __repr_args__(self) -> Iterable[tuple[str | None, Any]]:
        return [(key, value) for key, value in super().__repr_args__() if key == "shape" or value not in ((), None)]

    @property
    def batch_shape(self) -> tuple[int | None, ...] | None:
        """The shape as TFLearn spells it: with a batch axis, and None for any size."""
        return None if self.shape is None else (None, *(None if size == VARIABLE else size for size in self.shape))

    @property
    def placeholder(self) -> "Component":
        """The component without its preprocessing and augmentation."""
        return Component(self.name, self.dtype, self.shape, self.pad_value, like=self.like)

    def delivered(self, training: bool = False) -> "Component":
        """The component as it comes out of its steps."""
        if (pipeline := _pipeline_of(self)) is None:
            return self
        dtype, shape = pipeline.outcome(training).tensor
        pad_value = self.pad_value
        if self.dtype != dtype and (self.dtype in dtypes.STRING_DTYPES or dtype in dtypes.STRING_DTYPES):
            pad_value = None
        elif self.dtype == "bool" != dtype:
            pad_value = int(pad_value)
        if pipeline.padding is not None and pipeline.padding.value is not None:
            pad_value = pipeline.padding.value
        if type(pad_value) is int and pad_value.bit_length() < 1024 and dtypes.is_float(dtypes.numpy_dtype(dtype)):
            pad_value = float(pad_value)  # The steps may round a record's integers, so they may round this one too.
        return Component(self.name, dtype, shape, pad_value, like=self.like)

    @model_validator(mode="after")
    def _check_pipeline(self) -> Self:
        if (pipeline := _pipeline_of(self)) is not None:
            pipeline.check()
            for training in (True, False):
                self.delivered(training)
        return self

    @field_validator("name")
    @classmethod
    def _check_name(cls, name: str) -> str:
        # safetensors keeps __metadata__ for itself, and ':' marks the tensors that describe a component.
        if not 0 < len(name) <= 128 or ":" in name or not name.isprintable() or name == "__metadata__":
            raise InvalidArgument(f"{brief(name)} is not allowed: use 1 to 128 printable characters, without ':'")
        return name

    @field_validator("shape")
    @classmethod
    def _check_size(cls, shape: tuple[int, ...] | None) -> tuple[int, ...] | None:
        if shape and abs(math.prod(shape)) > MAX_ELEMENTS:
            raise InvalidArgument(f"{list(shape)} has more than {MAX_ELEMENTS} elements")
        return shape

    @field_validator("pad_value")
    @classmethod
    def _spell_as_json(cls, value: Any, info: ValidationInfo) -> Any:
        """Keep the value in one JSON form, so that equal specs compare equal even if it is NaN."""
        dtype = info.data.get("dtype")
        if dtype is None:
            return None
        if dtype in dtypes.STRING_DTYPES:
            return dtypes.json_value(dtypes.encode_string("" if value is None else value, dtype))
        number = dtypes.cast_numbers([0 if value is None else value], dtypes.numpy_dtype(dtype))[0]
        return dtypes.json_value(number.item())


def _pipeline_of(component: Component) -> Pipeline | None:
    if not (component.data_augmentation or component.data_preprocessing):
        return None
    if component.shape is None:
        raise InvalidArgument("preprocessing and augmentation need a declared shape; its sizes may be variable")
    return Pipeline(Tensor(component.dtype, component.shape), component.data_augmentation, component.data_preprocessing)


class ResolvedComponent:
    """What the data path needs to know of a component, worked out once."""

    def __init__(self, component: Component) -> None:
        self.name = component.name
        self.dtype_name = component.dtype
        self.shape = component.shape
        self.like = component.like
        self.dtype = dtypes.numpy_dtype(component.dtype)
        self.is_string = component.dtype in dtypes.STRING_DTYPES
        # With no declared shape every possible axis is variable, and those a record lacks have length -1.
        axes = (VARIABLE,) * MAX_RANK if self.shape is None else self.shape
        self.variable_axes = [axis for axis, size in enumerate(axes) if size == VARIABLE]
        self.fixed_elements = abs(math.prod(axes))
        self.fixed_bytes = self.fixed_elements * self.dtype.itemsize
        self.fill = self._fill(component)
        self.fill_bytes = b"" if self.is_string else self.fill.tobytes()
        self.pipeline = _pipeline_of(component)
        modes = (False, True) if self.pipeline else ()
        self._delivered = [ResolvedComponent(component.delivered(training)) for training in modes]

    def delivered(self, training: bool) -> "ResolvedComponent":
        """The component as it comes out of the pipeline. The result has no pipeline of its own."""
        return self._delivered[training] if self._delivered else self

    def _fill(self, component: Component) -> dtypes.Array:
        if not self.is_string:
            return dtypes.cast_numbers([component.pad_value], self.dtype).reshape(())
        data = dtypes.encode_string(component.pad_value, component.dtype)
        return np.array(data.decode() if component.dtype == "text" else data, object)

    def shape_with(self, lengths: Sequence[int]) -> tuple[int, ...]:
        """The shape of a record whose variable axes have these lengths."""
        if self.shape is None:
            return tuple(length for length in lengths if length >= 0)
        shape = [*self.shape]
        for axis, length in zip(self.variable_axes, lengths, strict=False):
            shape[axis] = length
        return tuple(shape)

    def place_of(self, own: Sequence[int], padded: Sequence[int], left: bool) -> tuple[Any, ...]:
        """The index of a record's real values in its padded row. Left padding is along the first variable axis."""
        spans = [slice(size) for size in own]
        if left:
            axis = self.variable_axes[0]
            spans[axis] = slice(padded[axis] - own[axis], None)
        return (*spans, ...)

    def lengths_of(self, shape: Sequence[int]) -> list[int]:
        """The inverse of `shape_with`. A shape that the component does not allow is refused."""
        if self.shape is None:
            if len(shape) > MAX_RANK:
                raise InvalidArgument(f"rank {len(shape)} is above the limit of {MAX_RANK}")
            return [*shape, *[-1] * (MAX_RANK - len(shape))]
        pairs = zip(shape, self.shape, strict=False)
        if len(shape) != len(self.shape) or any(declared not in (size, VARIABLE) for size, declared in pairs):
            raise InvalidArgument(f"shape {list(shape)} does not fit {list(self.shape)}")
        return [shape[axis] for axis in self.variable_axes]


Components = Sequence[ResolvedComponent]  # All those of one queue, in order.
