"""VOC's matching rule: a box goes to the best-ranked detection that picks it."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from gpueval.kernels.launch import kernel, launch, program_rows


@kernel
def _claim_boxes(
    sorted_picks: tl.tensor,
    pickers: tl.tensor,
    ignored: tl.tensor,
    outcomes: tl.tensor,
    count: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    rows = program_rows(BLOCK)
    inside = rows < count
    pick = tl.load(sorted_picks + rows, inside, -1)
    previous = tl.load(sorted_picks + rows - 1, inside & (rows > 0), -1)
    skip = tl.load(ignored + pick, pick >= 0, 0) != 0
    outcome = tl.where(skip, -1, tl.where(pick != previous, 1, 0))
    tl.store(outcomes + tl.load(pickers + rows, inside, 0), outcome.to(tl.int8), inside)


def claim_boxes(picks: Tensor, ignored: Tensor) -> Tensor:
    # Sorting puts each box's first picker at the head of its run, so no atomics are needed: sm_61 has none here.
    sorted_picks, pickers = picks.sort(stable=True)
    outcomes, block = picks.new_empty(len(picks), dtype=torch.int8), 512
    arguments = (sorted_picks, pickers, ignored.view(torch.int8), outcomes, len(picks))
    launch(_claim_boxes, triton.cdiv(len(picks), block), *arguments, BLOCK=block)
    return outcomes
