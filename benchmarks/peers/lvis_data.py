"""Seeded, synthetic boxes with the proportions of a detector's output on LVIS val."""

from pathlib import Path

import msgspec
import numpy as np
from numpy.typing import NDArray

from benchmarks.peers.coco_data import as_records

_CATEGORIES, _OBJECTS_PER_IMAGE, _DETECTIONS_PER_IMAGE = 1203, 12.3, 300
_THEMES, _NEGATIVES, _OUTLINE = 5, 8, 100  # classes in an image, those verified absent, and a polygon's numbers


def write_scene(annotations: Path, results: Path, images: int) -> None:
    """Objects have polygons, which boxes do not need, because they are most of the real file."""
    rng = np.random.default_rng(0)
    share = 1 / np.arange(5, _CATEGORIES + 5) ** 1.2
    share /= share.sum()

    def anywhere(count: int) -> NDArray[np.float64]:
        size = np.exp(rng.uniform(1.8, 5.4, (count, 1)) + rng.normal(0, 0.3, (count, 2))).clip(max=470)
        return np.hstack([rng.uniform(0, [640, 480] - size), size])

    counts = rng.geometric(1 / _OBJECTS_PER_IMAGE, images)
    frame, firsts = np.repeat(np.arange(images), counts), counts.cumsum() - counts
    themes = rng.choice(_CATEGORIES, (images, _THEMES), p=share) + 1
    label, box = themes[frame, rng.integers(0, _THEMES, len(frame))], anywhere(len(frame)).round(2)
    outline = rng.uniform(0, 480, _OUTLINE).round(2).tolist()

    def image(number: int) -> dict[str, object]:
        present = set(label[firsts[number] :][: counts[number]].tolist())
        return {
            "id": number + 1,
            "width": 640,
            "height": 480,
            "coco_url": f"train2017/{number + 1:012}.jpg",
            "neg_category_ids": sorted(set(rng.integers(1, _CATEGORIES + 1, _NEGATIVES).tolist()) - present),
            "not_exhaustive_category_ids": [own for own in sorted(present) if rng.random() < 0.1],
        }

    objects = enumerate(zip((frame + 1).tolist(), label.tolist(), box.tolist(), strict=True), 1)
    truth = {
        "info": {},
        "images": list(map(image, range(images))),
        "categories": [
            {"id": n + 1, "name": f"class {n + 1}", "frequency": "fcr"[3 * n // _CATEGORIES]}
            for n in range(_CATEGORIES)
        ],
        "annotations": [
            {"id": n, "image_id": i, "category_id": c, "bbox": b, "area": b[2] * b[3] * 0.6, "segmentation": [outline]}
            for n, (i, c, b) in objects
        ],
    }
    annotations.write_bytes(msgspec.json.encode(truth))

    def detect(frames: NDArray[np.int64]) -> bytes:
        home = np.repeat(frames, _DETECTIONS_PER_IMAGE)
        source, total = firsts[home] + rng.integers(0, counts[home]), len(home)
        near, noise = rng.random(total) < (counts[home] * 0.012).clip(max=0.8), rng.uniform(0.02, 0.35, total)
        copies = box[source] + rng.normal(0, 1, (total, 4)) * noise[:, None] * np.tile(box[source, 2:], 2)
        boxes = np.abs(np.where(near[:, None], copies, anywhere(total))).astype(np.float32)
        labels = np.where(near | (rng.random(total) < 0.15), label[source], rng.choice(_CATEGORIES, total, p=share) + 1)
        scores = (rng.random(total) ** 2 * np.where(near, np.exp(-6 * noise), 0.25)).astype(np.float32)
        rows = np.column_stack([home + 1, boxes, scores, labels])[np.lexsort((-scores, home))]
        return msgspec.json.encode(as_records(rows))[1:-1]

    with results.open("wb") as file:
        for first in range(0, images, 100):
            file.write((b"," if first else b"[") + detect(np.arange(first, min(first + 100, images))))
        file.write(b"]")
