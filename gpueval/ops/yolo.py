"""The steps around a YOLO's raw head: the letterbox, and NMS of its boxes."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from gpueval.ops.arguments import constants
from gpueval.ops.groups import best_places
from gpueval.ops.nms import suppress_boxes
from gpueval.ops.resizing import resize_bytes

_GREY = 114
_CANDIDATES = 30_000  # of an image go through NMS, as in the YOLOs' own validation


class Placement(NamedTuple):
    """Where an image lies in its letterbox."""

    top: int
    left: int
    height: int
    width: int

    @classmethod
    def of(cls, size: tuple[int, int], box: tuple[int, int]) -> "Placement":
        scale = min(box[0] / size[0], box[1] / size[1])
        height, width = (min(math.ceil(side * scale), most) for side, most in zip(size, box, strict=True))
        return cls((box[0] - height) // 2, (box[1] - width) // 2, height, width)


def letterbox(images: list[Tensor], box: tuple[int, int]) -> Tensor:
    """uint8 [B, 3, H, W] from images [h, w, 3], each resized to fit and centred on grey."""
    stack = images[0].new_full((len(images), 3, *box), _GREY)
    for canvas, image in zip(stack, images, strict=True):
        top, left, height, width = Placement.of((image.shape[0], image.shape[1]), box)
        canvas[:, top : top + height, left : left + width] = resize_bytes(image, height, width).permute(2, 0, 1)
    return stack


def yolo_detect(
    centred: Tensor, scores: Tensor, score_threshold: float, iou_threshold: float, most: int, backend: str
) -> tuple[Tensor, Tensor]:
    """NMS within each class, of boxes [B, N, 4] as cx, cy, w, h with scores [B, N, classes]. A box may have several.

    Returns [B, most or fewer, 6] rows of x1, y1, x2, y2, score and label, best first, and which of them are real.
    """
    images, anchors, classes = scores.shape
    pairs, count = scores.flatten(1), _CANDIDATES
    if pairs.device.type == "cpu":  # where counting is cheaper than ranking, and waits for nothing
        count = min(count, int((~(pairs <= score_threshold)).sum(1).max()) + 1)
    best = best_places(pairs, count, negatives_matter=False)
    score, label = pairs.gather(1, best), best % classes
    centre, sides = centred.gather(1, (best // classes)[..., None].expand(-1, -1, 4)).chunk(2, 2)
    rows = torch.cat([centre - sides / 2, centre + sides / 2, score[..., None], label[..., None]], 2)

    first = torch.arange(images, device=best.device)[:, None] * classes
    groups, order = (first + label).masked_fill_(score <= score_threshold, images * classes).flatten().sort(stable=True)
    bounds = torch.searchsorted(groups, torch.arange(images * classes + 1, device=best.device))
    ranked = rows.flatten(0, 1)[order, :4], bounds[:-1], bounds.diff(), min(anchors, count)
    keep = suppress_boxes(*ranked, constants(rows, iou_threshold), False, backend=backend)
    keep = torch.empty_like(keep).scatter_(0, order, keep).view_as(best)
    chosen = (~keep).to(torch.uint8).argsort(dim=1, stable=True)[:, :most]
    return rows.gather(1, chosen[..., None].expand(-1, -1, 6)), keep.gather(1, chosen)
