"""KITTI's image overlaps and matching."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from gpueval.kernels.boxes import areas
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
    labels: tl.tensor,
    detections: tl.tensor,
    lengths: tl.tensor,
    free_since: tl.tensor,
    since_out: tl.tensor,
    until_out: tl.tensor,
    cells: tl.tensor,
    lanes: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    cell = program_rows(BLOCK)
    first, lane = cell // lanes, cell % lanes
    length = tl.load(lengths + first, cell < cells, 0)
    never = tl.full([BLOCK], 1 << 30, tl.int64)
    previous, until = tl.full([BLOCK], -1, tl.int64), never
    for step in range(tl.max(length)):
        row, active = first + step, step < length
        label = tl.load(labels + row, active, -1)
        until = tl.where(label == previous, until, never)
        state = free_since + tl.load(detections + row, active, 0) * lanes + lane
        free = tl.load(state, active, 0)
        since = tl.minimum(free, until)
        tl.store(since_out + row * lanes + lane, since, active)
        tl.store(until_out + row * lanes + lane, until, active)
        tl.store(state, tl.maximum(free, until), active)
        previous, until = label, since
        # A later label of the group reads this detection's state.
        tl.debug_barrier()


def take_turns(groups: Tensor, labels: Tensor, detections: Tensor, arrivals: Tensor) -> tuple[Tensor, Tensor]:
    # A group's first row walks the whole group. Listing only those rows would cost a host read.
    rows = torch.arange(len(groups), device=groups.device)
    lengths = (torch.searchsorted(groups, groups, right=True) - rows) * (torch.searchsorted(groups, groups) == rows)
    since, until = (arrivals.new_empty(len(labels), arrivals.shape[1]) for _ in range(2))
    state, block = arrivals.clone(memory_format=torch.contiguous_format), 128
    arguments = (labels, detections, lengths, state, since, until, since.numel(), arrivals.shape[1])
    launch(_take_turns, triton.cdiv(since.numel(), block), *arguments, BLOCK=block)
    return since, until
