"""Pascal VOC's rules for `Evaluator`."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from gpueval.datasets.predictions import BOXES, LABELS, SCORES, Field, require_finite
from gpueval.datasets.voc import annotations as voc
from gpueval.limits import require_frame_sizes
from gpueval.protocols.voc_checks import find_slips
from gpueval.structures.scores import Scores
from gpueval.structures.tables import Detections, Objects
from gpueval.suites.training import TARGETS, Batch, TrainingRules, inverted_targets, require_finite_targets
from gpueval.suites.voc import category_names
from gpueval.tasks.detection.protocols.voc.scoring import VocScorer
from gpueval.tasks.labels import Classes, LabelMap


class Rules(TrainingRules):
    def __init__(
        self,
        name: str,
        classes: Classes | None,
        convention: str = "devkit",
        iou_threshold: float = 0.5,
        categories: Sequence[str] | None = None,
    ) -> None:
        categories = list(voc.CLASSES) if categories is None else category_names(categories)
        self.protocol = VocScorer(categories, name == "voc07", convention, iou_threshold)
        self.labels = LabelMap(classes, categories)
        self.convention = convention
        self.details = {"iou_threshold": float(iou_threshold), "categories": categories}

    def tabulate(self, batch: Batch) -> tuple[Detections, Objects]:
        frame, box, score, label = batch.predicted(BOXES, SCORES, LABELS)
        detections = Detections(frame, label, score, box)
        frame, box, label, difficult = batch.annotated(BOXES, LABELS, Field("difficult", default=0))
        return detections, Objects(frame, label, box, difficult != 0)

    def score(self, tables: Sequence[Any], names: Sequence[object], backend: str) -> Scores:
        detections, objects = tables
        require_finite(detections, names)
        require_finite_targets(objects.frame, names, boxes=objects.box)
        detections = self.labels.apply(replace(detections, box=self.protocol.from_continuous(detections.box)), names)
        notes = self.labels.warnings() + inverted_targets(objects.box[:, 2:] - objects.box[:, :2])
        # Annotations are in the devkit's pixels under every convention.
        objects = replace(objects, box=replace(self.protocol, convention="devkit").from_continuous(objects.box))
        objects = self.labels.apply(objects, names, TARGETS)
        require_frame_sizes(detections.frame, objects.frame, names)
        scores = self.protocol.score(detections, objects, backend)
        self.evidence = self.protocol.evidence(detections, objects, list(map(str, names)), None)
        slips = find_slips(self.protocol, scores, detections, objects, backend)
        return replace(scores, warnings=notes + slips + scores.warnings)
