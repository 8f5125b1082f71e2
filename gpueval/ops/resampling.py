"""Counts and average precision of many resampled data sets at once.

`copies[r, u]` says how often data set r holds unit u. Counts are whole numbers in float64, so their sums are exact.
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import pad

from gpueval.ops.groups import group_offsets
from gpueval.ops.interpolation import first_reaching, hit_envelope, interpolated_precision
from gpueval.structures.scores import FALSE_POSITIVE, IGNORED, TRUE_POSITIVE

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
    hit_lists, counts = _at_hits(outcomes, lists, units, positives.shape[1], copies.shape[1])
    offsets = group_offsets(hit_lists, positives.shape[1])

    def some(copies: Tensor, positives: Tensor) -> Tensor:
        steps, hits, false = counts(copies)
        envelope, total = hit_envelope(hit_lists, hits, false), positives.clamp(min=1)
        if levels is None:
            return torch.zeros_like(total).index_add_(1, hit_lists, envelope * steps) / total
        # The rounded product may miss the least sufficient count by one, so the division itself decides.
        needed = (levels * total[..., None]).floor()
        needed += needed / total[..., None] < levels
        first = first_reaching(hit_lists, hits, needed)
        found = pad(envelope, (0, 1)).gather(1, first.flatten(1)).view_as(needed)
        return (found * (first < offsets[1:, None])).mean(2)

    width = len(hit_lists) + positives.shape[1] * (1 if levels is None else len(levels))
    return _in_parts(some, width, copies, positives.double())


def resampled_trapezoid_ap(
    outcomes: Tensor, lists: Tensor, units: Tensor, positives: Tensor, levels: Tensor, copies: Tensor, sloped: bool
) -> Tensor:
    """As `resampled_ap`, for the area under `interpolated_precision` at evenly spaced `levels`."""
    hit_lists, counts = _at_hits(outcomes, lists, units, positives.shape[1], copies.shape[1])
    hit, judged = (
        resampled_counts(lists[own], units[own], positives.shape[1], copies)
        for own in (outcomes == TRUE_POSITIVE, outcomes != IGNORED)
    )

    def some(copies: Tensor, *totals: Tensor) -> Tensor:
        precision = interpolated_precision(hit_lists, *counts(copies)[1:], *totals, levels=levels, sloped=sloped)
        return torch.trapezoid(precision, levels) * (totals[-1] > 0)

    return _in_parts(some, len(hit_lists) + positives.shape[1] * len(levels), copies, hit, judged, positives.double())


def _at_hits(
    outcomes: Tensor, lists: Tensor, units: Tensor, list_count: int, unit_count: int
) -> tuple[Tensor, Callable[[Tensor], tuple[Tensor, Tensor, Tensor]]]:
    """Each hit's list, and what gives for some `copies` the hit's own, and its list's hits and misses so far."""
    hit, miss = outcomes == TRUE_POSITIVE, outcomes == FALSE_POSITIVE
    hit_lists, hit_units = lists[hit], units[hit]
    # Precision peaks at hits, so a miss only has to be booked to the next hit of its list.
    next_hit = hit.cumsum(0)
    miss &= pad(hit_lists, (0, 1), value=-1)[next_hit] == lists
    misses = _tally(next_hit[miss], units[miss], len(hit_lists), unit_count)
    starts = group_offsets(hit_lists, list_count)[hit_lists]

    def running(counts: Tensor) -> Tensor:
        totals = pad(counts.cumsum(1), (1, 0))
        return totals[:, 1:] - totals[:, starts]

    def counts(copies: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        steps = copies.double()[:, hit_units]
        return steps, running(steps), running(_times(misses, copies))

    return hit_lists, counts


def _in_parts(work: Callable[..., Tensor], width: int, *tables: Tensor) -> Tensor:
    size = max(1, _CELLS_AT_ONCE // max(width, 1))
    return torch.cat(list(map(work, *(table.split(size) for table in tables))))


def _tally(groups: Tensor, units: Tensor, group_count: int, unit_count: int) -> Tensor:
    ones = groups.new_ones(len(groups), dtype=torch.float64)
    places, size = torch.stack([groups, units]), (group_count, unit_count)
    return torch.sparse_coo_tensor(places, ones, size, device=groups.device, check_invariants=True).coalesce()


def _times(tally: Tensor, copies: Tensor) -> Tensor:
    return (tally @ copies.double().T.contiguous()).T.contiguous()
