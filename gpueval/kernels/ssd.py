"""SSD's box decoding."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from gpueval.kernels.launch import kernel, launch, program_rows


@kernel
def _decode_offsets(
    offsets: tl.tensor,
    priors: tl.tensor,
    variances: tl.tensor,
    boxes: tl.tensor,
    count: tl.tensor,
    prior_count: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    rows = program_rows(BLOCK)[:, None]
    inside = rows < count
    axes = tl.arange(0, 2)[None, :]
    own = rows * 4 + axes
    prior = rows % prior_count * 4 + axes
    prior_size = tl.load(priors + prior + 2, inside, 0.0)
    shift = tl.load(offsets + own, inside, 0.0) * tl.load(variances) * prior_size
    growth = tl.load(offsets + own + 2, inside, 0.0) * tl.load(variances + 1)
    size = prior_size * tl.exp(growth.to(tl.float64)).to(growth.dtype)
    low = tl.load(priors + prior, inside, 0.0) + shift - size * 0.5
    tl.store(boxes + own, low, inside)
    tl.store(boxes + own + 2, low + size, inside)


def decode_offsets(offsets: Tensor, priors: Tensor, variances: Tensor) -> Tensor:
    boxes = torch.empty_like(offsets, memory_format=torch.contiguous_format)
    count, block = offsets.numel() // 4, 128
    launch(
        _decode_offsets, triton.cdiv(count, block), offsets, priors, variances, boxes, count, len(priors), BLOCK=block
    )
    return boxes
