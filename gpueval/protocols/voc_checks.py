"""Names the usual slips behind a low VOC score, by trying their repairs on a sample of the frames."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from gpueval.structures.scores import Scores
from gpueval.structures.tables import Detections, Objects
from gpueval.tasks.detection.protocols.voc.scoring import VocScorer

_SUSPECT_BELOW = 0.35  # a detector that scores more is spared the trials
_SAMPLE_FRAMES = 200
_LEAST_GAIN = 0.1  # a repair must also double the score

_XYWH = "The boxes look like xywh (x, y, width, height), but must be x1, y1, x2, y2"
_CXCYWH = "The boxes look like cxcywh (centre and size), but must be x1, y1, x2, y2"
_SHIFTED = "The labels look shifted by one (too {}); check the class order, or pass classes=[names by label]"


def find_slips(
    protocol: VocScorer, scores: Scores, detections: Detections, objects: Objects, backend: str
) -> list[str]:
    if not len(detections):
        return ["There are no detections at all."]
    if scores.metrics["mAP"] >= _SUSPECT_BELOW:
        return []

    # Below 3, because normalised boxes reach a little past 1 and may have been made 1-based since.
    tiny = (detections.box.abs() < 3).all(1)
    inverted = (detections.box[:, 2:] < detections.box[:, :2] - 1).any(1)
    tiny_share, inverted_share = torch.stack([tiny, inverted]).double().mean(1).tolist()
    if tiny_share > 0.9:
        return ["The boxes look normalised to 0..1, but must be in pixels: multiply by each image's width and height."]

    detections = detections.where(detections.frame < _SAMPLE_FRAMES)
    objects = objects.where(objects.frame < _SAMPLE_FRAMES)
    present = [f"AP/{protocol.categories[label]}" for label in objects.label[~objects.difficult].unique().tolist()]

    def mean_ap(trial: Detections) -> float:
        metrics = protocol.score(trial, objects, backend).metrics
        return float(np.fmax([metrics[name] for name in present], 0).sum()) / max(len(present), 1)

    def reboxed(low: Tensor, high: Tensor) -> Detections:
        return replace(detections, box=torch.cat([low, high], 1))

    def relabelled(step: int) -> Detections:
        return replace(detections, label=(detections.label + step) % len(protocol.categories))

    point, size = detections.box[:, :2], detections.box[:, 2:]
    repairs = {
        _XYWH: reboxed(point, point + size - 1),
        _CXCYWH: reboxed(point - size / 2, point + size / 2),
        _SHIFTED.format("high"): relabelled(-1),
        _SHIFTED.format("low"): relabelled(1),
    }
    before = mean_ap(detections)
    after, cause = max((mean_ap(trial), cause) for cause, trial in repairs.items())
    if after >= max(2 * before, before + _LEAST_GAIN):
        return [f"{cause}. Repaired, a sample of the frames scores {after:.2f} instead of {before:.2f}."]
    return [f"{_XYWH}: {inverted_share:.0%} of them end before they start."] if inverted_share > 0.2 else []
