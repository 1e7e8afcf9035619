"""Components with pipelines, and records for them."""

import numpy as np

import batchfeed as bf


def image(shape=(8, 8, 3), preprocessing=None, augmentation=None, dtype="uint8"):
    return bf.input_data([None, *shape], None, dtype, preprocessing, augmentation, "x")


def cifar():
    preprocessing = bf.ImagePreprocessing().add_featurewise_zero_center(per_channel=True).add_featurewise_stdnorm()
    augmentation = bf.ImageAugmentation().add_random_crop((8, 8), padding=2).add_random_flip_leftright()
    return image(preprocessing=preprocessing, augmentation=augmentation)


def centred():
    """Scalars whose mean is fitted."""
    return bf.input_data([None], data_preprocessing=bf.DataPreprocessing().add_featurewise_zero_center(), name="x")


def pixels(*shape, seed=0):
    return np.random.default_rng(seed).integers(256, size=shape, dtype=np.uint8)


async def drain(stream):
    async with stream:
        return [batch async for batch in stream]
