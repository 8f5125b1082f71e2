"""The report: one HTML file that needs nothing else, and the same facts as JSON."""

from collections.abc import Sequence
from html import escape
from pathlib import Path

from gpueval.files import write_file
from gpueval.report.content import Section
from gpueval.report.diagnosis import STYLE, records, section_html
from gpueval.report.storage import to_json
from gpueval.report.tables import Page, as_html

REPORT, REPORT_FACTS = "report.html", "report.json"

_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
_PAGE_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1c2330; background: #fff; max-width: 1150px; margin: 2em auto;
  padding: 0 1em }
h1 { font-size: 1.6em; overflow-wrap: anywhere }
h2 { font-size: 1.2em; margin-top: 2em; border-bottom: 1px solid #d5dae1 }
table { border-collapse: collapse; font-size: .92em; font-variant-numeric: tabular-nums }
th, td { padding: .15em .7em; text-align: right }
thead th { border-bottom: 1px solid #8b94a3 }
tbody th { font-weight: normal }
tbody tr:nth-child(even) { background: #f3f5f8 }
summary { cursor: pointer }
.lead { background: #eef4fb; padding: .7em 1em .7em 2em; border-radius: 6px }
"""


def write_report(folder: Path, name: str, page: Page, sections: Sequence[Section]) -> None:
    metric, value = next(iter(page.metrics.items()))
    title = escape(f"{name}: {metric} {value:.4f}")
    lead = "".join(f"<li>{escape(section.findings[0])}</li>" for section in sections if section.findings)
    write_file(
        folder / REPORT,
        f'<!doctype html>\n<html lang="en"><head><meta charset="utf-8"><title>{title}</title>'
        '<meta name="viewport" content="width=device-width">'
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}"><style>{_PAGE_STYLE}{STYLE}</style></head>\n'
        f'<body class="gpueval"><h1>{title}</h1><ul class="lead">{lead}</ul>\n'
        + "\n".join([as_html(page), *map(section_html, sections)])
        + "\n</body></html>\n",
    )
    facts = [
        vars(section) | {"sheets": {sheet.title: records(sheet) for sheet in section.sheets}} for section in sections
    ]
    summary = {"name": name, "title": page.title, "metrics": page.metrics, "notes": page.footer}
    write_file(folder / REPORT_FACTS, to_json(summary | {"sections": facts}))
