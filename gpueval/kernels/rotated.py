"""Overlap and suppression of cuboids, whose ten float64 columns `ops.rotated.as_cuboids` describes."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from gpueval.kernels.iou import iou
from gpueval.kernels.launch import kernel, launch, program_rows, tile_of_pairs
from gpueval.kernels.nms import suppress


@triton.jit
def _clamp(value: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(value, low), high)


@triton.jit
def _two_columns(first: tl.tensor, mask: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    return tl.load(first, mask, 0.0), tl.load(first + 1, mask, 0.0)


@kernel
def _as_cuboids(
    boxes: tl.tensor,
    cosines: tl.tensor,
    sines: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    rows = program_rows(BLOCK)
    box, inside = boxes + rows * WIDTH, rows < count
    finite = inside
    for column in tl.static_range(WIDTH):
        finite = finite & (tl.abs(tl.load(box + column, inside, 0.0)) < float("inf"))
    x, y = _two_columns(box, finite)
    if WIDTH == 5:
        length, width = _two_columns(box + 2, finite)
        z, height = tl.zeros_like(x), tl.zeros_like(x) + 1
    else:
        length, width = _two_columns(box + 3, finite)
        z, height = tl.load(box + 2, finite, 0.0), tl.maximum(tl.load(box + 5, finite, 0.0), 0.0)
    along, across = tl.maximum(length, 0.0) * 0.5, tl.maximum(width, 0.0) * 0.5
    cos, sin = tl.load(cosines + rows, finite, 1.0), tl.load(sines + rows, finite, 0.0)
    reach_x, reach_y = tl.abs(cos) * along + tl.abs(sin) * across, tl.abs(sin) * along + tl.abs(cos) * across
    columns = (x, y, reach_x, reach_y, along, across, cos, sin, z, height)
    for column in tl.static_range(10):
        tl.store(out + rows * 10 + column, columns[column], inside)


def as_cuboids(boxes: Tensor) -> Tensor:
    (count, width), block = boxes.shape, 128
    out, angles = boxes.new_empty(count, 10), boxes[:, -1].contiguous()
    launch(
        _as_cuboids, triton.cdiv(count, block), boxes, angles.cos(), angles.sin(), out, count, WIDTH=width, BLOCK=block
    )
    return out


@triton.jit
def _under_edge(
    x: tl.tensor, y: tl.tensor, next_x: tl.tensor, next_y: tl.tensor, along: tl.tensor, across: tl.tensor
) -> tl.tensor:
    from_x, to_x = _clamp(x, -along, along), _clamp(next_x, -along, along)
    run, rise = tl.where(next_x == x, 1.0, next_x - x), next_y - y
    enter = tl.minimum(tl.maximum((from_x - x) / run, 0.0), 1.0) * rise + y
    leave = tl.minimum(tl.maximum((to_x - x) / run, 0.0), 1.0) * rise + y
    low, high = tl.minimum(enter, leave), tl.maximum(enter, leave)

    start, end = _clamp(low, -across, across), _clamp(high, -across, across)
    below = tl.minimum(high, -across) - tl.minimum(low, -across)
    above = tl.maximum(high, across) - tl.maximum(low, across)
    through = end - start
    total = below + above + through
    mean = ((above - below) * across + (end + start) * 0.5 * through) / tl.where(total > 0, total, 1.0)
    return tl.where(total > 0, mean, start) * (from_x - to_x)


@triton.jit
def _areas(a: tl.tensor, mask_a: tl.tensor, b: tl.tensor, mask_b: tl.tensor) -> tuple[tl.tensor, ...]:
    """The ground areas of the cuboids at the pointers a and b, which broadcast, and of their intersection."""
    a_x, a_y = _two_columns(a, mask_a)
    b_x, b_y = _two_columns(b, mask_b)
    a_reach_x, a_reach_y = _two_columns(a + 2, mask_a)
    b_reach_x, b_reach_y = _two_columns(b + 2, mask_b)
    along, across = _two_columns(a + 4, mask_a)
    b_along, b_across = _two_columns(b + 4, mask_b)
    area_a, area_b = along * across * 4, b_along * b_across * 4
    dx, dy = b_x - a_x, b_y - a_y
    near = (tl.abs(dx) < a_reach_x + b_reach_x) & (tl.abs(dy) < a_reach_y + b_reach_y) & mask_a & mask_b

    shared = tl.zeros(dx.shape, tl.float64)
    if tl.max(near.to(tl.int32)) > 0:
        cos_a, sin_a = _two_columns(a + 6, mask_a)
        cos_b, sin_b = _two_columns(b + 6, mask_b)
        x, y = dx * cos_a + dy * sin_a, dy * cos_a - dx * sin_a
        sin = sin_b * cos_a - cos_b * sin_a
        cos = tl.where(sin == 0, 1.0, cos_b * cos_a + sin_b * sin_a)

        ux, uy, vx, vy = cos * b_along, sin * b_along, sin * b_across, cos * b_across
        x0, x1, x2, x3 = x + ux - vx, x - ux - vx, x - ux + vx, x + ux + vx
        y0, y1, y2, y3 = y + uy + vy, y - uy + vy, y - uy - vy, y + uy - vy
        # In pairs, as in the twin: LLVM reorders a longer sum for some cards.
        area = _under_edge(x0, y0, x1, y1, along, across) + _under_edge(x1, y1, x2, y2, along, across)
        area += _under_edge(x2, y2, x3, y3, along, across) + _under_edge(x3, y3, x0, y0, along, across)

        meet = (tl.abs(x) < along + tl.abs(ux) + tl.abs(vx)) & (tl.abs(y) < across + tl.abs(uy) + tl.abs(vy))
        meet = meet & (tl.abs(x * cos + y * sin) < b_along + tl.abs(cos) * along + tl.abs(sin) * across)
        meet = meet & (tl.abs(y * cos - x * sin) < b_across + tl.abs(sin) * along + tl.abs(cos) * across)
        shared = tl.where(near & meet, tl.minimum(tl.maximum(area, 0.0), tl.minimum(area_a, area_b)), 0.0)
    return area_a, area_b, shared


@triton.jit
def _ious(a: tl.tensor, mask_a: tl.tensor, b: tl.tensor, mask_b: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    area_a, area_b, shared = _areas(a, mask_a, b, mask_b)
    a_z, a_height = _two_columns(a + 8, mask_a)
    b_z, b_height = _two_columns(b + 8, mask_b)
    height = tl.maximum((a_height + b_height) * 0.5 - tl.abs(b_z - a_z), 0.0)
    height = tl.minimum(height, tl.minimum(a_height, b_height))
    return iou(area_a, area_b, shared), iou(area_a * a_height, area_b * b_height, shared * height)


@kernel
def _paired_rotated_iou(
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
    own_a, own_b = a + tl.load(rows_a + pairs, inside, 0) * 10, b + tl.load(rows_b + pairs, inside, 0) * 10
    ground, volume = _ious(own_a, inside, own_b, inside)
    tl.store(out + pairs, ground, inside)
    tl.store(out + count + pairs, volume, inside)


def paired_rotated_iou(a: Tensor, b: Tensor, rows_a: Tensor, rows_b: Tensor) -> Tensor:
    count, block = len(rows_a), 256
    out = a.new_empty(2, count)
    launch(_paired_rotated_iou, triton.cdiv(count, block), a, b, rows_a, rows_b, out, count, BLOCK=block)
    return out


@kernel
def _pairwise_rotated_iou(
    a: tl.tensor, b: tl.tensor, out: tl.tensor, count_a: tl.tensor, count_b: tl.tensor, TILE: tl.constexpr
) -> None:
    rows, columns = tile_of_pairs(count_b, TILE)
    _, volume = _ious(a + rows * 10, rows < count_a, b + columns * 10, columns < count_b)
    tl.store(out + rows * count_b + columns, volume.to(out.dtype.element_ty), (rows < count_a) & (columns < count_b))


def pairwise_rotated_iou(a: Tensor, b: Tensor, dtype: torch.dtype) -> Tensor:
    out, tile = a.new_empty(len(a), len(b), dtype=dtype), 16
    tiles = triton.cdiv(len(a), tile) * triton.cdiv(len(b), tile)
    launch(_pairwise_rotated_iou, tiles, a, b, out, len(a), len(b), TILE=tile)
    return out


@triton.jit
def _load_bounds(cuboids: tl.tensor, rows: tl.tensor, mask: tl.tensor) -> tuple[tl.tensor, ...]:
    x, y = _two_columns(cuboids + rows * 10, mask)
    reach_x, reach_y = _two_columns(cuboids + rows * 10 + 2, mask)
    return x, y, reach_x, reach_y


@triton.jit
def _may_clash(a: tl.tuple, b: tl.tuple, limit: tl.tensor) -> tl.tensor:
    near = (tl.abs(b[0] - a[0]) < a[2] + b[2]) & (tl.abs(b[1] - a[1]) < a[3] + b[3])
    return tl.where(limit < 0, 1, near.to(tl.int32)) != 0


@triton.jit
def _ground_iou(cuboids: tl.tensor, leaders: tl.tensor, rows: tl.tensor, mask: tl.tensor) -> tl.tensor:
    leader_area, area, shared = _areas(cuboids + leaders * 10, mask, cuboids + rows * 10, mask)
    return iou(leader_area, area, shared)


def suppress_rotated(cuboids: Tensor, starts: Tensor, counts: Tensor, largest: int, threshold: Tensor) -> Tensor:
    return suppress(cuboids, starts, counts, largest, threshold, _load_bounds, _may_clash, _ground_iou)
