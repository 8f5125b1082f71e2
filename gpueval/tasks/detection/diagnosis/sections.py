"""The diagnosis that all detection benchmarks share."""

from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import pad

from gpueval.ops.groups import group_offsets, rank_within
from gpueval.report.content import Cell, HeatMap, Picture, Section, Sheet
from gpueval.structures.scores import FALSE_POSITIVE, IGNORED, TRUE_POSITIVE
from gpueval.tasks.bias import bias_section
from gpueval.tasks.detection.diagnosis import errors as kinds
from gpueval.tasks.detection.diagnosis.errors import DetectionErrors, Matches
from gpueval.tasks.thresholds import OperatingPoints

_WORST_FRAMES, _MOST_CONFUSED = 6, 25
_NOTABLE_CONFUSION = 0.15
_ADVICE = {
    kinds.LOCALISATION: "detections are near their objects but not close enough",
    kinds.WRONG_CLASS: "objects are found but given another class",
    kinds.DUPLICATE: "objects are detected more than once, so check NMS",
    kinds.BACKGROUND: "the model fires where nothing is labelled",
    kinds.BOTH: "detections lie loosely on objects of another class",
    kinds.MISSED: "objects get no detection at all, so check the score threshold and the input size",
}


class DetectorDiagnosis:
    def __init__(self, matches: Matches, categories: Sequence[str], metric: str) -> None:
        """`metric` says in words what `matches` gives, such as "AP at IoU 0.5"."""
        self.matches, self.categories, self.metric = matches, categories, metric

    @cached_property
    def errors(self) -> DetectionErrors:
        return DetectionErrors(self.matches)

    @cached_property
    def points(self) -> OperatingPoints:
        m = self.matches
        judged = (m.outcome != IGNORED).nonzero().squeeze(1)
        positives = m.truth_label.bincount(minlength=len(self.categories))
        columns = m.label[judged], m.score[judged].double(), m.outcome[judged] == TRUE_POSITIVE, positives
        label, score, hit, wanted = (column.cpu().numpy() for column in columns)
        return OperatingPoints(label, score, hit, wanted, self.categories)

    def at(self, score: float | None) -> tuple[Tensor, Tensor]:
        """Masks of the detections that a threshold or the best one keeps, and of the objects that those find."""
        kept = self.matches.score >= self.points.compared(score)
        return kept, pad(kept, (0, 1))[self.matches.finder]

    def error_kinds(self) -> Section:
        gains = {kind: self.errors.gain(kind) for kind in kinds.KINDS}
        ranked, before = sorted(gains, key=lambda kind: -gains[kind]), self.errors.baseline
        findings = []
        if gains[worst := ranked[0]] > 0:
            rise = f"{self.metric} from {before:.3f} to {before + gains[worst]:.3f}"
            findings = [f"The costliest error is '{worst}': {_ADVICE[worst]}. Fixing it alone would raise {rise}."]
        rows = [(kind, self.errors.count(kind), gains[kind]) for kind in ranked]
        note = f"at every score; the gain in {self.metric} as a fraction"
        return Section("Errors by kind", findings, [Sheet("errors", ["kind", "count", "AP regained"], rows, note)])

    def box_bias(self, boxes: Tensor, truth_boxes: Tensor) -> Section:
        """How the best-scoring detection near each object departs from it. Boxes are continuous x1, y1, x2, y2."""
        rows, objects = self._best_for_each(self.errors.own_class.row, self.errors.own_class.overlap >= kinds.NEAR)
        if not len(rows):
            return Section("Box bias", ["No detection lies near an object of its class."])
        found, truth = boxes[rows], truth_boxes[objects]
        size = truth[:, 2:] - truth[:, :2]
        shift = ((found - truth)[:, :2] + (found - truth)[:, 2:]) / 2 / size
        errors = torch.cat([shift, (found[:, 2:] - found[:, :2]) / size - 1], 1).cpu().numpy()
        return bias_section("Box bias", errors)

    def thresholds(self, matched_at: str) -> Section:
        rows: list[list[Cell]] = [[n, *v] for n, v in zip(self.categories, self._best_f1().tolist(), strict=True)]
        columns = ["class", "score threshold", "F1", "precision", "recall"]
        return self.points.section(matched_at, Sheet("thresholds", columns, rows, "each class at its own best"))

    def confusion(self) -> Section:
        counts, names = self._confusion_counts(), list(self.categories)
        classes = len(names)
        between = counts[:classes, :classes] * (1 - np.eye(classes, dtype=np.int64))
        share = between / np.maximum(counts[:classes].sum(1, keepdims=True), 1)
        pairs = np.argwhere(between)[np.argsort(-between[between > 0], kind="stable")[:10]].tolist()
        swapped = np.minimum(share, share.T) > 0.5
        notable = (share >= _NOTABLE_CONFUSION) & (between > 2) & ~np.tril(swapped)
        findings = [
            f"{names[a]} and {names[b]} look swapped: each is mostly detected as the other."
            if swapped[a, b]
            else f"{share[a, b]:.0%} of the objects of {names[a]} are detected as {names[b]}."
            for a, b in pairs
            if notable[a, b]
        ]
        involved = between.sum(0) + between.sum(1)
        shown = sorted(np.argsort(-involved, kind="stable")[:_MOST_CONFUSED].tolist())
        if classes > _MOST_CONFUSED and involved.any():
            shown = [label for label in shown if involved[label]]
        title = "Confusion matrix" + (f" of the {len(shown)} most confused classes" if len(shown) < classes else "")
        labels, cells = [names[label] for label in shown], counts[np.ix_([*shown, classes], [*shown, classes])]
        matrix = HeatMap(title, "detected as", "ground truth", cells, [*labels, "(missed)"], [*labels, "(background)"])
        rows: list[list[Cell]] = [[names[a], names[b], int(between[a, b]), float(share[a, b])] for a, b in pairs]
        sheet = Sheet("confusions", ["ground truth", "detected as", "count", "share of its objects"], rows)
        return Section("Confusion between classes", findings, [sheet], [matrix], note=self._at_best)

    def worst_frames(self, draw: Callable[[int], list[Picture]]) -> Section:
        """`draw` shows the frames with the most mistakes."""
        m, (kept, found) = self.matches, self.at(None)
        mistakes = torch.cat([m.frame[kept & (m.outcome == FALSE_POSITIVE)], m.truth_frame[~found]]).bincount()
        worst = (frame for frame in mistakes.argsort(descending=True, stable=True)[:_WORST_FRAMES] if mistakes[frame])
        pictures = [one for own in worst for one in draw(int(own))]
        return Section("The worst frames", pictures=pictures, note=self._at_best * bool(pictures))

    @property
    def _at_best(self) -> str:
        return f"Only scores from {self.points.best_text} up count here, the threshold with the best F1."

    def _best_f1(self) -> Tensor:
        """[classes, 4]: the threshold, and F1, precision and recall there. NaN for a class that has no hit."""
        m, positives = self.matches, self.errors.positives
        order = m.by_class
        label, score, outcome = m.label[order], m.score[order].double(), m.outcome[order]
        totals = pad(torch.stack([outcome == TRUE_POSITIVE, outcome != IGNORED]).cumsum(1), (1, 0)).double()
        hits, judged = totals[:, 1:] - totals[:, group_offsets(label, len(positives))[label]]
        can_cut = torch.ones_like(label, dtype=torch.bool)  # no threshold parts equal scores
        can_cut[:-1] = (label.diff() != 0) | (score.diff() != 0)
        f1 = 2 * hits / (judged + positives[label]).clamp(min=1) * can_cut
        best = f1.new_zeros(len(positives)).scatter_reduce_(0, label, f1, "amax")
        ranks = torch.arange(len(label), device=label.device).masked_fill_((f1 < best[label]) | (f1 == 0), len(label))
        chosen = torch.full_like(positives, len(label)).scatter_reduce_(0, label, ranks, "amin")
        return pad(torch.stack([score, f1, hits / judged, hits / positives[label]]), (0, 1), value=torch.nan).T[chosen]

    def _best_for_each(self, objects: Tensor, among: Tensor) -> tuple[Tensor, Tensor]:
        """Of the detections `among`, the best-scoring one for each object that they point to, and those objects."""
        rows = among.nonzero().flatten()
        rows = rows[rank_within(objects[rows], self.matches.score[rows])]
        rows = rows[objects[rows].diff(prepend=rows.new_full((1,), -1)) != 0]
        return rows, objects[rows]

    def _confusion_counts(self) -> NDArray[np.int64]:
        """Each object counts once, under the best kept detection on it. The last row holds detections on no object."""
        m, errors, classes = self.matches, self.errors, len(self.categories)
        own, other, kept = errors.own_class, errors.other_class, self.at(None)[0]
        nearest = torch.where(own.overlap >= other.overlap, own.row, other.row)
        on_object = torch.maximum(own.overlap, other.overlap) >= m.threshold[m.label]
        nearest = torch.where(m.outcome == TRUE_POSITIVE, own.row, nearest)
        rows, objects = self._best_for_each(nearest, kept & (m.outcome != IGNORED) & on_object & (nearest >= 0))
        called = torch.full_like(m.truth_label, classes).index_copy_(0, objects, m.label[rows])
        stray = m.label[kept & (m.outcome == FALSE_POSITIVE) & ~on_object]
        cells = torch.cat([m.truth_label * (classes + 1) + called, classes * (classes + 1) + stray])
        return cells.bincount(minlength=(classes + 1) ** 2).view(classes + 1, -1).cpu().numpy()
