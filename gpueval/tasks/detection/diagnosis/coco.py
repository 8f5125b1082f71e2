"""COCO's boxes, masks and keypoints."""

import os
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from gpueval.datasets.coco.masks import contours
from gpueval.ops.groups import chunked_pairs, find_groups
from gpueval.ops.masks import measure, paired_iou, take
from gpueval.ops.resampling import RankedLists, resampled_counts
from gpueval.report.content import Chart, Picture, Plot, Section, Series, Sheet, Strokes, diamond, named, rectangle
from gpueval.structures.coco import KEYPOINTS, MASKS, CocoDetections, CocoObjects, to_corners
from gpueval.structures.masks import Masks, from_saved
from gpueval.structures.scores import Array, Scores
from gpueval.tasks.detection.diagnosis.base import DetectorAnalysis, Shown, Uncounted
from gpueval.tasks.detection.diagnosis.errors import Matches, finders
from gpueval.tasks.detection.diagnosis.sections import DetectorDiagnosis
from gpueval.tasks.detection.protocols.coco.matching import ListedOverlaps
from gpueval.tasks.detection.protocols.coco.scoring import CocoScorer
from gpueval.tasks.detection.protocols.coco.summary import RECALL_LEVELS, CocoSettings, summary_text

_USUAL_THRESHOLD = 0.5
_MOST_CHARTS = 80
_NOTABLE_LOSS = 0.45  # of AP50; good detectors lose about a third
# Chains of COCO's 17 keypoints: the head, the arms by way of the shoulders, the legs by way of the hips, the flanks.
_SKELETON = ((3, 1, 0, 2, 4), (9, 7, 5, 6, 8, 10), (15, 13, 11, 12, 14, 16), (5, 11), (6, 12))


