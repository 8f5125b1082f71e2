"""Head-normalised distances between the joints of a frame, and PoseTrack's assignment of whole poses."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from gpueval.ops import groups
from gpueval.ops.backend import twin


def pairs_by_joint(starts: Tensor, counts: Tensor, joints: int) -> Iterator[tuple[Tensor, Tensor]]:
    """`chunked_pairs` in pieces small enough to spread each pair over its joints."""
    size = max(groups.PAIRS_PER_CHUNK // (4 * joints), 1)
    for rows, members in groups.chunked_pairs(starts, counts):
        yield from zip(rows.split(size), members.split(size), strict=True)


def _near_examples(generator: torch.Generator) -> Iterator[tuple[Any, ...]]:
    poses, targets = (torch.randint(0, 9, (count, 15, 2), generator=generator).double() for count in (21, 9))
    poses[::2, 3], targets[::3, 7] = torch.nan, torch.nan
    sizes = torch.tensor([10, 6, 0, 2, 8, torch.nan, 4, 10, 7.3], dtype=torch.float64)
    starts, counts = (torch.randint(0, end, (21,), generator=generator) for end in (6, 5))
    yield poses, targets, sizes, starts, counts, torch.tensor([0.5], dtype=torch.float64)


# The tolerance is for torch's square root on a CPU, which may be off in the last bit.
@twin("pose_matching", _near_examples, tolerance=1e-15)
def near_joints(
    poses: Tensor, targets: Tensor, sizes: Tensor, starts: Tensor, counts: Tensor, limit: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Every pose, target, joint and distance, in that order, where the distance over the target's size is <= `limit`.

    Poses and targets are float64 [N, J, 2], with NaN for an absent joint. Each pose meets its `counts` targets
    from `starts` on.
    """
    found = [(starts[:0], starts[:0], starts[:0], sizes[:0])]
    for rows, members in pairs_by_joint(starts, counts, poses.shape[1]):
        squares = poses.index_select(0, rows).sub_(targets.index_select(0, members)).square_()
        distance = (squares[..., 0] + squares[..., 1]).sqrt_().div_(sizes[members, None])
        pair, joint = (distance <= limit).nonzero(as_tuple=True)
        found.append((rows[pair], members[pair], joint, distance[pair, joint]))
    pose, target, joint, distance = (torch.cat(column) for column in zip(*found, strict=True))
    return pose, target, joint, distance


def _assignment_examples(generator: torch.Generator) -> Iterator[tuple[Any, ...]]:
    pose_frames, target_frames = (torch.randint(0, 40, (count,), generator=generator).sort()[0] for count in (150, 140))
    near = (pose_frames[:, None] == target_frames)[:, :, None] & (torch.rand(150, 140, 3, generator=generator) < 0.4)
    pose, target, _ = near.nonzero(as_tuple=True)
    close = torch.rand(len(pose), generator=generator) < 0.8
    yield pose, target, close, torch.randint(3, 7, (140,), generator=generator), pose_frames, target_frames


@twin("pose_matching", _assignment_examples)
def assign_poses(
    pose: Tensor, target: Tensor, close: Tensor, joints: Tensor, pose_frames: Tensor, target_frames: Tensor
) -> Tensor:
    """The pose that each target gets, or -1, from the rows of `near_joints` that are `close`.

    PCK is a pair's close joints over the target's `joints`. A pose keeps its best target, and a target takes the
    best pose that kept it; both take the first on ties. The frames of both sides must be sorted.
    """
    poses, targets = len(pose_frames), len(target_frames)
    pairs = pose * targets + target
    totals = torch.nn.functional.pad(close.cumsum(0), (1, 0))
    hits = totals[torch.searchsorted(pairs, pairs, right=True)] - totals[torch.searchsorted(pairs, pairs)]
    pck = hits.double() / joints[target]

    def first_best(values: Tensor, choosers: Tensor, count: int, options: Tensor) -> Tensor:
        none = poses + targets
        best = values.new_zeros(count).scatter_reduce_(0, choosers, values, "amax")
        options = torch.where((values == best[choosers]) & (values > 0), options, none)
        chosen = options.new_full((count,), none).scatter_reduce_(0, choosers, options, "amin")
        return chosen.masked_fill_(chosen == none, -1)

    kept = first_best(pck, pose, poses, target)[pose] == target
    return first_best(pck * kept, target, targets, pose)
