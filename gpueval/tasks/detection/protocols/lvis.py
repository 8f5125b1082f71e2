"""LVIS's protocol: a cap and the federated rules decide what COCO's protocol gets to see."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from gpueval.datasets.predictions import Batch, send
from gpueval.errors import OptionError
from gpueval.ops.groups import find_groups, narrowed, places_in_runs, rank_within
from gpueval.structures.coco import CocoDetections, CocoResults, CocoTruth
from gpueval.structures.lvis import FREQUENCIES, LvisTruth
from gpueval.structures.scores import Departure, Layout, Noted, Scores
from gpueval.structures.tables import Table
from gpueval.tasks.detection.checks import check_coco
from gpueval.tasks.detection.protocols.coco.protocol import CocoProtocol
from gpueval.tasks.detection.protocols.coco.summary import CocoSettings, Metric, mean_of_defined, summary_line
from gpueval.tasks.detection.rules import CocoRules, LvisRules
from gpueval.tasks.labels import Classes

_USUAL_CAPS = {"lvis-api": 300, "fixed": 10_000}
_NO_CAP = 2**31
_MOST_BEYOND_CAP = 0.1  # of the objects; LVIS itself has some images with more than 300


class LvisProtocol(CocoProtocol):
    title = "LVIS"

    def __init__(self, rules: LvisRules) -> None:
        super().__init__(CocoRules(kind=rules.kind, iou_thresholds=rules.iou_thresholds, categories=rules.categories))
        self.convention, self.by_class = rules.convention, rules.convention == "fixed"
        self.cap = int(rules.max_detections[0]) if rules.max_detections else _USUAL_CAPS[rules.convention]
        # After LVIS's own cap, no image has more than that of a class, so COCO's cap cuts nothing.
        self.settings = replace(self.settings, max_detections=(self.cap,))

    def judge(self, truth: CocoTruth) -> list[str]:
        usual = replace(CocoSettings.of(CocoRules(kind=self.options.kind)), max_detections=(self._usual_cap,))
        return [] if len(self._chosen(truth)) == len(truth.categories) and self.settings == usual else [Departure()]

    def from_model(
        self, truth: CocoTruth, rows: Any, classes: Classes | None, any_label: bool = False
    ) -> Noted[CocoResults]:
        """Capped already, since these are the results that are saved."""
        found = super().from_model(truth, rows, classes, any_label)
        return found.map(lambda own: replace(own, rows=self._capped(own, len(truth.ids))))

    def tabulate(self, batch: Batch) -> tuple[Table, ...]:
        raise OptionError(
            "Evaluator has no rules for LVIS, which need the annotation file's negative labels and frequencies. "
            "Collect the predictions and call gpueval.score."
        )

    def score(self, truth: CocoTruth, predictions: CocoResults, backend: str) -> Scores:
        assert isinstance(truth, LvisTruth)
        capped, objects = self._capped(predictions, len(truth.ids)), truth.rows.where(truth.rows.area > 0)
        labels = len(predictions.category_ids)

        def keys(pairs: Tensor) -> Tensor:
            return send(pairs[:, 0] * labels + pairs[:, 1], objects.device)

        verified = torch.cat([objects.frame * labels + objects.label, keys(truth.negative)])
        rows = capped.where(_among(capped.frame * labels + capped.label, verified))
        if self.by_class and predictions.masks:  # whatever boxes came with the masks
            rows = replace(rows, area=send(predictions.masks.area, rows.device)[rows.shape])
        rows = rows.where(rows.area > 0)
        # A detection that lies in no size range is ignored unless it matches, which is the rule for these.
        excused = _among(rows.frame * labels + rows.label, keys(truth.not_exhaustive))
        rows = replace(rows, area=rows.area.masked_fill(excused, -1))
        scores = super().score(replace(truth, rows=objects), replace(predictions, rows=rows), backend)
        counts = {"detections": len(predictions), "within_cap": len(capped), "scored": len(rows)}
        evidence, frequencies = scores.evidence, [truth.frequencies[label] for label in self._chosen(truth)]
        assert evidence is not None
        evidence = replace(
            evidence,
            family="lvis",
            truth=evidence.truth | {"labels": {"negative": truth.negative, "not_exhaustive": truth.not_exhaustive}},
            settings=evidence.settings | {"convention": self.convention},
            facts=evidence.facts | counts | {"frequencies": frequencies},
        )
        scores = replace(scores, details={**scores.details, "detections": len(predictions)}, evidence=evidence)
        return self.in_own_terms(scores, evidence.settings["categories"], frequencies)

    def check(self, truth: CocoTruth, predictions: CocoResults) -> list[str]:
        def ap(results: CocoResults) -> float:
            return self.score(truth, results, "torch").metrics["AP"]

        objects, rows, notes = self.objects(truth), predictions.rows, []
        # What is usual on LVIS is no sign of a mistake: a class of the tail that a model never predicts ...
        tail = torch.tensor([own != "f" for own in cast(LvisTruth, truth).frequencies])
        unseen = tail & (rows.label.bincount(minlength=len(tail))[: len(tail)] == 0)
        spared = objects.difficult | unseen[objects.label]
        if not self.by_class:  # ... and a few images with more objects than the cap
            beyond = ~_best(objects.frame, (~objects.difficult).double(), len(truth.ids), self.cap) & ~objects.difficult
            spared |= beyond
            if (count := int(beyond.sum())) > _MOST_BEYOND_CAP * len(beyond):
                notes.append(
                    f"Only the best {self.cap:,} detections of an image count, so {count:,} of {len(beyond):,} objects "
                    "cannot be found. Raise max_detections= (--max-detections), or pass convention='fixed'."
                )
        elif len(rows) and (most := int(rows.frame.bincount().max())) <= _USUAL_CAPS["lvis-api"]:
            notes.append(
                f"No image has more than {most} detections, so the results look cut for each image, which understates "
                f"fixed AP. Lift the model's own cap: fixed AP takes the best {self.cap:,} of each class."
            )
        return notes + check_coco(
            truth, replace(objects, difficult=spared), predictions, self.settings.kind, _NO_CAP, ap
        )

    @property
    def _usual_cap(self) -> int:
        return _USUAL_CAPS[self.convention]

    def _capped(self, results: CocoResults, frames: int) -> CocoDetections:
        rows = results.rows
        groups, count = (rows.label, len(results.category_ids)) if self.by_class else (rows.frame, frames)
        kept = _best(groups, rows.score, count, self.cap)
        return rows if kept.all() else rows.where(kept)

    def in_own_terms(self, scores: Scores, categories: Sequence[str], frequencies: Sequence[str]) -> Scores:
        """With LVIS's metrics, and its cap beside them."""
        coco = dict(scores.metrics)
        ap = np.array([coco[f"AP/{name}"] for name in categories])
        coco |= {f"AP{own}": mean_of_defined(ap[np.array(frequencies) == own]) for own in FREQUENCIES}
        coco["AR"] = coco.pop(f"AR{self.cap}")
        metrics = {own.name: coco[own.name] for own in self._metrics()} | coco

        cap, layouts = f"best {self.cap:,} of each {'class' if self.by_class else 'image'}", scores.layouts[:-2]
        for stem in ("AP", "AR"):
            heads = [own.name for own in self._metrics() if own.name.startswith(stem)]
            layouts.append(Layout(cap, heads, [(self.settings.kind, [*heads])], 1))
        details = {**scores.details, "summary": self._summary(metrics)}
        return replace(scores, metrics=metrics, layouts=layouts, details=details)

    def _metrics(self) -> Sequence[Metric]:
        """In lvis-api's order."""

        def by_size(stem: str) -> list[Metric]:
            return [Metric(stem + size, self.cap, size) for size in "sml"]

        strict = [Metric("AP", self.cap), Metric("AP50", self.cap, "all", 0.5), Metric("AP75", self.cap, "all", 0.75)]
        by_frequency = [Metric(f"AP{own}", self.cap) for own in FREQUENCIES]
        return [*strict, *by_size("AP"), *by_frequency, Metric("AR", self.cap), *by_size("AR")]

    def _summary(self, metrics: dict[str, float]) -> str:
        """The lines that lvis-api prints."""
        groups = {f"AP{own}": own for own in FREQUENCIES}
        return "\n".join(
            summary_line(
                own, self.settings.iou_thresholds, metrics[own.name], f"catIds={groups.get(own.name, 'all'):>3}"
            )
            for own in self._metrics()
        )


def _best(groups: Tensor, scores: Tensor, group_count: int, cap: int) -> Tensor:
    """Which rows are among the `cap` best of their group. Equal scores keep their order."""
    kept = (groups.bincount(minlength=group_count) <= cap).index_select(0, groups)
    rows = (~kept).nonzero().squeeze(1)  # usually none, since models stop at the cap
    own = narrowed(groups.index_select(0, rows), group_count)
    order = rank_within(own, scores.index_select(0, rows))
    return kept.index_copy_(0, rows.index_select(0, order), places_in_runs(own.index_select(0, order)) < cap)


def _among(keys: Tensor, listed: Tensor) -> Tensor:
    return find_groups(listed.sort().values, keys)[1] > 0
