"""What `Result.diagnose` returns."""

from collections.abc import Sequence
from dataclasses import dataclass
from html import escape
from typing import Any

from gpueval.report import sheets
from gpueval.report.content import Section, Sheet
from gpueval.report.pictures import gallery

_LONG = 25  # rows past which a table is cut in a terminal and folded in a page

STYLE = """
.gpueval .row { display: flex; flex-wrap: wrap; gap: 1em 3em; align-items: flex-start; overflow-x: auto }
.gpueval img { max-width: 100% }
.gpueval .gallery { display: grid; grid-template-columns: repeat(auto-fill, minmax(300px, 1fr)); gap: 1em }
.gpueval figure { margin: 0; font-size: .9em }
.gpueval figure.wide { grid-column: span 2 }
.gpueval figure svg { width: 100%; max-height: 360px; background: #23272e; font-family: sans-serif }
.gpueval .key span { display: inline-block; margin-right: .5em; padding: 0 .5em; font-size: .85em; color: #fff;
  background: #23272e; outline: 3px solid #23272e }
"""


@dataclass(frozen=True, repr=False)
class Diagnosis:
    """Prints its findings and tables. A notebook shows its plots and pictures too."""

    _sections: Sequence[Section]

    @property
    def findings(self) -> list[str]:
        return [finding for section in self._sections for finding in section.findings]

    @property
    def tables(self) -> dict[str, list[dict[str, Any]]]:
        """Each table's rows, as `pandas.DataFrame` takes them."""
        return {sheet.title: records(sheet) for section in self._sections for sheet in section.sheets}

    def plot(self) -> dict[str, Any]:
        """matplotlib figures by title."""
        from gpueval.report.figures import draw_all

        return draw_all(plot for section in self._sections for plot in section.plots)

    def __repr__(self) -> str:
        return "\n\n\n".join(_as_text(section) for section in self._sections if section.findings or section.sheets)

    def _repr_html_(self) -> str:
        return sheets.for_notebook(f"<style>{STYLE}</style>{''.join(map(section_html, self._sections))}")


def records(sheet: Sheet) -> list[dict[str, Any]]:
    return [dict(zip(sheet.columns, row, strict=True)) for row in sheet.rows]


def section_html(section: Section) -> str:
    from gpueval.report.figures import draw_all, image_tag

    findings = "".join(f"<p>{escape(finding)}</p>" for finding in section.findings)
    tables = "".join(_table_html(sheet) for sheet in section.sheets if sheet.rows)
    images = "".join(image_tag(*titled) for titled in draw_all(section.plots).items())
    if not (findings or tables or images or section.pictures):
        return ""
    return (
        f'<h2>{escape(section.title)}</h2>{findings}<div class="row">{tables}{images}</div>{gallery(section.pictures)}'
    )


def _table_html(sheet: Sheet) -> str:
    table = sheets.as_html(sheets.spelled(sheet))
    if len(sheet.rows) <= _LONG:
        return table
    return f"<details><summary>{escape(sheet.title)}: {len(sheet.rows):,} rows</summary>{table}</details>"


def _as_text(section: Section) -> str:
    parts = ["\n".join([section.title, *section.findings])]
    for sheet in (sheet for sheet in section.sheets if sheet.rows):
        more = f"\n... and {len(sheet.rows) - _LONG:,} more in .tables[{sheet.title!r}]" * (len(sheet.rows) > _LONG)
        parts.append(sheets.as_text(sheets.spelled(sheet)[: _LONG + 1]) + more)
    return "\n\n".join(parts)
