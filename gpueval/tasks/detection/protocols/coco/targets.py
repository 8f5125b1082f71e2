"""COCO's tables from the dicts of a training loop."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from gpueval.datasets.coco.outputs import binary_masks
from gpueval.datasets.coco.split import distinct_names
from gpueval.datasets.predictions import (
    BOXES,
    LABELS,
    SCORES,
    TARGETS,
    Batch,
    Field,
    require_finite,
    require_finite_targets,
    send,
)
from gpueval.errors import DataError, listing
from gpueval.structures.coco import (
    KEYPOINTS,
    MASKS,
    CocoDetections,
    CocoObjects,
    CocoResults,
    CocoTruth,
    box_area,
    from_corners,
    numbered,
    scored_boxes,
    scored_poses,
)
from gpueval.structures.scores import Noted
from gpueval.structures.tables import Table
from gpueval.tasks.checks.truth import without_padded_predictions, without_padding
from gpueval.tasks.detection.protocols.coco.matching import ListedOverlaps
from gpueval.tasks.detection.protocols.coco.summary import CocoSettings
from gpueval.tasks.labels import Classes, LabelMap, names_by_label

_FLAGS = (LABELS, Field("iscrowd", default=0), Field("area", default=math.nan))
_NAMES_LABELS = (
    "Here categories names the labels from 1, where score and evaluate take it as the classes to keep. "
    "Pass classes={1: name, ...} to name labels."
)


@dataclass(frozen=True)
class MaskPairs(Table):
    """Every pair of a frame's masks, by detection and then by object. The masks themselves are too large to keep."""

    shared: Tensor  # float64 pixels


def tabulate_batch(batch: Batch, settings: CocoSettings) -> tuple[Table, ...]:
    if settings.kind == MASKS:
        return _tabulate_masks(batch)
    if settings.kind == KEYPOINTS:
        keypoints = Field("keypoints", (len(settings.sigmas), 3))
        frame, points, score, label = batch.predicted(keypoints, SCORES, LABELS)
        detections = scored_poses(frame, label, score, points)
        frame, corners, shape, *flags = batch.annotated(BOXES, keypoints, *_FLAGS)
    else:
        frame, corners, score, label = batch.predicted(BOXES, SCORES, LABELS)
        detections = scored_boxes(frame, label, score, from_corners(corners))
        frame, corners, *flags = batch.annotated(BOXES, *_FLAGS)
        shape = torch.zeros_like(frame)
    box = from_corners(corners)
    objects = _objects(frame, box, box_area(box), shape, *flags)
    if settings.kind == KEYPOINTS:
        objects = replace(objects, ignored=objects.crowd | ~(shape[:, :, 2] > 0).any(1))
    return detections, objects


def assemble_batches(
    tables: Sequence[Any], frames: Sequence[object], classes: Classes | None, categories: list[str] | None
) -> tuple[CocoTruth, Noted[CocoResults]]:
    detections, objects, *pairs = tables
    require_finite(detections, frames)
    require_finite_targets(objects.frame, frames, boxes=objects.box, area=objects.area, keypoints=objects.shape)
    overlaps = None
    if pairs:
        overlaps = vars(_list_overlaps(detections, objects, pairs[0], len(frames)))
        detections, objects = (replace(table, shape=numbered(table.frame)) for table in (detections, objects))
    # An object's mask may be empty after resizing, but then it still has its label.
    targets = without_padding(objects, "targets", objects.label <= 0 if pairs else True)
    found = without_padded_predictions(detections, bool(pairs))
    detections, objects, notes = found.value, targets.value, targets.warnings + found.warnings
    if categories is not None:
        labels = LabelMap(classes, categories)
        detections, objects = labels.apply(detections, frames), labels.apply(objects, frames, TARGETS)
        ids, known = list(range(1, len(categories) + 1)), len(categories)
        notes += labels.warnings() + [_NAMES_LABELS] * (classes is None)
    else:
        names = {} if classes is None else names_by_label(classes)
        detections, objects, ids, known = _by_own_labels(detections, objects, frames)
        categories = distinct_names([names.get(label) or str(label) for label in ids[:known]], ids[:known])
        if names and (unnamed := [label for label in ids[:known] if label not in names]):
            notes.append(
                f"classes has no name for the labels {listing(unnamed, 5)}, so the other names may be shifted. "
                "A list counts from 0; for category ids pass a mapping."
            )
    truth = CocoTruth(objects, list(map(str, frames)), categories, category_ids=ids[:known])
    return truth, Noted(CocoResults(detections, ids, mask_overlaps=overlaps, gave_corners=True), notes)


