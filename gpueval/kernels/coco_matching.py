"""COCO's greedy matching and its sampled precision. The bits of an int64 are 4 size ranges of 16 thresholds."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from gpueval.kernels.curves import larger
from gpueval.kernels.launch import kernel, launch, program_rows

_EVERY_SIZE = tl.constexpr(0x0001_0001_0001_0001)


@kernel
def _match_greedy(
    heads: tl.tensor,
    groups: tl.tensor,
    ranks: tl.tensor,
    objects: tl.tensor,
    passed: tl.tensor,
    counted: tl.tensor,
    crowd: tl.tensor,
    claimed: tl.tensor,
    granted_out: tl.tensor,
    matched_out: tl.tensor,
    hits_out: tl.tensor,
    group_count: tl.tensor,
    pair_count: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    # Each lane walks one group, and goes through a detection's pairs twice: for counted objects, then for the rest.
    own = program_rows(BLOCK)
    active = own < group_count
    first = tl.load(heads + own, active, 0)
    pair, group = first, tl.load(groups + first, active, 0)
    served, again = tl.zeros([BLOCK], tl.int64), own < 0
    while tl.max(active.to(tl.int32)) > 0:
        rank, wanted = tl.load(ranks + pair, active, 0), tl.load(objects + pair, active, 0)
        sizes = tl.zeros([BLOCK], tl.int64)
        for size in tl.static_range(4):
            sizes |= tl.load(counted + wanted * 4 + size, active, 0).to(tl.int64) << (16 * size)
        wish = tl.where(again, sizes ^ _EVERY_SIZE, sizes) * ((1 << tl.load(passed + pair, active, 0)) - 1)
        taken = tl.load(claimed + wanted, active, 0)
        granted = wish ^ (wish & (taken | served))
        served |= granted
        tl.store(granted_out + pair, granted | tl.load(granted_out + pair, active & again, 0), active)
        tl.store(claimed + wanted, taken | granted, tl.load(crowd + wanted, active, 1) == 0)

        ends = active & (tl.load(ranks + pair + 1, active & (pair + 1 < pair_count), -1) != rank)
        tl.store(tl.where(again, matched_out + rank, hits_out + rank), served, ends)
        pair = tl.where(ends & ~again, first, pair + 1)
        first, served = tl.where(ends & again, pair, first), tl.where(ends & again, 0, served)
        again = again != ends
        active = tl.load(groups + pair, active & (pair < pair_count), -1) == group
        tl.debug_barrier()  # the next step reads this claim, and Triton may give that load to another thread


def match_greedy(
    groups: Tensor,
    ranks: Tensor,
    objects: Tensor,
    overlaps: Tensor,
    counted: Tensor,
    crowd: Tensor,
    thresholds: Tensor,
    detections: int,
) -> tuple[Tensor, Tensor, Tensor]:
    heads = torch.searchsorted(groups, groups).unique_consecutive()
    claimed, matched, hits = ranks.new_zeros(len(crowd) + 2 * detections).split([len(crowd), detections, detections])
    # As many lanes as threads: a smaller block would have several threads read and write each claim.
    granted, passed, block = torch.empty_like(ranks), torch.bucketize(overlaps, thresholds, right=True), 128
    inputs = (heads, groups, ranks, objects, passed, counted.view(torch.int8), crowd.view(torch.int8))
    counts = (len(heads), len(ranks))
    launch(
        _match_greedy, triton.cdiv(len(heads), block), *inputs, claimed, granted, matched, hits, *counts, BLOCK=block
    )
    return granted, matched, hits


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
    found, envelopes = (
        hits.new_empty(sizes + len(caps), thresholds, lists),
        levels.new_empty(sizes * thresholds * len(ranks)),
    )
    by_rank = (matched, hits, judged.view(torch.int8), judged.flatten().cumsum(0, dtype=torch.int32), places)
    tensors = (ranks, torch.searchsorted(ranks, offsets), *by_rank, offsets, positives, levels, caps, envelopes)
    counts = (len(hits), lists, thresholds, len(levels), len(caps))
    constants = {"LEVELS": triton.next_power_of_2(len(levels)), "BLOCK": 128}
    launch(_sampled_precision, sizes * thresholds * lists, *tensors, precision, found, *counts, **constants)
    return precision, found
