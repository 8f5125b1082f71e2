"""VOT's overlap of two quadrilaterals, which counts pixels as the toolkit's rasteriser fills them."""

from functools import reduce

import torch
from torch import Tensor

from gpueval.ops.backend import Examples, twin
from gpueval.ops.groups import chunked_pairs

LARGEST_IMAGE = 30_000  # pixels a side, so that twice an image's area fits int32

_FAR = 1 << 28  # vertices are held within this, so that int32 arithmetic on crossings cannot overflow
_ABSENT = (1 << 30) - 1  # the crossing of an edge that does not reach the row
_PAIRS_PER_CHUNK = {"cpu": 1 << 12, "cuda": 1 << 18}  # the first keeps a chunk in a core's cache
_ROWS_PER_PAIR = 8


def box_corners(boxes: Tensor) -> Tensor:
    """x, y, w, h as four vertices. The far sides are filled too, so a box covers w + 1 by h + 1 pixels."""
    x, y, w, h = boxes.unbind(1)
    right, bottom = x + w, y + h
    return torch.stack([x, y, right, y, right, bottom, x, bottom], 1)


def pixel_overlap(a: Tensor, b: Tensor, bounds: Tensor, backend: str) -> Tensor:
    """float32 overlaps of the polygons a[i] and b[i], each x0, y0, ... x3, y3, up to the pixel `bounds[i]`, inclusive.

    It is NaN if neither fills a pixel, and 0 if a vertex is not finite.
    """
    vertices = torch.cat([a.float().T, b.float().T]).view(2, 4, 2, -1)  # polygon, vertex, axis, pair
    least, most = vertices.amin(1), vertices.amax(1)
    low = least.floor().clamp_(min=0).double()
    high = torch.minimum(most.ceil().double(), bounds.T.double().contiguous())
    origin = low.amin(0)
    window = high.amax(0) - origin + 1

    # The toolkit's early exits. Its areas are not clamped, so two negative sides make a positive one.
    area_a, area_b = (high - low).prod(1)
    shared = (high.amin(0) - low.amax(0)).prod(0)
    apart = (area_a / area_b < 1e-10) | (area_b / area_a < 1e-10) | (shared / (area_a + area_b - shared) <= 0)
    apart |= (window < 1).any(0) | ((most - least) * 0).sum((0, 1)).isnan()

    moved = vertices.sub_(origin.float()).nan_to_num_().clamp_(-_FAR, _FAR).view(16, -1)
    rounded = moved.int().neg_().add_(moved.mul_(2).int())  # half away from zero
    both, either = count_pixels(rounded, window.masked_fill_(apart, 0).int(), backend=backend)
    return (both.float() / either.float()).masked_fill_(apart, 0)


