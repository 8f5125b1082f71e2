"""The time that each frame took, by stage."""

from collections.abc import Callable, Mapping

import numpy as np

from gpueval.report.content import Cell, Chart, Plot, Section, Series, Sheet
from gpueval.structures.scores import Array, Floats

_SLOWEST = 10


def frame_time_sections(
    seconds: Mapping[str, Floats], rows: Mapping[str, Array], places: Callable[[Array], dict[str, list[Cell]]]
) -> list[Section]:
    """`seconds` has each stage's time by row, NaN where a row was not timed."""
    stages = {stage: own * 1000 for stage, own in seconds.items() if (own > 0).any()}
    if not stages:
        return []
    total = np.sum(list(stages.values()), 0)
    timed, columns = np.flatnonzero(~np.isnan(total)), stages | {"total": total}
    spread: list[list[Cell]] = [
        [name, float(own[timed].mean()), *np.quantile(own[timed], [0.5, 0.95, 1]).tolist()]
        for name, own in columns.items()
    ]
    slowest = timed[np.argsort(-total[timed])[:_SLOWEST]]
    sheets = [
        Sheet("time per frame", ["stage", "mean ms", "median ms", "95th percentile ms", "slowest ms"], spread),
        Sheet.of("slowest frames", places(slowest) | {f"{n} ms": own[slowest].tolist() for n, own in columns.items()}),
    ]
    longest = timed[rows["run"][timed] == np.bincount(rows["run"][timed]).argmax()]
    series = [Series(stage, rows["local frame"][longest], own[longest]) for stage, own in stages.items()]
    plot = Plot("Time per frame", "frame", "ms", [Chart(str(places(longest[:1])["sequence"][0]), series)])
    parts = ", ".join(f"{stage} {own[timed].mean():.2f}" for stage, own in stages.items())
    return [
        Section(
            "Time per frame", [f"A frame takes {total[timed].mean():.2f} ms: {parts}."], sheets, [plot], leads=False
        )
    ]
