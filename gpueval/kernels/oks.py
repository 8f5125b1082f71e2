"""Keypoint similarity (OKS) between predictions. Each row of `shapes` here starts with the number of joints."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from gpueval.kernels.iou import load_boxes
from gpueval.kernels.launch import kernel, launch, program_rows
from gpueval.kernels.nms import suppress


def _with_joint_count(shapes: Tensor) -> Tensor:
    """The generic NMS kernel hands its clash function nothing but the rows, so they carry their own width."""
    return torch.nn.functional.pad(shapes, (1, 0), value=shapes.shape[1] // 2)


@triton.jit
def _find_poses(shapes: tl.tensor, rows: tl.tensor, mask: tl.tensor) -> tuple[tl.tensor, ...]:
    joints = tl.load(shapes).to(tl.int32)
    return shapes + rows * (2 * joints + 2), mask, joints


@triton.jit
def _oks(first: tl.tuple, second: tl.tuple) -> tl.tensor:
    a, mask_a, joints = first
    b, mask_b = second[0], second[1]
    spread = tl.load(a + 1, mask_a, 0.0) + tl.load(b + 1, mask_b, 0.0)
    spread = tl.where(spread > 0, spread, 1.1754943508222875e-38)  # the least normal float32, so it is not rounded
    total = tl.zeros_like(spread)
    shared = tl.zeros_like(spread)
    for x in range(2, 2 * joints + 2, 2):
        dx = tl.load(a + x, mask_a, 0.0) - tl.load(b + x, mask_b, 0.0)
        dy = tl.load(a + x + 1, mask_a, 0.0) - tl.load(b + x + 1, mask_b, 0.0)
        squared = dx * dx + dy * dy
        shared += (squared == squared).to(tl.float64)
        total += tl.where(squared == squared, tl.exp(-(squared / spread)), 0.0)
    return total / tl.maximum(shared, 1.0)


@kernel
def _paired_oks(
    shapes: tl.tensor, first: tl.tensor, second: tl.tensor, out: tl.tensor, count: tl.tensor, BLOCK: tl.constexpr
) -> None:
    rows = program_rows(BLOCK)
    real = rows < count
    a = _find_poses(shapes, tl.load(first + rows, real, 0), real)
    tl.store(out + rows, _oks(a, _find_poses(shapes, tl.load(second + rows, real, 0), real)), real)


def paired_oks(shapes: Tensor, first: Tensor, second: Tensor) -> Tensor:
    count, block = len(first), 256
    out = shapes.new_empty(count)
    launch(_paired_oks, triton.cdiv(count, block), _with_joint_count(shapes), first, second, out, count, BLOCK=block)
    return out


@triton.jit
def _poses_clash(leader: tl.tuple, pose: tl.tuple, limit: tl.tensor) -> tl.tensor:
    return _oks(leader, pose) > limit


def suppress_poses(shapes: Tensor, starts: Tensor, counts: Tensor, largest: int, threshold: Tensor) -> Tensor:
    return suppress(_with_joint_count(shapes), starts, counts, largest, threshold, _find_poses, _poses_clash)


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
    launch(_keypoint_similarity, triton.cdiv(len(rows), 256), *arguments, BLOCK=256)
    return out
