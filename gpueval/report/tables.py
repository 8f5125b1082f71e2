"""Metric tables for terminals and notebooks."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from html import escape

from gpueval.protocols.scores import Layout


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
    tables = [_aligned(cells(layout, page.metrics)) for layout in page.layouts]
    return "\n\n".join([page.title, *tables, "\n".join(page.footer)])


def as_html(page: Page) -> str:
    def row(texts: list[str], tag: str) -> str:
        rest = "".join(f"<{tag}>{escape(text)}</{tag}>" for text in texts[1:])
        return f'<tr><th style="text-align:left">{escape(texts[0])}</th>{rest}</tr>'

    parts = [f"<p><b>{escape(page.title)}</b></p>"]
    for layout in page.layouts:
        heading, *rows = cells(layout, page.metrics)
        body = "".join(row(texts, "td") for texts in rows)
        parts.append(f"<table><thead>{row(heading, 'th')}</thead><tbody>{body}</tbody></table>")
    parts.append(f"<p>{'<br>'.join(map(escape, page.footer))}</p>")
    # These classes keep Jupyter from typesetting a name such as $x_1$.
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'


def _aligned(rows: list[list[str]]) -> str:
    first, *others = (max(map(len, column)) for column in zip(*rows, strict=True))
    lines = ["  ".join([row[0].ljust(first), *map(str.rjust, row[1:], others)]).rstrip() for row in rows]
    return "\n".join([lines[0], "-" * (first + sum(others) + 2 * len(others)), *lines[1:]])
