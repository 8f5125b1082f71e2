"""COCO's rows. Unlike everywhere else, `box` is x, y, width, height: its rounding is part of the rules."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from gpueval.structures.masks import Masks, Size
from gpueval.structures.tables import Detections, GroundTruth, Table

Id = int | float | str  # results made from an array have ids such as 42.0, which equals 42

BOXES, MASKS, KEYPOINTS = "bbox", "segm", "keypoints"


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


@dataclass(frozen=True)
class CocoTruth(GroundTruth[CocoObjects]):
    category_ids: Sequence[Id] = ()
    masks: Masks | None = None
    mask_size: Callable[[int], Size] | None = None  # of a frame


@dataclass(frozen=True)
class CocoResults:
    rows: CocoDetections
    category_ids: Sequence[Id]  # by label: the data set's, and then the unknown ones
    masks: Masks | None = None  # stay where they are when the rows move
    mask_overlaps: dict[str, Tensor] | None = None  # in place of the masks of both sides
    gave_corners: bool = False  # which says what a box in the wrong form would look like

    def __len__(self) -> int:
        return len(self.rows)

    def to(self, device: torch.device | str) -> "CocoResults":
        listed = self.mask_overlaps and {name: column.to(device) for name, column in self.mask_overlaps.items()}
        return replace(self, rows=self.rows.to(device), mask_overlaps=listed)
