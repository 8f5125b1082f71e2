"""Keypoint similarity (OKS), and the suppression that rests on it."""

import math

import numpy as np
import torch
from torch import Tensor

from gpueval.errors import DataError
from gpueval.ops.arguments import constants, require_one_device, require_shape
from gpueval.ops.backend import Examples, twin
from gpueval.ops.groups import PAIRS_PER_CHUNK, by_falling_score
from gpueval.ops.iou import example_grid, example_pairs
from gpueval.ops.nms import keep_by_group, suppress
from gpueval.ops.threads import in_threads, thread_count
from gpueval.structures.joints import COCO_SIGMAS

AREA_EPSILON = 2.0**-52  # lets an object have the area 0


_CONFIDENT_ABOVE = 0.2
_SOFT_SURVIVORS = 20
_CACHED_PAIRS = 1 << 12
_LOWEST_POWER = -700  # below this exp is next to 0, and takes a CPU ten times as long
_INSIDE_EXP = ("fma.rn.f64",)


def oks_nms(
    keypoints: Tensor,
    areas: Tensor,
    scores: Tensor,
    groups: Tensor,
    threshold: float = 0.9,
    *,
    sigmas: tuple[float, ...] = COCO_SIGMAS,
    soft: bool = False,
    backend: str = "auto",
) -> Tensor:
    """NMS of [N, K, 2] poses within each group, such as a frame. Returns the kept row numbers, best first.

    A pose is dropped when its OKS with a better kept pose of its group is above `threshold`. OKS uses the mean of
    the two `areas`, and leaves out a joint that is NaN in either. The `soft` form multiplies scores by
    exp(-OKS ** 2 / threshold) instead, and keeps at most 20 poses of a group, in the order of those scores.
    """
    require_shape("keypoints", keypoints, "N", len(sigmas), 2)
    for name, column in (("areas", areas), ("scores", scores), ("groups", groups)):
        require_shape(name, column, len(keypoints))
    require_one_device(keypoints, areas, scores, groups)
    if not threshold > 0:
        raise DataError(f"The OKS threshold must be above 0, not {threshold}.")
    shapes = oks_shapes(keypoints, areas, sigmas)
    limit = constants(shapes, threshold)
    if soft:
        return _soft_nms(shapes, scores.detach().double(), groups, limit, backend)
    return keep_by_group(shapes, scores, groups, lambda *ranked: suppress_poses(*ranked, limit, backend=backend))


def pose_scores(joint_scores: Tensor, box_scores: Tensor) -> Tensor:
    """The box's score times the mean of the joint scores above 0.2, or 0 if there is none."""
    confident = joint_scores > _CONFIDENT_ABOVE
    return box_scores * torch.where(confident, joint_scores, 0.0).sum(1) / confident.sum(1).clamp(min=1)


def oks_shapes(keypoints: Tensor, areas: Tensor, sigmas: tuple[float, ...]) -> Tensor:
    """Float64 rows of the area and then each joint's x, y in units of twice its sigma."""
    keypoints = keypoints.detach().double()
    scaled = keypoints / (2 * constants(keypoints, *sigmas))[:, None]
    return torch.cat([areas.detach().double()[:, None], scaled.flatten(1)], 1)


def _oks(a: Tensor, b: Tensor) -> Tensor:
    """For shapes [D, ...] that broadcast. One joint at a time, so that every device sums in the same order."""
    spread = a[0] + b[0]
    spread = torch.where(spread > 0, spread, torch.finfo(torch.float32).tiny)
    total, shared = torch.zeros_like(spread), torch.zeros_like(spread)
    for x in range(1, len(a), 2):
        squared = (a[x] - b[x]).square_().add_((a[x + 1] - b[x + 1]).square_())
        shared += ~squared.isnan()
        total += squared.div_(spread).neg_().exp_().nan_to_num_(0.0)
    return total / shared.clamp_(min=1)


def _example_shapes(count: int, generator: torch.Generator) -> Tensor:
    shapes = torch.randint(0, 3, (count, 7), generator=generator).double()
    shapes[::5, 3:5], shapes[7, 1:] = torch.nan, torch.nan
    return shapes


def _pair_examples(generator: torch.Generator) -> Examples:
    yield _example_shapes(20, generator), *torch.randint(0, 20, (2, 261), generator=generator)


# The tolerance is for two libraries' exp, which may differ in the last bit.
@twin(_pair_examples, tolerance=1e-14, library_instructions=_INSIDE_EXP)
def paired_oks(shapes: Tensor, first: Tensor, second: Tensor) -> Tensor:
    """The OKS of the rows first[i] and second[i] of `oks_shapes`. The backends may differ on infinite values."""
    columns, size = shapes.T.contiguous(), 1 << 16
    pieces = zip(first.split(size), second.split(size), strict=True)
    return torch.cat([_oks(columns.index_select(1, a), columns.index_select(1, b)) for a, b in pieces])


