"""Matching: in VOC a box goes to its first picker, in COCO a detection may fall back, and in KITTI the labels choose.

A COCO setting is a threshold in a size range. Each is one bit of an int64: the t-th threshold of the s-th range is
bit t of the s-th int16. One bitwise operation then decides a match in all settings.
"""

import numpy as np
import torch
from torch import Tensor

from gpueval.ops.backend import Examples, twin
from gpueval.ops.groups import narrowed, places_in_runs
from gpueval.structures.scores import IGNORED

NEVER = 1 << 30  # later than any detection's rank

SIZES, MOST_THRESHOLDS = 4, 15


def _examples(generator: torch.Generator) -> Examples:
    yield torch.randint(-1, 90, (600,), generator=generator), torch.rand(90, generator=generator) < 0.3


@twin(_examples)
def match_first(picks: Tensor, ignored: Tensor) -> Tensor:
    """The int8 outcome of each ranked detection, given the box that it picks (-1 for none).

    Picking an `ignored` box counts for nothing, any number of times.
    """
    slots = picks + 1  # slot 0 takes the detections that picked nothing
    ranks = torch.arange(len(picks), device=picks.device)
    first = picks.new_full((len(ignored) + 1,), len(picks)).scatter_reduce_(0, slots, ranks, "amin")
    hit = (first[slots] == ranks) & (picks >= 0)
    return hit.to(torch.int8).masked_fill_(torch.nn.functional.pad(ignored, (1, 0))[slots], IGNORED)


def pack_settings(by_size: Tensor) -> Tensor:
    """[N] int64 from [N, SIZES] bits of thresholds."""
    return by_size.to(torch.int16).reshape(-1).view(torch.int64)


def unpack_settings(settings: Tensor, thresholds: int, sizes: int = SIZES) -> Tensor:
    """[sizes, thresholds, N] of 0 and 1."""
    by_size = settings.view(torch.int16).view(-1, SIZES).T[:sizes].contiguous()
    shifts = torch.arange(thresholds, dtype=torch.int16, device=settings.device)
    return (by_size[:, None] >> shifts[:, None]).bitwise_and_(1)


def example_settings(count: int, generator: torch.Generator) -> Tensor:
    return pack_settings(torch.randint(0, 1 << MOST_THRESHOLDS, (count, SIZES), generator=generator))


def _pair_examples(generator: torch.Generator) -> Examples:
    groups, turns, options = (torch.rand(140, 3, 3, generator=generator) < 0.6).nonzero().T.contiguous()
    overlaps = torch.rand(len(groups), generator=generator).double()
    counted = torch.rand(420, SIZES, generator=generator)
    pairs = groups, groups * 3 + turns, groups * 3 + (options + turns) % 3, overlaps
    thresholds = torch.tensor([0.1, 0.2, 0.5], dtype=torch.float64)
    yield *pairs, counted < 0.7, torch.rand(420, generator=generator) < 0.2, thresholds, 425


@twin(_pair_examples)
def match_greedy(
    groups: Tensor,
    ranks: Tensor,
    objects: Tensor,
    overlaps: Tensor,
    counted: Tensor,
    crowd: Tensor,
    thresholds: Tensor,
    detections: int,
) -> tuple[Tensor, Tensor, Tensor]:
    """The settings in which each pair is a match, in which each rank is matched, and in which that is a hit.

    Pairs come by group, then by their detection's rank, then by its preference, and groups share no object. In each
    setting a detection takes its first object that is free and `counted` [objects, SIZES], or else its first free one.
    A crowd stays free.
    """
    passed = torch.bucketize(overlaps, thresholds, right=True)
    reached = pack_settings(((1 << passed) - 1)[:, None].expand(-1, SIZES))
    preferred = reached & pack_settings(counted * -1).index_select(0, objects)

    # A detection goes through its pairs twice, and takes an ignored object only the second time.
    choice = places_in_runs(ranks)
    options = choice + places_in_runs(ranks.flip(0)).flip(0) + 1
    rows = torch.arange(len(choice), device=choice.device)
    detection = (choice == 0).cumsum(0)
    turn = detection - detection.index_select(0, rows - places_in_runs(groups))
    first = 2 * rows - choice
    second = first + options

    def both(early: Tensor, late: Tensor) -> Tensor:
        return early.new_empty(2 * len(early)).scatter_(0, first, early).scatter_(0, second, late)

    candidates, wanted = both(preferred, reached ^ preferred), both(objects, objects)
    taken_up = _assign(candidates, wanted, crowd, both(turn, turn), both(choice, choice + options))
    found = taken_up.index_select(0, first)
    taken_up = taken_up.index_select(0, second).bitwise_or_(found)
    # A detection is matched in each setting once at most, so a sum is a union.
    matched, hits = (ranks.new_zeros(detections).index_add_(0, ranks, bits) for bits in (taken_up, found))
    return taken_up, matched, hits


