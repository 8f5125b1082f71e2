"""Predictions and ground truth as the checks see them: every row is a box, or the box around its points."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from gpueval.structures.scores import Array
from gpueval.structures.tables import Detections, Objects

_SURE = 3  # standard errors


@dataclass(frozen=True)
class Inputs:
    found: Detections
    objects: Objects  # with corners; `difficult` marks those that need not be found
    ids: Sequence[object]  # of the frames
    categories: Sequence[str] = ()
    size_of: Callable[[int], tuple[float, float]] | None = None  # a frame's width and height, or NaN
    xywh: bool = False  # the form of `found`, which is too large to convert whole

    @cached_property
    def wanted(self) -> Array:
        """The rows of the objects to find."""
        return np.flatnonzero(~self.objects.difficult.numpy())

    @cached_property
    def objects_per_frame(self) -> Array:
        return np.bincount(self.objects.frame.numpy()[self.wanted], minlength=len(self.ids))

    @cached_property
    def found_per_frame(self) -> Array:
        return np.bincount(self.found.frame.numpy(), minlength=len(self.ids))

    def corners(self, rows: Array) -> Array:
        """[N, 2, 2], of those rows of `found`."""
        points = self.found.box.numpy().take(rows, 0).reshape(-1, 2, 2)
        if self.xywh:
            points[:, 1] += points[:, 0]
        return points

    def sizes(self, frames: Array) -> Array:
        """[N, 2], NaN where unknown."""
        size_of = self.size_of or (lambda _: (np.nan, np.nan))
        distinct, places = np.unique(frames, return_inverse=True)
        sizes = np.array([size_of(frame) for frame in distinct.tolist()], np.float64).reshape(-1, 2)
        return np.where(sizes > 0, sizes, np.nan)[places]


def of_one_class(frame: Tensor, corners: Tensor, unwanted: Tensor) -> Objects:
    return Objects(frame, torch.zeros_like(frame), corners, unwanted)


def spread(count: int, most: int) -> Array:
    """At most so many of the first `count` numbers, from all over their range, and in step with no rank's share."""
    if count <= most:
        return np.arange(count)
    chosen = np.sort((np.modf(np.arange(most) * 0.618033988749895)[0] * count).astype(np.int64))
    return np.extract(np.diff(chosen, prepend=-1), chosen)


def is_sure(gain: Array) -> bool:
    """Whether the sampled objects' gains add up to more than chance would give."""
    return bool(gain.sum() > _SURE * np.sqrt(gain @ gain))
