"""Whether two outputs for the same frames come from one model. No look at a model's attributes can tell that."""

import math
from collections.abc import Callable

import numpy as np
import torch

from gpueval.engine.session import Session
from gpueval.structures.scores import Floats
from gpueval.structures.tables import Table

# Of a column's largest value. Another batch size or card rounds differently, and more so in TF32 or half precision.
_EXACT, _ROUNDED = 1e-3, 1e-2
_SHARE = 0.9  # of the rows must agree, since rounding moves a few across a threshold
_MOST_ROWS = 2000
_ABSENT = -9.0  # stands for NaN among numbers of at most 1


def reproduces(session: Session, expected: Table, found: Table, again: Callable[[], Table]) -> bool:
    """A model that draws random numbers may differ from `expected` as much as it does from itself when run `again`."""
    rounded = session.device.type != "cpu" or session.autocast is not None
    apart = distance(expected, found)
    return apart <= (_ROUNDED if rounded else _EXACT) or apart <= 3 * max(distance(found, again()) for _ in range(2))


def distance(first: Table, second: Table) -> float:
    """How far most rows of either table are from the nearest row of the other, whatever their order."""
    from scipy.spatial import KDTree

    if not len(first) or not len(second):
        return float(len(first) != len(second))
    pairs = [_scaled(*pair) for pair in zip(first.outputs(), second.outputs(), strict=True)]
    one, other = (np.hstack(columns) for columns in zip(*pairs, strict=True))
    gaps = (
        KDTree(target).query(rows[:: len(rows) // _MOST_ROWS + 1], p=math.inf, distance_upper_bound=1)[0].clip(max=1)
        for rows, target in ((one, other), (other, one))
    )
    return max(float(np.quantile(own, _SHARE, method="higher")) for own in gaps)


def _scaled(first: torch.Tensor, second: torch.Tensor) -> list[Floats]:
    """Whole numbers stay as they are, so that any difference in one counts fully."""
    values = torch.cat([first.cpu(), second.cpu()]).double().unsqueeze(1).flatten(1).numpy()
    if first.is_floating_point():
        values = values / np.abs(values[np.isfinite(values)]).max(initial=1)
    return np.split(np.nan_to_num(values, nan=_ABSENT, posinf=_ABSENT, neginf=_ABSENT), [len(first)])