def _assign(candidates: Tensor, objects: Tensor, crowd: Tensor, turns: Tensor, choices: Tensor) -> Tensor:
    """The settings in which each candidate is its detection's first with a free object. Turns count from 0."""
    if not len(candidates):
        return candidates
    # Each round serves one turn of every group, so the rounds are as many as one group's detections.
    rounds = turns.new_zeros(2, len(turns))
    rounds[0].index_add_(0, turns, torch.ones_like(turns))
    rounds[1].scatter_reduce_(0, turns, choices, "amax")
    counts, depths = rounds[:, : int(turns.max()) + 1].tolist()
    order = narrowed(turns, len(counts)).argsort(stable=True)
    taken_up, objects, choices = (column.index_select(0, order) for column in (candidates, objects, choices))
    lasting = (~crowd).index_select(0, objects)
    free = candidates.new_full((len(crowd),), -1)
    columns = (column.split(counts) for column in (taken_up, objects, choices, lasting))
    for depth, candidate, wanted, choice, lasts in zip(depths, *columns, strict=True):
        candidate &= free.index_select(0, wanted)
        candidate &= ~_earlier_choices(candidate, choice, depth)
        free.index_add_(0, wanted, candidate * lasts, alpha=-1)  # the bits are set there, so subtracting clears them
    return torch.empty_like(candidates).scatter_(0, order, taken_up)


def _earlier_choices(candidates: Tensor, choices: Tensor, depth: int) -> Tensor:
    """For each candidate, the union of its detection's earlier ones, found by doubling the reach."""
    earlier, reach = candidates.roll(1).mul_(choices > 0), 1
    while reach < depth:
        earlier |= earlier.roll(reach).mul_(choices > reach)
        reach *= 2
    return earlier


def _turn_examples(generator: torch.Generator) -> Examples:
    choices = (torch.rand(14, 3, 4, generator=generator) < 0.5).nonzero()
    groups, labels, places = choices.T.contiguous()
    arrivals = torch.randint(0, 9, (14 * 4, 3), generator=generator)
    mixed = torch.randperm(len(groups), generator=generator)
    columns = (column[mixed] for column in (groups, groups * 3 + labels, groups * 4 + (places + labels) % 4))
    yield *columns, mixed.argsort(), arrivals.masked_fill_(arrivals == 8, NEVER)


@twin(_turn_examples)
def match_by_label(
    groups: Tensor, labels: Tensor, detections: Tensor, order: Tensor, arrivals: Tensor
) -> tuple[Tensor, Tensor]:
    """Let each label in turn take its first free choice, at every score threshold at once.

    Row i is a choice of `labels[i]` for `detections[i]`. In `order`, groups and labels rise and a label's choices
    follow its preference. No two groups share a detection. Lowering the threshold step by step, detection d takes part
    from step `arrivals[d, lane]` on; the lanes are separate games. Returns `since` and `until` [choices, lanes]:
    the choice is a match from the one step up to the other, and never where they are equal.

    One number for each detection is all the state, because a new arrival leaves no label worse off and so takes
    no free detection away: once free, always free.
    """
    groups, labels, detections = (column.index_select(0, order) for column in (groups, labels, detections))
    opens = labels.diff(prepend=labels[:1] - 1) > 0
    numbers = opens.cumsum(0)
    turns = numbers + 1 - (numbers * (groups != groups.roll(1))).cummax(0).values.clamp_(min=1)
    # Most choices are their label's only one and have no rival. They get turn 0, and keep these first values.
    suitors = arrivals.new_zeros(len(arrivals)).index_add_(0, detections, torch.ones_like(detections))
    turns.masked_fill_(opens & opens.roll(-1) & (suitors.index_select(0, detections) == 1), 0)
    since = arrivals.index_select(0, detections)
    until, free_since = torch.full_like(since, NEVER), arrivals.clone()

    sizes = np.bincount(turns.cpu().numpy(), minlength=1).tolist()
    for rows in narrowed(turns, len(sizes)).argsort(stable=True).split(sizes)[1:]:
        wanted = detections.index_select(0, rows)
        free = free_since.index_select(0, wanted)
        # Each label lies wholly below the one before, so one running minimum serves them all.
        drop = numbers.index_select(0, rows)[:, None] * (2 * NEVER)
        start = (free - drop).cummin(0).values.add_(drop)
        end = start.roll(1, 0).masked_fill_(opens.index_select(0, rows)[:, None], NEVER)
        free_since.index_copy_(0, wanted, torch.maximum(free, end))
        since.index_copy_(0, rows, start)
        until.index_copy_(0, rows, end)
    place = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=order.device))
    return since.index_select(0, place), until.index_select(0, place)
