"""What counts, for each class and difficulty."""

from typing import NamedTuple

import torch
from torch import Tensor

from gpueval.protocols.kitti.tables import CAR, PEDESTRIAN, PERSON_SITTING, VAN, KittiDetections, KittiLabels


class Difficulty(NamedTuple):
    min_height: float
    max_occluded: float
    max_truncated: float


DIFFICULTIES = {"easy": Difficulty(40, 0, 0.15), "moderate": Difficulty(25, 1, 0.3), "hard": Difficulty(25, 2, 0.5)}
MODERATE = 1

# The strict and the loose overlap that a match must exceed.
MIN_OVERLAPS = {
    "Car": (0.7, 0.5),
    "Pedestrian": (0.5, 0.25),
    "Cyclist": (0.5, 0.25),
    "Van": (0.7, 0.5),
    "Person_sitting": (0.5, 0.25),
}
STRICT, LOOSE = 0, 1
USUAL_CATEGORIES = ("Car", "Pedestrian", "Cyclist")

# A class is matched once for each of these. aos is read off the first.
OVERLAPS = ("bbox", "bev", "3d")
TESTS = (("bbox", STRICT), ("bev", STRICT), ("3d", STRICT), ("bev", LOOSE), ("3d", LOOSE))

# Finding one of these for the class is neither right nor wrong.
NEIGHBOURS = {CAR: VAN, PEDESTRIAN: PERSON_SITTING}

SLOTS = 41


def within_difficulty(labels: KittiLabels) -> Tensor:
    """[labels, difficulties]. The limits are compared in float64: in float32, 0.15 and 0.3 exceed theirs."""
    height = labels.box[:, 3] - labels.box[:, 1]
    within = [
        (height > limits.min_height)
        & (labels.occluded <= limits.max_occluded)
        & (labels.truncated <= limits.max_truncated)
        for limits in DIFFICULTIES.values()
    ]
    return torch.stack(within, 1)


def too_small(detections: KittiDetections) -> Tensor:
    """[detections, difficulties]. Whatever its class, such a detection is ignored and can use up a label."""
    height = (detections.box[:, 3] - detections.box[:, 1]).abs()
    return torch.stack([height < limits.min_height for limits in DIFFICULTIES.values()], 1)
