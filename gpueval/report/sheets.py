"""Tables of cells as text, HTML, Markdown, CSV and LaTeX. In each, a name stays text."""

import csv
import io
import re
from collections.abc import Callable, Sequence
from html import escape
from typing import Any

from gpueval.report.content import Cell, Sheet

Rows = Sequence[Sequence[str]]  # the heading comes first

_LATEX = {char: f"\\{char}" for char in "#$%&_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",  # after a row's \\ these two would be read as its arguments
    "*": "{*}",
    "\n": " ",
}


def _all_rows(sheet: Sheet) -> list[Sequence[Cell]]:
    return [sheet.columns, *sheet.rows]


def spelled(sheet: Sheet, name: Callable[[str], str] = str) -> list[list[str]]:
    def spell(cell: Cell) -> str:
        if isinstance(cell, str):
            return name(cell)
        return f"{cell:,}" if isinstance(cell, int) else f"{cell:,.{4 if abs(cell) < 10 else 1}f}".replace("nan", "NaN")

    return [[spell(cell) for cell in row] for row in _all_rows(sheet)]


def as_text(rows: Rows) -> str:
    first, *others = (max(map(len, column)) for column in zip(*rows, strict=True))
    lines = ["  ".join([row[0].ljust(first), *map(str.rjust, row[1:], others)]).rstrip() for row in rows]
    return "\n".join([lines[0], "-" * (first + sum(others) + 2 * len(others)), *lines[1:]])


def as_html(rows: Rows) -> str:
    def line(texts: Sequence[str], tag: str) -> str:
        rest = "".join(f"<{tag}>{escape(text)}</{tag}>" for text in texts[1:])
        return f'<tr><th style="text-align:left">{escape(texts[0])}</th>{rest}</tr>'

    return (
        f"<table><thead>{line(rows[0], 'th')}</thead><tbody>{''.join(line(r, 'td') for r in rows[1:])}</tbody></table>"
    )


def for_notebook(html: str) -> str:
    """These classes keep Jupyter from typesetting a name such as $x_1$."""
    return f'<div class="gpueval tex2jax_ignore mathjax_ignore">{html}</div>'


def as_markdown(sheet: Sheet) -> str:
    heading, *rows = spelled(sheet, lambda name: re.sub(r"([\\`*_\[\]<>|$&~])", r"\\\1", name.replace("\n", " ")))
    rule = ["---", *["---:"] * (len(heading) - 1)]
    return "".join(f"| {' | '.join(row)} |\n" for row in [heading, rule, *rows])


def as_latex(sheet: Sheet) -> str:
    table = str.maketrans(_LATEX)
    heading, *rows = (" & ".join(row) + r" \\" for row in spelled(sheet, lambda name: name.translate(table)))
    begin = rf"\begin{{tabular}}{{l{'r' * (len(sheet.columns) - 1)}}}"
    return "\n".join([begin, r"\hline", heading, r"\hline", *rows, r"\hline", r"\end{tabular}", ""])


def as_csv(sheet: Sheet) -> str:
    """With every digit. A name that a spreadsheet would run as a formula gets a leading apostrophe."""
    text = io.StringIO()
    for row in _all_rows(sheet):
        csv.writer(text).writerow(re.sub(r"^(?=\s*[=+@-])", "'", c) if isinstance(c, str) else c for c in row)
    return text.getvalue()


def as_pandas(sheet: Sheet) -> Any:
    import pandas

    return pandas.DataFrame(sheet.rows, columns=sheet.columns).set_index(sheet.columns[0])
