"""Greedy suppression, one program for each group."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from gpueval.kernels.boxes import areas, iou
from gpueval.kernels.launch import divide, kernel, launch


@kernel
def _suppress(
    shapes: tl.tensor,
    starts: tl.tensor,
    counts: tl.tensor,
    threshold: tl.tensor,
    survivors: tl.tensor,
    keep: tl.tensor,
    CLASH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    start = tl.load(starts + tl.program_id(0))
    count = tl.load(counts + tl.program_id(0)).to(tl.int32)
    limit = tl.load(threshold)
    lanes = tl.arange(0, BLOCK)
    found = tl.zeros([], tl.int32)
    for first in range(0, count, BLOCK):
        rows = start + first + lanes
        inside = first + lanes < count
        free = inside
        for seen in range(0, found, BLOCK):
            known = seen + lanes < found
            leaders = tl.load(survivors + start + seen + lanes, known, 0)
            beaten = CLASH(shapes, leaders[:, None], known[:, None], rows[None, :], inside[None, :], limit)
            free = free & (tl.max((beaten & known[:, None]).to(tl.int32), 0) == 0)

        # Within the block the greedy answer is the only fixed point. Each round settles at least one more row.
        beats = CLASH(shapes, rows[:, None], inside[:, None], rows[None, :], inside[None, :], limit)
        beats = beats & (lanes[:, None] < lanes[None, :])
        kept = free
        changed = tl.full([], 1, tl.int32)
        while changed > 0:
            revised = free & (tl.max((beats & kept[:, None]).to(tl.int32), 0) == 0)
            changed = tl.sum((revised != kept).to(tl.int32))
            kept = revised

        tl.store(keep + rows, kept.to(tl.int8), inside)
        tl.store(survivors + start + found + tl.cumsum(kept.to(tl.int32), 0) - 1, rows, kept)
        found += tl.sum(kept.to(tl.int32))
        # Other threads of this program read these survivors for the next block.
        tl.debug_barrier()


def suppress(shapes: Tensor, starts: Tensor, counts: Tensor, threshold: Tensor, clash: Any, block: int) -> Tensor:
    """Greedy NMS for any kind of shape. `clash` is a Triton function with the arguments of `_boxes_clash`."""
    keep = shapes.new_zeros(len(shapes), dtype=torch.int8)
    survivors = starts.new_empty(len(shapes))
    launch(_suppress, len(starts), shapes, starts, counts, threshold, survivors, keep, CLASH=clash, BLOCK=block)
    return keep.view(torch.bool)


@triton.jit
def _boxes_clash(
    boxes: tl.tensor, leaders: tl.tensor, leading: tl.tensor, rows: tl.tensor, inside: tl.tensor, limit: tl.tensor
) -> tl.tensor:
    leader_area, area, shared = areas(boxes, leaders, leading, boxes, rows, inside, 0)
    return iou(leader_area, area, shared) > limit


@triton.jit
def _boxes_clash_ssd(
    boxes: tl.tensor, leaders: tl.tensor, leading: tl.tensor, rows: tl.tensor, inside: tl.tensor, limit: tl.tensor
) -> tl.tensor:
    leader_area, area, shared = areas(boxes, leaders, leading, boxes, rows, inside, 0)
    union = area - shared + leader_area
    return (union == 0) | (divide(shared, tl.where(union == 0, 1.0, union)) > limit)


def suppress_boxes(boxes: Tensor, starts: Tensor, counts: Tensor, threshold: Tensor, ssd_rule: bool) -> Tensor:
    return suppress(boxes, starts, counts, threshold, _boxes_clash_ssd if ssd_rule else _boxes_clash, block=32)
