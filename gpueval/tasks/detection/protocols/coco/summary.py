"""COCO's settings, and their metrics, curves and tables. Floats are summed on the host, so no device changes them."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gpueval.structures.coco import KEYPOINTS
from gpueval.structures.scores import Array, Curve, Layout, Scores
from gpueval.tasks.detection.protocols.coco.matching import SIZE_RANGES
from gpueval.tasks.detection.rules import CocoKeypointRules, CocoRules

RECALL_LEVELS = np.arange(101) * 0.01  # ten of these differ from k / 100, as they do in pycocotools
_MOST_PRINTED = 25  # more classes would bury the summary

# Computed as pycocotools computes them, last bits included: the ninth threshold is 0.8999999999999999.
_THRESHOLDS = np.linspace(0.5, 0.95, 10)
_SIGMAS = np.array([26, 25, 25, 35, 35, 79, 79, 72, 72, 62, 62, 107, 107, 87, 87, 89, 89]) / 100 / 10


@dataclass(frozen=True)
class CocoSettings:
    kind: str
    iou_thresholds: tuple[float, ...]  # rising
    max_detections: tuple[int, ...]  # rising caps for each image and category; AP uses the last
    sigmas: tuple[float, ...]  # one for each keypoint

    @classmethod
    def of(cls, rules: CocoRules) -> "CocoSettings":
        caps, posed = set(map(int, rules.max_detections)), isinstance(rules, CocoKeypointRules)
        if len(rules.max_detections) == 1 and not posed:
            caps |= {cap for cap in (1, 10) if cap < max(caps)}
        thresholds = sorted(set(map(float, rules.iou_thresholds or _THRESHOLDS)))
        sigmas = (rules.sigmas or _SIGMAS) if isinstance(rules, CocoKeypointRules) else ()
        return cls(rules.kind, tuple(thresholds), tuple(sorted(caps)), tuple(map(float, sigmas)))

    def details(self) -> dict[str, object]:
        return {name: list(value) for name, value in vars(self).items() if name != "kind" and value}


class Metric(NamedTuple):
    name: str  # starts with AP or AR
    cap: int
    size: str = "all"
    threshold: float | None = None  # None: the mean over all


def metrics_of(settings: CocoSettings) -> list[Metric]:
    """In the order of pycocotools' `stats`."""
    cap, keypoints = settings.max_detections[-1], settings.kind == KEYPOINTS

    def by_threshold(stem: str) -> list[Metric]:
        return [Metric(stem, cap), Metric(f"{stem}50", cap, "all", 0.5), Metric(f"{stem}75", cap, "all", 0.75)]

    def by_size(stem: str) -> list[Metric]:
        return [Metric(stem + size[0], cap, size) for size in list(SIZE_RANGES)[1 + keypoints :]]

    recalls = by_threshold("AR") if keypoints else [Metric(f"AR{own}", own) for own in settings.max_detections]
    return by_threshold("AP") + by_size("AP") + recalls + by_size("AR")


def summarize(settings: CocoSettings, categories: Sequence[str], precision: Array, recall: Array) -> Scores:
    """From precision [sizes, thresholds, categories, levels] and recall [sizes + lower caps, thresholds, categories].

    Recall is NaN where a category has nothing to find.
    """
    ap = np.where(np.isnan(recall[: len(precision)]), np.nan, precision.mean(3))
    thresholds, lower_caps = np.array(settings.iou_thresholds), settings.max_detections[:-1]

    def by_category(metric: Metric) -> Array:
        lower = metric.cap in lower_caps
        row = len(ap) + lower_caps.index(metric.cap) if lower else list(SIZE_RANGES).index(metric.size)
        values = (ap if metric.name.startswith("AP") else recall)[row]
        return _mean(values if metric.threshold is None else values[abs(thresholds - metric.threshold) < 1e-9])

    columns = {metric.name: by_category(metric) for metric in metrics_of(settings)}
    metrics = {name: mean_of_defined(values) for name, values in columns.items()}
    layouts = []
    for stem in ("AP", "AR"):
        heads = [name for name in columns if name.startswith(stem)]
        layouts.append(Layout("", heads, [(settings.kind, [*heads])], 1))
    return with_classes(metrics, layouts, categories, columns, thresholds, precision[0])


def with_classes(
    metrics: dict[str, float],
    layouts: list[Layout],
    categories: Sequence[str],
    columns: Mapping[str, Array],
    thresholds: Array,
    precision: Array,
) -> Scores:
    """Adds each category's AP and AP50 from `columns`, and curves from `precision` [thresholds, categories, levels]."""
    for stem in ("AP", "AP50"):
        metrics |= {f"{stem}/{name}": value for name, value in zip(categories, columns[stem].tolist(), strict=True)}
    present = ~np.isnan(columns["AP"])
    names = [name for name, there in zip(categories, present, strict=True) if there]
    own = precision.swapaxes(0, 1)[present]
    curves = {f"PR/{name}": _curve(thresholds, values) for name, values in zip(names, own, strict=True)}
    if 1 < len(names) <= _MOST_PRINTED:
        layouts = [Layout("class", ["AP", "AP50"], [(n, [f"AP/{n}", f"AP50/{n}"]) for n in names], 1), *layouts]
    notes = [] if names else ["There is no ground truth to find, so every metric is NaN."]
    return Scores(metrics, {"PR": _curve(thresholds, _mean(own))} | curves, layouts, notes)


def mean_of_defined(values: Array) -> float:
    return float(_mean(values[~np.isnan(values)]))


def _mean(values: Array) -> Array:
    return np.asarray(values.mean(0)) if len(values) else np.full(values.shape[1:], np.nan)


def _curve(thresholds: Array, precision: Array) -> Curve:
    each = {f"precision{threshold * 100:g}": row for threshold, row in zip(thresholds.tolist(), precision, strict=True)}
    return {"recall": RECALL_LEVELS.copy(), "precision": precision.mean(0), **each}


def summary_text(settings: CocoSettings, metrics: Mapping[str, float]) -> str:
    """The lines that pycocotools prints, for the scripts that parse them."""
    return "\n".join(summary_line(own, settings.iou_thresholds, metrics[own.name]) for own in metrics_of(settings))


def summary_line(metric: Metric, thresholds: Sequence[float], value: float, more: str = "") -> str:
    """Here alone, undefined is -1."""
    name, cap, size, threshold = metric
    title = "Precision" if name.startswith("AP") else "Recall"
    span = f"{thresholds[0]:.2f}:{thresholds[-1]:.2f}" if threshold is None else f"{threshold:.2f}"
    where = f"IoU={span:9} | area={size:>6} | maxDets={cap:3} {more}"
    return f" Average {title:10} ({name[:2]}) @[ {where}] = {-1 if math.isnan(value) else value:.3f}"
