"""Pascal VOC."""

from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor

from gpueval.datasets.voc.annotations import image_path
from gpueval.ops.iou import box_iou
from gpueval.ops.resampling import RankedLists, resampled_counts
from gpueval.report.content import Picture, Plot, Section, Sheet, named, rectangle
from gpueval.structures.scores import IGNORED, Scores
from gpueval.structures.tables import Detections, Objects
from gpueval.tasks.detection.diagnosis.base import DetectorAnalysis, Shown, Uncounted
from gpueval.tasks.detection.diagnosis.errors import Matches, finders
from gpueval.tasks.detection.diagnosis.sections import DetectorDiagnosis
from gpueval.tasks.detection.protocols.voc import VocScorer


class VocAnalysis(DetectorAnalysis):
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
        return self.shared_sections(self.diagnosis.box_bias(*self.shapes[:2]))

    def rescore(self) -> Scores:
        return self.protocol.score(self.table("detections", Detections), self.table("objects", Objects), "torch")

    @property
    def matched_at(self) -> str:
        return f"at IoU {self.protocol.iou_threshold:g}"

    @cached_property
    def shapes(self) -> tuple[Tensor, Tensor, Uncounted]:
        objects = self.table("objects", Objects)
        boxes, truth = self.continuous(self._ranked[0].box, objects.box)
        others = objects.where(objects.difficult)
        names = named(self.categories, others.label.cpu().numpy())
        return boxes, truth[~objects.difficult], Uncounted(others.frame, names, truth[objects.difficult])

    def continuous(self, boxes: Tensor, truth: Tensor) -> tuple[Tensor, Tensor]:
        """In a model's coordinates, in which the plain IoU is the convention's."""
        quirks = self.protocol.quirks
        shift = boxes.new_tensor([1, 1, 0, 0] if quirks.inclusive_sides else [1, 1, 1, 1])
        return boxes - shift, truth + quirks.truth_shift - shift

    def draw(self, shown: Shown) -> list[Picture]:
        boxes, truth, _ = self.shapes
        strokes = ([rectangle(*box) for box in own.tolist()] for own in (boxes[shown.detections], truth[shown.objects]))
        caption = f"{self.ids[shown.frame]}: {shown.summary}"
        return [Picture(caption, self.image(shown.frame), self.outlines(shown, *strokes))]

    @cached_property
    def diagnosis(self) -> DetectorDiagnosis:
        (ranked, outcomes, picks), objects = self._ranked, self.table("objects", Objects)
        finder = finders(outcomes, picks, len(objects))[~objects.difficult]
        objects, (boxes, truth, _) = objects.where(~objects.difficult), self.shapes
        matches = Matches(
            *(ranked.frame, ranked.label, ranked.score, outcomes, objects.frame, objects.label, finder),
            overlap=lambda rows, others: box_iou(boxes[rows], truth[others], aligned=True),
            threshold=ranked.box.new_full((len(self.categories),), self.protocol.iou_threshold),
            levels=self.protocol.levels(self.device),
        )
        metric = "mAP" if len(objects.label.unique()) == len(self.categories) else "mAP over the classes with objects"
        return DetectorDiagnosis(self.with_overlap(matches), self.categories, metric)

    def with_overlap(self, matches: Matches) -> Matches:
        """For other shapes than upright boxes."""
        return matches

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
        ap = self._lists.ap(positives, self.protocol.levels(self.device), copies)
        if self.protocol.eleven_point:
            ap[(count(ranked.where(outcomes != IGNORED)) == 0) & (positives > 0)] = quirks.undefined_precision
        else:
            ap[positives == 0] = torch.nan
        return ap.masked_fill_(count(ranked) == 0, quirks.empty_class_ap).mean(1)

    @cached_property
    def _lists(self) -> RankedLists:
        ranked, outcomes, _ = self._ranked
        return RankedLists(outcomes, ranked.label, ranked.frame, ranked.score)

    @cached_property
    def _ranked(self) -> tuple[Detections, Tensor, Tensor]:
        detections = self.table("detections", Detections)
        ranking, outcomes, picks = self.protocol.match(detections, self.table("objects", Objects), "torch")
        return detections.take(ranking), outcomes, picks
