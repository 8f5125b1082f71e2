"""The benchmarks without restarts: their success and precision plots, and the losses of the target."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gpueval.datasets.tracking.editions import read_listed
from gpueval.datasets.tracking.videos import Video
from gpueval.report.content import Cell, Chart, Plot, Section, Series, Sheet
from gpueval.structures.scores import Array, Floats, Scores
from gpueval.structures.tracks import Tracks, VideoTruth
from gpueval.tasks.tracking.diagnosis.base import RECOVERED, SOON, Mask, Rows, TrackingAnalysis
from gpueval.tasks.tracking.evidence import with_short_evidence
from gpueval.tasks.tracking.options import Got10kRules
from gpueval.tasks.tracking.protocols import lasot, trackingnet
from gpueval.tasks.tracking.protocols.got10k import Got10kProtocol
from gpueval.tasks.tracking.protocols.success import curve_scores

# Each curve's title, its x axis, and the metrics that may stand in its legend.
_CURVES = {
    "success": ("Success", "overlap threshold", ("success_auc", "ao")),
    "precision": ("Precision", "location error threshold, pixels", ("precision@20", "precision_auc")),
    "norm_precision": (
        "Normalised precision",
        "location error threshold, target sizes",
        ("norm_precision@0.2", "norm_precision_auc"),
    ),
}


class OnePassAnalysis(TrackingAnalysis):
    events_name = "losses"
    ranked_by = ("success_auc", "AUC")  # a metric of each sequence, and its label

    @property
    def attributes(self) -> dict[str, list[int]]:
        return dict(self.evidence.facts["attributes"])

    @cached_property
    def overlap(self) -> Floats:
        return self.evidence.predicted["tracks"]["overlap"].double().numpy()

    def read_videos(self, names: Sequence[str]) -> list[Video]:
        return read_listed(self.evidence.facts["root"], self.evidence.facts["layout"], names)

    def labels(self) -> dict[str, Mask]:
        """The frames of each attribute, and those in which the target has just come back."""
        labels = {name: np.isin(self.owners, own) for name, own in self.attributes.items()}
        if "absent" in self.evidence.truth:
            absent, frames = self.evidence.truth["absent"]["absent"].numpy(), np.arange(len(self.owners))
            last = np.maximum.accumulate(np.where(absent, frames, -1 - SOON))
            labels["back from an absence"] = (
                ~absent & (frames - last <= SOON) & (self.owners[last.clip(min=0)] == self.owners)
            )
        return labels

    def more_columns(self) -> dict[str, Array]:
        absent = self.evidence.truth.get("absent")
        return {"absent": absent["absent"].numpy()[self.rows["frame"]]} if absent else {}

    def rescore(self, truth: VideoTruth, tracks: Tracks, rows: Tensor) -> Scores:
        """From each sequence's curves, since the evidence has rounded boxes."""
        settings, shares = self.evidence.settings, {}
        for kind in _CURVES:
            thresholds, _ = self.curves[kind].values()
            shares[kind] = thresholds, np.array([self.curves[f"{kind}/{name}"][kind] for name in truth.ids])
        metrics = trackingnet.METRICS if settings["convention"] == "devkit" else lasot.METRICS
        scores = curve_scores(truth, shares, metrics, drops_zeros=settings["convention"] == "matlab")
        return with_short_evidence(scores, "lasot", truth, tracks, torch.from_numpy(self.overlap)[rows], settings)

    def exact(self, rows: Tensor) -> dict[str, Any]:
        """What the protocol's `summarize` takes of some rows."""
        return {name: column[rows] for name, column in self.evidence.predicted["exact"].items()}

    def plots(self) -> list[Plot]:
        def plot(kind: str, title: str, suffixes: dict[str, str]) -> Plot:
            name, axis, metrics = _CURVES[kind]
            metric, charts = next(own for own in metrics if own in self.metrics), []
            for heading, suffix in suffixes.items():
                x, y = self.curves[kind + suffix].values()
                charts.append(Chart(heading, [Series("", x, y, self.metrics[metric + suffix])]))
            return Plot(
                f"{name} {title}", axis, f"{name.lower()} rate", charts, (0, float(x[-1])), (0, 1), len(charts) > 1
            )

        groups = {"plot": {self.evidence.settings.get("protocol", "ope").upper(): ""}}
        if attributes := self.attributes:
            groups["by attribute"] = {f"{name} ({len(own)})": f"/{name}" for name, own in attributes.items()}
        return [plot(kind, *group) for group in groups.items() for kind in _CURVES if kind in self.curves]

    def breakdowns(self) -> list[Sheet]:
        groups = {"sequence": self.sequences, "attribute": list(self.attributes)}
        metrics = [name for name in self.metrics if f"{name}/{self.sequences[0]}" in self.metrics]
        return [self.metric_sheet(title, names, metrics) for title, names in groups.items() if names]

    def diagnose(self) -> list[Section]:
        lost = self._lost()
        losses = np.flatnonzero(lost & (self.rows["first"] | ~np.roll(lost, 1)))
        return [self._loss_section(lost, losses), self.worst(losses), *self.fit_sections(), *self.run_sections()]

    def by_sequence(self) -> list[float]:
        return [self.metrics[f"{self.ranked_by[0]}/{name}"] for name in self.sequences]

    def worst(self, events: Rows) -> Section:
        summaries = [f"{self.ranked_by[1]} {value:.3f}" for value in self.by_sequence()]
        return self.worst_section((-np.nan_to_num(self.by_sequence(), nan=1)).tolist(), summaries, events)

    def _lost(self) -> Mask:
        """From a row without overlap up to the next that is back on the target."""
        missed, rows = self.overlap == 0, np.arange(len(self.overlap))
        decisive = missed | (self.overlap >= RECOVERED) | self.rows["first"]
        return np.asarray(missed[np.maximum.accumulate(np.where(decisive, rows, 0))])

    def _loss_section(self, lost: Mask, losses: Rows) -> Section:
        held = self.overlap[~lost & ~np.isnan(self.overlap)]
        segment_overlap = float(held.mean()) if len(held) else np.nan
        between = f"The segment overlap, the length-weighted mean IoU between losses, is {segment_overlap:.3f}."
        # A loss ends at its recovery, at the next run's first row, or after the last row.
        stops = np.flatnonzero(np.append(~lost | self.rows["first"], True))
        ends = stops[np.searchsorted(stops, losses, "right")]
        recovered = ~np.append(self.rows["first"], True)[ends]
        soon = float((recovered & (ends - losses <= SOON)).mean()) if len(losses) else np.nan
        summary: list[list[Cell]] = [
            ["losses", len(losses)],
            ["recovered", int(recovered.sum())],
            [f"share recovered within {SOON} frames", soon],
            ["share of frames lost", float(lost.mean())],
            ["segment overlap", segment_overlap],
        ]
        totals = Sheet("recovery", ["measure", "value"], summary)
        if not len(losses):
            return Section("Losses", ["The tracker never loses its target.", between], [totals])

        conditions = self.conditions(self.labels())
        cause, counts = self.by_condition(losses, conditions)
        back = [int(end) if found else None for end, found in zip(ends, recovered, strict=True)]
        more: dict[str, list[Cell]] = {
            "frames lost": (ends - losses).tolist(),
            "recovery frame": ["never" if row is None else int(self.rows["local frame"][row]) for row in back],
            "recovery IoU": ["" if row is None else float(self.overlap[row]) for row in back],
        }
        findings = [
            f"Losses of the target: {len(losses):,}, which take {lost.mean():.1%} of the frames.{cause}",
            f"{recovered.mean():.0%} of the losses end with an IoU of {RECOVERED} or more, "
            f"and {soon:.0%} do within {SOON} frames.",
            between,
        ]
        return Section("Losses", findings, [totals, counts, self.event_sheet(losses, conditions, more)])

    def resample(self, copies: Tensor) -> Tensor:
        values = self.on_device(self.by_sequence()).nan_to_num()
        counted = copies.double() * self.weights(values)
        return (counted * values).sum(1) / counted.sum(1)

    def weights(self, values: Tensor) -> Tensor | int:
        """Of the sequences in the headline metric."""
        return values > 0 if self.evidence.settings["convention"] == "matlab" else 1


class Got10kAnalysis(OnePassAnalysis):
    ranked_by = ("ao", "AO")

    def rescore(self, truth: VideoTruth, tracks: Tracks, rows: Tensor) -> Scores:
        return Got10kProtocol(Got10kRules()).summarize(truth, tracks, **self.exact(rows))

    def weights(self, values: Tensor) -> Tensor:
        return self.on_device(np.bincount(self.rows["sequence"], ~np.isnan(self.overlap)))
