"""Poses as flat tables. Rows are sorted by frame, and keep their file order within one."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from gpueval.structures.joints import COUNT
from gpueval.structures.tables import Table

NO_TRACK = -(2**63)
NO_SCORE = -9999.0


@dataclass(frozen=True)
class Poses(Table):
    track: Tensor  # int64, or NO_TRACK
    points: Tensor  # float64 [N, 15, 3]: x, y, score; NaN where the joint is absent
    # float64 [N, S, 4]: x, y, score, id of the 2017 points whose id is repeated or unscored. S is nearly always 0.
    spare: Tensor

    @classmethod
    def plain(cls, frame: Tensor, track: Tensor, points: Tensor) -> "Poses":
        return Poses(frame, track, points, points.new_zeros(len(points), 0, 4))

    @classmethod
    def empty(cls, device: torch.device | str) -> "Poses":
        whole = torch.zeros(0, dtype=torch.int64, device=device)
        return cls.plain(whole, whole, whole.double().view(0, COUNT, 3))


@dataclass(frozen=True)
class People(Poses):
    """Ground truth. The boxes are x1, y1, x2, y2 in float64, and NaN where the file has none."""

    head: Tensor
    box: Tensor


@dataclass(frozen=True)
class Frames(Table):
    sequence: Tensor  # int64, sorted
    labelled: Tensor  # bool: `is_labeled`
    peopled: Tensor  # bool: the ground truth lists a person, if only one without joints
    first_polygon: Tensor  # int64
    polygons: Tensor  # int64: how many ignore regions the frame has


@dataclass(frozen=True)
class Truth:
    names: Sequence[str]  # what messages call each frame
    frames: Frames
    people: People
    polygon_offsets: Tensor  # polygon p has the corners from the p-th up to the next
    corners: Tensor  # float64 [V, 2]

    def __len__(self) -> int:
        return len(self.people)

    def to(self, device: torch.device | str) -> "Truth":
        polygons = self.polygon_offsets.to(device), self.corners.to(device)
        return Truth(self.names, self.frames.to(device), self.people.to(device), *polygons)

    def only(self, chosen: Tensor) -> "Truth":
        """With no labels outside a mask of frames."""
        frames = replace(self.frames, labelled=self.frames.labelled & chosen, peopled=self.frames.peopled & chosen)
        return replace(self, frames=frames, people=self.people.where(chosen[self.people.frame]))
