"""Plots as matplotlib figures. They are made without pyplot, so they need no display and are never left open."""

import base64
import io
import math
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, cast

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import PowerNorm
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties, findfont, fontManager
from matplotlib.transforms import offset_copy

from gpueval.report.content import Chart, HeatMap, Plot
from gpueval.report.html import render

_CJK_FONTS = ("Noto Sans CJK SC", "Noto Sans CJK JP", "WenQuanYi Zen Hei", "PingFang SC", "Microsoft YaHei")
_DASHES = ("-", "--", ":", "-.")


class _Figure(Figure):
    def _repr_svg_(self) -> str:
        """Without pyplot, a notebook has no other way to draw it."""
        return _svg(self).decode()


class Figures(dict[str, Figure]):
    """Figures by title. A notebook shows them all."""

    def _repr_html_(self) -> str:
        return render("figures", by_title={title: _svg_address(figure) for title, figure in self.items()})


def overlay(named: Mapping[str, list[Plot]]) -> list[Plot]:
    """Several results' plots as one set, with each series named after its result."""
    plots: dict[str, Plot] = {}
    charts: dict[str, dict[str, Chart]] = {}
    for name, own in named.items():
        for plot in own:
            plots.setdefault(plot.title, plot)
            for chart in plot.charts:
                joined = charts.setdefault(plot.title, {}).setdefault(chart.title, replace(chart, series=[]))
                joined.series.extend(replace(s, label=f"{name} {s.label}".strip()) for s in chart.series)
    return [replace(plot, charts=list(charts.get(title, {}).values())) for title, plot in plots.items()]


def draw_all(plots: Iterable[Plot | HeatMap]) -> Figures:
    fonts = [*matplotlib.rcParams["font.family"], *_cjk_fonts()]
    with matplotlib.rc_context({"font.family": fonts, "font.size": 9, "text.usetex": False}):
        return Figures({plot.title: _grid(plot) if isinstance(plot, Plot) else _heat_map(plot) for plot in plots})


def font_file() -> str:
    """One font with as many scripts as this machine has."""
    return findfont(FontProperties(family=[*_cjk_fonts(), "DejaVu Sans"][:1]))


def _cjk_fonts() -> list[str]:
    installed = {font.name for font in fontManager.ttflist}
    return [name for name in _CJK_FONTS if name in installed]


def _svg_address(figure: Figure) -> str:
    return f"data:image/svg+xml;base64,{base64.b64encode(_svg(figure)).decode()}"


def _svg(figure: Figure) -> bytes:
    """Its text stays text, so that the browser's fonts draw every script."""
    buffer = io.BytesIO()
    with matplotlib.rc_context({"svg.fonttype": "none"}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        figure.savefig(buffer, format="svg", bbox_inches="tight")
    return buffer.getvalue()


def _plain(text: str) -> str:
    return text.replace("$", r"\$")


def _grid(plot: Plot) -> Figure:
    count = max(len(plot.charts), 1)
    across = count if count <= 3 else 3 if count in (5, 6, 9) else 4 if count <= 12 else 5
    down = math.ceil(count / across)
    width, height = {1: (4.8, 3.9), 2: (4.4, 3.6), 3: (3.4, 2.9), 4: (2.7, 2.4), 5: (2.2, 1.9)}[across]
    # A legend stands below its chart, clear of the curves.
    legend = max((0.17 * len(chart.series) + 0.1 for chart in plot.charts if chart.has_legend), default=0)
    size = (width * across + 0.7, (height + legend) * down + 0.8)
    figure = _Figure(size)
    # Fixed margins: a layout engine would take seconds over 80 classes.
    margins = {"left": 0.7 / size[0], "right": 1 - 0.1 / size[0], "top": 1 - 0.6 / size[1]}
    margins["bottom"] = (0.6 + legend) / size[1]
    places = figure.add_gridspec(down, across, wspace=0.45 / width, hspace=(0.75 + legend * 1.7) / height, **margins)
    figure.suptitle(_plain(plot.title), y=1 - 0.08 / size[1], fontweight="bold")
    styles = list(dict.fromkeys(series.label for chart in plot.charts for series in chart.series))
    for index, chart in enumerate(plot.charts):
        axes = figure.add_subplot(places[index])
        _chart(axes, chart, styles)
        for limit, span in ((axes.set_xlim, plot.x_range), (axes.set_ylim, plot.y_range)):
            if span is not None:
                limit(span[0], span[1] + (span[1] - span[0]) * 0.02)
        axes.set_xlabel(plot.x_label if index + across >= count else "")
        axes.set_ylabel(plot.y_label if index % across == 0 else "")
    return figure


def _chart(axes: Axes, chart: Chart, styles: list[str]) -> None:
    lines, labels = [], []
    for series in chart.ranked_series:
        style = styles.index(series.label)  # a result keeps its colour from chart to chart
        dashes = _DASHES[style // 10 % 4]
        look: dict[str, Any] = {"marker": "osD^v"[style % 5], "ls": ""} if chart.points else {"ls": dashes}
        lines += axes.plot(series.x, series.y, color=f"C{style % 10}", linewidth=1.4, **look)
        labels.append(_plain(series.legend))
    for mark in chart.marks:
        axes.axvline(mark, color="0.5", linewidth=0.6, linestyle=":")
    if chart.diagonal:
        axes.axline((0, 0), slope=1, color="0.5", linewidth=0.6, linestyle=":")
    if chart.has_legend:
        below = offset_copy(axes.transAxes, cast(Figure, axes.figure), y=-0.4)
        place: dict[str, Any] = {"loc": "upper left", "bbox_to_anchor": (0, 0), "bbox_transform": below}
        axes.legend(lines, labels, fontsize=8, handlelength=1.2, frameon=False, **place)
    axes.set_title(_plain(chart.heading), fontsize=9, y=1)
    axes.locator_params(nbins=5)
    axes.tick_params(labelsize=8)
    axes.grid(alpha=0.25)


def _heat_map(plot: HeatMap) -> Figure:
    named = plot.x_names is not None and plot.y_names is not None
    side = max(4.4, 2.2 + 0.27 * len(plot.values)) if named else 4.4
    figure = _Figure((side + 0.6, side), layout="tight")
    axes = figure.add_subplot(title=_plain(plot.title), xlabel=plot.x_label, ylabel=plot.y_label)
    extent = (*plot.x_range, *plot.y_range[::-1]) if plot.x_range and plot.y_range else None
    scale = PowerNorm(0.5, 0, max(float(plot.values.max(initial=0)), 1))
    image = axes.imshow(plot.values, "Blues", scale, extent=extent, interpolation="none")
    if plot.x_names is not None and plot.y_names is not None:
        labels = map(_plain, plot.x_names)
        axes.set_xticks(range(len(plot.x_names)), labels, rotation=60, ha="right", rotation_mode="anchor")
        axes.set_yticks(range(len(plot.y_names)), map(_plain, plot.y_names))
        for row, column in zip(*np.nonzero(plot.values), strict=True):
            value = plot.values[row, column]
            ink = "white" if scale(value) > 0.6 else "black"
            axes.text(column, row, f"{value:g}", ha="center", va="center", fontsize=6, color=ink)
    else:
        axes.axhline(0, color="0.4", linewidth=0.5)
        axes.axvline(0, color="0.4", linewidth=0.5)
        figure.colorbar(image, shrink=0.75, label="count")
    return figure
