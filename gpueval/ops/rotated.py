"""Overlap and suppression of rotated rectangles and upright 3D boxes.

Clamping the plane to one rectangle squeezes the other's outline onto the outline of their intersection. The shared
area is therefore the integral of clamp(y) over clamp(x) along four edges: continuous in every input, with no
vertices to find or sort.
"""

import math

import torch
from torch import Tensor

from gpueval.ops.arguments import as_floats, constants, require_shape
from gpueval.ops.backend import Examples, twin
from gpueval.ops.groups import cached_parts, columns_at
from gpueval.ops.iou import FLOATS, example_pairs, iou, near_matrix
from gpueval.ops.nms import keep_by_group, suppress


def rotated_iou(boxes1: Tensor, boxes2: Tensor, *, aligned: bool = False, backend: str = "auto") -> Tensor:
    """Intersection over union of [N, 5] and [M, 5] rectangles, given as cx, cy, w, h, angle.

    The angle is in radians, counter-clockwise: side w points along (cos, sin). Returns [N, M], or with
    `aligned` the [N] overlaps of row i with row i, always within 0..1. A box without area, or with a
    NaN or infinite value, gives 0. The work is done in float64; the result is float64 if an input is
    and float32 otherwise, and carries no gradient.
    """
    return _public_iou(boxes1, boxes2, 5, aligned, backend)


def iou_3d(boxes1: Tensor, boxes2: Tensor, *, aligned: bool = False, backend: str = "auto") -> Tensor:
    """Intersection over union of [N, 7] and [M, 7] upright boxes, given as x, y, z, dx, dy, dz, heading.

    x, y, z is the centre, z is up, and side dx points along (cos, sin) of the heading. Otherwise as `rotated_iou`.
    """
    return _public_iou(boxes1, boxes2, 7, aligned, backend)


def rotated_nms(
    boxes: Tensor, scores: Tensor, groups: Tensor, iou_threshold: float, *, backend: str = "auto"
) -> Tensor:
    """`batched_nms` for [N, 5] rectangles as in `rotated_iou`.

    For the bird's-eye view of boxes as in `iou_3d`, pass `boxes[:, [0, 1, 3, 4, 6]]`.
    """
    require_shape("boxes", boxes, "N", 5)
    cuboids = as_cuboids(boxes.detach().double(), backend=backend)
    threshold = constants(cuboids, iou_threshold)
    return keep_by_group(cuboids, scores, groups, lambda *ranked: suppress_rotated(*ranked, threshold, backend=backend))


def _public_iou(boxes1: Tensor, boxes2: Tensor, width: int, aligned: bool, backend: str) -> Tensor:
    require_shape("boxes1", boxes1, "N", width)
    require_shape("boxes2", boxes2, len(boxes1) if aligned else "M", width)
    boxes1, boxes2 = as_floats(boxes1, boxes2)
    a, b = (as_cuboids(boxes.double(), backend=backend) for boxes in (boxes1, boxes2))
    if not aligned:
        return pairwise_rotated_iou(a, b, boxes1.dtype, backend=backend)
    rows = torch.arange(len(a), device=a.device)
    return paired_rotated_iou(a, b, rows, rows, backend=backend)[1].to(boxes1.dtype)


def _box_examples(generator: torch.Generator) -> Examples:
    for width in (5, 7):
        boxes = torch.randn(133, width, generator=generator, dtype=torch.float64)
        boxes[3, 0], boxes[4, -1] = math.nan, -math.inf
        yield (boxes,)


