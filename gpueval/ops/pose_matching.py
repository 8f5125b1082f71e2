"""PoseTrack's matching: joints in ignore regions, head-normalised distances, and the assignment of whole poses."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from gpueval.ops import groups
from gpueval.ops.backend import Examples, twin
from gpueval.ops.groups import chunked_pairs


def lengths(vectors: Tensor) -> Tensor:
    """Of [..., 2] vectors. torch's square root on a CPU may be off in the last bit, and so decide a tie."""
    squares = vectors.square()
    sums = squares[..., 0] + squares[..., 1]
    return torch.from_numpy(np.sqrt(sums.numpy())) if sums.is_cpu else sums.sqrt_()


def bounds(points: Tensor) -> Tensor:
    """x1, y1, x2, y2 around each row of [N, J, 2] points that are not NaN. Without any, the box is inside out."""
    low, high = (points.masked_fill(points.isnan(), far) for far in (torch.inf, -torch.inf))
    return torch.cat([low.amin(1), high.amax(1)], 1)


def pairs_by_joint(points: Tensor, starts: Tensor, counts: Tensor, zones: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """`chunked_pairs` in pieces small enough to spread each pair over its joints.

    Where there are many, those are left out whose row of `points` lies clear of the member's box in `zones`.
    """
    size, boxes = max(groups.PAIRS_PER_CHUNK // (4 * points.shape[1]), 1), bounds(points)
    for rows, members in groups.chunked_pairs(starts, counts):
        if len(rows) > size:
            own, zone = boxes.index_select(0, rows).T, zones.index_select(0, members).T
            meeting = (own[0] <= zone[2]) & (own[1] <= zone[3]) & (own[2] >= zone[0]) & (own[3] >= zone[1])
            kept = meeting.nonzero()[:, 0]
            rows, members = rows[kept], members[kept]
        yield from zip(rows.split(size), members.split(size), strict=True)


def _near_examples(generator: torch.Generator) -> Examples:
    poses, targets = (torch.randint(0, 9, (count, 15, 2), generator=generator).double() for count in (21, 9))
    poses[::2, 3], targets[::3, 7] = torch.nan, torch.nan
    sizes = torch.tensor([10, 6, 0, 2, 8, torch.nan, 4, 10, 7.3], dtype=torch.float64)
    starts, counts = (torch.randint(0, end, (21,), generator=generator) for end in (6, 5))
    for most in (10_000, 50):
        yield poses, targets, sizes, starts, counts, torch.tensor([0.5], dtype=torch.float64), most


@twin(_near_examples)
def near_joints(
    poses: Tensor, targets: Tensor, sizes: Tensor, starts: Tensor, counts: Tensor, limit: Tensor, most: int
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Every pose, target, joint and distance, in that order, where the distance over the target's size is <= `limit`.

    Poses and targets are float64 [N, J, 2], with NaN for an absent joint. Each pose meets its `counts` targets
    from `starts` on. The list ends after `most` rows.
    """
    left, found = most, [(starts[:0], starts[:0], starts[:0], sizes[:0])]
    margins = (1.001 * limit * sizes)[:, None].expand(-1, 2)  # a little wide, so that rounding loses no pair
    for rows, members in pairs_by_joint(poses, starts, counts, bounds(targets) + torch.cat([-margins, margins], 1)):
        offsets = poses.index_select(0, rows).sub_(targets.index_select(0, members))
        distance = lengths(offsets).div_(sizes[members, None])
        pair, joint = (distance <= limit).nonzero(as_tuple=True)
        pair, joint = pair[:left], joint[:left]
        distance = distance.flatten().index_select(0, pair * poses.shape[1] + joint)
        found.append((rows.index_select(0, pair), members.index_select(0, pair), joint, distance))
        if not (left := left - len(pair)):
            break
    pose, target, joint, distance = (torch.cat(column) for column in zip(*found, strict=True))
    return pose, target, joint, distance


def _assignment_examples(generator: torch.Generator) -> Examples:
    pose_frames, target_frames = (torch.randint(0, 40, (count,), generator=generator).sort()[0] for count in (150, 140))
    near = (pose_frames[:, None] == target_frames)[:, :, None] & (torch.rand(150, 140, 3, generator=generator) < 0.4)
    pose, target, _ = near.nonzero(as_tuple=True)
    close = torch.rand(len(pose), generator=generator) < 0.8
    yield pose, target, close, torch.randint(3, 7, (140,), generator=generator), pose_frames, target_frames


@twin(_assignment_examples)
def assign_poses(
    pose: Tensor, target: Tensor, close: Tensor, joints: Tensor, pose_frames: Tensor, target_frames: Tensor
) -> Tensor:
    """The pose that each target gets, or -1, from the rows of `near_joints` that are `close`.

    PCK is a pair's close joints over the target's `joints`. A pose keeps its best target, and a target takes the
    best pose that kept it; both take the first on ties. The frames of both sides must be sorted.
    """
    poses, targets = len(pose_frames), len(target_frames)
    pairs = pose * targets + target
    runs = (pairs.diff(prepend=pairs[:1]) != 0).cumsum(0)  # the rows of a pair lie together
    hits = torch.zeros_like(runs).index_add_(0, runs, close.long()).index_select(0, runs)
    pck = hits.double() / joints.index_select(0, target)

    def first_best(values: Tensor, choosers: Tensor, count: int, options: Tensor) -> Tensor:
        none = poses + targets
        best = values.new_zeros(count).scatter_reduce_(0, choosers, values, "amax")
        options = torch.where((values == best.index_select(0, choosers)) & (values > 0), options, none)
        chosen = options.new_full((count,), none).scatter_reduce_(0, choosers, options, "amin")
        return chosen.masked_fill_(chosen == none, -1)

    kept = first_best(pck, pose, poses, target).index_select(0, pose) == target
    return first_best(pck * kept, target, targets, pose)


def _examples(generator: torch.Generator) -> Examples:
    # On so coarse a grid many points lie on an edge or a corner, and the polygons cross themselves.
    points, corners = (torch.randint(0, 7, shape, generator=generator).double() / 3 for shape in ((61, 5, 2), (19, 2)))
    points[::7, 1] = torch.nan
    starts, counts = (torch.randint(0, end, (61,), generator=generator) for end in (3, 4))
    yield points, starts, counts, torch.tensor([0, 3, 3, 10, 14, 19]), corners


@twin(_examples)
def inside_polygons(points: Tensor, starts: Tensor, counts: Tensor, offsets: Tensor, corners: Tensor) -> Tensor:
    """Which of [N, J, 2] points are strictly inside any of their row's `counts` polygons from `starts` on.

    Polygon p has the corners from offsets[p] up to offsets[p + 1]. The even-odd rule holds in each polygon.
    Edges, corners and NaN points are outside. The backends may differ on infinite values, which the readers refuse.
    """
    sides = offsets.diff()
    owner = torch.repeat_interleave(sides, output_size=len(corners))
    following = torch.arange(1, len(corners) + 1, device=points.device)
    edges = torch.cat([corners, corners[torch.where(following == offsets[owner + 1], offsets[owner], following)]], 1)
    places, blank = owner[:, None, None].expand(-1, 1, 2), corners.new_zeros(len(sides), 1, 2)
    low, high = (blank.scatter_reduce(0, places, corners[:, None], how, include_self=False) for how in ("amin", "amax"))

    joints = points.shape[1]
    found = starts.new_zeros(len(points) * joints)
    for rows, polygons in pairs_by_joint(points, starts, counts, torch.cat([low, high], 2)[:, 0]):
        own = points.index_select(0, rows)
        pair, joint = ((own > low[polygons]) & (own < high[polygons])).all(2).nonzero(as_tuple=True)
        polygons = polygons[pair]
        inside = _encloses(own[pair, joint], offsets[polygons], sides[polygons], edges)
        found.index_add_(0, rows[pair] * joints + joint, inside.long())
    return found.view(len(points), joints) > 0


def _encloses(points: Tensor, starts: Tensor, counts: Tensor, edges: Tensor) -> Tensor:
    crossings, touches = torch.zeros_like(starts), torch.zeros_like(starts)
    for rows, members in chunked_pairs(starts, counts):
        x, y = points.index_select(0, rows).T
        ax, ay, bx, by = edges.index_select(0, members).T
        ax, ay, bx, by = ax - x, ay - y, bx - x, by - y
        turn = ax * by - ay * bx
        crossings.index_add_(0, rows, (((ay > 0) != (by > 0)) & ((turn > 0) == (by > 0))).long())
        touches.index_add_(0, rows, ((turn == 0) & (ax * bx + ay * by <= 0)).long())
    return (crossings % 2 == 1) & (touches == 0)
