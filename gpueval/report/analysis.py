"""What reports and comparisons ask of a family."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from gpueval.report.content import Cell, Chart, Plot, Section, Series, Sheet
from gpueval.structures.evidence import Evidence
from gpueval.structures.scores import Curve
from gpueval.structures.tables import AnyTable

_REMEDIES = {
    "reading": "keep the data set and the results on a local disk",
    "loading": "raise num_workers, or put the frames on a local disk",
    "preprocessing": "raise batch_size, or make preprocess cheaper",
    "model": "use more ranks with torchrun or, if it takes batches, raise batch_size or try autocast=True",
    "postprocessing": "raise batch_size, and see that `gpueval doctor` reports the triton backend",
    "gathering": "the ranks finished far apart or the network is slow; use GPUs of one kind",
    "scoring": "use device='cuda'",
}


class Analysis(ABC):
    unit = "frames"  # what the bootstrap resamples

    def __init__(
        self, evidence: Evidence, metrics: Mapping[str, float], curves: Mapping[str, Curve], device: torch.device
    ) -> None:
        self.evidence, self.metrics, self.curves, self.device = evidence, metrics, curves, device
        self.categories: list[str] = evidence.settings.get("categories", [])
        self.sequences: list[str] = evidence.facts.get("sequences", [])
        self.unit_count = len(self.sequences if self.unit == "sequences" else evidence.facts["ids"])

    def table(self, name: str, kind: type[AnyTable]) -> AnyTable:
        return kind(**(self.evidence.truth | self.evidence.predicted)[name]).to(self.device)

    def metric_sheet(self, title: str, names: Sequence[str], metrics: Sequence[str], **more: Sequence[Cell]) -> Sheet:
        columns = {metric: [self.metrics[f"{metric}/{name}"] for name in names] for metric in metrics}
        return Sheet.of(title, {title: names, **columns, **more})

    def pr_curves(self, names: Sequence[str]) -> Plot:
        charts = [Chart(name, [_pr_series(self.curves[f"PR/{name}"], self.metrics[f"AP/{name}"])]) for name in names]
        return Plot("PR curves", "recall", "precision", charts, (0, 1), (0, 1))

    @abstractmethod
    def plots(self) -> list[Plot]:
        """The field's usual figures. Charts of the same title are overlaid when results are plotted together."""

    @abstractmethod
    def breakdowns(self) -> list[Sheet]:
        """Metrics by "class", "sequence" and the like, each sheet under that title.

        `compare` shows the differences in the second column of each.
        """

    @abstractmethod
    def diagnose(self) -> list[Section]: ...

    @abstractmethod
    def resample(self, copies: Tensor) -> Tensor:
        """The float64 headline metric [R] of R data sets that hold unit u `copies[r, u]` times."""


def _pr_series(curve: Curve, value: float) -> Series:
    """A curve with a point for every detection, as its envelope at 201 recalls."""
    recall, precision = np.nan_to_num(curve["recall"]), np.nan_to_num(curve["precision"])
    if not len(recall):
        return Series("", [], [], value)
    levels = np.append(np.arange(0, recall[-1], 0.005), recall[-1])
    envelope = np.maximum.accumulate(precision[::-1])[::-1][np.searchsorted(recall, levels)]
    return Series("", np.append(levels, recall[-1]), np.append(envelope, 0), value)


def time_section(timings: Mapping[str, float], steps: Mapping[str, Mapping[str, float]]) -> Section:
    total = timings["total"]
    rows: list[list[Cell]] = [
        [stage, timings[stage], int(own["count"]), *(own[key] * 1000 for key in ("mean", "p95", "max"))]
        for stage, own in steps.items()
    ]
    slowest = max(steps, key=lambda stage: timings[stage])
    remedy = f": {_REMEDIES[slowest]}" if slowest in _REMEDIES else ""
    finding = f"The bottleneck is {slowest}, with {timings[slowest] / total:.0%} of {total:.2f} s{remedy}."
    columns = ["stage", "seconds", "steps", "mean ms", "95th percentile ms", "slowest ms"]
    return Section("Where the time went", [finding], [Sheet("time", columns, rows)])
