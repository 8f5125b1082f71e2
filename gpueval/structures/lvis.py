"""LVIS's ground truth: COCO's, and what is known of each class in each image."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from gpueval.structures.coco import CocoTruth

FREQUENCIES = {"r": "rare", "c": "common", "f": "frequent"}


@dataclass(frozen=True, kw_only=True)
class LvisTruth(CocoTruth):
    frequencies: Sequence[str]  # of each category, as a key of FREQUENCIES
    # int64 [N, 2] of frame and label
    negative: Tensor  # verified to be absent
    not_exhaustive: Tensor  # present, but not every instance is annotated
