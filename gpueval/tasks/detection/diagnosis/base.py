"""What the analyses of all detectors share: rows, pictures and subsets, from one matching."""

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import cast

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from gpueval.report.analysis import Analysis, Finds
from gpueval.report.content import Meaning, Outline, Picture, Rows, Section, Sheet, Strokes, named
from gpueval.structures.scores import FALSE_POSITIVE, IGNORED, OUTCOMES, TRUE_POSITIVE, Array, Scores
from gpueval.tasks.detection.diagnosis.errors import KINDS, MISSED
from gpueval.tasks.detection.diagnosis.sections import DetectorDiagnosis

CORNERS = ("x1", "y1", "x2", "y2")
_ENOUGH, _NOTABLE_GAP = 10, 0.1  # a class's objects, and its AP below the median
_DRAWN_AS: dict[int, Meaning] = {TRUE_POSITIVE: "right", FALSE_POSITIVE: "wrong", IGNORED: "context"}


@dataclass(frozen=True)
class Uncounted:
    """The objects that need not be found."""

    frame: Tensor
    classes: Array  # by name, since KITTI's need not be among the scored ones
    shapes: Tensor


@dataclass(frozen=True)
class Shown:
    """The rows of the matching that a picture has. With `whole` it is of the whole frame, and names its hits too."""

    frame: int
    summary: str
    detections: Tensor
    objects: Tensor
    found: Tensor  # bool, for each of those objects
    whole: bool


