"""The tables of single-object tracking. Frames are numbered through all sequences."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor
from typing_extensions import Self

from gpueval.structures.tables import GroundTruth, Table

TAGS = ("camera_motion", "illum_change", "motion_change", "size_change", "occlusion")

# What a row holds: one of VOT's three markers, or a region of this many numbers.
SKIPPED, STARTED, FAILED, BOX, POLYGON = 0, 1, 2, 4, 8
# A mask, or a polygon that is no quadrilateral. Its `region` is the box around it, and its first row of `points` and
# their count. A polygon's points are its rounded vertices. A mask's are the start and the exclusive end of each
# stretch of pixels in a line, in order, where the pixel x, y is number y * STRIDE + x.
MASK, CONTOUR = 16, 17
FIRST_POINT, POINT_COUNT = 4, 5
STRIDE = 1 << 15

STAGES = ("loading", "preprocessing", "model", "postprocessing")

_STEADY_ROWS = 30


@dataclass(frozen=True)
class Regions(Table):
    kind: Tensor  # int8
    region: Tensor  # float64 [N, 8]: x, y, w, h and four NaN, or four vertices
    points: Tensor | None = field(default=None, kw_only=True)  # int32 [P, 2], and no column

    def columns(self) -> dict[str, Tensor]:
        return {name: own for name, own in vars(self).items() if isinstance(own, Tensor) and name != "points"}

    def map(self, change: Callable[[Tensor], Tensor]) -> Self:
        changed: dict[str, Any] = {name: change(column) for name, column in self.columns().items()}
        return replace(self, **changed)

    def to(self, device: torch.device | str) -> Self:
        return replace(super().to(device), points=None if self.points is None else self.points.to(device))


@dataclass(frozen=True)
class Targets(Regions):
    """The ground truth: one row for each frame, in order."""

    sequence: Tensor  # int64


@dataclass(frozen=True)
class Tracks(Regions):
    """What a tracker gave. A run's rows are adjacent, in order, and go on to an end of its sequence."""

    run: Tensor  # int64, rising from 0 without gaps
    seconds: Tensor  # float64, NaN where unknown
    confidence: Tensor | None = field(default=None, kw_only=True)  # float64, for long-term tracking

    def outputs(self, other: "Tracks") -> dict[str, Tensor]:
        """Of each run, a few rows from where the two first differ, since tracking goes on to magnify any rounding."""
        rows, others = (own.where(own.kind >= SKIPPED).by_frame() for own in (self, other))
        firsts = rows.first_rows()

        def count_in_run(flags: Tensor) -> Tensor:
            total = flags.cumsum(0)
            return total - (total - flags.long())[firsts]

        differs = (rows.region.nan_to_num() != others.region.nan_to_num()).any(1) | (rows.kind != others.kind)
        since = count_in_run(count_in_run(differs) > 0)
        steady = rows.where((since > 0) & (since <= _STEADY_ROWS))
        return {"frame": steady.frame, "kind": steady.kind, "region": steady.region}

    def first_rows(self) -> Tensor:
        """For each row, the row at which its run begins."""
        return torch.searchsorted(self.run, self.run)


@dataclass(frozen=True)
class TimedTracks(Tracks):
    """With what only running the tracker can tell."""

    stages: Tensor  # float32 [N, 4]: the seconds in each of STAGES, NaN where unknown
    facts: dict[str, object]  # JSON values for the evidence, and no column


@dataclass(frozen=True)
class VideoTruth(GroundTruth[Targets]):
    attributes: dict[str, list[int]] = field(default_factory=dict)  # the numbers of the sequences that have each
    columns: dict[str, Tensor] = field(default_factory=dict)  # such as the image sizes, and flags by frame
