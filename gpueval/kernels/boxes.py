"""Overlap of axis-aligned boxes."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from gpueval.kernels.launch import divide, kernel, launch, program_rows


@triton.jit
def load_boxes(boxes: tl.tensor, rows: tl.tensor, mask: tl.tensor) -> tuple[tl.tensor, ...]:
    first = boxes + rows * 4
    return (
        tl.load(first, mask, 0.0),
        tl.load(first + 1, mask, 0.0),
        tl.load(first + 2, mask, 0.0),
        tl.load(first + 3, mask, 0.0),
    )


@triton.jit
def areas(
    boxes_a: tl.tensor,
    rows_a: tl.tensor,
    mask_a: tl.tensor,
    boxes_b: tl.tensor,
    rows_b: tl.tensor,
    mask_b: tl.tensor,
    PAD: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """The areas of a, of b and of their intersection. The rows broadcast; `PAD` is added to every side."""
    return corner_areas(load_boxes(boxes_a, rows_a, mask_a), load_boxes(boxes_b, rows_b, mask_b), PAD)


@triton.jit
def corner_areas(a: tl.tuple, b: tl.tuple, PAD: tl.constexpr) -> tuple[tl.tensor, ...]:
    ax1, ay1, ax2, ay2 = a
    bx1, by1, bx2, by2 = b
    width = tl.maximum(tl.minimum(ax2, bx2) - tl.maximum(ax1, bx1) + PAD, 0.0)
    height = tl.maximum(tl.minimum(ay2, by2) - tl.maximum(ay1, by1) + PAD, 0.0)
    return (ax2 - ax1 + PAD) * (ay2 - ay1 + PAD), (bx2 - bx1 + PAD) * (by2 - by1 + PAD), width * height


@triton.jit
def iou(area_a: tl.tensor, area_b: tl.tensor, shared: tl.tensor) -> tl.tensor:
    union = area_a + area_b - shared
    return tl.where(union > 0, divide(shared, tl.where(union > 0, union, 1.0)), 0.0)


@kernel
def _aligned_iou(
    a: tl.tensor, b: tl.tensor, out: tl.tensor, count: tl.tensor, PAD: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    rows = program_rows(BLOCK)
    inside = rows < count
    area_a, area_b, shared = areas(a, rows, inside, b, rows, inside, PAD)
    tl.store(out + rows, iou(area_a, area_b, shared), inside)


def aligned_iou(a: Tensor, b: Tensor, inclusive: bool) -> Tensor:
    out, block = a.new_empty(len(a)), 256
    launch(_aligned_iou, triton.cdiv(len(a), block), a, b, out, len(a), PAD=int(inclusive), BLOCK=block)
    return out


@kernel
def _pairwise_iou(
    a: tl.tensor,
    b: tl.tensor,
    out: tl.tensor,
    count_a: tl.tensor,
    count_b: tl.tensor,
    PAD: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    tiles_across = tl.cdiv(count_b, TILE)
    rows = ((tl.program_id(0) // tiles_across).to(tl.int64) * TILE + tl.arange(0, TILE))[:, None]
    columns = ((tl.program_id(0) % tiles_across).to(tl.int64) * TILE + tl.arange(0, TILE))[None, :]
    area_a, area_b, shared = areas(a, rows, rows < count_a, b, columns, columns < count_b, PAD)
    tl.store(out + rows * count_b + columns, iou(area_a, area_b, shared), (rows < count_a) & (columns < count_b))


def pairwise_iou(a: Tensor, b: Tensor, inclusive: bool) -> Tensor:
    out, tile = a.new_empty(len(a), len(b)), 16  # 32 would spill registers in float64
    tiles = triton.cdiv(len(a), tile) * triton.cdiv(len(b), tile)
    launch(_pairwise_iou, tiles, a, b, out, len(a), len(b), PAD=int(inclusive), TILE=tile)
    return out


@kernel
def _best_overlap(
    boxes: tl.tensor,
    targets: tl.tensor,
    starts: tl.tensor,
    counts: tl.tensor,
    best_out: tl.tensor,
    choice_out: tl.tensor,
    count: tl.tensor,
    PAD: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    rows = program_rows(BLOCK)
    inside = rows < count
    start = tl.load(starts + rows, inside, 0)
    candidates = tl.load(counts + rows, inside, 0)
    best = tl.zeros([BLOCK], boxes.dtype.element_ty)
    choice = tl.full([BLOCK], -1, tl.int64)
    for step in range(tl.max(candidates)):
        active = step < candidates
        area_a, area_b, shared = areas(boxes, rows, active, targets, start + step, active, PAD)
        overlap = iou(area_a, area_b, shared)
        better = active & (overlap > best)
        best = tl.where(better, overlap, best)
        choice = tl.where(better, start + step, choice)
    tl.store(best_out + rows, best, inside)
    tl.store(choice_out + rows, choice, inside)


def best_overlap(
    boxes: Tensor, targets: Tensor, starts: Tensor, counts: Tensor, inclusive: bool
) -> tuple[Tensor, Tensor]:
    count, block = len(boxes), 256
    best, choice = boxes.new_empty(count), boxes.new_empty(count, dtype=torch.int64)
    arguments = (boxes, targets, starts, counts, best, choice, count)
    launch(_best_overlap, triton.cdiv(count, block), *arguments, PAD=int(inclusive), BLOCK=block)
    return best, choice
