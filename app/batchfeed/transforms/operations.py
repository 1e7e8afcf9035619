"""What each step does to a batch of records of one shape. A step may overwrite the batch."""

from typing import Any

import numpy as np

from batchfeed.records.buffers import allocate
from batchfeed.schema import image_steps, steps
from batchfeed.schema.dtypes import Array
from batchfeed.schema.pipeline import converted
from batchfeed.schema.steps import EPSILON, Step
from batchfeed.transforms import images

_LONG_ROW = 8192  # A ufunc copies shorter rows through its buffer, which is slower.


def operate(step: Step, batch: Array, choices: Any, statistic: Any) -> Array:
    match step:
        case steps.Arithmetic():
            return _calculate(step, as_floats(batch), statistic)
        case steps.RandomReverse():
            return images.flip(batch, 1, choices)
        case steps.SequencePadding():
            return _truncate(step, batch)
        case image_steps.CropCenter():
            return images.crop_center(batch, step.shape)
        case image_steps.Resize():
            return images.resize(batch, step)
        case image_steps.Blur():
            return images.blur(batch, np.full(len(batch), step.sigma))
        case image_steps.RandomCrop():
            return images.crop(batch, step.crop_shape, step.padding, choices)
        case image_steps.RandomFlip():
            return images.flip(batch, 1 if step.method == "random_flip_updown" else 2, choices)
        case image_steps.RandomQuarterTurns():
            return images.turn(batch, choices)
        case image_steps.RandomRotation():
            return images.rotate(batch, choices)
        case image_steps.RandomBlur():
            return images.blur(batch, choices)
    raise NotImplementedError(step.method)


def as_floats(batch: Array) -> Array:
    if batch.dtype in (np.float32, np.float64):
        return np.ascontiguousarray(batch)
    floats = allocate(4 * batch.size).view(np.float32).reshape(batch.shape)
    floats[...] = batch
    return floats


def _calculate(step: steps.Arithmetic, batch: Array, statistic: Any) -> Array:
    if not batch.size:
        return batch
    match step:
        case steps.ImageNormalization():
            batch /= 255
        case steps.Samplewise():
            axes = tuple(range(1, 1 + step.reduced_axes(batch.shape[1:])))
            if step.method == "samplewise_zero_center":
                batch -= batch.mean(axes, np.float64, keepdims=True).astype(batch.dtype)
            else:
                batch /= (batch.std(axes, np.float64, keepdims=True) + EPSILON).astype(batch.dtype)
        case steps.FeaturewiseZeroCenter():
            _broadcast(np.subtract, batch, np.asarray(statistic, batch.dtype))
        case steps.FeaturewiseStdnorm():
            _broadcast(np.divide, batch, np.asarray(statistic, batch.dtype) + EPSILON)
        case steps.ZcaWhitening():
            return np.asarray(batch.reshape(len(batch), -1) @ np.asarray(statistic, batch.dtype)).reshape(batch.shape)
    return batch


def _broadcast(operation: np.ufunc, batch: Array, statistic: Array) -> None:
    """Apply the statistic in place. NumPy is several times faster if it is first repeated into a long row."""
    if statistic.size == 1 or statistic.shape != batch.shape[-statistic.ndim :]:
        operation(batch, statistic, out=batch)
        return
    flat, row = batch.reshape(-1), statistic.ravel()
    while len(row) < _LONG_ROW and 8 * len(row) <= len(flat):
        row = np.concatenate([row] * 8)
    rest = len(flat) % len(row)
    for part, operand in ((flat[rest:].reshape(-1, len(row)), row), (flat[:rest], row[:rest])):
        operation(part, operand, out=part)


def _truncate(step: steps.SequencePadding, batch: Array) -> Array:
    if step.maxlen is not None and batch.shape[1] > step.maxlen:
        start = batch.shape[1] - step.maxlen if step.truncating == "pre" else 0
        batch = batch[:, start : start + step.maxlen]
    return batch if step.dtype is None or batch.dtype == object else converted(batch, step.dtype)
