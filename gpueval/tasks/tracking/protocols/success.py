"""Success and precision curves: how each toolkit judges a frame, and the way from frames to metrics."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from gpueval.ops.iou import box_errors
from gpueval.structures.scores import Array, Curve, Floats, Layout, Scores
from gpueval.structures.tracks import VideoTruth

OVERLAPS, PIXELS = np.arange(21) * 0.05, np.arange(51.0)

Metrics = Mapping[str, tuple[str, int | Callable[[Floats], Floats]]]  # a curve's name, and its point or its summary

_AXES = {"success": "overlap", "precision": "distance", "norm_precision": "distance"}


@dataclass(frozen=True)
class FrameRules:
    """By default, those of the MATLAB toolkits."""

    repairs: Literal["any NaN", "all NaN", "first", "none"] = "any NaN"  # which boxes give way to the one before
    valid: Literal["positive", "sized", "centred", "always"] = "positive"  # what the ground truth must be
    inclusive: bool = True  # a box ends at x + w - 1
    invalid_distance: float = 0  # against ground truth that is not valid


CONVENTIONS = {
    "matlab": FrameRules(),
    "pytracking": FrameRules(invalid_distance=torch.inf),
    "ostrack": FrameRules(valid="sized", invalid_distance=torch.inf),
    "pysot": FrameRules(repairs="none", valid="centred", inclusive=False),
    "got10k": FrameRules(repairs="first", valid="always", inclusive=False),
}


class Errors(NamedTuple):
    """By row. Against ground truth that is not valid, the overlap is NaN."""

    overlap: Tensor
    distance: Tensor
    boxes: Tensor  # as they were judged
    valid: Tensor


def centres(boxes: Tensor) -> Tensor:
    return (boxes[:, 2:] - 1).mul_(0.5).add_(boxes[:, :2])


def every(flags: Tensor) -> Tensor:
    """`all(1)` of two or four columns, several times as fast on a CPU."""
    whole, ones = (torch.int16, 0x0101) if flags.shape[1] == 2 else (torch.int32, 0x01010101)
    return flags.contiguous().view(whole)[:, 0] == ones


def match_boxes(boxes: Tensor, truth: Tensor, run: Tensor, rules: FrameRules, backend: str) -> Errors:
    if rules.repairs != "none":
        boxes = _repaired(boxes, truth, run, rules.repairs)
    if rules.valid == "always":
        has_area = has_centre = torch.ones_like(run, dtype=torch.bool)
    else:
        has_area = every(truth > 0 if rules.valid == "positive" else truth[:, 2:] > 0)
        has_centre = every(centres(truth) > 0) if rules.valid == "centred" else has_area
    overlap, squared_distance = box_errors(boxes, truth, rules.inclusive, backend=backend)
    if not rules.inclusive:  # the others let rounding lift a perfect box above the last threshold
        overlap = overlap.clamp(max=1)
    distance = squared_distance.sqrt_().masked_fill_(~has_centre, rules.invalid_distance)
    return Errors(overlap.masked_fill_(~has_area, torch.nan), distance, boxes, has_area)


def run_starts(run: Tensor) -> Tensor:
    return run.diff(prepend=run[:1] - 1) > 0


def _repaired(boxes: Tensor, truth: Tensor, run: Tensor, repairs: str) -> Tensor:
    """The previous box in place of an invalid one, and then the ground truth in place of a run's first."""
    starts = run_starts(run)
    if repairs != "first":
        blank = every(boxes.isnan()) if repairs == "all NaN" else ~every(boxes == boxes)
        invalid = (blank | (boxes[:, 2] <= 0) | (boxes[:, 3] <= 0)) & every(truth == truth) & ~starts
        rows = torch.arange(len(boxes), device=boxes.device)
        boxes = boxes.index_select(0, rows.masked_fill_(invalid, 0).cummax(0).values)
    return torch.where(starts[:, None], truth, boxes)


class Tally:
    """Gives [sequence, threshold]: the share of a sequence's `counted` rows, over all its runs, that pass."""

    def __init__(self, sequence: Tensor, count: int, counted: Tensor | None = None) -> None:
        self.sequence, self.count = sequence, count
        self.weights = torch.ones_like(sequence) if counted is None else counted.long()

    def above(self, values: Tensor, thresholds: Array, or_equal: bool = False) -> Floats:
        passed = torch.bucketize(values.nan_to_num(-1), values.new_tensor(thresholds), right=or_equal)
        return self._at_most(len(thresholds) - passed, len(thresholds))[:, ::-1]

    def within(self, values: Tensor, thresholds: Array) -> Floats:
        return self._at_most(
            torch.bucketize(values.nan_to_num(torch.inf), values.new_tensor(thresholds)), len(thresholds)
        )

    def _at_most(self, level: Tensor, levels: int) -> Floats:
        cells = level.add_(self.sequence, alpha=levels + 1)
        counts = level.new_zeros(self.count * (levels + 1)).index_add_(0, cells, self.weights)
        running = counts.cpu().numpy().reshape(-1, levels + 1).cumsum(1)
        return np.asarray(running[:, :-1] / running[:, -1:].clip(min=1), np.float64)


def area(curves: Floats) -> Floats:
    return np.asarray(curves.mean(1))


def curve_scores(
    truth: VideoTruth, shares: Mapping[str, tuple[Array, Floats]], metrics: Metrics, drops_zeros: bool
) -> Scores:
    """Overall, by attribute and by sequence, from each curve's thresholds and its `Tally`. Sequences weigh the same."""

    def mean(own: Floats) -> Floats:
        own = own[own.any(1)] if drops_zeros else own
        return np.asarray(own.mean(0)) if len(own) else np.full(own.shape[1], np.nan)

    groups = {"": range(len(truth.ids)), **{f"/{name}": own for name, own in truth.attributes.items()}}
    suffixes = [*groups, *(f"/{name}" for name in truth.ids)]
    tables = {
        name: np.vstack([*(mean(own[rows]) for rows in groups.values()), own]) for name, (_, own) in shares.items()
    }
    columns = {
        name: (tables[curve][:, how] if isinstance(how, int) else how(tables[curve])).tolist()
        for name, (curve, how) in metrics.items()
    }
    values = {name + suffix: own[row] for row, suffix in enumerate(suffixes) for name, own in columns.items()}
    curves: dict[str, Curve] = {
        name + suffix: {_AXES[name]: shares[name][0].copy(), name: own[row]}
        for row, suffix in enumerate(suffixes)
        for name, own in tables.items()
    }
    rows = [(suffix[1:] or "all", [name + suffix for name in metrics]) for suffix in groups]
    headings = [name.replace("_auc", " AUC").replace("_", " ") for name in metrics]
    left_out = int(np.any([~own.any(1) for _, own in shares.values()], 0).sum()) * drops_zeros
    note = f"As in the MATLAB toolkit, the all-zero curves of {left_out} sequences are left out of the means."
    return Scores(values, curves, [Layout("sequences", headings, rows, 3, percent=False)], [note] * bool(left_out))
