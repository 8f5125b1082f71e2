"""vot-toolkit's overlap of rectangles, polygons and masks, from the stretches of pixels that they fill in each line."""

import torch
from torch import Tensor

from gpueval.ops.groups import expand_ranges, group_offsets
from gpueval.ops.masks import chunks, shared_pixels
from gpueval.structures.masks import Runs
from gpueval.structures.tracks import BOX, CONTOUR, FIRST_POINT, MASK, POINT_COUNT, POLYGON, STRIDE, Regions

Spans = tuple[Tensor, Tensor]  # each one's region, and [S, 2] its first and its exclusive last pixel


def pixel_bounds(rows: Regions) -> tuple[Tensor, Tensor]:
    """Each region's inclusive left, top, right and bottom, which are 0 if it is empty; and whether it is not."""
    region, is_polygon = rows.region.float().round().double(), rows.kind == POLYGON
    vertices = region.view(-1, 4, 2)
    of_box = torch.cat([region[:, :2], region[:, :2] + region[:, 2:BOX] - 1], 1)
    bounds = torch.where(is_polygon[:, None], torch.cat([vertices.amin(1), vertices.amax(1)], 1), of_box)
    filled = (rows.kind >= BOX) & bounds.isfinite().all(1) & ((rows.kind != MASK) | (region[:, POINT_COUNT] > 0))
    return bounds.masked_fill_(~filled[:, None], 0), filled


def region_overlap(a: Regions, b: Regions, sizes: Tensor, backend: str) -> Tensor:
    """The float64 overlap of a[i] and b[i] in an image of the width and height sizes[i]. Two empty regions give 1."""
    (one, has_one), (other, has_other) = pixel_bounds(a), pixel_bounds(b)
    low, high = torch.minimum(one[:, :2], other[:, :2]), torch.maximum(one[:, 2:], other[:, 2:])
    alike, last = (high <= low).any(1), sizes.double() - 1
    origin = low.clamp(min=0)
    inside = (torch.minimum(high, last) > origin).all(1)

    one, other = (torch.cat([own[:, :2].clamp(min=0), torch.minimum(own[:, 2:], last) + 1], 1) for own in (one, other))
    both = _area(torch.maximum(one[:, :2], other[:, :2]), torch.minimum(one[:, 2:], other[:, 2:]))
    both *= has_one & has_other & inside
    total = _area(one[:, :2], one[:, 2:]) + _area(other[:, :2], other[:, 2:])

    # That is all for two rectangles. The other pairs whose boxes meet are compared by their runs.
    shaped = ((both > 0) & ((a.kind != BOX) | (b.kind != BOX))).nonzero().squeeze(1)
    costs = (_span_count(a, one) + _span_count(b, other)).index_select(0, shaped)
    for rows in (shaped[part] for part in chunks(costs) if len(shaped)):
        (runs, area), (other_runs, other_area) = (
            _runs(own.take(rows), box[rows].long(), origin[rows]) for own, box in ((a, one), (b, other))
        )
        pairs = torch.arange(len(rows), device=rows.device)
        both[rows] = shared_pixels(*runs, *other_runs, pairs, pairs, backend=backend).double()
        total[rows] = (area + other_area).double()
    return torch.where(both > 0, both / (total - both), 0.0).masked_fill_(alike, 1)


def _area(start: Tensor, end: Tensor) -> Tensor:
    return (end - start).clamp_(min=0).prod(1)


def _span_count(rows: Regions, box: Tensor) -> Tensor:
    points = torch.where(rows.kind >= MASK, rows.region[:, POINT_COUNT], (rows.kind == POLYGON) * 3 + 1)
    return torch.where(rows.kind == MASK, points, points * (box[:, 3] - box[:, 1])).long()


def _runs(rows: Regions, box: Tensor, origin: Tensor) -> tuple[Runs, Tensor]:
    """Runs along the lines of an image of STRIDE by STRIDE pixels, and the areas. `box` lies in the real image."""
    own = (rows.kind == BOX).nonzero().squeeze(1)
    owner, line = expand_ranges(box[own, 1], box[own, 3] - box[own, 1])
    parts = [(own[owner], box[own[owner], ::2] + line[:, None] * STRIDE)]

    own = (rows.kind == POLYGON).nonzero().squeeze(1)
    polygons = [(own, rows.region[own].float().round().view(-1, 4, 2))]
    if rows.points is not None:
        first, count = rows.region[:, [FIRST_POINT, POINT_COUNT]].nan_to_num().long().T
        owner, points = expand_ranges(first, count * (rows.kind == MASK))
        edges = rows.points.index_select(0, points).long()
        line, limits = edges[:, :1] // STRIDE, box[:, 2:].index_select(0, owner)
        parts.append((owner, torch.minimum(edges, line * STRIDE + limits[:, :1] * (line < limits[:, 1:]))))
        for vertices in count[rows.kind == CONTOUR].unique().tolist():
            own = ((rows.kind == CONTOUR) & (count == vertices)).nonzero().squeeze(1)
            polygons.append((own, rows.points[first[own, None] + torch.arange(vertices, device=own.device)]))
    for own, vertices in polygons:
        owner, edges = _fill(vertices.double(), box[own], origin[own])
        parts.append((own[owner], edges))

    # An empty stretch at the very end gives all regions the same number of pixels.
    numbers = torch.arange(len(rows), device=box.device)
    parts.append((numbers, box.new_full((len(rows), 2), STRIDE**2)))
    owner, edges = (torch.cat(column) for column in zip(*parts, strict=True))
    owner, order = owner.sort(stable=True)
    edges = edges.index_select(0, order).add_(owner[:, None] * STRIDE**2).flatten()
    lengths = edges.diff(prepend=edges.new_zeros(1))
    return Runs(lengths, 2 * group_offsets(owner, len(rows))), torch.zeros_like(numbers).index_add_(
        0, owner, lengths[1::2]
    )


def _fill(vertices: Tensor, box: Tensor, origin: Tensor) -> Spans:
    """Of polygons [N, V, 2]. Crossings are cut to whole pixels relative to `origin`, which decides the last one."""
    owner, line = expand_ranges(box[:, 1], box[:, 3] - box[:, 1])
    left = origin[owner, :1]
    x, y, level = vertices[owner, :, 0] - left, vertices[owner, :, 1], line[:, None].double()
    run, rise = x.roll(1, 1) - x, y.roll(1, 1) - y
    crossed = (level >= torch.minimum(y, y + rise)) & (level <= torch.maximum(y, y + rise))
    crossings = torch.where(rise == 0, x, x + (level - y) / rise * run).trunc_() + left
    crossings, count = crossings.masked_fill_(~crossed, torch.inf).sort(1).values, crossed.sum(1)

    columns, right = crossings.clamp(-1, STRIDE).long(), box[owner, 2]
    at, end, spans = torch.zeros_like(count), torch.zeros_like(count), []
    for place in range(vertices.shape[1] - 1):
        here = (at == place) & (place < count - 1)
        # Of two equal crossings the first is stepped over, unless they are the last two.
        fills = here & ((crossings[:, place] != crossings[:, place + 1]) | (place == count - 2))
        at = at + here + fills
        start = torch.where(fills, torch.maximum(columns[:, place], end).minimum(right), end)
        end = torch.where(fills, torch.maximum(columns[:, place + 1] + 1, start).minimum(right), end)
        spans.append(torch.stack([start, end], 1))
    edges = torch.stack(spans, 1) + line[:, None, None] * STRIDE
    return owner.repeat_interleave(len(spans)), edges.view(-1, 2)
