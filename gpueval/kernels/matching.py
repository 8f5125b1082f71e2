"""The matching of VOC, COCO and KITTI. For COCO the bits of an int64 are 4 size ranges of 16 thresholds."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from gpueval.kernels.launch import kernel, launch, program_rows

_EVERY_SIZE = tl.constexpr(0x0001_0001_0001_0001)


@kernel
def _match_first(
    sorted_picks: tl.tensor,
    pickers: tl.tensor,
    ignored: tl.tensor,
    outcomes: tl.tensor,
    count: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    rows = program_rows(BLOCK)
    inside = rows < count
    pick = tl.load(sorted_picks + rows, inside, -1)
    previous = tl.load(sorted_picks + rows - 1, inside & (rows > 0), -1)
    skip = tl.load(ignored + pick, pick >= 0, 0) != 0
    outcome = tl.where(skip, -1, tl.where(pick != previous, 1, 0))
    tl.store(outcomes + tl.load(pickers + rows, inside, 0), outcome.to(tl.int8), inside)


def match_first(picks: Tensor, ignored: Tensor) -> Tensor:
    # Sorting puts each box's first picker at the head of its run, so no atomics are needed: sm_61 has none here.
    sorted_picks, pickers = picks.sort(stable=True)
    outcomes, block = picks.new_empty(len(picks), dtype=torch.int8), 512
    arguments = (sorted_picks, pickers, ignored.view(torch.int8), outcomes, len(picks))
    launch(_match_first, triton.cdiv(len(picks), block), *arguments, BLOCK=block)
    return outcomes


@kernel
def _match_greedy(
    heads: tl.tensor,
    groups: tl.tensor,
    ranks: tl.tensor,
    objects: tl.tensor,
    passed: tl.tensor,
    counted: tl.tensor,
    crowd: tl.tensor,
    used: tl.tensor,
    taken_up_out: tl.tensor,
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
        candidate = tl.where(again, sizes ^ _EVERY_SIZE, sizes) * ((1 << tl.load(passed + pair, active, 0)) - 1)
        taken = tl.load(used + wanted, active, 0)
        taken_up = candidate ^ (candidate & (taken | served))
        served |= taken_up
        tl.store(taken_up_out + pair, taken_up | tl.load(taken_up_out + pair, active & again, 0), active)
        tl.store(used + wanted, taken | taken_up, tl.load(crowd + wanted, active, 1) == 0)

        ends = active & (tl.load(ranks + pair + 1, active & (pair + 1 < pair_count), -1) != rank)
        tl.store(tl.where(again, matched_out + rank, hits_out + rank), served, ends)
        pair = tl.where(again, pair + 1, tl.where(ends, first, pair + 1))
        first, served = tl.where(ends & again, pair, first), tl.where(ends & again, 0, served)
        again = again != ends
        active = tl.load(groups + pair, active & (pair < pair_count), -1) == group
        tl.debug_barrier()  # the next step reads this match, and Triton may give that load to another thread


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
    used, matched, hits = ranks.new_zeros(len(crowd) + 2 * detections).split([len(crowd), detections, detections])
    # As many lanes as threads: a smaller block would have several threads read and write each match.
    taken_up, passed, block = torch.empty_like(ranks), torch.bucketize(overlaps, thresholds, right=True), 128
    inputs = (heads, groups, ranks, objects, passed, counted.view(torch.int8), crowd.view(torch.int8))
    counts = (len(heads), len(ranks))
    launch(_match_greedy, triton.cdiv(len(heads), block), *inputs, used, taken_up, matched, hits, *counts, BLOCK=block)
    return taken_up, matched, hits


@kernel
def _match_by_label(
    groups: tl.tensor,
    labels: tl.tensor,
    detections: tl.tensor,
    order: tl.tensor,
    free_since: tl.tensor,
    since_out: tl.tensor,
    until_out: tl.tensor,
    count: tl.tensor,
    lanes: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    # A group's first row walks the whole group. Listing only those rows would cost a host read.
    cell = program_rows(BLOCK)
    place, lane = cell // lanes, cell % lanes
    row = tl.load(order + place, place < count, -1)
    before = tl.load(order + place - 1, (row >= 0) & (place > 0), -1)
    group = tl.load(groups + row, row >= 0, -1)
    active = group != tl.load(groups + before, before >= 0, -1)
    never = tl.full([BLOCK], 1 << 30, tl.int64)
    previous, until = tl.full([BLOCK], -1, tl.int64), never
    while tl.max(active.to(tl.int32)) > 0:
        label = tl.load(labels + row, active, -1)
        until = tl.where(label == previous, until, never)
        state = free_since + tl.load(detections + row, active, 0) * lanes + lane
        free = tl.load(state, active, 0)
        since = tl.minimum(free, until)
        tl.store(since_out + row * lanes + lane, since, active)
        tl.store(until_out + row * lanes + lane, until, active)
        tl.store(state, tl.maximum(free, until), active)
        previous, until, place = label, since, place + 1
        row = tl.load(order + place, active & (place < count), -1)
        active = tl.load(groups + row, row >= 0, -2) == group
        # A later label of the group reads this detection's state.
        tl.debug_barrier()


def match_by_label(
    groups: Tensor, labels: Tensor, detections: Tensor, order: Tensor, arrivals: Tensor
) -> tuple[Tensor, Tensor]:
    since, until = (arrivals.new_empty(len(labels), arrivals.shape[1]) for _ in range(2))
    state, block = arrivals.clone(memory_format=torch.contiguous_format), 128
    arguments = (groups, labels, detections, order, state, since, until, *since.shape)
    launch(_match_by_label, triton.cdiv(since.numel(), block), *arguments, BLOCK=block)
    return since, until
