"""The annotation lists of the Python evaluators: one dict of arrays for each frame."""

from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise
from operator import attrgetter
from typing import Any

import numpy as np
from torch import Tensor

from gpueval.datasets.kitti.layout import frame_id
from gpueval.datasets.kitti.text import COLUMNS, Lines
from gpueval.datasets.split import own_id
from gpueval.errors import DataError, listing
from gpueval.structures.kitti import NO_ANGLE, NO_PLACE
from gpueval.structures.scores import Array

ID_KEYS: tuple[str, ...] = ("frame_id", "image_idx", "image_id")
LABEL_KEYS = ("bbox", "truncated", "occluded")
_SOLID_KEYS = ("dimensions", "location", "rotation_y")
_PLACEHOLDERS = [-1, -1, NO_ANGLE, *[-1] * 7, *[NO_PLACE] * 3, NO_ANGLE, 0]


def is_anno(value: object) -> bool:
    return isinstance(value, Mapping) and "name" in value


def from_annos(annos: object, role: str, required: Sequence[str]) -> Lines:
    """`role` is what messages call the list. Arrays that are neither required nor given get KITTI's placeholders."""
    if not isinstance(annos, list | tuple | np.ndarray):
        raise DataError(f"{role} must be a list with one dict of arrays for each frame, not a {type(annos).__name__}.")
    names, counts, filled = [], [], []
    for index, anno in enumerate(annos):
        own = np.asarray(anno["name"], object) if is_anno(anno) else None
        if own is None or own.ndim != 1:
            found = f"the keys {listing(anno)}" if isinstance(anno, Mapping) else f"a {type(anno).__name__}"
            raise DataError(f"{role}[{index}]: expected a dict whose name lists each object's type, but got {found}.")
        names += own.tolist()
        counts.append(len(own))
        if len(own):
            filled.append(index)

    numbers = np.tile(np.array(_PLACEHOLDERS, np.float64), (len(names), 1))
    given = [key for key in COLUMNS if filled and (key in required or any(key in annos[index] for index in filled))]
    given = [key for key in given if key in required or key not in ("truncated", "occluded")]  # unused in results
    if 0 < len(lacking := [key for key in _SOLID_KEYS if key not in given]) < len(_SOLID_KEYS):
        raise DataError(f"{role}[{filled[0]}] has no {lacking[0]}. A 3D box needs all of {listing(_SOLID_KEYS)}.")
    shapes = {shape: [(counts[index], *shape) for index in filled] for shape in set(map(np.shape, COLUMNS.values()))}
    for key in given:
        shape, parts = np.shape(COLUMNS[key]), [annos[index].get(key) for index in filled]
        if not _all_fit(parts, shapes[shape]):
            parts = [_array(annos[index], key, (counts[index], *shape), role, index) for index in filled]
        values = np.concatenate(parts)
        numbers[:, COLUMNS[key]] = values
        if key == "truncated" and values.dtype == np.float32:  # or 0.15 and 0.3 would exceed their limits
            numbers[:, COLUMNS[key]] = values.astype(np.float64).round(6)
        if not np.isfinite(values).all():
            index = next(index for index, part in zip(filled, parts, strict=True) if not np.isfinite(part).all())
            raise DataError(f"{role}[{index}]: {key} holds NaN or infinity, which cannot be scored. Check the model.")
    return Lines(counts, list(map(str, names)), numbers, "score" in given)


def stated_ids(annos: Any) -> list[str | None]:
    return [None if (name := own_id(anno, ID_KEYS)) is None else frame_id(name) for anno in annos]


def pairing_warnings(labelled: Sequence[str | None], predicted: Sequence[str | None], role: str) -> list[str]:
    """For two lists that pair by position, where both say which frames they hold."""
    for place, pair in enumerate(zip(labelled, predicted, strict=False)):
        if None not in pair and pair[0] != pair[1]:
            return [
                f"{role}[{place}] is frame {pair[0]}, but is scored against the detections of frame {pair[1]}. "
                "The lists pair by position, so give both in one order."
            ]
    return []


def as_annos(lines: Lines, ids: Sequence[str]) -> list[dict[str, Array]]:
    """With SA-SSD's `image_idx` for each object, if every frame's name is a number as KITTI writes it."""
    columns: dict[str, Array] = {"name": np.array(lines.names, str)}
    columns |= {key: lines.numbers.take(where, 1) for key, where in COLUMNS.items()}
    columns["occluded"] = columns["occluded"].astype(np.int64)
    if all(name.isdecimal() and frame_id(int(name)) == name and len(name) < 19 for name in ids):
        columns["image_idx"] = np.repeat(np.array(ids, np.int64), lines.counts)
    spans = pairwise(accumulate(lines.counts, initial=0))
    return [{key: column[start:end].copy() for key, column in columns.items()} for start, end in spans]


def _all_fit(parts: list[Any], shapes: Sequence[tuple[int, ...]]) -> bool:
    """Whether these are numeric arrays of these shapes already. Asking each in turn takes several times as long."""
    return (
        set(map(type, parts)) == {np.ndarray}
        and list(map(attrgetter("shape"), parts)) == shapes
        and all(dtype.kind in "fiu" for dtype in set(map(attrgetter("dtype"), parts)))
    )


def _array(anno: Mapping[str, object], key: str, shape: tuple[int, ...], role: str, index: int) -> Array:
    value = anno.get(key)
    if value is None:
        raise DataError(f"{role}[{index}] has no {key}. Its keys are {listing(anno)}.")
    if not isinstance(value, np.ndarray) or value.dtype.kind not in "fiu":
        try:
            value = value.detach().cpu().numpy() if isinstance(value, Tensor) else np.array(value, np.float64)
        except (TypeError, ValueError) as error:
            raise DataError(f"{role}[{index}]: {key} must be an array of numbers ({error}).") from None
    if value.shape != shape:
        raise DataError(f"{role}[{index}]: {key} must have the shape {list(shape)} to go with name, not {value.shape}.")
    return np.asarray(value)
