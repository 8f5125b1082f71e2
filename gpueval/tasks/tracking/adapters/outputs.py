"""What a step of a tracker gives: regions, and for some benchmarks confidences or masks."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from gpueval.errors import ModelError
from gpueval.structures.scores import Array
from gpueval.structures.tracks import BOX, FIRST_POINT, MASK, POLYGON, Tracks

_PACKED = -1  # the kind of a row whose `region` holds the bytes of eight points
NO_CONFIDENCE = torch.finfo(torch.float64).min  # until all runs are known. A tracker may give NaN or infinity itself


@dataclass(frozen=True)
class Wanted:
    """What a benchmark takes besides boxes."""

    polygons: bool = False  # as all of VOT's do, which also mark a run's start
    confidence: bool = False
    masks: bool = False


class Step(NamedTuple):
    regions: Tensor  # float64 [slots, 4 or 8]
    scores: Tensor | None
    masks: list[Tensor] | None


def read_step(output: object, sizes: Sequence[tuple[int, int]], wanted: Wanted, device: torch.device) -> Step:
    """From a tensor of regions, or a dict of "boxes", "scores" and "masks". `sizes` are the frames'."""
    fields: Mapping[str, Any] = output if isinstance(output, Mapping) else {"boxes": output}
    regions, slots = fields.get("boxes"), len(sizes)
    scores, masks = (
        fields.get(key) if asked else None for key, asked in (("scores", wanted.confidence), ("masks", wanted.masks))
    )
    if masks is not None:
        shapes = [[height, width] for width, height in sizes]
        if not isinstance(masks, Tensor | Sequence) or [_shape(own) for own in masks] != shapes:
            found = [_shape(own) for own in masks] if isinstance(masks, Tensor | Sequence) else _shape(masks)
            raise ModelError(
                f"the tracker's masks must be tensors of their frames' shapes {shapes}, not {found!s:.100}."
            )
        return Step(
            torch.zeros(slots, BOX, dtype=torch.float64, device=device),
            None,
            [own.detach().to(device) for own in masks],
        )
    if not isinstance(regions, Tensor) or regions.shape not in [(slots, BOX), *[(slots, POLYGON)] * wanted.polygons]:
        found = f"the shape {_shape(regions)}" if isinstance(regions, Tensor) else f"a {type(output).__name__}"
        raise ModelError(
            f"the tracker gave {found}, and not a box x, y, w, h"
            f"{' or a polygon of 8 numbers' * wanted.polygons} for each slot, as a tensor {[slots, BOX]}."
        )
    if scores is not None and _shape(scores) != [slots]:
        raise ModelError(
            f"the tracker's scores must be a tensor {[slots]}, with one for each slot, not {_shape(scores)}."
        )
    # The tracker may go on changing its own tensors.
    return Step(
        regions.detach().to(device, torch.float64, copy=True),
        None if scores is None else scores.detach().to(device, torch.float64),
        None,
    )


def _shape(value: object) -> object:
    return list(value.shape) if isinstance(value, Tensor) else f"a {type(value).__name__}"


def with_confidences(rows: Tracks) -> Tracks:
    """1 throughout for a tracker that never gives one. If it leaves out only some, those are NaN."""
    if rows.confidence is None:
        return rows
    missing = rows.confidence == NO_CONFIDENCE
    never = bool((missing | (rows.kind < BOX)).all())
    return replace(rows, confidence=rows.confidence.masked_fill(missing, 1 if never else torch.nan))


def packed(rows: Tracks, points: Sequence[Array]) -> Tracks:
    """One run, with its masks' points in further rows, since ranks and the journal pass on nothing but columns."""
    if not (count := sum(map(len, points))):
        return rows
    pool = np.concatenate([*points, np.zeros((-count % POLYGON, 2), np.int32)])
    region = torch.from_numpy(pool.view(np.float64).reshape(-1, POLYGON)).to(rows.device)
    more = rows.take(rows.frame.new_full((len(region),), len(rows) - 1))
    return Tracks.cat([rows, replace(more, kind=torch.full_like(more.kind, _PACKED), region=region)])


def unpacked(rows: Tracks) -> Tracks:
    """The inverse, for all runs together."""
    is_packed = rows.kind == _PACKED
    own, earlier = rows.where(~is_packed), is_packed.cumsum(0)[~is_packed]
    own.region[:, FIRST_POINT] += earlier * POLYGON * (own.kind == MASK)
    return replace(own, points=rows.region[is_packed].view(torch.int32).view(-1, 2))
