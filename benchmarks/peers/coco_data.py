"""Seeded, synthetic boxes, masks and poses with the proportions of a detector's output on COCO val2017."""

from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray
from pycocotools import mask

_CATEGORIES, _OBJECTS_PER_IMAGE, _DETECTIONS_PER_IMAGE = 80, 7.3, 100
_SIZE, _CORNERS, _POSES_PER_IMAGE = (480, 640), 24, 20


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


def masked_scene(images: int) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    """The annotations and results of `scene`, with a lobed shape in each box.

    As in COCO's files, an object is a polygon, a crowd is a list of run lengths, and a result is their string.
    """
    rng, (truth, rows) = np.random.default_rng(1), scene(images)
    turn = np.linspace(0, 2 * np.pi, _CORNERS, endpoint=False)

    def outlines(boxes: NDArray[np.float64]) -> list[list[float]]:
        reach = 0.9 + 0.1 * np.sin(turn * rng.integers(2, 6, (len(boxes), 1)) + rng.uniform(0, 7, (len(boxes), 1)))
        unit = (np.stack([np.cos(turn), np.sin(turn)], 1) * reach[:, :, None] + 1) / 2
        return (boxes[:, None, :2] + unit * boxes[:, None, 2:]).round(2).reshape(len(boxes), -1).tolist()

    objects = truth["annotations"]
    for own, outline in zip(objects, outlines(np.array([own["bbox"] for own in objects])), strict=True):
        own["segmentation"] = [outline]
        if own["iscrowd"]:
            pixels = mask.decode(mask.frPyObjects([outline], *_SIZE)).ravel("F")
            edges = np.flatnonzero(np.diff(pixels, prepend=0, append=2))
            own["segmentation"] = {"size": _SIZE, "counts": np.diff(edges, prepend=0).tolist()}
    masks = (own | {"counts": own["counts"].decode()} for own in mask.frPyObjects(outlines(rows[:, 1:5]), *_SIZE))
    return truth, [
        {"image_id": own.image_id, "category_id": own.category_id, "segmentation": shape, "score": own.score}
        for own, shape in zip(as_records(rows), masks, strict=True)
    ]


def posed_scene(images: int) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    """Annotations of people, and 20 poses for each image in float32 with every digit, as a model's `tolist` gives."""
    rng, (truth, _) = np.random.default_rng(2), scene(images)
    people = [own | {"category_id": 1} for own in truth["annotations"] if own["category_id"] == 1]
    box, frame = (np.array([own[key] for own in people]) for key in ("bbox", "image_id"))
    points = (box[:, None, :2] + rng.random((len(box), 17, 2)) * box[:, None, 2:]).round()
    seen = rng.random((len(box), 17, 1)) < rng.uniform(-0.5, 1.2, (len(box), 1, 1))
    labels = (np.dstack([points, np.full(seen.shape, 2)]) * seen).astype(int).reshape(-1, 51).tolist()
    for own, numbers in zip(people, labels, strict=True):
        own |= {"keypoints": numbers, "num_keypoints": numbers[2::3].count(2)}

    home = np.repeat([image["id"] for image in truth["images"]], _POSES_PER_IMAGE)
    first, last = (np.searchsorted(frame, home, side) for side in ("left", "right"))
    near = rng.random(len(home)) < ((last - first) * 0.15).clip(max=0.8)
    source = np.where(near, first + rng.integers(0, (last - first).clip(1)), rng.integers(0, len(box), len(home)))
    noise = rng.uniform(0.01, 0.15, len(home))
    found = points[source] + rng.normal(0, 1, (len(home), 17, 2)) * noise[:, None, None] * box[source, None, 2:]
    poses = np.dstack([found, rng.random((len(home), 17, 1))]).astype(np.float32).reshape(-1, 51)
    scores = (rng.random(len(home)) * np.where(near, np.exp(-6 * noise), 0.25)).astype(np.float32)
    return truth | {"annotations": people, "categories": [{"id": 1, "name": "person"}]}, [
        {"image_id": image, "category_id": 1, "keypoints": pose, "score": score}
        for image, pose, score in zip(home.tolist(), poses.tolist(), scores.tolist(), strict=True)
    ]
