"""Masks as COCO's compressed run lengths, which pycocotools' routines measure and intersect."""

import io
import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gpueval.datasets.coco.records import RunLengths, Segmentation
from gpueval.errors import DataError
from gpueval.structures.coco import Mask

Size = tuple[int, int]  # height, width

_AT_ONCE = 255  # pycocotools' `area` overflows on more
_FARTHEST = 1e5  # pixels; rasterising allocates for a polygon's whole outline


def _routines() -> Any:
    from pycocotools import mask

    return mask


def to_masks(shapes: Sequence[Segmentation], sizes: Sequence[Size], place: Callable[[int], str]) -> list[Mask]:
    """Polygons and run lengths of either kind as compressed masks of the given sizes."""
    masks = []
    for index, (shape, size) in enumerate(zip(shapes, sizes, strict=True)):
        try:
            masks.append(_from_runs(shape, size) if isinstance(shape, RunLengths) else _from_polygons(shape, size))
        except (ValueError, TypeError, OverflowError) as error:
            raise DataError(f"{place(index)} has a bad segmentation: {error}.") from None
    # pycocotools never returns from the IoU of runs that do not fill their image.
    for first in range(0, len(masks), _AT_ONCE):
        part = slice(first, first + _AT_ONCE)
        broken = _pixel_counts([mask["counts"] for mask in masks[part]]) != np.prod(sizes[part], 1)
        if broken.any():
            raise DataError(
                f"{place(first + int(broken.argmax()))} has a bad segmentation: its counts do not add up to its size. "
                "Write what pycocotools.mask.encode returns, with the counts decoded as ASCII."
            )
    return masks


def _from_runs(runs: RunLengths, size: Size) -> Mask:
    if runs.size != size:
        raise ValueError(f"its height and width are {list(runs.size)}, but the image's are {list(size)}")
    counts = runs.counts.encode("ascii") if isinstance(runs.counts, str) else runs.counts
    if isinstance(counts, bytes):
        return {"size": list(size), "counts": counts}
    return dict(_routines().frPyObjects({"size": size, "counts": counts}, *size))


def _from_polygons(polygons: list[list[float]], size: Size) -> Mask:
    polygons = [polygon for polygon in polygons if len(polygon) >= 6]  # fewer points enclose nothing
    if not all(math.isfinite(sum(own)) and max(map(abs, own)) < max(*size, _FARTHEST) * 2 for own in polygons):
        raise ValueError("a polygon is not finite, or lies far outside the image")
    if not polygons:
        return _from_runs(RunLengths(size, [size[0] * size[1]]), size)
    return dict(_routines().merge(_routines().frPyObjects(polygons, *size)))


def _pixel_counts(texts: Sequence[bytes]) -> NDArray[np.int64]:
    """The sum of each text's run lengths, or -1 if it is malformed.

    A number takes characters of five bits, the lowest first. Bit 5 says that another follows, and the last one's
    bit 4 is the sign. From the fourth on, a number is the difference from the run two before.
    """
    codes = np.frombuffer(b"0".join([*texts, b""]), np.uint8) - np.uint8(48)  # a closing 0 keeps the texts apart
    ends = np.flatnonzero(codes < 32)
    lengths = np.diff(ends, prepend=-1)
    numbers = ((codes[ends] ^ 16).astype(np.int64)) - 16
    longer = np.arange(len(ends))
    for back in range(1, 7):
        longer = longer[lengths[longer] > back]
        numbers[longer] = numbers[longer] * 32 + (codes[ends[longer] - back] & 31)
    closings = np.searchsorted(ends, np.cumsum([len(text) + 1 for text in texts]) - 1)
    starts = np.r_[0, closings[:-1] + 1]
    repeats = (np.repeat(closings, closings - starts + 1) - np.arange(len(ends)) + 1) >> 1
    repeats[starts] = 1
    whole = (lengths[closings] == 1) & (codes.max() < 64 or np.array([max(text, default=48) < 112 for text in texts]))
    return np.where(whole, np.add.reduceat(numbers * repeats, starts), -1)


def compress(masks: Tensor) -> list[bytes]:
    """The counts of bool masks [N, H, W]. Only the ends of their runs leave the device."""
    count, height, width = masks.shape
    pixels = torch.nn.functional.pad(masks.transpose(1, 2).reshape(count, height * width), (1, 0))
    owners, changes = (pixels[:, 1:] != pixels[:, :-1]).nonzero().cpu().numpy().T
    bounds = np.searchsorted(owners, np.arange(count + 1))
    runs = (np.diff(changes[low:high], prepend=0, append=height * width).tolist() for low, high in pairwise(bounds))
    return [_from_runs(RunLengths((height, width), own), (height, width))["counts"] for own in runs]


def measure(masks: Sequence[Mask]) -> tuple[Tensor, Tensor]:
    """Each mask's box and area."""
    parts = [masks[first : first + _AT_ONCE] for first in range(0, len(masks), _AT_ONCE)]
    boxes = np.concatenate([np.empty((0, 4)), *map(_routines().toBbox, parts)])
    return torch.from_numpy(boxes), torch.from_numpy(np.concatenate([np.empty(0), *map(_routines().area, parts)]))


def pack(masks: Sequence[Mask]) -> dict[str, Tensor]:
    text = np.frombuffer(b"".join(mask["counts"] for mask in masks), np.uint8).copy()
    sizes = np.array([(*mask["size"], len(mask["counts"])) for mask in masks], np.int64).reshape(-1, 3)
    return {"counts": torch.from_numpy(text), "height_width_bytes": torch.from_numpy(sizes)}


def unpack(columns: Mapping[str, Tensor]) -> list[Mask]:
    text = io.BytesIO(columns["counts"].numpy().tobytes())
    return [{"size": size, "counts": text.read(length)} for *size, length in columns["height_width_bytes"].tolist()]


def contours(mask: Mask) -> list[list[tuple[float, float]]]:
    """Closed lines along the mask's edges."""
    import cv2

    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # pycocotools' own, under NumPy 2
        pixels = np.ascontiguousarray(_routines().decode(mask))
    rings = (ring[:, 0].tolist() for ring in cv2.findContours(pixels, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_TC89_L1)[0])
    return [[(x + 0.5, y + 0.5) for x, y in [*ring, ring[0]]] for ring in rings]


def mask_iou(found: Sequence[Mask], truth: Sequence[Mask], crowd: Tensor, rows: Tensor, objects: Tensor) -> Tensor:
    """The IoU of found[rows] with truth[objects], for pairs that come by group and then by object."""
    own, other, crowds, iou = rows.cpu().numpy(), objects.cpu().numpy(), crowd.tolist(), _routines().iou
    # All objects of a group are paired with the same detections, so one call serves the group.
    heads = np.flatnonzero(np.diff(other, prepend=-1))
    groups = heads[np.diff(own[heads], prepend=-1) != 0].tolist()
    lengths = np.diff(heads, append=len(own))[np.searchsorted(heads, groups)].tolist()
    overlaps = np.empty(len(own))
    for (start, end), length in zip(pairwise([*groups, len(own)]), lengths, strict=True):
        targets = other[start:end:length].tolist()
        masks = [found[row] for row in own[start : start + length].tolist()]
        overlaps[start:end] = iou(masks, [truth[t] for t in targets], [crowds[t] for t in targets]).T.ravel()
    return torch.from_numpy(overlaps).to(rows.device)
