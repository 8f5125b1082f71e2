"""VOC's matching rule: a box goes to the best-ranked detection that picks it."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from gpueval.ops.backend import twin
from gpueval.ops.curves import IGNORED


def _examples(generator: torch.Generator) -> Iterator[tuple[Any, ...]]:
    yield torch.randint(-1, 90, (600,), generator=generator), torch.rand(90, generator=generator) < 0.3


@twin("matching", _examples)
def claim_boxes(picks: Tensor, ignored: Tensor) -> Tensor:
    """The int8 outcome of each ranked detection, given the box that it picks (-1 for none).

    Picking an `ignored` box counts for nothing, any number of times.
    """
    slots = picks + 1  # slot 0 takes the detections that picked nothing
    ranks = torch.arange(len(picks), device=picks.device)
    first = picks.new_full((len(ignored) + 1,), len(picks)).scatter_reduce_(0, slots, ranks, "amin")
    hit = (first[slots] == ranks) & (picks >= 0)
    return hit.to(torch.int8).masked_fill_(torch.nn.functional.pad(ignored, (1, 0))[slots], IGNORED)
