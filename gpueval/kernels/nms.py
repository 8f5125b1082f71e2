"""Greedy suppression. All pairs are tested across the card, and then one program for each group reads their bits.

Bit b of `bits[w, r]` says whether row r clashes with the row of rank 32 * w + b in its group.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from gpueval.kernels.iou import areas, iou, load_boxes
from gpueval.kernels.launch import divide, kernel, launch

ROWS = 128  # of a program that tests pairs: one for each thread
_SPAN = 16  # words of a row that one lane confirms
_MOST_WORDS = 1 << 26  # 256 MB; past that the ranks are settled in bands


@triton.jit
def ranked_rows(
    groups: tl.tensor, starts: tl.tensor, counts: tl.tensor, count: tl.tensor, BLOCK: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """This program's rows, their groups' first rows, and their ranks, which are 0 outside any group.

    Last comes the number of the program among those that have the same rows.
    """
    blocks = tl.cdiv(count, BLOCK)
    rows = (tl.program_id(0) % blocks).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    group = tl.load(groups + rows, rows < count, 0) - 1
    start = tl.load(starts + group, group >= 0, 0)
    rank = tl.where(rows - start < tl.load(counts + group, group >= 0, 0), rows - start, 0).to(tl.int32)
    return rows, start, rank, tl.program_id(0) // blocks


@kernel
def _mark_pairs(
    shapes: tl.tensor,
    groups: tl.tensor,
    starts: tl.tensor,
    counts: tl.tensor,
    threshold: tl.tensor,
    bits: tl.tensor,
    count: tl.tensor,
    first_word: tl.tensor,
    LOAD: tl.constexpr,
    TEST: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    rows, start, rank, word = ranked_rows(groups, starts, counts, count, BLOCK)
    first = (first_word + word) * 32
    earlier = rank - first
    own, limit = LOAD(shapes, rows, earlier > 0), tl.load(threshold)
    marks = tl.zeros([BLOCK], tl.int32)
    for bit in range(tl.minimum(tl.max(earlier), 32)):
        leader = LOAD(shapes, start + first + bit, bit < earlier)
        marks |= (TEST(leader, own, limit) & (bit < earlier)).to(tl.int32) << bit
    tl.store(bits + word.to(tl.int64) * count + rows, marks, earlier > 0)


@triton.jit
def _lowest_bit(word: tl.tensor) -> tl.tensor:
    """Its number, read off the exponent of the power of two."""
    return (((word & -word).to(tl.float32).to(tl.int32, bitcast=True) >> 23) & 255) - 127


@kernel
def _confirm_pairs(
    shapes: tl.tensor,
    groups: tl.tensor,
    starts: tl.tensor,
    counts: tl.tensor,
    threshold: tl.tensor,
    bits: tl.tensor,
    count: tl.tensor,
    first_word: tl.tensor,
    words: tl.tensor,
    OVERLAP: tl.constexpr,
    SPAN: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Each lane measures its row's near pairs in `SPAN` words, one in each round, so few lanes idle."""
    rows, start, rank, part = ranked_rows(groups, starts, counts, count, BLOCK)
    own, first = bits + part.to(tl.int64) * SPAN * count + rows, (first_word + part * SPAN) * 32
    filled = tl.zeros([BLOCK], tl.int32)
    for step in range(tl.minimum(words - part * SPAN, SPAN)):
        filled |= (tl.load(own + step * count.to(tl.int64), rank > first + step * 32, 0) != 0).to(tl.int32) << step
    word, marks, waiting = tl.zeros_like(filled), tl.zeros_like(filled), tl.zeros_like(filled)
    while tl.max(((filled | waiting) != 0).to(tl.int32)) > 0:
        fetch = (waiting == 0) & (filled != 0)
        word = tl.where(fetch, _lowest_bit(filled), word)
        filled = tl.where(fetch, filled & (filled - 1), filled)
        marks = tl.where(fetch, tl.load(own + word.to(tl.int64) * count, fetch, 0), marks)
        waiting = tl.where(fetch, marks, waiting)
        active, leader = waiting != 0, start + first + word * 32 + _lowest_bit(waiting)
        marks ^= tl.where(OVERLAP(shapes, leader, rows, active) > tl.load(threshold), 0, waiting & -waiting)
        waiting &= waiting - 1
        tl.store(own + word.to(tl.int64) * count, marks, active & (waiting == 0))


