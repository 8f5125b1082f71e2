"""PoseTrack's matching: joints in ignore regions, head-normalised distances, and the assignment of whole poses."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from gpueval.kernels.launch import kernel, launch, program_rows


@kernel
def _near_joints(
    poses: tl.tensor,
    targets: tl.tensor,
    sizes: tl.tensor,
    starts: tl.tensor,
    counts: tl.tensor,
    limit: tl.tensor,
    places: tl.tensor,
    pose_out: tl.tensor,
    target_out: tl.tensor,
    joint_out: tl.tensor,
    distance_out: tl.tensor,
    count: tl.tensor,
    joints: tl.tensor,
    length: tl.tensor,
    LIST: tl.constexpr,
    BLOCK: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """Counts each pose's near joints into `places`, or with `LIST` writes them out from those places on."""
    rows = program_rows(BLOCK)
    real = rows < count
    joint = tl.arange(0, LANES)[None, :]
    own = real[:, None] & (joint < joints)
    x = tl.load(poses + (rows[:, None] * joints + joint) * 2, own, 0.0)
    y = tl.load(poses + (rows[:, None] * joints + joint) * 2 + 1, own, 0.0)
    start = tl.load(starts + rows, real, 0)
    candidates = tl.load(counts + rows, real, 0)
    reach = tl.load(limit)
    if LIST:
        place = tl.load(places + rows, real, 0)
    else:
        place = tl.zeros([BLOCK], tl.int64)
    for step in range(tl.max(candidates)):
        target = (start + step)[:, None]
        active = (step < candidates)[:, None]
        dx = x - tl.load(targets + (target * joints + joint) * 2, own & active, 0.0)
        dy = y - tl.load(targets + (target * joints + joint) * 2 + 1, own & active, 0.0)
        size = tl.load(sizes + target, active, 0.0)
        distance = tl.sqrt(dx * dx + dy * dy) / tl.where(size > 0, size, 1.0)
        near = own & (size > 0) & (distance <= reach)
        if LIST:
            slots = place[:, None] + tl.cumsum(near.to(tl.int32), 1) - 1
            listed = near & (slots < length)
            tl.store(pose_out + slots, rows[:, None], listed)
            tl.store(target_out + slots, target, listed)
            tl.store(joint_out + slots, joint.to(tl.int64), listed)
            tl.store(distance_out + slots, distance, listed)
        place += tl.sum(near.to(tl.int32), 1)
    if not LIST:
        tl.store(places + rows, place, real)


