"""Run lengths from dense masks and from COCO's strings, and back to strings.

In a string, a number takes characters of five bits, the lowest first, counted from "0". Bit 5 says that another
follows, and the last one's bit 4 is the sign. From the fourth on, a number is the difference from the run two before.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from gpueval.ops.backend import Examples, twin
from gpueval.ops.groups import expand_ranges
from gpueval.ops.segments import reduce_segments
from gpueval.structures.masks import Runs, Strings, offsets_of

MOST_PIXELS = 2**32 - 1  # pycocotools' runs have 32 bits

_ZERO = ord("0")
_MOST_DIGITS = 7  # hold any difference of two 32-bit numbers


def malformed(strings: Strings) -> Tensor:
    """Which strings hold another character, a number that is too long, or one that does not end."""
    text, offsets = strings
    if not len(text):
        return torch.zeros_like(offsets[1:], dtype=torch.bool)
    codes = text - _ZERO
    more = codes & 32
    for step in (1, 2, 3):  # leaves the bit where seven in a row say that another follows
        more = more[step:] & more[:-step]
    unfinished = (codes.index_select(0, (offsets[1:] - 1).clamp_(min=0)) >= 32) & (offsets.diff() > 0)
    if codes.max() < 64 and not (len(more) and more.max()):
        return unfinished
    faults = (codes >= 64) | (pad(more, (len(codes) - len(more), 0)) > 0)
    return unfinished | (offsets_of(faults)[offsets].diff() > 0)


def decode(strings: Strings, backend: str) -> Runs:
    """Of strings that are not `malformed`. As in pycocotools, a run is taken modulo 2 ** 32. One host read."""
    text, offsets = strings
    sizes, bounds = offsets.diff(), pad(offsets[:-1], (0, 1), value=len(text) + 1)
    continued = reduce_segments(pad((text - _ZERO) >> 5, (0, 1)).int(), bounds, "sum")
    counts = (sizes - continued).masked_fill_(sizes == 0, 0)
    firsts = offsets_of((counts + (counts & 1)).clamp_(min=2))
    return Runs(decode_strings(text, offsets, counts, firsts, int(firsts[-1]), backend=backend), firsts)


def encode(runs: Runs) -> Strings:
    """As pycocotools writes them. One host read."""
    lengths, offsets = runs
    numbers = lengths - pad(lengths, (2, 0))[:-2]
    for first in range(3):
        heads = (offsets[:-1] + first).clamp_(max=offsets[1:] - 1)
        numbers[heads] = lengths[heads]
    magnitude = torch.where(numbers < 0, ~numbers, numbers)
    digits = 1 + torch.bucketize(magnitude, 16 << 5 * torch.arange(_MOST_DIGITS, device=lengths.device), right=True)
    digits[offsets[1:] - 1] *= lengths[offsets[1:] - 1] > 0  # the run that only makes their number even
    owners, place = expand_ranges(torch.zeros_like(digits), digits)
    codes = (numbers[owners] >> 5 * place) & 31 | (place + 1 < digits[owners]) * 32
    return Strings((codes + _ZERO).to(torch.uint8), offsets_of(digits)[offsets])


def find_runs(images: Sequence[Tensor], backend: str) -> Runs:
    """Of all the masks in some bool [N, H, W] tensors on one device, which may differ in size. One host read."""
    columns = [count_edges(masks, backend=backend) for masks in images]
    counts = [own.sum(1) for own in columns]
    totals = torch.stack([own.sum() for own in counts] + [(torch.cat(counts) | 1).sum()]).tolist()
    edges = [
        list_edges(masks, own.flatten().cumsum(0) - own.flatten(), total, backend=backend)
        for masks, own, total in zip(images, columns, totals, strict=False)
    ]
    count = torch.cat(counts)
    pixels = torch.cat([count.new_full((len(masks),), masks.shape[1] * masks.shape[2]) for masks in images])
    # A run ends at each edge, and the last one or two at the image's end.
    offsets, edge = offsets_of(sizes := (count | 1) + 1), torch.cat(edges)
    ends = pixels.repeat_interleave(sizes, output_size=totals[-1] + len(count))
    shifts = (offsets - offsets_of(count))[:-1].repeat_interleave(count, output_size=len(edge))
    ends[shifts + torch.arange(len(edge), device=edge.device)] = edge
    lengths = ends - pad(ends, (1, 0))[:-1]
    lengths[offsets[:-1]] = ends[offsets[:-1]]
    return Runs(lengths, offsets)


def example_masks(generator: torch.Generator, count: int, height: int, width: int) -> Tensor:
    """From empty to full, so with every density of runs."""
    return torch.rand(count, height, width, generator=generator) < torch.linspace(0, 1, count)[:, None, None]


def _string_examples(generator: torch.Generator) -> Examples:
    counts = torch.tensor([2, 4, 300, 2, 6, 130, 2])
    lengths = torch.randint(0, 2**32, (int(counts.sum()),), generator=generator)
    lengths >>= torch.randint(0, 33, lengths.shape, generator=generator)
    firsts = offsets_of(counts)
    lengths[firsts[1::2] - 1] = 0
    yield *encode(Runs(lengths, firsts)), counts - (lengths[firsts[1:] - 1] == 0).long(), firsts, len(lengths)


@twin(_string_examples)
def decode_strings(text: Tensor, offsets: Tensor, counts: Tensor, firsts: Tensor, total: int) -> Tensor:
    """`total` run lengths. String i has counts[i] numbers, which go from firsts[i] on. The others are 0."""
    codes, spare = text - _ZERO, firsts.diff() - counts
    more = pad(codes >> 5, (_MOST_DIGITS, 0))
    follows = more[_MOST_DIGITS - 1 :]
    place, unbroken = follows.clone(), follows.clone()
    for back in range(1, _MOST_DIGITS - 1):
        place += unbroken.bitwise_and_(more[_MOST_DIGITS - 1 - back : -back])
    digits = codes.sub_((codes >> 4).clamp_(max=1), alpha=32).view(torch.int8).int()
    digits <<= place.mul_(5)[:-1].int()

    steps = (follows ^ 1).long().index_add_(0, offsets[1:], spare)
    steps[:1] -= 1
    lengths = digits.new_zeros(total).scatter_add_(0, steps.cumsum_(0)[:-1], digits)

    # Without its first number, a string is two interleaved running sums. Each starts by undoing the string before.
    heads, pairs, rows = firsts[:-1], lengths.view(-1, 2), firsts >> 1
    leading = lengths.index_select(0, heads)
    lengths.index_fill_(0, heads, 0)
    sums = torch.stack([reduce_segments(own, rows, "sum") for own in pairs.unbind(1)], 1)
    pairs.index_add_(0, rows[1:-1], -sums[:-1]).cumsum_(0)
    lengths.index_fill_(0, torch.where(spare > 0, firsts[1:] - 1, heads), 0).index_copy_(0, heads, leading)
    return lengths.long().bitwise_and_(MOST_PIXELS)


def _edges(masks: Tensor) -> Tensor:
    """The pixels that differ from the one before: the one above, or the last of the column to the left."""
    edges = torch.empty(masks.shape, dtype=torch.uint8, device=masks.device)
    pixels = masks.to(torch.uint8)
    torch.bitwise_xor(pixels[:, 1:], pixels[:, :-1], out=edges[:, 1:])
    edges[:, 0] = pixels[:, 0] ^ pad(pixels[:, -1, :-1], (1, 0))
    return edges


def _dense_examples(generator: torch.Generator) -> Examples:
    yield (example_masks(generator, 5, 7, 31),)
    yield (example_masks(generator, 3, 1, 1),)


@twin(_dense_examples)
def count_edges(masks: Tensor) -> Tensor:
    """[N, W]: how many runs, other than the first outside the mask, start in each column of bool [N, H, W]."""
    # In bands whose sums fit a byte, since a wider sum would first copy every pixel to that width.
    return torch.stack([band.sum(1, dtype=torch.uint8) for band in _edges(masks).split(255, 1)]).sum(0)


def _edge_examples(generator: torch.Generator) -> Examples:
    for (masks,) in _dense_examples(generator):
        counts = count_edges.twin(masks).flatten()
        yield masks, counts.cumsum(0) - counts, int(counts.sum())


@twin(_edge_examples)
def list_edges(masks: Tensor, starts: Tensor, total: int) -> Tensor:
    """The pixel at which each of those runs starts. `starts` has the number of runs before each mask's column."""
    (_, height, width), places = masks.shape, _edges(masks).flatten().nonzero_static(size=total).squeeze(1)
    pixels = height * width
    within = places % pixels
    return (places - within + within % width * height + within // width).sort().values % pixels
