"""COCO's rules for `Evaluator`."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from gpueval.datasets.coco.outputs import binary_masks, keypoints_field
from gpueval.datasets.predictions import BOXES, LABELS, SCORES, Field, require_finite, send
from gpueval.errors import DataError, listing
from gpueval.limits import require_frame_sizes
from gpueval.structures.coco import (
    KEYPOINTS,
    MASKS,
    CocoDetections,
    CocoObjects,
    box_area,
    from_corners,
    numbered,
    scored_boxes,
    scored_poses,
)
from gpueval.structures.scores import Scores
from gpueval.structures.tables import Table
from gpueval.suites.coco import distinct_names
from gpueval.suites.training import TARGETS, Batch, TrainingRules, inverted_targets, require_finite_targets
from gpueval.suites.voc import category_names
from gpueval.tasks.detection.checks import find_slips
from gpueval.tasks.detection.protocols.coco.matching import ListedOverlaps
from gpueval.tasks.detection.protocols.coco.scoring import CocoScorer
from gpueval.tasks.detection.protocols.coco.settings import CocoSettings
from gpueval.tasks.detection.protocols.coco.summary import summary_text
from gpueval.tasks.labels import Classes, LabelMap, names_by_label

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
            shape = torch.zeros_like(frame)
        box = from_corners(corners)
        objects = _objects(frame, box, box_area(box), shape, *flags)
        if self.settings.kind == KEYPOINTS:
            objects = replace(objects, ignored=objects.crowd | ~(shape[:, :, 2] > 0).any(1))
        return detections, objects

    def score(self, tables: Sequence[Any], names: Sequence[object], backend: str) -> Scores:
        detections, objects, *pairs = tables
        require_finite(detections, names)
        require_finite_targets(objects.frame, names, boxes=objects.box, area=objects.area, keypoints=objects.shape)
        require_frame_sizes(detections.frame, objects.frame, names)
        masks, more = None, {}
        if pairs:
            listed = _list_overlaps(detections, objects, pairs[0], len(names))
            masks, more = listed.lookup(), {"mask_overlaps": vars(listed)}
            detections, objects = (replace(table, shape=numbered(table.frame)) for table in (detections, objects))
        if self.labels is not None and self.categories is not None:
            detections, objects = self.labels.apply(detections, names), self.labels.apply(objects, names, TARGETS)
            categories, ids, notes = self.categories, list(range(1, len(self.categories) + 1)), self.labels.warnings()
        else:
            detections, objects, ids, known = _by_own_labels(detections, objects, names)
            categories, notes = distinct_names([self.names.get(n) or str(n) for n in ids[:known]], ids[:known]), []
            if self.names and (unnamed := [label for label in ids[:known] if label not in self.names]):
                notes.append(
                    f"classes has no name for the labels {listing(unnamed, 5)}, so the other names may be shifted. "
                    "A list counts from 0; for category ids pass a mapping."
                )
        notes += inverted_targets(objects.box[:, 2:])
        protocol = CocoScorer(self.settings, categories, len(names), masks)
        scored = detections if len(ids) == len(categories) else detections.where(detections.label < len(categories))
        scores = protocol.score(scored, objects, backend)
        self.evidence = protocol.evidence(
            {"objects": objects}, {"detections": scored} | more, ids=list(map(str, names))
        )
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
    """Until the tables are scored, `shape` holds a mask's pixel count."""
    frame, score, label = batch.predicted(SCORES, LABELS)
    home, *flags = batch.annotated(*_FLAGS)
    nothing = score.new_zeros(0, 5)
    parts = [(frame[:0], score[:0], nothing, nothing)]
    for index, own in enumerate(batch.frames):
        found, truth = (
            send(binary_masks(dicts[index], len(dicts[index]["labels"]), f"{name}[{index}]"), batch.device)
            for name, dicts in (("predictions", batch.predictions), ("targets", batch.targets))
        )
        shared = _intersect(found, truth, index)
        parts.append((frame.new_full((len(shared),), own), shared, _measure(found), _measure(truth)))
    pair_frame, shared, found, truth = (torch.cat(column) for column in zip(*parts, strict=True))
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
    return ListedOverlaps(
        rows, targets, shared / torch.where(objects.crowd[targets], area, area + objects.shape[targets] - shared)
    )
