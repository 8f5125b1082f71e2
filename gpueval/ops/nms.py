"""Greedy non-maximum suppression within groups."""

from collections.abc import Callable

import torch
from torch import Tensor

from gpueval.errors import DataError
from gpueval.ops.arguments import as_floats, constants, require_one_device, require_shape
from gpueval.ops.backend import Examples, twin
from gpueval.ops.groups import by_falling_score, expand_ranges
from gpueval.ops.iou import areas, example_boxes, iou

_LEADERS = 16


def batched_nms(
    boxes: Tensor, scores: Tensor, groups: Tensor, iou_threshold: float, *, backend: str = "auto"
) -> Tensor:
    """Greedy NMS of [N, 4] boxes (x1, y1, x2, y2) within each group, for any number of groups at once.

    `groups` holds one integer a box, such as `image * num_classes + label`. A box is dropped when
    its IoU with a better kept box of its group is above `iou_threshold`. Returns the kept row numbers
    by falling score; among equal scores the lower row comes first. Every box is considered.
    """
    require_shape("boxes", boxes, "N", 4)
    (boxes,) = as_floats(boxes)
    limit = constants(boxes, iou_threshold)
    return keep_by_group(boxes, scores, groups, lambda *ranked: suppress_boxes(*ranked, limit, False, backend=backend))


def keep_by_group(
    shapes: Tensor, scores: Tensor, groups: Tensor, survives: Callable[[Tensor, Tensor, Tensor, int], Tensor]
) -> Tensor:
    """Rank shapes within groups, ask `survives(shapes, starts, counts, largest)`, and list those, best first."""
    require_shape("scores", scores, len(shapes))
    require_shape("groups", groups, len(shapes))
    require_one_device(shapes, scores, groups)
    if groups.is_floating_point() and len(groups):
        raise DataError(f"groups must hold integers, not {groups.dtype}. The order is boxes, scores, groups.")
    ranking = by_falling_score(*as_floats(scores))
    sorted_groups, order = groups.long()[ranking].sort(stable=True)
    counts = sorted_groups.unique_consecutive(return_counts=True)[1]
    keep = survives(shapes[ranking[order]], counts.cumsum(0) - counts, counts, int(counts.max()) if len(counts) else 0)
    return ranking[torch.empty_like(keep).scatter_(0, order, keep)]


def suppress(shapes: Tensor, starts: Tensor, counts: Tensor, clash: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    """Greedy NMS for any kind of shape. `clash(leaders [D, N, L], shapes [D, N, 1])` says which drop which.

    Each round settles the best `_LEADERS` rows left in every group and removes what they drop, so the
    number of rounds follows the survivors of the fullest group and not the number of groups.
    """
    keep = shapes.new_zeros(len(shapes), dtype=torch.bool)
    lanes = torch.arange(_LEADERS, device=shapes.device)
    groups, waiting = expand_ranges(starts, counts)
    while len(waiting):
        _, groups, sizes = groups.unique_consecutive(return_inverse=True, return_counts=True)
        firsts = sizes.cumsum(0) - sizes
        ranks = torch.arange(len(waiting), device=shapes.device) - firsts[groups]
        # Lanes past the end of a short group repeat its last row; no row is behind them.
        leaders = firsts[:, None] + torch.minimum(lanes, sizes[:, None] - 1)
        columns = shapes.index_select(0, waiting).T.contiguous()
        beaten = clash(columns[:, leaders].index_select(1, groups), columns[:, :, None]) & (lanes < ranks[:, None])

        beaten_leaders = beaten[leaders]
        kept = torch.ones_like(beaten_leaders[:, 0])
        for lane in range(1, _LEADERS):
            kept[:, lane] = ~(beaten_leaders[:, lane] & kept).any(1)
        free = ~(beaten & kept[groups]).any(1)

        keep[waiting] = free
        later = (free & (ranks >= _LEADERS)).nonzero().squeeze(1)
        groups, waiting = groups[later], waiting[later]
    return keep


def _examples(generator: torch.Generator) -> Examples:
    starts, counts = torch.tensor([0, 0, 1, 40]), torch.tensor([0, 1, 33, 100])
    for dtype, ssd_rule in ((torch.float32, False), (torch.float64, False), (torch.float32, True)):
        yield example_boxes(150, dtype, generator), starts, counts, 100, torch.tensor([0.5], dtype=dtype), ssd_rule


@twin(_examples)
def suppress_boxes(
    boxes: Tensor, starts: Tensor, counts: Tensor, largest: int, threshold: Tensor, ssd_rule: bool
) -> Tensor:
    """Which boxes survive. Group g holds `counts[g]` rows from `starts[g]` on, best first; other rows are dropped.

    Starts rise, and no count exceeds `largest`, by which the kernel sizes its launch without a host read.
    `ssd_rule` sums the union in ssd.pytorch's order and, as there, lets one empty box drop another.
    """

    def clash(leaders: Tensor, rows: Tensor) -> Tensor:
        leader_area, area, shared = areas(leaders, rows)
        if not ssd_rule:
            return iou(leader_area, area, shared) > threshold
        union = (area - shared).add_(leader_area)
        return (union == 0) | (shared.div_(union) > threshold)

    return suppress(boxes, starts, counts, clash)
