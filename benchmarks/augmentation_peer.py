"""The augmentation benchmark's pipeline in tf.data. It runs in a Python that has TensorFlow, and prints JSON."""

import json
import sys
import time

import numpy as np
import tensorflow as tf

AUTO = tf.data.AUTOTUNE


def pipelines(images: np.ndarray, mean: np.ndarray, std: np.ndarray, batch: int, padding: int) -> dict:
    side = images.shape[1]
    margins = [[padding, padding], [padding, padding], [0, 0]]

    def augment(image):
        return tf.image.random_flip_left_right(tf.image.random_crop(tf.pad(image, margins), images.shape[1:]))

    def augment_batch(images):
        corners = tf.random.uniform([2, batch, 1], 0, 2 * padding + 1, tf.int32)
        flipped = tf.random.uniform([batch, 1]) < 0.5
        rows = tf.gather(tf.pad(images, [[0, 0], *margins]), corners[0] + tf.range(side), axis=1, batch_dims=1)
        columns = corners[1] + tf.where(flipped, tf.range(side - 1, -1, -1), tf.range(side))
        return tf.gather(rows, columns, axis=2, batch_dims=1)

    def scale(images):
        return (tf.cast(images, tf.float32) - mean) / std

    source = tf.data.Dataset.from_tensor_slices(images)
    return {
        "tf.data, parallel map over images": source.map(augment, AUTO).batch(batch).map(scale, AUTO).prefetch(AUTO),
        "tf.data, vectorised over the batch": source.batch(batch, drop_remainder=True)
        .map(lambda images: scale(augment_batch(images)), AUTO)
        .prefetch(AUTO),
    }


def main() -> None:
    given = np.load(sys.argv[1])
    images, results = given["images"], {}
    for name, dataset in pipelines(
        images, given["mean"], given["std"], int(given["batch"]), int(given["padding"])
    ).items():
        results[name] = []
        for _ in range(int(given["runs"])):
            wall, cpu = time.perf_counter(), time.process_time()
            assert sum(len(batch.numpy()) for batch in dataset) == len(images)
            results[name].append((time.perf_counter() - wall, time.process_time() - cpu))
    print(json.dumps(results))


if __name__ == "__main__":
    main()
