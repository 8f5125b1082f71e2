"""Precision along many ranked lists that lie end to end."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from gpueval.ops.backend import twin

TRUE_POSITIVE, FALSE_POSITIVE, IGNORED = 1, 0, -1


def _examples(generator: torch.Generator) -> Iterator[tuple[Any, ...]]:
    yield torch.randint(-1, 2, (300,), generator=generator, dtype=torch.int8), torch.tensor([0, 0, 1, 8, 8, 300, 300])


@twin("curves", _examples)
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
