"""KITTI's metrics, named `<class>/<overlap>@<threshold>/<difficulty>/<R40 or R11>`."""

from collections.abc import Iterator, Sequence
from itertools import product

import numpy as np
import torch

from gpueval.structures.evidence import Evidence
from gpueval.structures.kitti import TYPES, KittiDetections, KittiLabels
from gpueval.structures.scores import Curve, Floats, Layout, Scores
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
    STRICT,
    TESTS,
)
from gpueval.tasks.detection3d.protocols.kitti.survey import Survey, slot_warnings, survey


class KittiProtocol(BaseProtocol[KittiRules]):
    convention = "devkit"

    def __init__(self, options: KittiRules) -> None:
        super().__init__(options)
        self.categories, self.headline = options.categories, _headline(options.categories, "3d")

    def measure(
        self, detections: KittiDetections, labels: KittiLabels, ids: Sequence[object], backend: str
    ) -> tuple[Slots, Survey]:
        matches = match(detections, labels, self.categories, ids, backend)
        return count_slots(matches, detections, labels, backend), survey(detections, labels, matches.small)

    def score(self, truth: GroundTruth[KittiLabels], predictions: KittiDetections, backend: str) -> Scores:
        slots, found = self.measure(predictions, truth.rows, truth.ids, backend)
        metrics: dict[str, float] = {}
        curves: dict[str, Curve] = {}
        rows = []
        columns = list(product(("R40", "R11"), DIFFICULTIES))
        for name, precision, scores in self._rows(slots, found.reported):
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
        headline, settings = _headline(self.categories, overlap), {"categories": self.categories, "overlap": overlap}
        layout = Layout("AP", [f"{points} {difficulty}" for points, difficulty in columns], rows)
        warnings = found.warnings(self.categories) + slot_warnings(slots, self.categories, found.reported)
        facts, details = truth.facts | {"ids": list(map(str, truth.ids))}, {"detections": len(predictions)}
        evidence = Evidence.of("kitti", {"labels": truth.rows}, {"detections": predictions}, settings, **facts)
        return Scores({headline: metrics[headline]} | metrics, curves, [layout], warnings, details, evidence)

    def objects(self, truth: GroundTruth[KittiLabels]) -> Objects:
        labels, (height, occluded, truncated) = truth.rows, DIFFICULTIES["moderate"]
        scored = torch.tensor([name in self.categories for name in TYPES], device="cpu")[labels.label]
        clear = (labels.box[:, 3] - labels.box[:, 1] > height) & (labels.occluded <= occluded)
        return Objects(labels.frame, labels.label, labels.box, ~(scored & clear & (labels.truncated <= truncated)))

    def check(self, truth: GroundTruth[KittiLabels], predictions: KittiDetections) -> list[str]:
        def mean_ap(detections: KittiDetections, overlap: str) -> float:
            metrics = self.score(truth, detections, "torch").metrics
            return float(np.fmax([metrics.get(_headline([name], overlap), 0) for name in self.categories], 0).mean())

        return check_kitti(truth, self.objects(truth), predictions, mean_ap)

    def _rows(self, slots: Slots, reported: Sequence[str]) -> Iterator[tuple[str, Floats, Floats]]:
        for index, category in enumerate(self.categories):
            for test, (overlap, level) in enumerate(TESTS):
                if overlap in reported:
                    yield row_name(category, overlap, level), slots.precision[index, test], slots.score[index, test]
            if "aos" in reported:
                yield row_name(category, "aos", STRICT), slots.orientation[index, 0], slots.score[index, 0]


def _headline(categories: Sequence[str], overlap: str) -> str:
    """What KITTI ranks by, for the first class."""
    return f"{row_name(categories[0], overlap, STRICT)}/moderate/R40"


def row_name(category: str, overlap: str, level: int) -> str:
    return f"{category}/{overlap}@{MIN_OVERLAPS[category][level]:.2f}"
