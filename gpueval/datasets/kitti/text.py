"""Label and result files, which have one line for each object."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from gpueval.datasets.typed_json import number_or_nan
from gpueval.errors import DataError, listing
from gpueval.files import PathLike, naming_failures, read_bytes, write_file
from gpueval.structures.kitti import MISC, TYPES, KittiDetections, KittiLabels

_FIELDS = (
    "type", "truncated", "occluded", "alpha", "x1", "y1", "x2", "y2", "h", "w", "l", "x", "y", "z", "ry", "score",
)  # fmt: skip
_UNUSED_IN_RESULTS, _NO_NUMBERS = 2, ("nan", "inf", "none", "null")

# Where each array of an annotation lies among a line's numbers. `dimensions` is l, h, w.
COLUMNS: dict[str, int | list[int]] = {
    "truncated": 0,
    "occluded": 1,
    "alpha": 2,
    "bbox": [3, 4, 5, 6],
    "dimensions": [9, 7, 8],
    "location": [10, 11, 12],
    "rotation_y": 13,
    "score": 14,
}
_BOX_3D = [10, 11, 12, 9, 7, 8, 13]


@dataclass(frozen=True)
class Lines:
    """The objects of many frames, in file order."""

    counts: list[int]  # for each frame
    names: list[str]
    numbers: NDArray[np.float64]  # [N, 15]; the score is 0 where none was given
    scored: bool

    def as_labels(self, types: Sequence[str] = TYPES) -> KittiLabels:
        frame, label = self._keys(types)
        return KittiLabels(frame, label, *map(self._column, (0, 1, 2, COLUMNS["bbox"], _BOX_3D)))

    def as_detections(self, types: Sequence[str] = TYPES) -> KittiDetections:
        frame, label = self._keys(types)
        return KittiDetections(frame, label, *map(self._column, (14, COLUMNS["bbox"], 2, _BOX_3D)))

    def warnings(self, as_results: bool, types: Sequence[str]) -> list[str]:
        notes = []
        if unknown := sorted(repr(name) for name, number in self._numbers(types).items() if number is None):
            notes.append(
                f"{'Detections' if as_results else 'Labels'} of types that KITTI lacks count as Misc: "
                f"{listing(unknown, 10)}. Its types are {listing(TYPES)}, and categories= adds others."
            )
        if as_results and self.names and not self.scored:
            notes.append("The results have no scores, so all are 0 and the order of confidence plays no part.")
        return notes

    def _numbers(self, types: Sequence[str]) -> dict[str, int | None]:
        known = {name.casefold(): number for number, name in enumerate(types)}
        return {name: known.get("_".join(name.casefold().split())) for name in set(self.names)}

    def _keys(self, types: Sequence[str]) -> tuple[torch.Tensor, torch.Tensor]:
        numbers = {name: MISC if number is None else number for name, number in self._numbers(types).items()}
        label = np.fromiter(map(numbers.__getitem__, self.names), np.int64, len(self.names))
        frame = np.repeat(np.arange(len(self.counts), dtype=np.int64), self.counts)
        return torch.from_numpy(frame), torch.from_numpy(label)

    def _column(self, columns: int | list[int]) -> torch.Tensor:
        return torch.from_numpy(self.numbers.take(columns, 1))


def read_objects(paths: Sequence[PathLike], as_results: bool = False) -> Lines:
    """Every line has a score or none has: among lines with one, a line without was cut short."""
    files, unused = list(map(_lines, paths)), _UNUSED_IN_RESULTS * as_results
    try:
        return _tabulate(files)
    except ValueError:
        files = [[_tidied(line, unused) for line in lines] for lines in files]
    try:
        return _tabulate(files)
    except ValueError as error:
        raise _fault(paths, files) or DataError(f"Cannot read the files beside {paths[0]}: {error}") from None


def _tabulate(files: Sequence[list[str]]) -> Lines:
    filled = [list(filter(str.strip, lines)) for lines in files]
    lines, counts = list(chain.from_iterable(filled)), list(map(len, filled))
    if not lines:
        return Lines(counts, [], np.zeros((0, 15)), True)
    scored = len(lines[0].split()) > 15
    rows = np.loadtxt(lines, [("name", object), ("numbers", np.float64, (14 + scored,))], comments=None, ndmin=1)
    if not np.isfinite(rows["numbers"]).all():
        raise ValueError("they hold NaN or infinity")
    return Lines(counts, rows["name"].tolist(), np.pad(rows["numbers"], ((0, 0), (0, 1 - scored))), scored)


def _tidied(line: str, unused: int) -> str:
    """With a type of several words as one, and placeholders in the fields after it that are not scored."""
    words = line.split()
    while len(words) >= len(_FIELDS) and words[1][0].isalpha() and words[1].lower() not in _NO_NUMBERS:
        words[:2] = ["_".join(words[:2])]
    if len(words) >= len(_FIELDS) - 1:
        words[1 : 1 + unused] = ["-1"] * unused
    return " ".join(words)


def write_results(folder: Path, detections: KittiDetections, ids: Sequence[str], types: Sequence[str]) -> None:
    """Submission files with every digit, so that they score exactly as the table does."""
    own = detections.to("cpu")
    numbers = torch.cat([own.alpha[:, None], own.box, own.box_3d[:, [4, 5, 3, 0, 1, 2, 6]], own.score[:, None]], 1)
    texts: list[list[str]] = [[] for _ in ids]
    for frame, label, row in zip(own.frame.tolist(), own.label.tolist(), numbers.tolist(), strict=True):
        texts[frame].append(f"{types[label]} -1 -1 {' '.join(map(str, row))}\n")
    for name, lines in zip(ids, texts, strict=True):
        write_file(folder / f"{name}.txt", "".join(lines))


def _lines(path: PathLike) -> list[str]:
    """`read_lines` at half the cost for a small file, of which there are thousands."""
    data = read_bytes(path)
    with naming_failures("read", path):
        return data.decode("utf-8-sig").splitlines()


def _fault(paths: Sequence[PathLike], files: Sequence[list[str]]) -> DataError | None:
    """Names the first line at fault."""
    widths = Counter(len(line.split()) for lines in files for line in lines)
    fields = _FIELDS if widths[len(_FIELDS)] >= max(widths[len(_FIELDS) - 1], 1) else _FIELDS[:-1]
    for path, lines in zip(paths, files, strict=True):
        for number, line in enumerate(lines, 1):
            words, place = line.split(), f"{path}, line {number}"
            if words and len(words) != len(fields):
                return DataError(
                    f"{place}: expected the {len(fields)} fields '{' '.join(fields)}', separated by spaces, "
                    f"but found {len(words)}: {line.strip()[:120]!r}."
                )
            for field, word in zip(fields[1:], words[1:], strict=False):
                if not math.isfinite(number_or_nan(word)):
                    return DataError(f"{place}: {field} must be a finite number with a decimal point: {word!r:.40}.")
    return None
