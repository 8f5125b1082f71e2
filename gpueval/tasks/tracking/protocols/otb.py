"""OTB's success and precision curves."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gpueval.datasets.images import read_rgb
from gpueval.datasets.tracking.otb_starts import SHIFTS, candidates, shifted_box, temporal_starts
from gpueval.datasets.tracking.split import VideoSplit
from gpueval.datasets.tracking.videos import Video
from gpueval.errors import DataError
from gpueval.networks.pysot_config import is_from_pysot
from gpueval.ops.iou import box_errors
from gpueval.structures.scores import Curve, Floats, Layout, Noted, Scores
from gpueval.structures.tracks import Targets, Tracks, VideoTruth
from gpueval.tasks.tracking.adapters.siamrpn import SiamRpnTracker
from gpueval.tasks.tracking.adapters.single import SingleTracker
from gpueval.tasks.tracking.lockstep import Run
from gpueval.tasks.tracking.options import OtbRules
from gpueval.tasks.tracking.protocols import TrackingProtocol, with_evidence

OVERLAP_LEVELS, DISTANCE_LEVELS = 21, 51
HEADLINES = ("success_auc", "precision@20", "success@0.5")

_UNSHIFTED = (
    "The tracker has pysot's interface, but was started on the ground truth's box. pysot's test.py starts half a "
    "pixel right and down: pass shift_start=True for that, or shift_start=False to keep this start."
)
_PYTRACKING = (
    "The tracker has pytracking's interface, but was scored by pysot's rules. pytracking cuts boxes to whole pixels: "
    "pass convention='pytracking' for its numbers, or convention='pysot' to keep these."
)


class OtbProtocol(TrackingProtocol[OtbRules]):
    headline = overlap_metric = "success_auc"

    def needs(self) -> dict[str, object]:
        return {"experiment": self.options.protocol, "for_pytracking": self.convention == "pytracking"}

    def runs(self, split: VideoSplit, tracker: object) -> Noted[list[Run]]:
        shifted = self._shifts_start(tracker)
        shift, runs = np.array([0.5, 0.5, 0, 0]) * shifted.value, []
        for video, first_frame in zip(split.videos, split.first_frames, strict=True):
            paths = video.frames()
            for number, (row, box) in enumerate(self._starts(video, paths[0])):
                runs.append(Run(video.name, number, first_frame + row, paths[row:], (box + shift)[None]))
        named = isinstance(tracker, SingleTracker) and tracker.name == "pytracking"
        other_rules = named and self.options.protocol == "ope" and not self.options.chose_convention
        return Noted(runs, shifted.warnings + [_PYTRACKING] * other_rules, {"shift_start": shifted.value})

    def _shifts_start(self, tracker: object) -> Noted[bool]:
        if self.options.shift_start is not None or self.options.protocol != "ope":
            return Noted(bool(self.options.shift_start))
        if isinstance(tracker, SingleTracker) and tracker.name == "pysot":
            return Noted(True) if is_from_pysot(tracker.tracker) else Noted(False, [_UNSHIFTED])
        return Noted(isinstance(tracker, SiamRpnTracker))

    def _starts(self, video: Video, first_image: Path) -> Iterator[tuple[int, NDArray[np.float64] | list[float]]]:
        boxes, allowed = video.truth.region[:, :4], candidates(video)
        if self.options.protocol == "ope":
            rows = [0] if np.isfinite(boxes[0]).all() and (boxes[0, 2:] > 0).all() else []
        else:
            rows = temporal_starts(allowed, len(video)) if self.options.protocol == "tre" else allowed[:1]
        if not rows:
            need = "that leaves 20 frames" if self.options.protocol == "tre" else "at its start"
            raise DataError(f"{video.name} has no valid box {need}. Check its ground truth, or leave it out.")
        if self.options.protocol == "sre":
            height, width, _ = read_rgb(first_image).shape
            return ((rows[0], shifted_box(boxes[rows[0]].tolist(), shift, width, height)) for shift in SHIFTS)
        return ((row, boxes[row]) for row in rows)

    def match(self, tracks: Tracks, targets: Targets, backend: str) -> tuple[Tensor, Tensor]:
        """Each row's overlap and centre distance. Against invalid ground truth the first is NaN."""
        pysot, pytracking = self.convention == "pysot", self.convention == "pytracking"
        truth, boxes = targets.region[:, :4].index_select(0, tracks.frame), tracks.region[:, :4]
        if self.options.round_boxes:
            boxes = boxes.round()
        if pytracking:  # as in the files that it writes
            boxes = boxes.trunc()
        if pysot:
            has_area, has_centre = (truth[:, 2:] > 0).all(1), (truth[:, :2] + (truth[:, 2:] - 1) / 2 > 0).all(1)
        else:
            boxes = _repaired(boxes, truth, tracks.first_rows())
            has_area = has_centre = (truth > 0).all(1)
        overlap, squared_distance = box_errors(boxes, truth, not pysot, backend=backend)
        if pysot:  # the others let rounding lift a perfect box above the last threshold
            overlap = overlap.clamp(max=1)
        distance = squared_distance.sqrt_().masked_fill_(~has_centre, torch.inf if pytracking else 0)
        return overlap.masked_fill_(~has_area, torch.nan), distance

    def score(self, truth: VideoTruth, predictions: Tracks, backend: str) -> Scores:
        sequence, count = truth.rows.sequence.index_select(0, predictions.frame), len(truth.ids)
        overlap, distance = self.match(predictions, truth.rows, backend)
        thresholds = torch.arange(OVERLAP_LEVELS, dtype=torch.float64, device=overlap.device) * 0.05
        not_exceeded = OVERLAP_LEVELS - torch.bucketize(overlap.nan_to_num(), thresholds)
        success = _shares(sequence, count, not_exceeded, OVERLAP_LEVELS)[:, ::-1]
        pixels = distance.ceil().nan_to_num(DISTANCE_LEVELS).clamp(max=DISTANCE_LEVELS).long()
        precision = _shares(sequence, count, pixels, DISTANCE_LEVELS)

        groups = {"": range(count), **{f"/{name}": own for name, own in truth.attributes.items()}}
        parts = [(suffix, self._mean(success[own]), self._mean(precision[own])) for suffix, own in groups.items()]
        parts += zip((f"/{name}" for name in truth.ids), success, precision, strict=True)
        metrics: dict[str, float] = {}
        curves: dict[str, Curve] = {}
        for suffix, successes, precisions in parts:
            values = successes.mean(), precisions[20], successes[10]
            metrics |= {name + suffix: float(value) for name, value in zip(HEADLINES, values, strict=True)}
            curves[f"success{suffix}"] = {"overlap": np.arange(OVERLAP_LEVELS) * 0.05, "success": successes.copy()}
            curves[f"precision{suffix}"] = {"distance": np.arange(float(DISTANCE_LEVELS)), "precision": precisions}
        rows = [(suffix[1:] or "all", [name + suffix for name in HEADLINES]) for suffix in groups]
        layout = Layout("sequences", ["success AUC", "precision@20", "success@0.5"], rows, decimals=3, percent=False)
        left_out = int((~(success.any(1) & precision.any(1))).sum()) if self.convention == "matlab" else 0
        note = f"As in the MATLAB toolkit, the all-zero curves of {left_out} sequences are left out of the means."
        scores = Scores(metrics, curves, [layout], [note] * bool(left_out))
        settings = {name: getattr(self.options, name) for name in ("protocol", "convention", "round_boxes")}
        return with_evidence(scores, "otb", truth, predictions, settings, attributes=truth.attributes)

    def _mean(self, curves: NDArray[np.float64]) -> NDArray[np.float64]:
        if self.convention == "matlab":
            curves = curves[curves.any(1)]
        return np.asarray(curves.mean(0)) if len(curves) else np.full(curves.shape[1], np.nan)


def _shares(sequence: Tensor, count: int, level: Tensor, levels: int) -> Floats:
    """[sequence, k]: the share of its rows, over all its runs, whose level is at most k."""
    cells = sequence * (levels + 1) + level
    counts = level.new_zeros(count * (levels + 1)).index_add_(0, cells, torch.ones_like(level))
    running = counts.cpu().numpy().reshape(-1, levels + 1).cumsum(1)
    return np.asarray(running[:, :-1] / running[:, -1:], np.float64)


def _repaired(boxes: Tensor, truth: Tensor, first_rows: Tensor) -> Tensor:
    """The previous box in place of an invalid one, and then the ground truth in place of a run's first."""
    rows = torch.arange(len(boxes), device=boxes.device)
    invalid = (boxes.isnan().all(1) | (boxes[:, 2:] <= 0).any(1)) & ~truth.isnan().any(1)
    sources = torch.where(invalid, first_rows, rows).cummax(0).values
    return torch.where((rows == first_rows)[:, None], truth, boxes.index_select(0, sources))
