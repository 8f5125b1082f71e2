"""COCO's greedy matching and its sampled precision, for all thresholds and size ranges at once.

A setting is a threshold in a size range. Each is one bit of an int64: the t-th threshold of the s-th range is bit
t of the s-th int16. One bitwise operation then decides a match in all settings.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from gpueval.ops.backend import twin
from gpueval.ops.groups import narrowed, places_in_runs

SIZES, MOST_THRESHOLDS = 4, 15


def pack_settings(by_size: Tensor) -> Tensor:
    """[N] int64 from [N, SIZES] bits of thresholds."""
    return by_size.to(torch.int16).reshape(-1).view(torch.int64)


def unpack_settings(settings: Tensor, thresholds: int, sizes: int = SIZES) -> Tensor:
    """[sizes, thresholds, N] of 0 and 1."""
    by_size = settings.view(torch.int16).view(-1, SIZES).T[:sizes].contiguous()
    shifts = torch.arange(thresholds, dtype=torch.int16, device=settings.device)
    return (by_size[:, None] >> shifts[:, None]).bitwise_and_(1)


def _random_settings(count: int, generator: torch.Generator) -> Tensor:
    return pack_settings(torch.randint(0, 1 << MOST_THRESHOLDS, (count, SIZES), generator=generator))


def _pair_examples(generator: torch.Generator) -> Iterator[tuple[Any, ...]]:
    groups, turns, options = (torch.rand(140, 3, 3, generator=generator) < 0.6).nonzero().T.contiguous()
    overlaps, counted = (
        torch.rand(len(groups), generator=generator).double(),
        torch.rand(420, SIZES, generator=generator),
    )
    pairs = groups, groups * 3 + turns, groups * 3 + (options + turns) % 3, overlaps
    thresholds = torch.tensor([0.1, 0.2, 0.5], dtype=torch.float64)
    yield *pairs, counted < 0.7, torch.rand(420, generator=generator) < 0.2, thresholds, 425


@twin("coco_matching", _pair_examples)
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

    wishes, wanted = both(preferred, reached ^ preferred), both(objects, objects)
    granted = _grant(wishes, wanted, crowd, both(turn, turn), both(choice, choice + options))
    found = granted.index_select(0, first)
    granted = granted.index_select(0, second).bitwise_or_(found)
    # A detection is granted each setting once at most, so a sum is a union.
    matched, hits = (ranks.new_zeros(detections).index_add_(0, ranks, bits) for bits in (granted, found))
    return granted, matched, hits


def _grant(wishes: Tensor, objects: Tensor, crowd: Tensor, turns: Tensor, choices: Tensor) -> Tensor:
    """The settings in which each wish is its detection's first for a free object. Turns and choices count from 0."""
    if not len(wishes):
        return wishes
    # Each round serves one turn of every group, so the rounds are as many as one group's detections.
    rounds = turns.new_zeros(2, len(turns))
    rounds[0].index_add_(0, turns, torch.ones_like(turns))
    rounds[1].scatter_reduce_(0, turns, choices, "amax")
    counts, depths = rounds[:, : int(turns.max()) + 1].tolist()
    order = narrowed(turns, len(counts)).argsort(stable=True)
    granted, objects, choices = (column.index_select(0, order) for column in (wishes, objects, choices))
    lasting = (~crowd).index_select(0, objects)
    free = wishes.new_full((len(crowd),), -1)
    columns = (column.split(counts) for column in (granted, objects, choices, lasting))
    for depth, wish, wanted, choice, lasts in zip(depths, *columns, strict=True):
        wish &= free.index_select(0, wanted)
        wish &= ~_earlier_choices(wish, choice, depth)
        free.index_add_(0, wanted, wish * lasts, alpha=-1)  # the bits are set there, so subtracting clears them
    return torch.empty_like(wishes).scatter_(0, order, granted)


def _earlier_choices(wishes: Tensor, choices: Tensor, depth: int) -> Tensor:
    """For each wish, the union of its detection's earlier ones, found by doubling the reach."""
    earlier, reach = wishes.roll(1).mul_(choices > 0), 1
    while reach < depth:
        earlier |= earlier.roll(reach).mul_(choices > reach)
        reach *= 2
    return earlier


