"""Tables of cells as text, Markdown, CSV and LaTeX. In each, a name stays text."""

import csv
import io
import re
from collections.abc import Callable, Sequence
from typing import Any

from gpueval.report.content import Cell, Sheet

Rows = Sequence[Sequence[str]]  # the heading comes first
LONG_TABLE = 25  # rows past which a table is cut in a terminal and folded in a page

_IDS = ("frame", "track_id")  # numbers that take no commas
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


def spelled(sheet: Sheet, name: Callable[[str], str] = str, most: int | None = None) -> list[list[str]]:
    def spell(cell: Cell, column: str) -> str:
        if isinstance(cell, str) or column in _IDS:
            return name(str(cell))
        return f"{cell:,}" if isinstance(cell, int) else f"{cell:,.{4 if abs(cell) < 10 else 1}f}".replace("nan", "NaN")

    return [list(map(spell, row, sheet.columns)) for row in (sheet.columns, *sheet.rows[:most])]


def as_text(rows: Rows) -> str:
    first, *others = (max(map(len, column)) for column in zip(*rows, strict=True))
    lines = ["  ".join([row[0].ljust(first), *map(str.rjust, row[1:], others)]).rstrip() for row in rows]
    return "\n".join([lines[0], "-" * (first + sum(others) + 2 * len(others)), *lines[1:]])


def as_short_text(sheet: Sheet, most: int = LONG_TABLE) -> str:
    more = f"\n... and {len(sheet.rows) - most:,} more in .tables[{sheet.title!r}]" * (len(sheet.rows) > most)
    return as_text(spelled(sheet, most=most)) + more


def records(sheet: Sheet) -> list[dict[str, Cell]]:
    return [dict(zip(sheet.columns, row, strict=True)) for row in sheet.rows]


def markdown_text(name: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|$&~])", r"\\\1", name.replace("\n", " "))


def markdown_table(rows: Rows) -> str:
    rule = ["---", *["---:"] * (len(rows[0]) - 1)]
    return "".join(f"| {' | '.join(row)} |\n" for row in [rows[0], rule, *rows[1:]])


def as_markdown(sheet: Sheet) -> str:
    return markdown_table(spelled(sheet, markdown_text))


def latex_text(name: str) -> str:
    return "".join(_LATEX.get(char, char) for char in name)


def latex_table(rows: Rows) -> str:
    heading, *lines = (" & ".join(row) + r" \\" for row in rows)
    begin = rf"\begin{{tabular}}{{l{'r' * (len(rows[0]) - 1)}}}"
    return "\n".join([begin, r"\hline", heading, r"\hline", *lines, r"\hline", r"\end{tabular}", ""])


def as_latex(sheet: Sheet) -> str:
    return latex_table(spelled(sheet, latex_text))


def as_csv(sheet: Sheet) -> str:
    """With every digit. A name that a spreadsheet would run as a formula gets a leading apostrophe."""
    text = io.StringIO()
    for row in (sheet.columns, *sheet.rows):
        csv.writer(text).writerow(re.sub(r"^(?=\s*[=+@-])", "'", c) if isinstance(c, str) else c for c in row)
    return text.getvalue()


def as_pandas(sheet: Sheet) -> Any:
    import pandas

    return pandas.DataFrame(sheet.rows, columns=sheet.columns).set_index(sheet.columns[0])
