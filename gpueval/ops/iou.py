"""Overlap of axis-aligned boxes, in the arithmetic of each benchmark: the last bit decides ties with a threshold."""

from collections.abc import Callable, Iterable
from itertools import product

import torch
from torch import Tensor

from gpueval.ops.arguments import as_floats, require_shape
from gpueval.ops.backend import Examples, twin
from gpueval.ops.groups import CACHED_BOX_PAIRS, PAIRS_PER_CHUNK, cached_parts, chunked_pairs, columns_at

FLOATS = (torch.float32, torch.float64)

Near = Callable[[Tensor, Tensor], Tensor]  # of bounds [4, ...] that broadcast
PairedIous = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]  # of two tables of shapes, and rows of each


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


def _iou_examples(generator: torch.Generator) -> Examples:
    for dtype, inclusive in product(FLOATS, (False, True)):
        yield example_boxes(261, dtype, generator), example_boxes(261, dtype, generator), inclusive


@twin(_iou_examples)
def aligned_iou(a: Tensor, b: Tensor, inclusive: bool) -> Tensor:
    return iou(*areas(a.T, b.T, inclusive))


@twin(lambda generator: ((a[:37], b[:70], inclusive) for a, b, inclusive in _iou_examples(generator)))
def pairwise_iou(a: Tensor, b: Tensor, inclusive: bool) -> Tensor:
    return iou(*areas(a.T[:, :, None], b.T.contiguous()[:, None], inclusive))


def _group_examples(generator: torch.Generator) -> Examples:
    for inclusive in (False, True):
        boxes, targets = (example_boxes(count, torch.float64, generator) for count in (261, 20))
        starts, counts = (torch.randint(0, end, (261,), generator=generator) for end in (15, 6))
        yield boxes, targets, starts, counts, inclusive


@twin(_group_examples)
def best_overlap(
    boxes: Tensor, targets: Tensor, starts: Tensor, counts: Tensor, inclusive: bool
) -> tuple[Tensor, Tensor]:
    """Each box's highest IoU among its `counts` targets from `starts` on, and the first target to reach it.

    A box that overlaps none of them gets 0 and target -1.
    """
    chunks = (
        (rows, others, iou(*areas(boxes.index_select(0, rows).T, targets.index_select(0, others).T, inclusive)))
        for rows, others in chunked_pairs(starts, counts, on_cpu=CACHED_BOX_PAIRS)
    )
    return first_best(boxes, len(targets), chunks)


