"""Systematic errors in the place and size of boxes."""

import numpy as np
from numpy.typing import NDArray

from gpueval.report.content import Cell, HeatMap, Section, Sheet

_NOTABLE = 0.04
_REACH = 0.5  # of the heat map, in object sizes
_QUANTITIES = (
    ("centre x", "left", "right"),
    ("centre y", "up", "down"),
    ("width", "too narrow", "too wide"),
    ("height", "too short", "too tall"),
)


def bias_section(title: str, errors: NDArray[np.float64]) -> Section:
    """From [N, 4] errors of centre x, centre y, width and height, as shares of the true width and height. N > 0."""
    means, medians = errors.mean(0), np.median(errors, 0)
    leanings = [
        f"{high if median > 0 else low} by {abs(median):.0%}" if abs(median) >= _NOTABLE else ""
        for (_, low, high), median in zip(_QUANTITIES, medians, strict=True)
    ]
    findings = [
        f"The boxes are {verb}{' and '.join(filter(None, pair))} of the object's size, at the median."
        for verb, pair in (("shifted ", leanings[1::-1]), ("", leanings[2:]))
        if any(pair)
    ]
    numbers = np.stack([means, medians, errors.std(0)], 1).tolist()
    rows: list[list[Cell]] = [[name, *values] for (name, _, _), values in zip(_QUANTITIES, numbers, strict=True)]
    reach = (-_REACH, _REACH)
    counts = np.histogram2d(errors[:, 1], errors[:, 0], bins=41, range=[reach, reach])[0]
    heading = f"Centre error, mean ({means[0]:+.3f}, {means[1]:+.3f})"
    return Section(
        title,
        findings,
        [Sheet("bias", ["error / object size", "mean", "median", "standard deviation"], rows)],
        [HeatMap(heading, "right / object width", "down / object height", counts, x_range=reach, y_range=reach)],
    )