@twin(_box_examples)
def as_cuboids(boxes: Tensor) -> Tensor:
    """float64 [N, 10] from float64 rectangles [N, 5], which get height 1, or from upright boxes [N, 7].

    The columns are x, y, the reach along x and along y, half the length and width, cos, sin, z and height.
    Kernels then need no trigonometry, and round exactly as their twins do.
    """
    columns = boxes.T.contiguous()
    columns = torch.where(columns.abs().amax(0) < math.inf, columns, 0.0)
    if len(columns) == 5:
        x, y, length, width, angle = columns
        z, height = torch.zeros_like(x), torch.ones_like(x)
    else:
        x, y, z, length, width, height, angle = columns
    along, across, cos, sin = length.clamp(min=0) / 2, width.clamp(min=0) / 2, angle.cos(), angle.sin()
    reach_x, reach_y = cos.abs() * along + sin.abs() * across, sin.abs() * along + cos.abs() * across
    return torch.stack([x, y, reach_x, reach_y, along, across, cos, sin, z, height.clamp(min=0)]).T.contiguous()


def _near(a: Tensor, b: Tensor) -> Tensor:
    """Whether the upright bounds of cuboids [4 or more, ...] overlap. Only those few pairs need the integral."""
    return ((b[0] - a[0]).abs_() < a[2] + b[2]) & ((b[1] - a[1]).abs_() < a[3] + b[3])


def _under_edges(xs: Tensor, ys: Tensor, along: Tensor, across: Tensor) -> Tensor:
    """Minus the integral of clamp(y) over clamp(x) along each edge of the closed outlines [5, N]."""
    clamped = xs.clamp(-along, along)
    x, y, run, rise = xs[:-1], ys[:-1], xs.diff(dim=0), ys.diff(dim=0)
    run.masked_fill_(run == 0, 1)
    enter, leave = ((end - x).div_(run).clamp_(0, 1).mul_(rise).add_(y) for end in (clamped[:-1], clamped[1:]))
    low, high, floor = torch.minimum(enter, leave), torch.maximum(enter, leave), -across

    # The edge runs below, through and above the rectangle. A mean weighted by those lengths cannot cancel.
    start, end = low.clamp(floor, across), high.clamp(floor, across)
    below = torch.minimum(high, floor).sub_(torch.minimum(low, floor))
    above = torch.maximum(high, across).sub_(torch.maximum(low, across))
    through = end - start
    total = (below + above).add_(through)
    mean = above.sub_(below).mul_(across).add_(end.add_(start).mul_(0.5).mul_(through)).div_(total)
    return torch.where(total > 0, mean, start).mul_(clamped[:-1] - clamped[1:])


def _shared_area(a: Tensor, b: Tensor) -> Tensor:
    along, across, cos_a, sin_a = a[4:8]
    b_along, b_across, cos_b, sin_b = b[4:8]
    dx, dy = b[0] - a[0], b[1] - a[1]
    x, y = dx * cos_a + dy * sin_a, dy * cos_a - dx * sin_a
    cos, sin = cos_b * cos_a + sin_b * sin_a, sin_b * cos_a - cos_b * sin_a
    cos = torch.where(sin == 0, 1.0, cos)  # so that a box gives exactly 1 against itself

    ux, uy, vx, vy = cos * b_along, sin * b_along, sin * b_across, cos * b_across
    first_x, first_y = x + ux - vx, y + uy + vy
    xs = torch.stack([first_x, x - ux - vx, x - ux + vx, x + ux + vx, first_x])
    ys = torch.stack([first_y, y - uy + vy, y - uy - vy, y + uy - vy, first_y])
    edges = _under_edges(xs, ys, along, across)

    # Where an axis separates the two, the edges cancel only up to rounding.
    meet = (x.abs() < along + ux.abs() + vx.abs()) & (y.abs() < across + uy.abs() + vy.abs())
    meet &= (x * cos + y * sin).abs() < b_along + cos.abs() * along + sin.abs() * across
    meet &= (y * cos - x * sin).abs() < b_across + sin.abs() * along + cos.abs() * across
    return torch.where(meet, (edges[0] + edges[1]) + (edges[2] + edges[3]), 0.0)


