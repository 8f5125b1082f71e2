"""COCO's greedy matching and its sampled precision. The bits of an int64 are 4 size ranges of 16 thresholds."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from gpueval.kernels.launch import kernel, launch, program_rows


@kernel
def _greedy_claims(
    wishes: tl.tensor,
    objects: tl.tensor,
    crowd: tl.tensor,
    choices: tl.tensor,
    offsets: tl.tensor,
    claimed: tl.tensor,
    granted_out: tl.tensor,
    groups: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    # Each lane walks one group's wishes.
    group = program_rows(BLOCK)
    start = tl.load(offsets + group, group < groups, 0)
    length = tl.load(offsets + group + 1, group < groups, 0) - start
    served = tl.zeros([BLOCK], tl.int64)
    for step in range(tl.max(length)):
        active = step < length
        wanted = tl.load(objects + start + step, active, 0)
        served = tl.where(tl.load(choices + start + step, active, 0) == 0, 0, served)
        taken = tl.load(claimed + wanted, active, 0)
        wish = tl.load(wishes + start + step, active, 0)
        granted = wish ^ (wish & (taken | served))
        served |= granted
        tl.store(granted_out + start + step, granted, active)
        tl.store(claimed + wanted, taken | granted, tl.load(crowd + wanted, active, 1) == 0)
        tl.debug_barrier()  # the next step reads this claim, and Triton may give that load to another thread


def greedy_claims(wishes: Tensor, objects: Tensor, crowd: Tensor, turns: Tensor, choices: Tensor) -> Tensor:
    offsets = (torch.nn.functional.pad(turns | choices, (0, 1)) == 0).nonzero().squeeze(1)
    # As many lanes as threads: a smaller block would have several threads read and write each claim.
    granted, groups, block = torch.empty_like(wishes), len(offsets) - 1, 128
    arguments = (wishes, objects, crowd.view(torch.int8), choices, offsets, wishes.new_zeros(len(crowd)), granted)
    launch(_greedy_claims, triton.cdiv(groups, block), *arguments, groups, BLOCK=block)
    return granted


@kernel
def _sampled_precision(
    hits: tl.tensor,
    spared: tl.tensor,
    judged: tl.tensor,
    offsets: tl.tensor,
    positives: tl.tensor,
    levels: tl.tensor,
    precision_out: tl.tensor,
    found_out: tl.tensor,
    row_count: tl.tensor,
    lists: tl.tensor,
    thresholds: tl.tensor,
    level_count: tl.tensor,
    LEVELS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    curve = tl.program_id(0).to(tl.int64)
    own, setting = curve % lists, curve // lists
    size = setting // thresholds
    bit = size * 16 + setting % thresholds
    start, end = tl.load(offsets + own), tl.load(offsets + own + 1)
    total = tl.maximum(tl.load(positives + size * lists + own), 1).to(tl.float64)
    points = tl.arange(0, LEVELS)
    level = tl.load(levels + points, points < level_count, 2.0)

    best = tl.zeros([LEVELS], tl.float64)
    found = tl.zeros([], tl.int32)
    spared_before = tl.zeros([], tl.int32)
    for first in range(start, end, BLOCK):
        rows = first + tl.arange(0, BLOCK)
        hit = ((tl.load(hits + rows, rows < end, 0) >> bit) & 1).to(tl.int32)
        spare = ((tl.load(spared + rows, rows < end, 0) >> bit) & 1).to(tl.int32)
        true = found + tl.cumsum(hit, 0)
        false = tl.load(judged + size * row_count + rows, rows < end, 0) - spared_before - tl.cumsum(spare, 0)
        precision = (true * hit).to(tl.float64) / tl.maximum(true + false, 1).to(tl.float64)
        reached = (true.to(tl.float64) / total)[:, None] >= level[None, :]
        best = tl.maximum(best, tl.max(tl.where(reached, precision[:, None], 0.0), 0))
        found += tl.sum(hit)
        spared_before += tl.sum(spare)
    tl.store(precision_out + curve * level_count + points, best, points < level_count)
    tl.store(found_out + curve, found.to(tl.int64))


def sampled_precision(
    hits: Tensor, spared: Tensor, judged: Tensor, offsets: Tensor, positives: Tensor, levels: Tensor, thresholds: int
) -> tuple[Tensor, Tensor]:
    sizes, lists = positives.shape
    precision, found = levels.new_empty(sizes, thresholds, lists, len(levels)), hits.new_empty(sizes, thresholds, lists)
    tensors = (hits, spared, judged, offsets, positives, levels, precision, found)
    counts = (len(hits), lists, thresholds, len(levels))
    launch(_sampled_precision, found.numel(), *tensors, *counts, LEVELS=triton.next_power_of_2(len(levels)), BLOCK=32)
    return precision, found