def _precision_examples(generator: torch.Generator) -> Iterator[tuple[Any, ...]]:
    offsets, levels = torch.tensor([0, 0, 9, 300]), torch.arange(101, dtype=torch.float64) * 0.01
    matched = _random_settings(300, generator) * (torch.rand(300, generator=generator) < 0.6)
    hits, judged = matched & _random_settings(300, generator), torch.rand(SIZES, 300, generator=generator) < 0.8
    places, caps = torch.randint(0, 12, (300,), generator=generator), torch.tensor([1.0, 10]).double()
    positives = torch.tensor([[0, 9, 70], [1, 7, 90], [0, 20, 60], [3, 9, 400]])
    yield matched, hits, judged, places, offsets, positives, levels, caps, 2


@twin("coco_matching", _precision_examples)
def sampled_precision(
    matched: Tensor,
    hits: Tensor,
    judged: Tensor,
    places: Tensor,
    offsets: Tensor,
    positives: Tensor,
    levels: Tensor,
    caps: Tensor,
    thresholds: int,
) -> tuple[Tensor, Tensor]:
    """[SIZES, thresholds, lists, levels] highest precisions at a recall of at least each level, and the hit counts.

    List i has the ranks from offsets[i] up to offsets[i + 1]. `judged` [SIZES, ranks] marks those that are false
    unless matched, and `positives` is [SIZES, lists]. The counts are [SIZES + caps, thresholds, lists]: each of the
    `caps` adds those of the first size range, among the ranks whose place in their image is below it.
    """
    # Precision peaks only at hits, so the detections that never match are needed only as a count.
    ranks = matched.nonzero().squeeze(1)
    own = torch.searchsorted(ranks, offsets)
    starts = offsets[:-1].repeat_interleave(own.diff(), output_size=len(ranks))
    running = pad(judged, (1, 0)).flatten().cumsum(0, dtype=torch.int32).view(SIZES, -1)
    so_far = running.index_select(1, ranks + 1) - running.index_select(1, starts)
    spared = matched.index_select(0, ranks) & pack_settings(judged.index_select(1, ranks).T * -1)
    hits = hits.index_select(0, ranks)
    precision, found = _sample(hits, spared, so_far, own, positives, levels, thresholds)

    # Matching goes down the scores, so a lower cap only cuts off later matches.
    capped = places.index_select(0, ranks) < caps[:, None, None]
    running = pad(unpack_settings(hits, thresholds, sizes=1) * capped, (1, 0)).cumsum(2, dtype=torch.int32)
    return precision, torch.cat([found, running.index_select(2, own).diff(dim=2)])


def _sample(
    hits: Tensor, spared: Tensor, judged: Tensor, offsets: Tensor, positives: Tensor, levels: Tensor, thresholds: int
) -> tuple[Tensor, Tensor]:
    """From the matched ranks alone. `judged` counts up to each, and `spared` marks where it is judged and matched."""
    rows, lists, settings = len(hits), len(offsets) - 1, SIZES * thresholds
    cells = unpack_settings(hits, thresholds).flatten().nonzero().squeeze(1)
    # From here on there is one entry for each hit, and one curve for each setting and list.
    each_setting = torch.arange(settings, device=hits.device)
    first_cells = (each_setting[:, None] * rows + offsets[:-1]).view(-1)
    first_hits = torch.searchsorted(cells, first_cells)
    found = first_hits.diff(append=first_hits.new_full((1,), len(cells)))
    curve = torch.repeat_interleave(found, output_size=len(cells))

    def of_curve(values: Tensor) -> Tensor:
        return values.view(-1).index_select(0, curve)

    spared_so_far = pad(unpack_settings(spared, thresholds).flatten(), (1, 0)).cumsum(0, dtype=torch.int32)
    size_shift = ((each_setting // thresholds - each_setting) * rows).repeat_interleave(lists, output_size=len(found))
    false = judged.reshape(-1).index_select(0, of_curve(size_shift).add_(cells))
    false.sub_(spared_so_far[1:].index_select(0, cells)).add_(of_curve(spared_so_far.index_select(0, first_cells)))
    true = torch.arange(1, len(cells) + 1, device=hits.device).sub_(of_curve(first_hits)).double()
    recall = true / of_curve(positives.clamp(min=1).double()[:, None].repeat(1, thresholds, 1))
    # Levels run backwards in `best`, so that a running maximum gives each the best from there on.
    slots = ((curve + 1) * len(levels)).sub_(torch.bucketize(recall, levels, right=True))
    best = levels.new_zeros(len(found) * len(levels)).scatter_reduce_(0, slots, true / (true + false), "amax")
    shape = (SIZES, thresholds, lists)
    return best.view(*shape, len(levels)).cummax(3).values.flip(3), found.view(shape)
