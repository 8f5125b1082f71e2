"""The report: one HTML file that needs nothing else, and the same facts as JSON."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from gpueval.engine.saving import REPORT, REPORT_FACTS
from gpueval.files import write_file
from gpueval.report import sheets
from gpueval.report.analysis import Analysis
from gpueval.report.content import Plot, Section, Sheet, falling
from gpueval.report.format import to_json
from gpueval.report.html import render
from gpueval.report.tables import Page
from gpueval.structures.scores import Layout

_LEADING = 3  # findings


def write_report(folder: Path, name: str, page: Page, analysis: Analysis, diagnosis: list[Section]) -> None:
    first, *others = map(_charts_ranked, analysis.plots())
    overview = Section("Plots", plots=[first, *(plot for plot in others if len(plot.charts) == 1)])
    tables = [_rows_ranked(own) if own.title in ("class", "sequence") else own for own in analysis.breakdowns()]
    detail = Section("In detail", [], list(tables), [plot for plot in others if len(plot.charts) > 1])
    sections, (metric, value) = [overview, *diagnosis, detail], next(iter(page.metrics.items()))
    # Each section's first finding comes before any second one.
    findings = [(place, text) for own in diagnosis if own.leads for place, text in enumerate(own.findings)]
    lead = [text for _, text in sorted(findings, key=lambda pair: pair[0])[:_LEADING]]
    page = replace(page, layouts=[_classes_ranked(layout, page.metrics) for layout in page.layouts])
    title = f"{name}: {metric} {value:.4f}"
    write_file(folder / REPORT, render("report", title=title, lead=lead, page=page, sections=sections))
    facts = [vars(own) | {"sheets": {one.title: sheets.records(one) for one in own.sheets}} for own in sections]
    summary = {"name": name, "title": page.title, "metrics": page.metrics, "notes": page.footer}
    write_file(folder / REPORT_FACTS, to_json(summary | {"sections": facts}))


def _classes_ranked(layout: Layout, metrics: Mapping[str, float]) -> Layout:
    """The mean, which has no / in its name, stays last."""
    if layout.corner != "class":
        return layout
    rows = sorted(layout.rows, key=lambda row: ("/" not in (first := str(row[1][0])), falling(metrics[first])))
    return replace(layout, rows=rows)


def _rows_ranked(sheet: Sheet) -> Sheet:
    note = f"by falling {sheet.columns[1]}; shares as fractions"
    return replace(sheet, rows=sorted(sheet.rows, key=lambda row: falling(row[1])), note=note)


def _charts_ranked(plot: Plot) -> Plot:
    if not plot.ranked:
        return plot
    return replace(plot, charts=sorted(plot.charts, key=lambda chart: falling(chart.series[0].value)))
