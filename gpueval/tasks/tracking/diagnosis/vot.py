"""VOT."""

import math
from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from gpueval.datasets.tracking.videos import Video
from gpueval.datasets.tracking.vot import read_vot
from gpueval.report.content import Cell, Chart, Plot, Section, Series, Sheet, named
from gpueval.structures.scores import Array, Floats, Scores, ratio
from gpueval.structures.tracks import BOX, FAILED, STARTED, TAGS, Tracks, VideoTruth
from gpueval.tasks.tracking.diagnosis.base import RECOVERED, SOON, Mask, Rows, TrackingAnalysis
from gpueval.tasks.tracking.options import VotRules
from gpueval.tasks.tracking.protocols.vot import VotProtocol, row_overlaps
from gpueval.tasks.tracking.protocols.vot_eao import Fragments

_AFTER_RESTART = 30  # frames


class VotAnalysis(TrackingAnalysis):
    events_name = "failures"

    @cached_property
    def _matches(self) -> Floats:
        return row_overlaps(self.tracks, self.targets, self.evidence.truth["sizes"]["sizes"], "torch")

    @cached_property
    def overlap(self) -> Floats:
        return np.where(self.rows["kind"] == FAILED, 0, self._matches[0])

    @cached_property
    def _tags(self) -> dict[str, Mask]:
        """The frames of each tag that occurs."""
        masks = zip(TAGS, self.evidence.truth["tags"]["tags"].numpy(), strict=True)
        return {tag: frames for tag, frames in masks if frames.any()}

    def read_videos(self, names: Sequence[str]) -> list[Video]:
        return read_vot(self.evidence.facts["root"], self.evidence.facts["benchmark"], names, None)

    def more_columns(self) -> dict[str, Array]:
        return {"state": named(["skipped", "start", "failure", "tracked"], self.rows["kind"].clip(max=BOX - 1))}

    def rescore(self, truth: VideoTruth, tracks: Tracks, rows: Tensor) -> Scores:
        low, high = self.evidence.settings["eao_interval"]
        return VotProtocol(VotRules(official_interval=(low, high))).score(truth, tracks, "torch")

    def plots(self) -> list[Plot]:
        low, high = self.evidence.settings["eao_interval"]

        def expected(title: str, keys: dict[str, str]) -> Plot:
            charts = []
            for heading, key in keys.items():
                length, overlap = (values[: 2 * high] for values in self.curves[key].values())
                charts.append(Chart(heading, [Series("", length, overlap, self.metrics[key])], marks=(low, high)))
            return Plot(title, "run length, frames", "expected overlap", charts, y_range=(0, 1))

        # As in the challenge's papers: the chance of getting through 100 frames.
        point = Series("", [math.exp(-self.metrics["robustness"])], [self.metrics["accuracy"]], self.metrics["eao"])
        chart = Chart("EAO", [point], points=True)
        return [
            expected("Expected overlap", {"EAO is the mean between the dotted lines": "eao"}),
            Plot("Accuracy and robustness", "chance of no failure in 100 frames", "accuracy", [chart], (0, 1), (0, 1)),
            *([expected("Expected overlap by tag", {tag: f"eao/{tag}" for tag in self._tags})] if self._tags else []),
        ]

    def breakdowns(self) -> list[Sheet]:
        by_sequence = self.metric_sheet("sequence", self.sequences, ["accuracy", "robustness", "failures"])
        return [by_sequence, *([self.metric_sheet("tag", list(self._tags), ["eao"])] if self._tags else [])]

    def diagnose(self) -> list[Section]:
        failures = np.flatnonzero(self.rows["kind"] == FAILED)
        scores = [(self.metrics[f"failures/{name}"], self.metrics[f"accuracy/{name}"]) for name in self.sequences]
        badness = [(count, -np.nan_to_num(accuracy, nan=1)) for count, accuracy in scores]
        summaries = [f"failures {count:.3g}, accuracy {accuracy:.2f}" for count, accuracy in scores]
        sections = [self._failure_section(failures), self.worst_section(badness, summaries, failures)]
        return [*sections, *self.fit_sections(), *self._recovery_sections(), *self.run_sections()]

    def _failure_section(self, failures: Rows) -> Section:
        if not len(failures):
            return Section("Failures", ["The tracker never fails."])
        conditions = self.conditions(self._tags)
        cause, counts = self.by_condition(failures, conditions)
        runs = int(self.rows["run"][-1]) + 1
        finding = f"Failures: {len(failures):,}, in {len(set(self.rows['run'][failures])):,} of {runs:,} runs.{cause}"
        return Section("Failures", [finding], [counts, self.event_sheet(failures, conditions, {})])

    def _recovery_sections(self) -> list[Section]:
        """How the tracker fares from each restart to its next failure, or to the end of its run."""
        kind, first = self.rows["kind"], self.rows["first"]
        stops = np.flatnonzero(np.append(first | (kind == FAILED) | (kind == STARTED), True))
        restarts = np.flatnonzero((kind == STARTED) & ~first)
        restarts = restarts[~np.append(first, True)[restarts + 1]]  # one in a run's last frame shows nothing
        if not len(restarts):
            return []
        ends = stops[np.searchsorted(stops, restarts, "right")]
        failed, held = np.append(kind == FAILED, False)[ends], ends - restarts - 1
        failed_soon = failed & (held < SOON)

        steps = np.arange(1, _AFTER_RESTART + 1)
        # As in EAO, the overlap is 0 from a failure on.
        following = np.nan_to_num(self.overlap)[(restarts[:, None] + steps).clip(max=len(kind) - 1)]
        after = np.where(steps <= held[:, None], following, np.where(failed, 0, np.nan)[:, None])
        early = ratio(np.nansum(after[:, :SOON], 1), np.isfinite(after[:, :SOON]).sum(1))
        recovered = ~failed_soon & (after[:, :SOON] >= RECOVERED).any(1)
        summary: list[list[Cell]] = [
            ["restarts", len(restarts)],
            ["recovered", int(recovered.sum())],
            [f"share recovered within {SOON} frames", float(recovered.mean())],
            [f"share failing again within {SOON} frames", float(failed_soon.mean())],
            ["median frames tracked", float(np.median(held))],
        ]
        more: dict[str, list[Cell]] = {
            "recovered": np.where(recovered, "yes", "no").tolist(),
            f"IoU over {SOON} frames": early.tolist(),
            "frames tracked": held.tolist(),
            "until": np.where(failed, "a failure", "the end").tolist(),
        }
        finding = (
            f"Restarts: {len(restarts):,}. Within {SOON} frames, {recovered.mean():.0%} reach an IoU of {RECOVERED} "
            f"and do not fail, and {failed_soon.mean():.0%} fail again."
        )
        curve = Series("", steps, ratio(np.nansum(after, 0), np.isfinite(after).sum(0)))
        plot = Plot("Overlap after a restart", "frames", "mean IoU", [Chart("", [curve])], y_range=(0, 1))
        sheets = [Sheet("recovery", ["measure", "value"], summary), Sheet.of("restarts", self.places(restarts) | more)]
        return [Section("Recovery", [finding], sheets, [plot])]

    @cached_property
    def _totals(self) -> tuple[Tensor, Tensor, Tensor]:
        """What each sequence adds above and below the line of the expected overlap, by length; and its own length."""
        lengths = np.bincount(self.owners)
        totals = []
        for number, length in enumerate(lengths):
            own = slice(*np.searchsorted(self.rows["sequence"], [number, number + 1]))
            run = self.rows["local run"][own] - 1
            fragments = Fragments(self._matches[1, own], self.rows["kind"][own] == FAILED, run, lengths.max())
            totals.append(fragments.totals(np.full(len(run), length / len(run))))
        sums, weights = self.on_device(totals)[..., : self.evidence.settings["eao_interval"][1]].unbind(1)
        return sums, weights, self.on_device(lengths)

    def resample(self, copies: Tensor) -> Tensor:
        (sums, weights, lengths), counts = self._totals, copies.double()
        weight = counts @ weights
        expected = (counts @ sums.nan_to_num() / weight).masked_fill_(weight == 0, 0)
        expected[:, 0] = 1
        too_long = torch.arange(sums.shape[1], device=self.device) >= (lengths * (copies > 0)).amax(1, keepdim=True)
        expected.masked_fill_(too_long | (counts @ sums.isnan().double() > 0), torch.nan)
        return expected[:, self.evidence.settings["eao_interval"][0] - 1 :].nanmean(1)
