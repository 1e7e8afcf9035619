"""The element types, and the one rule for which values each of them takes."""

import base64
import math
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from batchfeed.errors import InvalidArgument
from batchfeed.schema.base import brief

DType = Literal[
    "bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64",
    "float16", "float32", "float64", "bfloat16", "string", "text",
]  # fmt: skip
Array = NDArray[Any]

STRING_DTYPES = ("string", "text")
NON_FINITE_SPELLINGS = {"nan": math.nan, "inf": math.inf, "-inf": -math.inf}
_LARGEST_EXACT_FLOAT = 2**53 - 1


class RoundedInteger(InvalidArgument):
    """An integer lies between two values of a float type."""


def numpy_dtype(dtype: DType) -> np.dtype[Any]:
    if dtype in STRING_DTYPES:
        return np.dtype(object)
    if dtype == "bfloat16":
        import ml_dtypes  # Imported late, because it can take longer than all other imports together.

        bfloat16: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)
        return bfloat16
    return np.dtype(dtype)


def is_bfloat16(dtype: np.dtype[Any]) -> bool:
    return dtype.type.__name__ == "bfloat16"


def is_float(dtype: np.dtype[Any]) -> bool:
    return dtype.kind == "f" or is_bfloat16(dtype)


def first_gap(dtype: np.dtype[Any]) -> int:
    """Where a float type has its first gap: it holds every integer up to this one, but not the next."""
    return 2**8 if is_bfloat16(dtype) else 2 << np.finfo(dtype).nmant


def integer_range(dtype: np.dtype[Any]) -> tuple[int, int]:
    return (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)


def is_long_integer(value: object) -> bool:
    """Whether it is an integer of over 64 bits, which neither NumPy nor orjson can hold."""
    return isinstance(value, int) and not -(2**63) <= value < 2**64


def dtype_name(dtype: object) -> object:
    """Spell a NumPy dtype or a Python type as its name; leave anything else for validation to judge."""
    if not isinstance(dtype, np.dtype | type):
        return dtype
    try:
        resolved = np.dtype(dtype)
    except TypeError:
        return dtype
    return {"U": "text", "S": "string"}.get(resolved.kind, resolved.name)


def cast_exactly(array: Array, target: np.dtype[Any]) -> Array:
    """`array` as a numeric `target`. Floats may be rounded; any other change of value is refused."""
    result = cast_array(array, target)
    if array.dtype.kind in "iu" and is_float(target) and array.size:
        gap = first_gap(target)
        if array.max() > gap or array.min() < -gap:
            wide = result.astype(np.float64)
            with np.errstate(invalid="ignore"):  # The largest integers are rounded up, out of their own type.
                changed = (wide.astype(array.dtype) != array) | (wide >= float(np.iinfo(array.dtype).max + 1))
            if changed.any():
                raise _rounded(array[changed].flat[0].item(), target)
    return result


def cast_array(array: Array, target: np.dtype[Any]) -> Array:
    """As `cast_exactly`, but integers may be rounded too. It is for a conversion that the user has asked for."""
    if array.dtype == target:
        return array
    if array.dtype.kind in "mM":
        raise InvalidArgument(f"{array.dtype.name} does not fit {target.name}; convert it to a number first")
    if not (array.dtype.kind in "iu" or is_float(array.dtype)):
        return cast_numbers(array.ravel().tolist(), target).reshape(array.shape)
    source = array.astype(np.float32) if is_bfloat16(array.dtype) else array
    with np.errstate(all="ignore"):
        result = source.astype(target)
        if is_float(target):
            changed = np.isfinite(source) & ~np.isfinite(result)
        else:
            low, high = integer_range(target)
            if source.dtype.kind == "f":
                source = source.astype(np.float64)
                # From 2^53 on, a float may be an integer that a parser has already rounded.
                low, high = max(low, -_LARGEST_EXACT_FLOAT), min(high, _LARGEST_EXACT_FLOAT)
            changed = (source < low) | (source > high) | (source != result)
    if changed.any():
        raise _does_not_fit(source[changed].flat[0].item(), target)
    return result


