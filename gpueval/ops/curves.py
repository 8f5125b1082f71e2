"""Precision along many ranked lists that lie end to end."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from gpueval.ops.backend import Examples, twin
from gpueval.ops.matching import SIZES, example_settings, pack_settings, unpack_settings
from gpueval.ops.segments import places_of
from gpueval.structures.scores import IGNORED, TRUE_POSITIVE


def _examples(generator: torch.Generator) -> Examples:
    yield torch.randint(-1, 2, (300,), generator=generator, dtype=torch.int8), torch.tensor([0, 0, 1, 8, 8, 300, 300])


@twin(_examples)
def precision_scan(outcomes: Tensor, offsets: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """At each rank: the true positives so far, the precision, and the highest precision from there on.

    List i holds the int8 outcomes from offsets[i] up to offsets[i + 1]. Precision is 0 until an
    outcome counts.
    """
    lists = torch.repeat_interleave(offsets.diff(), output_size=len(outcomes))

    def running_count(flags: Tensor) -> Tensor:
        totals = torch.nn.functional.pad(flags.cumsum(0), (1, 0))
        return totals[1:] - totals[offsets].index_select(0, lists)

    hits = running_count(outcomes == TRUE_POSITIVE)
    precision = hits.double() / running_count(outcomes != IGNORED).clamp_(min=1)

    # One running maximum serves all lists, on keys with the list in the high bits. Fractions with denominators
    # up to n differ by 1 / n**2, so the low bits tell them apart: up to 2**24 ranks in each of 2**13 lists.
    bits = 62 - len(offsets).bit_length()
    keys = (precision * 2.0 ** (bits - 1)).long().sub_(lists << bits)
    envelope = precision.flip(0).index_select(0, keys.flip(0).cummax(0).indices).flip(0)
    return hits, precision, envelope


def precision_at_recall(hits: Tensor, envelope: Tensor, offsets: Tensor, positives: Tensor, levels: Tensor) -> Tensor:
    """[lists, levels]: the highest precision at a float64 recall of at least each level, or 0 if there is none."""
    # The rounded product may miss the least sufficient count by one, so the division itself decides.
    total = positives.clamp(min=1).double()[:, None]
    needed = (levels * total).floor()
    needed = (needed + (needed / total < levels)).long()

    stride = len(hits) + 2
    lists = torch.repeat_interleave(offsets.diff(), output_size=len(hits))
    wanted = torch.arange(len(positives), device=hits.device)[:, None] * stride + needed.clamp(max=stride - 1)
    first = torch.searchsorted(lists * stride + hits, wanted)
    return torch.where(first < offsets[1:, None], torch.nn.functional.pad(envelope, (0, 1))[first], 0.0)


def kept_places(recorded: Tensor, totals: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """[..., slots]: which of `recorded` falling scores the devkit's walk keeps, and whether the slot is used."""
    slots, targets = torch.arange(len(targets), device=totals.device), targets[:, None]
    total = totals.clamp(min=1).double()[..., None, None]
    # The walk stops skipping near target * total - 1.5. Its own comparison, on the places around that, decides.
    nearby = (targets * total - 3).floor().clamp_(min=0) + slots[:5]
    skipped = (nearby + 2) / total - targets < targets - (nearby + 1) / total
    first = nearby[..., 0].long() + skipped.sum(-1)
    places = (first - slots).cummax(-1).values + slots  # each slot takes a later score than the one before
    last = recorded[..., None] - 1
    return torch.minimum(places, last), pad(places[..., :-1], (1, 0), value=-1) < last


def _threshold_examples(generator: torch.Generator) -> Examples:
    recorded = torch.rand(260, 3, generator=generator) < torch.tensor([0.1, 0.5, 0.9])
    totals, targets = torch.tensor([[0, 4, 9], [30, 80, 120], [25, 200, 1000]]), torch.arange(41).double() / 40
    yield recorded, torch.randint(0, 99, (260,), generator=generator), torch.tensor([0, 0, 130, 260]), totals, targets


@twin(_threshold_examples)
def threshold_ranks(recorded: Tensor, ranks: Tensor, offsets: Tensor, totals: Tensor, targets: Tensor) -> Tensor:
    """[lists, lanes, slots]: the rank whose score is the threshold at each of the recall `targets`, or -1.

    List i has the rows from offsets[i] up to offsets[i + 1], and `totals[i, lane]` labels. `recorded` [rows, lanes]
    marks the true positives.
    """
    running = pad(recorded.T.cumsum(1), (1, 0)).contiguous()
    before = running[:, offsets]
    places, used = kept_places(before.diff(dim=1), totals.T, targets)
    rows = torch.searchsorted(running, (before[:, :-1, None] + places + 1).flatten(1)).view_as(places) - 1
    return pad(ranks, (0, 1), value=-1)[torch.where(used, rows, -1)].transpose(0, 1).contiguous()


def _precision_examples(generator: torch.Generator) -> Examples:
    offsets, levels = torch.tensor([0, 0, 9, 300]), torch.arange(101, dtype=torch.float64) * 0.01
    matched = example_settings(300, generator) * (torch.rand(300, generator=generator) < 0.6)
    hits, judged = matched & example_settings(300, generator), torch.rand(SIZES, 300, generator=generator) < 0.8
    places, caps = torch.randint(0, 12, (300,), generator=generator), torch.tensor([1.0, 10]).double()
    positives = torch.tensor([[0, 9, 70], [1, 7, 90], [0, 20, 60], [3, 9, 400]])
    yield matched, hits, judged, places, offsets, positives, levels, caps, 2


@twin(_precision_examples)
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
    cells = places_of(unpack_settings(hits, thresholds).flatten(), 1)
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
