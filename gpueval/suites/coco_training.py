"""COCO's rules for `Evaluator`."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from gpueval.datasets.coco_outputs import binary_masks, keypoints_field
from gpueval.datasets.predictions import BOXES, LABELS, SCORES, Field, require_finite, send
from gpueval.errors import DataError
from gpueval.models.labels import Classes, LabelMap, names_by_label
from gpueval.protocols.coco import CocoProtocol
from gpueval.protocols.coco_checks import find_slips
from gpueval.protocols.coco_matching import Overlaps
from gpueval.protocols.coco_settings import KEYPOINTS, MASKS, CocoSettings
from gpueval.protocols.coco_summary import summary_text
from gpueval.protocols.coco_tables import (
    CocoDetections,
    CocoObjects,
    box_area,
    from_corners,
    numbered,
    scored_boxes,
    scored_poses,
)
from gpueval.protocols.scores import Scores
from gpueval.suites.coco import distinct_names
from gpueval.suites.training import TARGETS, Batch, TrainingRules, require_finite_targets
from gpueval.suites.voc import category_names
from gpueval.tables import Table

_FLAGS = (LABELS, Field("iscrowd", default=0), Field("area", default=math.nan))


@dataclass(frozen=True)
class MaskPairs(Table):
    """Every pair of a frame's masks, by detection and then by object. The masks themselves are too large to keep."""

    shared: Tensor  # float64 pixels


class Rules(TrainingRules):
    convention = "pycocotools"

    def __init__(
        self,
        name: str,
        classes: Classes | None,
        iou_thresholds: Any = None,
        max_detections: Any = None,
        sigmas: Any = None,
        categories: Sequence[str] | None = None,
    ) -> None:
        self.settings = CocoSettings.of(name, iou_thresholds, max_detections, sigmas)
        self.names = {} if classes is None else names_by_label(classes)
        self.categories = None if categories is None else category_names(categories)
        self.labels = None if self.categories is None else LabelMap(classes, self.categories)

    def tabulate(self, batch: Batch) -> tuple[Table, ...]:
        if self.settings.kind == MASKS:
            return _tabulate_masks(batch)
        if self.settings.kind == KEYPOINTS:
            frame, points, score, label = batch.predicted(keypoints_field(self.settings), SCORES, LABELS)
            detections = scored_poses(frame, label, score, points)
            frame, corners, shape, *flags = batch.annotated(BOXES, keypoints_field(self.settings), *_FLAGS)
        else:
            frame, corners, score, label = batch.predicted(BOXES, SCORES, LABELS)
            detections = scored_boxes(frame, label, score, from_corners(corners))
            frame, corners, *flags = batch.annotated(BOXES, *_FLAGS)
            shape = frame
        box = from_corners(corners)
        objects = _objects(frame, box, box_area(box), shape, *flags)
        if self.settings.kind == KEYPOINTS:
            objects = replace(objects, ignored=objects.crowd | ~(shape[:, :, 2] > 0).any(1))
        return detections, objects

    def score(self, tables: Sequence[Any], names: Sequence[object], backend: str) -> Scores:
        detections, objects, *pairs = tables
        require_finite(detections, names)
        require_finite_targets(objects.frame, names, boxes=objects.box, area=objects.area, keypoints=objects.shape)
        masks = None
        if pairs:
            masks = _mask_overlaps(detections, objects, pairs[0], len(names))
            detections, objects = (replace(table, shape=numbered(table.frame)) for table in (detections, objects))
        if self.labels is not None and self.categories is not None:
            detections, objects = self.labels.apply(detections, names), self.labels.apply(objects, names, TARGETS)
            categories, ids, notes = self.categories, list(range(1, len(self.categories) + 1)), self.labels.warnings()
        else:
            detections, objects, ids, known = _by_own_labels(detections, objects, names)
            categories, notes = distinct_names([self.names.get(n) or str(n) for n in ids[:known]], ids[:known]), []
        protocol = CocoProtocol(self.settings, categories, len(names), masks)
        scored = detections if len(ids) == len(categories) else detections.where(detections.label < len(categories))
        scores = protocol.score(scored, objects, backend)
        self.details = self.settings.details() | {"categories": categories}
        self.details |= {"detections": len(detections), "summary": summary_text(self.settings, scores.metrics)}
        slips = find_slips(protocol, scores.metrics["AP"], detections, objects, ids, True, backend)
        return replace(scores, warnings=notes + slips + scores.warnings)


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
            raise DataError(
                f"Frame {names[int(first.frame[0])]}{role}: label {float(first.label[0]):g} is no whole number."
            )
    labels, slots = torch.cat([objects.label, detections.label]).long().unique(return_inverse=True)
    absent = torch.ones_like(labels).index_fill_(0, slots[: len(objects)], 0)
    order = absent.argsort(stable=True)
    own, found = order.argsort().index_select(0, slots).split([len(objects), len(detections)])
    return (
        replace(detections, label=found),
        replace(objects, label=own),
        labels[order].tolist(),
        int((1 - absent).sum()),
    )


