"""A result's metrics as the table that the field knows."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from gpueval.report import sheets
from gpueval.structures.scores import Layout


@dataclass(frozen=True)
class Page:
    title: str
    layouts: Sequence[Layout]
    metrics: Mapping[str, float]
    about: Sequence[str]  # how it was made
    comparable: bool
    warnings: Sequence[str]

    @property
    def footer(self) -> list[str]:
        doubt = ["Not comparable with published numbers."] * (not self.comparable)
        return [*self.about, *doubt, *(f"Warning: {text}" for text in self.warnings)]

    def tables(self) -> Iterator[list[list[str]]]:
        """Each layout's heading and rows, as text."""
        for layout in self.layouts:
            scale, unit = (100, " %") if layout.percent else (1, "")
            rows = [[layout.corner, *(column + unit for column in layout.columns)]]
            for title, names in layout.rows:
                cells = (f"{self.metrics[name] * scale:.{layout.decimals}f}" if name else "" for name in names)
                rows.append([title, *(cell.replace("nan", "NaN") for cell in cells)])
            yield rows

    def __str__(self) -> str:
        return "\n\n".join([self.title, *map(sheets.as_text, self.tables()), "\n".join(self.footer)])
