"""Resizing bytes in the arithmetic of OpenCV's bilinear mode, which is what most networks were validated with."""

import torch
from torch import Tensor

_WEIGHT_ONE = 2048  # OpenCV interpolates bytes with 11-bit weights


def bilinear_taps(side: Tensor, size: int) -> tuple[Tensor, Tensor, Tensor]:
    """For lines of `side` [..., 1] pixels, the two [2, ..., size] that each new one blends, and their weights.

    The weights are first those across columns, and then those down rows.
    """
    steps = torch.arange(size, dtype=torch.float64, device=side.device)
    place = ((steps + 0.5) * (1 / (torch.full_like(side, size).double() / side)) - 0.5).float()
    before = place.floor()
    share = place - before
    taps = torch.stack([before, before + 1]).long().clamp_(min=0).clamp_(max=side - 1)
    # OpenCV gives all the weight to an outermost column, but goes on blending an outermost row with itself.
    shares = share * (taps[0] != taps[1]), share
    across, down = ((torch.stack([1 - own, own]) * _WEIGHT_ONE).round_().int() for own in shares)
    return taps, across, down


def resize_bytes(image: Tensor, height: int, width: int) -> Tensor:
    """uint8 [H, W, C] to [height, width, C]."""
    if image.shape[:2] == (height, width):
        return image
    (rows, _, down), (columns, across, _) = (
        bilinear_taps(image.new_full((1,), side, dtype=torch.int64), size)
        for side, size in zip(image.shape, (height, width), strict=False)
    )
    lines = (image[:, columns] * across[..., None]).sum(1, dtype=torch.int32).bitwise_right_shift_(4)
    blended = (lines[rows] * down[..., None, None]).bitwise_right_shift_(16).sum(0, dtype=torch.int32)
    return blended.add_(2).bitwise_right_shift_(2).to(torch.uint8)
