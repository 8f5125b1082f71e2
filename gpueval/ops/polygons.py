"""Overlap and suppression of quadrilaterals.

An outline is a signed sum of the regions under its edges. The area that two outlines share is therefore minus half the
signed sum, over their 16 pairs of edges, of the area between the two edges where both span the same x. That is
continuous in every input, holds for concave shapes, and has no vertices to find or sort.
"""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from gpueval.ops.arguments import as_floats, constants, require_shape
from gpueval.ops.backend import Examples, twin
from gpueval.ops.groups import CACHED_BOX_PAIRS, cached_parts, chunked_pairs, expand_ranges
from gpueval.ops.iou import FLOATS, example_pairs, first_best, near_matrix
from gpueval.ops.nms import keep_by_group
from gpueval.ops.threads import threads_taken

# An overlap that equals a threshold, as those of whole pixels can, may be computed this far above it.
ROUNDING = 1e-12
_SWEPT_PAIRS = 1 << 19


def polygon_iou(polygons1: Tensor, polygons2: Tensor, *, aligned: bool = False, backend: str = "auto") -> Tensor:
    """Intersection over union of [N, 4, 2] and [M, 4, 2] quadrilaterals, convex or not.

    The corners go round the outline, from any one and in either direction. Returns [N, M], or with `aligned` the [N]
    overlaps of row i with row i, within 0..1. A shape without area, or with a NaN or infinite value, gives 0. Where an
    outline crosses itself its smaller loop counts as negative, as in DOTA's devkit, and the result can be any number.
    The work is done in float64; the result is float64 if an input is and float32 otherwise, and carries no gradient.
    """
    require_shape("polygons1", polygons1, "N", 4, 2)
    require_shape("polygons2", polygons2, len(polygons1) if aligned else "M", 4, 2)
    polygons1, polygons2 = as_floats(polygons1, polygons2)
    a, b = as_quads(polygons1.double()), as_quads(polygons2.double())
    if not aligned:
        return pairwise_polygon_iou(a, b, polygons1.dtype, backend=backend)
    rows = torch.arange(len(a), device=a.device)
    return paired_polygon_iou(a, b, rows, rows, backend=backend).to(polygons1.dtype)


@threads_taken()
def polygon_nms(corners: Tensor, scores: Tensor, groups: Tensor, threshold: float, *, backend: str = "auto") -> Tensor:
    """`batched_nms` for float64 corners [N, 8]."""
    quads = as_quads(corners)
    limit = constants(quads, threshold + ROUNDING)
    return keep_by_group(quads, scores, groups, lambda *ranked: suppress_polygons(*ranked, limit, backend=backend))


@threads_taken()
def best_polygon(
    corners: Tensor, groups: Tensor, targets: Tensor, target_groups: Tensor, backend: str
) -> tuple[Tensor, Tensor]:
    """Each shape's highest IoU among the targets of its group, and the first target to reach it; or 0 and -1."""
    a, b = as_quads(corners), as_quads(targets)
    pairs = pairs_along_x(a, groups, b, target_groups)
    overlaps = ((rows, others, paired_polygon_iou(a, b, rows, others, backend=backend)) for rows, others in pairs)
    return first_best(a, len(b), overlaps)


def as_quads(corners: Tensor) -> Tensor:
    """[N, 14] from float64 corners [N, 8] or [N, 4, 2].

    The columns are the upright bounds x1, y1, x2, y2, the signed area, 1 if the outline crosses itself, and then
    the four x and the four y.
    """
    quads = corners.new_empty(len(corners), 14)
    for part in cached_parts(corners):
        points = _points(corners[part])
        xs, ys = points = torch.where(points.abs().amax((0, 1)) < math.inf, points, 0.0)
        area = ((xs[2] - xs[0]) * (ys[3] - ys[1]) - (ys[2] - ys[0]) * (xs[3] - xs[1])) * 0.5
        quads[part] = torch.cat([points.amin(1), points.amax(1), area[None], _crossed(points)[None], xs, ys]).T
    return quads


def are_crossed(corners: Tensor) -> Tensor:
    """Whether each outline [N, 8] crosses itself."""
    return torch.cat([_crossed(_points(part)) for part in corners.split(CACHED_BOX_PAIRS)])


def _points(corners: Tensor) -> Tensor:
    """[2, 4, N]."""
    return corners.reshape(-1, 8).T.contiguous().view(4, 2, len(corners)).transpose(0, 1)


