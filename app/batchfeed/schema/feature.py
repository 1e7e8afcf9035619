"""Features: what to take from an Example, and the component that each one makes."""

import math
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal, Self, get_args

import numpy as np
from pydantic import AfterValidator, BeforeValidator, Field, ValidationInfo, field_validator, model_validator

from batchfeed.errors import InvalidArgument
from batchfeed.schema import dtypes
from batchfeed.schema.base import ABSENT, Flag, Integer, Positive, Spec, brief, counted_as
from batchfeed.schema.component import Component
from batchfeed.schema.shapes import MAX_ELEMENTS, MAX_RANK, VARIABLE, Dimension, Shape

ListType = Literal["int64", "float32", "string"]
STEP_LENGTHS = "/lengths"


def _type_name(dtype: object) -> object:
    """The name of a NumPy, Python or TensorFlow dtype."""
    return getattr(dtype, "name", dtype) if hasattr(dtype, "as_numpy_dtype") else dtypes.dtype_name(dtype)


def _check_size(shape: tuple[int, ...]) -> tuple[int, ...]:
    if math.prod(shape) > MAX_ELEMENTS:
        raise InvalidArgument(f"{list(shape)} has more than {MAX_ELEMENTS} elements")
    return shape


FixedShape = Annotated[
    tuple[Positive, ...], Field(max_length=MAX_RANK - 1), counted_as("axes"), AfterValidator(_check_size)
]
FeatureType = Annotated[ListType, BeforeValidator(_type_name)]


class DecodeRaw(Spec):
    """Read a feature's one string as the bytes of a tensor."""

    kind: Literal["raw"] = "raw"
    dtype: Annotated[dtypes.DType, BeforeValidator(_type_name)]
    shape: Shape = Field((VARIABLE,), description="At most one dimension may be variable.")
    little_endian: Flag = True

    def __init__(self, /, dtype: Any = ABSENT, shape: Sequence[int | None] = ABSENT, **options: Any) -> None:
        super().__init__(dtype=dtype, shape=shape, **options)

    @model_validator(mode="after")
    def _check_whole(self) -> Self:
        if self.dtype in dtypes.STRING_DTYPES:
            raise InvalidArgument(f"dtype: raw bytes decode to numbers, not to {self.dtype}")
        if self.shape.count(VARIABLE) > 1:
            raise InvalidArgument(f"shape: a count of bytes cannot settle two variable dimensions, {list(self.shape)}")
        return self


class DecodeImage(Spec):
    """Read a feature's one string as a JPEG or PNG file, giving uint8 of [height, width, channels]."""

    kind: Literal["image"] = "image"
    channels: Annotated[Integer, Field(ge=1, le=4)] = Field(3, description="Grey, grey and alpha, RGB or RGBA.")
    size: tuple[Dimension, Dimension] = Field(
        (VARIABLE, VARIABLE), description="The height and width that every image must have. Nothing is resized."
    )

    def __init__(self, /, channels: int = ABSENT, size: Sequence[int | None] = ABSENT, **options: Any) -> None:
        super().__init__(channels=channels, size=size, **options)

    @property
    def dtype(self) -> dtypes.DType:
        return "uint8"

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.size, self.channels)


def _elements(value: Any, dtype: ListType) -> dtypes.Array:
    flat = np.array(value, object).ravel().tolist()
    if dtype == "string":
        return np.fromiter((dtypes.encode_string(element, dtype) for element in flat), object, len(flat))
    return dtypes.cast_numbers(flat, dtypes.numpy_dtype(dtype))


def _spell_default(value: Any, dtype: ListType | None, shape: tuple[int, ...] | None) -> Any:
    """The default in one JSON form, so that equal specs compare equal. It is reshaped, but never broadcast."""
    if value is None or dtype is None or shape is None:
        return None
    elements = _elements(value, dtype)
    if len(elements) != math.prod(shape):
        raise InvalidArgument(f"{len(elements)} values do not fill shape {list(shape)}")
    return np.fromiter(map(dtypes.json_value, elements.tolist()), object, len(elements)).reshape(shape).tolist()


