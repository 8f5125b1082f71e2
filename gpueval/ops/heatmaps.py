"""From heatmaps, or SimCC's vectors, to keypoints."""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from gpueval.errors import DataError, require_choice
from gpueval.ops.arguments import constants, require_shape
from gpueval.ops.backend import Examples, twin

METHODS = ("argmax", "quarter", "dark", "udp")

_RADIUS, _SIGMA = 5, 2.0
_BELL = [math.exp(-(offset**2) / (2 * _SIGMA**2)) for offset in range(-_RADIUS, _RADIUS + 1)]


def decode_heatmaps(
    heatmaps: Tensor, input_size: tuple[float, float], method: str = "quarter", *, backend: str = "auto"
) -> tuple[Tensor, Tensor]:
    """Keypoints [N, K, 2] as x, y in an input of (width, height), and scores [N, K], from [N, K, H, W] heatmaps.

    The score is a map's maximum, and the first pixel to reach it is the peak. "quarter" moves a quarter of a pixel
    toward the higher neighbour; "dark" and "udp" take a Newton step on the log of the blurred map. A map with no
    positive value is at pixel (-1, -1). The results are float32.
    """
    require_shape("heatmaps", heatmaps, "N", "K", "H", "W")
    require_choice("heatmap decoding", method, METHODS)
    people, joints, height, width = heatmaps.shape
    if min(height, width) < 2:
        raise DataError(f"heatmaps must be at least 2 pixels high and wide, not {height} by {width}.")
    maps = heatmaps.detach().float().flatten(0, 1)
    points, scores = heatmap_peaks(maps, method == "quarter", backend=backend)
    if method in ("dark", "udp"):
        step = (_dark_step if method == "dark" else _udp_step)(_blurred(maps, scores), points.long())
        points = points + torch.where((scores > 0)[:, None] & step.isfinite(), step, 0.0).float()
    cells = (width - 1, height - 1) if method == "udp" else (width, height)
    scale = constants(points, input_size[0] / cells[0], input_size[1] / cells[1])
    return (points * scale).view(people, joints, 2), scores.view(people, joints)


def decode_simcc(across: Tensor, down: Tensor, input_size: tuple[float, float]) -> tuple[Tensor, Tensor]:
    """As `decode_heatmaps`, from SimCC's [N, K, X] and [N, K, Y] vectors, whose bins divide the input evenly.

    The score is the lower of the two maxima. Where that is not positive, the joint is at bin (-1, -1).
    """
    (x_score, x), (y_score, y) = across.max(2), down.max(2)
    scores = torch.minimum(x_score, y_score)
    bins = torch.where((scores > 0)[..., None], torch.stack([x, y], 2).float(), -1.0)
    return bins * constants(bins, input_size[0] / across.shape[2], input_size[1] / down.shape[2]), scores


def _examples(generator: torch.Generator) -> Examples:
    for count, height, width, levels, quarter in ((21, 5, 6, 30, True), (5, 19, 17, 200, True), (3, 2, 3, 3, False)):
        maps = torch.randint(0, levels, (count, height, width), generator=generator).float()
        maps[0], maps[1], maps[2, 1, 1] = 0, -1 - maps[1], torch.nan
        yield maps, quarter


@twin(_examples)
def heatmap_peaks(maps: Tensor, quarter: bool) -> tuple[Tensor, Tensor]:
    """The x, y of each float32 [H, W] map's first maximum, and its value, which is NaN if any pixel is."""
    _, height, width = maps.shape
    pixels = maps.flatten(1)
    scores, peak = pixels.max(1)
    x, y = peak % width, peak // width
    points = torch.stack([x, y], 1).float()
    if quarter:
        for axis, (along, size, across, stride) in enumerate(((x, width, y, 1), (y, height, x, width))):
            moves = (along > 1) & (along < size - 1) & (across > 0)
            after, before = (pixels.gather(1, (peak + side * stride * moves)[:, None])[:, 0] for side in (1, -1))
            points[:, axis] += ((after > before).float() - (after < before).float()) * 0.25
    return torch.where((scores > 0)[:, None], points, -1.0), scores


def _blurred(maps: Tensor, peaks: Tensor) -> Tensor:
    """Blurred and scaled back to their peaks. Sums of shifts, because a GPU may run a convolution in TF32."""
    for axis, margins in ((2, (_RADIUS, _RADIUS)), (1, (0, 0, _RADIUS, _RADIUS))):
        padded, maps = pad(maps, margins), torch.zeros_like(maps)
        for shift, weight in enumerate(_BELL):
            maps.add_(padded.narrow(axis, shift, maps.shape[axis]), alpha=weight)
    return maps.mul_((peaks / maps.amax((1, 2)))[:, None, None])


def _around(maps: Tensor, peaks: Tensor, reach: int) -> Tensor:
    """Float64 [x, y, map] pixels, indexed by their offset from the peak. The border repeats."""
    offsets = torch.arange(-reach, reach + 1, device=maps.device).roll(-reach)
    x = (peaks[:, 0] + offsets[:, None, None]).clamp(0, maps.shape[2] - 1)
    y = (peaks[:, 1] + offsets[:, None]).clamp(0, maps.shape[1] - 1)
    return maps[torch.arange(len(maps), device=maps.device), y, x].double()


def _newton_step(f: Tensor, dxx: Tensor, dxy: Tensor, dyy: Tensor) -> Tensor:
    """Not finite where the Hessian is singular."""
    dx, dy = (f[1, 0] - f[-1, 0]) / 2, (f[0, 1] - f[0, -1]) / 2
    return torch.stack([dxy * dy - dyy * dx, dxy * dx - dxx * dy], 1) / (dxx * dyy - dxy * dxy)[:, None]


def _dark_step(maps: Tensor, peaks: Tensor) -> Tensor:
    f = _around(maps, peaks, 2).clamp(min=1e-10).log()
    dxx, dyy = (f[2, 0] - 2 * f[0, 0] + f[-2, 0]) / 4, (f[0, 2] - 2 * f[0, 0] + f[0, -2]) / 4
    dxy = (f[1, 1] - f[1, -1] - f[-1, 1] + f[-1, -1]) / 4
    interior = ((peaks > 1) & (peaks < constants(peaks, maps.shape[2] - 2, maps.shape[1] - 2))).all(1)
    return _newton_step(f, dxx, dxy, dyy) * interior[:, None]


def _udp_step(maps: Tensor, peaks: Tensor) -> Tensor:
    f = _around(maps, peaks, 1).clamp(0.001, 50).log()
    dxx, dyy = f[1, 0] - 2 * f[0, 0] + f[-1, 0], f[0, 1] - 2 * f[0, 0] + f[0, -1]
    dxy = (f[1, 1] + f[-1, -1] - 2 * f[0, 0] - dxx - dyy) / 2
    ridge = torch.finfo(torch.float32).eps
    return _newton_step(f, dxx + ridge, dxy, dyy + ridge)
