"""Names the usual slips behind a low COCO score, by trying their repairs on a sample of the frames."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from gpueval.errors import counted, listing
from gpueval.structures.coco import BOXES, MASKS, CocoDetections, CocoObjects, box_area, from_corners, to_corners
from gpueval.tasks.detection.protocols.coco.scoring import CocoScorer

_SUSPECT_BELOW = 0.2  # a model with a higher AP is spared the trials, unless all its boxes could be corners
_SAMPLE_FRAMES, _SAMPLE_ROWS = 200, 1000
_MOST_SILENT = 0.3
_LEAST_GAIN, _LEAST_FACTOR = 0.03, 1.3  # what a repair must add to AP, and multiply it by

_INDICES = (
    "The category ids look like contiguous class indices from {}, but must be the annotations' own ids. "
    "Map them, or for a model pass classes=[names by label]"
)
_SHIFTED = "The predicted labels look shifted by one (too {}) from the ground truth's"
_AS_CORNERS = "The boxes look like corners (x1, y1, x2, y2), but must be xywh (x, y, width, height)"
_CENTRED = "The boxes look like cxcywh (centre and size), but must start at their top left corner"
_AS_SIZES = "The boxes look like xywh (x, y, width, height), but must be corners (x1, y1, x2, y2)"


def find_slips(
    protocol: CocoScorer,
    ap: float,
    detections: CocoDetections,
    objects: CocoObjects,
    ids: Sequence[Any],
    gave_corners: bool,
    backend: str,
) -> list[str]:
    """`ids` are the category ids by label. They go on past the protocol's categories, as the detections' labels may."""
    if not len(detections):
        return ["There are no detections at all."]
    known, boxed = len(protocol.categories), protocol.settings.kind == BOXES
    corner, size = detections.box[:_SAMPLE_ROWS].split(2, 1)
    if ap >= _SUSPECT_BELOW and (gave_corners or not boxed or bool((size < corner).any())):
        return []
    detections = detections.where(detections.frame < _SAMPLE_FRAMES)
    objects = objects.where(objects.frame < _SAMPLE_FRAMES)
    if not len(detections) or not len(objects):
        return []
    if protocol.settings.kind == MASKS and not detections.box.any():
        return ["The masks are empty. A pixel must be above 0.5 to count, so check for NaN."]
    if bool((detections.box.abs() < 1.5).all() & (objects.box.abs() > 3).any()):
        return ["The coordinates look normalised to 0..1, but must be in pixels."]

    def sample_ap(trial: CocoDetections) -> float:
        return protocol.score(trial.where(trial.label < known), objects, backend).metrics["AP"]

    repairs = _relabellings(detections, ids, known)
    if boxed:
        box = (to_corners if gave_corners else from_corners)(detections.box)
        repairs[_AS_SIZES if gave_corners else _AS_CORNERS] = replace(detections, box=box, area=box_area(box))
        point, size = (to_corners(detections.box) if gave_corners else detections.box).split(2, 1)
        centred = torch.cat([point - size / 2, size], 1)
        repairs[_CENTRED] = replace(detections, box=centred, area=box_area(centred))
    if not repairs:
        return []
    before = sample_ap(detections)
    after, cause = max(((sample_ap(trial), cause) for cause, trial in repairs.items()), key=lambda pair: pair[0])
    if after >= max(_LEAST_FACTOR * before, before + _LEAST_GAIN):
        return [f"{cause}. Repaired, a sample of the frames has an AP of {after:.2f} instead of {before:.2f}."]
    return []


def _relabellings(detections: CocoDetections, ids: Sequence[Any], known: int) -> dict[str, CocoDetections]:
    label_of = {name: label for label, name in enumerate(ids[:known])}
    meanings = {_INDICES.format(first): {first + label: label for label in range(known)} for first in (0, 1)}
    for word, step in (("high", 1), ("low", -1)):
        meanings[_SHIFTED.format(word)] = {n + step: label for n, label in label_of.items() if not isinstance(n, str)}
    repairs, tried = {}, [[label_of.get(name, known) for name in ids]]
    for cause, meaning in meanings.items():
        if (labels := [meaning.get(name, known) for name in ids]) not in tried:
            tried.append(labels)
            repairs[cause] = replace(detections, label=detections.label.new_tensor(labels)[detections.label])
    return repairs


def unknown_categories(counts: Sequence[int], ids: Sequence[Any], known: int) -> list[str]:
    """The warning about detections whose labels lie past the `known` ones, given how many each label has."""
    used = {name for name, count in zip(ids, counts, strict=True) if count}
    if not (unknown := [repr(name) for name in ids[known:] if name in used]):
        return []
    fitting = [first for first in (0, 1) if used <= set(range(first, first + known))]
    hint = f" {_INDICES.format(' or '.join(map(str, fitting)))}." if fitting else ""
    if not set(map(str, ids[:known])).isdisjoint(map(str, ids[known:])):
        hint = " An id that is a string differs from the number."
    return [f"Dropped {counted(sum(counts[known:]), 'detections')} of unknown category ids: {listing(unknown)}.{hint}"]


def sparse_coverage(detections: CocoDetections, objects: CocoObjects, listed: int, scored: int) -> list[str]:
    """The warning about results that are silent on many of the first `scored` images that have objects."""
    detected, labelled = (
        torch.zeros(listed, dtype=torch.bool, device=table.device).index_fill_(0, table.frame, True)[:scored].cpu()
        for table in (detections, objects)
    )
    silent, total = int((labelled & ~detected).sum()), int(labelled.sum())
    if total < 10 or not _MOST_SILENT * total < silent < total:
        return []
    return [
        f"{silent:,} of the {total:,} images with objects have no detection at all. "
        "The results may be those of one rank, or of a run with a limit."
    ]
