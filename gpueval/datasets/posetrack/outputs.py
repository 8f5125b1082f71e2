"""Poses in memory, one dict for each frame, as torchvision's Keypoint R-CNN returns them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gpueval.datasets.predictions import BOXES, Field, as_tensor, dict_columns
from gpueval.errors import DataError, listing
from gpueval.ops.pose_matching import bounds
from gpueval.structures.joints import KNOWN, Skeleton
from gpueval.structures.poses import NO_TRACK, Poses
from gpueval.structures.tables import Table

_SYNONYMS = {"keypoint_scores": "keypoints_scores", "track_id": "track_ids"}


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

    def outputs(self, other: "Candidates") -> dict[str, Tensor]:
        """Without the track ids, which may count on from the sequence before."""
        return {name: column for name, column in self.columns().items() if name != "track"}

    def broken(self) -> Tensor:
        return self.points.isinf().flatten(1).any(1) | ~(self.score.isfinite() & self.box.isfinite().all(1))

    def require_finite(self, names: Sequence[str]) -> None:
        if (broken := self.broken()).any():
            raise DataError(
                f"Frame {names[int(self.where(broken).frame[0])]}: keypoints, scores or boxes hold NaN or infinity, "
                "or a track id is no whole number. Check the weights, and try without autocast or half precision. "
                "An absent joint is 0, 0, 0."
            )

    def scored(self, skeleton: Skeleton) -> Poses:
        return Poses.plain(self.frame, self.track, skeleton.scored(self.points))


def mark_broken(points: Tensor) -> Tensor:
    """NaN means absent from here on, so a NaN of the model's becomes infinity, to be reported without a read now."""
    return points.masked_fill(points.isnan(), torch.inf)


def box_around(points: Tensor) -> Tensor:
    """The rectangle around the joints that are present, or zeros."""
    return bounds(points[..., :2]).nan_to_num(0.0, 0.0, 0.0)


def from_pose_dicts(
    outputs: Sequence[object], frames: Sequence[int], names: Sequence[str], skeleton: Skeleton, device: torch.device
) -> Candidates:
    """One {keypoints, ...}, or bare keypoints, for each of `frames`. No host read, and no launch for each frame."""
    given = ((frame, _fields(output, f"Frame {names[frame]}")) for frame, output in zip(frames, outputs, strict=True))
    peopled = {frame: fields for frame, fields in given if fields["keypoints"].numel()}
    if not peopled:
        return Candidates.empty(device)
    dicts, places, slots = list(peopled.values()), [f"Frame {names[frame]}" for frame in peopled], len(skeleton.names)
    if (shape := dicts[0]["keypoints"].shape)[1:] not in ((slots, 2), (slots, 3)):
        raise DataError(
            f"{places[0]}: keypoints must have the shape [N, {slots}, 2 or 3], not {list(shape)}. "
            "For other joints, pass joints= (--joints)."
        )
    keys = set().union(*dicts)
    if shape[2] == 2 and "keypoints_scores" not in keys:
        raise DataError(f"{places[0]}: AP ranks joints by their own scores. Add keypoints_scores or a third column.")
    optional = Field("keypoints_scores", (slots,)), BOXES, Field("scores", (), 1), Field("track_ids", (), NO_TRACK)
    fields = [Field("keypoints", (slots, shape[2])), *(field for field in optional if field.key in keys)]
    frame, *values = dict_columns(dicts, fields, list(peopled), places, device)
    columns = {field.key: column for field, column in zip(fields, values, strict=True)}

    points = keypoints = columns["keypoints"]
    if "keypoints_scores" in columns:
        points = torch.cat([keypoints[..., :2], columns["keypoints_scores"][..., None]], 2)
    absent = ((keypoints if shape[2] == 3 else points) == 0).all(2, keepdim=True)
    points = skeleton.known(mark_broken(points).masked_fill_(absent, torch.nan))
    score, track = columns["scores"] if "scores" in keys else points.new_ones(len(frame)), columns.get("track_ids")
    if track is not None:
        score = score.masked_fill(track.frac() != 0, torch.nan)  # reported by `require_finite`
    track = torch.full_like(frame, NO_TRACK) if track is None else track.long()
    return Candidates(frame, track, points, score, columns["boxes"] if "boxes" in keys else box_around(points))


def _fields(output: Any, place: str) -> dict[str, Any]:
    fields = {"keypoints": output} if isinstance(output, Tensor | np.ndarray) else output
    if not isinstance(fields, Mapping) or fields.get("keypoints") is None:
        found = f"the keys {listing(fields)}" if isinstance(fields, Mapping) else f"a {type(fields).__name__}"
        raise DataError(f"{place}: expected a dict with keypoints, but got {found}.")
    fields = {_SYNONYMS.get(key, key): value for key, value in fields.items() if value is not None}
    return fields | {"keypoints": as_tensor(fields["keypoints"], f"{place}: keypoints")}