class VarLenFeature(Spec):
    """A list of any length. An absent one is empty."""

    kind: Literal["VarLenFeature"] = "VarLenFeature"
    dtype: FeatureType

    def __init__(self, /, dtype: Any = ABSENT, **options: Any) -> None:
        super().__init__(dtype=dtype, **options)


class FixedLenFeature(Spec):
    """A list that fills `shape` exactly."""

    kind: Literal["FixedLenFeature"] = "FixedLenFeature"
    shape: FixedShape = ()
    dtype: FeatureType
    default_value: Any = Field(None, description="Stands in for an absent feature, which is otherwise an error.")
    decode: Annotated[DecodeRaw | DecodeImage, Field(discriminator="kind")] | None = Field(
        None, description="Makes a tensor of a single string."
    )

    def __init__(
        self, /, shape: Sequence[int] = ABSENT, dtype: Any = ABSENT, default_value: Any = None, **options: Any
    ) -> None:
        super().__init__(shape=shape, dtype=dtype, default_value=default_value, **options)

    @field_validator("default_value")
    @classmethod
    def _check_default(cls, value: Any, info: ValidationInfo) -> Any:
        return _spell_default(value, info.data.get("dtype"), info.data.get("shape"))

    @model_validator(mode="after")
    def _check_decode(self) -> Self:
        if self.decode and (self.dtype, self.shape) != ("string", ()):
            raise InvalidArgument("decode needs a single string: dtype 'string' and shape []")
        return self

    def default_elements(self) -> dtypes.Array:
        return _elements(self.default_value, self.dtype)


class FixedLenSequenceFeature(Spec):
    """Any number of steps, each of which fills `shape`."""

    kind: Literal["FixedLenSequenceFeature"] = "FixedLenSequenceFeature"
    shape: FixedShape = ()
    dtype: FeatureType
    allow_missing: Flag = Field(False, description="An absent feature has no steps. Must be true in `features`.")
    default_value: Any = Field(None, description="The scalar that padding holds. Not for `sequence_features`.")

    def __init__(
        self,
        /,
        shape: Sequence[int] = ABSENT,
        dtype: Any = ABSENT,
        allow_missing: bool = False,
        default_value: Any = None,
        **options: Any,
    ) -> None:
        super().__init__(shape=shape, dtype=dtype, allow_missing=allow_missing, default_value=default_value, **options)

    @field_validator("default_value")
    @classmethod
    def _check_default(cls, value: Any, info: ValidationInfo) -> Any:
        return _spell_default(value, info.data.get("dtype"), ())

    def pad_value(self) -> Any:
        if self.default_value is None:
            return b"" if self.dtype == "string" else 0
        return _elements(self.default_value, self.dtype)[0]


Feature = VarLenFeature | FixedLenFeature | FixedLenSequenceFeature
_KINDS = tuple(kind.__name__ for kind in get_args(Feature))


def _with_kind(feature: Any) -> Any:
    """Convert TensorFlow's own features, which are named tuples, and refuse what is not a feature."""
    if isinstance(feature, Feature):
        return feature
    if isinstance(feature, tuple) and hasattr(feature, "_asdict"):
        feature = {"kind": type(feature).__name__, **feature._asdict()}
    if not isinstance(feature, Mapping) or feature.get("kind") not in _KINDS:
        raise InvalidArgument(f"expected a feature whose kind is one of {', '.join(_KINDS)}; got {brief(feature)}")
    return feature


Features = dict[
    Annotated[str, Field(strict=True)], Annotated[Feature, Field(discriminator="kind"), BeforeValidator(_with_kind)]
]


