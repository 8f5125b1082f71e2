"""Which joints lie inside the polygons of their frame."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from gpueval.kernels.launch import kernel, launch, program_rows


@kernel
def _inside_polygons(
    points: tl.tensor,
    starts: tl.tensor,
    counts: tl.tensor,
    offsets: tl.tensor,
    corners: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    joints: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    rows = program_rows(BLOCK)
    real = rows < count
    x = tl.load(points + rows * 2, real, 0.0)
    y = tl.load(points + rows * 2 + 1, real, 0.0)
    start = tl.load(starts + rows // joints, real, 0)
    polygons = tl.load(counts + rows // joints, real & (x == x), 0)
    found = tl.zeros([BLOCK], tl.int32)
    for polygon in range(tl.max(polygons)):
        first = tl.load(offsets + start + polygon, polygon < polygons, 0)
        sides = tl.load(offsets + start + polygon + 1, polygon < polygons, 0) - first
        ax = tl.load(corners + (first + sides - 1) * 2, sides > 0, 0.0) - x
        ay = tl.load(corners + (first + sides - 1) * 2 + 1, sides > 0, 0.0) - y
        odd = tl.zeros([BLOCK], tl.int32)
        touches = tl.zeros([BLOCK], tl.int32)
        for side in range(tl.max(sides)):
            active = side < sides
            bx = tl.load(corners + (first + side) * 2, active, 0.0) - x
            by = tl.load(corners + (first + side) * 2 + 1, active, 0.0) - y
            turn = ax * by - ay * bx
            odd ^= (active & ((ay > 0) != (by > 0)) & ((turn > 0) == (by > 0))).to(tl.int32)
            touches |= (active & (turn == 0) & (ax * bx + ay * by <= 0)).to(tl.int32)
            ax, ay = bx, by
        found |= odd & (1 - touches)
    tl.store(out + rows, found.to(tl.int8), real)


def inside_polygons(points: Tensor, starts: Tensor, counts: Tensor, offsets: Tensor, corners: Tensor) -> Tensor:
    out, block = points.new_empty(points.shape[:2], dtype=torch.int8), 256
    arguments = (points, starts, counts, offsets, corners, out, out.numel(), points.shape[1])
    launch(_inside_polygons, triton.cdiv(out.numel(), block), *arguments, BLOCK=block)
    return out.view(torch.bool)
