"""Overlap of axis-aligned boxes, given as x1, y1, x2, y2."""

from collections.abc import Iterator
from itertools import product
from typing import Any

import torch
from torch import Tensor

from gpueval.ops.arguments import as_floats, require_shape
from gpueval.ops.backend import twin
from gpueval.ops.groups import CACHED_BOX_PAIRS, chunked_pairs

FLOATS = (torch.float32, torch.float64)


def box_iou(
    boxes1: Tensor, boxes2: Tensor, *, aligned: bool = False, inclusive: bool = False, backend: str = "auto"
) -> Tensor:
    """Intersection over union of [N, 4] and [M, 4] boxes, given as x1, y1, x2, y2.

    Returns [N, M], or with `aligned` the [N] overlaps of row i with row i. With `inclusive` a side
    is max - min + 1, as in the VOCdevkit. Empty and inverted boxes give 0, never NaN. The result is
    float64 if an input is and float32 otherwise, and carries no gradient.
    """
    require_shape("boxes1", boxes1, "N", 4)
    require_shape("boxes2", boxes2, len(boxes1) if aligned else "M", 4)
    return (aligned_iou if aligned else pairwise_iou)(*as_floats(boxes1, boxes2), inclusive, backend=backend)


def areas(a: Tensor, b: Tensor, inclusive: bool = False) -> tuple[Tensor, Tensor, Tensor]:
    """The areas of a, of b and of their intersection, for boxes [4, ...] that broadcast."""

    def side(low: Tensor, high: Tensor) -> Tensor:
        return (high - low).add_(1) if inclusive else high - low

    width = side(torch.maximum(a[0], b[0]), torch.minimum(a[2], b[2])).clamp_(min=0)
    height = side(torch.maximum(a[1], b[1]), torch.minimum(a[3], b[3])).clamp_(min=0)
    return side(a[0], a[2]) * side(a[1], a[3]), side(b[0], b[2]) * side(b[1], b[3]), width.mul_(height)


def iou(area_a: Tensor, area_b: Tensor, shared: Tensor) -> Tensor:
    union = (area_a + area_b).sub_(shared)
    return torch.where(union > 0, shared / union, 0.0)


def example_boxes(count: int, dtype: torch.dtype, generator: torch.Generator) -> Tensor:
    """Boxes on a coarse grid of thirds, so that ties, empty boxes and rounding all occur."""
    corners = torch.randint(0, 9, (count, 2), generator=generator)
    return torch.cat([corners, corners + torch.randint(0, 9, (count, 2), generator=generator)], 1).to(dtype) / 3


def _iou_examples(generator: torch.Generator) -> Iterator[tuple[Any, ...]]:
    for dtype, inclusive in product(FLOATS, (False, True)):
        yield example_boxes(261, dtype, generator), example_boxes(261, dtype, generator), inclusive


@twin("boxes", _iou_examples)
def aligned_iou(a: Tensor, b: Tensor, inclusive: bool) -> Tensor:
    return iou(*areas(a.T, b.T, inclusive))


@twin("boxes", lambda generator: ((a[:37], b[:70], inclusive) for a, b, inclusive in _iou_examples(generator)))
def pairwise_iou(a: Tensor, b: Tensor, inclusive: bool) -> Tensor:
    return iou(*areas(a.T[:, :, None], b.T.contiguous()[:, None], inclusive))


def _group_examples(generator: torch.Generator) -> Iterator[tuple[Any, ...]]:
    for inclusive in (False, True):
        boxes, targets = (example_boxes(count, torch.float64, generator) for count in (261, 20))
        starts, counts = (torch.randint(0, end, (261,), generator=generator) for end in (15, 6))
        yield boxes, targets, starts, counts, inclusive


@twin("boxes", _group_examples)
def best_overlap(
    boxes: Tensor, targets: Tensor, starts: Tensor, counts: Tensor, inclusive: bool
) -> tuple[Tensor, Tensor]:
    """Each box's highest IoU among its `counts` targets from `starts` on, and the first target to reach it.

    A box that overlaps none of them gets 0 and target -1.
    """
    best, choice = boxes.new_zeros(len(boxes)), torch.full_like(starts, len(targets))
    for rows, candidates in chunked_pairs(starts, counts, on_cpu=CACHED_BOX_PAIRS):
        overlaps = iou(*areas(boxes.index_select(0, rows).T, targets.index_select(0, candidates).T, inclusive))
        best.scatter_reduce_(0, rows, overlaps, "amax")
        choice.scatter_reduce_(0, rows, torch.where(overlaps == best[rows], candidates, len(targets)), "amin")
    return best, torch.where(best > 0, choice, -1)
