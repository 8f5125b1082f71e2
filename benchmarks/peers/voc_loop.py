"""VOC scoring as the pasted scripts do it: a Python loop over detections, with NumPy inside."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np

Truth = dict[str, list[tuple[str, bool, list[float]]]]  # by image id: class, difficult, box
Ranked = tuple[list[str], Any]  # one class's image ids, and its rows of score and box


def read_truth(root: Path, split: str) -> Truth:
    return {
        name: [
            (
                entry.findtext("name"),
                entry.findtext("difficult") == "1",
                [float(entry.find("bndbox").findtext(corner)) for corner in ("xmin", "ymin", "xmax", "ymax")],
            )
            for entry in ElementTree.parse(root / "Annotations" / f"{name}.xml").findall("object")
        ]
        for name in (root / "ImageSets" / "Main" / f"{split}.txt").read_text().split()
    }


def read_detections(folder: Path, classes: Sequence[str]) -> dict[str, Ranked]:
    found = {}
    for name in classes:
        lines = [line.split() for line in next(folder.rglob(f"*_{name}.txt")).read_text().splitlines()]
        found[name] = [words[0] for words in lines], np.array([[float(w) for w in words[1:]] for words in lines])
    return found


def mean_ap(truth: Truth, detections: dict[str, Ranked]) -> float:
    return float(np.mean([_class_ap(truth, name, *own) for name, own in detections.items()]))


def _class_ap(truth: Truth, name: str, images: list[str], rows: Any) -> float:
    own = {image: [entry for entry in entries if entry[0] == name] for image, entries in truth.items()}
    boxes = {image: np.array([box for _, _, box in entries]) for image, entries in own.items()}
    wanted = sum(not difficult for entries in own.values() for _, difficult, _ in entries)
    claimed, right, wrong = set(), np.zeros(len(rows)), np.zeros(len(rows))
    for rank, row in enumerate(np.argsort(-rows[:, 0], kind="stable")):
        image, box, overlap = images[row], rows[row, 1:], 0.0
        others = boxes[image]
        if len(others):
            across = np.maximum(np.minimum(others[:, 2], box[2]) - np.maximum(others[:, 0], box[0]) + 1, 0)
            down = np.maximum(np.minimum(others[:, 3], box[3]) - np.maximum(others[:, 1], box[1]) + 1, 0)
            sizes = (others[:, 2] - others[:, 0] + 1) * (others[:, 3] - others[:, 1] + 1)
            shared = across * down
            overlaps = shared / ((box[2] - box[0] + 1) * (box[3] - box[1] + 1) + sizes - shared)
            pick, overlap = np.argmax(overlaps), np.max(overlaps)
        if overlap < 0.5:
            wrong[rank] = 1
        elif not own[image][pick][1]:
            (wrong if (image, pick) in claimed else right)[rank] = 1
            claimed.add((image, pick))
    hits = right.cumsum()
    precision = hits / np.maximum(hits + wrong.cumsum(), 1)
    return float(np.mean([precision[hits / wanted >= step * 0.1].max(initial=0) for step in range(11)]))
