"""How well SiamRPN's anchors cover the ground truth, whatever its weights."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from gpueval.ops.siamese import context_side
from gpueval.report.content import Chart, Plot, Section, Series, Sheet
from gpueval.structures.scores import Array, Floats, ratio

_POSITIVE, _NEGATIVE = 0.6, 0.3  # pysot's training takes an anchor for the target above one, for background below


def anchor_sections(
    grid: Mapping[str, Any], centre: Floats, size: Floats, owners: Array, frames: Array, overlap: Floats
) -> list[Section]:
    """`centre`, `size` and `owners` are by frame. `frames` and the tracker's `overlap` are by row."""
    present = np.asarray(((size > 0) & np.isfinite(centre + size)).all(1))
    judged = np.flatnonzero(present[1:] & present[:-1] & (owners[1:] == owners[:-1])) + 1
    if not len(judged):
        return []
    # Each target as it lies in the search crop of a tracker that was right in the frame before.
    width, height = torch.from_numpy(size[judged - 1]).T
    scale = grid["exemplar_size"] / context_side(width, height, grid["context_amount"]).numpy()[:, None]
    offset, extent = (centre[judged] - centre[judged - 1]) * scale, size[judged] * scale

    # Of each shape, the anchor with the nearest centre overlaps most.
    shapes, first, stride = np.array(grid["shapes"], np.float64), -(grid["cells"] // 2), grid["stride"]
    cell = np.round(offset / stride)
    nearest = cell.clip(first, first + grid["cells"] - 1)
    gap, extent = np.abs(offset - nearest * stride)[:, None], extent[:, None]
    shared = np.minimum((extent + shapes) / 2 - gap, np.minimum(extent, shapes)).clip(min=0).prod(2)
    overlaps = shared / (extent.prod(2) + shapes.prod(1) - shared)
    best, beyond = overlaps.max(1), (cell != nearest).any(1)

    counted = ~np.isnan(overlap)
    sums, counts = (np.bincount(frames[counted], own, len(owners))[judged] for own in (overlap[counted], None))

    def sheet(title: str, heading: str, groups: Mapping[str, Array]) -> Sheet:
        members = np.array(list(groups.values()))
        columns = {
            "share of frames": members.mean(1),
            "best anchor's IoU": ratio(members @ best, members.sum(1)),
            "tracker's IoU": ratio(members @ sums, members @ counts),
        }
        return Sheet.of(title, {heading: list(groups)} | {name: own.tolist() for name, own in columns.items()})

    bands = {
        "all": best >= 0,
        f"best IoU above {_POSITIVE}": best > _POSITIVE,
        f"best IoU {_NEGATIVE} to {_POSITIVE}": (best >= _NEGATIVE) & (best <= _POSITIVE),
        f"best IoU below {_NEGATIVE}": best < _NEGATIVE,
        "centre beyond the grid": beyond,
    }
    by_shape = {f"{w:g} x {h:g}": (overlaps.argmax(1) == n) & (best > 0) for n, (w, h) in enumerate(shapes)}
    finding = (
        f"An anchor covers the target with an IoU above {_POSITIVE} in {(best > _POSITIVE).mean():.1%} of the frames. "
        f"The best anchor's mean IoU is {best.mean():.3f}, and the target moves beyond the grid in {beyond.mean():.1%}."
    )
    levels = np.arange(21) * 0.05
    chart = Chart("", [Series("", levels, (best[:, None] > levels).mean(0))], marks=(_NEGATIVE, _POSITIVE))
    plot = Plot("Anchor coverage", "IoU of the best anchor", "share of frames above", [chart], (0, 1), (0, 1))
    sheets = [sheet("anchor coverage", "frames", bands), sheet("anchors", "best anchor", by_shape)]
    return [Section("Anchor coverage", [finding], sheets, [plot])]
