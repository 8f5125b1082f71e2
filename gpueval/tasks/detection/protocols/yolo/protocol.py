"""The rules for YOLO data: COCO's, or those of a release of Ultralytics."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from gpueval.datasets.coco.split import distinct_names
from gpueval.datasets.predictions import send
from gpueval.limits import require_frame_sizes
from gpueval.structures.coco import BOXES, CocoResults, CocoTruth, box_area, numbered
from gpueval.structures.evidence import Evidence
from gpueval.structures.scores import Noted, Scores
from gpueval.structures.tables import Table
from gpueval.structures.yolo import YoloResults, YoloTruth, to_fractions, to_pixels
from gpueval.tasks.detection.protocols.coco.protocol import CocoProtocol, of_chosen
from gpueval.tasks.detection.protocols.yolo.checks import check_yolo
from gpueval.tasks.detection.protocols.yolo.scoring import UltralyticsScorer
from gpueval.tasks.detection.rules import CocoRules, YoloRules
from gpueval.tasks.labels import Classes, names_by_label

_NO_CAP = 2**31


class YoloProtocol(CocoProtocol):
    def __init__(self, rules: YoloRules) -> None:
        super().__init__(CocoRules(kind=BOXES).given(vars(rules)))
        self.convention = rules.convention
        if self.convention != "coco":
            self.settings = replace(self.settings, max_detections=(_NO_CAP,))
            self.clips_boxes = False  # `val` prints its numbers before it clips

    def needs(self) -> dict[str, object]:
        return {}

    def from_model(
        self, truth: CocoTruth, rows: Any, classes: Classes | None, any_label: bool = False
    ) -> Noted[CocoResults]:
        """By way of the text form, whose rounding could otherwise make the saved files score differently."""
        assert isinstance(truth, YoloTruth)
        found = super().from_model(truth, rows, None if _are_own(classes, truth) else classes, any_label)
        own = found.value.rows
        sizes = send(truth.sizes, own.device).index_select(0, own.frame)
        box = to_pixels(fractions := to_fractions(own.box, sizes), sizes)
        own = replace(own, box=box, area=box_area(box), shape=numbered(box))
        return found.map(lambda results: YoloResults(own, results.category_ids, gave_corners=True, fractions=fractions))

    def assemble(
        self, tables: Sequence[Table], ids: Sequence[object], classes: Classes | None
    ) -> tuple[CocoTruth, Noted[CocoResults]]:
        """Without `classes`, `categories` names the labels from 0, as a YAML file's list does."""
        return super().assemble(tables, ids, self.options.categories if classes is None else classes)

    def score(self, truth: CocoTruth, predictions: CocoResults, backend: str) -> Scores:
        if self.convention == "coco":
            return super().score(truth, predictions, backend)
        rows, chosen = predictions.rows, self._chosen(truth)
        require_frame_sizes(rows.frame, truth.rows.frame, truth.ids)
        detections = of_chosen(rows, chosen, len(predictions.category_ids))
        # A training loop may have crowds, which a data set loses on its way into this layout.
        objects = of_chosen(truth.rows.where(~truth.rows.ignored), chosen, len(truth.categories))
        names = [truth.categories[label] for label in chosen]
        scorer = UltralyticsScorer(self.settings, names, len(truth.ids), convention=self.convention)
        scores = scorer.score(detections, objects, backend)
        settings = {"convention": self.convention, "kind": BOXES, "categories": names} | self.settings.details()
        kept = Evidence.of(
            "coco", {"objects": objects}, {"detections": detections}, settings, ids=truth.ids, **truth.facts
        )
        details = {**scores.details, "categories": names, "detections": len(rows)}
        return replace(scores, details=details, evidence=replace(kept, family="ultralytics"))

    def check(self, truth: CocoTruth, predictions: CocoResults) -> list[str]:
        def ap(results: CocoResults) -> float:
            return self.score(truth, results, "torch").metrics["AP"]

        cap = self.settings.max_detections[-1] if self.convention == "coco" else None
        return check_yolo(truth, self.objects(truth), predictions, cap, ap)


def _are_own(classes: Classes | None, truth: YoloTruth) -> bool:
    """Whether a model's labels are the data set's classes as they stand, even where names repeat or are not given."""
    names = {} if classes is None else names_by_label(classes)
    if list(names) != list(truth.category_ids):
        return False
    if not truth.named and set(names.values()).isdisjoint(truth.categories):
        return True
    return distinct_names(list(names.values()), truth.category_ids) == list(truth.categories)
