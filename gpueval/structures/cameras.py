"""From lidar boxes to camera boxes, and from those to alpha and image boxes.

A lidar box is x, y, z, dx, dy, dz, heading, with z at the centre. A camera box is x, y, z, l, h, w, ry, with y at
the bottom. Products are summed by hand and not by matmul, whose rounding changes with the batch size.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from gpueval.structures.tables import Table

_NEAR_PLANE = 0.1  # metres


@dataclass(frozen=True)
class Cameras(Table):
    projection: Tensor  # float64 [N, 3, 4]: P2
    from_lidar: Tensor  # float64 [N, 3, 4]: R0_rect times Tr_velo_to_cam
    size: Tensor  # float64 [N, 2]: width, height


@dataclass(frozen=True)
class Projection:
    """Where the toolkits differ in turning 3D boxes into results. The defaults are the plain geometry."""

    cut_at_camera: bool = True  # leave out the part of a box that is behind the camera
    drop_unseen: bool = True  # KITTI labels only what the image shows
    margin: float = 1.0  # clip to the width and height less this
    translate: bool = True  # use P2's last column
    rectified_depth: bool = False  # divide by z, not by the third homogeneous coordinate
    lidar_alpha: bool = False  # take the viewing angle from the lidar's position, and wrap no angle
    lidar_range: tuple[tuple[float, float], ...] = ()  # drop lidar boxes whose bottom centre is not inside


PROJECTIONS = {
    "exact": Projection(),
    "openpcdet": Projection(cut_at_camera=False, lidar_alpha=True, drop_unseen=False, rectified_depth=True),
    "mmdet3d": Projection(cut_at_camera=False, lidar_alpha=True, margin=0, lidar_range=((0, 70.4), (-40, 40), (-3, 0))),
    "second": Projection(cut_at_camera=False, lidar_alpha=True, margin=0, translate=False),
    "sa-ssd": Projection(cut_at_camera=False, lidar_alpha=True, margin=0),
}


def upright(boxes: Tensor) -> Tensor:
    """Camera boxes in the columns of `iou_3d`."""
    x, y, z, length, height, width, ry = boxes.T
    return torch.stack([x, z, y - height / 2, length, width, height, -ry], 1)


def as_lidar(boxes: Tensor, bottom: bool, old_style: bool) -> Tensor:
    """Lidar boxes [..., 7] from those with z at the bottom, or in SECOND's x, y, z, w, l, h, r."""
    x, y, z, dx, dy, dz, angle = boxes.unbind(-1)
    if old_style:
        dx, dy, angle = dy, dx, -angle - math.pi / 2
    return torch.stack([x, y, z + dz / 2 if bottom else z, dx, dy, dz, angle], -1)


def lidar_to_camera(boxes: Tensor, cameras: Cameras, rules: Projection) -> tuple[Tensor, Tensor, Tensor]:
    """The camera boxes, their alpha, and which lie out of range. `cameras` has one row for each box."""
    x, y, z, dx, dy, dz, heading = boxes.T
    bottom = (x, y, z - dz / 2)
    ry = -heading - math.pi / 2
    place = transform(cameras.from_lidar.permute(1, 2, 0), *bottom)
    camera = torch.stack([*place, dx, dz, dy, ry if rules.lidar_alpha else _wrap(ry)], 1)
    outside = torch.zeros_like(x, dtype=torch.bool)
    for value, (low, high) in zip(bottom, rules.lidar_range, strict=False):
        outside |= (value <= low) | (value >= high)
    return camera, ry - _bearing(-y, x) if rules.lidar_alpha else observation_angle(camera), outside


def observation_angle(boxes: Tensor) -> Tensor:
    return _wrap(boxes[:, 6] - _bearing(boxes[:, 0], boxes[:, 2]))


def corners(boxes: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """x, y and z [8, N] of camera boxes. The bits of a corner's number, from the lowest, mean front, left and top."""
    x, y, z, length, height, width, ry = boxes.T
    corner = torch.arange(8, device=boxes.device)[:, None]
    along, across, up = ((corner & 1) - 0.5) * length, ((corner >> 1 & 1) - 0.5) * width, (corner >> 2) * height
    cos, sin = ry.cos(), ry.sin()
    return x + along * cos + across * sin, y - up, z - along * sin + across * cos


def image_boxes(boxes: Tensor, cameras: Cameras, rules: Projection) -> tuple[Tensor, Tensor]:
    """Each camera box's clipped x1, y1, x2, y2, and whether the rules drop it as unseen."""
    x, y, z = corners(boxes)
    points = transform(cameras.projection.permute(1, 2, 0), x, y, z, translate=rules.translate)
    if rules.rectified_depth:
        points[2] = z
    hidden = torch.zeros_like(points[2], dtype=torch.bool)
    if rules.cut_at_camera:
        points, hidden = in_front(points)

    pixels, size = points[:2] / points[2], cameras.size.T
    low, high = pixels.masked_fill(hidden, math.inf).amin(1), pixels.masked_fill(hidden, -math.inf).amax(1)
    unseen = ((low >= size) | (high <= 0)).any(0) & rules.drop_unseen
    clipped = torch.minimum(torch.stack([low, high]).clamp(min=0), size - rules.margin)
    return clipped.flatten(0, 1).T.masked_fill(hidden.all(0)[:, None], 0), unseen


def in_front(points: Tensor) -> tuple[Tensor, Tensor]:
    """Move corners [3, 8, N] that are behind the near plane up to it, along each of their three edges."""
    corner = torch.arange(8, device=points.device)
    own, other = points.repeat(1, 3, 1), points[:, torch.cat([corner ^ 1, corner ^ 2, corner ^ 4])]
    behind = own[2] < _NEAR_PLANE
    moved = own + (other - own) * ((_NEAR_PLANE - own[2]) / (other[2] - own[2]))
    return torch.where(behind, moved, own), behind & (other[2] < _NEAR_PLANE)


def transform(matrix: Tensor, x: Tensor, y: Tensor, z: Tensor, translate: bool = True) -> Tensor:
    return torch.stack([row[0] * x + row[1] * y + row[2] * z + row[3] * translate for row in matrix])


def _bearing(right: Tensor, ahead: Tensor) -> Tensor:
    # Strided inputs keep torch off its vector path, which rounds the last few rows of a batch differently.
    return torch.atan2(*torch.stack([right, ahead], 1).T)


def _wrap(angle: Tensor) -> Tensor:
    return angle - (angle * (1 / math.tau)).round() * math.tau