def _examples(generator: torch.Generator) -> Examples:
    # Random vertices give twisted and flat polygons, and on a small grid rows that pass through several vertices.
    for pairs, reach in ((43, 7), (5, 90)):
        vertices = torch.randint(-2, reach, (16, pairs), generator=generator, dtype=torch.int32)
        yield vertices, torch.randint(reach // 2 - 3, reach, (2, pairs), generator=generator, dtype=torch.int32)


@twin(_examples)
def count_pixels(vertices: Tensor, windows: Tensor) -> tuple[Tensor, Tensor]:
    """The pixels in both and in either of two polygons, from int32 vertices [16, N] and widths and heights [2, N]."""
    size = _PAIRS_PER_CHUNK[vertices.device.type]
    chunks = zip(vertices.split(size, 1), windows.split(size, 1), strict=True)
    both, total = torch.cat([_count_chunk(part.view(2, 4, 2, -1), *window) for part, window in chunks], 1)
    return both, total - both


def _count_chunk(corners: Tensor, width: Tensor, height: Tensor) -> Tensor:
    """The pixels in both polygons, and the sum of each one's, as [2, pair].

    Only rows through a vertex need the full rule. In the seven bands between them, a polygon that is not twisted
    or hollow is crossed by the same two edges all the way down.
    """
    y = corners[:, :, 1]
    edges = torch.cat([corners, corners.roll(1, 1) - corners], 2)  # polygon, edge, (x, y, run, rise), pair
    levels = y.reshape(8, -1).T.contiguous().sort().values.T.contiguous()
    counted = (levels >= 0) & (levels < height) & (levels.diff(dim=0, prepend=levels[:1] - 1) > 0)
    counts = _count_rows(edges[..., None, :], levels, width * counted).sum(1)

    tops = (levels[:-1] + 1).clamp_(min=0)
    depths = (torch.minimum(levels[1:], height) - tops).clamp_(min=0)
    above = y[:, :, None] < tops
    crossed = above ^ above.roll(1, 1)  # polygon, edge, band, pair
    tangled = crossed[:, 0] & crossed[:, 1] & crossed[:, 2]  # the count is even, so the fourth is too
    tangled = tangled[0] | tangled[1]
    for bands, rows in chunked_pairs(tops.flatten().long(), (depths * tangled).flatten().long()):
        pairs = bands % len(width)
        counts.index_add_(1, pairs, _count_rows(edges[..., pairs], rows.int(), width[pairs]).long())
    return counts + _count_bands(edges, crossed, tops, depths * ~tangled, width)


def _count_bands(edges: Tensor, crossed: Tensor, tops: Tensor, depths: Tensor, width: Tensor) -> Tensor:
    deepest, order = depths.flatten().long().neg_().sort()
    depth_of = deepest.neg_().cpu().numpy()
    order = order[: int((depth_of > 0).sum())]
    pairs = order % len(width)
    # The first and the last edge that is crossed. With none they are the same edge, which fills nothing.
    flags = crossed.flatten(2).index_select(2, order).int()
    first = (1 - flags[:, 0]) * (2 - flags[:, 1])
    last = torch.maximum(flags[:, 2] * 2, flags[:, 3] * 3).clamp_(min=first + (flags[:, 0] | flags[:, 1]))
    places = torch.stack([first, last], 1) * len(width) + pairs
    sides = edges.permute(2, 0, 1, 3).flatten(2).gather(2, places.flatten(1).expand(4, -1, -1)).view(4, 2, 2, 1, -1)
    x, y, run, rise = sides.transpose(1, 2).contiguous().double()  # each [side, polygon, 1, band]
    y -= tops.flatten()[order]
    limits, counts, done = width[pairs], order.new_empty(2, len(order)), 0
    while done < len(order):  # bands of like depth go together, so little is padding
        depth = int(depth_of[done])
        part = slice(done, min(len(order), done + 1 + _PAIRS_PER_CHUNK[x.device.type] * _ROWS_PER_PAIR // depth))
        rows = torch.arange(depth, dtype=torch.int32, device=x.device)[:, None]
        one, other = _meet(rows.double(), x[..., part], y[..., part], run[..., part], rise[..., part])
        start, end = torch.minimum(one, other), torch.maximum(one, other)
        end += (end - start).clamp_(0, 1)
        end = torch.minimum(end.clamp_(min=0), (deepest[part].int() - rows).clamp_(0, 1).mul_(limits[part]))
        counts[:, part] = _tally(start.clamp_(min=0)[None], end[None]).sum(1, dtype=torch.int32)
        done = part.stop
    return counts.new_zeros(2, len(width)).index_add_(1, pairs, counts)


def _meet(rows: Tensor, x: Tensor, y: Tensor, run: Tensor, rise: Tensor) -> Tensor:
    """The column at which an edge's line meets a row. This order of float64 operations decides the last pixel."""
    return (rows - y).div_(rise).mul_(run).add_(x).int()


def _count_rows(edges: Tensor, rows: Tensor, width: Tensor) -> Tensor:
    """The full rule, for rows with up to four crossings."""
    _, y, _, rise = edges.unbind(2)
    missed = _below(rows, torch.minimum(y, y + rise)) | _below(torch.maximum(y, y + rise), rows) | _below(rise.abs(), 1)
    crossings = _meet(rows.double(), *edges.double().unbind(2))
    sort = list(crossings.bitwise_xor_(missed.bitwise_and_(crossings ^ _ABSENT)).unbind(1))
    for i, j in ((0, 1), (2, 3), (0, 2), (1, 3), (1, 2)):
        sort[i], sort[j] = torch.minimum(sort[i], sort[j]), torch.maximum(sort[i], sort[j])
    first, second, third, fourth = sort
    # Equal crossings are stepped over, so the first span ends at the next larger one.
    distinct = _below(first, second)
    last = second + (~distinct & (third - second + (~_below(first, third) & (fourth - third))))
    end = (last + 1) & _below(first, last) & _below(last, _ABSENT)
    later_end = (fourth + 1) & distinct & _below(third, fourth) & _below(fourth, _ABSENT)
    starts = torch.stack([first, torch.maximum(third, end)]).clamp_(min=0)
    return _tally(starts, torch.minimum(torch.stack([end, later_end]), width))


def _below(a: Tensor, b: Tensor | int) -> Tensor:
    """All bits set where a < b. On a CPU such masks are several times faster than comparing and selecting."""
    return (a - b).bitwise_right_shift_(31)


def _tally(starts: Tensor, ends: Tensor) -> Tensor:
    """The common and the summed length of disjoint spans [span, polygon, ...], whose ends are exclusive."""
    common = torch.minimum(ends[:, None, 0], ends[:, 1]).sub_(torch.maximum(starts[:, None, 0], starts[:, 1]))
    lengths = (part.clamp_(min=0).flatten(0, 1).unbind() for part in (common, ends - starts))
    return torch.stack([reduce(Tensor.add_, parts) for parts in lengths])
