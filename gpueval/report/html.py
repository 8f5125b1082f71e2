"""HTML for notebooks and reports. The templates escape every value."""

from functools import cache, partial
from importlib import import_module

import jinja2

from gpueval.report.pictures import LOOKS, View
from gpueval.report.sheets import LONG_TABLE, spelled


def render(macro: str, **values: object) -> str:
    """A macro of `templates/parts.html`."""
    return str(getattr(_macros(), macro)(**values))


@cache
def _macros() -> object:
    environment = jinja2.Environment(loader=jinja2.PackageLoader("gpueval.report"), autoescape=True, trim_blocks=True)
    figures = partial(import_module, "gpueval.report.figures")  # matplotlib is slow to import, and tables need none
    environment.globals.update(
        looks=LOOKS, long_table=LONG_TABLE, spelled=spelled, view_of=View.of, figures_module=figures
    )
    return environment.get_template("parts.html").module
