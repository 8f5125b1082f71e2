"""Areas, boxes and overlaps of masks, with work in proportion to their runs and not their pixels."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gpueval.errors import DataError
from gpueval.ops.arguments import require_one_device, require_shape
from gpueval.ops.backend import Examples, twin
from gpueval.ops.groups import PAIRS_PER_CHUNK
from gpueval.ops.run_lengths import MOST_PIXELS, decode, encode, example_masks, find_runs, malformed
from gpueval.ops.segments import joined_ranges, places_of, reduce_segments, repeated
from gpueval.ops.threads import in_threads, thread_count
from gpueval.structures.masks import Masks, Runs, Strings, offsets_of

# Characters decoded at once. Each takes some 60 bytes of scratch, which on a CPU should stay in the cache.
_CPU_CHARACTERS, _GPU_CHARACTERS = 1 << 19, 1 << 24

CORRUPT = (
    "its counts do not add up to its size. Write what pycocotools.mask.encode returns, with the counts decoded as ASCII"
)

GivenMasks = Tensor | Sequence[Mapping[str, Any]]


def mask_iou(
    masks1: GivenMasks, masks2: GivenMasks, *, crowd: Tensor | None = None, aligned: bool = False, backend: str = "auto"
) -> Tensor:
    """Intersection over union of N and M masks of one height and width, equal to `pycocotools.mask.iou`.

    Each side is an [N, H, W] tensor, in which a pixel above 0.5 is inside, or a list of what
    `pycocotools.mask.encode` returns. The result is float64 [N, M], or with `aligned` the [N] overlaps of row i with
    row i, on the device of the tensors. Where `crowd` [M] is true, it is the share of the first mask that lies in
    the second. An empty mask gives 0.
    """
    tensors = [own for own in (masks1, masks2, crowd) if isinstance(own, Tensor)]
    require_one_device(*tensors)
    device = tensors[0].device if tensors else torch.device("cpu")
    first, second = _table("masks1", masks1, device, backend), _table("masks2", masks2, device, backend)
    if len(sizes := torch.cat([first.size, second.size]).unique(dim=0).tolist()) > 1:
        raise DataError(f"The masks must have one height and width, but have {sizes[0]} and {sizes[1]}.")
    if aligned and len(first) != len(second):
        raise DataError(f"aligned=True needs as many masks on each side, not {len(first)} and {len(second)}.")
    crowd = torch.zeros_like(second.area) if crowd is None else crowd
    require_shape("crowd", crowd, len(second))
    rows, objects, crowd = *(torch.arange(len(own), device=device) for own in (first, second)), crowd != 0
    if aligned:
        return paired_iou(first, second, crowd, rows, objects, backend=backend)
    parts = rows.split(PAIRS_PER_CHUNK // (len(objects) + 1) + 1)
    pairs = (torch.cartesian_prod(own, objects).unbind(1) for own in parts)
    overlaps = [paired_iou(first, second, crowd, *own, backend=backend) for own in pairs]
    return torch.cat(overlaps).view(len(first), len(second))


def _table(name: str, given: GivenMasks, device: torch.device, backend: str) -> Masks:
    if isinstance(given, Tensor):
        require_shape(name, given, "N", "H", "W")
        if not 0 < given.shape[1] * given.shape[2] <= MOST_PIXELS:
            raise DataError(f"{name} must have from 1 to {MOST_PIXELS:,} pixels, not {list(given.shape[1:])}.")
        size = torch.tensor(given.shape[1:], device=device).expand(len(given), 2)
        return measure(encode(find_runs([given.detach() > 0.5], backend)), size, backend)
    try:
        counts = [own["counts"].encode() if isinstance(own["counts"], str) else own["counts"] for own in given]
        text, offsets = Strings.of(counts)
        size = torch.tensor([own["size"] for own in given], dtype=torch.int64, device=device).view(len(given), 2)
    except (TypeError, KeyError, IndexError, ValueError, RuntimeError):
        raise DataError(
            f"{name} must be a tensor of shape [N, H, W], or a list of dicts with a size and counts as a string. "
            "pycocotools.mask.frPyObjects makes those from polygons and from lists of counts."
        ) from None
    masks = measure(Strings(text.to(device), offsets.to(device)), size, backend)
    if (broken := masks.area.isnan()).any():
        raise DataError(f"{name}[{int(broken.nonzero()[0])}] is a bad mask: {CORRUPT}.")
    return masks


def measure(strings: Strings, size: Tensor, backend: str) -> Masks:
    """The table of those masks. One whose string is corrupt, or does not fill its `size`, gets the area NaN."""
    height = size[:, 0].clamp(min=1)

    def measured(rows: slice) -> tuple[Tensor, Tensor, Tensor]:
        offsets = strings.offsets[rows.start : rows.stop + 1]
        own = Strings(strings.text[int(offsets[0]) : int(offsets[-1])], offsets - offsets[0])
        if (broken := malformed(own)).any():
            own = own._replace(text=own.text.masked_fill(broken.repeat_interleave(offsets.diff()), ord("0")))
        return measure_runs(*decode(own, backend), height[rows], backend=backend)

    parts = in_threads(measured, chunks(strings.offsets.diff()), thread_count(size.device, backend))
    box, area, pixels = (torch.cat(column) for column in zip(*parts, strict=True))
    return Masks(
        strings,
        size,
        box,
        area.masked_fill_((pixels != size[:, 0] * size[:, 1]) | (pixels == 0) | (size[:, 0] < 1), torch.nan),
    )


def take(strings: Strings, rows: Tensor) -> Strings:
    starts = strings.offsets[rows]
    offsets = offsets_of(strings.offsets[rows + 1] - starts)
    return Strings(strings.text.index_select(0, joined_ranges(starts, offsets)), offsets)


def paired_iou(
    found: Masks, truth: Masks, crowd: Tensor, rows: Tensor, objects: Tensor, *, least: float = 0, backend: str
) -> Tensor:
    """The IoU of found[rows] with truth[objects]. Against a crowd, the share of the mask that lies in it.

    A pair whose boxes and areas keep it below `least` gets 0, and its strings are not decoded.
    """
    area, other_area, in_crowd = found.area[rows], truth.area[objects], crowd[objects]

    def iou(shared: Tensor) -> Tensor:
        return shared / torch.where(in_crowd, area, area + other_area - shared)

    box, other = found.box.index_select(0, rows), truth.box.index_select(0, objects)
    ends = torch.minimum(box[:, :2] + box[:, 2:], other[:, :2] + other[:, 2:])
    most = (ends - torch.maximum(box[:, :2], other[:, :2])).clamp_(min=0).prod(1).clamp_(max=area.minimum(other_area))
    near = ((most > 0) & (iou(most) >= least)).nonzero().squeeze(1)
    rows, objects = rows[near], objects[near]

    def intersected(part: slice) -> Tensor:
        (own, first), (others, second) = (numbers[part].unique(return_inverse=True) for numbers in (rows, objects))
        runs = *decode(take(found.strings, own), backend), *decode(take(truth.strings, others), backend)
        return shared_pixels(*runs, first, second, backend=backend)

    parts = chunks(_characters(found, rows) + _characters(truth, objects))
    shared = torch.cat(in_threads(intersected, parts, thread_count(area.device, backend)))
    return iou(torch.zeros_like(area).index_copy_(0, near, shared.double())).nan_to_num_(0.0)


def _characters(masks: Masks, rows: Tensor) -> Tensor:
    return masks.strings.offsets[rows + 1] - masks.strings.offsets[rows]


def chunks(characters: Tensor) -> Iterator[slice]:
    """Runs of rows to decode at once, at least one."""
    step = _CPU_CHARACTERS if characters.device.type == "cpu" else _GPU_CHARACTERS
    ends = offsets_of(characters)
    marks = torch.arange(step, max(int(ends[-1]), step), step, device=ends.device)
    cuts = sorted({0, *torch.searchsorted(ends, marks).tolist()} - {len(characters)}) or [0]
    return (slice(*bounds) for bounds in pairwise([*cuts, len(characters)]))


def _example_runs(generator: torch.Generator, count: int) -> Runs:
    masks = example_masks(generator, count, 23, 29)
    masks[1::3, :5] = masks[1::3, 19:] = masks[1::3, :, :3] = False
    return find_runs([masks], "torch")


def _measure_examples(generator: torch.Generator) -> Examples:
    yield *_example_runs(generator, 8), torch.full((8,), 23)
    yield torch.tensor([0, 0, 4, 2, 9, 0, 0, 0, 0, 0]), torch.tensor([0, 8, 10]), torch.tensor([3, 1])


@twin(_measure_examples)
def measure_runs(lengths: Tensor, offsets: Tensor, height: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Each mask's float64 box and area, and the sum of its runs."""
    firsts, inside = offsets >> 1, lengths[1::2].contiguous()
    both, empty = lengths[::2] + inside, places_of(inside, 0)
    area, total = (reduce_segments(own, firsts, "sum") for own in (inside, both))
    ends = both.index_add_(0, firsts[1:-1], total[:-1], alpha=-1).cumsum_(0)  # each mask starts by undoing the last
    right = (reduce_segments(ends.index_fill_(0, empty, 0), firsts, "amax") - 1) // height + 1
    starts = ends.sub_(inside)
    left = reduce_segments(starts.index_fill_(0, empty, MOST_PIXELS), firsts, "amin")
    row = starts.fmod_(repeated(height, firsts.diff(), len(inside)))
    top = reduce_segments(row.index_fill_(0, empty, MOST_PIXELS), firsts, "amin")
    bottom = reduce_segments(row.add_(inside).index_fill_(0, empty, 0), firsts, "amax")
    left, top = left // height, top * (bottom <= height)  # a run may go on in the next column
    box = torch.stack([left, top, right - left, bottom.clamp(max=height) - top], 1) * area.clamp(max=1)[:, None]
    return box.double(), area.double(), total


