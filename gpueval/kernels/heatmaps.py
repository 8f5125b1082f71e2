"""The peaks of heatmaps."""

import triton
import triton.language as tl
from torch import Tensor

from gpueval.kernels.launch import kernel, launch, program_rows


@triton.jit
def _lean(peak: tl.tensor, stride: tl.tensor, moves: tl.tensor) -> tl.tensor:
    after, before = tl.load(peak + stride, moves, 0.0), tl.load(peak - stride, moves, 0.0)
    return tl.where(after > before, 0.25, tl.where(after < before, -0.25, 0.0))


@kernel
def _heatmap_peaks(
    maps: tl.tensor,
    points: tl.tensor,
    scores: tl.tensor,
    count: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    QUARTER: tl.constexpr,
    MAPS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    rows = program_rows(MAPS)
    real = rows < count
    area = height * width
    # Each lane keeps its own first maximum, so that lanes meet only once, after the loop.
    highest = tl.full([MAPS, BLOCK], float("-inf"), tl.float32)
    where = tl.zeros([MAPS, BLOCK], tl.int32)
    broken = tl.zeros([MAPS, BLOCK], tl.int32)
    for first in range(0, area, BLOCK):
        pixel = first + tl.arange(0, BLOCK)[None, :]
        value = tl.load(maps + rows[:, None] * area + pixel, real[:, None] & (pixel < area), float("-inf"))
        where = tl.where(value > highest, pixel, where)
        highest = tl.where(value > highest, value, highest)
        broken |= (value != value).to(tl.int32)
    score = tl.max(highest, 1)
    peak = tl.min(tl.where(highest == score[:, None], where, area), 1)
    score = tl.where(tl.max(broken, 1) > 0, float("nan"), score)

    column, row = peak % width, peak // width
    x, y = column.to(tl.float32), row.to(tl.float32)
    if QUARTER:
        x += _lean(maps + rows * area + peak, 1, real & (column > 1) & (column < width - 1) & (row > 0))
        y += _lean(maps + rows * area + peak, width, real & (row > 1) & (row < height - 1) & (column > 0))
    tl.store(points + rows * 2, tl.where(score > 0, x, -1.0), real)
    tl.store(points + rows * 2 + 1, tl.where(score > 0, y, -1.0), real)
    tl.store(scores + rows, score, real)


def heatmap_peaks(maps: Tensor, quarter: bool) -> tuple[Tensor, Tensor]:
    points, scores, together = maps.new_empty(len(maps), 2), maps.new_empty(len(maps)), 4
    arguments = (maps, points, scores, *maps.shape)
    launch(_heatmap_peaks, triton.cdiv(len(maps), together), *arguments, QUARTER=quarter, MAPS=together, BLOCK=256)
    return points, scores