class CocoAnalysis(DetectorAnalysis):
    @cached_property
    def settings(self) -> CocoSettings:
        lists = (tuple(self.evidence.settings.get(key, ())) for key in ("iou_thresholds", "max_detections", "sigmas"))
        return CocoSettings(self.evidence.settings["kind"], *lists)

    @cached_property
    def detections(self) -> CocoDetections:
        """In frame order, in which their rows break ties between scores as the rules do."""
        rows = self.table("detections", CocoDetections)
        return rows if (rows.frame.diff() >= 0).all() else rows.by_frame()

    @cached_property
    def objects(self) -> CocoObjects:
        return self.table("objects", CocoObjects)

    def plots(self) -> list[Plot]:
        def chart(title: str, curve: str, column: str = "precision") -> Chart:
            precision = self.curves[curve][column]
            return Chart(title, [Series("", self.curves[curve]["recall"], precision, self._area(precision))])

        mean = f"mean over {self._overlap_name} thresholds"
        single = [percent for percent in (50, 75) if f"precision{percent}" in self.curves["PR"]]
        overall = [chart(f"{self._overlap_name} 0.{percent}", "PR", f"precision{percent}") for percent in single]
        figures = {"PR curves": [chart(mean, "PR"), *overall]}
        counts = dict(zip(self.categories, self._counts(self.objects.where(~self.objects.ignored)), strict=True))
        present = [name for name in counts if f"PR/{name}" in self.curves]
        if len(present) > 1:
            shown = set(sorted(present, key=lambda name: -counts[name])[:_MOST_CHARTS])
            title = f"of the {_MOST_CHARTS} commonest classes" if len(shown) < len(present) else "by class"
            figures[f"PR curves {title}"] = [chart(name, f"PR/{name}") for name in present if name in shown]
        axes = (0, 1), (0, 1)
        return [Plot(name, "recall", "precision", own, *axes, name != "PR curves") for name, own in figures.items()]

    def breakdowns(self) -> list[Sheet]:
        objects, found = self._counts(self.objects.where(~self.objects.ignored)), self._counts(self.detections)
        by_class = self.metric_sheet("class", self.categories, ["AP", "AP50"], objects=objects, detections=found)
        sizes = [size for size in ("small", "medium", "large") if f"AP{size[0]}" in self.metrics]
        by_size = {stem: [self.metrics[stem + size[0]] for size in sizes] for stem in ("AP", "AR")}
        return [by_class, Sheet.of("size", {"size": sizes, **by_size})]

    def diagnose(self) -> list[Section]:
        own = [] if self.settings.kind == KEYPOINTS else [self.diagnosis.box_bias(*self.shapes[:2])]
        if (
            gap := self.diagnosis.errors.baseline - self.metrics["AP"]
        ) > _NOTABLE_LOSS * self.diagnosis.errors.baseline:
            loss = f"Stricter {self._overlap_name} thresholds take {gap:.3f} off AP: the hits fit too loosely."
            own.append(Section("Closeness of the hits", [loss]))
        return self.shared_sections(*own)

    def rescore(self) -> Scores:
        scores = self._protocol.score(self.detections, self.objects, "torch")
        return replace(scores, details=scores.details or {"summary": summary_text(self.settings, scores.metrics)})

    def paper_columns(self) -> dict[str, str]:
        return {name: name for name in ("AP", "AP50", "AP75", "APm", "APl", "AR") if self.settings.kind == KEYPOINTS}

    @property
    def matched_at(self) -> str:
        return f"at {self._overlap_name} {self._threshold:g}"

    @cached_property
    def diagnosis(self) -> DetectorDiagnosis:
        rows, (outcomes, partners, counted) = self.detections, self._matching
        truth, finder = self.objects.where(counted), finders(outcomes, partners, len(counted))[counted]
        matches = Matches(
            *(rows.frame, rows.label, rows.score, outcomes, truth.frame, truth.label, finder),
            overlap=self._protocol.overlaps(rows, truth, "torch"),
            threshold=rows.score.new_full((len(self.categories),), self._threshold),
            levels=rows.score.new_tensor(RECALL_LEVELS),
            ap_of=self._ap,
        )
        return DetectorDiagnosis(matches, self.categories, f"AP {self.matched_at}")

    @cached_property
    def shapes(self) -> tuple[Tensor, Tensor, Uncounted]:
        others = self.objects.where(~(counted := self._matching[2]))
        rest = Uncounted(others.frame, named(self.categories, others.label.cpu().numpy()), to_corners(others.box))
        return to_corners(self.detections.box), to_corners(self.objects.box[counted]), rest

    def draw(self, shown: Shown) -> list[Picture]:
        rows = self.detections.take(shown.detections), self.objects.where(self._matching[2]).take(shown.objects)
        outlines = self.outlines(shown, self._strokes(rows[0]), self._strokes(rows[1]))
        return [Picture(f"Image {self.ids[shown.frame]}: {shown.summary}", self._image(shown.frame), outlines)]

    def resample(self, copies: Tensor) -> Tensor:
        truth, each_threshold = self._ranked
        positives = resampled_counts(truth.label, truth.frame, len(self.categories), copies)
        levels = positives.new_tensor(RECALL_LEVELS)
        ap = [self._ap(own, positives, levels, copies) for own in each_threshold]
        return torch.stack(ap).mean(0).sum(1) / (positives > 0).sum(1)

    @property
    def _threshold(self) -> float:
        return _USUAL_THRESHOLD if _USUAL_THRESHOLD in self.settings.iou_thresholds else self.settings.iou_thresholds[0]

    @cached_property
    def _matching(self) -> tuple[Tensor, Tensor, Tensor]:
        """At `_threshold`: each detection's outcome and object, and a mask of the objects to find."""
        protocol = replace(self._protocol, settings=replace(self.settings, iou_thresholds=(self._threshold,)))
        (own,) = protocol.match(self.detections, self.objects, "torch")
        outcomes, partners = (torch.empty_like(of).scatter_(0, own.candidates.ranking, of) for of in own.outcomes(0, 0))
        return outcomes, partners, own.candidates.counted[:, 0]

    @property
    def _ap(self) -> Callable[..., Tensor]:
        return RankedLists.ap

    def _area(self, precision: Array) -> float:
        """The AP of a saved curve."""
        return float(precision.mean())

    @cached_property
    def _ranked(self) -> tuple[CocoObjects, list[RankedLists]]:
        """The objects to find, and the detections at each threshold."""
        parts = list(self._protocol.match(self.detections, self.objects, "torch"))
        outcomes = (matches.outcomes(0, step)[0] for matches in parts for step in range(len(matches.thresholds)))
        pairs, rows = parts[0].candidates, self.detections
        columns = [column[pairs.ranking] for column in (rows.label, rows.frame, rows.score)]
        return self.objects.where(pairs.counted[:, 0]), [RankedLists(own, *columns) for own in outcomes]

    @cached_property
    def _protocol(self) -> CocoScorer:
        masks = self._mask_overlaps().lookup() if self.settings.kind == MASKS else None
        return CocoScorer(self.settings, self.categories, self.unit_count, masks)

    def _mask_overlaps(self) -> ListedOverlaps:
        """Within each frame and across classes, which the diagnosis needs and scoring does not."""
        if "mask_overlaps" in self.evidence.predicted:
            return ListedOverlaps(**{k: v.to(self.device) for k, v in self.evidence.predicted["mask_overlaps"].items()})
        found, truth = self._masks[CocoDetections], self._masks[CocoObjects]
        objects = self.objects.by_frame()
        crowd = objects.crowd.new_zeros(len(truth)).index_copy_(0, objects.shape, objects.crowd)
        parts = []
        for targets, rows in chunked_pairs(*find_groups(self.detections.frame, objects.frame)):
            pairs = self.detections.shape[rows], objects.shape[targets]
            iou = paired_iou(found, truth, crowd, *pairs, backend="torch")
            parts.append([column[iou > 0] for column in (*pairs, iou)])
        return ListedOverlaps(*(torch.cat(column) for column in zip(*parts, strict=True)))

    @cached_property
    def _masks(self) -> dict[type, Masks]:
        sides = {CocoDetections: self.evidence.predicted, CocoObjects: self.evidence.truth}
        saved = {kind: from_saved(side["masks"]) for kind, side in sides.items() if "masks" in side}
        return {kind: measure(*own, "torch").to(self.device) for kind, own in saved.items()}

    @property
    def _overlap_name(self) -> str:
        return "OKS" if self.settings.kind == KEYPOINTS else "IoU"

    def _counts(self, rows: CocoDetections | CocoObjects) -> list[int]:
        return rows.label.bincount(minlength=len(self.categories)).tolist()

    def _strokes(self, rows: CocoDetections | CocoObjects) -> list[Strokes]:
        if self.settings.kind == KEYPOINTS:
            return [_skeleton(pose, predicted=isinstance(rows, CocoDetections)) for pose in rows.shape.tolist()]
        if self._masks:
            masks = self._masks[type(rows)]
            return list(map(contours, take(masks.strings, rows.shape).split(), masks.size[rows.shape].tolist()))
        return [rectangle(*box) for box in to_corners(rows.box).tolist()]

    def _image(self, frame: int) -> str | None:
        facts = self.evidence.facts
        name = facts["files"][frame] or "" if "files" in facts else ""
        paths = (Path(folder, name) for folder in facts.get("folders", ()))
        return next(map(str, filter(os.path.isfile, paths)), None)


def _skeleton(pose: list[Any], predicted: bool) -> Strokes:
    """The limbs of COCO's own skeleton, and a small diamond on each point. Unlabelled points are left out."""
    points = {joint: (x, y) for joint, (x, y, visible) in enumerate(pose) if predicted or visible > 0}
    limbs = [limb for chain in (_SKELETON if len(pose) == 17 else ()) for limb in pairwise(chain)]
    lines = [[points[a], points[b]] for a, b in limbs if a in points and b in points]
    return [diamond(point, 1) for point in points.values()] + lines