def _near_ious(cuboids_a: Tensor, cuboids_b: Tensor, rows_a: Tensor, rows_b: Tensor) -> Tensor:
    """[2, pairs]: the IoU of the ground rectangles and of the volumes."""
    ious = cuboids_a.new_empty(2, len(rows_a))
    for part in cached_parts(rows_a):
        a, b = (s.index_select(0, rows[part]).T.contiguous() for s, rows in ((cuboids_a, rows_a), (cuboids_b, rows_b)))
        area_a, area_b = a[4] * a[5] * 4, b[4] * b[5] * 4
        shared = torch.minimum(_shared_area(a, b).clamp_(min=0), torch.minimum(area_a, area_b))
        height = torch.minimum(((a[9] + b[9]) * 0.5 - (b[8] - a[8]).abs()).clamp_(min=0), torch.minimum(a[9], b[9]))
        ious[0, part] = iou(area_a, area_b, shared)
        ious[1, part] = iou(area_a * a[9], area_b * b[9], shared * height)
    return ious


def _example_cuboids(count: int, generator: torch.Generator) -> Tensor:
    """Boxes on a coarse grid and at eighths of a turn, so that shared edges, nesting and empty boxes all occur."""
    boxes = torch.randint(0, 7, (count, 7), generator=generator).double()
    boxes[:, 6] *= math.pi / 4
    boxes[::3] += torch.rand(len(boxes[::3]), 7, generator=generator, dtype=torch.float64)
    return as_cuboids.twin(boxes)


def _paired_examples(generator: torch.Generator) -> Examples:
    cuboids = _example_cuboids(30, generator)
    yield cuboids, cuboids[:20], *example_pairs(generator)


@twin(_paired_examples)
def paired_rotated_iou(a: Tensor, b: Tensor, rows_a: Tensor, rows_b: Tensor) -> Tensor:
    """[2, pairs]: the ground IoU and the volume IoU of each listed pair of cuboids."""
    near, bounds_a, bounds_b = torch.empty_like(rows_a, dtype=torch.bool), a.T[:4].contiguous(), b.T[:4].contiguous()
    for part in cached_parts(rows_a):
        near[part] = _near(columns_at(bounds_a, rows_a[part]), columns_at(bounds_b, rows_b[part]))
    pairs = near.nonzero().squeeze(1)
    return a.new_zeros(2, len(rows_a)).index_copy_(1, pairs, _near_ious(a, b, rows_a[pairs], rows_b[pairs]))


@twin(lambda generator: ((_example_cuboids(19, generator), _example_cuboids(21, generator), t) for t in FLOATS))
def pairwise_rotated_iou(a: Tensor, b: Tensor, dtype: torch.dtype) -> Tensor:
    return near_matrix(a, b, dtype, _near, lambda *pairs: _near_ious(*pairs)[1])


def _nms_examples(generator: torch.Generator) -> Examples:
    starts, counts = torch.tensor([0, 0, 1, 12]), torch.tensor([0, 1, 9, 35])
    yield _example_cuboids(50, generator), starts, counts, 35, torch.tensor([0.2], dtype=torch.float64)


@twin(_nms_examples)
def suppress_rotated(cuboids: Tensor, starts: Tensor, counts: Tensor, largest: int, threshold: Tensor) -> Tensor:
    """`suppress_boxes` for cuboids, by the IoU of their ground rectangles."""

    def clash(leaders: Tensor, rows: Tensor) -> Tensor:
        row, lane = _near(leaders, rows).nonzero().T
        ious = cuboids.new_zeros(leaders.shape[1:])
        ious[row, lane] = _near_ious(cuboids, cuboids, leaders[4, row, lane].long(), rows[4, row, 0].long())[0]
        return ious > threshold

    # Only the bounds go round with each row, and its number to find the rest.
    numbers = torch.arange(len(cuboids), dtype=cuboids.dtype, device=cuboids.device)
    return suppress(torch.cat([cuboids[:, :4], numbers[:, None]], 1), starts, counts, clash)
