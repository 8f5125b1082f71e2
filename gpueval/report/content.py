"""What an analysis says, as data. `gpueval.report` turns it into text, figures, HTML and JSON."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from gpueval.structures.scores import Array

Cell = str | int | float
Numbers = Sequence[float] | Array
Rows = dict[str, Array]  # columns of equal length, for a table too long to be a `Sheet`
Meaning = Literal["truth", "missed", "right", "wrong", "prediction", "context"]
Range = tuple[float, float]
Strokes = list[list[tuple[float, float]]]


@dataclass(frozen=True)
class Sheet:
    """A table whose first column names its rows."""

    title: str
    columns: list[str]
    rows: Sequence[Sequence[Cell]]
    note: str = ""  # the units, and what else a reader must know

    @classmethod
    def of(cls, title: str, columns: Mapping[str, Sequence[Cell] | Array], note: str = "") -> "Sheet":
        cells = (own.tolist() if hasattr(own, "tolist") else own for own in columns.values())
        return cls(title, list(columns), list(zip(*cells, strict=True)), note)


@dataclass(frozen=True)
class Series:
    label: str  # may be empty where a chart has one series
    x: Numbers
    y: Numbers
    value: float | None = None  # shown in the legend, which it ranks

    @property
    def legend(self) -> str:
        return (self.label + ("" if self.value is None else f" [{self.value:.3f}]")).strip()


@dataclass(frozen=True)
class Chart:
    """One pair of axes."""

    title: str
    series: list[Series]
    points: bool = False  # markers instead of lines
    marks: Sequence[float] = ()  # x positions of faint vertical lines
    diagonal: bool = False  # a faint line where y equals x

    @property
    def has_legend(self) -> bool:
        return any(series.label for series in self.series)

    @property
    def heading(self) -> str:
        """Without a legend, the value stands here."""
        return " ".join(filter(None, [self.title, *(own.legend for own in self.series if not self.has_legend)]))

    @property
    def ranked_series(self) -> list[Series]:
        return sorted(self.series, key=lambda own: falling(own.value))


@dataclass(frozen=True)
class Plot:
    """One figure: a grid of charts that share their axes' meaning."""

    title: str
    x_label: str
    y_label: str
    charts: list[Chart]
    x_range: Range | None = None
    y_range: Range | None = None
    ranked: bool = False  # the charts are of like things, such as classes, which a report sorts by their value


@dataclass(frozen=True)
class HeatMap:
    """Row 0 is drawn at the top. The axes are either named cells or numeric ranges."""

    title: str
    x_label: str
    y_label: str
    values: Array
    x_names: list[str] | None = None
    y_names: list[str] | None = None
    x_range: Range | None = None  # left to right
    y_range: Range | None = None  # top to bottom


@dataclass(frozen=True)
class Outline:
    """Straight lines through (x, y) pixels, for each stroke. A stroke that ends where it began is closed."""

    kind: Meaning
    strokes: Strokes
    label: str = ""


@dataclass(frozen=True)
class Picture:
    caption: str
    image: str | None  # a path; without a readable file the outlines go on a plain ground
    outlines: list[Outline]
    size: tuple[float, float] | None = None  # of that ground, in place of the outlines' own extent
    exif: bool = False  # the outlines are on the image as its orientation turns it
    window: tuple[int, int, int, int] | None = None  # x1, y1, x2, y2 of the part to show


@dataclass(frozen=True)
class Section:
    title: str
    findings: list[str] = field(default_factory=list)  # whole sentences, the most important first
    sheets: list[Sheet] = field(default_factory=list)
    plots: list[Plot | HeatMap] = field(default_factory=list)
    pictures: list[Picture] = field(default_factory=list)
    note: str = ""  # how to read it, which is no finding
    leads: bool = True  # its findings may open a report


def falling(value: Cell | None) -> float:
    """A key that sorts the highest number first, and what is none last."""
    return -value if isinstance(value, int | float) and not np.isnan(value) else np.inf


def named(names: Sequence[object], numbers: Array) -> Array:
    """A column of names that keeps their types. Its cells share the names, so a long one is small."""
    return np.fromiter(names, object, len(names))[numbers]


def rectangle(x1: float, y1: float, x2: float, y2: float) -> Strokes:
    return [[(x1, y1), (x2, y1), (x2, y2), (x1, y2), (x1, y1)]]


def diamond(centre: Sequence[float], radius: float) -> list[tuple[float, float]]:
    return [(centre[0] + x * radius, centre[1] + y * radius) for x, y in ((-1, 0), (0, -1), (1, 0), (0, 1), (-1, 0))]
