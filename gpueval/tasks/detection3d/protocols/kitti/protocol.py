"""KITTI's metrics, named `<class>/<overlap>@<threshold>/<difficulty>/<R40 or R11>`."""

from collections.abc import Sequence
from itertools import product

import numpy as np
import torch

from gpueval.structures.evidence import Evidence
from gpueval.structures.kitti import KittiDetections, KittiLabels, types_with
from gpueval.structures.scores import Curve, Departure, Floats, Layout, Scores
from gpueval.structures.tables import GroundTruth, Objects
from gpueval.tasks.base import BaseProtocol
from gpueval.tasks.detection3d.checks import check_kitti
from gpueval.tasks.detection3d.options import KittiRules
from gpueval.tasks.detection3d.protocols.kitti.counting import Slots, average_precision, count_slots
from gpueval.tasks.detection3d.protocols.kitti.matching import match
from gpueval.tasks.detection3d.protocols.kitti.rules import (
    DIFFICULTIES,
    MIN_OVERLAPS,
    OVERLAPS,
    SLOTS,
    TESTS,
    Thresholds,
    thresholds_of,
)
from gpueval.tasks.detection3d.protocols.kitti.survey import Survey, slot_warnings, survey


class KittiProtocol(BaseProtocol[KittiRules]):
    convention = "devkit"

    def __init__(self, options: KittiRules) -> None:
        super().__init__(options)
        self.categories, self.types = options.categories, types_with(options.categories)
        self.thresholds = thresholds_of(options.categories, options.min_overlaps)
        self.headline = self._ranked_by(self.categories[0], "3d")
        self.own_overlaps = {
            n: list(own) for n, own in (options.min_overlaps or {}).items() if own != MIN_OVERLAPS.get(n)
        }

    def needs(self) -> dict[str, object]:
        return {"types": self.types}

    def judge(self, truth: GroundTruth[KittiLabels]) -> list[str]:
        return [Departure()] if self.own_overlaps else []

    def score(self, truth: GroundTruth[KittiLabels], predictions: KittiDetections, backend: str) -> Scores:
        slots, found = measure(predictions, truth.rows, self.thresholds, truth.ids, backend)
        metrics: dict[str, float] = {}
        curves: dict[str, Curve] = {}
        rows = []
        columns = list(product(("R40", "R11"), DIFFICULTIES))
        for name, (precision, scores) in self._rows(slots, found.reported).items():
            averages = average_precision(precision)
            for level, difficulty in enumerate(DIFFICULTIES):
                metrics |= {f"{name}/{difficulty}/{points}": float(ap[level]) for points, ap in averages.items()}
                curves[f"PR/{name}/{difficulty}"] = {
                    "recall": np.linspace(0, 1, SLOTS),
                    "precision": precision[level].copy(),
                    "score": scores[level].copy(),
                }
            rows.append((name.replace("/", " "), [f"{name}/{difficulty}/{points}" for points, difficulty in columns]))

        overlap = next(name for name in reversed(OVERLAPS) if name in found.reported)
        headline = self._ranked_by(self.categories[0], overlap)
        settings: dict[str, object] = {"categories": self.categories, "overlap": overlap}
        if self.own_overlaps:  # only then, so that saved results still compare with new ones
            settings["min_overlaps"] = self.own_overlaps
        layout = Layout("AP", [f"{points} {difficulty}" for points, difficulty in columns], rows)
        warnings = found.warnings(self.categories) + slot_warnings(slots, self.categories, found.reported)
        facts, details = truth.facts | {"ids": truth.plain_ids()}, {"detections": len(predictions)}
        evidence = Evidence.of("kitti", {"labels": truth.rows}, {"detections": predictions}, settings, **facts)
        return Scores({headline: metrics[headline]} | metrics, curves, [layout], warnings, details, evidence)

    def objects(self, truth: GroundTruth[KittiLabels]) -> Objects:
        labels, (height, occluded, truncated) = truth.rows, DIFFICULTIES["moderate"]
        scored = torch.tensor([name in self.categories for name in self.types], device="cpu")[labels.label]
        clear = (labels.box[:, 3] - labels.box[:, 1] > height) & (labels.occluded <= occluded)
        return Objects(labels.frame, labels.label, labels.box, ~(scored & clear & (labels.truncated <= truncated)))

    def check(self, truth: GroundTruth[KittiLabels], predictions: KittiDetections) -> list[str]:
        def mean_ap(detections: KittiDetections, overlap: str) -> float:
            metrics = self.score(truth, detections, "torch").metrics
            by_class = [metrics.get(self._ranked_by(name, overlap), 0) for name in self.categories]
            return float(np.fmax(by_class, 0).mean())

        return check_kitti(truth, self.objects(truth), predictions, self.types, mean_ap)

    def _rows(self, slots: Slots, reported: Sequence[str]) -> dict[str, tuple[Floats, Floats]]:
        """A loose threshold that equals the strict one adds no row."""
        rows = {}
        for index, (category, thresholds) in enumerate(self.thresholds.items()):
            for test, ((overlap, _), least) in enumerate(zip(TESTS, thresholds, strict=True)):
                if overlap in reported:
                    rows[_row_name(category, overlap, least)] = slots.precision[index, test], slots.score[index, test]
            if "aos" in reported:
                rows[self.strict_row(category, "aos")] = slots.orientation[index, 0], slots.score[index, 0]
        return rows

    def strict_row(self, category: str, overlap: str) -> str:
        return _row_name(category, overlap, self.thresholds[category][0])

    def _ranked_by(self, category: str, overlap: str) -> str:
        return f"{self.strict_row(category, overlap)}/moderate/R40"


def measure(
    detections: KittiDetections, labels: KittiLabels, thresholds: Thresholds, ids: Sequence[object], backend: str
) -> tuple[Slots, Survey]:
    matches = match(detections, labels, thresholds, ids, backend)
    slots = count_slots(matches, detections, labels, backend)
    return slots, survey(detections, labels, matches.small, types_with(thresholds))


def _row_name(category: str, overlap: str, least: float) -> str:
    return f"{category}/{overlap}@{np.format_float_positional(least, min_digits=2)}"
