"""COCO's segmentations as strings of run lengths. pycocotools draws the polygons, since its rounding is the rule."""

import contextlib
import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from gpueval.datasets.coco.records import RunLengths, Segmentation
from gpueval.errors import DataError
from gpueval.ops.masks import CORRUPT, measure
from gpueval.structures.masks import Masks, Size, Strings

_FARTHEST = 1e5  # pixels; rasterising allocates for a polygon's whole outline


def _routines() -> Any:
    from pycocotools import mask

    return mask


def to_text(shapes: Sequence[Any], sizes: list[Size], place: Callable[[int], str]) -> tuple[bytes, NDArray[np.int64]]:
    """Polygons and run lengths of either kind, as masks of the given sizes: their strings joined, and their lengths."""
    with contextlib.suppress(AttributeError, TypeError, UnicodeEncodeError):  # the usual results
        if [own.size for own in shapes] == sizes:
            counts = [own.counts for own in shapes]
            return "".join(counts).encode("ascii"), np.fromiter(map(len, counts), np.int64, len(counts))
    counts = _to_counts(shapes, sizes, place)
    return b"".join(counts), np.fromiter(map(len, counts), np.int64, len(counts))


def _to_counts(shapes: Sequence[Segmentation], sizes: list[Size], place: Callable[[int], str]) -> list[bytes]:
    counts, routines = list[bytes](), _routines()
    try:
        for shape, size in zip(shapes, sizes, strict=True):
            if not isinstance(shape, RunLengths):
                counts.append(_from_polygons(shape, size, routines))
            elif shape.size != size:
                raise ValueError(f"its height and width are {list(shape.size)}, but the image's are {list(size)}")
            elif isinstance(own := shape.counts, str):
                counts.append(own.encode())
            else:
                counts.append(own if isinstance(own, bytes) else _from_lengths(own, size, routines))
    except (ValueError, TypeError, OverflowError) as error:
        raise DataError(f"{place(len(counts))} has a bad segmentation: {error}.") from None
    return counts


def to_masks(strings: Strings, size: Tensor, place: Callable[[int], str]) -> Masks:
    masks = measure(strings, size, "torch")
    if (broken := masks.area.isnan()).any():
        raise DataError(f"{place(int(broken.nonzero()[0]))} has a bad segmentation: {CORRUPT}.")
    return masks


def _from_lengths(lengths: object, size: Size, routines: Any) -> bytes:
    return bytes(routines.frPyObjects({"size": size, "counts": lengths}, *size)["counts"])


def _from_polygons(polygons: list[list[float]], size: Size, routines: Any) -> bytes:
    if len(polygons) != 1 or len(polygons[0]) < 6:
        polygons = [polygon for polygon in polygons if len(polygon) >= 6]  # fewer points enclose nothing
    for own in polygons:
        # The norm is quick, and bounds all the numbers. It is NaN or infinite if one of them is.
        if not math.hypot(*own) < 2 * _FARTHEST and not all(abs(number) < 2 * max(*size, _FARTHEST) for number in own):
            raise ValueError("a polygon is not finite, or lies far outside the image")
    if not polygons:
        return _from_lengths([size[0] * size[1]], size, routines)
    parts = routines.frPyObjects(polygons, *size)
    return bytes((parts[0] if len(parts) == 1 else routines.merge(parts))["counts"])


def contours(counts: bytes, size: Sequence[int]) -> list[list[tuple[float, float]]]:
    """Closed lines along the mask's edges."""
    import cv2

    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # pycocotools' own, under NumPy 2
        pixels = np.ascontiguousarray(_routines().decode({"size": size, "counts": counts}))
    rings = (ring[:, 0].tolist() for ring in cv2.findContours(pixels, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_TC89_L1)[0])
    return [[(x + 0.5, y + 0.5) for x, y in [*ring, ring[0]]] for ring in rings]