def _crossed(points: Tensor) -> Tensor:
    """It then turns left twice and right twice."""
    run, rise = points.roll(-1, 1).sub_(points)
    turns = (run * rise.roll(-1, 0)).sub_(rise * run.roll(-1, 0)).sign_()
    return torch.logical_and(turns.sum(0) == 0, turns.prod(0))


def upright_bounds(corners: Tensor) -> Tensor:
    """[N, 4] boxes around corners [N, 8]."""
    first, second, third, fourth = corners.split(2, 1)
    low = torch.minimum(torch.minimum(first, second), torch.minimum(third, fourth))
    return torch.cat([low, torch.maximum(torch.maximum(first, second), torch.maximum(third, fourth))], 1)


def rectangle_corners(boxes: Tensor) -> Tensor:
    """[N, 8] from [N, 5] rectangles as in `rotated_iou`."""
    x, y, width, height, angle = boxes.T
    cos, sin = angle.cos() * 0.5, angle.sin() * 0.5
    ux, uy, vx, vy = cos * width, sin * width, -sin * height, cos * height
    corners = x - ux - vx, y - uy - vy, x + ux - vx, y + uy - vy, x + ux + vx, y + uy + vy, x - ux + vx, y - uy + vy
    return torch.stack(corners, 1)


def pairs_along_x(a: Tensor, groups_a: Tensor, b: Tensor, groups_b: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """In chunks, pairs of one group among which are all that overlap in x. An aerial image has thousands of objects."""

    def keys(groups: Tensor, x: Tensor) -> Tensor:
        return x.clamp(-(2**30), 2**30).long().add_(groups, alpha=1 << 32)

    lefts, order = keys(groups_b, b[:, 0]).sort(stable=True)
    rights = keys(groups_b, b[:, 2]).index_select(0, order).cummax(0).values
    starts = torch.searchsorted(rights, keys(groups_a, a[:, 0]))
    ends = torch.searchsorted(lefts, keys(groups_a, a[:, 2]), right=True)
    for rows, places in chunked_pairs(starts, (ends - starts).clamp_(min=0), on_cpu=_SWEPT_PAIRS):
        yield rows, order.index_select(0, places)


def _near(a: Tensor, b: Tensor) -> Tensor:
    """Whether the bounds of quads [4 or more, ...] overlap. Only those few pairs need the integral."""
    return (a[0] < b[2]) & (b[0] < a[2]) & (a[1] < b[3]) & (b[1] < a[3])


def _are_near(a: Tensor, b: Tensor, rows_a: Tensor, rows_b: Tensor) -> Tensor:
    near = torch.empty_like(rows_a, dtype=torch.bool)
    for part in cached_parts(rows_a):
        near[part] = _near(a[:, :4].index_select(0, rows_a[part]).T, b[:, :4].index_select(0, rows_b[part]).T)
    return near


def _selected(mask: Tensor, *columns: Tensor) -> list[Tensor]:
    rows = mask.nonzero().squeeze(1)
    return [column.index_select(0, rows) for column in columns]


def _edges(quads: Tensor) -> tuple[Tensor, ...]:
    """[4, N] each: an edge's left and right x, its y on the left, its slope, and 1 if it runs to the right or -1."""
    x, y = quads[6:10], quads[10:]
    next_x, next_y = x.roll(-1, 0), y.roll(-1, 0)
    run = next_x - x
    slope = (next_y - y).div_(run).nan_to_num_(0.0, 0.0, 0.0)  # an upright edge spans no x
    return torch.minimum(x, next_x), torch.maximum(x, next_x), torch.where(run > 0, y, next_y), slope, run.sign_()


def _shared_area(a: Tensor, b: Tensor) -> Tensor:
    """Of quads [14, N], signed as the product of their areas is."""
    left, right, y, slope, sign = _edges(b)
    total, highest, lowest = a.new_zeros(3, a.shape[1])
    for own_left, own_right, own_y, own_slope, own_sign in zip(*_edges(a), strict=True):
        start, end, rise = torch.maximum(own_left, left), torch.minimum(own_right, right), own_y - y
        width = (end - start).clamp_(min=0)
        spanned = width.sign()
        # The heights of a's edge above b's at both ends, or 0 where they span no x together.
        first, last = (
            (x - own_left).mul_(spanned).mul_(own_slope).sub_((x - left).mul_(spanned).mul_(slope)).add_(rise * spanned)
            for x in (start, end)
        )
        highest = torch.maximum(highest, torch.maximum(first, last).amax(0))
        lowest = torch.minimum(lowest, torch.minimum(first, last).amin(0))
        both = first.abs().add_(last.abs())
        crossing = first.mul_(last).clamp_(max=0).div_(both).nan_to_num_(0.0)
        between = both.mul_(0.5).add_(crossing).mul_(width).mul_(sign)
        total = total + ((between[0] + between[1]) + (between[2] + between[3])) * own_sign
    # Where one lies wholly above the other, the edges cancel only up to rounding.
    return torch.where((highest > 0) & (lowest < 0), total * -0.5, 0.0)


def _near_ious(quads_a: Tensor, quads_b: Tensor, rows_a: Tensor, rows_b: Tensor) -> Tensor:
    ious = quads_a.new_empty(len(rows_a))
    for part in cached_parts(rows_a):
        a, b = (s.index_select(0, rows[part]).T.contiguous() for s, rows in ((quads_a, rows_a), (quads_b, rows_b)))
        area_a, area_b, shared = a[4].abs(), b[4].abs(), _shared_area(a, b)
        shared = torch.where((a[4] < 0) != (b[4] < 0), -shared, shared)
        shared = torch.where(a[5] + b[5] > 0, shared, torch.minimum(shared.clamp(min=0), torch.minimum(area_a, area_b)))
        union = area_a + area_b - shared
        ious[part] = torch.where((union != 0) & (area_a + area_b > 0), shared / union, 0.0)
    return ious


def _example_quads(count: int, generator: torch.Generator) -> Tensor:
    """Corners on a coarse grid, so that shared edges and empty, concave and crossed shapes all occur."""
    corners = torch.randint(0, 4, (count, 4, 2), generator=generator) + torch.tensor([[0, 0], [2, 0], [2, 2], [0, 2]])
    corners = corners.double() + torch.randint(0, 5, (count, 1, 2), generator=generator)
    corners[::3] += torch.rand(len(corners[::3]), 4, 2, generator=generator, dtype=torch.float64)
    corners[1], corners[2, 0, 0], corners[4] = 3.0, math.nan, corners[4].flip(0)
    return as_quads(corners)


def _paired_examples(generator: torch.Generator) -> Examples:
    quads = _example_quads(30, generator)
    yield quads, quads[:20], *example_pairs(generator)


@twin(_paired_examples)
def paired_polygon_iou(a: Tensor, b: Tensor, rows_a: Tensor, rows_b: Tensor) -> Tensor:
    """The IoU of each listed pair of quads."""
    pairs = _are_near(a, b, rows_a, rows_b).nonzero().squeeze(1)
    return a.new_zeros(len(rows_a)).index_copy_(0, pairs, _near_ious(a, b, rows_a[pairs], rows_b[pairs]))


@twin(lambda generator: ((_example_quads(19, generator), _example_quads(21, generator), t) for t in FLOATS))
def pairwise_polygon_iou(a: Tensor, b: Tensor, dtype: torch.dtype) -> Tensor:
    return near_matrix(a, b, dtype, _near, _near_ious)


def _nms_examples(generator: torch.Generator) -> Examples:
    starts, counts = torch.tensor([0, 0, 1, 12]), torch.tensor([0, 1, 9, 35])
    yield _example_quads(50, generator), starts, counts, 35, torch.tensor([0.2], dtype=torch.float64)


@twin(_nms_examples)
def suppress_polygons(quads: Tensor, starts: Tensor, counts: Tensor, largest: int, threshold: Tensor) -> Tensor:
    """`suppress_boxes` for quads, at a threshold of 0 or more.

    A group of thousands keeps most of them, each with a few neighbours. So a round keeps every row that has no better
    neighbour left, and measures only those against theirs.
    """
    groups, members = expand_ranges(starts, counts)
    own, keep = quads.index_select(0, members), quads.new_zeros(len(quads), dtype=torch.bool)
    dropped = torch.zeros_like(members, dtype=torch.bool)
    for better, worse in pairs_along_x(own, groups, own, groups):  # the better rows' chunks come first
        better, worse = _selected((better < worse) & ~dropped.index_select(0, better), better, worse)
        better, worse = _selected(_are_near(own, own, better, worse) & ~dropped.index_select(0, worse), better, worse)
        while len(better):
            waits = torch.zeros_like(dropped).index_fill_(0, worse, True).index_select(0, better)
            leaders, rows = _selected(~waits, better, worse)
            dropped.index_fill_(0, rows[_near_ious(own, own, leaders, rows) > threshold], True)
            better, worse = _selected(waits & ~dropped[better] & ~dropped[worse], better, worse)
    return keep.index_copy_(0, members, ~dropped)
