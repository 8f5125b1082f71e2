"""Columns whose segments lie end to end. On a CPU, NumPy does some of this several times as fast as torch."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

_UFUNCS: dict[str, np.ufunc] = {"sum": np.add, "amin": np.minimum, "amax": np.maximum}


def reduce_segments(values: Tensor, offsets: Tensor, how: str) -> Tensor:
    """Over each of the segments, which all start inside `values`. What an empty one gets means nothing."""
    if values.device.type == "cpu":
        own = values.numpy()
        return torch.from_numpy(_UFUNCS[how].reduceat(own, offsets[:-1].numpy(), dtype=own.dtype))
    owners = torch.repeat_interleave(offsets.diff(), output_size=len(values))
    return values.new_empty(len(offsets) - 1).scatter_reduce_(0, owners, values, how, include_self=False)


def repeated(values: Tensor, counts: Tensor, total: int) -> Tensor:
    if values.device.type == "cpu":
        return torch.from_numpy(values.numpy().repeat(counts.numpy()))
    return values.repeat_interleave(counts, output_size=total)


def places_of(values: Tensor, wanted: int) -> Tensor:
    """One host read."""
    if values.device.type == "cpu":
        return torch.from_numpy(np.flatnonzero(values.numpy() == wanted))
    return (values == wanted).nonzero().squeeze(1)


def joined_ranges(starts: Tensor, offsets: Tensor) -> Tensor:
    """In segment i, the numbers from starts[i] on. One host read."""
    jumps = pad(starts - offsets[:-1] - 1, (1, 0)).diff()
    return offsets.new_ones(int(offsets[-1]) + 1).index_add_(0, offsets[:-1], jumps).cumsum_(0)[:-1]
