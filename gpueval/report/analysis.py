"""What reports and comparisons ask of a family."""

import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from gpueval.report import ANALYSES
from gpueval.report.content import Plot, Section, Series, Sheet
from gpueval.structures.evidence import Evidence
from gpueval.structures.scores import Curve
from gpueval.structures.tables import AnyTable


class Analysis(ABC):
    unit = "frames"  # what the bootstrap resamples

    def __init__(
        self, evidence: Evidence, metrics: Mapping[str, float], curves: Mapping[str, Curve], device: torch.device
    ) -> None:
        self.evidence, self.metrics, self.curves, self.device = evidence, metrics, curves, device

    def table(self, name: str, kind: type[AnyTable]) -> AnyTable:
        return kind(**(self.evidence.truth | self.evidence.predicted)[name]).to(self.device)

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

    @property
    @abstractmethod
    def unit_count(self) -> int: ...

    @abstractmethod
    def resample(self, copies: Tensor) -> Tensor:
        """The float64 headline metric [R] of R data sets that hold unit u `copies[r, u]` times."""


def analyse(
    evidence: Evidence, metrics: Mapping[str, float], curves: Mapping[str, Curve], device: torch.device
) -> Analysis:
    analysis: Analysis = pkgutil.resolve_name(ANALYSES[evidence.family])(evidence, metrics, curves, device)
    return analysis


def pr_series(curve: Curve, value: float, label: str = "") -> Series:
    """A curve with a point for every detection, as its envelope at 201 recalls."""
    recall, precision = np.nan_to_num(curve["recall"]), np.nan_to_num(curve["precision"])
    if not len(recall):
        return Series(label, [], [], value)
    levels = np.append(np.arange(0, recall[-1], 0.005), recall[-1])
    envelope = np.maximum.accumulate(precision[::-1])[::-1][np.searchsorted(recall, levels)]
    return Series(label, np.append(levels, recall[-1]), np.append(envelope, 0), value)
