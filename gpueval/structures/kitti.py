"""KITTI's labels and detections. `box_3d` is x, y, z, l, h, w, ry in the rectified camera frame, at the bottom face."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from gpueval.structures.tables import Detections, Table

# A table's `label` is a position in this list, which `types_with` continues with the user's own classes.
TYPES = ("Car", "Pedestrian", "Cyclist", "Van", "Person_sitting", "Truck", "Tram", "Misc", "DontCare")
CAR, PEDESTRIAN, CYCLIST, VAN, PERSON_SITTING, _, _, MISC, DONT_CARE = range(len(TYPES))

NO_ANGLE, NO_PLACE = -10.0, -1000.0


def types_with(categories: Iterable[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys([*TYPES, *categories]))


@dataclass(frozen=True)
class KittiLabels(Table):
    """Ground truth. Within a frame, row order is the order in which labels choose."""

    label: Tensor  # int64
    truncated: Tensor  # float64, as are the rest
    occluded: Tensor
    alpha: Tensor
    box: Tensor  # [N, 4]
    box_3d: Tensor  # [N, 7]


@dataclass(frozen=True)
class KittiDetections(Detections):
    alpha: Tensor  # float64
    box_3d: Tensor  # float64 [N, 7]

    @classmethod
    def empty(cls, device: torch.device | str) -> "KittiDetections":
        return cls.from_image(Detections.empty(device))

    @classmethod
    def from_image(cls, flat: Detections) -> "KittiDetections":
        alpha = torch.full_like(flat.score, NO_ANGLE)
        return cls(flat.frame, flat.label, flat.score, flat.box, alpha, no_box_3d(flat.score))


def no_box_3d(like: Tensor) -> Tensor:
    """KITTI's placeholder, for each row of the float64 column `like`."""
    return torch.stack([torch.full_like(like, value) for value in (*[NO_PLACE] * 3, -1, -1, -1, NO_ANGLE)], 1)


def has_ground(box_3d: Tensor) -> Tensor:
    return has_axes(box_3d)[:, ::2].all(1)


def has_axes(box_3d: Tensor) -> Tensor:
    """[N, 3]: whether x, y and z each have a place and a size."""
    return (box_3d[:, :3] != NO_PLACE) & (box_3d[:, 3:6] > 0)