class DetectorAnalysis(Analysis):
    shape_columns: Sequence[str] = CORNERS
    most_drawn = 100  # detections in a report's picture

    @property
    @abstractmethod
    def diagnosis(self) -> DetectorDiagnosis: ...

    @property
    @abstractmethod
    def matched_at(self) -> str:
        """The overlap that a hit needs, in words."""

    @property
    @abstractmethod
    def shapes(self) -> tuple[Tensor, Tensor, Uncounted]:
        """The `shape_columns` of the matching's detections and objects, and the other objects."""

    @abstractmethod
    def draw(self, shown: Shown) -> list[Picture]: ...

    @abstractmethod
    def rescore(self) -> Scores:
        """From the evidence alone."""

    def at(self, score: float | None) -> Sheet:
        return self.diagnosis.points.at(score)

    def subset(self, units: Tensor) -> tuple[Scores, int]:
        part = type(self)(self.evidence.of_frames(units), {}, {}, self.device)
        scores = part.rescore()
        details = {**scores.details, "detections": len(part.evidence.predicted["detections"]["frame"])}
        return replace(scores, details=details, evidence=scores.evidence or part.evidence), len(units)

    def shared_sections(self, *own: Section) -> list[Section]:
        """With the benchmark's `own` among them, in the order in which they matter."""
        of = self.diagnosis
        confusion = [of.confusion()] if len(self.categories) > 1 else []
        by_score = of.thresholds(self.matched_at), of.points.calibration()
        return [of.error_kinds(), *confusion, *own, self._weakest_classes(), *by_score, of.worst_frames(self._pictures)]

    def listings(self) -> Mapping[str, Callable[[float], Rows]]:
        return {"detection": self._detection_rows, "object": self._object_rows, "frame": self._frame_rows}

    def show(self, frame: object, score: float | None) -> list[Picture]:
        return self._pictures(self.locate([frame])[0], score, whole=True)

    def finds(self) -> Finds:
        m, best = self.diagnosis.matches, self.diagnosis.points.best_text
        kept, found = self.diagnosis.at(None)
        false = self._by_frame(m.frame[kept & (m.outcome == FALSE_POSITIVE)])

        def describe(objects: Array) -> Rows:
            rows = torch.from_numpy(objects).to(self.device)
            return self._names(m.truth_frame[rows], m.truth_label[rows]) | self._shape_rows(self.shapes[1][rows])

        frames = {"frame": named(self.ids, np.arange(self.unit_count))}
        return Finds(_host(found), "objects", _host(m.truth_frame), frames, false, describe, f"scores from {best}")

    def side_by_side(self, other: Analysis, group: int) -> tuple[Picture, Picture]:
        theirs = cast(DetectorAnalysis, other)._pictures(group)[0]
        ours = self._pictures(group, whole=theirs.window is not None)[0]
        return replace(ours, window=theirs.window), theirs

    def outlines(self, shown: Shown, strokes: Sequence[Strokes], truth_strokes: Sequence[Strokes]) -> list[Outline]:
        """Colours and labels the strokes of the detections and of the objects."""
        m, rows, names = self.diagnosis.matches, shown.detections, self.categories
        truth = zip(shown.found.tolist(), m.truth_label[shown.objects].tolist(), truth_strokes, strict=True)
        own = zip(m.outcome[rows].tolist(), m.label[rows].tolist(), m.score[rows].tolist(), strokes, strict=True)
        outlines = [
            Outline("truth", lines) if found else Outline("missed", lines, names[n]) for found, n, lines in truth
        ]
        for outcome, label, score, lines in own:
            text = f"{names[label]} {score:.2f}" if shown.whole or outcome == FALSE_POSITIVE else ""
            outlines.append(Outline(_DRAWN_AS[outcome], lines, text))
        return outlines

    def _weakest_classes(self) -> Section:
        counts = zip(self.categories, self.diagnosis.points.positives, strict=True)
        ap = {name: self.metrics.get(f"AP/{name}", np.nan) for name, count in counts if count >= _ENOUGH}
        ranked = sorted((name for name in ap if not np.isnan(ap[name])), key=lambda name: ap[name])
        median = ap[ranked[len(ranked) // 2]] if ranked else 0
        weak = ", ".join(f"{name} ({ap[name]:.3f})" for name in ranked[:3] if ap[name] < median - _NOTABLE_GAP)
        finding = (
            f"Of the classes with {_ENOUGH} objects or more, AP is lowest for {weak}. Their median is {median:.3f}."
        )
        return Section("The weakest classes", [finding] * bool(weak))

    def _pictures(self, frame: int, score: float | None = None, whole: bool = False) -> list[Picture]:
        m = self.diagnosis.matches
        kept, found = self.diagnosis.at(score)
        rows = (kept & (m.frame == frame) & ((m.outcome != IGNORED) | whole)).nonzero().squeeze(1)
        objects = (m.truth_frame == frame).nonzero().squeeze(1)
        false, lost = int((m.outcome[rows] == FALSE_POSITIVE).sum()), int((~found[objects]).sum())
        least = self.diagnosis.points.best_text if score is None else score
        summary = f"{false} false, {lost} not found" + f", with scores from {least}" * whole
        rows = rows[m.score[rows].argsort(descending=True, stable=True)[: None if whole else self.most_drawn]]
        pictures = self.draw(Shown(frame, summary, rows, objects, found[objects], whole))
        return [replace(one, exif=bool(self.evidence.facts.get("exif"))) for one in pictures]

    @cached_property
    def _ious(self) -> Tensor:
        """Each detection's with the object that it found, or else its best with one of its class."""
        m = self.diagnosis.matches
        nearest = pad(self.diagnosis.errors.own_class.row, (0, 1))
        objects = nearest.index_copy_(0, m.finder, torch.arange(len(m.finder), device=self.device))[:-1]
        rows = (objects >= 0).nonzero().squeeze(1)
        return torch.zeros_like(m.score, dtype=torch.float64).index_copy_(0, rows, m.iou(rows, objects[rows]).double())

    def _detection_rows(self, score: float) -> Rows:
        m = self.diagnosis.matches
        rows = m.ranking[m.frame[m.ranking].argsort(stable=True)]
        rows = rows[self.diagnosis.at(score)[0][rows]]
        numbers = {"score": _host(m.score[rows]), "iou": _host(self._ious[rows])}
        errors = named([*KINDS, None], _host(self.diagnosis.errors.kind[rows]))
        verdicts = {"outcome": named(OUTCOMES, _host(m.outcome[rows])), "error": errors}
        return self._names(m.frame[rows], m.label[rows]) | numbers | self._shape_rows(self.shapes[0][rows]) | verdicts

    def _object_rows(self, score: float) -> Rows:
        m, errors, (_, shapes, others) = self.diagnosis.matches, self.diagnosis.errors, self.shapes
        found, count = self.diagnosis.at(score)[1], len(KINDS)
        kind = torch.full((len(found) + 1,), KINDS.index(MISSED), device=self.device)
        kind = kind.scatter_reduce_(0, errors.aimed_at + 1, errors.kind, "amin")[1:]
        kind = kind.masked_fill_(m.found, count).masked_fill_(found, count + 1)
        of_finder = {"score": m.score.double(), "iou": self._ious}
        counted = self._names(m.truth_frame, m.truth_label)
        counted |= {name: _host(pad(own, (0, 1), value=torch.nan)[m.finder]) for name, own in of_finder.items()}
        counted |= self._shape_rows(shapes) | {"outcome": named(["fn", "tp"], _host(found.long()))}
        counted["error"] = named([*KINDS, "low score", None], _host(kind))
        rest = {"frame": named(self.ids, _host(others.frame)), "class": others.classes}
        rest |= self._shape_rows(others.shapes)
        blanks = {"score": np.nan, "iou": np.nan, "outcome": "ignored", "error": None}
        rest |= {name: np.full(len(others.frame), value, counted[name].dtype) for name, value in blanks.items()}
        order = _host(torch.cat([m.truth_frame, others.frame]).argsort(stable=True))
        return {name: np.concatenate([own, rest[name]])[order] for name, own in counted.items()}

    def _frame_rows(self, score: float) -> Rows:
        m, (kept, found) = self.diagnosis.matches, self.diagnosis.at(score)
        tp, fp, ignored = (m.frame[kept & (m.outcome == own)] for own in (TRUE_POSITIVE, FALSE_POSITIVE, IGNORED))
        counts = {"tp": tp, "fp": fp, "fn": m.truth_frame[~found], "ignored": ignored}
        return {"frame": named(self.ids, np.arange(self.unit_count))} | {
            n: self._by_frame(c) for n, c in counts.items()
        }

    def _by_frame(self, frames: Tensor) -> Array:
        return _host(frames.bincount(minlength=self.unit_count))

    def _names(self, frames: Tensor, labels: Tensor) -> Rows:
        return {"frame": named(self.ids, _host(frames)), "class": named(self.categories, _host(labels))}

    def _shape_rows(self, shapes: Tensor) -> Rows:
        return dict(zip(self.shape_columns, _host(shapes).T, strict=True))


def _host(column: Tensor) -> Array:
    return column.cpu().numpy()