def _tabulate_masks(batch: Batch) -> tuple[CocoDetections, CocoObjects, MaskPairs]:
    """Here `shape` holds a mask's pixel count, and `box` is unused."""
    frame, score, label = batch.predicted(SCORES, LABELS)
    home, *flags = batch.annotated(*_FLAGS)
    parts = [(frame[:0], score[:0], score[:0], score[:0])]
    for index, own in enumerate(batch.frames):
        shared, area, pixels = _intersect(batch.predictions[index], batch.targets[index], index, batch.device)
        parts.append((frame.new_full((len(shared),), own), shared, area, pixels))
    pair_frame, shared, area, pixels = (torch.cat(column) for column in zip(*parts, strict=True))
    detections = CocoDetections(frame, label, score, area.new_zeros(len(area), 4), area, area)
    return (
        detections,
        _objects(home, pixels.new_zeros(len(pixels), 4), pixels, pixels, *flags),
        MaskPairs(pair_frame, shared),
    )


def _intersect(
    prediction: Mapping[str, Any], target: Mapping[str, Any], index: int, device: torch.device
) -> tuple[Tensor, Tensor, Tensor]:
    """The pixels that each pair of an image's masks shares, those of each detection, and those of each object."""
    found, truth = (
        send(binary_masks(one, len(one["labels"]), f"{name}[{index}]"), device)
        for name, one in (("predictions", prediction), ("targets", target))
    )
    shared = found.new_zeros(len(found), len(truth), dtype=torch.float64)
    if shared.numel():
        if found.shape[1:] != truth.shape[1:]:
            raise DataError(
                f"predictions[{index}] has masks of {list(found.shape[1:])}, but its target of "
                f"{list(truth.shape[1:])}. Resize them to the same height and width."
            )
        # In bands, so that the scratch is small and every sum is a whole number that float32 holds exactly.
        with torch.autocast(device.type, enabled=False):
            for own, other in zip(found.flatten(1).split(1 << 18, 1), truth.flatten(1).split(1 << 18, 1), strict=True):
                shared += own.float() @ other.float().T
    return shared.view(-1), found.count_nonzero((1, 2)).double(), truth.count_nonzero((1, 2)).double()


def _mask_overlaps(detections: CocoDetections, objects: CocoObjects, pairs: MaskPairs, frames: int) -> Overlaps:
    every = torch.arange(frames + 1, device=pairs.device)
    first_row, first_object, first_pair = (torch.searchsorted(t.frame, every) for t in (detections, objects, pairs))

    def overlaps(rows: Tensor, targets: Tensor) -> Tensor:
        frame, area = detections.frame[rows], detections.shape[rows]
        cell = (rows - first_row[frame]) * first_object.diff()[frame] + targets - first_object[frame]
        shared = pairs.shared[first_pair[frame] + cell]
        return shared / torch.where(objects.crowd[targets], area, area + objects.shape[targets] - shared).clamp_(min=1)

    return overlaps
