"""What each run keeps at each threshold of confidence, for long-term tracking's precision and recall."""

import torch
from torch import Tensor

from gpueval.ops.backend import Examples, twin


def _examples(generator: torch.Generator) -> Examples:
    offsets = torch.tensor([0, 1, 1, 70, 101])
    confidence = torch.randint(-2, 9, (101,), generator=generator).double() / 7
    confidence[::13], confidence[5], confidence[6] = torch.nan, torch.inf, -torch.inf
    thresholds = torch.randint(-2, 9, (37,), generator=generator).double() / 7
    thresholds[0], thresholds[-1] = torch.inf, -torch.inf
    yield confidence, torch.randint(0, 1 << 40, (101,), generator=generator), offsets, thresholds


@twin(_examples)
def sums_above(confidence: Tensor, values: Tensor, offsets: Tensor, thresholds: Tensor) -> tuple[Tensor, Tensor]:
    """[run, threshold]: the count of rows with confidence >= the threshold, and the sum of their int64 `values`.

    Run i lies from offsets[i] up to the next. NaN reaches no threshold. Whole numbers make the sums exact.
    """
    runs, (rising, order) = len(offsets) - 1, thresholds.sort()
    reached = torch.bucketize(confidence, rising, right=True).masked_fill_(confidence.isnan(), 0)
    owner = torch.repeat_interleave(offsets.diff(), output_size=len(values))
    cells, parts = owner * (len(rising) + 1) + reached, torch.stack([torch.ones_like(values), values])
    sums = values.new_zeros(2, runs * (len(rising) + 1)).index_add_(1, cells, parts).view(2, runs, -1).cumsum(2)
    counts, totals = (sums[..., -1:] - sums[..., :-1]).index_select(2, order.argsort())
    return counts, totals
