"""Which joints lie inside the polygons of their frame."""

import torch
from torch import Tensor

from gpueval.ops.backend import Examples, twin
from gpueval.ops.groups import chunked_pairs
from gpueval.ops.pose_matching import pairs_by_joint


def _examples(generator: torch.Generator) -> Examples:
    # On so coarse a grid many points lie on an edge or a corner, and the polygons cross themselves.
    points, corners = (torch.randint(0, 7, shape, generator=generator).double() / 3 for shape in ((61, 5, 2), (19, 2)))
    points[::7, 1] = torch.nan
    starts, counts = (torch.randint(0, end, (61,), generator=generator) for end in (3, 4))
    yield points, starts, counts, torch.tensor([0, 3, 3, 10, 14, 19]), corners


@twin(_examples)
def inside_polygons(points: Tensor, starts: Tensor, counts: Tensor, offsets: Tensor, corners: Tensor) -> Tensor:
    """Which of [N, J, 2] points are strictly inside any of their row's `counts` polygons from `starts` on.

    Polygon p has the corners from offsets[p] up to offsets[p + 1]. The even-odd rule holds in each polygon.
    Edges, corners and NaN points are outside. The backends may differ on infinite values, which the readers refuse.
    """
    sides = offsets.diff()
    owner = torch.repeat_interleave(sides, output_size=len(corners))
    following = torch.arange(1, len(corners) + 1, device=points.device)
    edges = torch.cat([corners, corners[torch.where(following == offsets[owner + 1], offsets[owner], following)]], 1)
    low, high = (
        corners.new_zeros(len(sides), 1, 2).scatter_reduce_(
            0, owner[:, None, None].expand(-1, 1, 2), corners[:, None], how, include_self=False
        )
        for how in ("amin", "amax")
    )

    joints = points.shape[1]
    found = starts.new_zeros(len(points) * joints)
    for rows, polygons in pairs_by_joint(points, starts, counts, torch.cat([low, high], 2)[:, 0]):
        own = points.index_select(0, rows)
        pair, joint = ((own > low[polygons]) & (own < high[polygons])).all(2).nonzero(as_tuple=True)
        polygons = polygons[pair]
        inside = _encloses(own[pair, joint], offsets[polygons], sides[polygons], edges)
        found.index_add_(0, rows[pair] * joints + joint, inside.long())
    return found.view(len(points), joints) > 0


def _encloses(points: Tensor, starts: Tensor, counts: Tensor, edges: Tensor) -> Tensor:
    crossings, touches = torch.zeros_like(starts), torch.zeros_like(starts)
    for rows, members in chunked_pairs(starts, counts):
        x, y = points.index_select(0, rows).T
        ax, ay, bx, by = edges.index_select(0, members).T
        ax, ay, bx, by = ax - x, ay - y, bx - x, by - y
        turn = ax * by - ay * bx
        crossings.index_add_(0, rows, (((ay > 0) != (by > 0)) & ((turn > 0) == (by > 0))).long())
        touches.index_add_(0, rows, ((turn == 0) & (ax * bx + ay * by <= 0)).long())
    return (crossings % 2 == 1) & (touches == 0)
