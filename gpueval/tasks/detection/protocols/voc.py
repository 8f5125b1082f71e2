"""Pascal VOC's detection rules. Boxes here are in the devkit's 1-based, inclusive pixels."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gpueval.datasets.predictions import (
    BOXES,
    LABELS,
    SCORES,
    TARGETS,
    Batch,
    Field,
    require_finite,
    require_finite_targets,
)
from gpueval.datasets.voc.annotations import CLASSES
from gpueval.errors import listing
from gpueval.limits import require_frame_sizes
from gpueval.ops.curves import precision_at_recall, precision_scan
from gpueval.ops.groups import find_groups, group_offsets, rank_within
from gpueval.ops.iou import best_overlap
from gpueval.ops.matching import match_first
from gpueval.options import AnyOptions
from gpueval.structures.evidence import Evidence
from gpueval.structures.scores import IGNORED, TRUE_POSITIVE, Curve, Departure, Layout, Noted, Scores, ratio
from gpueval.structures.tables import Detections, GroundTruth, Objects
from gpueval.tasks.checks.truth import without_padded_predictions, without_padding
from gpueval.tasks.detection.checks import check_voc
from gpueval.tasks.detection.protocols import DetectionProtocol
from gpueval.tasks.detection.rules import VocRules
from gpueval.tasks.labels import Classes, LabelMap

DIFFICULT = Field("difficult", default=0)


@dataclass(frozen=True)
class Convention:
    """Where the widely copied evaluators differ. The defaults are the VOCdevkit's."""

    strictly_above: bool = False  # an IoU equal to the threshold is a miss
    inclusive_sides: bool = True  # a side is max - min + 1
    truth_shift: float = 0.0  # added to every ground-truth coordinate
    max_corner_shift: float = 0.0  # added to a model's x2 and y2; x1 and y1 always gain 1
    empty_class_ap: float = 0.0  # for a class without detections
    undefined_precision: float = np.nan  # while every detection so far is ignored

    def from_continuous(self, boxes: Tensor) -> Tensor:
        """A model's continuous, 0-based boxes as this convention writes them to result files."""
        return torch.cat([boxes[:, :2] + 1, boxes[:, 2:] + self.max_corner_shift], 1)


CONVENTIONS = {
    "devkit": Convention(),
    "py-faster-rcnn": Convention(strictly_above=True, undefined_precision=0.0),
    "ssd.pytorch": Convention(
        strictly_above=True,
        inclusive_sides=False,
        truth_shift=-1.0,
        max_corner_shift=1.0,
        empty_class_ap=-1.0,
        undefined_precision=0.0,
    ),
}


