"""COCO's overlaps, for listed pairs of a detection and an object. Boxes are x, y, width, height.

Coordinates must be finite, which the readers ensure: the backends differ on NaN.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from gpueval.ops.backend import twin
from gpueval.ops.groups import CACHED_BOX_PAIRS

AREA_EPSILON = 2.0**-52  # lets an object have the area 0


def _grid(generator: torch.Generator, *shape: int) -> Tensor:
    return torch.randint(0, 9, shape, generator=generator).double() / 3


def _pairs(generator: torch.Generator) -> list[Tensor]:
    return [torch.randint(0, end, (261,), generator=generator) for end in (30, 20)]


def _box_examples(generator: torch.Generator) -> Iterator[tuple[Any, ...]]:
    crowd = torch.rand(20, generator=generator) < 0.3
    yield _grid(generator, 30, 4), _grid(generator, 20, 4), crowd, *_pairs(generator)


@twin("coco_overlaps", _box_examples)
def crowd_iou(boxes: Tensor, targets: Tensor, crowd: Tensor, rows: Tensor, objects: Tensor) -> Tensor:
    """The IoU of boxes[rows] with targets[objects]. Against a crowd, the share of the box that lies in it."""
    block = CACHED_BOX_PAIRS if boxes.device.type == "cpu" else len(rows) + 1
    blocks = zip(rows.split(block), objects.split(block), strict=True)
    return torch.cat([_crowd_iou(boxes, targets, crowd, *pairs) for pairs in blocks])


def _crowd_iou(boxes: Tensor, targets: Tensor, crowd: Tensor, rows: Tensor, objects: Tensor) -> Tensor:
    x, y, width, height = boxes.index_select(0, rows).unbind(1)
    left, top, target_width, target_height = targets.index_select(0, objects).unbind(1)
    shared = _shared(x, width, left, target_width).mul_(_shared(y, height, top, target_height))
    area = width * height
    union = torch.where(crowd.index_select(0, objects), area, (target_width * target_height).add_(area).sub_(shared))
    return shared.div_(union).nan_to_num_(0.0)


def _shared(start: Tensor, length: Tensor, other_start: Tensor, other_length: Tensor) -> Tensor:
    end = (start + length).clamp_(max=other_start + other_length)
    return end.sub_(torch.maximum(start, other_start)).clamp_(min=0)


def _pose_examples(generator: torch.Generator) -> Iterator[tuple[Any, ...]]:
    targets = _grid(generator, 20, 3, 3)
    targets[:, :, 2] = torch.randint(0, 2, (20, 3), generator=generator)
    areas, variances = _grid(generator, 20) + AREA_EPSILON, _grid(generator, 3) + 0.5
    yield _grid(generator, 30, 3, 3), targets, _grid(generator, 20, 4) / 4, areas, variances, *_pairs(generator)


@twin("coco_overlaps", _pose_examples, tolerance=1e-15, library_instructions=("fma.rn.f64",))
def keypoint_similarity(
    points: Tensor, targets: Tensor, boxes: Tensor, areas: Tensor, variances: Tensor, rows: Tensor, objects: Tensor
) -> Tensor:
    """The OKS of points[rows] with targets[objects], both [N, K, 3], given the targets' boxes and positive areas.

    A target with no labelled point is as near as its box, grown by its own size on every side.
    """
    labelled = targets[:, :, 2] > 0
    bare = ~labelled.any(1, keepdim=True)
    counted = labelled | bare
    # A labelled point is a rectangle without extent, so one formula serves both cases.
    low = torch.where(bare[:, :, None], (boxes[:, :2] - boxes[:, 2:])[:, None], targets[:, :, :2])
    high = torch.where(bare[:, :, None], (boxes[:, :2] + boxes[:, 2:] * 2)[:, None], targets[:, :, :2])
    area, total = areas.index_select(0, objects), areas.new_zeros(len(rows))
    for joint in range(len(variances)):  # one at a time: the sum has one order everywhere, and scratch stays small
        point = points[:, joint, :2].index_select(0, rows)
        below = low[:, joint].index_select(0, objects).sub_(point).clamp_(min=0)
        gap = point.sub_(high[:, joint].index_select(0, objects)).clamp_(min=0).add_(below).square_()
        closeness = (gap[:, 0] + gap[:, 1]).div_(variances[joint]).div_(area).mul_(-0.5).exp_()
        total += closeness.mul_(counted[:, joint].index_select(0, objects))
    return total / counted.sum(1).index_select(0, objects)
