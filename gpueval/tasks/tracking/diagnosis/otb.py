"""OTB."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
from torch import Tensor

from gpueval.datasets.tracking.otb import read_otb
from gpueval.datasets.tracking.videos import Video
from gpueval.report.content import Cell, Chart, Plot, Section, Series, Sheet
from gpueval.structures.scores import Floats
from gpueval.tasks.tracking.diagnosis.base import RECOVERED, SOON, Mask, Rows, TrackingAnalysis
from gpueval.tasks.tracking.options import OtbRules
from gpueval.tasks.tracking.protocols.otb import HEADLINES, OtbProtocol


class OtbAnalysis(TrackingAnalysis):
    events_name = "losses"

    @property
    def attributes(self) -> dict[str, list[int]]:
        return dict(self.evidence.facts["attributes"])

    @cached_property
    def overlap(self) -> Floats:
        protocol = OtbProtocol(OtbRules(**self.evidence.settings))
        return protocol.match(self.tracks, self.targets, "torch")[0].cpu().numpy()

    def read_videos(self, names: Sequence[str]) -> list[Video]:
        return read_otb(self.evidence.facts["root"], "otb100", names, None)

    def plots(self) -> list[Plot]:
        def plot(kind: str, title: str, suffixes: dict[str, str]) -> Plot:
            metric, axis, reach = {
                "success": ("success_auc", "overlap threshold", 1),
                "precision": ("precision@20", "location error threshold, pixels", 50),
            }[kind]
            charts = []
            for heading, suffix in suffixes.items():
                x, y = self.curves[kind + suffix].values()
                charts.append(Chart(heading, [Series("", x, y, self.metrics[metric + suffix])]))
            return Plot(f"{kind.title()} {title}", axis, f"{kind} rate", charts, (0, reach), (0, 1))

        groups = {"plot": {self.evidence.settings["protocol"].upper(): ""}}
        if attributes := self.attributes:
            groups["by attribute"] = {f"{name} ({len(own)})": f"/{name}" for name, own in attributes.items()}
        return [plot(kind, *group) for group in groups.items() for kind in ("success", "precision")]

    def breakdowns(self) -> list[Sheet]:
        groups = {"sequence": self.sequences, "attribute": list(self.attributes)}
        return [self.metric_sheet(title, names, HEADLINES) for title, names in groups.items() if names]

    def diagnose(self) -> list[Section]:
        lost = self._lost()
        losses = np.flatnonzero(lost & (self.rows["first"] | ~np.roll(lost, 1)))
        auc = [self.metrics[f"success_auc/{name}"] for name in self.sequences]
        return [
            self._loss_section(lost, losses),
            *self.fit_sections(np.nan_to_num(self.curves["success"]["success"])),
            self.worst_section([-value for value in auc], [f"AUC {value:.3f}" for value in auc], losses),
            *self.run_sections(),
        ]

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

        conditions = self.conditions({name: np.isin(self.owners, own) for name, own in self.attributes.items()})
        cause, counts = self.by_condition(losses, conditions)
        back = [int(end) if found else None for end, found in zip(ends, recovered, strict=True)]
        more: dict[str, list[Cell]] = {
            "frames lost": (ends - losses).tolist(),
            "recovery frame": ["never" if row is None else int(self.rows["local frame"][row]) for row in back],
            "recovery IoU": ["" if row is None else float(self.overlap[row]) for row in back],
        }
        findings = [
            f"Losses of the target: {len(losses):,}, which take {lost.mean():.1%} of the frames. {cause}",
            f"{recovered.mean():.0%} of the losses end with an IoU of {RECOVERED} or more, "
            f"and {soon:.0%} do within {SOON} frames.",
            between,
        ]
        return Section("Losses", findings, [totals, counts, self.event_sheet(losses, conditions, more)])

    def resample(self, copies: Tensor) -> Tensor:
        auc = self.on_device([self.metrics[f"success_auc/{name}"] for name in self.sequences])
        counted = copies.double() * (auc > 0 if self.evidence.settings["convention"] == "matlab" else 1)
        return (counted * auc).sum(1) / counted.sum(1)
