"""KITTI's matching rule: each label in turn chooses a detection, at every score threshold at once."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from gpueval.kernels.launch import kernel, launch, program_rows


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
