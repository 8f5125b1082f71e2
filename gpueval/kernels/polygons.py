"""Overlap and suppression of quads, whose 14 float64 columns `ops.polygons.as_quads` describes."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from gpueval.kernels.iou import load_boxes
from gpueval.kernels.launch import kernel, launch, program_rows, tile_of_pairs
from gpueval.kernels.nms import suppress


@triton.jit
def _load_bounds(quads: tl.tensor, rows: tl.tensor, mask: tl.tensor) -> tuple[tl.tensor, ...]:
    left, top, right, bottom = load_boxes(quads + rows * 14, 0, mask)
    return left, top, right, bottom


@triton.jit
def _near(a: tl.tuple, b: tl.tuple, limit: tl.tensor) -> tl.tensor:
    return (a[0] < b[2]) & (b[0] < a[2]) & (a[1] < b[3]) & (b[1] < a[3])


@triton.jit
def _edge(quad: tl.tensor, mask: tl.tensor, corner: tl.tensor) -> tuple[tl.tensor, ...]:
    x, y = tl.load(quad + 6 + corner, mask, 0.0), tl.load(quad + 10 + corner, mask, 0.0)
    next_x, next_y = tl.load(quad + 6 + (corner + 1) % 4, mask, 0.0), tl.load(quad + 10 + (corner + 1) % 4, mask, 0.0)
    run = next_x - x
    slope = (next_y - y) / tl.where(run == 0, 1.0, run)
    slope = tl.where(tl.abs(slope) < float("inf"), slope, 0.0)
    sign = tl.where(run > 0, 1.0, -1.0).to(tl.float64)
    return tl.minimum(x, next_x), tl.maximum(x, next_x), tl.where(run > 0, y, next_y), slope, sign


@triton.jit
def _between(a: tl.tuple, b: tl.tuple, highest: tl.tensor, lowest: tl.tensor) -> tuple[tl.tensor, ...]:
    """The area between two edges, signed as b is, and the extremes so far of a's height above b."""
    start, end, rise = tl.maximum(a[0], b[0]), tl.minimum(a[1], b[1]), a[2] - b[2]
    first = tl.where(end > start, (start - a[0]) * a[3] - (start - b[0]) * b[3] + rise, 0.0)
    last = tl.where(end > start, (end - a[0]) * a[3] - (end - b[0]) * b[3] + rise, 0.0)
    both = tl.abs(first) + tl.abs(last)
    area = (both * 0.5 + tl.minimum(first * last, 0.0) / tl.where(both > 0, both, 1.0)) * (end - start) * b[4]
    return area, tl.maximum(highest, tl.maximum(first, last)), tl.minimum(lowest, tl.minimum(first, last))


@triton.jit
def _iou(
    quads_a: tl.tensor, rows_a: tl.tensor, mask_a: tl.tensor, quads_b: tl.tensor, rows_b: tl.tensor, mask_b: tl.tensor
) -> tl.tensor:
    """The rows broadcast."""
    near = _near(_load_bounds(quads_a, rows_a, mask_a), _load_bounds(quads_b, rows_b, mask_b), 0) & mask_a & mask_b
    ious = tl.zeros(near.shape, tl.float64)
    if tl.max(near.to(tl.int32)) > 0:
        a, b = quads_a + rows_a * 14, quads_b + rows_b * 14
        b0, b1, b2, b3 = _edge(b, mask_b, 0), _edge(b, mask_b, 1), _edge(b, mask_b, 2), _edge(b, mask_b, 3)
        total, highest, lowest = tl.zeros_like(ious), tl.zeros_like(ious), tl.zeros_like(ious)
        for corner in range(4):
            edge = _edge(a, mask_a, corner)
            area0, highest, lowest = _between(edge, b0, highest, lowest)
            area1, highest, lowest = _between(edge, b1, highest, lowest)
            area2, highest, lowest = _between(edge, b2, highest, lowest)
            area3, highest, lowest = _between(edge, b3, highest, lowest)
            total += ((area0 + area1) + (area2 + area3)) * edge[4]
        shared = tl.where((highest > 0) & (lowest < 0), total * -0.5, 0.0)

        signed_a, signed_b = tl.load(a + 4, mask_a, 0.0), tl.load(b + 4, mask_b, 0.0)
        area_a, area_b = tl.abs(signed_a), tl.abs(signed_b)
        shared = tl.where((signed_a < 0) != (signed_b < 0), -shared, shared)
        crossed = tl.load(a + 5, mask_a, 0.0) + tl.load(b + 5, mask_b, 0.0) > 0
        shared = tl.where(crossed, shared, tl.minimum(tl.maximum(shared, 0.0), tl.minimum(area_a, area_b)))
        union = area_a + area_b - shared
        ious = tl.where(near & (union != 0) & (area_a + area_b > 0), shared / tl.where(union != 0, union, 1.0), 0.0)
    return ious


@kernel
def _paired_polygon_iou(
    a: tl.tensor,
    b: tl.tensor,
    rows_a: tl.tensor,
    rows_b: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    pairs = program_rows(BLOCK)
    inside = pairs < count
    own_a, own_b = tl.load(rows_a + pairs, inside, 0), tl.load(rows_b + pairs, inside, 0)
    tl.store(out + pairs, _iou(a, own_a, inside, b, own_b, inside), inside)


def paired_polygon_iou(a: Tensor, b: Tensor, rows_a: Tensor, rows_b: Tensor) -> Tensor:
    out, block = a.new_empty(len(rows_a)), 128
    launch(_paired_polygon_iou, triton.cdiv(len(out), block), a, b, rows_a, rows_b, out, len(out), BLOCK=block)
    return out


@kernel
def _pairwise_polygon_iou(
    a: tl.tensor, b: tl.tensor, out: tl.tensor, count_a: tl.tensor, count_b: tl.tensor, TILE: tl.constexpr
) -> None:
    rows, columns = tile_of_pairs(count_b, TILE)
    ious = _iou(a, rows, rows < count_a, b, columns, columns < count_b)
    tl.store(out + rows * count_b + columns, ious.to(out.dtype.element_ty), (rows < count_a) & (columns < count_b))


def pairwise_polygon_iou(a: Tensor, b: Tensor, dtype: torch.dtype) -> Tensor:
    out, tile = a.new_empty(len(a), len(b), dtype=dtype), 16
    tiles = triton.cdiv(len(a), tile) * triton.cdiv(len(b), tile)
    launch(_pairwise_polygon_iou, tiles, a, b, out, len(a), len(b), TILE=tile)
    return out


@triton.jit
def _overlap(quads: tl.tensor, leaders: tl.tensor, rows: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return _iou(quads, leaders, mask, quads, rows, mask)


def suppress_polygons(quads: Tensor, starts: Tensor, counts: Tensor, largest: int, threshold: Tensor) -> Tensor:
    return suppress(quads, starts, counts, largest, threshold, _load_bounds, _near, _overlap)
