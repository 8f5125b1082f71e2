"""Text files whose lines hold a name and some numbers."""

import math
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from gpueval.errors import DataError
from gpueval.files import read_lines


def read_named_rows(path: Path, fields: str) -> tuple[list[str], NDArray[np.float64]]:
    """The names and the finite numbers of all non-blank lines. `fields` spells a line out, name first."""
    width = len(fields.split()) - 1
    lines = read_lines(path)
    if not any(map(str.strip, lines)):
        return [], np.empty((0, width))
    try:
        rows = np.loadtxt(lines, dtype=[("name", object), ("numbers", np.float64, (width,))], comments=None, ndmin=1)
        if np.isfinite(rows["numbers"]).all():
            return rows["name"].tolist(), rows["numbers"]
    except ValueError:
        pass
    # Line by line is slower, but reads names with spaces and finds the line at fault.
    parsed = [_parse(line, fields, f"{path}, line {n}") for n, line in enumerate(lines, 1) if line.strip()]
    return [name for name, _ in parsed], np.array([numbers for _, numbers in parsed])


def line_of_row(path: Path, row: int) -> int:
    return [number for number, line in enumerate(read_lines(path), 1) if line.strip()][row]


def _parse(line: str, fields: str, place: str) -> tuple[str, list[float]]:
    names = fields.split()[1:]
    name, *words = line.strip().rsplit(None, len(names))
    try:
        numbers = dict(zip(names, map(float, words), strict=True))
    except ValueError:
        raise DataError(
            f"{place}: expected '{fields}', separated by spaces or tabs and with decimal points, "
            f"but found {line.strip()[:100]!r}."
        ) from None
    for field, number in numbers.items():
        if not math.isfinite(number):
            raise DataError(f"{place}: {field} is {number}. NaN and infinity cannot be scored: check the model.")
    return name, list(numbers.values())
