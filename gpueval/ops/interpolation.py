"""Precision and recall between the points of many ranked lists, as `numpy.interp` reads them.

Where a function takes hits, they lie end to end by their `lists`, best first. `hits` and `false` [R, hits] count the
list's true and false positives up to each, in float64, for R data sets at once.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

_STRIDE = 2.0**32  # more than any list's hits


def hit_envelope(lists: Tensor, hits: Tensor, false: Tensor) -> Tensor:
    """The highest precision from each hit on."""
    backwards = (hits / (hits + false).clamp_(min=1)).flip(1)
    return backwards.gather(1, (backwards - 2.0 * lists.flip(0).double()).cummax(1).indices).flip(1)


def first_reaching(lists: Tensor, hits: Tensor, needed: Tensor) -> Tensor:
    """[R, L, levels]: the first hit at which each list has the `needed` count, or else the first of a later list."""
    starts = torch.arange(needed.shape[1], device=needed.device, dtype=torch.float64)[:, None] * _STRIDE
    return torch.searchsorted(lists.double() * _STRIDE + hits, (starts + needed).flatten(1)).view_as(needed)


def interpolated_precision(
    lists: Tensor,
    hits: Tensor,
    false: Tensor,
    found: Tensor,
    judged: Tensor,
    positives: Tensor,
    *,
    levels: Tensor,
    sloped: bool,
) -> Tensor:
    """[R, L, levels]: the envelope of precision, on the line from the last rank within each recall to the next.

    `found`, `judged` and `positives` [R, L] are each list's totals of hits, of ranks and of objects. From its last
    recall on a list has 0, or if `sloped` a line from its last precision down to 0 at full recall.
    """
    total, found = positives.clamp(min=1)[..., None], found[..., None]
    # The rounded product may miss the highest count within a level by one, so the division itself decides.
    within = (levels * total).round()
    within = torch.minimum(within - (within / total > levels).double(), found)
    following = first_reaching(lists, hits, within + 1).flatten(1)
    after, missed = (
        pad(column, (0, 1)).gather(1, following).view_as(within) for column in (hit_envelope(lists, hits, false), false)
    )
    before, recall = torch.maximum(within / (within + missed).clamp_(min=1), after), within / total
    between = (after - before).mul_(total).mul_(levels - recall).add_(before)
    if not sloped:
        return between.masked_fill_(within == found, 0)
    beyond = found / judged.clamp(min=1)[..., None] * (1 - levels) / (1 - recall)
    return torch.where(within == found, beyond.nan_to_num_(0), between)


def at_scores(hit: Tensor, score: Tensor, lists: Tensor, offsets: Tensor, steps: Tensor) -> tuple[Tensor, Tensor]:
    """[L, steps]: precision and the count of hits, linear in the score between ranks. Here every rank is a row.

    Above a list's best score they are 1 and 0, and below its worst they stay. An empty list has 0 for both.
    """
    cells = torch.bucketize(score, steps, right=True).add_(lists, alpha=len(steps) + 1)
    tally = offsets.new_zeros((len(offsets) - 1) * (len(steps) + 1)).index_add_(0, cells, torch.ones_like(cells))
    first, sizes = offsets[:-1, None], offsets.diff()[:, None]
    above = sizes - tally.view(-1, len(steps) + 1).cumsum(1)[:, :-1]  # the ranks that score at least each step
    so_far, score = pad(hit.cumsum(0), (1, 0)), pad(score, (1, 0))

    def point(ranks: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        hits = (so_far[first + ranks] - so_far[first]).double()
        return score[first + ranks], hits / ranks.clamp(min=1), hits

    (high, *upper), (low, *lower) = point(above), point(torch.minimum(above + 1, sizes))
    share = torch.where((above > 0) & (above < sizes), (high - steps) / (high - low), 0)
    precision, hits = ((after - before) * share + before for before, after in zip(upper, lower, strict=True))
    return precision.masked_fill_((above == 0) & (sizes > 0), 1), hits
