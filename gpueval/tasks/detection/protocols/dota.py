"""The rules of DOTA's task 1: VOC 2007's, over quadrilaterals in continuous pixels."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gpueval.datasets.dota.labels import CLASSES
from gpueval.datasets.dota.outputs import ANGLES, CORNERS, check_radians, from_oriented_dicts, with_corners
from gpueval.datasets.predictions import LABELS, SCORES, Batch, require_finite
from gpueval.errors import listing
from gpueval.ops.polygons import ROUNDING, best_polygon, upright_bounds
from gpueval.structures.oriented import ORIENTED, OrientedOutputs
from gpueval.structures.scores import Departure, Noted, Scores
from gpueval.structures.tables import Detections, GroundTruth, Objects, Table
from gpueval.tasks.detection.oriented_checks import check_oriented
from gpueval.tasks.detection.protocols.voc import DIFFICULT, BaseVocProtocol, Convention, VocScorer
from gpueval.tasks.detection.rules import DotaRules
from gpueval.tasks.labels import Classes, LabelMap

_UNVERIFIED = (
    "The devkit has no script for v2.0. As in its script for v1.5, difficult objects count, which is unverified."
)


class DotaScorer(VocScorer):
    @property
    def quirks(self) -> Convention:
        return Convention(strictly_above=True, inclusive_sides=False, undefined_precision=0.0)

    def pick(self, box: Tensor, groups: Tensor, targets: Tensor, target_groups: Tensor, backend: str) -> Tensor:
        overlap, choice = best_polygon(box, groups, targets, target_groups, backend)
        return torch.where(overlap > self.iou_threshold + ROUNDING, choice, -1)

    def ignored_warning(self, names: Sequence[str]) -> list[str]:
        return [f"Every detection of {listing(names)} lies on a difficult object, which gives AP 0."]


class DotaProtocol(BaseVocProtocol[DotaRules]):
    convention, family, title = "devkit", "dota", "DOTA"

    def output(self) -> str:
        return ORIENTED

    def needs(self) -> dict[str, object]:
        return {"version": self.options.version, "categories": self.options.categories}

    def categories(self) -> Sequence[str]:
        return self.options.categories or CLASSES[self.options.version]

    def scorer(self, categories: Sequence[str]) -> VocScorer:
        return DotaScorer(list(categories), True, iou_threshold=self.options.iou_threshold)

    def judge(self, truth: GroundTruth[Objects]) -> list[str]:
        return [Departure()] * (self.options.iou_threshold != DotaRules.iou_threshold)

    def reader(
        self, truth: GroundTruth[Objects], device: torch.device, backend: str = "auto"
    ) -> Callable[[Sequence[Any], Sequence[int]], Table]:
        return partial(from_oriented_dicts, names=truth.ids, device=device)

    def from_model(
        self, truth: GroundTruth[Objects], rows: OrientedOutputs, classes: Classes | None, any_label: bool = False
    ) -> Noted[Detections]:
        require_finite(rows, truth.ids)
        found = Detections(rows.frame, rows.label, rows.score, rows.box)
        relabelled = LabelMap(classes, truth.categories).relabel(found, truth.ids)
        return relabelled.adding(*check_radians(rows.angle, "predictions"))

    def tabulate(self, batch: Batch) -> tuple[Table, ...]:
        predictions, targets = (
            [with_corners(one, f"{name}[{index}]") for index, one in enumerate(dicts)]
            for name, dicts in (("predictions", batch.predictions), ("targets", batch.targets))
        )
        batch = replace(batch, predictions=predictions, targets=targets)
        frame, box, score, label, angle = batch.predicted(CORNERS, SCORES, LABELS, ANGLES)
        detections = OrientedOutputs(frame, label, score, box, angle)
        frame, box, label, difficult = batch.annotated(CORNERS, LABELS, DIFFICULT)
        return detections, Objects(frame, label, box, difficult != 0)

    def score(self, truth: GroundTruth[Objects], predictions: Detections, backend: str) -> Scores:
        scores = super().score(self._as_scored(truth), predictions, backend)
        return replace(scores, warnings=scores.warnings + [_UNVERIFIED] * (self.options.version == "2.0"))

    def objects(self, truth: GroundTruth[Objects]) -> Objects:
        return replace(self._as_scored(truth).rows, box=upright_bounds(truth.rows.box))

    def check(self, truth: GroundTruth[Objects], predictions: Detections) -> list[str]:
        truth = self._as_scored(truth)
        return check_oriented(truth, predictions, partial(self.mean_ap, truth))

    def _as_scored(self, truth: GroundTruth[Objects]) -> GroundTruth[Objects]:
        """From v1.5 on the devkit reads every object as not difficult."""
        if self.options.version == "1.0":
            return truth
        return replace(truth, rows=replace(truth.rows, difficult=torch.zeros_like(truth.rows.difficult)))
