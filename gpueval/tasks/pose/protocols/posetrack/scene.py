"""Clean-up and distances, over all frames at once. Nothing is deleted: each set of rules is a set of masks."""

from dataclasses import dataclass

import torch
from torch import Tensor

from gpueval.errors import DataError
from gpueval.ops.arguments import constants
from gpueval.ops.groups import group_offsets
from gpueval.ops.pose_matching import inside_polygons, lengths, near_joints
from gpueval.structures.joints import COUNT
from gpueval.structures.poses import Poses, Truth
from gpueval.structures.scores import Array

CLOSE = 0.5  # in head sizes
REACH = 0.5001  # where the kit's similarity falls to 0
MOST_NEAR_PAIRS, _MORE_FOR_EACH_POSE = 5_000_000, 100  # real data has about 15 for each pose


@dataclass(frozen=True)
class Kept:
    """What a set of rules leaves of the ground truth or of the predictions."""

    people: Tensor  # bool [N]
    joints: Tensor  # bool [N, 15]
    per_frame: Tensor  # how many people


@dataclass(frozen=True)
class View:
    """The scene under one set of rules."""

    frames: Tensor  # bool
    truth: Kept
    poses: Kept
    near: Tensor  # bool: the scene's near pairs whose joints are both kept
    headless: Tensor  # bool: the frames in which a needed head box is missing


@dataclass(frozen=True)
class Scene:
    """Both sides without their ignored joints, and every pair of like joints within `REACH`."""

    truth: Truth
    people: Poses
    poses: Poses
    head_sizes: Tensor
    pose: Tensor
    person: Tensor
    joint: Tensor
    distance: Tensor

    @classmethod
    def measure(cls, poses: Poses, truth: Truth, backend: str) -> "Scene":
        frames = truth.frames
        scored = frames.labelled | frames.peopled
        people, poses = _without_ignored(truth, poses, scored, backend)
        sizes = 0.6 * lengths(truth.people.head[:, 2:] - truth.people.head[:, :2])
        offsets = group_offsets(people.frame, len(frames))
        ranges = offsets[poses.frame], offsets.diff()[poses.frame]
        places = poses.points[..., :2].contiguous(), people.points[..., :2].contiguous()
        most = MOST_NEAR_PAIRS + _MORE_FOR_EACH_POSE * len(poses)
        near = near_joints(*places, sizes, *ranges, constants(sizes, REACH), most + 1, backend=backend)
        if len(near[0]) > most:
            raise DataError(
                f"Over {most:,} pairs of a predicted and a labelled joint lie within half a head size, above all in "
                f"frame {truth.names[int(poses.frame[near[0]].bincount().argmax())]}. Apply NMS or a score threshold "
                "first, and check the head boxes."
            )
        return cls(truth, people, poses, sizes, *near)

    def view(self, kit: bool, least_score: float | None = None) -> View:
        """By poseval's rules or the PoseTrack21 kit's, optionally without the predicted joints below a score."""
        frames = self.truth.frames.labelled if kit else self.truth.frames.peopled
        truth, poses = self._kept(self.people, frames, kit, None), self._kept(self.poses, frames, kit, least_score)
        near = truth.joints.take(self.person * COUNT + self.joint) & poses.joints.take(self.pose * COUNT + self.joint)
        headless = self._per_frame(self.people, truth.people & self.head_sizes.isnan()) * poses.per_frame > 0
        return View(frames, truth, poses, near, headless)

    def require_heads(self, headless: Array) -> None:
        if headless.any():
            raise DataError(
                f"Frame {self.truth.names[int(headless.argmax())]}: a ground-truth person has no head box "
                "(bbox_head, or x1, y1, x2, y2), which distances are measured by. Add it, or remove the person."
            )

    def _kept(self, side: Poses, frames: Tensor, kit: bool, least_score: float | None) -> Kept:
        x, y, score = (side.points if kit else _with_spare(side)).unbind(2)
        if kit:
            joints, anything = (x > 0) & (y > 0), (x > 0) | (y > 0)
        else:
            anything = ~x.isnan()
            joints = anything[:, :COUNT]
        if least_score is not None:
            joints, anything = joints & (score[:, :COUNT] >= least_score), anything & (score >= least_score)
        # Only a frame with ignore regions drops its people who have no point left.
        people = frames[side.frame] & (anything.any(1) | (self.truth.frames.polygons[side.frame] == 0))
        return Kept(people, joints & people[:, None], self._per_frame(side, people))

    def _per_frame(self, side: Poses, flags: Tensor) -> Tensor:
        return side.frame.new_zeros(len(self.truth.frames)).index_add_(0, side.frame, flags.long())


def to_host(*tensors: Tensor) -> list[Array]:
    """The tensors as arrays, in one copy and so for one wait on the device."""
    # Wide types go first, which keeps every array aligned.
    order = sorted(range(len(tensors)), key=lambda place: -tensors[place].element_size())
    # An empty or one-element tensor may have any stride, which a view as bytes refuses.
    flat = (tensors[place].contiguous() for place in order)
    raw = [tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8) for tensor in flat]
    parts = dict(zip(order, torch.cat(raw).cpu().split([len(part) for part in raw]), strict=True))
    return [parts[place].view(tensor.dtype).view(tensor.shape).numpy() for place, tensor in enumerate(tensors)]


def _with_spare(side: Poses) -> Tensor:
    return torch.cat([side.points, side.spare[..., :3]], 1) if side.spare.shape[1] else side.points


def _without_ignored(truth: Truth, poses: Poses, scored: Tensor, backend: str) -> tuple[Poses, Poses]:
    if not len(truth.corners):
        return truth.people, poses
    sides = truth.people, poses
    places = [_with_spare(side)[..., :2] for side in sides]
    slots = max(place.shape[1] for place in places)
    points = torch.cat([torch.nn.functional.pad(p, (0, 0, 0, slots - p.shape[1]), value=torch.nan) for p in places])
    frame = torch.cat([side.frame for side in sides])
    ranges = truth.frames.first_polygon[frame], (truth.frames.polygons * scored)[frame]
    inside = inside_polygons(points, *ranges, truth.polygon_offsets, truth.corners, backend=backend)
    return _erased(truth.people, inside[: len(truth.people)]), _erased(poses, inside[len(truth.people) :])


def _erased(side: Poses, inside: Tensor) -> Poses:
    points = side.points.masked_fill(inside[:, :COUNT, None], torch.nan)
    spare = side.spare.masked_fill(inside[:, COUNT : COUNT + side.spare.shape[1], None], torch.nan)
    # poseval takes the first point of an id that is left, so a repeat stands in for an ignored one.
    for point in spare.unbind(1):
        vacant = (point[:, 3:] == torch.arange(COUNT, device=side.device)) & points[..., 0].isnan()
        points = torch.where(vacant[..., None], point[:, None, :3], points)
    return Poses(side.frame, side.track, points, spare)
