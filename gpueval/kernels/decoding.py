"""Priors and anchors, and their decoding, as in SSD, SECOND, PointPillars and SA-SSD."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from gpueval.kernels.launch import divide, kernel, launch, program_rows


@triton.jit
def _grown(size: tl.tensor, delta: tl.tensor, LINEAR: tl.constexpr) -> tl.tensor:
    if LINEAR:
        growth = delta + 1
    else:
        growth = tl.exp(delta.to(tl.float64)).to(delta.dtype)
    return size * growth


@kernel
def _decode_anchors(
    deltas: tl.tensor,
    anchors: tl.tensor,
    picks: tl.tensor,
    settings: tl.tensor,
    boxes: tl.tensor,
    count: tl.tensor,
    anchor_count: tl.tensor,
    BOTTOM: tl.constexpr,
    LINEAR: tl.constexpr,
    BINS: tl.constexpr,
    SIGN: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    rows = program_rows(BLOCK)
    inside = rows < count
    delta, anchor, box = deltas + rows * 7, anchors + rows % anchor_count * 7, boxes + rows * 7
    length, width = tl.load(anchor + 3, inside, 0.0).to(tl.float64), tl.load(anchor + 4, inside, 0.0).to(tl.float64)
    diagonal = tl.sqrt(length * length + width * width).to(boxes.dtype.element_ty)
    for axis in tl.static_range(2):
        shift = tl.load(delta + axis, inside, 0.0) * diagonal
        tl.store(box + axis, shift + tl.load(anchor + axis, inside, 0.0), inside)
        size = _grown(tl.load(anchor + 3 + axis, inside, 0.0), tl.load(delta + 3 + axis, inside, 0.0), LINEAR)
        tl.store(box + 3 + axis, size, inside)

    anchor_height = tl.load(anchor + 5, inside, 0.0)
    height = _grown(anchor_height, tl.load(delta + 5, inside, 0.0), LINEAR)
    z = tl.load(delta + 2, inside, 0.0) * anchor_height + tl.load(anchor + 2, inside, 0.0)
    if BOTTOM:
        z = z + (anchor_height - height) * 0.5
    tl.store(box + 2, z, inside)
    tl.store(box + 5, height, inside)

    offset, limit, period = tl.load(settings), tl.load(settings + 1), tl.load(settings + 2)
    angle = tl.load(delta + 6, inside, 0.0) + tl.load(anchor + 6, inside, 0.0)
    if BINS:
        angle = angle - offset
        turns = tl.floor(divide(angle, tl.zeros_like(angle) + period) + limit)
        angle = angle - turns * period + offset + tl.load(picks + rows, inside, 0.0) * period
    if SIGN:
        angle = tl.where((angle > 0) != (tl.load(picks + rows, inside, 0.0) > 0), angle + period, angle)
    tl.store(box + 6, angle, inside)


def decode_anchors(
    deltas: Tensor, anchors: Tensor, picks: Tensor, settings: Tensor, bottom: bool, linear: bool, turning: str
) -> Tensor:
    boxes = torch.empty_like(deltas, memory_format=torch.contiguous_format)
    count, block = deltas.numel() // 7, 128
    arguments = (deltas, anchors, picks, settings, boxes, count, anchors.numel() // 7)
    switches = {"BOTTOM": bottom, "LINEAR": linear, "BINS": turning == "bins", "SIGN": turning == "sign"}
    launch(_decode_anchors, triton.cdiv(count, block), *arguments, **switches, BLOCK=block)
    return boxes


@kernel
def _decode_offsets(
    offsets: tl.tensor,
    priors: tl.tensor,
    variances: tl.tensor,
    boxes: tl.tensor,
    count: tl.tensor,
    prior_count: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    rows = program_rows(BLOCK)[:, None]
    inside = rows < count
    axes = tl.arange(0, 2)[None, :]
    own = rows * 4 + axes
    prior = rows % prior_count * 4 + axes
    prior_size = tl.load(priors + prior + 2, inside, 0.0)
    shift = tl.load(offsets + own, inside, 0.0) * tl.load(variances) * prior_size
    growth = tl.load(offsets + own + 2, inside, 0.0) * tl.load(variances + 1)
    size = prior_size * tl.exp(growth.to(tl.float64)).to(growth.dtype)
    low = tl.load(priors + prior, inside, 0.0) + shift - size * 0.5
    tl.store(boxes + own, low, inside)
    tl.store(boxes + own + 2, low + size, inside)


def decode_offsets(offsets: Tensor, priors: Tensor, variances: Tensor) -> Tensor:
    boxes = torch.empty_like(offsets, memory_format=torch.contiguous_format)
    count, block = offsets.numel() // 4, 128
    arguments = (offsets, priors, variances, boxes, count, len(priors))
    launch(_decode_offsets, triton.cdiv(count, block), *arguments, BLOCK=block)
    return boxes
