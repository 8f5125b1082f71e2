"""VOT2018's long-term challenge, and VOT2020."""

import numpy as np
import torch
from torch import Tensor

from gpueval.report.content import Cell, Chart, Plot, Section, Series, Sheet
from gpueval.structures.scores import Array, Scores
from gpueval.structures.tracks import Tracks, VideoTruth
from gpueval.tasks.tracking.diagnosis.one_pass import OnePassAnalysis
from gpueval.tasks.tracking.options import AnchorRules, LongTermRules
from gpueval.tasks.tracking.protocols.long_term import LongTermProtocol
from gpueval.tasks.tracking.protocols.vot2020 import AnchorProtocol


class LongTermAnalysis(OnePassAnalysis):
    ranked_by = ("f_score", "F-score")

    def more_columns(self) -> dict[str, Array]:
        confidence, reported = self.evidence.predicted["exact"]["confidence"], self.evidence.predicted["reported"]
        return super().more_columns() | {"confidence": confidence.numpy(), "reported": reported["reported"].numpy()}

    def rescore(self, truth: VideoTruth, tracks: Tracks, rows: Tensor) -> Scores:
        return LongTermProtocol(LongTermRules(**self.evidence.settings)).summarize(truth, tracks, **self.exact(rows))

    def plots(self) -> list[Plot]:
        curve, best = self.curves["PR"], self.metrics["f_score"]
        tradeoff = Chart("", [Series("", curve["recall"], curve["precision"], best)])
        by_rank = Chart("", [Series("", np.linspace(0, 1, len(curve["f_score"])), curve["f_score"], best)])
        return [
            Plot("Tracking precision and recall", "recall", "precision", [tradeoff], (0, 1), (0, 1)),
            Plot(
                "F-score", "thresholds, from the highest confidence to the lowest", "F-score", [by_rank], (0, 1), (0, 1)
            ),
        ]

    def diagnose(self) -> list[Section]:
        return [self._confidence_section(), *super().diagnose()]

    def _confidence_section(self) -> Section:
        reported = self.evidence.predicted["reported"]["reported"].numpy()
        absent = self.evidence.truth["absent"]["absent"].numpy()[self.rows["frame"]]
        groups = {
            "on the target": self.overlap > 0,
            "off the target": self.overlap == 0,
            "the target is absent": absent,
        }
        shares = {name: float(reported[rows].mean()) for name, rows in groups.items() if rows.any()}
        rows: list[list[Cell]] = [[name, int(groups[name].sum()), share] for name, share in shares.items()]
        parts = "; ".join(f"{name}, {share:.0%}" for name, share in shares.items())
        finding = f"At the best threshold, the share of frames in which the tracker reports its target is: {parts}."
        return Section("Confidence", [finding], [Sheet("confidence", ["state", "frames", "share reported"], rows)])

    def resample(self, copies: Tensor) -> Tensor:
        """At the thresholds of the whole data set."""
        weights, curves = copies.double() / copies.sum(1, keepdim=True), self.evidence.predicted["curves"]
        precision, recall = (weights @ curves[name].to(self.device) for name in ("precision", "recall"))
        return (2 * precision * recall / (precision + recall)).nan_to_num_().amax(1)


class AnchorAnalysis(OnePassAnalysis):
    events_name, ranked_by = "failures", ("robustness", "robustness")

    def more_columns(self) -> dict[str, Array]:
        run, tracked = self.rows["run"], self.evidence.predicted["tracked"]["tracked"].numpy()
        return {"failed": np.arange(len(run)) - np.searchsorted(run, run) >= tracked[run]}

    def rescore(self, truth: VideoTruth, tracks: Tracks, rows: Tensor) -> Scores:
        return AnchorProtocol(AnchorRules().given(self.evidence.settings)).summarize(truth, tracks, **self.exact(rows))

    def plots(self) -> list[Plot]:
        length, overlap = self.curves["eao"].values()
        eao, marks = self.metrics["eao"], self.evidence.settings["eao_interval"]
        expected = Chart("EAO is the mean between the dotted lines", [Series("", length, overlap, eao)], marks=marks)
        point = Chart("EAO", [Series("", [self.metrics["robustness"]], [self.metrics["accuracy"]], eao)], points=True)
        return [
            Plot("Expected overlap", "run length, frames", "expected overlap", [expected], y_range=(0, 1)),
            Plot("Accuracy and robustness", "share of frames before a failure", "accuracy", [point], (0, 1), (0, 1)),
        ]

    def diagnose(self) -> list[Section]:
        tracked, firsts = self.evidence.predicted["tracked"]["tracked"].numpy(), np.flatnonzero(self.rows["first"])
        failed = tracked < np.bincount(self.rows["run"])
        failures = (firsts + tracked)[failed]
        return [
            self._failure_section(failures, firsts[failed]),
            self.worst(failures),
            *self.fit_sections(),
            *self.run_sections(),
        ]

    def _failure_section(self, failures: Array, anchors: Array) -> Section:
        if not len(failures):
            return Section("Failures", ["The tracker never fails."])
        conditions, frame = self.conditions(self.labels()), self.rows["local frame"]
        cause, counts = self.by_condition(failures, conditions)
        more: dict[str, list[Cell]] = {
            "anchor": frame[anchors].tolist(),
            "direction": np.where(frame[anchors + 1] > frame[anchors], "forward", "backward").tolist(),
            "frames tracked": (failures - anchors).tolist(),
        }
        finding = f"{len(failures):,} of {self.rows['run'][-1] + 1:,} runs fail.{cause}"
        return Section("Failures", [finding], [counts, self.event_sheet(failures, conditions, more)])

    def resample(self, copies: Tensor) -> Tensor:
        curves, low = self.evidence.predicted["curves"], self.evidence.settings["eao_interval"][0]
        sums, weights = (copies.double() @ curves[name][:, low:].to(self.device) for name in ("sums", "weights"))
        return torch.mean(sums / weights.clamp(min=1), 1)