def _pair_examples(generator: torch.Generator) -> Examples:
    pairs = torch.cartesian_prod(torch.arange(4), torch.arange(3))
    yield *_example_runs(generator, 4), *_example_runs(generator, 3), *pairs.unbind(1)


@twin(_pair_examples)
def shared_pixels(
    lengths: Tensor, offsets: Tensor, other_lengths: Tensor, other_offsets: Tensor, rows: Tensor, objects: Tensor
) -> Tensor:
    """How many pixels mask rows[i] of the first runs shares with mask objects[i] of the others, of the same size."""
    ends, other_ends = offsets_of(lengths), offsets_of(other_lengths)
    starts = offsets[rows]
    counts = offsets[rows + 1] - starts
    runs = joined_ranges(starts + 1, firsts := offsets_of(counts))
    # Where each of the first mask's runs ends, among the others' pixels, and how many inside them lie before that.
    shifts = repeated(other_ends[other_offsets[objects]] - ends[starts], counts, len(runs))
    before = _covered_before(shifts.add_(ends.index_select(0, runs)), other_ends, offsets_of(other_lengths[1::2]))
    return reduce_segments(before[1::2] - before[::2], firsts >> 1, "sum")


def _covered_before(places: Tensor, ends: Tensor, covered: Tensor) -> Tensor:
    """`ends` bounds runs that are outside and inside in turn, and `covered` adds up those inside."""
    if places.device.type == "cpu":  # NumPy searches on from its last answer, which is five times as fast here
        return torch.from_numpy(np.interp(places.numpy(), ends.numpy(), covered.numpy().repeat(2)[:-1])).long()
    begun = torch.searchsorted(ends[1::2].contiguous(), places)
    return covered.index_select(0, begun) - ends[::2].index_select(0, begun).sub_(places).clamp_(min=0)
