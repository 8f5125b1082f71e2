"""SiamRPN's two steps around the network: cutting out squares, and choosing an anchor."""

import torch
from torch import Tensor

from gpueval.ops.backend import Examples, twin
from gpueval.ops.resizing import bilinear_taps


def _crop_examples(generator: torch.Generator) -> Examples:
    pixels = torch.randint(0, 256, (9 * 14 + 30 * 21, 3), generator=generator, dtype=torch.uint8)
    frames = torch.tensor([[0, 14, 9], [126, 21, 30], [126, 21, 30], [0, 14, 9]])
    squares = torch.tensor([[-3, 2, 11], [-9, -7, 46], [1, 4, 19], [3, 3, 1]])
    yield pixels, frames, squares, torch.randint(0, 256, (4, 3), generator=generator, dtype=torch.uint8), 19


@twin(_crop_examples)
def crop_squares(pixels: Tensor, frames: Tensor, squares: Tensor, fill: Tensor, size: int) -> Tensor:
    """Squares of RGB frames as float32 BGR [B, 3, size, size], resized in the arithmetic of OpenCV's bilinear mode.

    `pixels` [P, 3] holds all frames, and `frames` [B, 3] each one's first pixel, width and height. `squares` [B, 3]
    are left, top and side. Outside its frame a square has the colour `fill` [B, 3].
    """
    first, width, height = frames.T[..., None]
    left, top, side = squares.T[..., None]
    taps, across, down = bilinear_taps(side, size)

    x, y = (left + taps)[None, :, :, None, :], (top + taps)[:, None, :, :, None]  # row tap, column tap, B, row, column
    inside = ((x >= 0) & (x < width[..., None])) & ((y >= 0) & (y < height[..., None]))
    fillers = len(pixels) + torch.arange(len(fill), device=pixels.device)[:, None, None]
    sources = torch.where(inside, first[..., None] + y * width[..., None] + x, fillers)
    planes = torch.cat([pixels, fill]).T
    values = torch.stack([planes[channel].take(sources) for channel in (2, 1, 0)], 3).int()
    rows = values.mul_(across[:, :, None, None, :]).sum(1, dtype=torch.int32).bitwise_right_shift_(4)
    blended = rows.mul_(down[:, :, None, :, None]).bitwise_right_shift_(16).sum(0, dtype=torch.int32)
    return blended.add_(2).bitwise_right_shift_(2).float()


def context_side(width: Tensor, height: Tensor, context: Tensor | float) -> Tensor:
    """The side of the square that has the area of a box with its margin."""
    margin = context * (width + height)
    return ((width + margin) * (height + margin)).sqrt()


def _anchor_examples(generator: torch.Generator) -> Examples:
    anchors = torch.rand(5, 605, generator=generator, dtype=torch.float64)
    anchors[:4] = anchors[:4] * 60 + torch.tensor([-30, -30, 30, 30])[:, None]
    scores, offsets = torch.randn(4, 2, 605, generator=generator), torch.randn(4, 4, 605, generator=generator) / 4
    anchors[:, 600], offsets[..., 600] = anchors[:, 9], offsets[..., 9]
    anchors[4, [9, 600]], scores[0, 0], scores[0, :, 9], scores[0, :, 600] = 1, 20, 0, 0  # a tie for first place
    scores[1, 0, 77] = torch.nan
    targets = torch.tensor([[50.0, 40, 30, 20], [9, 9, 20, 20], [1, 1, 4, 5], [99, 79, 300, 200]]).double()
    sizes = torch.tensor([[100, 80]]).expand(4, 2)
    yield scores, offsets, anchors, targets, sizes, torch.tensor([127, 0.5, 0.16, 0.4, 0.3], dtype=torch.float64)


# The tolerance is for two libraries' float64 exp, which may differ in the last bit.
@twin(_anchor_examples, tolerance=1e-11, library_instructions=("fma.rn.f64",))
def follow_anchors(
    scores: Tensor, offsets: Tensor, anchors: Tensor, targets: Tensor, sizes: Tensor, settings: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Move float64 targets [B, 4], as cx, cy, w, h, to their best anchors. Also gives each winner's score and number.

    `scores` [B, 2, A] and `offsets` [B, 4, A] are the network's float32 outputs. `anchors` [5, A] holds cx, cy, w, h
    and the window, and `sizes` [B, 2] each frame's width and height. `settings` are the exemplar's size, the context
    amount, the penalty's k, the window's influence and the learning rate. The first of equals wins, and NaN before all.
    """
    exemplar, context, penalty_k, influence, learning_rate = settings
    _, _, old_width, old_height = targets.T[..., None]
    scale = exemplar / context_side(old_width, old_height, context)
    logits, offsets = scores.double(), offsets.double()
    score = 1 / (1 + (logits[:, 0] - logits[:, 1]).exp())
    boxes = torch.cat([offsets[:, :2] * anchors[2:4] + anchors[:2], offsets[:, 2:].exp() * anchors[2:4]], 1)

    growth = context_side(boxes[:, 2], boxes[:, 3], 0.5) / context_side(old_width * scale, old_height * scale, 0.5)
    stretch = (old_width / old_height) / (boxes[:, 2] / boxes[:, 3])
    change = torch.maximum(growth, 1 / growth) * torch.maximum(stretch, 1 / stretch)
    trust = ((1 - change) * penalty_k).exp() * score
    best = (trust * (1 - influence) + anchors[4] * influence).nan_to_num(nan=torch.inf).argmax(1, keepdim=True)

    winner = boxes.gather(2, best[:, None].expand(-1, 4, 1)).squeeze(2) / scale
    rate = trust.gather(1, best) * learning_rate
    centre = torch.minimum(targets[:, :2] + winner[:, :2], sizes).clamp_(min=0)
    size = torch.minimum(targets[:, 2:] * (1 - rate) + winner[:, 2:] * rate, sizes).clamp_(min=10)
    return torch.cat([centre, size], 1), score.gather(1, best).squeeze(1), best.squeeze(1)
