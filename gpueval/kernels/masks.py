"""Areas, boxes and overlaps of run lengths. A program takes one mask or pair, and a lane one run inside a mask."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from gpueval.kernels.launch import kernel, launch
from gpueval.structures.masks import offsets_of

_BLOCK = 128


@kernel
def _measure_runs(
    lengths: tl.tensor,
    offsets: tl.tensor,
    heights: tl.tensor,
    boxes: tl.tensor,
    areas: tl.tensor,
    totals: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    mask = tl.program_id(0).to(tl.int64)
    first, end, height = tl.load(offsets + mask), tl.load(offsets + mask + 1), tl.load(heights + mask)
    total, zeros = first * 0, tl.zeros([BLOCK], tl.int64)
    area, left, top, right, bottom = zeros, zeros + (1 << 62), zeros + height, zeros, zeros
    for block in range(first, end, 2 * BLOCK):
        runs = block + 2 * tl.arange(0, BLOCK)
        inside = tl.load(lengths + runs + 1, runs < end, 0)
        both = tl.load(lengths + runs, runs < end, 0) + inside
        start, filled = total + tl.cumsum(both, 0) - inside, inside > 0
        row = start % height
        left = tl.where(filled, tl.minimum(left, start), left)
        right = tl.where(filled, start + inside, right)
        top = tl.where(filled, tl.minimum(top, row), top)
        bottom = tl.where(filled, tl.maximum(bottom, row + inside), bottom)
        area += inside
        total += tl.sum(both, 0)
    pixels, lowest = tl.sum(area, 0), tl.max(bottom, 0)
    x, y = tl.min(left, 0) // height, tl.where(lowest > height, 0, tl.min(top, 0))  # a run may go on in the next column
    box = x, y, (tl.max(right, 0) - 1) // height + 1 - x, tl.minimum(lowest, height) - y
    for side in tl.static_range(4):
        tl.store(boxes + 4 * mask + side, tl.where(pixels > 0, box[side], 0).to(tl.float64))
    tl.store(areas + mask, pixels.to(tl.float64))
    tl.store(totals + mask, total)


def measure_runs(lengths: Tensor, offsets: Tensor, height: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    count = len(height)
    box, area = (lengths.new_empty(shape, dtype=torch.float64) for shape in ((count, 4), count))
    totals = lengths.new_empty(count)
    launch(_measure_runs, count, lengths, offsets, height, box, area, totals, BLOCK=_BLOCK)
    return box, area, totals


@triton.jit
def _covered_before(
    places: tl.tensor, ends: tl.tensor, covered: tl.tensor, first: tl.tensor, count: tl.tensor
) -> tl.tensor:
    """The pixels inside masks before each place, from a binary search of one mask's `count` inside runs."""
    begun = tl.zeros_like(places) + first
    while count > 1:
        half = count >> 1
        begun = tl.where(tl.load(ends + 2 * (begun + half) + 1) <= places, begun + half, begun)
        count -= half
    start, end = tl.load(ends + 2 * begun + 1), tl.load(ends + 2 * begun + 2)
    return tl.load(covered + begun) + tl.maximum(tl.minimum(places, end) - start, 0)


@kernel
def _shared_pixels(
    ends: tl.tensor,
    offsets: tl.tensor,
    other_ends: tl.tensor,
    other_offsets: tl.tensor,
    covered: tl.tensor,
    rows: tl.tensor,
    objects: tl.tensor,
    out: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    pair = tl.program_id(0)
    row, target = tl.load(rows + pair), tl.load(objects + pair)
    first, end = tl.load(offsets + row), tl.load(offsets + row + 1)
    other_first, other_end = tl.load(other_offsets + target), tl.load(other_offsets + target + 1)
    shift = tl.load(other_ends + other_first) - tl.load(ends + first)
    shared = tl.zeros([BLOCK], tl.int64)
    for block in range(first, end, BLOCK):
        runs = block + tl.arange(0, BLOCK)
        places = tl.load(ends + runs + 1, runs < end, 0) + shift
        before = _covered_before(places, other_ends, covered, other_first >> 1, (other_end - other_first) >> 1)
        shared += tl.where(runs < end, tl.where((runs & 1) == 1, before, -before), 0)
    tl.store(out + pair, tl.sum(shared, 0))


def shared_pixels(
    lengths: Tensor, offsets: Tensor, other_lengths: Tensor, other_offsets: Tensor, rows: Tensor, objects: Tensor
) -> Tensor:
    out, others = lengths.new_empty(len(rows)), (offsets_of(other_lengths), other_offsets)
    arguments = offsets_of(lengths), offsets, *others, offsets_of(other_lengths[1::2]), rows, objects, out
    launch(_shared_pixels, len(rows), *arguments, BLOCK=_BLOCK)
    return out
