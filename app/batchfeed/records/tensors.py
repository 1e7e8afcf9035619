"""Converts one value from a caller (an array, nested lists or JSON) into a checked tensor of a component."""

import math
import sys
from collections.abc import Sequence
from itertools import chain
from typing import Any

import numpy as np

from batchfeed.errors import InvalidArgument
from batchfeed.schema.base import brief
from batchfeed.schema.component import ResolvedComponent
from batchfeed.schema.dtypes import Array, cast_exactly, cast_numbers, encode_string, numpy_dtype
from batchfeed.schema.shapes import MAX_ELEMENTS, MAX_RANK

_NESTING = (list, tuple, range)
_UNCHANGING = frozenset({int, float, bool, str, bytes})


def is_array(value: object) -> bool:
    return hasattr(value, "__array__") and not isinstance(value, str | bytes)


def as_array(value: Any) -> Array:
    if "numpy.ma" in sys.modules and isinstance(value, np.ma.MaskedArray) and np.ma.is_masked(value):
        raise InvalidArgument("the array has masked elements; fill them first")
    try:
        # PyTorch is not imported here: if the value is one of its tensors, the caller has imported it already.
        if (torch := sys.modules.get("torch")) is not None and isinstance(value, torch.Tensor):
            if value.dtype == torch.bfloat16:
                return np.asarray(value.detach().view(torch.int16).numpy(force=True)).view(numpy_dtype("bfloat16"))
            value = value.numpy(force=True)
        return np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InvalidArgument(f"{type(value).__name__} cannot be read as an array: {brief(str(error))}") from None


def snapshot(value: Any, depth: int = 0) -> Any:
    """A copy that the value's owner cannot change later. It checks nothing, so an invalid value stays invalid."""
    if type(value) in _UNCHANGING or depth > MAX_RANK + 1:
        return value
    if isinstance(value, np.ndarray) and value.dtype != object:
        return value.copy()
    if isinstance(value, list | tuple):
        if _UNCHANGING.issuperset(map(type, value)):
            return list(value)
        return [snapshot(item, depth + 1) for item in value]
    if isinstance(value, dict):
        return {key: snapshot(item, depth + 1) for key, item in value.items()}
    if isinstance(value, bytearray | memoryview):
        return bytes(value)
    if isinstance(value, np.generic) or not is_array(value):
        return value
    try:
        array = as_array(value)
    except InvalidArgument:
        return value  # The conversion will refuse it later, when the error can name its record.
    if array.dtype != object:
        return array.copy()
    return np.fromiter((snapshot(item, depth + 1) for item in array.flat), object, array.size).reshape(array.shape)


def cast_elements(component: ResolvedComponent, elements: Sequence[Any] | Array) -> Array:
    """Flat elements in the component's dtype; strings as an object array of `bytes`."""
    if component.is_string:
        strings = (encode_string(element, component.dtype_name) for element in elements)
        return np.fromiter(strings, object, len(elements))
    if isinstance(elements, np.ndarray):
        return cast_exactly(elements, component.dtype)
    return cast_numbers(elements, component.dtype)


def to_tensor(component: ResolvedComponent, value: Any) -> tuple[list[int], Array]:
    """The lengths of the value's variable axes, and its flat elements."""
    elements: Sequence[Any] | Array
    if is_array(value):
        array = as_array(value)
        shape, elements = array.shape, array.ravel()
    elif isinstance(value, dict) and "shape" in value:
        shape, elements = _read_explicit(component, value)
    else:
        shape, elements = _flatten(component, value)
    if not len(elements) and math.prod(max(size, 1) for size in shape) > MAX_ELEMENTS:
        raise InvalidArgument(f"shape {list(shape)} would pad to over {MAX_ELEMENTS} elements")
    if value is None:
        raise InvalidArgument(f"null is not a {component.dtype_name} value")
    return component.lengths_of(shape), cast_elements(component, elements)


def _flatten(component: ResolvedComponent, value: Any) -> tuple[tuple[int, ...], Sequence[Any]]:
    shape: list[int] = []
    level = [value]
    while level and (isinstance(level[0], _NESTING) or is_array(level[0])):
        if len(shape) > MAX_RANK:
            raise InvalidArgument(f"lists are nested deeper than the limit of {MAX_RANK}")
        if set(map(type, level)) != {list}:
            level = [as_array(item).tolist() if is_array(item) else item for item in level]
            if not isinstance(level[0], _NESTING):
                break
        if not all(isinstance(item, _NESTING) for item in level) or len(set(map(len, level))) > 1:
            raise InvalidArgument(f"its lists differ in length or depth at axis {len(shape)}")
        shape.append(len(level[0]))
        level = list(chain.from_iterable(level))
    if not level and component.shape:
        shape += [max(size, 0) for size in component.shape[len(shape) :]]  # An empty list hides the axes inside it.
    return tuple(shape), level


def _read_explicit(component: ResolvedComponent, tensor: dict[str, Any]) -> tuple[tuple[int, ...], Sequence[Any]]:
    """Read {"shape", "values", "dtype"?}, which can spell shapes such as [0, 3] that nested lists cannot."""
    shape, values = tensor["shape"], tensor.get("values")
    if not (
        tensor.keys() <= {"shape", "values", "dtype"}
        and isinstance(values, list)
        and isinstance(shape, list)
        and len(shape) <= MAX_RANK
        and all(type(size) is int and size >= 0 for size in shape)
    ):
        raise InvalidArgument('a tensor object needs "shape", a list of sizes, and "values", a flat list')
    if tensor.get("dtype", component.dtype_name) != component.dtype_name:
        raise InvalidArgument(f"dtype is {brief(tensor['dtype'])}, not {component.dtype_name}")
    if len(values) != math.prod(shape):
        raise InvalidArgument(f"{len(values)} values do not fill shape {shape}")
    return tuple(shape), values
