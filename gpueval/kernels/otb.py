"""OTB's overlap and centre distance."""

import triton
import triton.language as tl
from torch import Tensor

from gpueval.kernels.boxes import load_boxes
from gpueval.kernels.launch import kernel, launch, program_rows


@kernel
def _box_errors(
    a: tl.tensor,
    b: tl.tensor,
    overlaps: tl.tensor,
    distances: tl.tensor,
    count: tl.tensor,
    PAD: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    rows = program_rows(BLOCK)
    inside = rows < count
    ax, ay, aw, ah = load_boxes(a, rows, inside)
    bx, by, bw, bh = load_boxes(b, rows, inside)
    width = tl.maximum(tl.minimum(ax + aw - PAD, bx + bw - PAD) - tl.maximum(ax, bx) + PAD, 0.0)
    height = tl.maximum(tl.minimum(ay + ah - PAD, by + bh - PAD) - tl.maximum(ay, by) + PAD, 0.0)
    shared = width * height
    overlap = shared / tl.where(shared > 0, aw * ah + bw * bh - shared, 1.0)
    dx = (ax + (aw - 1) * 0.5) - (bx + (bw - 1) * 0.5)
    dy = (ay + (ah - 1) * 0.5) - (by + (bh - 1) * 0.5)
    distance = dx * dx + dy * dy
    # A GPU's minimum and maximum drop NaN, but the distance keeps it.
    tl.store(overlaps + rows, tl.where((overlap > 0) & (distance == distance), overlap, 0.0), inside)
    tl.store(distances + rows, distance, inside)


def box_errors(a: Tensor, b: Tensor, inclusive: bool) -> tuple[Tensor, Tensor]:
    count, block = len(a), 256
    overlaps, distances = a.new_empty(count), a.new_empty(count)
    launch(_box_errors, triton.cdiv(count, block), a, b, overlaps, distances, count, PAD=int(inclusive), BLOCK=block)
    return overlaps, distances
