"""Overlap of axis-aligned boxes."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from gpueval.kernels.launch import divide, kernel, launch, program_rows

_BLOCK = 256


@triton.jit
def load_boxes(boxes: tl.tensor, rows: tl.tensor, mask: tl.tensor) -> tuple[tl.tensor, ...]:
    first = boxes + rows * 4
    x1, y1 = tl.load(first, mask, 0.0), tl.load(first + 1, mask, 0.0)
    return x1, y1, tl.load(first + 2, mask, 0.0), tl.load(first + 3, mask, 0.0)


@triton.jit
def areas(a: tl.tuple, b: tl.tuple, PAD: tl.constexpr) -> tuple[tl.tensor, ...]:
    """The areas of a, of b and of their intersection. The corners broadcast; `PAD` is added to every side."""
    ax1, ay1, ax2, ay2 = a
    bx1, by1, bx2, by2 = b
    width = tl.maximum(tl.minimum(ax2, bx2) - tl.maximum(ax1, bx1) + PAD, 0.0)
    height = tl.maximum(tl.minimum(ay2, by2) - tl.maximum(ay1, by1) + PAD, 0.0)
    return (ax2 - ax1 + PAD) * (ay2 - ay1 + PAD), (bx2 - bx1 + PAD) * (by2 - by1 + PAD), width * height


@triton.jit
def iou(area_a: tl.tensor, area_b: tl.tensor, shared: tl.tensor) -> tl.tensor:
    union = area_a + area_b - shared
    return tl.where(union > 0, divide(shared, tl.where(union > 0, union, 1.0)), 0.0)


@kernel
def _aligned_iou(
    a: tl.tensor, b: tl.tensor, out: tl.tensor, count: tl.tensor, PAD: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    rows = program_rows(BLOCK)
    inside = rows < count
    area_a, area_b, shared = areas(load_boxes(a, rows, inside), load_boxes(b, rows, inside), PAD)
    tl.store(out + rows, iou(area_a, area_b, shared), inside)


def aligned_iou(a: Tensor, b: Tensor, inclusive: bool) -> Tensor:
    out, block = a.new_empty(len(a)), 256
    launch(_aligned_iou, triton.cdiv(len(a), block), a, b, out, len(a), PAD=int(inclusive), BLOCK=block)
    return out


@kernel
def _pairwise_iou(
    a: tl.tensor,
    b: tl.tensor,
    out: tl.tensor,
    count_a: tl.tensor,
    count_b: tl.tensor,
    PAD: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    tiles_across = tl.cdiv(count_b, TILE)
    rows = ((tl.program_id(0) // tiles_across).to(tl.int64) * TILE + tl.arange(0, TILE))[:, None]
    columns = ((tl.program_id(0) % tiles_across).to(tl.int64) * TILE + tl.arange(0, TILE))[None, :]
    area_a, area_b, shared = areas(load_boxes(a, rows, rows < count_a), load_boxes(b, columns, columns < count_b), PAD)
    tl.store(out + rows * count_b + columns, iou(area_a, area_b, shared), (rows < count_a) & (columns < count_b))


def pairwise_iou(a: Tensor, b: Tensor, inclusive: bool) -> Tensor:
    out, tile = a.new_empty(len(a), len(b)), 16  # 32 would spill registers in float64
    tiles = triton.cdiv(len(a), tile) * triton.cdiv(len(b), tile)
    launch(_pairwise_iou, tiles, a, b, out, len(a), len(b), PAD=int(inclusive), TILE=tile)
    return out


@kernel
def _best_overlap(
    boxes: tl.tensor,
    targets: tl.tensor,
    starts: tl.tensor,
    counts: tl.tensor,
    best_out: tl.tensor,
    choice_out: tl.tensor,
    count: tl.tensor,
    PAD: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    rows = program_rows(BLOCK)
    inside = rows < count
    start = tl.load(starts + rows, inside, 0)
    candidates = tl.load(counts + rows, inside, 0)
    best = tl.zeros([BLOCK], boxes.dtype.element_ty)
    choice = tl.full([BLOCK], -1, tl.int64)
    for step in range(tl.max(candidates)):
        active = step < candidates
        area_a, area_b, shared = areas(load_boxes(boxes, rows, active), load_boxes(targets, start + step, active), PAD)
        overlap = iou(area_a, area_b, shared)
        better = active & (overlap > best)
        best = tl.where(better, overlap, best)
        choice = tl.where(better, start + step, choice)
    tl.store(best_out + rows, best, inside)
    tl.store(choice_out + rows, choice, inside)


def best_overlap(
    boxes: Tensor, targets: Tensor, starts: Tensor, counts: Tensor, inclusive: bool
) -> tuple[Tensor, Tensor]:
    count, block = len(boxes), 256
    best, choice = boxes.new_empty(count), boxes.new_empty(count, dtype=torch.int64)
    arguments = (boxes, targets, starts, counts, best, choice, count)
    launch(_best_overlap, triton.cdiv(count, block), *arguments, PAD=int(inclusive), BLOCK=block)
    return best, choice


@kernel
def _crowd_iou(
    boxes: tl.tensor,
    targets: tl.tensor,
    crowd: tl.tensor,
    rows: tl.tensor,
    objects: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    pairs = program_rows(BLOCK)
    inside = pairs < count
    target = tl.load(objects + pairs, inside, 0)
    x, y, width, height = load_boxes(boxes, tl.load(rows + pairs, inside, 0), inside)
    left, top, target_width, target_height = load_boxes(targets, target, inside)
    across = tl.maximum(tl.minimum(x + width, left + target_width) - tl.maximum(x, left), 0.0)
    down = tl.maximum(tl.minimum(y + height, top + target_height) - tl.maximum(y, top), 0.0)
    shared, area = across * down, width * height
    union = tl.where(tl.load(crowd + target, inside, 0) != 0, area, target_width * target_height + area - shared)
    tl.store(out + pairs, shared / tl.where(shared > 0, union, 1.0), inside)


def crowd_iou(boxes: Tensor, targets: Tensor, crowd: Tensor, rows: Tensor, objects: Tensor) -> Tensor:
    out = boxes.new_empty(len(rows))
    arguments = (boxes, targets, crowd.view(torch.int8), rows, objects, out, len(rows))
    launch(_crowd_iou, triton.cdiv(len(rows), _BLOCK), *arguments, BLOCK=_BLOCK)
    return out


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
    label_area, area, shared = areas(load_boxes(labels, label, inside), load_boxes(detections, detection, inside), 0)
    whole = tl.where(tl.load(is_region + label, inside, 0) != 0, area, label_area + area - shared)
    tl.store(out + pairs, shared / tl.where(shared > 0, whole, 1.0), inside)


def image_overlaps(
    labels: Tensor, detections: Tensor, label_rows: Tensor, detection_rows: Tensor, is_region: Tensor
) -> Tensor:
    out, block = labels.new_empty(len(label_rows)), 256
    arguments = (labels, detections, label_rows, detection_rows, is_region.view(torch.int8), out, len(out))
    launch(_image_overlaps, triton.cdiv(len(out), block), *arguments, BLOCK=block)
    return out
