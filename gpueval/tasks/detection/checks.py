"""Names the usual mistakes behind a low score, by trying their repairs on a sample of the frames."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from gpueval.datasets.coco.results import CLASS_INDICES
from gpueval.structures.coco import (
    BOXES,
    MASKS,
    CocoDetections,
    CocoObjects,
    CocoResults,
    box_area,
    from_corners,
    to_corners,
)
from gpueval.structures.scores import Scores
from gpueval.structures.tables import AnyTable, Detections, Objects
from gpueval.tasks.detection.protocols.coco.scoring import CocoScorer

if TYPE_CHECKING:
    from gpueval.tasks.detection.protocols.voc import VocScorer

_VOC_SUSPECT_BELOW = 0.35  # a detector that scores more is spared the trials
_XYWH = "The boxes look like xywh (x, y, width, height), but must be x1, y1, x2, y2"
_CXCYWH = "The boxes look like cxcywh (centre and size), but must be x1, y1, x2, y2"
_VOC_SHIFTED = "The labels look shifted by one (too {}); check the class order, or pass classes=[names by label]"

_SUSPECT_BELOW = 0.2  # a model with a higher AP is spared the trials, unless all its boxes could be corners
_SAMPLE_FRAMES, _SAMPLE_ROWS = 200, 1000

_SHIFTED = "The predicted labels look shifted by one (too {}) from the ground truth's"
_AS_CORNERS = "The boxes look like corners (x1, y1, x2, y2), but must be xywh (x, y, width, height)"
_CENTRED = "The boxes look like cxcywh (centre and size), but must start at their top left corner"
_AS_SIZES = "The boxes look like xywh (x, y, width, height), but must be corners (x1, y1, x2, y2)"


def check_coco(scorer: CocoScorer, ap: float, results: CocoResults, objects: CocoObjects, backend: str) -> list[str]:
    detections, ids, gave_corners = results.rows, results.category_ids, results.gave_corners
    if not len(detections):
        return ["There are no detections at all."]
    known, boxed = len(scorer.categories), scorer.settings.kind == BOXES
    corner, size = detections.box[:_SAMPLE_ROWS].split(2, 1)
    if ap >= _SUSPECT_BELOW and (gave_corners or not boxed or bool((size < corner).any())):
        return []
    detections = detections.where(detections.frame < _SAMPLE_FRAMES)
    objects = objects.where(objects.frame < _SAMPLE_FRAMES)
    if not len(detections) or not len(objects):
        return []
    if scorer.settings.kind == MASKS and not detections.box.any():
        return ["The masks are empty. A pixel must be above 0.5 to count, so check for NaN."]
    if bool((detections.box.abs() < 1.5).all() & (objects.box.abs() > 3).any()):
        return ["The coordinates look normalised to 0..1, but must be in pixels."]

    def sample_ap(trial: CocoDetections) -> float:
        return scorer.score(trial.where(trial.label < known), objects, backend).metrics["AP"]

    repairs = _relabellings(detections, ids, known)
    if boxed:
        box = (to_corners if gave_corners else from_corners)(detections.box)
        repairs[_AS_SIZES if gave_corners else _AS_CORNERS] = replace(detections, box=box, area=box_area(box))
        point, size = (to_corners(detections.box) if gave_corners else detections.box).split(2, 1)
        centred = torch.cat([point - size / 2, size], 1)
        repairs[_CENTRED] = replace(detections, box=centred, area=box_area(centred))
    return _best_repair(sample_ap, detections, repairs, gain=0.03, factor=1.3) if repairs else []


def _best_repair(
    score: Callable[[AnyTable], float], given: AnyTable, repairs: dict[str, AnyTable], gain: float, factor: float
) -> list[str]:
    """The warning about the best repair, if that raises the score by `gain` and by `factor`."""
    before = score(given)
    after, cause = max(((score(trial), cause) for cause, trial in repairs.items()), key=lambda pair: pair[0])
    if after >= max(factor * before, before + gain):
        return [f"{cause}. Repaired, a sample of the frames has an AP of {after:.2f} instead of {before:.2f}."]
    return []


def _relabellings(detections: CocoDetections, ids: Sequence[Any], known: int) -> dict[str, CocoDetections]:
    label_of = {name: label for label, name in enumerate(ids[:known])}
    meanings = {CLASS_INDICES.format(first): {first + label: label for label in range(known)} for first in (0, 1)}
    for word, step in (("high", 1), ("low", -1)):
        meanings[_SHIFTED.format(word)] = {n + step: label for n, label in label_of.items() if not isinstance(n, str)}
    repairs, tried = {}, [[label_of.get(name, known) for name in ids]]
    for cause, meaning in meanings.items():
        if (labels := [meaning.get(name, known) for name in ids]) not in tried:
            tried.append(labels)
            repairs[cause] = replace(detections, label=detections.label.new_tensor(labels)[detections.label])
    return repairs


def check_voc(scorer: "VocScorer", scores: Scores, detections: Detections, objects: Objects, backend: str) -> list[str]:
    if not len(detections):
        return ["There are no detections at all."]
    if scores.metrics["mAP"] >= _VOC_SUSPECT_BELOW:
        return []

    # Below 3, because normalised boxes reach a little past 1 and may have been made 1-based since.
    tiny = (detections.box.abs() < 3).all(1)
    inverted = (detections.box[:, 2:] < detections.box[:, :2] - 1).any(1)
    tiny_share, inverted_share = torch.stack([tiny, inverted]).double().mean(1).tolist()
    if tiny_share > 0.9:
        return ["The boxes look normalised to 0..1, but must be in pixels: multiply by each image's width and height."]

    detections = detections.where(detections.frame < _SAMPLE_FRAMES)
    objects = objects.where(objects.frame < _SAMPLE_FRAMES)
    present = [f"AP/{scorer.categories[label]}" for label in objects.label[~objects.difficult].unique().tolist()]

    def mean_ap(trial: Detections) -> float:
        metrics = scorer.score(trial, objects, backend).metrics
        return float(np.fmax([metrics[name] for name in present], 0).sum()) / max(len(present), 1)

    def reboxed(low: Tensor, high: Tensor) -> Detections:
        return replace(detections, box=torch.cat([low, high], 1))

    def relabelled(step: int) -> Detections:
        return replace(detections, label=(detections.label + step) % len(scorer.categories))

    point, size = detections.box[:, :2], detections.box[:, 2:]
    repairs = {
        _XYWH: reboxed(point, point + size - 1),
        _CXCYWH: reboxed(point - size / 2, point + size / 2),
        _VOC_SHIFTED.format("high"): relabelled(-1),
        _VOC_SHIFTED.format("low"): relabelled(1),
    }
    inversion = [f"{_XYWH}: {inverted_share:.0%} of them end before they start."] * (inverted_share > 0.2)
    return _best_repair(mean_ap, detections, repairs, gain=0.1, factor=2) or inversion
