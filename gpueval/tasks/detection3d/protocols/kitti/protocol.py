"""KITTI's protocol."""

from dataclasses import replace

from gpueval.structures.evidence import Evidence
from gpueval.structures.kitti import KittiDetections, KittiLabels
from gpueval.structures.scores import Scores
from gpueval.structures.tables import GroundTruth
from gpueval.tasks.base import BaseProtocol
from gpueval.tasks.detection3d.options import KittiRules
from gpueval.tasks.detection3d.protocols.kitti.rules import OVERLAPS
from gpueval.tasks.detection3d.protocols.kitti.scoring import KittiScorer


class KittiProtocol(BaseProtocol[KittiRules]):
    convention = "devkit"

    def __init__(self, options: KittiRules) -> None:
        super().__init__(options)
        self.scorer = KittiScorer(options.categories)
        self.headline = self.scorer.headline("3d")

    def score(self, truth: GroundTruth[KittiLabels], predictions: KittiDetections, backend: str) -> Scores:
        scores = self.scorer.score(predictions, truth.rows, truth.ids, backend)
        overlap = next(name for name in OVERLAPS if self.scorer.headline(name) == next(iter(scores.metrics)))
        settings = {"categories": self.options.categories, "overlap": overlap}
        facts = truth.facts | {"ids": list(map(str, truth.ids))}
        evidence = Evidence.of("kitti", {"labels": truth.rows}, {"detections": predictions}, settings, **facts)
        return replace(scores, details={"detections": len(predictions)}, evidence=evidence)