@dataclass(frozen=True)
class VocScorer:
    categories: Sequence[str]
    eleven_point: bool
    convention: str = "devkit"
    iou_threshold: float = 0.5

    @property
    def quirks(self) -> Convention:
        return CONVENTIONS[self.convention]

    def match(self, detections: Detections, objects: Objects, backend: str) -> tuple[Tensor, Tensor, Tensor]:
        """The detections' rows by class and falling score, and at each rank the outcome and the object picked."""
        groups, target_groups = (own.frame * len(self.categories) + own.label for own in (detections, objects))
        ranking = rank_within(detections.label, detections.score)
        picks = self.pick(detections.box, groups, objects.box, target_groups, backend).index_select(0, ranking)
        return ranking, match_first(picks, objects.difficult, backend=backend), picks

    def pick(self, box: Tensor, groups: Tensor, targets: Tensor, target_groups: Tensor, backend: str) -> Tensor:
        """The target of its group that each box overlaps most, or -1 if that is too little."""
        target_groups, order = target_groups.sort(stable=True)
        starts, counts = find_groups(target_groups, groups)
        targets, inclusive = targets[order] + self.quirks.truth_shift, self.quirks.inclusive_sides
        overlap, choice = best_overlap(box, targets, starts, counts, inclusive, backend=backend)
        threshold = float(self.iou_threshold)
        picks = torch.where(overlap > threshold if self.quirks.strictly_above else overlap >= threshold, choice, -1)
        return torch.nn.functional.pad(order, (1, 0), value=-1).index_select(0, picks + 1)

    def levels(self, device: torch.device) -> Tensor | None:
        """The recalls at which AP is read. As in the devkit, k * 0.1 lands just above 0.3, 0.6 and 0.7."""
        return torch.arange(11, dtype=torch.float64, device=device) * 0.1 if self.eleven_point else None

    def score(self, detections: Detections, objects: Objects, backend: str) -> Scores:
        classes = len(self.categories)
        ranking, outcomes, _ = self.match(detections, objects, backend)
        offsets = group_offsets(detections.label.index_select(0, ranking), classes)
        positives = offsets.new_zeros(classes).index_add_(0, objects.label, (~objects.difficult).long())
        hits, precision, envelope = precision_scan(outcomes, offsets, backend=backend)

        # Sums of floats are left to the host, where their order is the same whatever the device.
        bounds, totals, outcome = (column.cpu().numpy() for column in (offsets, positives, outcomes))
        labels = np.repeat(np.arange(classes), np.diff(bounds))
        judged = np.bincount(labels[outcome != IGNORED], minlength=classes)
        if (levels := self.levels(offsets.device)) is not None:
            ap = precision_at_recall(hits, envelope, offsets, positives, levels).cpu().numpy().mean(1)
            ap[(judged == 0) & (totals > 0)] = self.quirks.undefined_precision
        else:
            steps = outcome == TRUE_POSITIVE
            area = np.bincount(labels[steps], envelope.cpu().numpy()[steps], classes)
            ap = ratio(area, totals)
        ap[np.diff(bounds) == 0] = self.quirks.empty_class_ap

        columns = {
            "recall": ratio(hits.cpu().numpy(), totals[labels]),
            "precision": precision.cpu().numpy(),
            "score": detections.score.index_select(0, ranking).cpu().numpy(),
        }
        metrics = {"mAP": float(ap.mean())} | {f"AP/{n}": v for n, v in zip(self.categories, ap.tolist(), strict=True)}
        layout = Layout("class", ["AP"], [*((name, [f"AP/{name}"]) for name in self.categories), ("mAP", ["mAP"])])
        notes = self._warnings(ap, totals, (judged == 0) & (np.diff(bounds) > 0))
        return Scores(metrics, self._curves(columns, outcome, bounds), [layout], notes)

    def _curves(self, columns: Curve, outcome: NDArray[np.int8], bounds: NDArray[np.int64]) -> dict[str, Curve]:
        curves = {}
        for name, (start, end) in zip(self.categories, pairwise(bounds.tolist()), strict=True):
            curves[f"PR/{name}"] = curve = {key: column[start:end] for key, column in columns.items()}
            unjudged = np.logical_and.accumulate(outcome[start:end] == IGNORED)
            curve["precision"][unjudged] = self.quirks.undefined_precision
        return curves

    def ignored_warning(self, names: Sequence[str]) -> list[str]:
        """Of classes whose detections are all ignored."""
        return [
            f"Every detection of {listing(names)} lies on a difficult box, for which the 2007 devkit "
            "gives AP NaN. convention='py-faster-rcnn' gives 0."
        ] * bool(self.eleven_point and np.isnan(self.quirks.undefined_precision))

    def _warnings(self, ap: NDArray[np.float64], totals: NDArray[np.int64], ignored: NDArray[np.bool_]) -> list[str]:
        names, present, notes = np.array(self.categories), totals > 0, []
        if not present.all():
            effect = "make mAP NaN" if np.isnan(ap[~present]).any() else "lower mAP"
            rest = f" Over the other classes it is {ap[present].mean():.4f}." if present.any() else ""
            notes.append(
                f"No non-difficult ground truth for {listing(names[~present])}. "
                f"As in the devkit, such classes stay in the mean and {effect}.{rest}"
            )
        if (ignored & present).any():
            notes += self.ignored_warning(names[ignored & present].tolist())
        if (ap < 0).any():
            notes.append(f"No detections of {listing(names[ap < 0])}: ssd.pytorch averages an AP of -1 into mAP.")
        return notes


