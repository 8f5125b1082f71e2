"""SiamRPN's crops, and its choice of an anchor."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from gpueval.kernels.launch import kernel, launch, program_rows


@triton.jit
def _taps(step: tl.tensor, scale: tl.tensor, side: tl.tensor) -> tuple[tl.tensor, ...]:
    """The two source positions of an output position, and the second one's share."""
    place = ((step.to(tl.float64) + 0.5) * scale - 0.5).to(tl.float32)
    before = tl.floor(place)
    whole = before.to(tl.int64)
    return tl.minimum(tl.maximum(whole, 0), side - 1), tl.minimum(whole + 1, side - 1), place - before


@triton.jit
def _weight(share: tl.tensor) -> tl.tensor:
    """A share in 11 bits, rounded half to even: above 2^23 float32 has only whole numbers."""
    return (share * 2048.0 + 8388608.0).to(tl.int32) - 8388608


@triton.jit
def _pixel(row: tl.tensor, x: tl.tensor, width: tl.tensor, row_inside: tl.tensor, colour: tl.tensor) -> tl.tensor:
    inside = row_inside & (x >= 0) & (x < width)
    return tl.where(inside, tl.load(row + x * 3, inside, 0), colour).to(tl.int32)


@kernel
def _crop_squares(
    pixels: tl.tensor,
    frames: tl.tensor,
    squares: tl.tensor,
    fill: tl.tensor,
    crops: tl.tensor,
    count: tl.tensor,
    size: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    cells = program_rows(BLOCK)
    live = cells < count * size.to(tl.int64) * size
    slot, spot = cells // (size * size), cells % (size * size)
    first = tl.load(frames + slot * 3, live, 0)
    width, height = tl.load(frames + slot * 3 + 1, live, 0), tl.load(frames + slot * 3 + 2, live, 0)
    left, top = tl.load(squares + slot * 3, live, 0), tl.load(squares + slot * 3 + 1, live, 0)
    side = tl.load(squares + slot * 3 + 2, live, 1)
    scale = 1 / (size.to(tl.float64) / side.to(tl.float64))
    x0, x1, share_x = _taps(spot % size, scale, side)
    y0, y1, share_y = _taps(spot // size, scale, side)
    share_x = tl.where(x0 == x1, 0.0, share_x)
    for channel in tl.static_range(3):
        colour = tl.load(fill + slot * 3 + 2 - channel, live, 0)
        blended = tl.full([BLOCK], 2, tl.int32)
        for lower in tl.static_range(2):
            y = top + y0 + lower * (y1 - y0)
            row, inside = pixels + (first + y * width) * 3 + 2 - channel, (y >= 0) & (y < height)
            across = _pixel(row, left + x0, width, inside, colour) * _weight(1 - share_x)
            across += _pixel(row, left + x1, width, inside, colour) * _weight(share_x)
            if lower:
                down = _weight(share_y)
            else:
                down = _weight(1 - share_y)
            blended += ((across >> 4) * down) >> 16
        tl.store(crops + (slot * 3 + channel) * size * size + spot, (blended >> 2).to(tl.float32), live)


def crop_squares(pixels: Tensor, frames: Tensor, squares: Tensor, fill: Tensor, size: int) -> Tensor:
    count, block = len(squares), 256
    crops = pixels.new_empty(count, 3, size, size, dtype=torch.float32)
    programs = triton.cdiv(count * size * size, block)
    launch(_crop_squares, programs, pixels, frames, squares, fill, crops, count, size, BLOCK=block)
    return crops


@triton.jit
def _context_side(width: tl.tensor, height: tl.tensor, context: tl.tensor) -> tl.tensor:
    margin = context * (width + height)
    return tl.sqrt((width + margin) * (height + margin))


@triton.jit
def _proposal(
    scores: tl.tensor,
    offsets: tl.tensor,
    anchors: tl.tensor,
    count: tl.tensor,
    number: tl.tensor,
    old_side: tl.tensor,
    old_aspect: tl.tensor,
    penalty_k: tl.tensor,
) -> tuple[tl.tensor, ...]:
    """An anchor's width, height, score and penalised score."""
    width = tl.exp(tl.load(offsets + 2 * count + number).to(tl.float64)) * tl.load(anchors + 2 * count + number)
    height = tl.exp(tl.load(offsets + 3 * count + number).to(tl.float64)) * tl.load(anchors + 3 * count + number)
    score = 1 / (1 + tl.exp(tl.load(scores + number).to(tl.float64) - tl.load(scores + count + number).to(tl.float64)))
    growth, stretch = _context_side(width, height, 0.5) / old_side, old_aspect / (width / height)
    change = tl.maximum(growth, 1 / growth) * tl.maximum(stretch, 1 / stretch)
    return width, height, score, tl.exp((1 - change) * penalty_k) * score


@triton.jit
def _clamp(value: tl.tensor, least: tl.tensor, most: tl.tensor) -> tl.tensor:
    """Keeps NaN, which a GPU's minimum and maximum would drop."""
    capped = tl.where(value > most, most, value)
    return tl.where(capped < least, least, capped)


@kernel
def _follow_anchors(
    all_scores: tl.tensor,
    all_offsets: tl.tensor,
    anchors: tl.tensor,
    targets: tl.tensor,
    sizes: tl.tensor,
    settings: tl.tensor,
    moved: tl.tensor,
    best_scores: tl.tensor,
    winners: tl.tensor,
    count: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    slot = tl.program_id(0).to(tl.int64)
    scores, offsets = all_scores + slot * 2 * count, all_offsets + slot * 4 * count
    penalty_k, influence = tl.load(settings + 2), tl.load(settings + 3)
    old_width, old_height = tl.load(targets + slot * 4 + 2), tl.load(targets + slot * 4 + 3)
    scale = tl.load(settings) / _context_side(old_width, old_height, tl.load(settings + 1))
    old_side, old_aspect = _context_side(old_width * scale, old_height * scale, 0.5), old_width / old_height

    highest, holder = tl.full([BLOCK], -float("inf"), tl.float64), tl.zeros([BLOCK], tl.int32)
    for first in range(0, count, BLOCK):
        numbers = tl.minimum(first + tl.arange(0, BLOCK), count - 1)  # spare lanes repeat the last anchor
        trusts = _proposal(scores, offsets, anchors, count, numbers, old_side, old_aspect, penalty_k)[3]
        rank = trusts * (1 - influence) + tl.load(anchors + 4 * count + numbers) * influence
        rank = tl.where(rank == rank, rank, float("inf"))
        holder = tl.where(rank > highest, numbers, holder)
        highest = tl.maximum(rank, highest)
    best = tl.min(tl.where(highest == tl.max(highest), holder, count))

    width, height, score, trust = _proposal(scores, offsets, anchors, count, best, old_side, old_aspect, penalty_k)
    rate, axes = trust * tl.load(settings + 4), tl.arange(0, 2)
    own, limits = axes * count + best, tl.load(sizes + slot * 2 + axes).to(tl.float64)
    shift = tl.load(offsets + own).to(tl.float64) * tl.load(anchors + 2 * count + own) + tl.load(anchors + own)
    centre = tl.load(targets + slot * 4 + axes) + shift / scale
    size = tl.load(targets + slot * 4 + 2 + axes) * (1 - rate) + tl.where(axes == 0, width, height) / scale * rate
    tl.store(moved + slot * 4 + axes, _clamp(centre, 0.0, limits))
    tl.store(moved + slot * 4 + 2 + axes, _clamp(size, 10.0, limits))
    tl.store(best_scores + slot, score)
    tl.store(winners + slot, best)


def follow_anchors(
    scores: Tensor, offsets: Tensor, anchors: Tensor, targets: Tensor, sizes: Tensor, settings: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    slots = len(targets)
    outputs = targets.new_empty(slots, 4), targets.new_empty(slots), targets.new_empty(slots, dtype=torch.int64)
    inputs = scores, offsets, anchors, targets, sizes, settings
    launch(_follow_anchors, slots, *inputs, *outputs, anchors.shape[1], BLOCK=512)
    return outputs
