"""TFLearn's `input_data`, and a queue's inputs in place of TensorFlow's collections."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from batchfeed.errors import InvalidArgument
from batchfeed.schema.base import brief
from batchfeed.schema.component import DEFAULT_INPUT_NAME, Component
from batchfeed.schema.shapes import VARIABLE


def input_data(
    shape: Sequence[int | None] | None = None,
    placeholder: Component | None = None,
    dtype: Any = "float32",
    data_preprocessing: Iterable[Any] | None = None,
    data_augmentation: Iterable[Any] | None = None,
    name: str = DEFAULT_INPUT_NAME,
) -> Component:
    """A component with the steps that its records go through. Steps added to a builder later do not reach it.

    A leading None or -1 in `shape` is the batch axis; without one, `shape` is a record's. `dtype` is what is stored.
    A `placeholder` gives the shape, dtype and pad value instead, and the name unless one is given.
    """
    steps: dict[str, Any] = {"data_preprocessing": data_preprocessing, "data_augmentation": data_augmentation}
    if placeholder is None:
        if shape is None:
            raise InvalidArgument("input_data needs a shape or a placeholder")
        return Component(name, dtype, _record_shape(shape), **steps)
    if not isinstance(placeholder, Component):
        raise InvalidArgument(f"a placeholder is a Component, not {brief(placeholder)}")
    if shape is not None and Component(name, placeholder.dtype, _record_shape(shape)).shape != placeholder.shape:
        raise InvalidArgument(f"shape {brief(shape)} is not the placeholder's, {placeholder.batch_shape}")
    name = placeholder.name if name == DEFAULT_INPUT_NAME else name
    return Component(name, placeholder.dtype, placeholder.shape, placeholder.pad_value, like=placeholder.like, **steps)


def _record_shape(shape: Any) -> list[int | None]:
    if not isinstance(shape, Iterable) or isinstance(shape, str | bytes | Mapping):
        raise InvalidArgument(f"shape must be a list of sizes, such as [None, 32, 32, 3]; got {brief(shape)}")
    sizes = list(shape)
    return sizes[1:] if sizes[:1] in ([None], [VARIABLE]) else sizes


class Inputs(Sequence[Component]):
    """A queue's components, in order and by name."""

    def __init__(self, components: Sequence[Component]) -> None:
        self._components = tuple(components)
        self._by_name = {component.name: component for component in components}

    def __getitem__(self, key: Any) -> Any:
        return self._by_name[key] if isinstance(key, str) else self._components[key]

    def __len__(self) -> int:
        return len(self._components)

    def __iter__(self) -> Iterator[Component]:
        return iter(self._components)

    def __contains__(self, item: object) -> bool:
        return item in self._by_name if isinstance(item, str) else item in self._components

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and self._components == tuple(other)

    @property
    def names(self) -> list[str]:
        return list(self._by_name)

    def __repr__(self) -> str:
        return f"Inputs({list(self._components)!r})"
