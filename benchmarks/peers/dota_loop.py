"""DOTA's scoring and merging as its devkit goes about them: Python loops over detections, with NumPy for the upright
bounds and a compiled overlap for each near pair. That overlap is shapely's, since the devkit's needs SWIG.
"""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import shapely

Row = tuple[str, float, Any]  # an image, a score and corners [4, 2]


def _overlaps(corners: Any, others: Any, low: Any, high: Any) -> Any:
    """With shapes [N, 4, 2] whose bounds are `low` and `high`."""
    overlaps = np.zeros(len(others))
    for near in np.flatnonzero(((low < corners.max(0)) & (high > corners.min(0))).all(1)):
        a, b = shapely.polygons(corners), shapely.polygons(others[near])
        shared = shapely.intersection(a, b).area
        overlaps[near] = shared / (a.area + b.area - shared)
    return overlaps


def read_class(folder: Path, name: str) -> list[Row]:
    lines = map(str.split, (folder / f"Task1_{name}.txt").read_text().splitlines())
    return [(words[0], float(words[1]), np.array(words[2:], float).reshape(4, 2)) for words in lines]


def merged(rows: list[Row], threshold: float = 0.1) -> list[Row]:
    by_image, kept = defaultdict(list), []
    for tile, score, corners in rows:
        image, _, left, top = tile.replace("___", "__").split("__")
        by_image[image].append((image, score, corners + np.array([float(left), float(top)])))
    for own in by_image.values():
        shapes, waiting = np.array([row[2] for row in own]), np.argsort([-row[1] for row in own], kind="stable")
        low, high = shapes.min(1), shapes.max(1)
        while len(waiting):
            best, waiting = waiting[0], waiting[1:]
            kept.append(own[best])
            waiting = waiting[_overlaps(shapes[best], shapes[waiting], low[waiting], high[waiting]) <= threshold]
    return kept


def _average_precision(labels: Path, name: str, rows: list[Row]) -> float:
    truth, positives, hits = {}, 0, []
    for file in labels.iterdir():  # anew for each class
        own = [words for words in map(str.split, file.read_text().splitlines()) if words[8:9] == [name]]
        difficult = [words[9] != "0" for words in own]
        truth[file.stem] = np.array([words[:8] for words in own], float).reshape(-1, 4, 2), difficult, set()
        positives += difficult.count(False)
    for image, _, corners in sorted(rows, key=lambda row: -row[1]):
        shapes, difficult, claimed = truth[image]
        overlaps = _overlaps(corners, shapes, shapes.min(1), shapes.max(1)) if len(shapes) else np.zeros(1)
        if overlaps[best := overlaps.argmax()] <= 0.5:
            hits.append(False)
        elif not difficult[best]:
            hits.append(best not in claimed)
            claimed.add(best)
    found = np.cumsum(hits)
    precision = found / np.arange(1, len(found) + 1)
    return float(np.mean([precision[found / positives >= k * 0.1].max(initial=0) for k in range(11)]))


def mean_ap(labels: Path, results: Path, classes: Sequence[str], on_tiles: bool = False) -> float:
    found = ((name, read_class(results, name)) for name in classes)
    return float(np.mean([_average_precision(labels, name, merged(own) if on_tiles else own) for name, own in found]))
