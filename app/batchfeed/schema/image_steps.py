"""The steps that treat a record as an image: height x width, or height x width x channels. They keep its dtype."""

import math
from typing import Annotated, Literal

from pydantic import Field

from batchfeed.errors import InvalidArgument
from batchfeed.schema.base import Count, Positive, counted_as
from batchfeed.schema.shapes import VARIABLE
from batchfeed.schema.steps import Real, Step, Tensor, check_numeric

MAX_SIDE = 2**16
MAX_SIGMA = 100

Side = Annotated[Positive, Field(le=MAX_SIDE)]
Sigma = Annotated[Real, Field(le=MAX_SIGMA)]


class ImageStep(Step):
    def output(self, tensor: Tensor) -> Tensor:
        check_numeric(tensor)
        if len(tensor.shape) not in (2, 3) or VARIABLE in tensor.shape[2:]:
            raise InvalidArgument(
                f"it needs [height, width], or [height, width, channels] with fixed channels, not {list(tensor.shape)}"
            )
        if 0 in tensor.shape:
            raise InvalidArgument(f"an image of shape {list(tensor.shape)} is empty")
        return tensor._replace(shape=(*self._sides(*tensor.shape[:2]), *tensor.shape[2:]))

    def _sides(self, height: int, width: int) -> tuple[int, int]:
        return height, width


def _cropped(crop: tuple[int, int], height: int, width: int, padding: int = 0) -> tuple[int, int]:
    if any(side != VARIABLE and side + 2 * padding < size for side, size in zip((height, width), crop, strict=True)):
        padded = f" padded by {padding}" if padding else ""
        raise InvalidArgument(f"a crop of {list(crop)} is larger than an image of {[height, width]}{padded}")
    return crop


class CropCenter(ImageStep):
    """Keep the middle. An odd margin leaves the larger part at the bottom or right."""

    method: Literal["crop_center"] = "crop_center"
    shape: tuple[Side, Side]

    def _sides(self, height: int, width: int) -> tuple[int, int]:
        return _cropped(self.shape, height, width)


class Resize(ImageStep):
    """Stretch to a height and width."""

    library = "PIL.Image"

    method: Literal["resize"] = "resize"
    shape: tuple[Side, Side]
    interpolation: Literal["nearest", "bilinear", "bicubic"] = "bilinear"

    def _sides(self, height: int, width: int) -> tuple[int, int]:
        return self.shape

    def working_size(self, tensor: Tensor) -> int:
        # One axis is resized at a time, so the image in between may have the larger size on both axes.
        return math.prod(map(max, tensor.shape, self.output(tensor).shape))


class Blur(ImageStep):
    """A Gaussian blur over height and width."""

    library = "scipy.ndimage"

    method: Literal["blur"] = "blur"
    sigma: Sigma = 1.0


class RandomCrop(ImageStep):
    """Put zeros on every side, and crop at a uniformly chosen place."""

    method: Literal["random_crop"] = "random_crop"
    crop_shape: tuple[Side, Side]
    padding: Annotated[Count, Field(le=MAX_SIDE)] = 0

    def _sides(self, height: int, width: int) -> tuple[int, int]:
        return _cropped(self.crop_shape, height, width, self.padding)

    def working_size(self, tensor: Tensor) -> int:
        sides = (max(side + 2 * self.padding, size) for side, size in zip(tensor.shape, self.crop_shape, strict=False))
        return math.prod((*sides, *tensor.shape[2:]))


class RandomFlip(ImageStep):
    """Mirror half the images."""

    method: Literal["random_flip_leftright", "random_flip_updown"]


class RandomQuarterTurns(ImageStep):
    """Turn counter-clockwise by a uniformly chosen number of quarters."""

    method: Literal["random_90degrees_rotation"] = "random_90degrees_rotation"
    rotations: Annotated[
        tuple[Annotated[Count, Field(le=3)], ...], Field(min_length=1, max_length=64), counted_as("rotations")
    ] = Field(default=(0, 1, 2, 3))

    def _sides(self, height: int, width: int) -> tuple[int, int]:
        if height != width and VARIABLE not in (height, width) and any(turns % 2 for turns in self.rotations):
            raise InvalidArgument(
                f"an odd number of turns needs a square image, not {[height, width]}; crop first, or use rotations 0, 2"
            )
        return height, width


class RandomRotation(ImageStep):
    """Rotate half the images by a uniform angle, keeping their size and filling with zeros."""

    library = "scipy.ndimage"

    method: Literal["random_rotation"] = "random_rotation"
    max_angle: Annotated[Real, Field(le=360)] = Field(default=20.0, description="In degrees, either way.")


class RandomBlur(ImageStep):
    """Blur half the images, with a uniform sigma."""

    library = "scipy.ndimage"

    method: Literal["random_blur"] = "random_blur"
    sigma_max: Sigma = 5.0
