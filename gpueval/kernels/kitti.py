"""KITTI's image overlaps and matching."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from gpueval.kernels.boxes import areas
from gpueval.kernels.curves import larger
from gpueval.kernels.launch import kernel, launch, program_rows


@kernel
def _image_overlaps(
    labels: tl.tensor,
    detections: tl.tensor,
    label_rows: tl.tensor,
    detection_rows: tl.tensor,
    is_region: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    pairs = program_rows(BLOCK)
    inside = pairs < count
    label, detection = tl.load(label_rows + pairs, inside, 0), tl.load(detection_rows + pairs, inside, 0)
    label_area, area, shared = areas(labels, label, inside, detections, detection, inside, 0)
    whole = tl.where(tl.load(is_region + label, inside, 0) != 0, area, label_area + area - shared)
    tl.store(out + pairs, shared / tl.where(shared > 0, whole, 1.0), inside)


def image_overlaps(
    labels: Tensor, detections: Tensor, label_rows: Tensor, detection_rows: Tensor, is_region: Tensor
) -> Tensor:
    out, block = labels.new_empty(len(label_rows)), 256
    arguments = (labels, detections, label_rows, detection_rows, is_region.view(torch.int8), out, len(out))
    launch(_image_overlaps, triton.cdiv(len(out), block), *arguments, BLOCK=block)
    return out


@kernel
def _take_turns(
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


def take_turns(
    groups: Tensor, labels: Tensor, detections: Tensor, order: Tensor, arrivals: Tensor
) -> tuple[Tensor, Tensor]:
    since, until = (arrivals.new_empty(len(labels), arrivals.shape[1]) for _ in range(2))
    state, block = arrivals.clone(memory_format=torch.contiguous_format), 128
    arguments = (groups, labels, detections, order, state, since, until, *since.shape)
    launch(_take_turns, triton.cdiv(since.numel(), block), *arguments, BLOCK=block)
    return since, until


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

    target, total = (
        tl.load(targets + slots, slots < slot_count, 1.0),
        tl.maximum(tl.load(totals + own), 1).to(tl.float64),
    )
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
