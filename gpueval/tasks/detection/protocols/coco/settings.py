"""The numbers of COCO's rules, with the defaults filled in."""

from dataclasses import dataclass

import numpy as np

from gpueval.tasks.detection.options import CocoKeypointRules, CocoRules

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
