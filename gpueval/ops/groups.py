"""Sorting rows into contiguous groups, and walking pairs within them."""

import math
from collections.abc import Iterator, Sequence
from itertools import pairwise

import torch
from torch import Tensor

# The integral makes about a hundred passes over its scratch columns, which at this length stay in a CPU's cache.
_CPU_PAIRS = 1 << 14

# Bounds a twin's scratch memory to a few hundred megabytes, however crowded one frame is.
PAIRS_PER_CHUNK = 1 << 21
CACHED_BOX_PAIRS = 1 << 16  # chunks that stay in a CPU's cache take half the time


def ordered_bits(values: Tensor) -> Tensor:
    """Integers that order as the float32 or float64 `values` do. torch sorts these several times faster."""
    integer = torch.int64 if values.dtype == torch.float64 else torch.int32
    bits = (values + 0.0).view(integer)  # the sum turns -0.0 into 0.0
    return bits ^ ((bits >> (torch.iinfo(integer).bits - 1)) & torch.iinfo(integer).max)


def best_places(scores: Tensor, count: int, *, later_wins: bool = False, negatives_matter: bool = True) -> Tensor:
    """The places of up to `count` highest float32 scores on the last axis, best first. NaN leads, to be seen.

    The earlier place wins a tie unless `later_wins`. Scores up to 0 are in order only if `negatives_matter`.
    """
    scores, length = scores.nan_to_num(nan=math.inf), scores.shape[-1]
    bits = ordered_bits(scores) if negatives_matter else scores.view(torch.int32)  # positive floats' bits are in order
    keys = bits.to(torch.int64, memory_format=torch.contiguous_format)
    # The place in the low bits makes every key unique, so that no device breaks ties its own way.
    step = 1 if later_wins else -1
    places = torch.arange(0, step * length, step, device=keys.device)
    return torch.add(places, keys, alpha=1 << 32, out=keys).topk(min(count, length)).indices


def by_falling_score(scores: Tensor) -> Tensor:
    """Row numbers, best first. Equal scores keep their order."""
    return (~ordered_bits(scores)).argsort(stable=True)


def rank_within(groups: Tensor, scores: Tensor) -> Tensor:
    """Row numbers by rising group, then falling score. Ties keep their order."""
    ranking = by_falling_score(scores)
    return ranking.index_select(0, groups.index_select(0, ranking).argsort(stable=True))


def narrowed(keys: Tensor, bound: int) -> Tensor:
    """Keys from 0 to below `bound` in the smallest type that holds them. A radix sort takes a pass for each byte."""
    fitting = (kind for kind in (torch.uint8, torch.int16, torch.int32) if bound <= torch.iinfo(kind).max)
    return keys.to(next(fitting, torch.int64))


def places_in_runs(keys: Tensor) -> Tensor:
    """Each row's place, from 0, in its run of equal keys."""
    rows = torch.arange(len(keys), device=keys.device)
    heads = keys != keys.roll(1)
    runs = heads.cumsum(0)
    return rows - rows.new_zeros(len(keys) + 1).index_add_(0, runs, rows * heads).index_select(0, runs)


def group_offsets(sorted_groups: Tensor, group_count: int) -> Tensor:
    """[group_count + 1] row numbers: group g lies from the g-th up to the next."""
    return torch.searchsorted(sorted_groups, torch.arange(group_count + 1, device=sorted_groups.device))


def joined(parts: Sequence[Sequence[Tensor]]) -> Sequence[Tensor]:
    """Each chunk's columns, joined along their last axis. The usual single chunk is not copied."""
    return parts[0] if len(parts) == 1 else [torch.cat(column, -1) for column in zip(*parts, strict=True)]


def find_groups(sorted_keys: Tensor, keys: Tensor) -> tuple[Tensor, Tensor]:
    """Where each key's run starts in `sorted_keys`, and its length, which is 0 for an absent key."""
    starts = torch.searchsorted(sorted_keys, keys)
    # Every row knows the length of its own run, which spares the many keys a second search.
    lengths = torch.searchsorted(sorted_keys, sorted_keys, right=True) - torch.searchsorted(sorted_keys, sorted_keys)
    padded_keys, padded_lengths = (torch.nn.functional.pad(column, (0, 1)) for column in (sorted_keys, lengths))
    return starts, padded_lengths[starts] * (padded_keys[starts] == keys)


def expand_ranges(starts: Tensor, counts: Tensor) -> tuple[Tensor, Tensor]:
    """Every (i, j) with starts[i] <= j < starts[i] + counts[i], in order. One host read."""
    owners = torch.repeat_interleave(counts)
    shifts = starts - (counts.cumsum(0) - counts)
    return owners, shifts.index_select(0, owners).add_(torch.arange(len(owners), device=starts.device))


def chunked_pairs(starts: Tensor, counts: Tensor, on_cpu: int = PAIRS_PER_CHUNK) -> Iterator[tuple[Tensor, Tensor]]:
    """`expand_ranges` in pieces of about `PAIRS_PER_CHUNK` pairs, or `on_cpu` there if fewer. No range is split."""
    size = min(on_cpu, PAIRS_PER_CHUNK) if counts.device.type == "cpu" else PAIRS_PER_CHUNK
    cuts = [0, len(counts)]
    total = int(counts.sum())
    if total > size:
        marks = torch.arange(size, total, size, device=counts.device)
        cuts[1:1] = torch.searchsorted(counts.cumsum(0), marks).tolist()
    for first, last in pairwise(cuts):
        owners, members = expand_ranges(starts[first:last], counts[first:last])
        yield owners.add_(first) if first else owners, members


def cached_parts(pairs: Tensor) -> Iterator[slice]:
    step = _CPU_PAIRS if pairs.device.type == "cpu" else PAIRS_PER_CHUNK // 8
    return (slice(first, first + step) for first in range(0, len(pairs), step))


def columns_at(columns: Tensor, rows: Tensor) -> Tensor:
    """`columns[:, rows]`, several times as fast on a CPU."""
    return columns.gather(1, rows.expand(len(columns), -1))
