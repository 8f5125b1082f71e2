"""Charts laid out for inline SVG. Unlike a figure's, they wrap to a page's width, and 80 take milliseconds."""

import math
from typing import NamedTuple

import numpy as np

from gpueval.report.content import Chart, HeatMap, Numbers, Plot, Range, Series
from gpueval.structures.scores import Array

WIDTH, HEIGHT = 200, 140  # of the axes
COLOURS = ("#1f77b4", "#e8710a", "#2ca02c", "#d62728", "#9467bd", "#8c564b", "#e377c2", "#7f7f7f")


class Axis(NamedTuple):
    low: float
    high: float
    start: float  # where `low` lies on the page
    end: float

    @classmethod
    def over(cls, span: Range | None, values: list[Numbers], start: float, end: float) -> "Axis":
        if span is None:
            known = np.concatenate([[0.0], *values])
            span = (float(known[np.isfinite(known)].min()), float(known[np.isfinite(known)].max()))
        return cls(span[0], span[1] if span[1] != span[0] else span[0] + 1, start, end)

    def place(self, values: Numbers) -> Array:
        share = (np.asarray(values, float) - self.low) / (self.high - self.low)
        return np.asarray(self.start + share.clip(0, 1) * (self.end - self.start)).round(1)

    def ticks(self) -> list[tuple[float, str]]:
        """Up to six round values: each one's place and text."""
        low, high = sorted((self.low, self.high))
        power = 10 ** math.floor(math.log10((high - low) / 5))
        step = next(power * times for times in (1, 2, 5, 10) if (high - low) / (power * times) <= 5.001)
        values = np.arange(math.ceil(low / step - 1e-9), math.floor(high / step + 1e-9) + 1) * step
        return [(place, f"{value:,g}") for place, value in zip(self.place(values).tolist(), values, strict=True)]


class Frame(NamedTuple):
    x: Axis
    y: Axis

    @classmethod
    def of_chart(cls, plot: Plot, chart: Chart) -> "Frame":
        xs, ys = [own.x for own in chart.series], [own.y for own in chart.series]
        return cls(Axis.over(plot.x_range, xs, 0, WIDTH), Axis.over(plot.y_range, ys, HEIGHT, 0))

    @classmethod
    def of_heat_map(cls, plot: HeatMap) -> "Frame":
        return cls(Axis.over(plot.x_range, [], 0, WIDTH), Axis.over(plot.y_range, [], 0, HEIGHT))

    def path(self, series: Series, points: bool) -> str:
        """NaN breaks the line. Each piece starts with a line of no length, which a round cap shows as a dot."""
        x, y = self.x.place(series.x), self.y.place(series.y)
        there = ~np.isnan(x + y)
        starts = ~np.roll(there, 1) | points | (np.arange(len(x)) == 0)
        steps = zip(starts[there].tolist(), x[there].tolist(), y[there].tolist(), strict=True)
        return "".join(f"M{x:g} {y:g}h0" if start else f"L{x:g} {y:g}" for start, x, y in steps)


def shades(plot: HeatMap) -> Array:
    """From 0 to 1. The root keeps small counts visible."""
    return np.asarray(np.sqrt(plot.values / max(plot.values.max(initial=0), 1))).round(2)
