"""Oriented boxes. They lie in `Detections` and `Objects`, whose `box` is then [N, 8]: x and y of each corner."""

from dataclasses import dataclass

from torch import Tensor

from gpueval.structures.tables import Detections

ORIENTED = "oriented boxes"  # as a model's output


@dataclass(frozen=True)
class OrientedOutputs(Detections):
    angle: Tensor  # as the model gave it, or 0 if it gave corners


@dataclass(frozen=True)
class Unmerged(Detections):
    """In the pixels of whole images, where neighbouring tiles still repeat each other."""

    on_tile: Tensor  # bool
