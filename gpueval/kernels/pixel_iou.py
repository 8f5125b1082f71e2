"""Pixel counts of quadrilaterals, from the spans that they fill in each row."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from gpueval.kernels.launch import kernel, launch, program_rows

_ABSENT = tl.constexpr(1 << 30)
_PAIRS = 2


@triton.jit
def _edge(vertices: tl.tensor, count: tl.tensor, inside: tl.tensor, EDGE: tl.constexpr) -> tuple[tl.tensor, ...]:
    """x, y, run and rise."""
    own, previous = vertices + 2 * EDGE * count, vertices + 2 * ((EDGE + 3) % 4) * count
    x, y = tl.load(own, inside, 0), tl.load(own + count, inside, 0)
    return x, y, tl.load(previous, inside, 0) - x, tl.load(previous + count, inside, 0) - y


@triton.jit
def _passes(edge: tl.tuple, rows: tl.tensor) -> tl.tensor:
    """Whether a row lies strictly between the edge's ends."""
    return (tl.minimum(edge[1], edge[1] + edge[3]) < rows) & (rows < tl.maximum(edge[1], edge[1] + edge[3]))


@triton.jit
def _either(first: tl.tensor, a: tl.tuple, b: tl.tuple) -> tuple[tl.tensor, ...]:
    x, y = tl.where(first, a[0], b[0]), tl.where(first, a[1], b[1])
    return x, y, tl.where(first, a[2], b[2]), tl.where(first, a[3], b[3])


@triton.jit
def _meet(edge: tl.tuple, rows: tl.tensor) -> tl.tensor:
    x, y, run, rise = edge
    share = tl.where(_passes(edge, rows), rows - y, 0).to(tl.float64) / tl.where(rise != 0, rise, 1).to(tl.float64)
    return (x.to(tl.float64) + share * run.to(tl.float64)).to(tl.int32)


@triton.jit
def _crossing(edge: tl.tuple, rows: tl.tensor, between: tl.tensor) -> tl.tensor:
    """A row through one of the edge's ends needs no division."""
    x, y, run, rise = edge
    at_end = tl.where(rows == y, x, tl.where(rows == y + rise, x + run, _ABSENT))
    return tl.where(_passes(edge, rows), between, tl.where(rise != 0, at_end, _ABSENT))


@triton.jit
def _ordered(a: tl.tensor, b: tl.tensor) -> tuple[tl.tensor, ...]:
    return tl.minimum(a, b), tl.maximum(a, b)


@triton.jit
def _spans(
    a: tl.tuple,
    b: tl.tuple,
    c: tl.tuple,
    d: tl.tuple,
    rows: tl.tensor,
    width: tl.tensor,
) -> tuple[tl.tensor, ...]:
    """The start and exclusive end of each of a row's two disjoint spans, from a polygon's four edges."""
    # Unless the polygon is twisted or hollow, a row passes two edges at most: the first and the last that it passes.
    in_a, in_b, in_c, in_d = _passes(a, rows), _passes(b, rows), _passes(c, rows), _passes(d, rows)
    early = _meet(_either(in_a, a, _either(in_b, b, c)), rows)
    late = _meet(_either(in_d, d, _either(in_c, c, b)), rows)
    at_b, at_c = tl.where(in_a, late, early), tl.where(in_d, early, late)
    if tl.max(((in_a & in_b & (in_c | in_d)) | (in_c & in_d & (in_a | in_b))).to(tl.int32)) > 0:
        at_b, at_c = _meet(b, rows), _meet(c, rows)
    first, second = _ordered(_crossing(a, rows, early), _crossing(b, rows, at_b))
    third, fourth = _ordered(_crossing(c, rows, at_c), _crossing(d, rows, late))
    first, third = _ordered(first, third)
    second, fourth = _ordered(second, fourth)
    second, third = _ordered(second, third)
    # Equal crossings are stepped over, so the first span ends at the next larger one.
    last = tl.where(first < second, second, tl.where(first < third, third, fourth))
    end = tl.where((first < last) & (last < _ABSENT), last + 1, 0)
    later_end = tl.where((first < second) & (third < fourth) & (fourth < _ABSENT), fourth + 1, 0)
    later_start = tl.maximum(tl.maximum(third, end), 0)
    return tl.maximum(first, 0), tl.minimum(end, width), later_start, tl.minimum(later_end, width)


@triton.jit
def _common(start_a: tl.tensor, end_a: tl.tensor, start_b: tl.tensor, end_b: tl.tensor) -> tl.tensor:
    return tl.maximum(tl.minimum(end_a, end_b) - tl.maximum(start_a, start_b), 0)


@kernel
def _count_pixels(
    vertices: tl.tensor,
    windows: tl.tensor,
    both_out: tl.tensor,
    either_out: tl.tensor,
    pair_count: tl.tensor,
    PAIRS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    count = pair_count.to(tl.int64)
    pairs = program_rows(PAIRS)
    inside = (pairs < count)[:, None]
    widths = tl.load(windows + pairs[:, None], inside, 0)
    heights = tl.load(windows + count + pairs[:, None], inside, 0)
    both = tl.zeros([PAIRS, ROWS], tl.int64)
    total = tl.zeros([PAIRS, ROWS], tl.int64)
    one, other = vertices + pairs[:, None], vertices + 8 * count + pairs[:, None]
    e0, e1 = _edge(one, count, inside, 0), _edge(one, count, inside, 1)
    e2, e3 = _edge(one, count, inside, 2), _edge(one, count, inside, 3)
    f0, f1 = _edge(other, count, inside, 0), _edge(other, count, inside, 1)
    f2, f3 = _edge(other, count, inside, 2), _edge(other, count, inside, 3)
    for top in range(0, tl.max(heights), ROWS):
        rows = top + tl.arange(0, ROWS)[None, :]
        width = tl.where(rows < heights, widths, 0)
        a0, a1, a2, a3 = _spans(e0, e1, e2, e3, rows, width)
        b0, b1, b2, b3 = _spans(f0, f1, f2, f3, rows, width)
        both += _common(a0, a1, b0, b1) + _common(a0, a1, b2, b3) + _common(a2, a3, b0, b1) + _common(a2, a3, b2, b3)
        total += tl.maximum(a1 - a0, 0) + tl.maximum(a3 - a2, 0) + tl.maximum(b1 - b0, 0) + tl.maximum(b3 - b2, 0)
    tl.store(both_out + pairs, tl.sum(both, 1), pairs < count)
    tl.store(either_out + pairs, tl.sum(total - both, 1), pairs < count)


def count_pixels(vertices: Tensor, windows: Tensor) -> tuple[Tensor, Tensor]:
    count = vertices.shape[1]
    both, either = (vertices.new_empty(count, dtype=torch.int64) for _ in range(2))
    launch(_count_pixels, triton.cdiv(count, _PAIRS), vertices, windows, both, either, count, PAIRS=_PAIRS, ROWS=64)
    return both, either
