"""Which detection finds which object under COCO's rules, in every size range and at every threshold."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from gpueval.ops.groups import (
    by_falling_score,
    chunked_pairs,
    find_groups,
    group_offsets,
    joined,
    narrowed,
    rank_within,
)
from gpueval.ops.matching import match_greedy
from gpueval.structures.coco import CocoDetections, CocoObjects
from gpueval.structures.scores import IGNORED, TRUE_POSITIVE

# Areas, closed at both ends.
SIZE_RANGES = {"all": (0, 1e10), "small": (0, 32**2), "medium": (32**2, 96**2), "large": (96**2, 1e10)}

_CPU_PAIRS = 1 << 18  # at once; longer columns would be fresh memory each time

# The overlap of each pair of a row of detections and a row of objects. Pairs come by group, then by object.
Overlaps = Callable[[Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class Candidates:
    """What no threshold changes. A rank is a position in `ranking`."""

    ranking: Tensor  # the detections' rows by category, falling score, frame and row
    offsets: Tensor  # the rank at which each category starts
    judged: Tensor  # bool [SIZES, ranks]: within the cap and the size range, so false unless matched
    counted: Tensor  # bool [objects, SIZES]: to be found
    # The pairs that reach the lowest threshold: by frame, category and rank, then the detection's preference.
    rank: Tensor
    place: Tensor  # of the detection among those of its frame and category
    group: Tensor
    object: Tensor
    overlap: Tensor


@dataclass(frozen=True)
class Matches:
    """Bits of settings, as `ops.coco_matching` lays them out."""

    candidates: Candidates
    thresholds: Tensor
    taken_up: Tensor  # for each pair
    matched: Tensor  # for each rank
    hits: Tensor  # for each rank: matched to an object that is counted

    def outcomes(self, size: int, threshold: int) -> tuple[Tensor, Tensor]:
        """In one setting: the int8 outcome at each rank, and the row of the object matched there or -1."""
        taken_up, matched, hit = (
            (bits >> (16 * size + threshold)) & 1 for bits in (self.taken_up, self.matched, self.hits)
        )
        pairs = self.candidates
        ignored = (matched == 1) | ~pairs.judged[size]
        objects = torch.full_like(hit, -1).index_add_(0, pairs.rank, taken_up * (pairs.object + 1))
        return torch.where(hit == 1, TRUE_POSITIVE, ignored * IGNORED).to(torch.int8), objects


def find_candidates(
    detections: CocoDetections,
    objects: CocoObjects,
    frames: int,
    categories: int,
    cap: int,
    least: float,
    sizes: Tensor,
    overlaps: Overlaps,
) -> Candidates:
    """`sizes` holds the bounds of `SIZE_RANGES`."""
    frame, label = narrowed(detections.frame, frames), narrowed(detections.label, categories + 1)
    score, on_host = detections.score, frame.device.type == "cpu"  # a GPU would wait to know of either short cut
    if on_host and torch.equal((narrow := score.float()).double(), score):  # a model's, which sort in half the passes
        score = narrow
    if on_host and (frame[1:] >= frame[:-1]).all():  # the usual order
        ranking = by_falling_score(score)
    else:
        ranking = frame.argsort(stable=True)
        ranking = ranking.index_select(0, by_falling_score(score.index_select(0, ranking)))
    label, order = label.index_select(0, ranking).sort(stable=True)
    ranking = ranking.index_select(0, order)

    # Sorting the ranks by frame lays out each group, a frame's category, from its best detection down.
    frame, ranks = frame.index_select(0, ranking).sort(stable=True)
    groups = (frame.long() * categories).add_(label.index_select(0, ranks))
    homes, targets = (objects.frame * categories + objects.label).sort(stable=True)
    starts = torch.searchsorted(groups, homes)
    counts = torch.searchsorted(groups, homes, right=True).sub_(starts).clamp_(max=cap)
    slot, target, overlap = _near_pairs(ranking.index_select(0, ranks), targets, starts, counts, least, overlaps)

    within_cap = torch.ones_like(groups, dtype=torch.bool).scatter_(0, ranks[cap:], groups[cap:] != groups[:-cap])
    judged = _in_sizes(detections.area.index_select(0, ranking), sizes).logical_and_(within_cap)
    counted = _in_sizes(objects.area, sizes).masked_fill_(objects.ignored, False).T.contiguous()
    start = starts.index_select(0, target)
    pairs = (ranks.index_select(0, slot), slot - start, start, targets.index_select(0, target), overlap)
    return Candidates(ranking, group_offsets(label.long(), categories), judged, counted, *pairs)


def _near_pairs(
    rows: Tensor, targets: Tensor, starts: Tensor, counts: Tensor, least: float, overlaps: Overlaps
) -> list[Tensor]:
    """Position in `rows`, position in `targets` and overlap: by row, then falling overlap, then falling target."""
    parts = []
    for target, slot in chunked_pairs(starts, counts, _CPU_PAIRS):
        overlap = overlaps(rows.index_select(0, slot), targets.index_select(0, target))
        near = (overlap >= least).nonzero().squeeze(1).flip(0)
        parts.append([column.index_select(0, near) for column in (slot, target, overlap)])
    slot, target, overlap = joined(parts[::-1])
    order = rank_within(narrowed(slot, len(rows)), overlap)
    return [column.index_select(0, order) for column in (slot, target, overlap)]


def _in_sizes(area: Tensor, sizes: Tensor) -> Tensor:
    return (area >= sizes[:, :1]).logical_and_(area <= sizes[:, 1:])


def match(pairs: Candidates, crowd: Tensor, thresholds: Tensor, backend: str) -> Matches:
    """Match at up to `MOST_THRESHOLDS` rising thresholds."""
    columns = pairs.group, pairs.rank, pairs.object, pairs.overlap, pairs.counted
    return Matches(pairs, thresholds, *match_greedy(*columns, crowd, thresholds, len(pairs.ranking), backend=backend))


@dataclass(frozen=True)
class ListedOverlaps:
    """The IoUs above 0 among masks, by their `shape` numbers. It stands in for masks that are not at hand."""

    detection: Tensor
    object: Tensor
    iou: Tensor

    def lookup(self) -> Callable[[Tensor, Tensor], Tensor]:
        keys, order = ((self.detection << 31) + self.object).sort()
        iou = pad(self.iou[order], (0, 1))

        def overlaps(detections: Tensor, objects: Tensor) -> Tensor:
            slots, listed = find_groups(keys, (detections << 31) + objects)
            return iou[slots] * listed

        return overlaps
