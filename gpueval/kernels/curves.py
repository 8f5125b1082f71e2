"""Precision along ranked lists."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from gpueval.kernels.launch import kernel, launch


@triton.jit
def larger(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b)


@kernel
def _precision_scan(
    outcomes: tl.tensor,
    offsets: tl.tensor,
    hits_out: tl.tensor,
    precision_out: tl.tensor,
    envelope_out: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    start = tl.load(offsets + tl.program_id(0))
    end = tl.load(offsets + tl.program_id(0) + 1)
    lanes = tl.arange(0, BLOCK)

    hits_left = tl.zeros([], tl.int32)
    judged_left = tl.zeros([], tl.int32)
    for first in range(start, end, BLOCK):
        outcome = tl.load(outcomes + first + lanes, first + lanes < end, -1)
        hits_left += tl.sum((outcome > 0).to(tl.int32))
        judged_left += tl.sum((outcome >= 0).to(tl.int32))

    # Counting down from the totals gives the envelope in the same pass, with no output read back.
    highest = tl.zeros([], tl.float64)
    for done in range(0, end - start, BLOCK):
        rows = end - 1 - done - lanes
        inside = rows >= start
        outcome = tl.load(outcomes + rows, inside, -1)
        hit = (outcome > 0).to(tl.int32)
        judged = (outcome >= 0).to(tl.int32)
        hits = hits_left - tl.cumsum(hit, 0) + hit
        total = judged_left - tl.cumsum(judged, 0) + judged
        precision = hits.to(tl.float64) / tl.maximum(total, 1).to(tl.float64)
        envelope = tl.maximum(tl.associative_scan(precision, 0, larger), highest)
        tl.store(hits_out + rows, hits, inside)
        tl.store(precision_out + rows, precision, inside)
        tl.store(envelope_out + rows, envelope, inside)
        hits_left -= tl.sum(hit)
        judged_left -= tl.sum(judged)
        highest = tl.max(envelope)


def precision_scan(outcomes: Tensor, offsets: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    hits = outcomes.new_empty(len(outcomes), dtype=torch.int64)
    precision = outcomes.new_empty(len(outcomes), dtype=torch.float64)
    envelope = torch.empty_like(precision)
    launch(_precision_scan, len(offsets) - 1, outcomes, offsets, hits, precision, envelope, BLOCK=256)
    return hits, precision, envelope
