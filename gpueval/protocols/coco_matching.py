"""Which detection finds which object under COCO's rules, in every size range and at every threshold."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from gpueval.ops.coco_matching import SIZES, greedy_claims, pack_settings
from gpueval.ops.curves import IGNORED, TRUE_POSITIVE
from gpueval.ops.groups import by_falling_score, chunked_pairs, group_offsets, narrowed, places_in_runs, rank_within
from gpueval.protocols.coco_tables import CocoDetections, CocoObjects

# Areas, closed at both ends.
SIZE_RANGES = {"all": (0, 1e10), "small": (0, 32**2), "medium": (32**2, 96**2), "large": (96**2, 1e10)}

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
    thresholds: Sequence[float]
    granted: Tensor  # for each pair
    matched: Tensor  # for each rank
    hits: Tensor  # for each rank: matched to an object that is counted

    def outcomes(self, size: int, threshold: int) -> tuple[Tensor, Tensor]:
        """In one setting: the int8 outcome at each rank, and the row of the object matched there or -1."""
        granted, matched, hit = (
            (bits >> (16 * size + threshold)) & 1 for bits in (self.granted, self.matched, self.hits)
        )
        pairs = self.candidates
        ignored = (matched == 1) | ~pairs.judged[size]
        objects = torch.full_like(hit, -1).index_add_(0, pairs.rank, granted * (pairs.object + 1))
        return torch.where(hit == 1, TRUE_POSITIVE, ignored * IGNORED).to(torch.int8), objects


def find_candidates(
    detections: CocoDetections,
    objects: CocoObjects,
    frames: int,
    categories: int,
    cap: int,
    least: float,
    overlaps: Overlaps,
) -> Candidates:
    frame, label = narrowed(detections.frame, frames), narrowed(detections.label, categories + 1)
    if frame.device.type == "cpu" and (frame[1:] >= frame[:-1]).all():  # the usual order; a GPU would wait to know
        ranking = by_falling_score(detections.score)
    else:
        ranking = frame.argsort(stable=True)
        ranking = ranking.index_select(0, by_falling_score(detections.score.index_select(0, ranking)))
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
    judged = _in_sizes(detections.area.index_select(0, ranking)).logical_and_(within_cap)
    counted = _in_sizes(objects.area).logical_and_(~objects.ignored).T.contiguous()
    start = starts.index_select(0, target)
    pairs = (ranks.index_select(0, slot), slot - start, start, targets.index_select(0, target), overlap)
    return Candidates(ranking, group_offsets(label.long(), categories), judged, counted, *pairs)


def _near_pairs(
    rows: Tensor, targets: Tensor, starts: Tensor, counts: Tensor, least: float, overlaps: Overlaps
) -> list[Tensor]:
    """Position in `rows`, position in `targets` and overlap: by row, then falling overlap, then falling target."""
    parts = []
    for target, slot in chunked_pairs(starts, counts):
        overlap = overlaps(rows.index_select(0, slot), targets.index_select(0, target))
        near = (overlap >= least).nonzero().squeeze(1)
        parts.append([column.index_select(0, near) for column in (slot, target, overlap)])
    slot, target, overlap = (torch.cat(column).flip(0) for column in zip(*parts, strict=True))
    order = rank_within(narrowed(slot, len(rows)), overlap)
    return [column.index_select(0, order) for column in (slot, target, overlap)]


def _in_sizes(area: Tensor) -> Tensor:
    return torch.stack([(area >= low).logical_and_(area <= high) for low, high in SIZE_RANGES.values()])


def match(pairs: Candidates, crowd: Tensor, thresholds: Sequence[float], backend: str) -> Matches:
    """Match at up to `MOST_THRESHOLDS` rising thresholds."""
    passed = torch.bucketize(pairs.overlap, pairs.overlap.new_tensor(thresholds), right=True)
    reached = pack_settings(((1 << passed) - 1)[:, None].expand(-1, SIZES))
    counted = reached & pack_settings(pairs.counted * -1).index_select(0, pairs.object)

    # A detection goes through its pairs twice, and takes an ignored object only the second time.
    choice = places_in_runs(pairs.rank)
    options = choice + places_in_runs(pairs.rank.flip(0)).flip(0) + 1
    rows = torch.arange(len(choice), device=choice.device)
    detection = (choice == 0).cumsum(0)
    turn = detection - detection.index_select(0, rows - places_in_runs(pairs.group))
    first = 2 * rows - choice
    second = first + options

    def both(early: Tensor, late: Tensor) -> Tensor:
        return early.new_empty(2 * len(early)).scatter_(0, first, early).scatter_(0, second, late)

    wishes, objects = both(counted, reached ^ counted), both(pairs.object, pairs.object)
    granted = greedy_claims(wishes, objects, crowd, both(turn, turn), both(choice, choice + options), backend=backend)
    found = granted.index_select(0, first)
    granted = granted.index_select(0, second).bitwise_or_(found)
    # A detection is granted each setting once at most, so a sum is a union.
    matched, hits = (torch.zeros_like(pairs.ranking).index_add_(0, pairs.rank, bits) for bits in (granted, found))
    return Matches(pairs, thresholds, granted, matched, hits)