class FeatureSpec(Spec):
    """What to take from each Example or SequenceExample. A queue spec accepts it in place of `components`."""

    features: Features | None = Field(None, description="By name: an Example's features, or a context's.")
    sequence_features: Features | None = Field(None, description="By name: a SequenceExample's feature lists.")

    @model_validator(mode="after")
    def _check_places(self) -> Self:
        if not self.features and not self.sequence_features:
            raise InvalidArgument("features: at least one is needed")
        for name in (*(self.features or ()), *(self.sequence_features or ())):
            dtypes.encode_string(name, "text")
        for name, feature in (self.features or {}).items():
            if isinstance(feature, FixedLenSequenceFeature) and not feature.allow_missing:
                raise InvalidArgument(f"features: {brief(name)} needs allow_missing, since it is no feature list")
        for name, feature in (self.sequence_features or {}).items():
            if isinstance(feature, FixedLenFeature):
                raise InvalidArgument(f"sequence_features: {brief(name)} has steps; use FixedLenSequenceFeature")
            if isinstance(feature, FixedLenSequenceFeature) and feature.default_value is not None:
                raise InvalidArgument(f"sequence_features: {brief(name)} cannot have a default_value")
        return self

    @classmethod
    def of(cls, features: object, sequence_features: object = None) -> Self:
        return cls.parse({"features": features, "sequence_features": sequence_features})


def component_name(feature_name: str) -> str:
    return feature_name.replace(":", "_")


def component_of(name: str, feature: Feature) -> Component:
    name = component_name(name)
    if isinstance(feature, VarLenFeature):
        return Component(name, feature.dtype, [VARIABLE])
    if isinstance(feature, FixedLenSequenceFeature):
        return Component(name, feature.dtype, [VARIABLE, *feature.shape], feature.default_value)
    result = feature.decode or feature
    return Component(name, result.dtype, result.shape)


def components_of(
    features: Mapping[str, Feature] | None, sequence_features: Mapping[str, Feature] | None = None
) -> tuple[Component, ...]:
    """A record's tensor is rectangular, so steps of varying length are padded and get a component of their lengths."""
    components = [component_of(name, feature) for name, feature in (features or {}).items()]
    for name, feature in (sequence_features or {}).items():
        if isinstance(feature, VarLenFeature):
            components.append(Component(component_name(name), feature.dtype, [VARIABLE, VARIABLE]))
            components.append(Component(component_name(name) + STEP_LENGTHS, "int64", [VARIABLE]))
        else:
            components.append(component_of(name, feature))
    return tuple(components)


def check_fit(components: Sequence[Component], spec: FeatureSpec) -> None:
    """Check that each feature has a component. The component may have a narrower type, or fix a variable axis."""
    declared = {component.name: component for component in components}
    made = components_of(spec.features, spec.sequence_features)
    names = [component.name for component in made]
    for own in made:
        if names.count(own.name) > 1:
            raise InvalidArgument(f"features: two of them make the component {own.name!r}")
        if (component := declared.get(own.name)) is None:
            if own.name.endswith(STEP_LENGTHS) and own.name not in (spec.features or {}):
                continue
            raise InvalidArgument(f"features: there is no component {own.name!r}; the queue has {list(declared)}")
        if (own.dtype in dtypes.STRING_DTYPES) != (component.dtype in dtypes.STRING_DTYPES):
            raise InvalidArgument(f"features: {own.name!r} gives {own.dtype}, but its component is {component.dtype}")
        ours, theirs = own.shape or (), component.shape
        if theirs is None:
            continue
        fixed_sizes_differ = any(a != b and VARIABLE not in (a, b) for a, b in zip(ours, theirs, strict=False))
        if len(ours) != len(theirs) or fixed_sizes_differ:
            raise InvalidArgument(
                f"features: {own.name!r} gives shape {list(ours)}, but its component has {list(theirs)}"
            )


def declare_components(fields: dict[str, Any]) -> dict[str, Any]:
    """A queue spec's fields, with the components that its features make if it names none."""
    given = {key: fields.get(key) for key in FeatureSpec.model_fields}
    if all(value is None for value in given.values()):
        return fields
    spec = FeatureSpec(**given)
    components = fields.get("components") or components_of(spec.features, spec.sequence_features)
    return fields | {key: value or None for key, value in spec} | {"components": components}
