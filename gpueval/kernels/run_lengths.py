"""Run lengths from COCO's strings, a program for each, and from dense masks, a lane for each column."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from gpueval.kernels.launch import kernel, launch, program_rows

_BLOCK = 128


@kernel
def _decode_strings(
    text: tl.tensor, offsets: tl.tensor, firsts: tl.tensor, lengths: tl.tensor, BLOCK: tl.constexpr
) -> None:
    string = tl.program_id(0)
    start, end = tl.load(offsets + string), tl.load(offsets + string + 1)
    out = lengths + tl.load(firsts + string)
    done, even_run, odd_run = start * 0, start * 0, start * 0  # of runs only the low 32 bits count
    for block in range(start, end, BLOCK):
        places = block + tl.arange(0, BLOCK)
        code = tl.load(text + places, places < end, 80).to(tl.int32) - 48
        # The lane of a number's last character gathers the ones before it.
        is_last = code < 32
        number, goes_on = (code ^ 16) - 16, is_last
        for back in tl.static_range(1, 7):
            code = tl.load(text + places - back, goes_on & (places - back >= start), 48).to(tl.int32) - 48
            goes_on = code >= 32
            number = tl.where(goes_on, number * 32 + (code & 31), number)
        index = done + tl.cumsum(is_last.to(tl.int32), 0) - 1
        is_odd = (index & 1) == 1
        odd = tl.where(is_last & is_odd, number, 0)
        even = tl.where(is_last & ((index & 1) == 0) & (index > 0), number, 0)
        run = tl.where(is_odd, odd_run + tl.cumsum(odd, 0), even_run + tl.cumsum(even, 0))
        tl.store(out + index, tl.where(index == 0, number, run).to(tl.uint32).to(tl.int64), is_last)
        done += tl.sum(is_last.to(tl.int32), 0)
        even_run += tl.sum(even.to(tl.int64), 0)  # the interpreter raises where a sum of int32 would wrap
        odd_run += tl.sum(odd.to(tl.int64), 0)


def decode_strings(text: Tensor, offsets: Tensor, counts: Tensor, firsts: Tensor, total: int) -> Tensor:
    lengths = offsets.new_zeros(total)
    launch(_decode_strings, len(counts) if len(text) else 0, text, offsets, firsts, lengths, BLOCK=_BLOCK)
    return lengths


@kernel
def _walk_columns(
    masks: tl.tensor,
    counts: tl.tensor,
    edges: tl.tensor,
    columns: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    LIST: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Writes each column's number of edges to `counts`, or with LIST the edges, from where `counts` says."""
    column = program_rows(BLOCK)
    real, x = column < columns, column % width
    pixel = masks + (column - x) * height + x
    before = tl.load(pixel + (height.to(tl.int64) - 1) * width - 1, real & (x > 0), 0)
    if LIST:
        count = tl.load(counts + column, real, 0)
    else:
        count = tl.zeros([BLOCK], tl.int64)
    for y in range(height):
        own = tl.load(pixel, real, 0)
        if LIST:
            tl.store(edges + count, x * height + y, own != before)
        count += (own != before).to(tl.int64)
        before = own
        pixel += width
    if not LIST:
        tl.store(counts + column, count, real)


def _walk(masks: Tensor, counts: Tensor, edges: Tensor, listing: bool) -> None:
    sizes = counts.numel(), *masks.shape[1:]
    launch(_walk_columns, triton.cdiv(counts.numel(), _BLOCK), masks, counts, edges, *sizes, LIST=listing, BLOCK=_BLOCK)


def count_edges(masks: Tensor) -> Tensor:
    counts = masks.new_empty(masks.shape[::2], dtype=torch.int64)
    _walk(masks, counts, counts, listing=False)
    return counts


def list_edges(masks: Tensor, starts: Tensor, total: int) -> Tensor:
    edges = starts.new_empty(total)
    if total:
        _walk(masks, starts, edges, listing=True)
    return edges
