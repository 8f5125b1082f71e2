"""COCO's overlaps, for listed pairs of a detection and an object."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from gpueval.kernels.boxes import load_boxes
from gpueval.kernels.launch import kernel, launch, program_rows

_BLOCK = 256


@kernel
def _crowd_iou(
    boxes: tl.tensor,
    targets: tl.tensor,
    crowd: tl.tensor,
    rows: tl.tensor,
    objects: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    pairs = program_rows(BLOCK)
    inside = pairs < count
    target = tl.load(objects + pairs, inside, 0)
    x, y, width, height = load_boxes(boxes, tl.load(rows + pairs, inside, 0), inside)
    left, top, target_width, target_height = load_boxes(targets, target, inside)
    across = tl.maximum(tl.minimum(x + width, left + target_width) - tl.maximum(x, left), 0.0)
    down = tl.maximum(tl.minimum(y + height, top + target_height) - tl.maximum(y, top), 0.0)
    shared, area = across * down, width * height
    union = tl.where(tl.load(crowd + target, inside, 0) != 0, area, target_width * target_height + area - shared)
    tl.store(out + pairs, shared / tl.where(shared > 0, union, 1.0), inside)


def crowd_iou(boxes: Tensor, targets: Tensor, crowd: Tensor, rows: Tensor, objects: Tensor) -> Tensor:
    out = boxes.new_empty(len(rows))
    arguments = (boxes, targets, crowd.view(torch.int8), rows, objects, out, len(rows))
    launch(_crowd_iou, triton.cdiv(len(rows), _BLOCK), *arguments, BLOCK=_BLOCK)
    return out


@triton.jit
def _gap(value: tl.tensor, target: tl.tensor, start: tl.tensor, length: tl.tensor, bare: tl.tensor) -> tl.tensor:
    outside = tl.maximum(start - length - value, 0.0) + tl.maximum(value - (start + length * 2), 0.0)
    return tl.where(bare, outside, value - target)


@kernel
def _keypoint_similarity(
    points: tl.tensor,
    targets: tl.tensor,
    boxes: tl.tensor,
    areas: tl.tensor,
    variances: tl.tensor,
    labelled: tl.tensor,
    rows: tl.tensor,
    objects: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    joints: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    pairs = program_rows(BLOCK)
    inside = pairs < count
    row, target = tl.load(rows + pairs, inside, 0), tl.load(objects + pairs, inside, 0)
    left, top, width, height = load_boxes(boxes, target, inside)
    area, counted = tl.load(areas + target, inside, 1.0), tl.load(labelled + target, inside, 0)
    bare = counted == 0
    total = tl.zeros([BLOCK], tl.float64)
    for joint in range(joints):
        own, other = points + (row * joints + joint) * 3, targets + (target * joints + joint) * 3
        dx = _gap(tl.load(own, inside, 0.0), tl.load(other, inside, 0.0), left, width, bare)
        dy = _gap(tl.load(own + 1, inside, 0.0), tl.load(other + 1, inside, 0.0), top, height, bare)
        closeness = tl.exp((dx * dx + dy * dy) / tl.load(variances + joint) / area * -0.5)
        total += tl.where(bare | (tl.load(other + 2, inside, 0.0) > 0), closeness, 0.0)
    tl.store(out + pairs, total / tl.where(bare, joints, counted).to(tl.float64), inside)


def keypoint_similarity(
    points: Tensor, targets: Tensor, boxes: Tensor, areas: Tensor, variances: Tensor, rows: Tensor, objects: Tensor
) -> Tensor:
    out, labelled = points.new_empty(len(rows)), (targets[:, :, 2] > 0).sum(1)
    arguments = (points, targets, boxes, areas, variances, labelled, rows, objects, out, len(rows), len(variances))
    launch(_keypoint_similarity, triton.cdiv(len(rows), _BLOCK), *arguments, BLOCK=_BLOCK)
    return out
