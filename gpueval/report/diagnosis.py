"""What `Result.diagnose` returns."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from gpueval.report import sheets
from gpueval.report.content import Cell, Section
from gpueval.report.html import render
from gpueval.report.sheets import LONG_TABLE, records

if TYPE_CHECKING:
    from gpueval.report.figures import Figures


@dataclass(frozen=True, repr=False)
class Diagnosis:
    """Prints its findings and tables. A notebook shows its plots and pictures too."""

    _sections: Sequence[Section]

    @property
    def findings(self) -> list[str]:
        return [finding for section in self._sections for finding in section.findings]

    @property
    def tables(self) -> dict[str, list[dict[str, Cell]]]:
        """Each table's rows, as `pandas.DataFrame` takes them."""
        return {sheet.title: records(sheet) for section in self._sections for sheet in section.sheets}

    def plot(self) -> "Figures":
        """matplotlib figures by title."""
        from gpueval.report.figures import draw_all

        return draw_all(plot for section in self._sections for plot in section.plots)

    def __repr__(self) -> str:
        return "\n\n\n".join(_as_text(section) for section in self._sections if section.findings or section.sheets)

    def _repr_html_(self) -> str:
        return render("notebook", sections=self._sections)


def _as_text(section: Section) -> str:
    parts = ["\n".join([section.title, *section.findings])]
    for sheet in (sheet for sheet in section.sheets if sheet.rows):
        hidden = len(sheet.rows) - LONG_TABLE
        more = f"\n... and {hidden:,} more in .tables[{sheet.title!r}]" if hidden > 0 else ""
        parts.append(sheets.as_text(sheets.spelled(sheet)[: LONG_TABLE + 1]) + more)
    return "\n\n".join(parts)
