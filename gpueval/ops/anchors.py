"""3D anchors and their decoding, as in SECOND, PointPillars and SA-SSD."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from gpueval.errors import DataError, OptionError, require_choice
from gpueval.ops.arguments import as_floats, constants, require_one_device, require_shape
from gpueval.ops.backend import twin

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


def _examples(generator: torch.Generator) -> Iterator[tuple[Any, ...]]:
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
@twin("anchors", _examples, tolerance=1e-14, library_instructions=("fma.rn.f64",))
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
