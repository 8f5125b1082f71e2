"""HTML for notebooks and reports. The templates escape every value."""

from functools import cache

import jinja2

from gpueval.report import charts
from gpueval.report.pictures import LOOKS, View
from gpueval.report.sheets import LONG_TABLE, spelled


def render(macro: str, **values: object) -> str:
    """A macro of `templates/parts.html`."""
    return str(getattr(_macros(), macro)(**values))


@cache
def _macros() -> object:
    environment = jinja2.Environment(loader=jinja2.PackageLoader("gpueval.report"), autoescape=True, trim_blocks=True)
    environment.globals.update(looks=LOOKS, long_table=LONG_TABLE, spelled=spelled, view_of=View.of, charts=charts)
    return environment.get_template("parts.html").module
