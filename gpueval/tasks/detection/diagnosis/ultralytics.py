"""Ultralytics' conventions: COCO's analysis, with their matching and their area under the curve."""

from collections.abc import Callable
from functools import cached_property, partial

from torch import Tensor

from gpueval.ops.resampling import RankedLists
from gpueval.report.content import Chart, Plot, Series, Sheet
from gpueval.structures.scores import Array
from gpueval.tasks.detection.diagnosis.coco import CocoAnalysis
from gpueval.tasks.detection.protocols.yolo.scoring import CONVENTIONS, UltralyticsScorer, trapezoid_area


class UltralyticsAnalysis(CocoAnalysis):
    def plots(self) -> list[Plot]:
        curve = self.curves["F1"]
        charts = [Chart(name, [Series("", curve["score"], curve[name])]) for name in ("F1", "precision", "recall")]
        return [*super().plots(), Plot("By score threshold", "score", "mean over classes", charts, (0, 1), (0, 1))]

    def breakdowns(self) -> list[Sheet]:
        return [sheet for sheet in super().breakdowns() if sheet.title != "size"]

    @property
    def _ap(self) -> Callable[..., Tensor]:
        return partial(RankedLists.trapezoid_ap, sloped=CONVENTIONS[self._protocol.convention].sloped)

    def _area(self, precision: Array) -> float:
        return float(trapezoid_area(precision))

    @cached_property
    def _protocol(self) -> UltralyticsScorer:
        convention = self.evidence.settings["convention"]
        return UltralyticsScorer(self.settings, self.categories, self.unit_count, convention=convention)
