"""Whether two outputs for the same frames come from one model. No look at a model's attributes can tell that."""

import math
from collections.abc import Callable

import numpy as np
import torch

from gpueval.structures.scores import Floats
from gpueval.structures.tables import AnyTable

# Of a column's largest value. Another batch size or card rounds differently, and more so in TF32 or half precision.
_EXACT, _ROUNDED = 1e-4, 1e-2
_SHARE = 0.9  # of the rows must agree, since rounding moves a few across a threshold
_MOST_ROWS = 2000
_ABSENT = -9.0  # stands for NaN among numbers of at most 1


def reproduces(expected: AnyTable, found: AnyTable, again: Callable[[], AnyTable], rounded: bool) -> bool:
    """A model that draws random numbers may differ from `expected` as much as it does from itself when run `again`."""
    apart = distance(expected, found)
    return apart <= (_ROUNDED if rounded else _EXACT) or apart <= 3 * max(distance(found, again()) for _ in range(2))


def distance(first: AnyTable, second: AnyTable) -> float:
    """How far most rows of either table are from the nearest row of the other, whatever their order."""
    sides = first.outputs(second), second.outputs(first)
    if not all(counts := [len(side["frame"]) for side in sides]):
        return float(any(counts))
    pairs = [_scaled(sides[0][name], sides[1][name]) for name in sides[0]]
    one, other = (np.hstack(columns) for columns in zip(*pairs, strict=True))
    return max(_gap(one, other, sides[0].get("score")), _gap(other, one, sides[1].get("score")))


def _gap(rows: Floats, others: Floats, score: torch.Tensor | None) -> float:
    """Rows count alike, and then by their score: models may share their many weak ones."""
    from scipy.spatial import KDTree

    sample = slice(None, None, len(rows) // _MOST_ROWS + 1)
    gaps = KDTree(others).query(rows[sample], p=math.inf, distance_upper_bound=1)[0].clip(max=1)
    weights = [np.ones(len(gaps))]
    if score is not None:
        weights.append(np.nan_to_num((score - score.min()).double().cpu().numpy()[sample], posinf=0) ** 2)
    order = gaps.argsort()
    totals = [own[order].cumsum() for own in weights]
    return max(float(gaps[order[np.searchsorted(own, _SHARE * own[-1])]]) for own in totals)


def _scaled(first: torch.Tensor, second: torch.Tensor) -> list[Floats]:
    """Whole numbers stay as they are, so that any difference in one counts fully."""
    values = torch.cat([first.cpu(), second.cpu()]).double().unsqueeze(1).flatten(1).numpy()
    if first.is_floating_point():
        values = values / np.abs(values[np.isfinite(values)]).max(initial=1)
    return np.split(np.nan_to_num(values, nan=_ABSENT, posinf=_ABSENT, neginf=_ABSENT), [len(first)])
