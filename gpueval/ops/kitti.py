"""KITTI's image overlaps, and its matching rule: labels take turns at choosing a detection."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from gpueval.ops.backend import twin
from gpueval.ops.boxes import areas, example_boxes
from gpueval.ops.groups import narrowed
from gpueval.ops.rotated import cached_parts, columns_at

NEVER = 1 << 30  # later than any detection's rank


def _overlap_examples(generator: torch.Generator) -> Iterator[tuple[Any, ...]]:
    labels, detections = (example_boxes(count, torch.float64, generator) for count in (20, 30))
    rows = (torch.randint(0, end, (261,), generator=generator) for end in (20, 30))
    yield labels, detections, *rows, torch.rand(20, generator=generator) < 0.3


@twin("kitti", _overlap_examples)
def image_overlaps(
    labels: Tensor, detections: Tensor, label_rows: Tensor, detection_rows: Tensor, is_region: Tensor
) -> Tensor:
    """The IoU of each listed pair of boxes or, where the label is a region, the share of the detection in it.

    The backends differ on NaN, which the readers refuse.
    """
    overlaps, a, b = labels.new_empty(len(label_rows)), labels.T.contiguous(), detections.T.contiguous()
    for part in cached_parts(label_rows):
        label_area, area, shared = areas(columns_at(a, label_rows[part]), columns_at(b, detection_rows[part]))
        whole = torch.where(is_region.index_select(0, label_rows[part]), area, label_area.add_(area).sub_(shared))
        overlaps[part] = torch.where(shared > 0, shared / whole, 0.0)
    return overlaps


def _turn_examples(generator: torch.Generator) -> Iterator[tuple[Any, ...]]:
    choices = (torch.rand(14, 3, 4, generator=generator) < 0.5).nonzero()
    groups, labels, places = choices.T.contiguous()
    arrivals = torch.randint(0, 9, (14 * 4, 3), generator=generator)
    mixed = torch.randperm(len(groups), generator=generator)
    columns = (column[mixed] for column in (groups, groups * 3 + labels, groups * 4 + (places + labels) % 4))
    yield *columns, mixed.argsort(), arrivals.masked_fill_(arrivals == 8, NEVER)


@twin("kitti", _turn_examples)
def take_turns(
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


def _threshold_examples(generator: torch.Generator) -> Iterator[tuple[Any, ...]]:
    recorded = torch.rand(260, 3, generator=generator) < torch.tensor([0.1, 0.5, 0.9])
    totals, targets = torch.tensor([[0, 4, 9], [30, 80, 120], [25, 200, 1000]]), torch.arange(41).double() / 40
    yield recorded, torch.randint(0, 99, (260,), generator=generator), torch.tensor([0, 0, 130, 260]), totals, targets


@twin("kitti", _threshold_examples)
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
