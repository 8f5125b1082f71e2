"""From matches to KITTI's 41 score thresholds, and the precision at each."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import pad

from gpueval.ops.curves import threshold_ranks
from gpueval.ops.groups import group_offsets
from gpueval.ops.matching import NEVER
from gpueval.structures.kitti import KittiDetections, KittiLabels
from gpueval.tasks.detection3d.protocols.kitti.matching import Matches
from gpueval.tasks.detection3d.protocols.kitti.rules import DIFFICULTIES, SLOTS, TESTS

# Orientation is summed in whole multiples of 1 / _UNIT, so that the order of the sum does not matter.
_UNIT = 1 << 38


@dataclass(frozen=True)
class Slots:
    """Arrays of [class, test, difficulty, slot]. Precision and orientation are the highest from each slot on."""

    precision: NDArray[np.float64]
    orientation: NDArray[np.float64]
    score: NDArray[np.float64]  # NaN in unused slots
    labels: NDArray[np.int64]  # [class, difficulty]: how many are valid


def count_slots(matches: Matches, detections: KittiDetections, labels: KittiLabels, backend: str) -> Slots:
    kinds, ranking = matches.limits.kinds, matches.ranking
    shape = (len(kinds), len(TESTS), len(DIFFICULTIES), SLOTS)
    by_type = labels.label.new_zeros(len(matches.limits.cover), len(DIFFICULTIES))
    totals = by_type.index_add_(0, labels.label, matches.within.long())[kinds[:, None].expand(shape[:2])]
    rows = matches.recorded, matches.rank, group_offsets(matches.contest, len(kinds) * len(TESTS))
    ranks = threshold_ranks(*rows, totals.flatten(0, 1), matches.limits.recall_targets, backend=backend)

    # A threshold admits every detection that ties with it. Unused slots admit all.
    rising = pad(-detections.score.index_select(0, ranking), (0, 1), value=torch.inf)
    least = rising[ranks]
    admitted = torch.searchsorted(rising[:-1], least, right=True)

    forgiven, row = matches.forgiven[ranking], ranking[matches.rank]
    likeness = (labels.alpha[matches.label] - detections.alpha[row]).cos_().add_(1).mul_(_UNIT / 2).round_().long()
    liable = (matches.contest % len(TESTS)).logical_or_(~forgiven[matches.rank])
    weights = torch.stack([matches.valid, matches.valid * likeness[:, None], liable[:, None].expand_as(matches.valid)])
    sums = _sums_at(admitted, matches, weights).reshape(-1, *shape)
    tall = (detections.label[ranking] == kinds[:, None])[:, None] & ~matches.small.index_select(0, ranking).T
    judged = _liable_at(admitted.view(shape), tall, forgiven)

    columns = [*sums, judged, totals[..., None].expand(shape), least.view(torch.int64).view(shape)]
    hits, alike, matched, total, labelled, bits = torch.stack(columns).cpu().numpy()
    score = np.where(np.isinf(bits.view(np.float64)), np.nan, -bits.view(np.float64))
    with np.errstate(invalid="ignore"):
        ratios = np.where(np.isnan(score), 0.0, np.stack([hits, alike / _UNIT]) / (hits + total - matched))
    precision, orientation = np.maximum.accumulate(ratios[..., ::-1], -1)[..., ::-1]
    return Slots(precision, orientation, score, labelled[:, 0, :, 0])


def _sums_at(admitted: Tensor, matches: Matches, weights: Tensor) -> Tensor:
    """Each of the int64 weights [., pairs, difficulties], summed over the pairs that are matched in each slot."""
    stride = 2 * NEVER
    count = admitted.shape[:2].numel()
    lists = torch.arange(0, count * stride, stride, device=admitted.device).view(admitted.shape[:2])
    # Each list ends in a spare slot, which takes the matches that begin or end after its last threshold.
    keys = pad(admitted, (0, 1), value=NEVER + 1).add_(lists[:, :, None]).flatten()
    spans = torch.stack([matches.since, matches.until]).add_(lists.index_select(0, matches.contest))
    begins, ends = torch.searchsorted(keys, spans.flatten(1), right=True)[:, None].expand(-1, len(weights), -1)
    steps, weights = keys.new_zeros(len(weights), len(keys)), weights.flatten(1)
    steps.scatter_add_(1, begins, weights).scatter_add_(1, ends, -weights)
    return steps.view(len(weights), *lists.shape, -1).cumsum(3)[..., :-1]


def _liable_at(admitted: Tensor, tall: Tensor, forgiven: Tensor) -> Tensor:
    """How many admitted detections would be false if no label took them. `tall` is [classes, difficulties, ranks]."""
    running = pad(torch.stack([tall & ~forgiven, tall], 1), (1, 0)).cumsum(3, dtype=torch.int32)
    in_space = running[:, 1:].expand(-1, len(TESTS) - 1, -1, -1)
    return torch.cat([running[:, :1].gather(3, admitted[:, :1]), in_space.gather(3, admitted[:, 1:])], 1)


def average_precision(slots: NDArray[np.float64]) -> dict[str, NDArray[np.float64]]:
    return {"R40": slots[..., 1:].mean(-1), "R11": slots[..., ::4].mean(-1)}
