"""Poses in memory, one dict for each frame, as torchvision's Keypoint R-CNN returns them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gpueval.datasets.predictions import as_tensor
from gpueval.errors import DataError, listing
from gpueval.ops.pose_matching import bounds
from gpueval.protocols.posetrack.joints import KNOWN, Skeleton
from gpueval.protocols.posetrack.tables import NO_TRACK, Poses
from gpueval.tables import Table

_JOINT_SCORES = ("keypoints_scores", "keypoint_scores")


@dataclass(frozen=True)
class Candidates(Table):
    """A model's people, before suppression and linking."""

    track: Tensor  # int64, or NO_TRACK
    points: Tensor  # float64 [N, len(KNOWN), 3]: x, y, score; NaN where absent, and infinite where broken
    score: Tensor  # float64
    box: Tensor  # float64 [N, 4]

    @classmethod
    def empty(cls, device: torch.device) -> "Candidates":
        whole = torch.zeros(0, dtype=torch.int64, device=device)
        return cls(whole, whole, whole.double().view(0, len(KNOWN), 3), whole.double(), whole.double().view(0, 4))

    def require_finite(self, names: Sequence[str]) -> None:
        broken = self.points.isinf().flatten(1).any(1) | ~(self.score.isfinite() & self.box.isfinite().all(1))
        if broken.any():
            raise DataError(
                f"Frame {names[int(self.where(broken).frame[0])]}: keypoints, scores or boxes hold NaN or infinity. "
                "Check the weights, and try without autocast or half precision. An absent joint is 0, 0, 0."
            )

    def scored(self, skeleton: Skeleton) -> Poses:
        return Poses.plain(self.frame, self.track, skeleton.scored(self.points))


def mark_broken(points: Tensor) -> Tensor:
    """NaN means absent from here on, so a NaN of the model's becomes infinity, to be reported without a read now."""
    return points.masked_fill(points.isnan(), torch.inf)


def box_around(points: Tensor) -> Tensor:
    """The rectangle around the joints that are present, or zeros."""
    return bounds(points[..., :2]).nan_to_num(0.0, 0.0, 0.0)


def from_pose_dict(output: Any, frame: int, name: str, skeleton: Skeleton, device: torch.device) -> Candidates:
    """One frame's {keypoints, ...}, or its bare keypoints. No host read."""
    fields = {"keypoints": output} if isinstance(output, Tensor | np.ndarray) else output
    if not isinstance(fields, Mapping) or "keypoints" not in fields:
        found = f"the keys {listing(fields)}" if isinstance(fields, Mapping) else f"a {type(fields).__name__}"
        raise DataError(f"Frame {name}: expected a dict with keypoints, but got {found}.")
    keypoints = as_tensor(fields["keypoints"], f"Frame {name}: keypoints").to(device).double()
    if not keypoints.numel():
        return Candidates.empty(device)
    count, slots = len(keypoints) if keypoints.ndim else 0, len(skeleton.names)
    if keypoints.shape[1:] not in ((slots, 2), (slots, 3)):
        raise DataError(
            f"Frame {name}: keypoints must have the shape [N, {slots}, 2 or 3], not {list(keypoints.shape)}. "
            "For other joints, pass joints= (--joints)."
        )

    def column(keys: Sequence[str], *shape: int) -> Tensor | None:
        key = next((key for key in keys if fields.get(key) is not None), None)
        value = None if key is None else as_tensor(fields[key], f"Frame {name}: {key}").to(device)
        if value is not None and value.shape != (count, *shape):
            raise DataError(f"Frame {name}: {key} must have the shape {[count, *shape]}, not {list(value.shape)}.")
        return value

    joint_scores, score = column(_JOINT_SCORES, slots), column(["scores"])
    track, box = column(["track_ids", "track_id"]), column(["boxes"], 4)
    if joint_scores is None and keypoints.shape[2] == 2:
        raise DataError(f"Frame {name}: AP ranks joints by their own scores. Add keypoints_scores or a third column.")
    third = keypoints[..., 2] if joint_scores is None else joint_scores.double()
    points = mark_broken(torch.cat([keypoints[..., :2], third[..., None]], 2))
    absent = ((keypoints if keypoints.shape[2] == 3 else points) == 0).all(2, keepdim=True)
    points = skeleton.known(points.masked_fill_(absent, torch.nan))
    frames = torch.full((count,), frame, device=device)
    return Candidates(
        frames,
        torch.full_like(frames, NO_TRACK) if track is None else track.long(),
        points,
        points.new_ones(count) if score is None else score.double(),
        box_around(points) if box is None else box.double(),
    )
