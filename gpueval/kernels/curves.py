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


@kernel
def _threshold_ranks(
    all_running: tl.tensor,
    ranks: tl.tensor,
    offsets: tl.tensor,
    totals: tl.tensor,
    targets: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    lanes: tl.tensor,
    slot_count: tl.tensor,
    SLOTS: tl.constexpr,
) -> None:
    own = tl.program_id(0).to(tl.int64)
    running, slots = all_running + own % lanes * count, tl.arange(0, SLOTS)
    start, end = tl.load(offsets + own // lanes), tl.load(offsets + own // lanes + 1)
    before = tl.load(running + start - 1, start > 0, 0)
    last = tl.load(running + end - 1, end > 0, 0) - before - 1

    target = tl.load(targets + slots, slots < slot_count, 1.0)
    total = tl.maximum(tl.load(totals + own), 1).to(tl.float64)
    nearby = tl.maximum(tl.floor(target * total - 3), 0.0)
    first = nearby.to(tl.int32)
    for step in tl.static_range(5):
        skipped = (nearby + step + 2) / total - target < target - (nearby + step + 1) / total
        first = tl.where(skipped, nearby.to(tl.int32) + step + 1, first)
    places = tl.associative_scan(first - slots, 0, larger) + slots
    # A slot is used until one has taken the last score.
    used = (slots <= tl.max(tl.where(places < last, slots + 1, 0))) & (last >= 0)

    wanted, low, length = before + tl.minimum(places, last) + 1, tl.zeros([SLOTS], tl.int64) + start, end - start
    while length > 1:
        half = length // 2
        low += tl.where(tl.load(running + low + half - 1) < wanted, half, 0)
        length -= half
    tl.store(out + own * slot_count + slots, tl.load(ranks + low, used, -1), slots < slot_count)


def threshold_ranks(recorded: Tensor, ranks: Tensor, offsets: Tensor, totals: Tensor, targets: Tensor) -> Tensor:
    out, running = ranks.new_empty(*totals.shape, len(targets)), recorded.T.cumsum(1)
    arguments = (running, ranks, offsets, totals, targets, out, *recorded.shape, len(targets))
    launch(_threshold_ranks, totals.numel(), *arguments, SLOTS=triton.next_power_of_2(len(targets)))
    return out


@triton.jit
def _outcomes(
    matched: tl.tensor, hits: tl.tensor, judged: tl.tensor, rank: tl.tensor, inside: tl.tensor, bit: tl.tensor
) -> tuple[tl.tensor, ...]:
    """Whether each rank is a hit, and whether it is spared: matched, where it would be false otherwise."""
    hit = ((tl.load(hits + rank, inside, 0) >> bit) & 1).to(tl.int32)
    spared = ((tl.load(matched + rank, inside, 0) >> bit) & 1).to(tl.int32) & tl.load(judged + rank, inside, 0)
    return hit, spared


@kernel
def _sampled_precision(
    ranks: tl.tensor,
    own_offsets: tl.tensor,
    matched: tl.tensor,
    hits: tl.tensor,
    all_judged: tl.tensor,
    all_running: tl.tensor,
    places: tl.tensor,
    offsets: tl.tensor,
    positives: tl.tensor,
    levels: tl.tensor,
    caps: tl.tensor,
    envelopes: tl.tensor,
    precision_out: tl.tensor,
    found_out: tl.tensor,
    rank_count: tl.tensor,
    lists: tl.tensor,
    thresholds: tl.tensor,
    level_count: tl.tensor,
    cap_count: tl.tensor,
    LEVELS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    curve = tl.program_id(0).to(tl.int64)
    own, setting = curve % lists, curve // lists
    size = setting // thresholds
    bit = size * 16 + setting % thresholds
    start, end = tl.load(own_offsets + own), tl.load(own_offsets + own + 1)
    judged, running = all_judged + size * rank_count, all_running + size * rank_count
    earlier = size * rank_count + tl.load(offsets + own)
    judged_before = tl.load(all_running + earlier - 1, earlier > 0, 0)
    envelope = envelopes + setting * tl.load(own_offsets + lists) + start  # by the number of the hit
    lanes = tl.arange(0, BLOCK)

    hit_counts, spared_counts = tl.zeros([BLOCK], tl.int32), tl.zeros([BLOCK], tl.int32)
    for first in range(start, end, BLOCK):
        inside = first + lanes < end
        hit, spared = _outcomes(matched, hits, judged, tl.load(ranks + first + lanes, inside, 0), inside, bit)
        hit_counts, spared_counts = hit_counts + hit, spared_counts + spared
    found, spared_left = tl.sum(hit_counts), tl.sum(spared_counts)
    tl.store(found_out + curve, found.to(tl.int64))
    for cap in range(tl.where(size == 0, cap_count, 0)):
        below, limit = tl.zeros([BLOCK], tl.int64), tl.load(caps + cap).to(tl.int64)
        for first in range(start, end, BLOCK):
            rank = tl.load(ranks + first + lanes, first + lanes < end, -1)
            below += (tl.load(hits + rank, tl.load(places + rank, rank >= 0, limit) < limit, 0) >> bit) & 1
        tl.store(found_out + (4 + cap) * thresholds * lists + curve, tl.sum(below))

    # From the end, for the running maximum. It is taken on the bits, which order as positive floats do.
    hits_left, highest = found, tl.zeros([], tl.int64)
    for done in range(0, end - start, BLOCK):
        inside = end - 1 - done - lanes >= start
        rank = tl.load(ranks + end - 1 - done - lanes, inside, 0)
        hit, spared = _outcomes(matched, hits, judged, rank, inside, bit)
        true = hits_left - tl.cumsum(hit, 0) + hit
        false = tl.load(running + rank, inside, 0) - judged_before - (spared_left - tl.cumsum(spared, 0) + spared)
        precision = (true * hit).to(tl.float64) / tl.maximum(true + false, 1).to(tl.float64)
        best = tl.maximum(tl.associative_scan(precision.to(tl.int64, bitcast=True), 0, larger), highest)
        tl.store(envelope + true - 1, best.to(tl.float64, bitcast=True), hit > 0)
        hits_left, spared_left, highest = hits_left - tl.sum(hit), spared_left - tl.sum(spared), tl.max(best)
    tl.debug_barrier()

    # The rounded product may miss the least sufficient count by one, so the division itself decides.
    points = tl.arange(0, LEVELS)
    level = tl.load(levels + points, points < level_count, 2.0)
    total = tl.maximum(tl.load(positives + size * lists + own), 1).to(tl.float64)
    needed = tl.floor(level * total)
    hit_number = tl.maximum(needed.to(tl.int32) + (needed / total < level).to(tl.int32), 1)
    sampled = tl.load(envelope + hit_number - 1, hit_number <= found, 0.0)
    tl.store(precision_out + curve * level_count + points, sampled, points < level_count)


def sampled_precision(
    matched: Tensor,
    hits: Tensor,
    judged: Tensor,
    places: Tensor,
    offsets: Tensor,
    positives: Tensor,
    levels: Tensor,
    caps: Tensor,
    thresholds: int,
) -> tuple[Tensor, Tensor]:
    (sizes, lists), ranks = positives.shape, matched.nonzero().squeeze(1)
    precision = levels.new_empty(sizes, thresholds, lists, len(levels))
    found = hits.new_empty(sizes + len(caps), thresholds, lists)
    envelopes = levels.new_empty(sizes * thresholds * len(ranks))
    by_rank = (matched, hits, judged.view(torch.int8), judged.flatten().cumsum(0, dtype=torch.int32), places)
    tensors = (ranks, torch.searchsorted(ranks, offsets), *by_rank, offsets, positives, levels, caps, envelopes)
    counts = (len(hits), lists, thresholds, len(levels), len(caps))
    constants = {"LEVELS": triton.next_power_of_2(len(levels)), "BLOCK": 128}
    launch(_sampled_precision, sizes * thresholds * lists, *tensors, precision, found, *counts, **constants)
    return precision, found
