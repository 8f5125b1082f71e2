"""Oriented boxes in torchvision-style dicts: corners, or a centre, a size and an angle."""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from gpueval.datasets.predictions import LABELS, SCORES, Field, as_tensor, dict_columns
from gpueval.errors import DataError
from gpueval.ops.polygons import rectangle_corners
from gpueval.structures.oriented import OrientedOutputs

CORNERS, ANGLES = Field("boxes", (8,)), Field("angles", default=0)


def from_oriented_dicts(
    outputs: Sequence[object], frames: Sequence[int], names: Sequence[object], device: torch.device
) -> OrientedOutputs:
    """As `from_dicts`."""
    places = [f"Frame {names[frame]}" for frame in frames]
    dicts, fields = list(map(with_corners, outputs, places)), (CORNERS, SCORES, LABELS, ANGLES)
    frame, box, score, label, angle = dict_columns(dicts, fields, frames, places, device)
    return OrientedOutputs(frame, label, score, box, angle)


def with_corners(one: object, place: str) -> object:
    """The dict with its `boxes` as [N, 8], and their `angles` if they had any."""
    if not isinstance(one, Mapping) or one.get("boxes") is None:
        return one  # for `dict_columns` to refuse
    if (form := getattr(getattr(one["boxes"], "format", None), "name", "XYXYXYXY")) != "XYXYXYXY":
        raise DataError(f"{place}: boxes are {form}, but must be XYXYXYXY. Convert them with ConvertBoundingBoxFormat.")
    boxes = as_tensor(one["boxes"], f"{place}: boxes")
    if boxes.shape[1:] == (5,):
        padding = (boxes[:, :4] == -1).all(1, keepdim=True)  # stays -1, by which it is known later
        return {**one, "boxes": rectangle_corners(boxes.double()).masked_fill(padding, -1), "angles": boxes[:, 4]}
    if boxes.numel() and boxes.shape[1:] not in ((8,), (4, 2)):
        raise DataError(
            f"{place}: boxes have the shape {list(boxes.shape)}, but must be oriented: corners as [N, 4, 2] or [N, 8], "
            "or cx, cy, w, h and an angle in radians as [N, 5]."
        )
    return {**one, "boxes": boxes.reshape(-1, 8), "angles": None}


def check_radians(angle: Tensor, role: str) -> list[str]:
    if not len(angle) or (beyond := int((angle.abs() > 2.01 * math.pi).sum())) <= len(angle) / 20:
        return []
    return [
        f"The angles of the {role} look like degrees: {beyond:,} of {len(angle):,} are beyond 2 pi, and they reach "
        f"{float(angle.abs().max()):.0f}. Convert them to radians."
    ]
