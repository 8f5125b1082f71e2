"""Pascal VOC."""

from functools import cached_property, partial
from pathlib import Path

import torch
from torch import Tensor

from gpueval.datasets.voc.annotations import image_path
from gpueval.ops.iou import box_iou
from gpueval.ops.resampling import resampled_ap, resampled_counts
from gpueval.report.analysis import Analysis
from gpueval.report.content import Picture, Plot, Section, Sheet, rectangle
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
        return [self.pr_curves(self.categories)]

    def breakdowns(self) -> list[Sheet]:
        objects, names = self.table("objects", Objects), self.categories
        counts = objects.label[~objects.difficult].bincount(minlength=len(names)).tolist()
        found = [len(self.curves[f"PR/{name}"]["score"]) for name in names]
        return [self.metric_sheet("class", names, ["AP"], objects=counts, detections=found)]

    def diagnose(self) -> list[Section]:
        matches, boxes, truth_boxes = self.matches()
        quirks = self.protocol.quirks
        to_continuous = boxes.new_tensor([1, 1, 0, 0]) * quirks.inclusive_sides
        boxes, truth_boxes = boxes - to_continuous, truth_boxes + quirks.truth_shift - to_continuous
        own = self.diagnosis(matches(lambda rows, others: box_iou(boxes[rows], truth_boxes[others], aligned=True)))

        def draw(frame: int, summary: str, rows: Tensor, targets: Tensor) -> list[Picture]:
            strokes = ([rectangle(*box) for box in some.tolist()] for some in (boxes[rows], truth_boxes[targets]))
            caption = f"{self.evidence.facts['ids'][frame]}: {summary}"
            return [Picture(caption, self.image(frame), own.outlines(rows, targets, *strokes))]

        bias = own.box_bias(boxes, truth_boxes)
        return [own.error_kinds(), bias, own.confusion(), own.thresholds(), own.worst_frames(draw)]

    def matches(self) -> tuple[partial[Matches], Tensor, Tensor]:
        """The matching, which lacks only its `overlap`, and the shapes of its detections and objects."""
        ranked, outcomes, picks = self._ranked
        objects = self.table("objects", Objects)
        found = torch.zeros_like(objects.difficult).index_fill_(0, picks[outcomes == TRUE_POSITIVE], True)
        found, objects = found[~objects.difficult], objects.where(~objects.difficult)
        matches = partial(
            Matches,
            *(ranked.frame, ranked.label, ranked.score, outcomes, objects.frame, objects.label, found),
            threshold=ranked.box.new_full((len(self.categories),), self.protocol.iou_threshold),
            levels=self.protocol.levels(self.device),
        )
        return matches, ranked.box, objects.box

    def diagnosis(self, matches: Matches) -> DetectorDiagnosis:
        is_whole = len(matches.truth_label.unique()) == len(self.categories)
        return DetectorDiagnosis(matches, self.categories, "mAP" if is_whole else "mAP over the classes with objects")

    def image(self, frame: int) -> str | None:
        facts = self.evidence.facts
        root, files = facts.get("root"), facts.get("files")  # other formats list their files
        return str(files[frame]) if files else root and str(image_path(Path(root), facts["ids"][frame]))

    def resample(self, copies: Tensor) -> Tensor:
        ranked, outcomes, _ = self._ranked
        objects, quirks = self.table("objects", Objects), self.protocol.quirks

        def count(rows: Detections | Objects) -> Tensor:
            return resampled_counts(rows.label, rows.frame, len(self.categories), copies)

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
