"""SSD's priors, box decoding and Detect step, as in ssd.pytorch."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from gpueval.errors import OptionError, require_count
from gpueval.ops.arguments import as_floats, constants, require_one_device, require_shape
from gpueval.ops.backend import twin
from gpueval.ops.boxes import FLOATS
from gpueval.ops.groups import best_places
from gpueval.ops.nms import suppress_boxes

_VOC_SIZES = (30, 60, 111, 162, 213, 264, 315)
_OTHER_SIZES = (21, 45, 99, 153, 207, 261, 315)


def ssd_priors(
    num_classes: int = 21,
    *,
    image_size: int = 300,
    maps: Sequence[int] = (38, 19, 10, 5, 3, 1),
    steps: Sequence[float] = (8, 16, 32, 64, 100, 300),
    sizes: Sequence[float] | None = None,
    ratios: Sequence[Sequence[float]] = ((2,), (2, 3), (2, 3), (2, 3), (2,), (2,)),
    device: torch.device | str | None = None,
) -> Tensor:
    """float32 priors [P, 4] as cx, cy, w, h in 0..1, ordered by map, row, column and shape.

    The defaults give SSD300's 8,732. Map k has the minimum size `sizes[k]` and the maximum size
    `sizes[k + 1]`, in pixels. Without `sizes`, `num_classes` picks them as ssd.pytorch does: VOC's
    for 21 and COCO's for any other count.
    """
    if sizes is None:
        sizes = _VOC_SIZES if num_classes == 21 else _OTHER_SIZES
    if not len(maps) == len(steps) == len(ratios) == len(sizes) - 1:
        raise OptionError("maps, steps and ratios need one entry for each feature map, and sizes one more.")
    parts = []
    for level, cells in enumerate(maps):
        small = sizes[level] / image_size
        large = math.sqrt(small * (sizes[level + 1] / image_size))
        shapes = [(small, small), (large, large)]
        for root in map(math.sqrt, ratios[level]):
            shapes += [(small * root, small / root), (small / root, small * root)]
        centres = (torch.arange(cells, dtype=torch.float64, device="cpu") + 0.5) / (image_size / steps[level])
        grid = torch.cartesian_prod(centres, centres).flip(1)
        parts.append(torch.cat(torch.broadcast_tensors(grid[:, None], grid.new_tensor(shapes)), 2).view(-1, 4))
    return torch.cat(parts).float().clamp_(0, 1).to(device)


def ssd_decode(
    loc: Tensor, priors: Tensor, *, variances: tuple[float, float] = (0.1, 0.2), backend: str = "auto"
) -> Tensor:
    """Turn offsets [..., P, 4] from priors [P, 4] into boxes x1, y1, x2, y2 in the priors' units, unclipped."""
    require_shape("priors", priors, "P", 4)
    require_shape("loc", loc, *["B"] * (getattr(loc, "ndim", 3) - 2), len(priors), 4)
    loc, priors = as_floats(loc, priors)
    return decode_offsets(loc, priors, constants(loc, *variances), backend=backend)


def ssd_detect(
    loc: Tensor,
    scores: Tensor,
    priors: Tensor,
    *,
    score_threshold: float = 0.01,
    top_k: int = 200,
    iou_threshold: float = 0.45,
    max_per_image: int | None = None,
    variances: tuple[float, float] = (0.1, 0.2),
    backend: str = "auto",
) -> Tensor:
    """SSD's Detect, from offsets [B, P, 4], softmax scores [B, P, classes] and priors [P, 4].

    For each image and each class but 0, the best `top_k` scores above `score_threshold` go through
    NMS, where a box survives at an IoU of at most `iou_threshold`. Among equal scores the later
    prior wins. `max_per_image` then caps each image over all classes; ssd.pytorch has no working cap.

    Returns float32 [B, classes, top_k, 5]: rows of score, x1, y1, x2, y2, best first, padded with zeros.
    """
    require_shape("priors", priors, "P", 4)
    require_shape("loc", loc, "B", len(priors), 4)
    require_shape("scores", scores, len(loc), len(priors), "classes")
    require_one_device(loc, scores, priors)
    require_count("top_k", top_k, least=1)
    require_count("max_per_image", max_per_image, least=1)
    boxes = ssd_decode(loc.float(), priors.float(), variances=variances, backend=backend)
    by_class = scores.detach().float()[:, :, 1:].transpose(1, 2)
    best = best_places(by_class, top_k, later_wins=True, negatives_matter=score_threshold < 0)
    best_scores = by_class.gather(2, best)
    best_boxes = boxes.gather(1, best.flatten(1)[:, :, None].expand(-1, -1, 4)).view(*best.shape, 4)

    counts = (~(best_scores <= score_threshold)).sum(2).flatten()
    starts = torch.arange(len(counts), device=loc.device) * best.shape[2]
    threshold = constants(boxes, iou_threshold)
    groups = starts, counts, best.shape[2]
    keep = suppress_boxes(best_boxes.view(-1, 4), *groups, threshold, True, backend=backend).view_as(best)
    if max_per_image is not None:
        ranking = best_scores.masked_fill(~keep, -math.inf).flatten(1).argsort(dim=1, descending=True, stable=True)
        keep = keep.flatten(1).scatter(1, ranking[:, max_per_image:], False).view_as(best)

    rows = torch.cat([best_scores[..., None], best_boxes], 3).masked_fill_(~keep[..., None], 0)
    survivors_first = (~keep).to(torch.uint8).argsort(dim=2, stable=True)[..., None].expand_as(rows)
    return torch.nn.functional.pad(rows.gather(2, survivors_first), (0, 0, 0, top_k - best.shape[2], 1, 0))


def _examples(generator: torch.Generator) -> Iterator[tuple[Any, ...]]:
    for dtype in FLOATS:
        offsets = torch.randn(3, 47, 4, generator=generator, dtype=dtype)
        yield offsets, torch.rand(47, 4, generator=generator, dtype=dtype), torch.tensor([0.1, 0.2], dtype=dtype)


# The tolerance is for float64, where two libraries' exp may differ in the last bit.
@twin("ssd", _examples, tolerance=1e-14, library_instructions=("fma.rn.f64",))
def decode_offsets(offsets: Tensor, priors: Tensor, variances: Tensor) -> Tensor:
    centres = priors[:, :2] + offsets[..., :2] * variances[0] * priors[:, 2:]
    # float32 exp differs between devices; rounded from float64 it does not.
    sizes = priors[:, 2:] * (offsets[..., 2:] * variances[1]).double().exp().to(offsets.dtype)
    low = centres - sizes * 0.5
    return torch.cat([low, low + sizes], -1)
