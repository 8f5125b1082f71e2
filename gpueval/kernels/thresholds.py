"""Counts and sums above thresholds. A program takes one run and a block of thresholds."""

import triton
import triton.language as tl
from torch import Tensor

from gpueval.kernels.launch import kernel, launch

_LEVELS = 32


@kernel
def _sums_above(
    confidence: tl.tensor,
    values: tl.tensor,
    offsets: tl.tensor,
    thresholds: tl.tensor,
    counts_out: tl.tensor,
    sums_out: tl.tensor,
    level_count: tl.tensor,
    LEVELS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    blocks = (level_count + LEVELS - 1) // LEVELS
    run = (tl.program_id(0) // blocks).to(tl.int64)
    levels = (tl.program_id(0) % blocks) * LEVELS + tl.arange(0, LEVELS)
    least = tl.load(thresholds + levels, levels < level_count, 0)[:, None]
    first, end = tl.load(offsets + run), tl.load(offsets + run + 1)
    counts = tl.zeros([LEVELS, ROWS], tl.int64)
    sums = tl.zeros([LEVELS, ROWS], tl.int64)
    for block in range(first, end, ROWS):
        rows = block + tl.arange(0, ROWS)[None, :]
        kept = (tl.load(confidence + rows, rows < end, 0) >= least) & (rows < end)
        counts += kept.to(tl.int64)
        sums += tl.where(kept, tl.load(values + rows, rows < end, 0), 0)
    tl.store(counts_out + run * level_count + levels, tl.sum(counts, 1), levels < level_count)
    tl.store(sums_out + run * level_count + levels, tl.sum(sums, 1), levels < level_count)


def sums_above(confidence: Tensor, values: Tensor, offsets: Tensor, thresholds: Tensor) -> tuple[Tensor, Tensor]:
    runs, levels = len(offsets) - 1, len(thresholds)
    counts, sums = (values.new_empty(runs, levels) for _ in range(2))
    arguments = confidence, values, offsets, thresholds, counts, sums, levels
    launch(_sums_above, runs * triton.cdiv(levels, _LEVELS), *arguments, LEVELS=_LEVELS, ROWS=32)
    return counts, sums