def cast_numbers(values: Sequence[Any], target: np.dtype[Any]) -> Array:
    """A flat sequence of Python or JSON values as a numeric `target`, under the rule of `cast_exactly`."""
    kinds = set(map(type, values))
    try:
        if kinds <= {bool} and (target.kind == "b" or not kinds):
            return np.array(values, target)
        if kinds == {int} and target.kind in "iu":
            return np.array(values, target)
        if kinds == {int} and is_float(target):
            return cast_exactly(np.array(values, np.int64), target)
        if kinds <= {int, float} and is_float(target):
            return _cast_to_floats(values, target) if int in kinds else cast_array(np.array(values), target)
    except OverflowError:
        pass  # Checking the values one by one, below, finds which of them is too large.
    numbers = [_number(value, target) for value in values]
    return _cast_to_floats(numbers, target) if is_float(target) else np.array(numbers, target)


def _cast_to_floats(numbers: Sequence[float], target: np.dtype[Any]) -> Array:
    wide = np.array(numbers, np.float64)
    result = cast_array(wide, target)
    large = np.flatnonzero(np.abs(wide) >= first_gap(target))
    for index, stored in zip(large.tolist(), result[large].tolist(), strict=True):
        if isinstance(number := numbers[index], int) and number != stored:
            raise _rounded(number, target)
    return result


def _scalar(value: Any) -> Any:
    """A NumPy scalar as a Python value. Dates and masked elements stay as they are, so that they are refused."""
    plain = (isinstance(value, np.generic) or type(value) is np.ndarray) and value.dtype.kind not in "mM"
    return value.item() if plain and value.ndim == 0 else value


def _number(value: Any, target: np.dtype[Any]) -> float:
    value = _scalar(value)
    if isinstance(value, bool):
        if target.kind == "b":
            return value
    elif is_float(target):
        if isinstance(value, str) and value in NON_FINITE_SPELLINGS:
            return NON_FINITE_SPELLINGS[value]
        if isinstance(value, float) or (isinstance(value, int) and value.bit_length() < 1024):
            return value
    elif isinstance(value, float):
        return int(cast_array(np.array(value), target))
    elif isinstance(value, int):
        low, high = integer_range(target)
        if low <= value <= high:
            return value
    raise _does_not_fit(value, target)


def _does_not_fit(value: object, target: np.dtype[Any]) -> InvalidArgument:
    return InvalidArgument(f"{'null' if value is None else brief(value)} does not fit {target.name}")


def _rounded(integer: int, target: np.dtype[Any]) -> InvalidArgument:
    return RoundedInteger(f"{brief(integer)} would be rounded in {target.name}")


def encode_string(value: object, dtype: DType) -> bytes:
    """One element of a `string` or `text` component as the bytes that are stored."""
    value = _scalar(value)
    try:
        if isinstance(value, str):
            return value.encode()
        if isinstance(value, dict) and value.keys() == {"b64"} and isinstance(value["b64"], str):
            value = base64.b64decode(value["b64"], validate=True)
        if isinstance(value, bytes | bytearray | memoryview):
            data = bytes(value)
            if dtype == "text":
                data.decode()
            return data
    except UnicodeError:
        raise InvalidArgument(f"{brief(value)} is not valid UTF-8") from None
    except ValueError:
        raise InvalidArgument(f"{brief(value)} is not valid base64") from None
    raise InvalidArgument(f"{'null' if value is None else brief(value)} is not a string")


def json_value(value: Any) -> Any:
    """One element as JSON spells it: the inverse of `cast_numbers` and `encode_string`."""
    if isinstance(value, bytes):
        try:
            return value.decode()
        except UnicodeDecodeError:
            return {"b64": base64.b64encode(value).decode()}
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    return value