def near_joints(
    poses: Tensor, targets: Tensor, sizes: Tensor, starts: Tensor, counts: Tensor, limit: Tensor, most: int
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    (count, joints, _), block = poses.shape, 16

    def run(places: Tensor, length: int, listing: bool) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        out = starts.new_empty(length), starts.new_empty(length), starts.new_empty(length), sizes.new_empty(length)
        arguments = (poses, targets, sizes, starts, counts, limit, places, *out, count, joints, length)
        constants = {"LIST": listing, "BLOCK": block, "LANES": triton.next_power_of_2(joints)}
        launch(_near_joints, triton.cdiv(count, block), *arguments, **constants)
        return out

    # Measuring twice is cheaper than storing all pairs, of which few are near.
    found = starts.new_zeros(count)
    run(found, 0, listing=False)
    return run(found.cumsum(0) - found, min(int(found.sum()), most), listing=True)


@kernel
def _keep_best_target(
    offsets: tl.tensor,
    targets: tl.tensor,
    close: tl.tensor,
    joints: tl.tensor,
    choice_out: tl.tensor,
    pck_out: tl.tensor,
    count: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    rows = program_rows(BLOCK)
    real = rows < count
    start = tl.load(offsets + rows, real, 0)
    length = tl.load(offsets + rows + 1, real, 0) - start
    best = tl.zeros([BLOCK], tl.float64)
    choice = tl.full([BLOCK], -1, tl.int64)
    previous = tl.full([BLOCK], -1, tl.int64)
    hits = tl.zeros([BLOCK], tl.int32)
    for step in range(tl.max(length)):
        active = step < length
        target = tl.load(targets + start + step, active, -1)
        hits = tl.where(target == previous, hits, 0) + tl.load(close + start + step, active, 0).to(tl.int32)
        pck = hits.to(tl.float64) / tl.load(joints + target, active, 1).to(tl.float64)
        better = active & (pck > best)
        best = tl.where(better, pck, best)
        choice = tl.where(better, target, choice)
        previous = target
    tl.store(choice_out + rows, choice, real)
    tl.store(pck_out + rows, best, real)


@kernel
def _take_best_pose(
    starts: tl.tensor,
    ends: tl.tensor,
    choices: tl.tensor,
    pcks: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    rows = program_rows(BLOCK)
    real = rows < count
    start = tl.load(starts + rows, real, 0)
    length = tl.load(ends + rows, real, 0) - start
    best = tl.zeros([BLOCK], tl.float64)
    winner = tl.full([BLOCK], -1, tl.int64)
    for step in range(tl.max(length)):
        pck = tl.load(pcks + start + step, tl.load(choices + start + step, step < length, -1) == rows, 0.0)
        winner = tl.where(pck > best, start + step, winner)
        best = tl.maximum(pck, best)
    tl.store(out + rows, winner, real)


def assign_poses(
    pose: Tensor, target: Tensor, close: Tensor, joints: Tensor, pose_frames: Tensor, target_frames: Tensor
) -> Tensor:
    poses, targets, block = len(pose_frames), len(target_frames), 128
    offsets = torch.searchsorted(pose, torch.arange(poses + 1, device=pose.device))
    choices, pcks, winners = pose.new_empty(poses), pose.new_empty(poses, dtype=torch.float64), pose.new_empty(targets)
    arguments = (offsets, target, close.view(torch.int8), joints, choices, pcks, poses)
    launch(_keep_best_target, triton.cdiv(poses, block), *arguments, BLOCK=block)
    starts, ends = (torch.searchsorted(pose_frames, target_frames, right=right) for right in (False, True))
    launch(_take_best_pose, triton.cdiv(targets, block), starts, ends, choices, pcks, winners, targets, BLOCK=block)
    return winners


@kernel
def _inside_polygons(
    points: tl.tensor,
    starts: tl.tensor,
    counts: tl.tensor,
    offsets: tl.tensor,
    corners: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    joints: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    rows = program_rows(BLOCK)
    real = rows < count
    x = tl.load(points + rows * 2, real, 0.0)
    y = tl.load(points + rows * 2 + 1, real, 0.0)
    start = tl.load(starts + rows // joints, real, 0)
    polygons = tl.load(counts + rows // joints, real & (x == x), 0)
    found = tl.zeros([BLOCK], tl.int32)
    for polygon in range(tl.max(polygons)):
        first = tl.load(offsets + start + polygon, polygon < polygons, 0)
        sides = tl.load(offsets + start + polygon + 1, polygon < polygons, 0) - first
        ax = tl.load(corners + (first + sides - 1) * 2, sides > 0, 0.0) - x
        ay = tl.load(corners + (first + sides - 1) * 2 + 1, sides > 0, 0.0) - y
        odd = tl.zeros([BLOCK], tl.int32)
        touches = tl.zeros([BLOCK], tl.int32)
        for side in range(tl.max(sides)):
            active = side < sides
            bx = tl.load(corners + (first + side) * 2, active, 0.0) - x
            by = tl.load(corners + (first + side) * 2 + 1, active, 0.0) - y
            turn = ax * by - ay * bx
            odd ^= (active & ((ay > 0) != (by > 0)) & ((turn > 0) == (by > 0))).to(tl.int32)
            touches |= (active & (turn == 0) & (ax * bx + ay * by <= 0)).to(tl.int32)
            ax, ay = bx, by
        found |= odd & (1 - touches)
    tl.store(out + rows, found.to(tl.int8), real)


def inside_polygons(points: Tensor, starts: Tensor, counts: Tensor, offsets: Tensor, corners: Tensor) -> Tensor:
    out, block = points.new_empty(points.shape[:2], dtype=torch.int8), 256
    arguments = (points, starts, counts, offsets, corners, out, out.numel(), points.shape[1])
    launch(_inside_polygons, triton.cdiv(out.numel(), block), *arguments, BLOCK=block)
    return out.view(torch.bool)
