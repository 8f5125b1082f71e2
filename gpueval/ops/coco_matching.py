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


def _claim_examples(generator: torch.Generator) -> Iterator[tuple[Any, ...]]:
    groups = torch.randint(0, 140, (500,), generator=generator).sort().values
    detections = (groups * 3 + torch.randint(0, 3, (500,), generator=generator)).sort().values
    objects = groups * 2 + torch.randint(0, 2, (500,), generator=generator)
    turns = detections - detections[torch.arange(500) - places_in_runs(groups)]
    crowd = torch.rand(280, generator=generator) < 0.2
    yield _random_settings(500, generator), objects, crowd, turns, places_in_runs(detections)


@twin("coco_matching", _claim_examples)
def greedy_claims(wishes: Tensor, objects: Tensor, crowd: Tensor, turns: Tensor, choices: Tensor) -> Tensor:
    """The settings in which each wish of a detection for an object is granted.

    Wishes come by group, then by their detection's turn in it, then by choice; both count from 0, and groups share
    no object. In each setting a detection gets its first choice that is still free. A crowd stays free.
    """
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
    offsets, levels = torch.tensor([0, 0, 70]), torch.arange(101, dtype=torch.float64) * 0.01
    hits, spared = _random_settings(70, generator), _random_settings(70, generator)
    judged = torch.randint(1, 4, (SIZES, 70), generator=generator).cumsum(1, dtype=torch.int32)
    yield hits, spared, judged, offsets, torch.tensor([[0, 70], [1, 50], [0, 60], [3, 100]]), levels, 2


@twin("coco_matching", _precision_examples)
def sampled_precision(
    hits: Tensor, spared: Tensor, judged: Tensor, offsets: Tensor, positives: Tensor, levels: Tensor, thresholds: int
) -> tuple[Tensor, Tensor]:
    """[SIZES, thresholds, lists, levels] highest precisions at a recall of at least each level, and the hit counts.

    Only detections that match somewhere need a row; list i has those from offsets[i] up to offsets[i + 1].
    `judged` [SIZES, rows] counts all of the list's detections up to each row that are false unless matched, and
    `spared` marks the settings in which the row is such a one, and matched. `positives` is [SIZES, lists].
    """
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
    recall = true / of_curve(positives.double()[:, None].repeat(1, thresholds, 1))
    # Levels run backwards in `best`, so that a running maximum gives each the best from there on.
    slots = ((curve + 1) * len(levels)).sub_(torch.bucketize(recall, levels, right=True))
    best = levels.new_zeros(len(found) * len(levels)).scatter_reduce_(0, slots, true / (true + false), "amax")
    shape = (SIZES, thresholds, lists)
    return best.view(*shape, len(levels)).cummax(3).values.flip(3), found.view(shape)
