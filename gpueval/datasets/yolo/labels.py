"""Label files. One fault in a file leaves out its whole image, as in Ultralytics."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np
from numpy.typing import NDArray

from gpueval.errors import DataError, counted
from gpueval.files import read_text
from gpueval.structures.scores import Floats

_LOWEST, _HIGHEST = -0.01, 1.01
_FORMS = "'class cx cy w h' or 'class x y x y x y ...'"

Row = tuple[float, ...]


@dataclass(frozen=True)
class Labels:
    file: NDArray[np.int64]  # of each row
    rows: Floats  # [N, 5]: class, centre and size
    faults: dict[int, str]  # by file; its rows mean nothing
    missing: int  # files


def read_labels(paths: Sequence[str], classes: int, has_keypoints: bool) -> Labels:
    rows, lines, counts, faults, missing = list[Row](), list[int](), np.zeros(len(paths), np.int64), {}, 0
    for file, path in enumerate(paths):
        try:
            boxes, numbers = _read_file(path, has_keypoints)
        except DataError as error:
            if os.path.isfile(path):  # noqa: PTH113  (pathlib raises on a name that is too long)
                faults[file] = str(error)
            else:
                missing += 1
            continue
        rows += boxes
        lines += numbers
        counts[file] = len(boxes)
    table = np.fromiter(chain.from_iterable(rows), np.float64, 5 * len(rows)).reshape(-1, 5)
    files, label, box = np.repeat(np.arange(len(paths)), counts), table[:, 0], table[:, 1:]
    rules = {
        "a coordinate is not a fraction from 0 to 1": ((box >= _LOWEST) & (box <= _HIGHEST)).all(1),
        "the width or the height is negative": (box[:, 2:] >= 0).all(1),
        f"the class is not a whole number from 0 to {classes - 1}": np.isin(label, np.arange(classes)),
    }
    for fault, holds in rules.items():
        broken = np.flatnonzero(~holds)
        for row in broken[np.unique(files[broken], return_index=True)[1]].tolist():
            shown = " ".join(f"{number:g}" for number in rows[row])
            faults.setdefault(int(files[row]), f"{paths[files[row]]}, line {lines[row]}: {fault} in '{shown}'.")
    return Labels(files, table, faults, missing)


def _read_file(path: str, has_keypoints: bool) -> tuple[list[Row], list[int]]:
    """The distinct lines as boxes, and their numbers."""
    first: dict[Row, int] = {}
    for number, line in enumerate(read_text(path).splitlines(), 1):
        if not (words := line.split()):
            continue
        try:
            row = tuple(map(float, words[:5] if has_keypoints and len(words) > 6 else words))
        except ValueError:
            row = ()
        if len(row) < 5 or not len(row) % 2:
            fault = f"has {counted(len(row), 'fields')}" if row else "is not numbers with spaces and decimal points"
            raise DataError(f"{path}, line {number}: {line.strip()[:60]!r} {fault}. Expected {_FORMS}.")
        first.setdefault(row, number)
    widths = set(map(len, first))
    if widths <= {5}:
        return list(first), list(first.values())
    if 5 in widths:
        raise DataError(f"{path} mixes boxes with polygons.")
    return list(map(_around, first)), list(first.values())


def _around(polygon: Row) -> Row:
    xs, ys = polygon[1::2], polygon[2::2]
    left, top, right, bottom = min(xs), min(ys), max(xs), max(ys)
    nan = 0 * sum(polygon)  # which min and max may pass over
    return polygon[0], (left + right) / 2 + nan, (top + bottom) / 2, right - left, bottom - top
