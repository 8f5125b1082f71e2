"""COCO's rows. Unlike everywhere else, `box` is x, y, width, height: its rounding is part of the rules."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from gpueval.ops.groups import find_groups
from gpueval.tables import Detections, Table


@dataclass(frozen=True)
class CocoDetections(Detections):
    area: Tensor  # float64; decides in which size ranges a miss counts
    shape: Tensor  # for keypoints float64 [N, K, 3]; otherwise the row's first number, which finds its mask


@dataclass(frozen=True)
class CocoObjects(Table):
    """Ground truth. Row order breaks ties between equal overlaps."""

    label: Tensor  # int64
    box: Tensor  # float64 [N, 4]
    area: Tensor
    shape: Tensor
    crowd: Tensor  # bool
    ignored: Tensor  # bool: crowds, and people without keypoints


@dataclass(frozen=True)
class ListedOverlaps:
    """The IoUs above 0 among masks, by their `shape` numbers. It stands in for masks that are not at hand."""

    detection: Tensor
    object: Tensor
    iou: Tensor

    def lookup(self) -> Callable[[Tensor, Tensor], Tensor]:
        keys, order = ((self.detection << 31) + self.object).sort()
        iou = pad(self.iou[order], (0, 1))

        def overlaps(detections: Tensor, objects: Tensor) -> Tensor:
            slots, listed = find_groups(keys, (detections << 31) + objects)
            return iou[slots] * listed

        return overlaps


def numbered(column: Tensor) -> Tensor:
    return torch.arange(len(column), device=column.device)


def from_corners(corners: Tensor) -> Tensor:
    return torch.cat([corners[:, :2], corners[:, 2:] - corners[:, :2]], 1)


def to_corners(box: Tensor) -> Tensor:
    return torch.cat([box[:, :2], box[:, :2] + box[:, 2:]], 1)


def around(points: Tensor) -> Tensor:
    """The box around each row of keypoints."""
    return from_corners(torch.cat(points[:, :, :2].aminmax(dim=1), 1))


def box_area(box: Tensor) -> Tensor:
    return box[:, 2] * box[:, 3]


def scored_boxes(frame: Tensor, label: Tensor, score: Tensor, box: Tensor) -> CocoDetections:
    return CocoDetections(frame, label, score, box, box_area(box), numbered(frame))


def scored_poses(frame: Tensor, label: Tensor, score: Tensor, points: Tensor) -> CocoDetections:
    box = around(points)
    return CocoDetections(frame, label, score, box, box_area(box), points)