def _nms_examples(generator: torch.Generator) -> Examples:
    starts, counts = torch.tensor([0, 0, 1, 20]), torch.tensor([0, 1, 17, 40])
    yield _example_shapes(63, generator), starts, counts, 40, torch.tensor([0.71], dtype=torch.float64)


@twin(_nms_examples, library_instructions=_INSIDE_EXP)
def suppress_poses(shapes: Tensor, starts: Tensor, counts: Tensor, largest: int, threshold: Tensor) -> Tensor:
    """`suppress_boxes` for rows of `oks_shapes`."""
    return suppress(shapes, starts, counts, lambda leaders, rows: _oks(leaders, rows) > threshold)


def _soft_nms(shapes: Tensor, scores: Tensor, groups: Tensor, threshold: Tensor, backend: str) -> Tensor:
    """Each round takes the best pose left in every group."""
    count = len(shapes)
    rows, groups = torch.arange(count, device=shapes.device), groups.unique(return_inverse=True)[1]
    waiting = torch.ones_like(rows, dtype=torch.bool)
    for _ in range(_SOFT_SURVIVORS):
        standing = scores.masked_fill(~waiting, -torch.inf)
        best = torch.full_like(scores, -torch.inf).scatter_reduce_(0, groups, standing, "amax")
        contenders = torch.where(standing == best[groups], rows, count - 1)
        leader = torch.full_like(rows, count - 1).scatter_reduce_(0, groups, contenders, "amin")[groups]
        waiting = waiting & (leader != rows)
        decay = (-paired_oks(shapes, leader, rows, backend=backend).square() / threshold).exp()
        scores = torch.where(waiting, scores * decay, scores)
    ranking = by_falling_score(scores)
    return ranking[~waiting[ranking]]


def _pose_examples(generator: torch.Generator) -> Examples:
    targets = example_grid(generator, 20, 3, 3)
    targets[:, :, 2] = torch.randint(0, 2, (20, 3), generator=generator)
    areas, variances = example_grid(generator, 20) + AREA_EPSILON, example_grid(generator, 3) + 0.5
    points, boxes = example_grid(generator, 30, 3, 3), example_grid(generator, 20, 4) / 4
    yield points, targets, boxes, areas, variances, *example_pairs(generator)


@twin(_pose_examples, tolerance=1e-15, library_instructions=("fma.rn.f64",))
def keypoint_similarity(
    points: Tensor, targets: Tensor, boxes: Tensor, areas: Tensor, variances: Tensor, rows: Tensor, objects: Tensor
) -> Tensor:
    """The OKS of points[rows] with targets[objects], both [N, K, 3], given the targets' boxes and positive areas.

    A target with no labelled point is as near as its box, grown by its own size on every side. The backends differ
    on NaN, which the readers refuse.
    """
    centres, flags = torch.split(targets.transpose(1, 2).contiguous(), 2, 1)
    labelled = flags[:, 0] > 0
    bare = ~labelled.any(1, keepdim=True)
    counted = labelled | bare
    # A labelled point is a rectangle without extent, so one formula serves both cases.
    low = torch.where(bare[:, :, None], (boxes[:, :2] - boxes[:, 2:])[:, :, None], centres)
    high = torch.where(bare[:, :, None], (boxes[:, :2] + boxes[:, 2:] * 2)[:, :, None], centres)
    weights, step = counted.double(), _CACHED_PAIRS if rows.device.type == "cpu" else PAIRS_PER_CHUNK // 8

    def summed(pairs: tuple[Tensor, Tensor]) -> Tensor:
        (own, others), sums = pairs, areas.new_zeros(len(pairs[0]))
        point = points.index_select(0, own)[:, :, :2].transpose(1, 2).contiguous()
        below = low.index_select(0, others).sub_(point).clamp_(min=0)
        gap = point.sub_(high.index_select(0, others)).clamp_(min=0).add_(below).square_()
        power = (gap[:, 0] + gap[:, 1]).div_(variances).div_(areas.index_select(0, others)[:, None]).mul_(-0.5)
        closeness = torch.threshold_(power.clamp_(min=_LOWEST_POWER).exp_(), math.exp(_LOWEST_POWER + 1), 0.0)
        for joint in closeness.mul_(weights.index_select(0, others)).unbind(1):  # so the sum has one order everywhere
            sums += joint
        return sums

    parts = zip(rows.split(step), objects.split(step), strict=True)
    total = torch.cat(in_threads(summed, parts, thread_count(rows.device, "torch")))
    return total / counted.sum(1).index_select(0, objects)


def keypoint_bounds(targets: Tensor, boxes: Tensor) -> tuple[Tensor, Tensor]:
    """[2, N] each, on the host: the lowest and highest x, y to which `keypoint_similarity` measures a distance."""
    columns = targets.numpy().T.copy()  # long rows reduce several times as fast
    points = np.where(columns[2] > 0, columns[:2], np.nan)
    low, high = (torch.from_numpy(own.reduce(points, 1)) for own in (np.fmin, np.fmax))
    bare, (corner, size) = low.isnan(), boxes.T.split(2)
    return torch.where(bare, corner - size, low), torch.where(bare, corner + size * 2, high)
