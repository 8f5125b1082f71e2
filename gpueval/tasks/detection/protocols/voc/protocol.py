"""Pascal VOC's protocol."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from gpueval.datasets.batches import TARGETS, Batch, inverted_targets, require_finite_targets
from gpueval.datasets.predictions import BOXES, LABELS, SCORES, Field, require_finite
from gpueval.datasets.voc.annotations import CLASSES
from gpueval.limits import require_frame_sizes
from gpueval.structures.evidence import Evidence
from gpueval.structures.notes import Departure, Noted
from gpueval.structures.scores import Scores
from gpueval.structures.tables import Detections, GroundTruth, Objects
from gpueval.tasks.detection.checks import check_voc
from gpueval.tasks.detection.options import VocRules
from gpueval.tasks.detection.protocols import DetectionProtocol
from gpueval.tasks.detection.protocols.voc.scoring import CONVENTIONS, VocScorer
from gpueval.tasks.labels import Classes, LabelMap


class VocProtocol(DetectionProtocol[VocRules]):
    headline = "mAP"

    def __init__(self, options: VocRules) -> None:
        super().__init__(options)
        self.convention = options.convention

    def needs(self) -> dict[str, object]:
        return {"categories": self.options.categories}

    def judge(self, truth: GroundTruth[Objects]) -> list[str]:
        return [] if self.options.iou_threshold == VocRules.iou_threshold else [Departure()]

    def from_model(
        self, truth: GroundTruth[Objects], rows: Detections, classes: Classes | None, any_label: bool = False
    ) -> Noted[Detections]:
        require_finite(rows, truth.ids)
        rows = replace(rows, box=CONVENTIONS[self.convention].from_continuous(rows.box))
        return LabelMap(classes, truth.categories).relabel(rows, truth.ids)

    def tabulate(self, batch: Batch) -> tuple[Detections, Objects]:
        frame, box, score, label = batch.predicted(BOXES, SCORES, LABELS)
        detections = Detections(frame, label, score, box)
        frame, box, label, difficult = batch.annotated(BOXES, LABELS, Field("difficult", default=0))
        return detections, Objects(frame, label, box, difficult != 0)

    def assemble(
        self, tables: Sequence[Any], ids: Sequence[object], classes: Classes | None
    ) -> tuple[GroundTruth[Objects], Noted[Detections]]:
        (detections, objects), categories = tables, self.options.categories or CLASSES
        require_finite_targets(objects.frame, ids, boxes=objects.box)
        truth = GroundTruth(objects, ids, categories, {"root": None})
        found = self.from_model(truth, detections, classes).adding(
            *inverted_targets(objects.box[:, 2:] - objects.box[:, :2])
        )
        # Annotations are in the devkit's pixels under every convention.
        objects = replace(objects, box=CONVENTIONS["devkit"].from_continuous(objects.box))
        return replace(truth, rows=LabelMap(classes, categories).apply(objects, ids, TARGETS)), found

    def score(self, truth: GroundTruth[Objects], predictions: Detections, backend: str) -> Scores:
        own, objects = self.options, truth.rows
        require_frame_sizes(predictions.frame, objects.frame, truth.ids)
        settings = {"categories": list(truth.categories), "eleven_point": own.eleven_point}
        settings |= {"convention": own.convention, "iou_threshold": own.iou_threshold}
        scorer = VocScorer(truth.categories, own.eleven_point, own.convention, own.iou_threshold)
        scores, facts = scorer.score(predictions, objects, backend), truth.facts | {"ids": list(map(str, truth.ids))}
        return replace(
            scores,
            warnings=check_voc(scorer, scores, predictions, objects, backend) + scores.warnings,
            details={"categories": list(truth.categories), "detections": len(predictions)},
            evidence=Evidence.of("voc", {"objects": objects}, {"detections": predictions}, settings, **facts),
        )
