"""Pascal VOC."""

from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor

from gpueval.datasets.voc.annotations import image_path
from gpueval.ops.iou import box_iou
from gpueval.ops.resampling import resampled_ap, resampled_counts
from gpueval.report.analysis import Analysis, pr_series
from gpueval.report.content import Cell, Chart, Plot, Section, Sheet
from gpueval.structures.scores import IGNORED, TRUE_POSITIVE
from gpueval.structures.tables import Detections, Objects
from gpueval.tasks.detection.diagnosis.errors import Matches
from gpueval.tasks.detection.diagnosis.sections import DetectorDiagnosis
from gpueval.tasks.detection.protocols.voc import VocScorer


class VocAnalysis(Analysis):
    @cached_property
    def protocol(self) -> VocScorer:
        return VocScorer(**self.evidence.settings)

    def plots(self) -> list[Plot]:
        charts = [
            Chart(name, [pr_series(self.curves[f"PR/{name}"], self.metrics[f"AP/{name}"])])
            for name in self.protocol.categories
        ]
        return [Plot("PR curves", "recall", "precision", charts, (0, 1), (0, 1))]

    def breakdowns(self) -> list[Sheet]:
        objects, names = self.table("objects", Objects), self.protocol.categories
        counts = objects.label[~objects.difficult].bincount(minlength=len(names)).tolist()
        rows: list[list[Cell]] = [
            [name, self.metrics[f"AP/{name}"], count, len(self.curves[f"PR/{name}"]["score"])]
            for name, count in zip(names, counts, strict=True)
        ]
        return [Sheet("class", ["class", "AP", "objects", "detections"], rows)]

    def diagnose(self) -> list[Section]:
        ranked, outcomes, picks = self._ranked
        objects, quirks = self.table("objects", Objects), self.protocol.quirks
        found = torch.zeros_like(objects.difficult).index_fill_(0, picks[outcomes == TRUE_POSITIVE], True)
        found, objects = found[~objects.difficult], objects.where(~objects.difficult)
        to_continuous = ranked.box.new_tensor([1, 1, 0, 0]) * quirks.inclusive_sides
        boxes, truth_boxes = ranked.box - to_continuous, objects.box + quirks.truth_shift - to_continuous
        matches = Matches(
            *(ranked.frame, ranked.label, ranked.score, outcomes, objects.frame, objects.label, found),
            overlap=lambda rows, others: box_iou(boxes[rows], truth_boxes[others], aligned=True),
            threshold=boxes.new_full((len(self.protocol.categories),), self.protocol.iou_threshold),
            levels=self.protocol.levels(self.device),
        )
        metric = "mAP" if len(objects.label.unique()) == len(matches.threshold) else "mAP over the classes with objects"
        return DetectorDiagnosis(matches, self.protocol.categories, metric).for_boxes(boxes, truth_boxes, self._place)

    def resample(self, copies: Tensor) -> Tensor:
        ranked, outcomes, _ = self._ranked
        objects, quirks = self.table("objects", Objects), self.protocol.quirks

        def count(rows: Detections | Objects) -> Tensor:
            return resampled_counts(rows.label, rows.frame, len(self.protocol.categories), copies)

        positives = count(objects.where(~objects.difficult))
        ap = resampled_ap(outcomes, ranked.label, ranked.frame, positives, self.protocol.levels(self.device), copies)
        if self.protocol.eleven_point:
            ap[(count(ranked.where(outcomes != IGNORED)) == 0) & (positives > 0)] = quirks.undefined_precision
        else:
            ap[positives == 0] = torch.nan
        return ap.masked_fill_(count(ranked) == 0, quirks.empty_class_ap).mean(1)

    @cached_property
    def _ranked(self) -> tuple[Detections, Tensor, Tensor]:
        detections = self.table("detections", Detections)
        ranking, outcomes, picks = self.protocol.match(detections, self.table("objects", Objects), "torch")
        return detections.take(ranking), outcomes, picks

    def _place(self, frame: int) -> tuple[str, str | None]:
        name, root = self.evidence.facts["ids"][frame], self.evidence.facts.get("root")
        files = self.evidence.facts.get("files")  # of a plug-in
        return name, files[frame] if files else root and str(image_path(Path(root), name))
