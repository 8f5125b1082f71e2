"""What `Result.diagnose` returns."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from gpueval.report import sheets
from gpueval.report.content import Cell, Section
from gpueval.report.html import render
from gpueval.report.sheets import records

if TYPE_CHECKING:
    from gpueval.report.figures import Figures


@dataclass(frozen=True, repr=False)
class Diagnosis:
    """What `Result.diagnose` returns. It prints its findings and tables, and a notebook shows the pictures too."""

    _sections: Sequence[Section]

    @property
    def findings(self) -> list[str]:
        """Whole sentences, the most important first."""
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
        return "\n\n\n".join(_as_text(section) for section in self._sections if _has_text(section))

    def _repr_html_(self) -> str:
        return render("notebook", sections=self._sections)


def _has_text(section: Section) -> bool:
    is_drawn = section.pictures or section.plots
    return bool(section.findings or any(sheet.rows for sheet in section.sheets) or (section.note and not is_drawn))


def _as_text(section: Section) -> str:
    heading = "\n".join(filter(None, [section.title, *section.findings, section.note]))
    return "\n\n".join([heading, *(sheets.as_short_text(sheet) for sheet in section.sheets if sheet.rows)])
