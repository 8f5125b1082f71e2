"""Rows of boxes, polygons and markers, from text or from memory, and back."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from gpueval.datasets.text_rows import line_of_row
from gpueval.errors import DataError
from gpueval.files import read_lines
from gpueval.protocols.tracking_tables import BOX, FAILED, POLYGON, SKIPPED, STARTED

BOXES, SHAPES, SHAPES_OR_MARKERS = (BOX,), (BOX, POLYGON), (1, BOX, POLYGON)

_FORMS = {1: "a marker (0, 1 or 2)", BOX: "x,y,w,h", POLYGON: "the 8 numbers of a polygon"}
_DECIMAL_COMMAS = re.compile(r"^[ \t]*(?:-?\d+(?:,\d+)?[ \t]+){3}-?\d+(?:,\d+)?[ \t]*$", re.MULTILINE)


@dataclass(frozen=True)
class Rows:
    """The columns `kind` and `region` of the tracking tables, for one sequence."""

    kind: NDArray[np.int8]
    region: NDArray[np.float64]

    def __len__(self) -> int:
        return len(self.kind)

    def __getitem__(self, part: slice | NDArray[np.int64]) -> "Rows":
        return Rows(self.kind[part], self.region[part])

    def text(self) -> str:
        """With every digit, so that the file scores exactly as these rows do."""
        rows = zip(self.kind.tolist(), self.region.tolist(), strict=True)
        return "".join(f"{kind if kind < BOX else ','.join(map(repr, region[:kind]))}\n" for kind, region in rows)


def read_rows(path: Path, widths: Sequence[int]) -> Rows:
    """The non-blank lines of a file, each of one of `widths` numbers between commas, tabs or spaces."""

    def place(row: int) -> str:
        return f"{path}, line {line_of_row(path, row)}"

    text = "\n".join(read_lines(path))
    if POLYGON in widths and "." not in text and re.search(r"\d[ \t]+-?\d", text):
        for found in _DECIMAL_COMMAS.finditer(text):
            if found[0].count(",") == BOX:
                raise DataError(
                    f"{path}: {found[0]!r} may be a polygon, or a box with decimal commas. "
                    "Use decimal points, and one kind of separator."
                )
    rows = [words for words in map(str.split, text.replace(",", " ").split("\n")) if words]
    return _tabulate(rows, widths, place)


def rows_from(values: Any, widths: Sequence[int], owner: str) -> Rows:
    """An array, or a list whose rows may differ in length. A marker may be a bare number."""
    try:
        values = values.tolist() if isinstance(values, np.ndarray | torch.Tensor) else values
        rows = [row if type(row) is list else np.ravel(_on_host(row)).tolist() for row in values]
    except (TypeError, ValueError):
        raise DataError(f"{owner} must be rows of numbers, not {values!r:.80}.") from None
    return _tabulate(rows, widths, lambda row: f"{owner}, row {row + 1}")


def _on_host(row: Any) -> Any:
    return row.tolist() if isinstance(row, torch.Tensor) else row


def _tabulate(rows: list[list[Any]], widths: Sequence[int], place: Callable[[int], str]) -> Rows:
    def fault(row: int) -> DataError:
        forms, found = " or ".join(_FORMS[width] for width in widths), " ".join(map(str, rows[row]))
        return DataError(
            f"{place(row)}: expected {forms}, with decimal points and between commas, tabs or spaces, "
            f"but found {found[:100]!r}."
        )

    counts = np.fromiter(map(len, rows), np.int64, len(rows))
    if not set(counts.tolist()) <= set(widths):
        raise fault(int(np.isin(counts, widths).argmin()))
    try:
        numbers = np.fromiter(map(float, chain.from_iterable(rows)), np.float64, counts.sum())
    except (TypeError, ValueError, OverflowError):
        raise fault(next(number for number, row in enumerate(rows) if not _numeric(row))) from None
    region = np.full((len(rows), POLYGON), np.nan)
    region[np.arange(POLYGON) < counts[:, None]] = numbers
    for row in np.flatnonzero(counts == 1).tolist():
        if region[row, 0] not in (SKIPPED, STARTED, FAILED):
            raise fault(row)
        counts[row], region[row, 0] = region[row, 0], np.nan
    return Rows(counts.astype(np.int8), region)


def _numeric(row: list[Any]) -> bool:
    try:
        list(map(float, row))
    except (TypeError, ValueError, OverflowError):
        return False
    return True
