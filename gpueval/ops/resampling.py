"""Counts and average precision of many resampled data sets at once.

`copies[r, u]` says how often data set r holds unit u. Counts are whole numbers, so their sums are exact.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag, pad

from gpueval.ops.groups import expand_ranges, group_offsets
from gpueval.ops.interpolation import hit_envelope, interpolated_precision
from gpueval.structures.scores import IGNORED, TRUE_POSITIVE

_CELLS_AT_ONCE, _CPU_CELLS = 1 << 24, 1 << 19  # the second stay in the cache
_EXACT_IN_FLOAT32 = 1 << 24


def resampled_counts(groups: Tensor, units: Tensor, group_count: int, copies: Tensor) -> Tensor:
    """[R, group_count]: how many rows each group has in each data set."""
    groups, order = groups.sort()
    return _sums(units[order], group_offsets(groups, group_count), copies)


class _Peaks(NamedTuple):
    """Precision peaks at the end of each run of hits, so only those ends are points of the curve."""

    lists: Tensor  # of each peak
    units: Tensor  # of each row up to its list's last peak
    offsets: Tensor  # for each peak, the rows of the misses before it, and then those of its hits
    turns: int  # how many copies of a tie are laid out


class RankedLists:
    """Rows sorted by `lists`, best first. Without `units`, all belong to unit 0.

    A row stands in its place once for every copy of its unit. With `scores`, a unit's equal scores are repeated as a
    whole, one copy after another, as they would rank in the resampled data set.
    """

    def __init__(
        self,
        outcomes: Tensor,
        lists: Tensor,
        units: Tensor | None = None,
        scores: Tensor | None = None,
    ) -> None:
        judged = (outcomes != IGNORED).nonzero().squeeze(1)
        self.hit, self.lists = outcomes[judged] == TRUE_POSITIVE, lists[judged]
        self.units = torch.zeros_like(self.lists) if units is None else units[judged]
        self._ties = None if scores is None else self._mixed_ties(scores[judged])
        self._peaks: _Peaks | None = None

    def ap(self, positives: Tensor, levels: Tensor | None, copies: Tensor | None = None) -> Tensor:
        """[R, L], as are `positives`: the mean interpolated precision at the recall `levels`, or else the area.

        A list without positives gives 0.
        """

        def some(lists: Tensor, hits: Tensor, false: Tensor, positives: Tensor) -> Tensor:
            total = positives.clamp(min=1)
            reached = hits
            if levels is not None:
                reached = torch.bucketize(hits / total.index_select(1, lists), levels, right=True).double()
            steps = reached - reached.roll(1, 1).mul_(lists.diff(prepend=lists[:1] - 1) == 0)
            sums = torch.zeros_like(total).index_add_(1, lists, hit_envelope(lists, hits, false).mul_(steps))
            return sums / (total if levels is None else len(levels))

        return self._in_parts(some, positives.shape[1], copies, positives)

    def trapezoid_ap(self, positives: Tensor, levels: Tensor, copies: Tensor | None = None, *, sloped: bool) -> Tensor:
        """As `ap`, for the area under `interpolated_precision` at evenly spaced `levels`."""
        weights = positives.new_ones(1, 1) if copies is None else copies
        found, judged = (
            _sums(self.units[own], group_offsets(self.lists[own], positives.shape[1]), weights)
            for own in (self.hit, slice(None))
        )

        def some(*counts: Tensor) -> Tensor:
            precision = interpolated_precision(*counts, levels=levels, sloped=sloped)
            return torch.trapezoid(precision, levels) * (counts[-1] > 0)

        return self._in_parts(some, positives.shape[1] * len(levels), copies, found, judged, positives)

    def _in_parts(self, work: Callable[..., Tensor], width: int, copies: Tensor | None, *totals: Tensor) -> Tensor:
        """`work` takes each peak's list, its list's hits and misses so far, and the `totals` of those data sets."""
        copies = totals[0].new_ones(1, 1) if copies is None else copies
        turns = 0 if self._ties is None else int(copies.max())
        if self._peaks is None or self._peaks.turns < turns:
            self._peaks = self._find_peaks(turns, copies.shape[1])
        lists, units, offsets, turns = self._peaks
        weights = torch.cat([copies, *((copies > earlier).to(copies.dtype) for earlier in range(turns))], 1)
        starts, parts = torch.searchsorted(lists, lists), []
        size = max(1, (_CPU_CELLS if lists.device.type == "cpu" else _CELLS_AT_ONCE) // (len(lists) + width))
        sums = _sums(units, offsets, weights, torch.float32).unflatten(1, (len(lists), 2))
        for own, *rest in zip(*(table.split(size) for table in (sums, *totals)), strict=True):
            counts = own.permute(2, 0, 1).to(torch.float64, memory_format=torch.contiguous_format)
            running = counts.cumsum(2)
            false, hits = running.sub_(counts.neg_().add_(running).index_select(2, starts))
            parts.append(work(lists, hits, false, *(table.double() for table in rest)))
        return torch.cat(parts)

    def _mixed_ties(self, scores: Tensor) -> tuple[Tensor, Tensor, Tensor] | None:
        """Of each run of one unit's equal scores: its first row, its length, and whether it has hits and misses."""
        same = (self.lists.diff() == 0) & (self.units.diff() == 0) & (scores.diff() == 0)
        if not (mixed := same & self.hit.diff()).any():
            return None
        heads = pad(~same, (1, 0), value=True)
        starts = heads.nonzero().squeeze(1)
        flags = torch.zeros_like(starts, dtype=torch.bool).index_fill_(0, (heads.cumsum(0) - 1)[1:][mixed], True)
        return starts, starts.diff(append=starts.new_full((1,), len(scores))), flags

    def _find_peaks(self, turns: int, unit_count: int) -> _Peaks:
        hit, lists, units = self.hit, self.lists, self.units
        if self._ties is not None:
            # The k-th copy of such a run goes under a unit of its own, which is present with k copies or more.
            starts, sizes, mixed = self._ties
            run, turn = expand_ranges(mixed.long(), torch.where(mixed, turns, 1))
            owner, rows = expand_ranges(starts[run], sizes[run])
            hit, lists, units = hit[rows], lists[rows], units[rows] + turn[owner] * unit_count
        ends = hit & ~pad(hit[1:] & (lists.diff() == 0), (0, 1))[: len(hit)]
        peak, peak_lists = ends.cumsum(0) - ends.long(), lists[ends]
        kept = (pad(peak_lists, (0, 1), value=-1)[peak] == lists).nonzero().squeeze(1)
        return _Peaks(peak_lists, units[kept], group_offsets((2 * peak + hit)[kept], 2 * len(peak_lists)), turns)


def _sums(units: Tensor, offsets: Tensor, copies: Tensor, least: torch.dtype = torch.float64) -> Tensor:
    """[R, groups]: the copies of each group's units, in the type `least` if that holds them exactly."""
    if not len(units):
        return copies.new_zeros(len(copies), len(offsets) - 1, dtype=least)
    fits = int(offsets.diff().max() * copies.max()) < _EXACT_IN_FLOAT32  # which a CPU sums many times as fast
    weights = copies.T.to(torch.float32 if fits else torch.float64, memory_format=torch.contiguous_format)
    sums = embedding_bag(units, weights, offsets, mode="sum", include_last_offset=True).T
    return sums.to(least) if fits else sums
