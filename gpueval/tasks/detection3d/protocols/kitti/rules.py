"""What counts, for each class and difficulty."""

from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from gpueval.ops.arguments import upload
from gpueval.structures.kitti import CAR, PEDESTRIAN, PERSON_SITTING, VAN, KittiDetections, KittiLabels, types_with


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
    "Truck": (0.7, 0.5),  # as in OpenPCDet; the devkit has none
}
STRICT, LOOSE = 0, 1
USUAL_CATEGORIES = ("Car", "Pedestrian", "Cyclist")

# A class is matched once for each of these. aos is read off the first.
OVERLAPS = ("bbox", "bev", "3d")
TESTS = (("bbox", STRICT), ("bev", STRICT), ("3d", STRICT), ("bev", LOOSE), ("3d", LOOSE))

# The classes to score, each with the overlap to exceed in each of TESTS.
Thresholds = Mapping[str, Sequence[float]]

# Finding one of these for the class is neither right nor wrong.
NEIGHBOURS = {CAR: VAN, PEDESTRIAN: PERSON_SITTING}

SLOTS = 41


# A running sum, as in the devkit: its rounding decides which score is kept when a target lies halfway.
RECALL_TARGETS = list(accumulate([1 / (SLOTS - 1)] * (SLOTS - 1), initial=0.0))


def thresholds_of(categories: Sequence[str], min_overlaps: Mapping[str, Sequence[float]] | None) -> Thresholds:
    pairs = {**MIN_OVERLAPS, **(min_overlaps or {})}
    return {name: [pairs[name][level] for _, level in TESTS] for name in categories}


class Limits(NamedTuple):
    """These rules' numbers for some classes, on the device."""

    kinds: Tensor  # int64 [classes]: the type of each
    neighbours: Tensor  # [classes]
    by_test: Tensor  # [classes, tests]: the overlap to exceed
    least: Tensor  # [2, types]: in the image and on the ground, a label with no more than this matches in no test
    cover: Tensor  # [types]: the share of a detection in a DontCare region that it must exceed to be forgiven
    difficulties: Tensor  # [fields of Difficulty, difficulties]
    recall_targets: Tensor

    @classmethod
    def of(cls, thresholds: Thresholds, device: torch.device) -> "Limits":
        names, by_test = types_with(thresholds), np.array(list(thresholds.values()))
        types = [names.index(name) for name in thresholds]
        neighbours = [NEIGHBOURS.get(kind, kind) for kind in types]
        least, cover = np.ones((len(names), 2)), np.ones(len(names))
        np.minimum.at(least, types + neighbours, np.tile(np.c_[by_test[:, 0], by_test[:, 1:].min(1)], (2, 1)))
        cover[types] = by_test[:, 0]
        kinds, *others = upload(
            device,
            [types, neighbours],
            by_test,
            least.T,
            cover,
            np.transpose(list(DIFFICULTIES.values())),
            RECALL_TARGETS,
        )
        return cls(*kinds.long(), *others)

    def within_difficulty(self, labels: KittiLabels) -> Tensor:
        """[labels, difficulties]. The limits are compared in float64: in float32, 0.15 and 0.3 exceed theirs."""
        height, occluded, truncated = self.difficulties.unbind()
        tall = labels.box[:, 3:] - labels.box[:, 1:2] > height
        return tall & (labels.occluded[:, None] <= occluded) & (labels.truncated[:, None] <= truncated)

    def too_small(self, detections: KittiDetections) -> Tensor:
        """[detections, difficulties]. Whatever its class, such a detection is ignored and can use up a label."""
        return (detections.box[:, 3:] - detections.box[:, 1:2]).abs_() < self.difficulties[0]
