"""The tables of single-object tracking. Frames are numbered through all sequences."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from gpueval.structures.tables import GroundTruth, Table

TAGS = ("camera_motion", "illum_change", "motion_change", "size_change", "occlusion")

# What a row holds: one of VOT's three markers, or a region of this many numbers.
SKIPPED, STARTED, FAILED, BOX, POLYGON = 0, 1, 2, 4, 8

STAGES = ("loading", "preprocessing", "model", "postprocessing")

_STEADY_ROWS = 30


@dataclass(frozen=True)
class Regions(Table):
    kind: Tensor  # int8
    region: Tensor  # float64 [N, 8]: x, y, w, h and four NaN, or four vertices


@dataclass(frozen=True)
class Targets(Regions):
    """The ground truth: one row for each frame, in order."""

    sequence: Tensor  # int64


@dataclass(frozen=True)
class Tracks(Regions):
    """What a tracker gave. A run's rows are adjacent, in order, and go on to the end of its sequence."""

    run: Tensor  # int64, rising from 0 without gaps
    seconds: Tensor  # float64, NaN where unknown

    def outputs(self, other: "Tracks") -> dict[str, Tensor]:
        """Of each run, a few rows from where the two first differ, since tracking goes on to magnify any rounding."""
        rows, others = self.by_frame(), other.by_frame()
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

    def columns(self) -> dict[str, Tensor]:
        return {name: column for name, column in vars(self).items() if name != "facts"}

    def map(self, change: Callable[[Tensor], Tensor]) -> "TimedTracks":
        return replace(self, facts=self.facts, **{name: change(column) for name, column in self.columns().items()})


@dataclass(frozen=True)
class VideoTruth(GroundTruth[Targets]):
    attributes: dict[str, list[int]] = field(default_factory=dict)  # the numbers of the sequences that have each
    columns: dict[str, Tensor] = field(default_factory=dict)  # VOT's image sizes, and its tags of each frame
