"""Small data sets in DOTA's layout, and a detector of planted boxes that knows a tile by its pixels."""

import cv2
import numpy as np
import torch

from gpueval.ops.polygons import rectangle_corners

NAMES = ["plane", "small-vehicle", "ship"]
TILES = {"tile": 96, "tile_overlap": 40}
_CELL = 40  # holds one object and its detection, so no tile boundary cuts it in every tile, and NMS drops no other


def image_id(frame):
    return f"P{frame:04}"


def corners(boxes):
    return rectangle_corners(torch.tensor(np.array(boxes, np.float64).reshape(-1, 5))).numpy()


def planted(seed, sizes, noise=1.0):
    """Objects as (frame, label, difficult, corners), and detections as (frame, label, score, cx cy w h angle)."""
    rng, objects, detections = np.random.default_rng(seed), [], []
    for frame, (height, width) in enumerate(sizes):
        for row, column in np.ndindex(height // _CELL, width // _CELL):
            box = np.array([(column + 0.5) * _CELL, (row + 0.5) * _CELL, *rng.uniform([16, 6, -1.5], [24, 9, 1.5])])
            label, is_there, is_found = int(rng.integers(3)), *(rng.random(2) < 0.85)
            objects += [(frame, label, int(rng.random() < 0.1), corners(box)[0].round(1))] * int(is_there)
            found = box + rng.uniform(-noise, noise, 5) * [2, 2, 2, 1, 0.15]
            detections += [(frame, label, rng.uniform(0.01, 1), found)] * int(is_found)
    return objects, detections


def with_corners(detections):
    return [(*row[:3], corners(row[3])[0]) for row in detections]


def write_labels(folder, objects, frames):
    folder.mkdir(parents=True, exist_ok=True)
    for frame in range(frames):
        lines = [f"{' '.join(map(str, box))} {NAMES[label]} {flag}" for f, label, flag, box in objects if f == frame]
        (folder / f"{image_id(frame)}.txt").write_text("\r\n".join(["imagesource:GoogleEarth", "gsd:0.1", *lines, ""]))
    return folder


def write_images(folder, sizes):
    """Red is x, green is y and blue is the frame, plus 1."""
    folder.mkdir(parents=True, exist_ok=True)
    for frame, size in enumerate(sizes):
        pixels = np.dstack([np.full(size, frame + 1), *np.indices(size)]).astype(np.uint8)
        cv2.imwrite(str(folder / f"{image_id(frame)}.png"), pixels)


def write_data_set(root, objects, sizes):
    write_images(root / "val" / "images", sizes)
    write_labels(root / "val" / "labelTxt", objects, len(sizes))
    return root


def write_results(folder, detections):
    """A detection's first value is its frame, or else its image's name."""
    folder.mkdir(parents=True, exist_ok=True)
    for label, name in enumerate(NAMES):
        own = [
            (image_id(f) if isinstance(f, int) else f, score, *box) for f, own, score, box in detections if own == label
        ]
        (folder / f"Task1_{name}.txt").write_text("".join(" ".join(map(str, row)) + "\n" for row in own))
    return folder


def as_dicts(rows, frames, third="scores"):
    width = len(rows[0][3])
    return [
        {
            "boxes": torch.tensor(np.array([row[3] for row in own], np.float64).reshape(-1, width)),
            third: torch.tensor([row[2] for row in own], dtype=torch.float64),
            "labels": torch.tensor([row[1] + 1 for row in own], dtype=torch.int64),
        }
        for own in ([row for row in rows if row[0] == frame] for frame in range(frames))
    ]


class Planted(torch.nn.Module):
    """Gives the boxes that lie wholly in what it is shown: upright, as corners or with an angle."""

    def __init__(self, detections, frames):
        super().__init__()
        self.outputs, self.seen = as_dicts(detections, frames), []

    def forward(self, images):
        return [self._find(image) for image in images]

    def _find(self, image):
        left, top, frame = (image[:, 0, 0] * 255).round().long().tolist()
        self.seen.append((frame - 1, left, top, *image.shape[1:]))
        own, origin = self.outputs[frame - 1], torch.tensor([left, top])
        boxes = own["boxes"].clone()
        has_angle = boxes.shape[1] == 5
        points = (rectangle_corners(boxes) if has_angle else boxes).unflatten(1, (-1, 2)) - origin
        inside = ((points >= 0) & (points <= torch.tensor(image.shape[:0:-1]))).all(2).all(1)
        boxes = torch.cat([boxes[:, :2] - origin, boxes[:, 2:]], 1) if has_angle else points.flatten(1)
        return {key: value[inside].to(image.device) for key, value in (own | {"boxes": boxes}).items()}