class BaseVocProtocol(DetectionProtocol[AnyOptions]):
    """What is the same whatever the shapes."""

    headline, flags = "mAP", ("difficult", "ignore", "iscrowd")
    family: str  # of the evidence

    @abstractmethod
    def categories(self) -> Sequence[str]:
        """Where no data set says."""

    @abstractmethod
    def scorer(self, categories: Sequence[str]) -> VocScorer: ...

    def from_targets(self, objects: Objects) -> Objects:
        """A training loop's, as annotation files would have them."""
        return objects

    def assemble(
        self, tables: Sequence[Any], ids: Sequence[object], classes: Classes | None
    ) -> tuple[GroundTruth[Objects], Noted[Detections]]:
        (detections, objects), categories = tables, self.categories()
        require_finite_targets(objects.frame, ids, boxes=objects.box)
        truth = GroundTruth(objects, ids, categories, {"root": None})
        targets, found = without_padding(objects, "targets"), without_padded_predictions(detections)
        found = found.then(lambda rows: self.from_model(truth, rows, classes)).adding(*targets.warnings)
        objects = self.from_targets(targets.value)
        return replace(truth, rows=LabelMap(classes, categories).apply(objects, ids, TARGETS)), found

    def score(self, truth: GroundTruth[Objects], predictions: Detections, backend: str) -> Scores:
        scorer, objects = self.scorer(truth.categories), truth.rows
        require_frame_sizes(predictions.frame, objects.frame, truth.ids)
        scores, facts = scorer.score(predictions, objects, backend), truth.facts | {"ids": truth.plain_ids()}
        return replace(
            scores,
            details={"categories": list(truth.categories), "detections": len(predictions)},
            evidence=Evidence.of(self.family, {"objects": objects}, {"detections": predictions}, vars(scorer), **facts),
        )

    def mean_ap(self, truth: GroundTruth[Objects], detections: Detections) -> float:
        """Over the classes that have objects, since the others may make it NaN."""
        metrics, labels = self.score(truth, detections, "torch").metrics, truth.rows.label[~truth.rows.difficult]
        return float(np.fmax([metrics[f"AP/{truth.categories[own]}"] for own in labels.unique()], 0).mean())


class VocProtocol(BaseVocProtocol[VocRules]):
    family, title = "voc", "VOC"

    @property
    def eleven_point(self) -> bool:
        own = self.options
        return own.eleven_point if own.interpolation is None else own.interpolation == "11-point"

    def needs(self) -> dict[str, object]:
        return {"categories": self.options.categories}

    def categories(self) -> Sequence[str]:
        return self.options.categories or CLASSES

    def scorer(self, categories: Sequence[str]) -> VocScorer:
        return VocScorer(list(categories), self.eleven_point, self.options.convention, self.options.iou_threshold)

    def judge(self, truth: GroundTruth[Objects]) -> list[str]:
        usual = self.options.iou_threshold == VocRules.iou_threshold and self.eleven_point == self.options.eleven_point
        return [] if usual else [Departure()]

    def from_model(
        self, truth: GroundTruth[Objects], rows: Detections, classes: Classes | None, any_label: bool = False
    ) -> Noted[Detections]:
        require_finite(rows, truth.ids)
        rows = replace(rows, box=CONVENTIONS[self.convention].from_continuous(rows.box))
        return LabelMap(classes, truth.categories).relabel(rows, truth.ids)

    def tabulate(self, batch: Batch) -> tuple[Detections, Objects]:
        frame, box, score, label = batch.predicted(BOXES, SCORES, LABELS)
        detections = Detections(frame, label, score, box)
        frame, box, label, difficult = batch.annotated(BOXES, LABELS, DIFFICULT)
        return detections, Objects(frame, label, box, difficult != 0)

    def from_targets(self, objects: Objects) -> Objects:
        """Annotations are in the devkit's pixels under every convention."""
        return replace(objects, box=CONVENTIONS["devkit"].from_continuous(objects.box))

    def objects(self, truth: GroundTruth[Objects]) -> Objects:
        return truth.rows

    def check(self, truth: GroundTruth[Objects], predictions: Detections) -> list[str]:
        return check_voc(truth, predictions, partial(self.mean_ap, truth))
