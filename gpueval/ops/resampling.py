"""Counts and average precision of many resampled data sets at once.

`copies[r, u]` says how often data set r holds unit u. Counts are whole numbers, so their sums are exact.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag, pad

from gpueval.ops.groups import columns_at, expand_ranges, group_offsets
from gpueval.ops.interpolation import hit_envelope, interpolated_precision
from gpueval.ops.threads import in_threads, thread_count
from gpueval.structures.scores import IGNORED, TRUE_POSITIVE

_CELLS_AT_ONCE, _CPU_CELLS = 1 << 24, 1 << 18  # the second stay in the cache
_LEAST_AT_ONCE = 8  # data sets, which fill a vector register


def resampled_counts(groups: Tensor, units: Tensor, group_count: int, copies: Tensor) -> Tensor:
    """[R, group_count]: how many rows each group has in each data set."""
    groups, order = groups.sort()
    offsets = group_offsets(groups, group_count)
    return _sums(units[order], offsets, copies.T.to(_exact_type(offsets, copies))).T.double()


class _Peaks(NamedTuple):
    """Precision peaks at the end of each run of hits, so only those ends are points of the curve."""

    lists: Tensor  # of each peak
    units: Tensor  # of each row up to its list's last peak
    offsets: Tensor  # for each peak, the rows of the misses before it, and then those of its hits
    turns: int  # how many copies of a tie are laid out
    repeats: Tensor  # [2, N]: the further units, each present if a real unit has more than so many copies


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
        """[R, L], as are `positives`: the mean interpolated precision at evenly spaced `levels`, or else the area.

        A list without positives gives 0.
        """

        def some(lists: Tensor, hits: Tensor, false: Tensor, positives: Tensor) -> Tensor:
            total, reached = positives.clamp(min=1), hits
            if levels is not None:
                reached = _levels_reached(hits / columns_at(total, lists), levels)
            steps = reached.roll(1, 1).mul_(torch.where(lists.diff(prepend=lists[:1] - 1) == 0, -1.0, 0)).add_(reached)
            parts = hit_envelope(lists, hits, false).mul_(steps)
            areas = torch.zeros_like(total).scatter_add_(1, lists.expand_as(parts), parts)
            return areas / (total if levels is None else len(levels))

        return self._in_parts(some, positives.shape[1], copies, positives)

    def trapezoid_ap(self, positives: Tensor, levels: Tensor, copies: Tensor | None = None, *, sloped: bool) -> Tensor:
        """As `ap`, for the area under `interpolated_precision` at evenly spaced `levels`."""
        weights = positives.new_ones(1, 1) if copies is None else copies
        found, judged = (
            resampled_counts(self.lists[own], self.units[own], positives.shape[1], weights)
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
        lists, units, offsets, _, (repeated, earlier) = self._peaks
        starts, on_cpu = torch.searchsorted(lists, lists), lists.device.type == "cpu"
        kind = _exact_type(offsets, copies)
        size = max(_LEAST_AT_ONCE, (_CPU_CELLS if on_cpu else _CELLS_AT_ONCE) // (len(lists) + width + 1))

        def some(tables: Sequence[Tensor]) -> Tensor:
            weights = tables[0].T.to(kind)
            weights = torch.cat([weights, weights[repeated].gt_(earlier[:, None])])
            counts = _sums(units, offsets, weights).unflatten(0, (len(lists), 2)).flatten(1).T
            running = counts.new_zeros(len(counts), len(lists) + 1, dtype=torch.float64)
            running[:, 1:] = counts
            false, hits = (running.cumsum_(1)[:, 1:] - columns_at(running, starts)).chunk(2)
            return work(lists, hits, false, *(table.double() for table in tables[1:]))

        parts = list(zip(*(table.split(size) for table in (copies, *totals)), strict=True))
        return torch.cat(in_threads(some, parts, min(len(parts), thread_count(lists.device, "torch"))))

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
        hit, lists, units, repeats = self.hit, self.lists, self.units, self.units[:0]
        if self._ties is not None:
            # The k-th copy of such a run goes under a unit of its own, which is present with k copies or more.
            starts, sizes, mixed = self._ties
            run, turn = expand_ranges(mixed.long(), torch.where(mixed, turns, 1))
            owner, rows = expand_ranges(starts[run], sizes[run])
            hit, lists, units, turn = hit[rows], lists[rows], units[rows], turn[owner]
            repeats, places = (units + (turn - 1) * unit_count)[turn > 0].unique(return_inverse=True)
            units[turn > 0] = places + unit_count
        ends = hit & ~pad(hit[1:] & (lists.diff() == 0), (0, 1))[: len(hit)]
        peak, peak_lists = ends.cumsum(0) - ends.long(), lists[ends]
        kept = (pad(peak_lists, (0, 1), value=-1)[peak] == lists).nonzero().squeeze(1)
        offsets = group_offsets((2 * peak + hit)[kept], 2 * len(peak_lists))
        return _Peaks(
            peak_lists, units[kept], offsets, turns, torch.stack([repeats % unit_count, repeats // unit_count])
        )


def _levels_reached(recall: Tensor, levels: Tensor) -> Tensor:
    """How many. The nearest level is found by arithmetic, and then its own rounding decides."""
    nearest = (recall - levels[0]).div_(levels[1] - levels[0]).round_().clamp_(0, len(levels) - 1)
    return nearest.add_(recall.ge_(levels.expand(len(recall), -1).gather(1, nearest.long())))


def _exact_type(offsets: Tensor, copies: Tensor) -> torch.dtype:
    """For `_sums`. A CPU sums float32 many times as fast."""
    return torch.float32 if pad(offsets.diff(), (0, 1)).max() * copies.max() < 1 << 24 else torch.float64


def _sums(units: Tensor, offsets: Tensor, copies: Tensor) -> Tensor:
    """[groups, R]: the `copies` [units, R] of each group's units."""
    if not len(units):
        return copies.new_zeros(len(offsets) - 1, copies.shape[1])
    return embedding_bag(units, copies.contiguous(), offsets, mode="sum", include_last_offset=True)