def _objects(
    frame: Tensor, box: Tensor, own_area: Tensor, shape: Tensor, label: Tensor, iscrowd: Tensor, area: Tensor
) -> CocoObjects:
    crowd = iscrowd != 0
    return CocoObjects(frame, label, box, torch.where(area.isnan(), own_area, area), shape, crowd, crowd)


def _by_own_labels(
    detections: CocoDetections, objects: CocoObjects, names: Sequence[object]
) -> tuple[CocoDetections, CocoObjects, list[int], int]:
    """Renumbered tables, the labels that the numbers stand for, and how many of those, the first, have targets."""
    for table, role in ((detections, ""), (objects, TARGETS)):
        if (odd := table.label.frac() != 0).any():
            first = table.where(odd)
            raise DataError(f"Frame {names[int(first.frame[0])]}{role}: label {first.label[0]:g} is no whole number.")
    labels, slots = torch.cat([objects.label, detections.label]).long().unique(return_inverse=True)
    absent = torch.ones_like(labels).index_fill_(0, slots[: len(objects)], 0)
    order = absent.argsort(stable=True)
    own, found = order.argsort().index_select(0, slots).split([len(objects), len(detections)])
    known = int((1 - absent).sum())
    return replace(detections, label=found), replace(objects, label=own), labels[order].tolist(), known


def _tabulate_masks(batch: Batch) -> tuple[CocoDetections, CocoObjects, MaskPairs]:
    """Until the tables are scored, `shape` holds a mask's pixel count."""
    frame, score, label = batch.predicted(SCORES, LABELS)
    home, *flags = batch.annotated(*_FLAGS)
    nothing = score.new_zeros(0, 5)
    parts = [(frame[:0], score[:0], nothing, nothing, frame[:0].bool())]
    for index, own in enumerate(batch.frames):
        (found, broken), (truth, _) = (
            [send(part, batch.device) for part in binary_masks(one, len(one["labels"]), f"{name}[{index}]")]
            for name, one in (("predictions", batch.predictions[index]), ("targets", batch.targets[index]))
        )
        shared = _intersect(found, truth, index)
        parts.append((frame.new_full((len(shared),), own), shared, _measure(found), _measure(truth), broken))
    pair_frame, shared, found, truth, broken = (torch.cat(column) for column in zip(*parts, strict=True))
    score = score.masked_fill(broken, torch.nan)
    detections = CocoDetections(frame, label, score, found[:, :4], found[:, 4], found[:, 4])
    return detections, _objects(home, truth[:, :4], truth[:, 4], truth[:, 4], *flags), MaskPairs(pair_frame, shared)


def _measure(masks: Tensor) -> Tensor:
    """[N, 5]: each mask's box and pixel count."""
    lines = [masks.any(axis).to(torch.uint8) for axis in (1, 2)]
    starts = [line.argmax(1) for line in lines]
    ends = [line.shape[1] - line.flip(1).argmax(1) for line in lines]
    pixels = masks.count_nonzero((1, 2))[:, None]
    return torch.cat([from_corners(torch.stack(starts + ends, 1)) * (pixels > 0), pixels], 1).double()


def _intersect(found: Tensor, truth: Tensor, index: int) -> Tensor:
    """The pixels that each pair of an image's masks shares."""
    shared = found.new_zeros(len(found), len(truth), dtype=torch.float64)
    if shared.numel():
        if found.shape[1:] != truth.shape[1:]:
            raise DataError(
                f"predictions[{index}] has masks of {list(found.shape[1:])}, but its target of "
                f"{list(truth.shape[1:])}. Resize them to the same height and width."
            )
        # In bands, so that the scratch is small and every sum is a whole number that float32 holds exactly.
        with torch.autocast(found.device.type, enabled=False):
            for own, other in zip(found.flatten(1).split(1 << 18, 1), truth.flatten(1).split(1 << 18, 1), strict=True):
                shared += own.float() @ other.float().T
    return shared.view(-1)


def _list_overlaps(detections: CocoDetections, objects: CocoObjects, pairs: MaskPairs, frames: int) -> ListedOverlaps:
    every = torch.arange(frames + 1, device=pairs.device)
    first_row, first_object, first_pair = (torch.searchsorted(t.frame, every) for t in (detections, objects, pairs))
    touching = pairs.shared.nonzero().squeeze(1)
    frame, shared = pairs.frame[touching], pairs.shared[touching]
    cell, width = touching - first_pair[frame], first_object.diff()[frame]
    rows, targets = first_row[frame] + cell // width, first_object[frame] + cell % width
    area = detections.shape[rows]
    whole = torch.where(objects.crowd[targets], area, area + objects.shape[targets] - shared)
    return ListedOverlaps(rows, targets, shared / whole)