def first_best(shapes: Tensor, targets: int, chunks: Iterable[tuple[Tensor, Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
    """`best_overlap` from pairs, as rows, targets and overlaps. All pairs of one row come in one chunk."""
    best, choice = shapes.new_zeros(len(shapes)), shapes.new_full((len(shapes),), targets, dtype=torch.int64)
    for rows, candidates, overlaps in chunks:
        best.scatter_reduce_(0, rows, overlaps, "amax")
        choice.scatter_reduce_(0, rows, torch.where(overlaps == best[rows], candidates, targets), "amin")
    return best, torch.where(best > 0, choice, -1)


def near_matrix(a: Tensor, b: Tensor, dtype: torch.dtype, near: Near, ious_of: PairedIous) -> Tensor:
    """All IoUs of shapes whose first four columns are bounds, computed only where those are `near`."""
    ious, bounds_b = a.new_zeros(len(a), len(b), dtype=dtype), b.T[:4, None].contiguous()
    step = max(1, PAIRS_PER_CHUNK // 8 // max(1, len(b)))
    for first in range(0, len(a), step):
        part = a[first : first + step]
        rows, columns = near(part.T[:, :, None], bounds_b).nonzero().T
        ious[rows + first, columns] = ious_of(part, b, rows, columns).to(dtype)
    return ious


def example_grid(generator: torch.Generator, *shape: int) -> Tensor:
    return torch.randint(0, 9, shape, generator=generator).double() / 3


def example_pairs(generator: torch.Generator) -> list[Tensor]:
    return [torch.randint(0, end, (261,), generator=generator) for end in (30, 20)]


def _crowd_examples(generator: torch.Generator) -> Examples:
    crowd = torch.rand(20, generator=generator) < 0.3
    yield example_grid(generator, 30, 4), example_grid(generator, 20, 4), crowd, *example_pairs(generator)


@twin(_crowd_examples)
def crowd_iou(boxes: Tensor, targets: Tensor, crowd: Tensor, rows: Tensor, objects: Tensor) -> Tensor:
    """The IoU of boxes[rows] with targets[objects]. Against a crowd, the share of the box that lies in it.

    Boxes are x, y, width, height. The backends differ on NaN, which the readers refuse.
    """
    block = CACHED_BOX_PAIRS if boxes.device.type == "cpu" else len(rows) + 1
    blocks = zip(rows.split(block), objects.split(block), strict=True)
    return torch.cat([_crowd_iou(boxes, targets, crowd, *pairs) for pairs in blocks])


def _crowd_iou(boxes: Tensor, targets: Tensor, crowd: Tensor, rows: Tensor, objects: Tensor) -> Tensor:
    x, y, width, height = boxes.index_select(0, rows).unbind(1)
    left, top, target_width, target_height = targets.index_select(0, objects).unbind(1)
    shared = _shared(x, width, left, target_width).mul_(_shared(y, height, top, target_height))
    area = width * height
    union = torch.where(crowd.index_select(0, objects), area, (target_width * target_height).add_(area).sub_(shared))
    return shared.div_(union).nan_to_num_(0.0)


def _shared(start: Tensor, length: Tensor, other_start: Tensor, other_length: Tensor) -> Tensor:
    end = (start + length).clamp_(max=other_start + other_length)
    return end.sub_(torch.maximum(start, other_start)).clamp_(min=0)


def _error_examples(generator: torch.Generator) -> Examples:
    for inclusive in (False, True):
        a, b = torch.randint(-1, 9, (2, 261, 4), generator=generator).double() / 3
        a[5, 0] = a[6] = b[7, 3] = torch.nan
        yield a, b, inclusive


@twin(_error_examples)
def box_errors(a: Tensor, b: Tensor, inclusive: bool) -> tuple[Tensor, Tensor]:
    """The IoU and the squared centre distance of float64 boxes x, y, w, h. A box with NaN gives 0 and NaN.

    Areas are w * h, not products of corner differences as in `box_iou`: the last bit decides ties with a threshold.
    With `inclusive` the far corner is x + w - 1 and a side gains 1 again, which changes only the rounding.
    """
    (corner_a, size_a), (corner_b, size_b) = a.T.contiguous().split(2), b.T.contiguous().split(2)
    pad = int(inclusive)
    far = torch.minimum(corner_a + size_a - pad, corner_b + size_b - pad)
    shared = (far - torch.maximum(corner_a, corner_b) + pad).clamp_(min=0).prod(0)
    overlap = shared / (size_a.prod(0) + size_b.prod(0) - shared)
    distance = ((corner_a + (size_a - 1) * 0.5) - (corner_b + (size_b - 1) * 0.5)).square_().sum(0)
    return torch.where(overlap > 0, overlap, 0.0), distance


def _overlap_examples(generator: torch.Generator) -> Examples:
    labels, detections = (example_boxes(count, torch.float64, generator) for count in (20, 30))
    yield labels, detections, *example_pairs(generator)[::-1], torch.rand(20, generator=generator) < 0.3


@twin(_overlap_examples)
def image_overlaps(
    labels: Tensor, detections: Tensor, label_rows: Tensor, detection_rows: Tensor, is_region: Tensor
) -> Tensor:
    """The IoU of each listed pair of boxes or, where the label is a region, the share of the detection in it.

    The backends differ on NaN, which the readers refuse.
    """
    overlaps, a, b = labels.new_empty(len(label_rows)), labels.T.contiguous(), detections.T.contiguous()
    for part in cached_parts(label_rows):
        label_area, area, shared = areas(columns_at(a, label_rows[part]), columns_at(b, detection_rows[part]))
        whole = torch.where(is_region.index_select(0, label_rows[part]), area, label_area.add_(area).sub_(shared))
        overlaps[part] = torch.where(shared > 0, shared / whole, 0.0)
    return overlaps
