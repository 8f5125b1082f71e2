"""OTB's two errors of a box, in the arithmetic of its evaluators."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from gpueval.ops.backend import twin


def _examples(generator: torch.Generator) -> Iterator[tuple[Any, ...]]:
    for inclusive in (False, True):
        a, b = torch.randint(-1, 9, (2, 261, 4), generator=generator).double() / 3
        a[5, 0] = a[6] = b[7, 3] = torch.nan
        yield a, b, inclusive


@twin("otb", _examples)
def box_errors(a: Tensor, b: Tensor, inclusive: bool) -> tuple[Tensor, Tensor]:
    """The IoU and the squared centre distance of float64 boxes x, y, w, h. A box with NaN gives 0 and NaN.

    Areas are w * h, not products of corner differences as in `box_iou`: the last bit decides ties with a threshold.
    With `inclusive` the far corner is x + w - 1 and a side gains 1 again, which changes only the rounding.
    """
    (corner_a, size_a), (corner_b, size_b) = a.T.contiguous().split(2), b.T.contiguous().split(2)
    pad = int(inclusive)
    far = torch.minimum(corner_a + size_a - pad, corner_b + size_b - pad)
    shared = (far - torch.maximum(corner_a, corner_b) + pad).clamp_(min=0).prod(0)
    overlap = shared / (size_a.prod(0) + size_b.prod(0) - shared)
    distance = ((corner_a + (size_a - 1) * 0.5) - (corner_b + (size_b - 1) * 0.5)).square_().sum(0)
    return torch.where(overlap > 0, overlap, 0.0), distance
