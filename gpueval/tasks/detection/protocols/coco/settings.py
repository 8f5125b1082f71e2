"""The options of COCO's rules, checked."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from gpueval.errors import OptionError
from gpueval.structures.coco import BOXES, KEYPOINTS, MASKS

KINDS = {"coco": BOXES, "coco-segm": MASKS, "coco-keypoints": KEYPOINTS}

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
    def of(
        cls, benchmark: str, iou_thresholds: Any = None, max_detections: Any = None, sigmas: Any = None
    ) -> "CocoSettings":
        kind = KINDS[benchmark]
        if sigmas is not None and kind != KEYPOINTS:
            raise OptionError(f"sigmas is an option of coco-keypoints, not of {benchmark}.")
        thresholds = _numbers("iou_thresholds", iou_thresholds, _THRESHOLDS, "numbers above 0 and at most 1", most=1)
        spreads = _numbers("sigmas", sigmas, _SIGMAS, "one positive number for each keypoint")
        return cls(kind, tuple(sorted(set(thresholds))), _caps(kind, max_detections), spreads * (kind == KEYPOINTS))

    def details(self) -> dict[str, Any]:
        return {name: list(value) for name, value in vars(self).items() if name != "kind" and value}


def _caps(kind: str, given: Any) -> tuple[int, ...]:
    wanted = "one whole number, 1 or more" + ("" if kind == KEYPOINTS else ", or a list of them")
    caps = _numbers("max_detections", given, 20 if kind == KEYPOINTS else 100, wanted, most=2**31)
    if any(cap % 1 for cap in caps) or (kind == KEYPOINTS and len(caps) > 1):
        raise OptionError(f"max_detections must be {wanted}, not {given!r:.100}.")
    lower = [cap for cap in (1, 10) if cap < caps[0]] if kind != KEYPOINTS and len(caps) == 1 else []
    return tuple(sorted({*lower, *map(int, caps)}))


def _numbers(option: str, given: Any, default: Any, wanted: str, most: float = 1e300) -> tuple[float, ...]:
    try:
        values = np.atleast_1d(default if given is None else given)
        valid = (
            values.dtype.kind in "iuf" and values.ndim == 1 and len(values) and ((values > 0) & (values <= most)).all()
        )
    except (TypeError, ValueError):
        valid = False
    if not valid:
        raise OptionError(f"{option} must be {wanted}, not {given!r:.100}.")
    # By way of the shortest decimals, so that a float32 0.55 means 0.55.
    return tuple(float(str(value)) for value in values)
