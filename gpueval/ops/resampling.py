"""Counts and average precision of many resampled data sets at once.

`copies[r, u]` says how often data set r holds unit u. Counts are whole numbers in float64, so their sums are exact.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from gpueval.ops.groups import group_offsets
from gpueval.structures.scores import FALSE_POSITIVE, TRUE_POSITIVE

_CELLS_AT_ONCE = 1 << 22


def resampled_counts(groups: Tensor, units: Tensor, group_count: int, copies: Tensor) -> Tensor:
    """[R, group_count]: how many rows each group has in each data set."""
    return _times(_tally(groups, units, group_count, copies.shape[1]), copies)


def resampled_ap(
    outcomes: Tensor, lists: Tensor, units: Tensor, positives: Tensor, levels: Tensor | None, copies: Tensor
) -> Tensor:
    """[R, L]: the AP of each ranked list, as if each row stood in its place once for every copy of its unit.

    Rows are sorted by `lists`, best first, and `positives` is [R, L]. AP is the mean interpolated precision at
    the recall `levels`, or without them the area under it. A list without positives gives 0.
    """
    hit, miss = outcomes == TRUE_POSITIVE, outcomes == FALSE_POSITIVE
    hit_lists, hit_units = lists[hit], units[hit]
    # Precision peaks at hits, so a miss only has to be booked to the next hit of its list.
    next_hit = hit.cumsum(0)
    miss &= pad(hit_lists, (0, 1), value=-1)[next_hit] == lists
    misses = _tally(next_hit[miss], units[miss], len(hit_lists), copies.shape[1])
    offsets = group_offsets(hit_lists, positives.shape[1])

    def running(counts: Tensor) -> Tensor:
        totals = pad(counts.cumsum(1), (1, 0))
        return totals[:, 1:] - totals[:, offsets[hit_lists]]

    def some(copies: Tensor, positives: Tensor) -> Tensor:
        steps = copies.double()[:, hit_units]
        hits = running(steps)
        precision = hits / (hits + running(_times(misses, copies))).clamp_(min=1)
        envelope = precision.flip(1).gather(1, (precision - 2 * hit_lists).flip(1).cummax(1).indices).flip(1)
        total = positives.clamp(min=1)
        if levels is None:
            return torch.zeros_like(total).index_add_(1, hit_lists, envelope * steps) / total
        # The rounded product may miss the least sufficient count by one, so the division itself decides.
        needed = (levels * total[..., None]).floor()
        needed += needed / total[..., None] < levels
        stride = 2.0**32
        starts = torch.arange(total.shape[1], device=total.device, dtype=torch.float64)[:, None] * stride
        first = torch.searchsorted(hit_lists.double() * stride + hits, (starts + needed).flatten(1))
        found = pad(envelope, (0, 1)).gather(1, first).view_as(needed)
        return (found * (first.view_as(needed) < offsets[1:, None])).mean(2)

    width = len(hit_lists) + positives.shape[1] * (1 if levels is None else len(levels))
    size = max(1, _CELLS_AT_ONCE // width)
    return torch.cat(list(map(some, copies.split(size), positives.double().split(size))))


def _tally(groups: Tensor, units: Tensor, group_count: int, unit_count: int) -> Tensor:
    ones = groups.new_ones(len(groups), dtype=torch.float64)
    places, size = torch.stack([groups, units]), (group_count, unit_count)
    return torch.sparse_coo_tensor(places, ones, size, device=groups.device, check_invariants=True).coalesce()


def _times(tally: Tensor, copies: Tensor) -> Tensor:
    return (tally @ copies.double().T.contiguous()).T.contiguous()
