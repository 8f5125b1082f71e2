"""COCO's rows for YOLO data, whose files give a box as its centre and size in fractions of the image."""

from dataclasses import dataclass

import torch
from torch import Tensor

from gpueval.structures.coco import CocoResults, CocoTruth


@dataclass(frozen=True, kw_only=True)
class YoloTruth(CocoTruth):
    sizes: Tensor  # float64 [frames, 2]: width and height
    named: bool  # False where the data set only counts its classes


@dataclass(frozen=True)
class YoloResults(CocoResults):
    fractions: Tensor | None = None  # each box as a text file has it, by the row's `shape`; stay when the rows move


def to_pixels(fractions: Tensor, sizes: Tensor) -> Tensor:
    """x, y, width, height, in images of the `sizes` [N, 2]."""
    centre, extent = fractions.split(2, 1)
    return torch.cat([(centre - extent / 2) * sizes, extent * sizes], 1)


def to_fractions(box: Tensor, sizes: Tensor) -> Tensor:
    corner, extent = box.split(2, 1)
    return torch.cat([(corner + extent / 2) / sizes, extent / sizes], 1)
