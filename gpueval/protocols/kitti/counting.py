"""From matches to KITTI's 41 score thresholds, and the precision at each."""

from dataclasses import dataclass
from itertools import accumulate

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import pad

from gpueval.ops.groups import group_offsets, ordered_bits
from gpueval.ops.kitti import NEVER
from gpueval.protocols.kitti.matching import Matches
from gpueval.protocols.kitti.rules import DIFFICULTIES, SLOTS, TESTS, too_small, within_difficulty
from gpueval.protocols.kitti.tables import TYPES, KittiDetections, KittiLabels

# A running sum, as in the devkit: its rounding decides which score is kept when a target lies halfway.
_TARGETS = list(accumulate([1 / (SLOTS - 1)] * (SLOTS - 1), initial=0.0))

# Orientation is summed in whole multiples of 1 / _UNIT, so that the order of the sum does not matter.
_UNIT = 1 << 38


@dataclass(frozen=True)
class Slots:
    """Arrays of [class, test, difficulty, slot]. Precision and orientation are the highest from each slot on."""

    precision: NDArray[np.float64]
    orientation: NDArray[np.float64]
    score: NDArray[np.float64]  # NaN in unused slots
    labels: NDArray[np.int64]  # [class, difficulty]: how many are valid


def count_slots(matches: Matches, detections: KittiDetections, labels: KittiLabels) -> Slots:
    shape = (len(matches.kinds), len(TESTS), len(DIFFICULTIES), SLOTS)
    by_type = labels.label.new_zeros(len(TYPES), len(DIFFICULTIES))
    totals = by_type.index_add_(0, labels.label, within_difficulty(labels).long())[matches.kinds]
    ranked = detections.take(matches.ranking)

    # A threshold admits every detection that ties with it. Unused slots get a rank past the last.
    keys = ~ordered_bits(ranked.score)
    last_tie = pad(torch.searchsorted(keys, keys, right=True) - 1, (0, 1), value=len(ranked))
    cuts = last_tie[_threshold_ranks(matches, totals, len(ranked))]

    forgiven = matches.forgiven[matches.ranking]
    turn = labels.alpha[matches.label] - ranked.alpha[matches.rank]
    likeness = ((1 + turn.cos()) * (_UNIT / 2)).round().long()
    liable = ~(forgiven[matches.rank] & (matches.contest % len(TESTS) == 0))
    weights = [matches.valid.long(), matches.valid * likeness[:, None], liable[:, None].long().expand_as(matches.valid)]
    hits, alike, matched = _sums_at(cuts, matches, weights)
    false = _liable_at(cuts.view(shape), ranked, forgiven, matches.kinds).view_as(cuts) - matched

    score = pad(ranked.score, (0, 1), value=torch.nan)[cuts]
    total = totals[:, None, :, None].expand(shape).reshape(cuts.shape)
    columns = torch.stack([hits.double(), alike.double() / _UNIT, (hits + false).double(), score, total.double()])
    host = columns.cpu().numpy().reshape(-1, *shape)
    with np.errstate(invalid="ignore"):
        ratios = np.where(np.isnan(host[3]), 0.0, host[:2] / host[2])
    precision, orientation = np.maximum.accumulate(ratios[..., ::-1], -1)[..., ::-1]
    return Slots(precision, orientation, host[3], host[4, :, 0, :, 0].astype(np.int64))


def _threshold_ranks(matches: Matches, totals: Tensor, unused: int) -> Tensor:
    """[contests, difficulties, slots]: the rank of the detection whose score is each slot's threshold."""
    offsets = group_offsets(matches.contest, len(totals) * len(TESTS))
    running = pad(matches.recorded.T.cumsum(1), (1, 0)).contiguous()
    before = running[:, offsets]
    places, used = kept_places(before.diff(dim=1), totals.T.repeat_interleave(len(TESTS), 1))
    pairs = torch.searchsorted(running, (before[:, :-1, None] + places + 1).flatten(1)).view_as(places) - 1
    return pad(matches.rank, (0, 1), value=unused)[torch.where(used, pairs, -1)].transpose(0, 1).contiguous()


def kept_places(recorded: Tensor, totals: Tensor) -> tuple[Tensor, Tensor]:
    """[..., slots]: which of `recorded` falling scores the devkit's walk keeps, and whether the slot is used."""
    slots = torch.arange(SLOTS, device=totals.device)
    targets = torch.tensor(_TARGETS, dtype=torch.float64, device=totals.device)[:, None]
    total = totals.clamp(min=1).double()[..., None, None]
    # The walk stops skipping near target * total - 1.5. Its own comparison, on the places around that, decides.
    nearby = (targets * total - 3).floor().clamp_(min=0) + slots[:5]
    skipped = (nearby + 2) / total - targets < targets - (nearby + 1) / total
    first = nearby[..., 0].long() + skipped.sum(-1)
    places = (first - slots).cummax(-1).values + slots  # each slot takes a later score than the one before
    last = recorded[..., None] - 1
    return torch.minimum(places, last), pad(places[..., :-1], (1, 0), value=-1) < last


def _sums_at(cuts: Tensor, matches: Matches, weights: list[Tensor]) -> list[Tensor]:
    """Each int64 weight [pairs, difficulties], summed over the pairs that are matched in each slot."""
    lists = torch.arange(cuts.shape[:2].numel(), device=cuts.device).view(cuts.shape[:2])
    # Each list ends in a spare slot, which takes the matches that begin or end after its last threshold.
    keys = (pad(cuts, (0, 1), value=NEVER) + lists[:, :, None] * (2 * NEVER)).flatten()
    own = lists.index_select(0, matches.contest) * (2 * NEVER)
    begins, ends = (torch.searchsorted(keys, (own + rank).flatten()) for rank in (matches.since, matches.until))
    steps = (
        torch.zeros_like(keys).index_add_(0, begins, w).index_add_(0, ends, -w) for w in map(torch.flatten, weights)
    )
    return [step.view(*lists.shape, -1).cumsum(2)[:, :, :-1] for step in steps]


def _liable_at(cuts: Tensor, ranked: KittiDetections, forgiven: Tensor, kinds: Tensor) -> Tensor:
    """How many detections at or above each threshold would be false positives if no label took them."""
    types, ranks = ranked.label.sort(stable=True)
    tall = ~too_small(ranked)
    flags = torch.cat([tall & ~forgiven[:, None], tall], 1).index_select(0, ranks)
    running = pad(flags.T.cumsum(1), (1, 0)).view(2, len(DIFFICULTIES), -1)
    keys, base = types * NEVER + ranks, (kinds * NEVER).view(-1, 1, 1, 1)
    in_space = torch.arange(len(TESTS), device=cuts.device).clamp_(max=1).view(-1, 1, 1)
    difficulty = torch.arange(len(DIFFICULTIES), device=cuts.device)[:, None]
    ends, starts = torch.searchsorted(keys, base + cuts, right=True), torch.searchsorted(keys, base)
    return running[in_space, difficulty, ends] - running[in_space, difficulty, starts]


def average_precision(slots: NDArray[np.float64]) -> dict[str, NDArray[np.float64]]:
    return {"R40": slots[..., 1:].mean(-1), "R11": slots[..., ::4].mean(-1)}
