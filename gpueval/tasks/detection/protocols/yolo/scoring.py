"""The numbers that Ultralytics' `val` prints, from COCO's pairs and matcher."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from gpueval.ops.arguments import upload
from gpueval.ops.groups import group_offsets, places_in_runs
from gpueval.ops.interpolation import at_scores, interpolated_precision
from gpueval.ops.matching import unpack_settings
from gpueval.structures.coco import CocoDetections, CocoObjects
from gpueval.structures.scores import Array, Curve, Layout, Scores
from gpueval.tasks.detection.protocols.coco.matching import SIZE_RANGES, Matches, find_candidates, match
from gpueval.tasks.detection.protocols.coco.scoring import CocoScorer
from gpueval.tasks.detection.protocols.coco.summary import RECALL_LEVELS, mean_of_defined, with_classes

_SCORE_STEPS = np.linspace(0, 1, 1000)
_SMOOTHED_STEPS = 101


@dataclass(frozen=True)
class Convention:
    first_choice: bool = False  # a detection whose best object is claimed tries no other
    sloped: bool = False  # past the last recall, precision falls in a line and not at once


CONVENTIONS = {
    "ultralytics": Convention(),
    "ultralytics-8.4.37": Convention(first_choice=True),
    "ultralytics-8.3": Convention(first_choice=True, sloped=True),
}


@dataclass(frozen=True, kw_only=True)
class UltralyticsScorer(CocoScorer):
    convention: str

    def match(self, detections: CocoDetections, objects: CocoObjects, backend: str) -> Iterator[Matches]:
        own, count = self.settings, len(objects)
        thresholds, sizes = upload(objects.device, own.iou_thresholds, [(-np.inf, np.inf)] * len(SIZE_RANGES))
        # Of equal overlaps COCO's rules prefer the last object, and these the first.
        backwards = objects.map(lambda column: column.flip(0))
        limits = self.frames, len(self.categories), own.max_detections[-1], own.iou_thresholds[0], sizes
        pairs = find_candidates(detections, backwards, *limits, self.overlaps(detections, backwards, backend))
        pairs = replace(pairs, object=count - 1 - pairs.object, counted=pairs.counted.flip(0))
        if CONVENTIONS[self.convention].first_choice:
            best = (places_in_runs(pairs.rank) == 0).nonzero().squeeze(1)
            columns = ("rank", "place", "group", "object", "overlap")
            pairs = replace(pairs, **{name: getattr(pairs, name).index_select(0, best) for name in columns})
        yield match(pairs, objects.crowd, thresholds, backend)

    def score(self, detections: CocoDetections, objects: CocoObjects, backend: str) -> Scores:
        (matches,) = self.match(detections, objects, backend)
        ranking, offsets = matches.candidates.ranking, matches.candidates.offsets
        levels, steps = upload(objects.device, RECALL_LEVELS, _SCORE_STEPS)
        label, score = (column.index_select(0, ranking) for column in (detections.label, detections.score))
        positives = torch.zeros_like(offsets[1:]).index_add_(0, objects.label, torch.ones_like(objects.label))
        sampled = self._precision(matches, label, positives, levels)
        by_score = at_scores(matches.hits & 1, score, label, offsets, steps)
        return self._summarize(*(column.cpu().numpy() for column in (sampled, *by_score, positives)))

    def _precision(self, matches: Matches, label: Tensor, positives: Tensor, levels: Tensor) -> Tensor:
        """[thresholds, categories, levels]. Each threshold and category is a list, of which only the hits are read."""
        thresholds, categories, offsets = len(matches.thresholds), len(self.categories), matches.candidates.offsets
        ranks = matches.hits.nonzero().squeeze(1)
        step, row = unpack_settings(matches.hits.index_select(0, ranks), thresholds, 1)[0].nonzero().unbind(1)
        ranks = ranks.index_select(0, row)
        label = label.index_select(0, ranks)
        lists = step * categories + label
        earlier = places_in_runs(lists)
        false = ranks - offsets.index_select(0, label) - earlier
        totals = (
            group_offsets(lists, thresholds * categories).diff(),
            *(own.repeat(thresholds) for own in (offsets.diff(), positives)),
        )
        counts = (column.double()[None] for column in (earlier + 1, false, *totals))
        sloped = CONVENTIONS[self.convention].sloped
        return interpolated_precision(lists, *counts, levels=levels, sloped=sloped).view(thresholds, categories, -1)

    def _summarize(self, sampled: Array, precision: Array, hits: Array, positives: Array) -> Scores:
        """Floats are summed on the host, so that no device changes them."""
        present, thresholds = positives > 0, np.array(self.settings.iou_thresholds)
        ap = np.where(present, trapezoid_area(sampled), np.nan)
        columns = {"AP": ap.mean(0)} | {f"AP{own}": ap[abs(thresholds * 100 - own).argmin()] for own in (50, 75)}
        curve, best = _by_score(precision[present], hits[present] / positives[present, None])
        metrics = {name: mean_of_defined(values) for name, values in columns.items()}
        metrics |= {name: float(curve[name][best]) for name in ("precision", "recall")}
        layout = Layout("", list(metrics), [(self.convention, list(metrics))], 1)
        scores = with_classes(metrics, [layout], self.categories, columns, thresholds, sampled)
        details = {"best_score_threshold": float(_SCORE_STEPS[best]) if present.any() else None}
        return replace(scores, curves=scores.curves | {"F1": curve}, details=details)


def trapezoid_area(precision: Array) -> Array:
    """Under the evenly spaced levels on the last axis."""
    return np.asarray((precision.sum(-1) - (precision[..., 0] + precision[..., -1]) / 2) / (precision.shape[-1] - 1))


def _by_score(precision: Array, recall: Array) -> tuple[Curve, int]:
    """The means over the classes at each score, and the step at which the smoothed F1 first peaks."""
    columns = {"F1": 2 * precision * recall / (precision + recall + 1e-16), "precision": precision, "recall": recall}
    means = {name: own.mean(0) if len(own) else np.full_like(_SCORE_STEPS, np.nan) for name, own in columns.items()}
    window = np.full(_SMOOTHED_STEPS, 1 / _SMOOTHED_STEPS)
    smoothed = np.convolve(np.pad(means["F1"], _SMOOTHED_STEPS // 2, "edge"), window, "valid")
    return {"score": _SCORE_STEPS.copy(), **means}, int(smoothed.argmax())
