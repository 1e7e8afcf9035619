"""Draws inputs.png: images as they are stored, and as a queue delivers them."""

import asyncio
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

import batchfeed as bf

SIZES = [(96, 128), (120, 100), (104, 104), (96, 140), (128, 96)]
ROOFS = ["#c0392b", "#6c3483", "#1f618d", "#d35400", "#117a65"]
CELL, MARGIN, LABELS = 150, 12, 200


def scene(height: int, width: int, roof: str) -> np.ndarray:
    image = Image.new("RGB", (400, 400), "#aed6f1")
    pen = ImageDraw.Draw(image)
    pen.rectangle([0, 290, 400, 400], "#58b368")
    pen.ellipse([275, 55, 350, 130], "#f9d423")
    pen.rectangle([95, 190, 255, 320], "#fdf2e0")
    pen.rectangle([110, 105, 135, 170], "#5d4037")
    pen.polygon([75, 190, 275, 190, 175, 100], roof)
    pen.rectangle([115, 240, 155, 320], "#5d4037")
    pen.rectangle([190, 220, 235, 260], "#3498db")
    return np.asarray(image.resize((width, height), Image.Resampling.LANCZOS))


async def rows() -> list[tuple[str, list[np.ndarray]]]:
    augmentation = bf.ImageAugmentation().add_random_crop((88, 88), padding=4).add_random_flip_leftright()
    augmentation.add_random_rotation(25).add_random_blur(2)
    preprocessing = bf.ImagePreprocessing().add_crop_center((88, 88)).add_image_normalization()
    queue = bf.FIFOQueue(
        [bf.input_data([None, None, None, 3], None, "uint8", preprocessing, augmentation, "x")], seed=4
    )
    stored = [scene(*size, roof) for size, roof in zip(SIZES, ROOFS, strict=True)]
    result = [("Stored\nuint8, any size", stored)]
    labels = ["training=False\ncentre crop, scale", "training=True\nrandom crop, flip,\nrotation and blur first"]
    for row, label in enumerate([*labels, "training=True\nthe next epoch"]):
        await queue.enqueue_many({"x": stored})
        batch = await queue.dequeue_many(len(stored), training=row > 0)
        result.append((label, list((batch["x"] * 255).round().astype(np.uint8))))
    return result


def main() -> None:
    table = asyncio.run(rows())
    heights = [max(len(image) for image in images) + 2 * MARGIN for _, images in table]
    page = Image.new("RGB", (LABELS + CELL * len(SIZES), sum(heights)), "white")
    pen, top = ImageDraw.Draw(page), 0
    for (label, images), height in zip(table, heights, strict=True):
        pen.multiline_text((MARGIN, top + height // 2), label, "#222222", ImageFont.load_default(16), "lm")
        for column, image in enumerate(images):
            corner = LABELS + column * CELL + (CELL - image.shape[1]) // 2, top + (height - len(image)) // 2
            page.paste(Image.fromarray(image), corner)
        top += height
    page.save(Path(__file__).with_name("inputs.png"), optimize=True)


if __name__ == "__main__":
    main()
