"""A result's metrics as the table that the field knows."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from html import escape

from gpueval.report import sheets
from gpueval.structures.scores import Layout


@dataclass(frozen=True)
class Page:
    title: str
    layouts: Sequence[Layout]
    metrics: Mapping[str, float]
    footer: Sequence[str]


def cells(layout: Layout, metrics: Mapping[str, float]) -> list[list[str]]:
    """The heading and the rows, as text."""
    scale, unit = (100, " %") if layout.percent else (1, "")

    def number(name: str | None) -> str:
        return "" if name is None else f"{metrics[name] * scale:.{layout.decimals}f}".replace("nan", "NaN")

    heading = [layout.corner, *(column + unit for column in layout.columns)]
    return [heading, *([title, *map(number, names)] for title, names in layout.rows)]


def as_text(page: Page) -> str:
    tables = [sheets.as_text(cells(layout, page.metrics)) for layout in page.layouts]
    return "\n\n".join([page.title, *tables, "\n".join(page.footer)])


def as_html(page: Page) -> str:
    tables = "".join(sheets.as_html(cells(layout, page.metrics)) for layout in page.layouts)
    footer = "<br>".join(map(escape, page.footer))
    return f'<p><b>{escape(page.title)}</b></p><div class="row">{tables}</div><p>{footer}</p>'
