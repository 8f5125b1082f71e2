"""The tables behind a result, from which it can be explained without the model or the data set."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from gpueval.structures.tables import Table

Columns = dict[str, Tensor]
Tables = Mapping[str, Table | Columns]


# What is saved of each family's tables, and what tells equal ground truth. No other field of a table gets there.
_BOXES, _POSES, _REGIONS = "frame label box", "frame track points spare", "frame kind region"
_VIDEOS = {"targets": f"{_REGIONS} sequence", "tracks": f"{_REGIONS} run seconds"}
SAVED_COLUMNS = {
    "voc": {"objects": f"{_BOXES} difficult", "detections": f"{_BOXES} score"},
    "dota": {"objects": f"{_BOXES} difficult", "detections": f"{_BOXES} score"},
    "coco": {"objects": f"{_BOXES} area shape crowd ignored", "detections": f"{_BOXES} score area shape"},
    "kitti": {"labels": f"{_BOXES} truncated occluded alpha box_3d", "detections": f"{_BOXES} score alpha box_3d"},
    "posetrack": {
        "frames": "frame sequence labelled peopled first_polygon polygons",
        "people": f"{_POSES} head box",
        "poses": _POSES,
    },
    "otb": _VIDEOS,
    "vot": _VIDEOS,
}


@dataclass(frozen=True)
class Evidence:
    """Saved results hold these, so the names of tables, columns and keys are part of the file format."""

    family: str  # a key of `report.ANALYSES`
    truth: dict[str, Columns]
    predicted: dict[str, Columns]
    settings: dict[str, Any]  # JSON values that two results must share to be compared
    facts: dict[str, Any] = field(default_factory=dict)  # other JSON values, such as where the images are

    @classmethod
    def of(
        cls, family: str, truth: Tables, predicted: Tables, settings: Mapping[str, object], **facts: object
    ) -> "Evidence":
        """Moves the tables to the host, so that kept results do not fill a GPU."""

        def on_host(name: str, table: Table | Columns) -> Columns:
            if isinstance(table, Table):
                table = {key: getattr(table, key) for key in SAVED_COLUMNS[family][name].split()}
            return {key: column.to("cpu") for key, column in table.items()}

        labels, found = ({name: on_host(name, own) for name, own in side.items()} for side in (truth, predicted))
        return cls(family, labels, found, dict(settings), facts)

    def of_frames(self, frames: Tensor) -> "Evidence":
        """A detector's, for some rising frames. A table that has no frames, such as the masks, stays whole."""
        places = renumbering(frames, len(self.facts["ids"]))
        truth, predicted = (
            {name: only_frames(own, places) if "frame" in own else own for name, own in side.items()}
            for side in (self.truth, self.predicted)
        )
        listed = {key: [self.facts[key][n] for n in frames.tolist()] for key in ("ids", "files") if self.facts.get(key)}
        return replace(self, truth=truth, predicted=predicted, facts=self.facts | listed)

    def truth_digest(self, of_subset: bool = False) -> str:
        """`of_subset` skips what a subset keeps of the whole: tables without frames, and row numbers in those."""
        digest = hashlib.sha256()
        for _, columns in sorted(self.truth.items()):
            for name, column in sorted(columns.items()):
                if not of_subset or ("frame" in columns and name not in ("shape", "first_polygon")):
                    digest.update(f"{tuple(column.shape)}".encode() + column.numpy().tobytes())
        return digest.hexdigest()


def renumbering(chosen: Tensor, count: int) -> Tensor:
    """For each of `count` numbers, its place among the `chosen`, or -1."""
    return chosen.new_full((count,), -1).index_copy_(0, chosen, torch.arange(len(chosen), device=chosen.device))


def only_frames(columns: Columns, places: Tensor) -> Columns:
    """The rows of the frames that have a place, under those numbers."""
    frame = places[columns["frame"]]
    rows = (frame >= 0).nonzero().squeeze(1)
    return {name: column[rows] for name, column in (columns | {"frame": frame}).items()}
