"""Seeded, synthetic boxes with the proportions of a detector's output on COCO val2017."""

from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

_CATEGORIES, _OBJECTS_PER_IMAGE, _DETECTIONS_PER_IMAGE = 80, 7.3, 100


def scene(images: int) -> tuple[dict[str, Any], NDArray[np.float64]]:
    """An annotation file's content, and rows of image, x, y, w, h, score, category.

    A third of the detections are noisy copies of objects, and half of the rest have a category that is in the image.
    """
    rng = np.random.default_rng(0)
    frequency = 1 / np.arange(1, _CATEGORIES + 1) ** 1.1  # the first category has a quarter of the objects
    frequency /= frequency.sum()

    def anywhere(count: int) -> NDArray[np.float64]:
        size = np.exp(rng.uniform(2.2, 5.6, (count, 1)) + rng.normal(0, 0.3, (count, 2))).clip(max=470)
        return np.hstack([rng.uniform(0, [640, 480] - size), size])

    counts = rng.geometric(1 / _OBJECTS_PER_IMAGE, images)
    frame = np.repeat(np.arange(images), counts)
    themes = rng.choice(_CATEGORIES, (images, 4), p=frequency)  # objects come in crowds of one kind
    label, box = themes[frame, rng.integers(0, 4, len(frame))] + 1, anywhere(len(frame)).round(2)
    crowd = rng.random(len(frame)) < 0.012

    total = images * _DETECTIONS_PER_IMAGE
    home = np.repeat(np.arange(images), _DETECTIONS_PER_IMAGE)
    source = (counts.cumsum() - counts)[home] + rng.integers(0, counts[home])
    near = rng.random(total) < (counts[home] * 0.05).clip(max=0.8)
    noise = rng.uniform(0.02, 0.35, total)
    copies = box[source] + rng.normal(0, 1, (total, 4)) * noise[:, None] * np.tile(box[source, 2:], 2)
    boxes = np.abs(np.where(near[:, None], copies, anywhere(total))).round(2)
    labels = np.where(near | (rng.random(total) < 0.5), label[source], rng.choice(_CATEGORIES, total, p=frequency) + 1)
    scores = (rng.random(total) ** 2 * np.where(near, np.exp(-6 * noise), 0.25)).astype(np.float32)
    rows = np.column_stack([home * 7 + 1, boxes, scores, labels])[np.lexsort((-scores, home))]

    objects = zip((frame * 7 + 1).tolist(), label.tolist(), box.tolist(), crowd.tolist(), strict=True)
    truth = {
        "info": {},
        "images": [{"id": n * 7 + 1, "width": 640, "height": 480, "file_name": f"{n}.jpg"} for n in range(images)],
        "categories": [{"id": n, "name": f"class {n}"} for n in range(1, _CATEGORIES + 1)],
        "annotations": [
            {"id": n, "image_id": i, "category_id": c, "bbox": b, "area": b[2] * b[3] * 0.6, "iscrowd": int(many)}
            for n, (i, c, b, many) in enumerate(objects, 1)
        ],
    }
    return truth, rows


class _Result(msgspec.Struct, gc=False):
    image_id: int
    category_id: int
    bbox: list[float]
    score: float


def as_records(rows: NDArray[np.float64]) -> list[_Result]:
    columns = rows[:, 0].astype(int), rows[:, 6].astype(int), rows[:, 1:5], rows[:, 5]
    return list(map(_Result, *(column.tolist() for column in columns)))
