"""KITTI's boxes as strokes: on the image, and from above."""

import math

import torch
from torch import Tensor

from gpueval.report.content import Outline, Strokes, rectangle
from gpueval.structures import cameras as geometry
from gpueval.structures.kitti import KittiDetections, KittiLabels, has_axes, has_ground

# Each edge, as two of the 24 points of `geometry.in_front`. The upper ones come first, to carry the label.
_EDGES = [(8 * axis + c, 8 * axis + (c ^ 1 << axis)) for c in range(7, -1, -1) for axis in range(3) if c >> axis & 1]
_HALF_VIEW = math.radians(41)


def on_image(objects: KittiDetections | KittiLabels, projection: Tensor | None) -> list[Strokes]:
    """The twelve edges of each 3D box, or the 2D box where there is none or no calibration."""
    flat = [rectangle(*box) for box in objects.box.tolist()]
    if projection is None:
        return flat
    points, hidden = geometry.in_front(geometry.transform(projection, *geometry.corners(objects.box_3d)))
    pixels = (points[:2] / points[2]).permute(2, 1, 0).tolist()
    return [
        [[tuple(own[a]), tuple(own[b])] for a, b in _EDGES if not behind[a]] if solid else box
        for own, behind, solid, box in zip(
            pixels, hidden.T.tolist(), has_axes(objects.box_3d).all(1).tolist(), flat, strict=True
        )
    ]


def from_above(objects: KittiDetections | KittiLabels) -> list[Strokes]:
    """Each box's ground rectangle in metres, with a line from its centre to its front. Ahead is up."""
    x, _, z = geometry.corners(objects.box_3d)
    ground = torch.stack([x, -z], 2)[:4]
    heading = torch.stack([ground.mean(0), ground[1::2].mean(0)])
    outlines, headings = (points.transpose(0, 1).tolist() for points in (ground[[0, 1, 3, 2, 0]], heading))
    return [
        [list(map(tuple, outline)), list(map(tuple, line))] if placed else []
        for outline, line, placed in zip(outlines, headings, has_ground(objects.box_3d).tolist(), strict=True)
    ]


def range_rings(outlines: list[Outline]) -> list[Outline]:
    """Arcs around the camera, every 10 m and only as far as `outlines` spread, so that they set no scale."""
    points = [point for outline in outlines for stroke in outline.strokes for point in stroke]
    if not points:
        return []
    distances = [math.hypot(*point) for point in points]
    bearings = [min(max(math.atan2(x, -y), -_HALF_VIEW), _HALF_VIEW) for x, y in points]
    angles = torch.linspace(min(bearings) - 0.05, max(bearings) + 0.05, 20, device="cpu").tolist()
    return [
        Outline("context", [[(radius * math.sin(a), -radius * math.cos(a)) for a in angles]], f"{radius} m")
        for radius in range(10, 101, 10)
        if min(distances) - 5 <= radius <= max(distances) + 5
    ]
