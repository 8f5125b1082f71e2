"""KITTI's matching rule: each label in turn chooses a detection, at every score threshold at once."""

import numpy as np
import torch
from torch import Tensor

from gpueval.ops.backend import Examples, twin
from gpueval.ops.groups import narrowed

NEVER = 1 << 30  # later than any detection's rank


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