@kernel
def _settle_groups(
    bits: tl.tensor,
    starts: tl.tensor,
    counts: tl.tensor,
    survivors: tl.tensor,
    keep: tl.tensor,
    count: tl.tensor,
    first_word: tl.tensor,
    words: tl.tensor,
    WORDS: tl.constexpr,
) -> None:
    start = tl.load(starts + tl.program_id(0))
    length = tl.load(counts + tl.program_id(0)).to(tl.int32)
    lanes, stride = tl.arange(0, 32), count.to(tl.int64)
    for word in range(tl.cdiv(length, 32) - first_word):
        rank = (first_word + word) * 32 + lanes
        rows, inside = start + rank, rank < length
        clashes = tl.zeros([WORDS, 32], tl.int32)
        for first in range(0, tl.minimum(word, words), WORDS):
            earlier = first + tl.arange(0, WORDS)[:, None]
            known = earlier < tl.minimum(word, words)
            marks = tl.load(bits + earlier * stride + rows[None, :], known & inside[None, :], 0)
            clashes |= marks & tl.load(survivors + start + earlier, known, 0)
        free = (tl.load(keep + rows, inside & (first_word > 0), 1) != 0) & inside
        free = free & (tl.max((clashes != 0).to(tl.int32), 0) == 0)

        # Among these 32 rows the greedy answer is the only fixed point. Each round settles at least one more row.
        own = tl.load(bits + word * stride + rows, inside & (lanes > 0) & (word < words), 0)
        kept, before = tl.sum(free.to(tl.int32) << lanes), tl.zeros([], tl.int32)
        while kept != before:
            before = kept
            kept = tl.sum((free & ((own & kept) == 0)).to(tl.int32) << lanes)

        tl.debug_barrier()  # every warp has read `keep`, which one of them now writes
        tl.store(keep + rows, ((kept >> lanes) & 1).to(tl.int8), inside)
        tl.store(survivors + start + word, kept)
        tl.debug_barrier()  # the next rows read these survivors


def suppress(
    shapes: Tensor,
    starts: Tensor,
    counts: Tensor,
    largest: int,
    threshold: Tensor,
    load: object,
    test: object,
    overlap: object = None,
) -> Tensor:
    """Greedy NMS for any kind of shape, given Triton functions like `load_boxes` and `_boxes_clash`.

    If `test` only finds candidates, `overlap(shapes, leaders, rows, mask)` gives their IoU.
    """
    count, all_words = len(shapes), triton.cdiv(largest, 32)
    keep, band = shapes.new_zeros(count, dtype=torch.int8), max(1, min(all_words, _MOST_WORDS // max(count, 1)))
    groups = torch.searchsorted(starts.contiguous(), torch.arange(count, device=starts.device), right=True)
    bits, survivors = (shapes.new_empty(size, dtype=torch.int32) for size in (band * count, count))
    for first in range(0, all_words, band):
        words, pairs = min(band, all_words - first), (shapes, groups, starts, counts, threshold, bits, count, first)
        launch(_mark_pairs, triton.cdiv(count, ROWS) * words, *pairs, LOAD=load, TEST=test, BLOCK=ROWS)
        if overlap is not None:
            programs = triton.cdiv(count, ROWS) * triton.cdiv(words, _SPAN)
            launch(_confirm_pairs, programs, *pairs, words, OVERLAP=overlap, SPAN=_SPAN, BLOCK=ROWS)
        launch(_settle_groups, len(starts), bits, starts, counts, survivors, keep, count, first, words, WORDS=32)
    return keep.view(torch.bool)


@triton.jit
def _boxes_clash(leader: tl.tuple, box: tl.tuple, limit: tl.tensor) -> tl.tensor:
    leader_area, area, shared = areas(leader, box, 0)
    return iou(leader_area, area, shared) > limit


@triton.jit
def _boxes_clash_ssd(leader: tl.tuple, box: tl.tuple, limit: tl.tensor) -> tl.tensor:
    leader_area, area, shared = areas(leader, box, 0)
    union = area - shared + leader_area
    return (union == 0) | (divide(shared, tl.where(union == 0, 1.0, union)) > limit)


def suppress_boxes(
    boxes: Tensor, starts: Tensor, counts: Tensor, largest: int, threshold: Tensor, ssd_rule: bool
) -> Tensor:
    clash = _boxes_clash_ssd if ssd_rule else _boxes_clash
    return suppress(boxes, starts, counts, largest, threshold, load_boxes, clash)
