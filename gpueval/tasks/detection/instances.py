"""A model's boxes, masks and keypoints in one table, so that one run serves a benchmark for each."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from gpueval.datasets.coco.outputs import MaskLines
from gpueval.structures.coco import scored_poses
from gpueval.structures.tables import Detections, Table


@dataclass(frozen=True)
class Instances(MaskLines):
    """Each line of a mask repeats its detection's box and keypoints. An output that nobody asked for has no width."""

    box: Tensor
    points: Tensor

    @classmethod
    def of(cls, tables: Mapping[str, Any]) -> "Instances":
        """From a table of the same detections for each output."""
        if (lines := tables.get("masks")) is None:
            own = tables["boxes"]
            opens = torch.ones_like(own.frame, dtype=torch.bool)
            lines = MaskLines(own.frame, own.label, own.score, opens, opens.new_zeros(len(own), 0, dtype=torch.uint8))
        owner, absent = lines.opens.cumsum(0) - 1, lines.score.new_zeros(len(lines), 0)
        box = tables["boxes"].box[owner] if "boxes" in tables else absent
        points = tables["keypoints"].shape[owner] if "keypoints" in tables else absent
        return cls(**lines.columns(), box=box, points=points)

    def outputs(self, other: MaskLines) -> dict[str, Tensor]:
        return super().outputs(other) if self.text.shape[1] else self.columns()

    def only(self, output: str) -> Table:
        if output == "masks":
            return MaskLines(self.frame, self.label, self.score, self.opens, self.text)
        rows = self.opens.nonzero().squeeze(1)
        common = self.frame[rows], self.label[rows], self.score[rows]
        return Detections(*common, self.box[rows]) if output == "boxes" else scored_poses(*common, self.points[rows])
