"""Learns to tell drawn shapes apart, from images that a queue augments and preprocesses."""

import numpy as np
from PIL import Image, ImageDraw

import batchfeed as bf
from batchfeed.errors import BatchfeedError

SHAPES = ["disc", "cross", "triangle"]
SIDE = 16

preprocessing = bf.ImagePreprocessing()
preprocessing.add_resize((SIDE, SIDE))
preprocessing.add_featurewise_zero_center(per_channel=True)
preprocessing.add_featurewise_stdnorm(per_channel=True)

augmentation = bf.ImageAugmentation()
augmentation.add_random_flip_leftright()
augmentation.add_random_rotation(max_angle=15)

COMPONENTS = [
    bf.input_data(
        [None, None, None, 3],
        dtype="uint8",
        data_preprocessing=preprocessing,
        data_augmentation=augmentation,
        name="image",
    ),
    bf.Component("label", "int64"),
]


def draw(label: int, random: np.random.Generator) -> np.ndarray:
    """A bright shape on dark noise, in an image of any size."""
    height, width = random.integers(20, 41, 2)
    image = Image.fromarray(random.integers(80, size=(height, width, 3), dtype=np.uint8))
    pen, colour = ImageDraw.Draw(image), tuple(random.integers(130, 256, 3).tolist())
    left, top, right, bottom = (random.uniform(-0.08, 0.08, 4) + np.array([0.15, 0.15, 0.85, 0.85])) * (
        [width, height] * 2
    )
    if SHAPES[label] == "disc":
        pen.ellipse([left, top, right, bottom], colour)
    elif SHAPES[label] == "cross":
        pen.line([left, top, right, bottom], colour, 3)
        pen.line([left, bottom, right, top], colour, 3)
    else:
        pen.polygon([left, bottom, right, bottom, (left + right) / 2, top], colour)
    return np.asarray(image)


def filled_queue(client: bf.Client, count: int, random: np.random.Generator) -> bf.Queue:
    queue = client.create_queue(kind="random_shuffle", components=COMPONENTS, seed=1, fit_records=256)
    labels = random.integers(len(SHAPES), size=count)
    queue.enqueue_many({"image": [draw(label, random) for label in labels], "label": labels})
    queue.close()
    return queue


def scores(weights: np.ndarray, images: np.ndarray) -> np.ndarray:
    return images.reshape(len(images), -1) @ weights


def main() -> None:
    client, random = bf.Client(), np.random.default_rng(0)
    train, test = filled_queue(client, 1024, random), filled_queue(client, 200, random)

    weights = np.zeros((SIDE * SIDE * 3, len(SHAPES)), np.float32)
    for batch in train.batches(32, training=True):
        logits = scores(weights, batch["image"])
        errors = np.exp(logits - logits.max(axis=1, keepdims=True))
        errors = errors / errors.sum(axis=1, keepdims=True) - np.eye(len(SHAPES))[batch["label"]]
        weights -= 0.02 * batch["image"].reshape(batch.count, -1).T @ errors / batch.count

    statistics = train.statistics()
    test.set_statistics(statistics)
    hits = [scores(weights, each["image"]).argmax(axis=1) == each["label"] for each in test.batches(50, training=False)]
    print(f"test accuracy {np.concatenate(hits).mean():.4f}")
    train.delete()
    test.delete()

    image = preprocessing.apply([draw(SHAPES.index("cross"), random)], statistics["image"])
    print(f"a new cross is taken for a {SHAPES[scores(weights, image).argmax()]}")


if __name__ == "__main__":
    try:
        main()
    except BatchfeedError as error:
        raise SystemExit(error) from None
