"""Priors and anchors, and their decoding, as in SSD, SECOND, PointPillars and SA-SSD."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from gpueval.errors import DataError, OptionError, require_choice, require_count
from gpueval.ops.arguments import as_floats, constants, require_one_device, require_shape
from gpueval.ops.backend import Examples, twin
from gpueval.ops.groups import best_places
from gpueval.ops.iou import FLOATS
from gpueval.ops.nms import suppress_boxes

_VOC_SIZES = (30, 60, 111, 162, 213, 264, 315)
_OTHER_SIZES = (21, 45, 99, 153, 207, 261, 315)

# Whether z is a box's bottom, and the direction bins' offset and limit. SA-SSD flips by the angle's sign instead.
_CONVENTIONS: dict[str, tuple[bool, tuple[float, float] | None]] = {
    "openpcdet": (False, (0.78539, 0.0)),
    "mmdet3d": (True, (-math.pi / 2, 0.0)),
    "second": (False, (0.0, 1.0)),
    "sa-ssd": (True, None),
}


def anchors_3d(
    grid: tuple[int, int] = (248, 216),
    *,
    x_range: tuple[float, float] = (0.0, 69.12),
    y_range: tuple[float, float] = (-39.68, 39.68),
    sizes: Sequence[Sequence[float]] = ((3.9, 1.6, 1.56), (0.8, 0.6, 1.73), (1.76, 0.6, 1.73)),
    z: Sequence[float] = (-1.0, 0.265, 0.265),
    angles: Sequence[float] = (0.0, 1.57),
    device: torch.device | str | None = None,
) -> Tensor:
    """float32 anchors [A, 7] as x, y, z, three sizes and angle, ordered by y, x, class and angle.

    `grid` is the feature map's rows (y) and columns (x), and both ends of each range are included.
    `sizes` and `z` have one entry for each class. The defaults give OpenPCDet's 321,408 PointPillars
    anchors, whose z is the centre.
    """
    if len(sizes) != len(z) or any(len(size) != 3 for size in sizes):
        raise OptionError("Each class needs three numbers in sizes and one in z.")
    ys, xs = (
        torch.linspace(*ends, cells, dtype=torch.float64, device="cpu")
        for ends, cells in zip((y_range, x_range), grid, strict=True)
    )
    places = torch.cartesian_prod(ys, xs).flip(1).float()
    shapes = places.new_tensor([(level, *size, a) for size, level in zip(sizes, z, strict=True) for a in angles])
    return torch.cat([places.repeat_interleave(len(shapes), 0), shapes.repeat(len(places), 1)], 1).to(device)


def decode_3d(
    deltas: Tensor,
    anchors: Tensor,
    directions: Tensor | None = None,
    *,
    convention: str = "openpcdet",
    linear_sizes: bool = False,
    bins: tuple[float, float] | None = None,
    backend: str = "auto",
) -> Tensor:
    """Turn deltas [..., A, 7] from anchors [A, 7] or [..., A, 7] into boxes in the anchors' own columns.

    With 8 deltas, the last two add to the anchor's cosine and sine. `directions` holds the logits
    [..., A, bins] of the direction classifier. `convention` is "openpcdet" or "second", where z is
    the centre, or "mmdet3d" or "sa-ssd", where it is the bottom; each has its own direction rule,
    whose offset and limit `bins` replaces. `linear_sizes` scales by 1 + t and not by exp(t).
    """
    require_choice("convention", convention, _CONVENTIONS)
    leading = ["B"] * (getattr(deltas, "ndim", 2) - 2)
    require_shape("deltas", deltas, *leading, "A", "7 or 8")
    if deltas.shape[-1] not in (7, 8):
        raise DataError(f"deltas must have 7 or 8 columns, not {deltas.shape[-1]}. Put the head's channels last.")
    rows = deltas.shape[:-1]
    require_shape("anchors", anchors, *(rows if getattr(anchors, "ndim", 2) > 2 else rows[-1:]), 7)
    deltas, anchors = as_floats(deltas, anchors)
    if deltas.shape[-1] == 8:
        turns, base = deltas[..., 6:].double(), anchors[..., 6].double()
        angle = torch.atan2(turns[..., 1] + base.sin(), turns[..., 0] + base.cos()).to(deltas.dtype)
        deltas, anchors = torch.cat([deltas[..., :6], angle[..., None]], -1), anchors.clone()
        anchors[..., 6] = 0

    bottom, rule = _CONVENTIONS[convention]
    if bins is not None and not (isinstance(bins, list | tuple) and len(bins) == 2):
        raise OptionError(f"bins must be the direction bins' (offset, limit), not {bins!r:.100}.")
    rule = rule if bins is None else bins
    if directions is None:
        picks, period, turning = deltas.new_zeros(0), 0.0, "none"
    else:
        require_shape("directions", directions, *rows, "bins")
        require_one_device(deltas, directions)
        picks, period = directions.argmax(-1).to(deltas.dtype), math.tau / directions.shape[-1]
        turning = "sign" if rule is None else "bins"
    settings = constants(deltas, *(rule or (0.0, 0.0)), period)
    return decode_anchors(deltas, anchors, picks, settings, bottom, linear_sizes, turning, backend=backend)


def _examples(generator: torch.Generator) -> Examples:
    variants = (
        (torch.float32, False, False, "bins"),
        (torch.float32, True, True, "none"),
        (torch.float32, True, False, "sign"),
        (torch.float64, True, False, "bins"),
    )
    for dtype, *switches in variants:
        deltas = torch.randn(3, 47, 7, generator=generator, dtype=dtype)
        anchors = torch.rand(47, 7, generator=generator, dtype=dtype)
        picks = torch.randint(0, 2, (3, 47), generator=generator).to(dtype)
        yield deltas, anchors, picks, torch.tensor([0.78539, 1, math.pi], dtype=dtype), *switches


# The tolerance is for float64, where two libraries' exp may differ in the last bit.
@twin(_examples, tolerance=1e-14, library_instructions=("fma.rn.f64",))
def decode_anchors(
    deltas: Tensor, anchors: Tensor, picks: Tensor, settings: Tensor, bottom: bool, linear: bool, turning: str
) -> Tensor:
    """`picks` holds each row's direction bin, and `settings` the bins' offset, limit and period."""
    # float32 sqrt and exp differ between devices; rounded from float64 they do not.
    ground = anchors[..., 3:5].double()
    diagonal = (ground[..., :1] * ground[..., :1] + ground[..., 1:] * ground[..., 1:]).sqrt().to(deltas.dtype)
    growth = deltas[..., 3:6] + 1 if linear else deltas[..., 3:6].double().exp().to(deltas.dtype)
    sizes, height = anchors[..., 3:6] * growth, anchors[..., 5]
    z = deltas[..., 2] * height + anchors[..., 2]
    if bottom:
        z = z + (height - sizes[..., 2]) * 0.5

    offset, limit, period = settings
    angle = deltas[..., 6] + anchors[..., 6]
    if turning == "bins":
        angle = angle - offset
        angle = angle - (angle / period + limit).floor() * period + offset + picks * period
    elif turning == "sign":
        angle = torch.where((angle > 0) != (picks > 0), angle + period, angle)
    return torch.cat([deltas[..., :2] * diagonal + anchors[..., :2], z[..., None], sizes, angle[..., None]], -1)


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


def _offset_examples(generator: torch.Generator) -> Examples:
    for dtype in FLOATS:
        offsets = torch.randn(3, 47, 4, generator=generator, dtype=dtype)
        yield offsets, torch.rand(47, 4, generator=generator, dtype=dtype), torch.tensor([0.1, 0.2], dtype=dtype)


# The tolerance is for float64, where two libraries' exp may differ in the last bit.
@twin(_offset_examples, tolerance=1e-14, library_instructions=("fma.rn.f64",))
def decode_offsets(offsets: Tensor, priors: Tensor, variances: Tensor) -> Tensor:
    centres = priors[:, :2] + offsets[..., :2] * variances[0] * priors[:, 2:]
    # float32 exp differs between devices; rounded from float64 it does not.
    sizes = priors[:, 2:] * (offsets[..., 2:] * variances[1]).double().exp().to(offsets.dtype)
    low = centres - sizes * 0.5
    return torch.cat([low, low + sizes], -1)
