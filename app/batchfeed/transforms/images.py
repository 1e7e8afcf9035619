"""The image steps. Each takes images of one shape along a first axis, and may overwrite them."""

import math
from typing import Any

import numpy as np

from batchfeed.extras import need
from batchfeed.records.rows import as_bytes
from batchfeed.schema.dtypes import Array, integer_range, is_float
from batchfeed.schema.image_steps import Resize


def library(module: str) -> Any:
    return need(module, "images", "resizing, rotating or blurring images")


def crop_center(images: Array, shape: tuple[int, int]) -> Array:
    top, left = ((side - size) // 2 for side, size in zip(images.shape[1:], shape, strict=False))
    return np.ascontiguousarray(images[:, top : top + shape[0], left : left + shape[1]])


def crop(images: Array, shape: tuple[int, int], padding: int, fractions: Array) -> Array:
    """`fractions`, from 0 up to 1, say how far down and across each image its crop lies."""
    count, height, width, *channels = images.shape
    images = np.ascontiguousarray(images)
    if padding:
        padded = np.zeros((count, height + 2 * padding, width + 2 * padding, *channels), images.dtype)
        _windows(padded, height, width)[:, padding, padding] = _windows(images, height, width)[:, 0, 0]
        images = padded
    windows = _windows(images, *shape)
    tops, lefts = (fractions * windows.shape[1:3]).astype(np.int64).T
    crops: Array = np.ascontiguousarray(windows[np.arange(count), tops, lefts])
    return crops.view(images.dtype).reshape(count, *shape, *channels)


def _windows(images: Array, height: int, width: int) -> Array:
    """A view of every possible crop, indexed by image, top and left. Each row is one element, so it is copied whole."""
    count, rows, columns, *channels = images.shape
    pixel = images.itemsize * math.prod(channels)
    line = columns * pixel
    shape, strides = (count, rows - height + 1, columns - width + 1, height), (rows * line, line, pixel, line)
    return np.ndarray(shape, f"V{width * pixel}", as_bytes(images), strides=strides)


def flip(batch: Array, axis: int, chosen: Array) -> Array:
    if not chosen.any():
        return batch
    picked = batch[chosen]
    if axis == 2 and batch.ndim == 4 and batch.shape[3] <= 4:
        # NumPy is slow over a short last axis, so each channel is mirrored as one long run of pixels. That also
        # reverses the order of the rows and of the images, which the assignment puts right.
        pixels = picked.reshape(-1, batch.shape[3])
        mirrored = np.empty_like(pixels)
        for channel in range(batch.shape[3]):
            mirrored[:, channel] = pixels[::-1, channel]
        batch[chosen] = mirrored.reshape(picked.shape)[::-1, ::-1]
    else:
        batch[chosen] = np.flip(picked, axis)
    return batch


def turn(images: Array, quarters: Array) -> Array:
    for count in set(quarters.tolist()) - {0}:
        chosen = quarters == count
        images[chosen] = np.rot90(images[chosen], count, (1, 2))
    return images


def rotate(images: Array, degrees: Array) -> Array:
    ndimage = library("scipy.ndimage")
    for index in np.flatnonzero(~np.isnan(degrees)):
        images[index] = _like(ndimage.rotate(_real(images[index]), degrees[index], reshape=False), images)
    return images


def blur(images: Array, sigmas: Array) -> Array:
    ndimage = library("scipy.ndimage")
    for sigma in set(sigmas[sigmas > 0].tolist()):
        chosen = sigmas == sigma
        images[chosen] = _like(ndimage.gaussian_filter(_real(images[chosen]), sigma, axes=(1, 2)), images)
    return images


def resize(images: Array, step: Resize) -> Array:
    if images.shape[1:3] == step.shape:
        return images
    if step.interpolation == "nearest":  # Indexing, unlike Pillow, keeps labels and wide integers exact.
        for axis, size in enumerate(step.shape, 1):
            images = images.take((2 * np.arange(size) + 1) * images.shape[axis] // (2 * size), axis)
        return images
    pillow = library("PIL.Image")
    method = pillow.Resampling[step.interpolation.upper()]

    def resized(image: Array) -> Array:
        return np.asarray(pillow.fromarray(np.ascontiguousarray(image)).resize(step.shape[::-1], method))

    if images.dtype == np.uint8 and images.shape[3:] in ((), (3,)):
        return np.stack([resized(image) for image in images])
    planes = np.moveaxis(images.reshape(*images.shape[:3], -1), 3, 1).astype(np.float32)
    result = np.array([[resized(plane) for plane in image] for image in planes])
    return _like(np.moveaxis(result, 1, 3).reshape(len(images), *step.shape, *images.shape[3:]), images)


def _real(images: Array) -> Array:
    wide = images.dtype.itemsize > 2 and images.dtype != np.float32
    return images.astype(np.float64 if wide else np.float32, copy=False)


def _like(values: Array, images: Array) -> Array:
    """Interpolated values in the images' dtype. Integers are rounded, and kept in range."""
    if not is_float(images.dtype):
        low, high = integer_range(images.dtype)
        # The bound is just under `high + 1`, because a wide `high` would itself be rounded up and out of range.
        values = np.clip(np.rint(values), low, np.nextafter(values.dtype.type(high + 1), 0))
    return values.astype(images.dtype, order="C", copy=False)
