"""Results as the rows of a paper's table."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from gpueval.errors import DataError
from gpueval.report import sheets
from gpueval.structures.scores import Layout


@dataclass(frozen=True)
class PaperTable:
    headings: list[str]
    rows: dict[str, list[float]]  # rounded, so that what looks equal is equal
    decimals: int
    lower_wins: list[bool]

    @classmethod
    def of(
        cls, results: Mapping[str, Mapping[str, float]], layouts: Sequence[Layout], columns: Mapping[str, str]
    ) -> "PaperTable":
        """`columns` has a metric for each heading. By default they are those printed with the first one's headline."""
        headline = next(iter(next(iter(results.values()))))
        places = [(layout, names) for layout in layouts for _, names in layout.rows if headline in names]
        if not places:
            raise DataError("The split has no labels, so there are no numbers for a table.")
        layout, names = places[0]
        if columns:
            pairs = list(columns.items())
        elif len(names) == 1:  # a list of classes, which papers lay on its side
            pairs = sorted(((title, str(own[0])) for title, own in layout.rows), key=lambda pair: pair[1] != headline)
        else:
            pairs = [(heading, name) for heading, name in zip(layout.columns, names, strict=True) if name]
        scale = 100 if layout.percent else 1
        rows = {
            name: [round(own.get(metric, math.nan) * scale, layout.decimals) for _, metric in pairs]
            for name, own in results.items()
        }
        lower_wins = ["failures" in heading and "/" not in metric for heading, metric in pairs]  # and no class's name
        return cls([heading for heading, _ in pairs], rows, layout.decimals, lower_wins)

    def markdown(self) -> str:
        return sheets.markdown_table(self._spelled(sheets.markdown_text, "**{}**"))

    def latex(self) -> str:
        return sheets.latex_table(self._spelled(sheets.latex_text, r"\textbf{{{}}}"))

    def _spelled(self, text: Callable[[str], str], bold: str) -> list[list[str]]:
        columns = [["Model", *map(text, self.rows)]]
        for heading, lower_wins, *values in zip(self.headings, self.lower_wins, *self.rows.values(), strict=True):
            choose = min if lower_wins else max
            best = choose((value for value in values if not math.isnan(value)), default=None)
            cells = ["-" if math.isnan(value) else f"{value:.{self.decimals}f}" for value in values]
            marks = (bold if value == best and len(values) > 1 else "{}" for value in values)
            columns.append([text(heading), *map(str.format, marks, cells)])
        return list(map(list, zip(*columns, strict=True)))
